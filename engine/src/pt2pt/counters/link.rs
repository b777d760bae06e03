//! A link that counts what passes through it.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use twill_transport::{
    Activity, Error, Header, Limits, Link, Operation, Region, RemoteKey, Sent, Transfer, TransferId,
};

use super::{Counters, Protocol, Traffic};
use crate::pt2pt::{PacketType, Rts};

pub(super) struct CountingLink {
    link: Box<dyn Link>,
    traffic: Arc<Traffic>,
    counters: Arc<Counters>,
    /// Its part of [`Counters::transfers`].
    transfers: usize,
}

impl Drop for CountingLink {
    fn drop(&mut self) {
        self.end_transfers(self.transfers);
    }
}

impl CountingLink {
    pub(super) fn new(link: Box<dyn Link>, traffic: Arc<Traffic>, counters: Arc<Counters>) -> Self {
        Self { link, traffic, counters, transfers: 0 }
    }

    fn count(&self, protocol: Protocol, len: usize) {
        let [messages, bytes] = &self.traffic.sent[protocol as usize];
        messages.store(messages.load(Relaxed) + 1, Relaxed);
        bytes.store(bytes.load(Relaxed) + len as u64, Relaxed);
    }

    /// Some may have started before the counting did.
    fn end_transfers(&mut self, ended: usize) {
        if let ended @ 1.. = ended.min(self.transfers) {
            self.transfers -= ended;
            self.counters.transfers.fetch_sub(ended, Relaxed);
        }
    }

    /// `payload` is given unless it is written in place, which an RTS never is.
    fn count_packet(&self, sent: Sent, header: &Header, len: usize, payload: &[u8]) -> Sent {
        use PacketType as Type;
        let rts = bytemuck::try_pod_read_unaligned::<Rts>(payload);
        match (Type::decode(header.control).map(|it| it.0), rts) {
            _ if sent == Sent::Full => {}
            // Its bytes were counted with its envelope.
            (Some(Type::Fragment), _) => {}
            (Some(Type::Eager), _) => self.count(Protocol::Eager, len),
            (Some(Type::EagerSync), _) => self.count(Protocol::Synchronous, len),
            (Some(Type::Rts), Ok(it)) if it.multi_fragment_number().is_some() => {
                self.count(Protocol::MultiFragment, it.len())
            }
            (Some(Type::Rts), Ok(it)) => self.count(Protocol::Rendezvous, it.len()),
            (Some(Type::RmaRequest | Type::RmaReply), _) => self.count(Protocol::OneSided, len),
            _ => self.count(Protocol::Control, len),
        }
        sent
    }
}

impl Link for CountingLink {
    fn limits(&self) -> Limits {
        self.link.limits()
    }

    fn favours_get(&self, buffer: Region) -> bool {
        self.link.favours_get(buffer)
    }

    fn gets_through_kernel(&self, remote: RemoteKey) -> bool {
        self.link.gets_through_kernel(remote)
    }

    fn send(&mut self, header: &Header, payload: &[u8]) -> Sent {
        let sent = self.link.send(header, payload);
        self.count_packet(sent, header, payload.len(), payload)
    }

    fn send_with(&mut self, header: &Header, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> Sent {
        let sent = self.link.send_with(header, len, fill);
        self.count_packet(sent, header, len, &[])
    }

    fn send_chain(&mut self, messages: &mut dyn Iterator<Item = (&Header, &[u8])>) -> usize {
        let mut offered = Vec::new();
        let taken = self.link.send_chain(&mut messages.inspect(|it| offered.push(it.1.len())));
        offered[..taken].iter().for_each(|&len| self.count(Protocol::Eager, len));
        taken
    }

    unsafe fn start(&mut self, transfer: Transfer, id: TransferId) -> Result<(), Error> {
        // SAFETY: the caller's terms are the same.
        unsafe { self.link.start(transfer, id) }?;
        let protocol = match transfer.operation {
            Operation::Get => Protocol::Get,
            Operation::Put => Protocol::Put,
            _ => Protocol::Atomic,
        };
        self.count(protocol, transfer.local.len);
        self.transfers += 1;
        self.counters.transfers.fetch_add(1, Relaxed);
        Ok(())
    }

    fn advance(
        &mut self,
        ended: &mut dyn FnMut(TransferId, Result<(), Error>),
    ) -> Result<Activity, Error> {
        let mut count = 0;
        let activity = self.link.advance(&mut |id, result| {
            count += 1;
            ended(id, result);
        });
        self.end_transfers(count);
        activity
    }
}
