//! The sending side towards one peer.

use std::sync::Arc;

use rustix::io::Errno;
use twill_transport::{
    Activity, Error, Header, Limits, Link, ProcessName, Region, RemoteKey, Sent, Transfer,
    TransferId, valgrind,
};

use crate::{
    attach::PeerMemory,
    descriptors,
    get_threshold::{ALWAYS_GET, is_get_faster},
    heap,
    local::Local,
    outbound::{Handshake, Outbound, unreachable_reason},
    pairs::Pair,
    producer::Producer,
    reply::ReplySlot,
    ring::{BOUNCE_BUFFERS, DATA, Frame, INLINE, MAX_PAYLOAD, Ring},
    segment::Segment,
    transfers::{Transfers, refused},
    wire::{DIED, RemoteAddress, Signal},
};

/// A link that has wrapped around its small data area this often is busy.
const BUSY_LAPS: u32 = 8;

pub struct RingLink {
    producer: Producer<Segment<Ring>>,
    reply_slot: ReplySlot,
    outbound: Arc<Outbound>,
    /// Until the ring has been passed to the peer, the producer sees no free space.
    handshake: Option<Box<Handshake>>,
    transfers: Transfers,
    limits: Limits,
    local: Arc<Local>,
    /// It holds one of the process's large data areas.
    large: bool,
}

impl RingLink {
    /// # Safety
    /// As for [`Producer::new`].
    pub unsafe fn open(
        ring: Segment<Ring>,
        outbound: Arc<Outbound>,
        handshake: Handshake,
        Pair { reply_slot, bounce }: Pair,
    ) -> Result<Self, Errno> {
        let unknown = PeerMemory::new(0, &handshake.address, &handshake.local.address);
        // Valgrind would keep the undefined bytes that this process left in a bounce buffer,
        // whatever the peer has written there since.
        let bounce = bounce.filter(|_| !valgrind::is_running());
        let mut link = Self {
            // SAFETY: the caller's terms are the same.
            producer: unsafe { Producer::new(ring, bounce.as_ref()) },
            transfers: Transfers::new(unknown, handshake.local.identity.name < outbound.peer),
            reply_slot,
            outbound,
            local: handshake.local.clone(),
            handshake: Some(Box::new(handshake)),
            limits: Limits { max_payload: MAX_PAYLOAD, eager: MAX_PAYLOAD, min_get: ALWAYS_GET },
            large: false,
        };
        if link.try_handshake()? && link.transfers.memory.probe().is_err() {
            link.limits.min_get = usize::MAX;
        }
        Ok(link)
    }

    /// Passes the ring to the peer if that is still to do, and returns whether it happened now.
    fn try_handshake(&mut self) -> Result<bool, Errno> {
        let Some(handshake) = &mut self.handshake else { return Ok(false) };
        let Some(pid) = handshake.attempt(&self.outbound.connection)? else { return Ok(false) };
        self.transfers.memory = PeerMemory::new(pid, &handshake.address, &handshake.local.address);
        self.handshake = None;
        Ok(true)
    }

    /// Brings the link up if it can, and returns whether it is up and alive.
    #[inline]
    fn is_usable(&mut self) -> bool {
        if self.handshake.is_some() && !self.outbound.has_failed() {
            self.retry_handshake();
        }
        self.handshake.is_none() && !self.outbound.has_failed()
    }

    #[cold]
    fn retry_handshake(&mut self) {
        if let Err(errno) = self.try_handshake() {
            self.outbound
                .mark_failed(unreachable_reason(errno).unwrap_or(&descriptors::explain(errno)));
            self.handshake = None;
        }
    }

    #[inline(always)]
    fn write(
        &mut self,
        header: &Header,
        flags: u32,
        len: usize,
        mut fill: impl FnMut(&mut [u8]),
    ) -> Sent {
        let mut looked = false;
        while !self.producer.push(header, flags, len, &mut fill) {
            if std::mem::replace(&mut looked, true) || !self.find_space() {
                return Sent::Full;
            }
        }
        self.notify()
    }

    #[inline(never)]
    fn send_any(&mut self, header: &Header, payload: &[u8]) -> Sent {
        self.write(header, 0, payload.len(), |space| space.copy_from_slice(payload))
    }

    #[inline(never)]
    fn find_space(&mut self) -> bool {
        if !self.is_usable() {
            return false;
        }
        if !self.large && self.producer.data_laps() >= BUSY_LAPS && self.local.take_large_area() {
            self.large = true;
            self.producer.add_bounce_buffers();
            log_busy(self.outbound.peer);
        }
        // Bounce buffers suffice for two-way traffic, which then never touches these pages.
        if self.large && self.producer.data_laps() >= 2 * BUSY_LAPS {
            self.producer.use_whole_data_area();
        }
        let intact = self.producer.refresh_space();
        if !intact {
            self.outbound
                .mark_failed("the ring is damaged: more was read from it than was written");
        }
        intact
    }

