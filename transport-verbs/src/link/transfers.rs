//! Gets, puts and atomics, in fragments, on whichever connection the peer has.
//!
//! A write's completion shows only that the target's adapter has the data. So a put is complete when a
//! later read on its queue pair is, and one read serves all puts before it.

use std::{collections::VecDeque, io, ptr, sync::Arc};

use slab::Slab;
use twill_transport::{Error, Operation, ProcessName, Region, Transfer, TransferId, valgrind};

use crate::{
    budget::Share,
    connection::{Finished, InFlight, Memory, Request, Sender},
    device::{AccessFlags, Opcode, RemoteAddress, Sge},
    registry::{NO_KEY, Registration},
    resources::Resources,
    select::MAX_PORTS,
    sizes::{HEADER, MAX_PAYLOAD},
    stream::{Flags, Status},
    wire::PortAddress,
};

/// The shortest and the longest part of a registered transfer that one lane is given at a time.
const LEAST_STRIPE: usize = 64 << 10;
const MOST_STRIPE: usize = 1 << 20;

#[derive(Default)]
pub struct Transfers {
    /// The transfers that have not ended.
    open: Slab<Open>,
    /// Those that are not wholly posted, in order.
    unposted: VecDeque<usize>,
    /// The puts that are, in order. A read has been posted for the first `flushing` of them.
    unflushed: VecDeque<usize>,
    flushing: usize,
    flushes_in_flight: usize,
    /// The last byte that was put.
    last_put: RemoteAddress,
    /// Those that have ended, and are not reported yet.
    ended: Vec<(TransferId, Result<(), Error>)>,
    /// Held from the first atomic on.
    atomics: Option<Share>,
}

struct Open {
    id: TransferId,
    transfer: Transfer,
    /// The bytes that have been posted, and that have completed.
    posted: usize,
    completed: usize,
    /// How its local memory is reached on each rail, once that is decided.
    local: [Option<Local>; MAX_PORTS],
}

#[derive(Clone)]
enum Local {
    Cached(Arc<Registration>),
    /// Each fragment is registered while the earlier ones move.
    Pipelined,
    /// Through send buffers.
    Copied,
}

fn is_atomic(operation: Operation) -> bool {
    !matches!(operation, Operation::Get | Operation::Put)
}