    #[inline(always)]
    fn notify(&mut self) -> Sent {
        self.reply_slot.set(self.producer.next_slot());
        if self.producer.ring().park_flag.is_unfenced() {
            Sent::Done
        } else {
            self.ring_if_parked()
        }
    }

    #[cold]
    #[inline(never)]
    fn ring_if_parked(&mut self) -> Sent {
        if let Some(group) = self.producer.ring().park_flag.take_group() {
            self.outbound.ring_doorbell(group);
        }
        Sent::Done
    }

    fn open_transfers(&mut self) {
        while let Some(request) = self.transfers.open_next(&self.producer.ring().counters) {
            let header = Header { context: request.checksum(), ..Header::default() };
            let request = bytemuck::bytes_of(&request);
            // A peer that lets its ring fill up is too busy to copy.
            let _ = self.write(&header, Frame::COPY_REQUEST, request.len(), |space| {
                space.copy_from_slice(request);
            });
        }
    }
}

#[cold]
#[inline(never)]
fn log_busy(peer: ProcessName) {
    tracing::debug!(%peer, bounce_buffers = BOUNCE_BUFFERS, data_bytes = DATA, "busy link gets larger buffers");
}

impl Link for RingLink {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn favours_get(&self, buffer: Region) -> bool {
        let mapped = || self.transfers.memory.shares_heaps() && heap::offset_of(buffer).is_some();
        self.limits.min_get != usize::MAX && is_get_faster(buffer.len, self.producer.threshold())
            || buffer.len > MAX_PAYLOAD && mapped()
    }

    fn gets_through_kernel(&self, remote: RemoteKey) -> bool {
        RemoteAddress::from(remote).offset.is_none() || !self.transfers.memory.shares_heaps()
    }

    fn send(&mut self, header: &Header, payload: &[u8]) -> Sent {
        // The usual case calls nothing, so it saves no registers.
        let len = payload.len();
        if len <= INLINE
            && self
                .producer
                .push(header, 0, len, |space| twill_transport::copy_short(space, payload))
        {
            return self.notify();
        }
        self.send_any(header, payload)
    }

    fn send_with(&mut self, header: &Header, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> Sent {
        self.write(header, 0, len, fill)
    }

    unsafe fn start(&mut self, transfer: Transfer, transfer_id: TransferId) -> Result<(), Error> {
        let usable = self.is_usable();
        self.outbound.check()?;
        let (memory, offset) =
            (&mut self.transfers.memory, RemoteAddress::from(transfer.remote).offset);
        if usable && offset.is_some() && memory.heap.is_none() {
            memory.heap = self.outbound.take_heap();
        }
        if usable && !offset.is_some_and(|offset| memory.maps(offset, transfer.local.len)) {
            match self.transfers.memory.probe() {
                // `advance` reports a peer that is gone.
                Ok(()) | Err(Errno::SRCH) => {}
                Err(errno) => return Err(refused(errno)),
            }
        }
        self.local.huge_pages.record_use(transfer.local);
        // SAFETY: the caller's terms are the same.
        unsafe { self.transfers.add(transfer, transfer_id) }?;
        if usable {
            self.open_transfers();
        }
        Ok(())
    }

    fn advance(
        &mut self,
        completed: &mut dyn FnMut(TransferId, Result<(), Error>),
    ) -> Result<Activity, Error> {
        let mut moved = false;
        if self.is_usable() && !self.transfers.is_empty() {
            self.open_transfers();
            let counters = &self.producer.ring().counters;
            match self.transfers.work(counters) {
                Ok(copied) => moved = self.transfers.report(counters, completed) | copied,
                Err(_) => self.outbound.mark_failed(DIED),
            }
        }
        self.outbound.check().inspect_err(|_| self.producer.stop())?;
        Ok(Activity { moved, unfinished: !self.transfers.is_empty() })
    }
}

impl Drop for RingLink {
    fn drop(&mut self) {
        // First, so that the endpoint does not take the peer's shutdown for its death.
        self.outbound.mark_failed("the link was dropped");
        // The buffers return to the caller now, so the peer must have stopped using them.
        let connection = &self.outbound.connection;
        if self.transfers.abandon(&self.producer.ring().counters) {
            connection.wait_for_last_packet();
        }
        self.reply_slot.clear();
        if self.large {
            self.local.return_large_area();
        }
        connection.close(Signal::Disconnect);
    }
}