impl Transfers {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.ended.is_empty()
    }

    pub fn is_unused(&self) -> bool {
        self.is_empty() && self.atomics.is_none()
    }

    pub fn has_atomics(&self) -> bool {
        self.atomics.is_some()
    }

    pub fn needs_connection(&self) -> bool {
        !self.open.is_empty()
    }

    /// # Safety
    /// As for [`Link::start`](twill_transport::Link::start).
    pub unsafe fn add(
        &mut self,
        transfer: Transfer,
        id: TransferId,
        resources: &Resources,
        peer: ProcessName,
    ) -> Result<(), Error> {
        if is_atomic(transfer.operation) {
            if transfer.local.len != 8 || !transfer.remote.address.is_multiple_of(8) {
                return Err(Error::Refused("an atomic needs an aligned 64-bit word".into()));
            }
            let has_atomics = |port: &PortAddress| port.has(PortAddress::HAS_ATOMICS);
            let peer_has_them = || {
                resources
                    .datagrams
                    .lock()
                    .streams
                    .node(peer)
                    .is_some_and(|it| has_atomics(&it.0.ports[0]))
            };
            if self.atomics.is_none()
                && !(has_atomics(&resources.rails[0].address) && peer_has_them())
            {
                return Err(Error::Refused("one of the two processes offers no atomics".into()));
            }
        }
        if transfer.local.len == 0 {
            self.ended.push((id, Ok(())));
        } else {
            let open = Open { id, transfer, posted: 0, completed: 0, local: Default::default() };
            self.unposted.push_back(self.open.insert(open));
        }
        Ok(())
    }

    /// Reports the transfers that have ended, and returns whether there were any.
    pub fn report(&mut self, completed: &mut dyn FnMut(TransferId, Result<(), Error>)) -> bool {
        self.ended.drain(..).map(|(id, result)| completed(id, result)).count() > 0
    }

    /// Ends every transfer. None has a request in flight.
    pub fn refuse_all(&mut self, reason: &str) {
        self.unposted.clear();
        self.ended
            .extend(self.open.drain().map(|open| (open.id, Err(Error::Refused(reason.into())))));
    }

    fn end(&mut self, index: usize, result: Result<(), Error>) {
        let Open { id, transfer, .. } = self.open.remove(index);
        if transfer.operation != Operation::Put && result.is_ok() {
            valgrind::mark_defined(transfer.local);
        }
        self.ended.push((id, result));
    }

    fn collect(&mut self, sender: &mut Sender) -> bool {
        let any = !sender.finished.is_empty();
        for finished in sender.finished.drain(..) {
            match finished {
                Finished::Fragment(index, len) => {
                    let open = &mut self.open[index];
                    open.completed += len;
                    if open.completed == open.transfer.local.len
                        && open.transfer.operation != Operation::Put
                    {
                        self.end(index, Ok(()));
                    }
                }
                Finished::Puts(count) => {
                    (self.flushing, self.flushes_in_flight) =
                        (self.flushing - count, self.flushes_in_flight - 1);
                    for _ in 0..count {
                        self.unflushed.pop_front().inspect(|index| self.end(*index, Ok(())));
                    }
                }
            }
        }
        any
    }

    /// Leaves a connection that has closed. What has begun starts again on the next, which is harmless
    /// for a get or a put. A connection that fails with an atomic in flight has failed its peer.
    pub fn detach(&mut self, sender: &mut Sender) {
        self.collect(sender);
        self.unflushed.clear();
        (self.flushing, self.flushes_in_flight) = (0, 0);
        self.unposted = self.open.iter().map(|(index, _)| index).collect();
        self.open.iter_mut().for_each(|(_, open)| (open.posted, open.completed) = (0, 0));
    }

    /// Posts what fits and notes what has completed. Returns whether it did either. Unless the caller
    /// `waits`, more puts may follow, and need no read of their own while one is in flight.
    pub fn advance(
        &mut self,
        sender: &mut Sender,
        resources: &Resources,
        peer: ProcessName,
        waits: bool,
    ) -> bool {
        let mut moved = self.collect(sender);
        let mut post = || -> io::Result<()> {
            while sender.is_open()
                && let Some(&index) = self.unposted.front()
                && self.post_fragment(index, sender, resources, peer)?
            {
                moved = true;
            }
            let (puts, most) = (self.unflushed.len() - self.flushing, 1 + usize::from(waits));
            if sender.is_open()
                && puts > 0
                && self.flushes_in_flight < most
                && sender.queues[0].free_slots() > 0
            {
                let queue = &mut sender.queues[0];
                let request = Request {
                    opcode: Opcode::Read(self.last_put),
                    segment: queue.buffers.scratch_byte(),
                    inline: false,
                };
                (self.flushing, self.flushes_in_flight, moved) =
                    (self.flushing + puts, self.flushes_in_flight + 1, true);
                // SAFETY: the queue keeps its send buffers.
                unsafe { queue.add(request, InFlight::Flush(puts)) }?;
            }
            Ok(())
        };
        if let Err(error) = post().and(ring_doorbells(sender)) {
            sender.fail(resources, 0, true, format_args!("a transfer cannot be posted: {error}"));
        }
        // Waiting for a buffer may have polled.
        moved | self.collect(sender)
    }

    /// Whether an atomic may go on the connection. It is atomic only with those that come to the same
    /// adapter, which is the target's first.
    fn admit_atomic(
        &mut self,
        sender: &mut Sender,
        resources: &Resources,
        peer: ProcessName,
    ) -> bool {
        let queue = &sender.queues[0];
        let has_atomics = resources.rails[queue.path.here()].domain.device().attributes().atomics
            && queue.port.has(PortAddress::HAS_ATOMICS);
        match (has_atomics, &self.atomics) {
            (true, Some(_)) => {}
            (true, None) if sender.is_offered => {}
            (true, None) => {
                self.atomics = resources.atomic_links.take(1);
                resources.datagrams.lock().set_flags(
                    peer,
                    Flags::HAS_ATOMICS,
                    self.atomics.is_some(),
                );
            }
            (false, Some(_)) => {
                let cause = "a window's lock may be held through another adapter, which is no longer reached";
                let reason =
                    resources.rails[queue.path.here()].describe_failure(&queue.port, cause);
                resources.datagrams.lock().end(peer, Status::Failed, reason);
            }
            (false, None) => {}
        }
        sender.has_atomics = has_atomics && self.atomics.is_some();
        sender.has_atomics
    }

    /// Posts the next fragment of a transfer, or refuses that. Returns false if it has to wait.
    fn post_fragment(
        &mut self,
        index: usize,
        sender: &mut Sender,
        resources: &Resources,
        peer: ProcessName,
    ) -> io::Result<bool> {
        let Open { transfer: Transfer { operation, local, remote }, posted, .. } = self.open[index];
        // Only gets stripe, since a put needs a read on its own queue pair.
        let lanes = if operation == Operation::Get && local.len > MAX_PAYLOAD {
            sender.queues.len()
        } else {
            1
        };
        let is_allowed = !is_atomic(operation) || self.admit_atomic(sender, resources, peer);
        let usable = sender.queues[..lanes]
            .iter()
            .enumerate()
            .filter(|(_, it)| is_allowed && remote.rkeys[it.path.there()] != NO_KEY);
        if usable.clone().next().is_none() {
            self.unposted.pop_front();
            self.end(
                index,
                Err(Error::Refused("the connection does not reach that adapter".into())),
            );
            return Ok(true);
        }
        let idle = usable.clone().filter(|(_, queue)| queue.fragments == 0).count().max(1);
        let Some((lane, queue)) =
            usable.filter(|it| it.1.takes_fragment()).min_by_key(|it| it.1.fragment_bytes)
        else {
            return Ok(false);
        };
        let at = RemoteAddress {
            address: remote.address.wrapping_add(posted as u64),
            key: remote.rkeys[queue.path.there()],
        };
        let rest = Region { start: local.start.wrapping_add(posted), len: local.len - posted };
        let stripe =
            rest.len.div_ceil(idle).clamp(LEAST_STRIPE, MOST_STRIPE).min(queue.max_message);
        let inline = operation == Operation::Put
            && local.len as isize <= queue.inline_payload + HEADER as isize;
        let staged = match inline {
            true => Some((
                Sge { address: rest.start as u64, len: rest.len as u32, key: 0 },
                Memory::Inline,
            )),
            false => self.open[index].stage(sender, resources, lane, rest, stripe)?,
        };
        let Some((segment, memory)) = staged.filter(|_| sender.is_open()) else { return Ok(false) };
        let opcode = match operation {
            Operation::Get => Opcode::Read(at),
            Operation::Put => Opcode::Write(at),
            Operation::FetchAdd(term) => Opcode::FetchAdd(at, term),
            Operation::CompareSwap { expected, desired } => {
                Opcode::CompareSwap(at, expected, desired)
            }
        };
        let len = segment.len as usize;
        self.open[index].posted += len;
        if len == rest.len {
            self.unposted.pop_front();
            if operation == Operation::Put {
                self.unflushed.push_back(index);
                self.last_put =
                    RemoteAddress { address: at.address.wrapping_add(len as u64 - 1), ..at };
            }
        }
        let entry = InFlight::Fragment(index, len, memory);
        // SAFETY: the entry keeps the buffer or the registration, and the link outlives the entry. The
        // caller rings the doorbell.
        unsafe { sender.queues[lane].add(Request { opcode, segment, inline }, entry) }
            .map(|()| true)
    }
}

fn ring_doorbells(sender: &mut Sender) -> io::Result<()> {
    sender.queues.iter_mut().map(|queue| queue.ring_doorbell()).fold(Ok(()), Result::and)
}

impl Open {
    /// Makes the start of `rest` ready for the adapter of `lane`, up to `stripe` bytes. Whatever is ready
    /// is posted before anything slow is done.
    fn stage(
        &mut self,
        sender: &mut Sender,
        resources: &Resources,
        lane: usize,
        rest: Region,
        stripe: usize,
    ) -> io::Result<Option<(Sge, Memory)>> {
        let (rail, registrations) = (sender.queues[lane].path.here(), &resources.registrations);
        let Transfer { operation, local: whole, .. } = self.transfer;
        let first = |len: usize| Region { len: len.min(rest.len), ..rest };
        let is_short = whole.len <= MAX_PAYLOAD;
        if !matches!(self.local[rail], Some(Local::Cached(_)))
            && (!is_short || operation == Operation::Put)
        {
            ring_doorbells(sender)?;
        }
        let local = self.local[rail].get_or_insert_with(|| {
            // SAFETY: the transfer's region is valid until its fragments have completed.
            match (!is_short).then(|| unsafe { registrations.cached(rail, whole) }) {
                Some(Some(registration)) => Local::Cached(registration),
                Some(None) if whole.len >= registrations.thresholds().pipelined => Local::Pipelined,
                _ => Local::Copied,
            }
        });
        if let Local::Cached(registration) = local {
            return Ok(Some((
                registration.memory_region.segment(first(stripe)),
                Memory::Registered(registration.clone()),
            )));
        }
        if let Local::Pipelined = local {
            let permissions = if operation == Operation::Put {
                AccessFlags::LOCAL_READ
            } else {
                AccessFlags::LOCAL_WRITE
            };
            let part = first(stripe.min(registrations.thresholds().fragment));
            // SAFETY: as above.
            match unsafe { registrations.uncached(rail, part, permissions) } {
                Ok(it) => {
                    return Ok(Some((it.memory_region.segment(part), Memory::Registered(it))));
                }
                // Fragments in flight will release their registrations. If there are none, waiting cannot help.
                Err(_) if sender.queues.iter().any(|queue| queue.fragments > 0) => return Ok(None),
                Err(reason) => tracing::debug!(reason, "copying a transfer through send buffers"),
            }
            *local = Local::Copied;
        }
        if !sender.queues[lane].may_hold_buffer() || sender.queues[lane].buffers.is_empty() {
            ring_doorbells(sender)?;
        }
        let (Some(buffer), part) = (sender.take_buffer(resources, lane), first(MAX_PAYLOAD)) else {
            return Ok(None);
        };
        let segment = buffer.segment(part.len);
        Ok(Some((
            segment,
            match operation {
                Operation::Get => Memory::CopiedIn(buffer, part),
                Operation::Put => {
                    // SAFETY: the transfer's region is valid, and this link owns the buffer.
                    unsafe {
                        ptr::copy_nonoverlapping(
                            part.start,
                            buffer.region(part.len).start,
                            part.len,
                        )
                    };
                    Memory::CopiedOut(buffer)
                }
                _ => Memory::Fetched(buffer, part),
            },
        )))
    }
}
