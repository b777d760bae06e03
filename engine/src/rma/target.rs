//! The target's handler of active messages. It applies each fragment as it arrives.

use std::{collections::VecDeque, sync::Arc};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use twill_matching::ContextId;
use twill_transport::{Atomics, Header};

use super::{
    control::poll_until,
    layout::{Block, TargetLayout},
    mapped,
    memory::Memory,
    wire::{Opcode, RequestHeader, RmaError},
    words::{WORD, Words},
};
use crate::{
    Buffer,
    comm::Comm,
    datatype::displaced,
    group::Address,
    op::Reduction,
    pt2pt::{Chapter, Engine, Pt2pt, RmaMessage, RmaOperation, Routes, SharedContext},
    worker::Hooks,
};

type Bytes = SmallVec<[u8; 64]>;

/// The chapter. Its state, [`TargetWindows`], is kept in the routes.
pub(crate) struct OneSided;

/// The target's state of each window. It belongs to the poller, and costs nothing while idle.
type TargetWindows = FxHashMap<ContextId, TargetWindow>;

struct TargetWindow {
    context: SharedContext,
    memory: Arc<Memory>,
    /// The requests of which only some fragments have arrived.
    receiving: FxHashMap<Address, Incoming>,
    /// The fragments that wait, in order, because another process holds the accumulate lock.
    deferred: VecDeque<(Origin, Vec<u8>)>,
    /// By origin, the first error of a request without a reply. The next flush reports it.
    errors: FxHashMap<Address, RmaError>,
}

/// The sender of a fragment. `reply_id` is valid only in a request's last fragment.
#[derive(Clone, Copy)]
struct Origin {
    address: Address,
    reply_id: i32,
}

/// A request that is being received.
struct Incoming {
    request: RequestHeader,
    opcode: Opcode,
    reduction: Option<Reduction>,
    stage: Stage,
    /// The bytes of data that have not arrived, and those that have been stored.
    missing: usize,
    stored: usize,
    /// Data that is not yet a whole element.
    partial: Bytes,
    /// The previous values, for the reply.
    old: Bytes,
}

enum Stage {
    /// The bytes of the layout so far.
    Blocks(Vec<u8>),
    /// The target, also as words if it needs atomic instructions.
    Data(Buffer, Option<Words>),
    /// The rest of it is discarded.
    Rejected(RmaError),
}

/// Starts handling active messages on `memory` for the window of `comm`, or with `None`, stops.
pub(super) async fn serve(comm: &Comm, memory: Option<Arc<Memory>>) {
    let (id, context) = (comm.id(), Arc::clone(comm.context()));
    let set = move |_: &_, routes: &mut Routes| {
        let windows = routes.chapters.get::<TargetWindows>();
        let Some(memory) = memory else { return drop(windows.remove(&id)) };
        let (receiving, deferred, errors) = Default::default();
        windows.insert(id, TargetWindow { context, memory, receiving, deferred, errors });
    };
    comm.engine().query_routes(set).await;
}

impl Hooks<Pt2pt> for OneSided {}

impl Chapter for OneSided {
    /// Handles one fragment of a request.
    fn active_message(
        &self,
        engine: &Engine,
        routes: &mut Routes,
        from: Address,
        header: &Header,
        fragment: &[u8],
    ) {
        let id = ContextId::from_words(header.context);
        let Some(window) = routes.chapters.get::<TargetWindows>().get_mut(&id) else {
            return engine.reject(from, format_args!("an access to a window that does not exist"));
        };
        let origin = Origin { address: from, reply_id: header.tag };
        if !window.deferred.is_empty() || !window.try_serve(engine, origin, fragment) {
            window.deferred.push_back((origin, fragment.to_vec()));
            if window.deferred.len() == 1 {
                window.resume_later(engine, id);
            }
        }
    }
}

impl TargetWindow {
    /// Serves the deferred fragments once the accumulate lock is free.
    fn resume_later(&self, engine: &Engine, id: ContextId) {
        let resume = move |engine: &Engine, routes: &mut Routes| {
            let Some(window) = routes.chapters.get::<TargetWindows>().get_mut(&id) else { return };
            while let Some((origin, fragment)) = window.deferred.pop_front() {
                if !window.try_serve(engine, origin, &fragment) {
                    window.deferred.push_front((origin, fragment));
                    return window.resume_later(engine, id);
                }
            }
        };
        let (shared, memory) = (engine.shared(), Arc::clone(&self.memory));
        engine.spawn_detached(async move {
            poll_until(&shared, || memory.control.try_lock_accumulate(&shared).map(drop)).await;
            shared.with_routes(resume);
        });
    }

    /// Returns whether it consumed `fragment`. If not, nothing has changed.
    fn try_serve(&mut self, engine: &Engine, origin: Origin, fragment: &[u8]) -> bool {
        let (from, control) = (origin.address, self.memory.control);
        control.update_attention(engine);
        let resumed = self.receiving.remove(&from);
        let was_receiving = resumed.is_some();
        let Some((mut incoming, rest)) =
            resumed.map(|incoming| (incoming, fragment)).or_else(|| Incoming::begin(fragment))
        else {
            engine.reject(from, format_args!("a malformed RMA request"));
            return true;
        };
        let atomic = [Opcode::Accumulate, Opcode::GetAccumulate, Opcode::CompareSwap];
        let accumulate_lock =
            atomic.contains(&incoming.opcode).then(|| control.try_lock_accumulate(engine));
        if let Some(None) = accumulate_lock {
            self.receiving.extend(was_receiving.then_some((from, incoming)));
            return false;
        }
        let whole = incoming.feed(&self.memory, rest);
        drop(accumulate_lock);
        match whole {
            Some(true) => self.finish(engine, origin, incoming),
            Some(false) => drop(self.receiving.insert(from, incoming)),
            None => engine.reject(from, format_args!("a malformed RMA {:?}", incoming.opcode)),
        }
        true
    }

    fn finish(&mut self, engine: &Engine, origin: Origin, incoming: Incoming) {
        let (memory, lock) = (&self.memory, incoming.request.lock());
        let result = match (incoming.opcode, incoming.stage) {
            (Opcode::Put | Opcode::Accumulate, Stage::Rejected(error)) => {
                self.errors.entry(origin.address).or_insert(error);
                return;
            }
            (Opcode::Put | Opcode::Accumulate, _) => return,
            (Opcode::Flush, _) => self.errors.remove(&origin.address).map_or(Ok(None), Err),
            (Opcode::Lock, _) => {
                let (shared, memory, context) =
                    (engine.shared(), memory.clone(), self.context.clone());
                return engine.spawn_detached(async move {
                    let locked = memory.control.lock(&shared, &context, lock).await;
                    let result = locked.map(|()| None).or(Err(RmaError::MemberFailed));
                    origin.reply(&shared, memory, Bytes::new(), result);
                });
            }
            (Opcode::Unlock, _) => {
                memory.control.unlock(lock);
                Ok(None)
            }
            (Opcode::Get, Stage::Data(target, _)) => Ok(Some(target)),
            (_, Stage::Rejected(error)) => Err(error),
            _ => Ok(None),
        };
        origin.reply(engine, Arc::clone(memory), incoming.old, result);
    }
}

/// The memory that a reply carries, if any, or why its request was rejected.
type Served = Result<Option<Buffer>, RmaError>;

impl Origin {
    /// `memory` is kept until the reply has been sent.
    fn reply(self, engine: &Engine, memory: Arc<Memory>, old: Bytes, result: Served) {
        let status = result.as_ref().err().map_or(0, |&it| it as usize);
        let data = result.ok().flatten().unwrap_or(Buffer::EMPTY);
        let message = Some(RmaMessage::reply(self.reply_id, status, old, data));
        let then = Box::new(move |_| drop(memory));
        engine.start_rma_operation(self.address, RmaOperation { direct: None, message, then });
    }
}

impl Incoming {
    /// Parses a first fragment, and returns the rest of it.
    fn begin(fragment: &[u8]) -> Option<(Self, &[u8])> {
        let (request, rest) = fragment.split_at_checked(size_of::<RequestHeader>())?;
        let request: RequestHeader = bytemuck::pod_read_unaligned(request);
        let (opcode, missing) = (request.opcode()?, request.data_len()?);
        let reduction = match opcode {
            Opcode::Accumulate | Opcode::GetAccumulate => {
                Some(request.reduction().filter(|it| it.divides(request.len))?)
            }
            Opcode::CompareSwap if request.len > mapped::MAX_SWAP_LEN => return None,
            _ => None,
        };
        let (stage, partial, old) = (Stage::Blocks(Vec::new()), Bytes::new(), Bytes::new());
        Some((Self { request, opcode, reduction, stage, missing, stored: 0, partial, old }, rest))
    }

    /// Applies `fragment`, and returns whether it was the last, or `None` if it is malformed.
    fn feed(&mut self, memory: &Memory, mut fragment: &[u8]) -> Option<bool> {
        if let Stage::Blocks(bytes) = &mut self.stage {
            let wanted = self.request.blocks as usize * size_of::<Block>();
            let (blocks, data) = fragment.split_at(fragment.len().min(wanted - bytes.len()));
            if bytes.try_reserve(blocks.len()).is_err() {
                self.missing = self.missing.checked_add(wanted - bytes.len())?;
                self.stage = Stage::Rejected(RmaError::NoMemory);
                return self.feed(memory, fragment);
            }
            bytes.extend_from_slice(blocks);
            if bytes.len() < wanted {
                return Some(false);
            }
            (self.stage, fragment) =
                (locate(memory, &self.request, self.reduction.as_ref(), bytes)?, data);
            if let (Opcode::GetAccumulate, Stage::Data(target, _)) = (self.opcode, &self.stage)
                && self.old.try_reserve_exact(target.len()).is_err()
            {
                self.stage = Stage::Rejected(RmaError::NoMemory);
            }
        }
        self.missing = self.missing.checked_sub(fragment.len())?;
        let Stage::Data(target, words) = &self.stage else { return Some(self.missing == 0) };
        match (self.opcode, &self.reduction) {
            (Opcode::Put, _) => {
                target.write(self.stored, fragment);
                self.stored += fragment.len();
            }
            (Opcode::CompareSwap, _) => {
                self.partial.extend_from_slice(fragment);
                if self.missing == 0 {
                    let (desired, expected) = self.partial.split_at(target.len());
                    self.old.resize(target.len(), 0);
                    mapped::swap(target, words.as_ref(), desired, expected, &mut self.old);
                }
            }
            (Opcode::GetAccumulate, _) if self.request.data_len() == Some(0) => {
                self.old.resize(target.len(), 0);
                match words {
                    Some(words) => words.read(0, target.len(), |at, value| {
                        self.old[at..][..WORD].copy_from_slice(value)
                    }),
                    None => target.read(0, &mut self.old),
                }
            }
            (_, Some(reduction)) => {
                let unit = if words.is_some() { WORD } else { reduction.unit() };
                let fetches = self.opcode == Opcode::GetAccumulate;
                let (first, rest) = match self.partial.len() {
                    0 => (&[][..], fragment),
                    partial => fragment.split_at(fragment.len().min(unit - partial)),
                };
                self.partial.extend_from_slice(first);
                let (whole, tail) = rest.split_at(rest.len() - rest.len() % unit);
                let joined =
                    (self.partial.len() == unit).then(|| self.partial.drain(..).collect::<Bytes>());
                for data in joined.as_deref().into_iter().chain([whole]) {
                    if let Some(words) = words {
                        words.accumulate(reduction, data, self.stored, |_, value| {
                            if fetches {
                                self.old.extend_from_slice(value);
                            }
                        });
                    } else {
                        if fetches {
                            self.old.resize(self.stored + data.len(), 0);
                            target.read(self.stored, &mut self.old[self.stored..]);
                        }
                        reduction.accumulate(data, target, self.stored);
                    }
                    self.stored += data.len();
                }
                self.partial.extend_from_slice(tail);
            }
            _ => {}
        }
        Some(self.missing == 0)
    }
}

/// The memory that `request` names with the layout in `blocks`, or `None` if that is malformed.
fn locate(
    memory: &Memory,
    request: &RequestHeader,
    reduction: Option<&Reduction>,
    blocks: &[u8],
) -> Option<Stage> {
    let RequestHeader { offset, len, .. } = *request;
    let base = displaced(memory.region.start, offset);
    let needs_words = memory.atomics == Atomics::Processor && Words::are_needed(reduction, len);
    // SAFETY: it is called only once the bytes are known to be in the window.
    let words = |layout| needs_words.then(|| unsafe { Words::new(base, layout) }).flatten();
    let target = if blocks.is_empty() {
        // SAFETY: the bytes are in the window, whose memory is there for members to access.
        memory.contains(offset, len).then(|| (unsafe { Buffer::contiguous(base, len) }, None))
    } else {
        let Ok(layout) = TargetLayout::parse(blocks) else {
            return Some(Stage::Rejected(RmaError::NoMemory));
        };
        let layout = layout.filter(|layout| len <= layout.len())?;
        // A get-accumulate's whole reply is held in memory, and its target must not overlap itself.
        if request.opcode() == Some(Opcode::GetAccumulate) && layout.overlaps() {
            return None;
        }
        let inside = layout.is_within(memory, offset);
        let layout = Arc::new(layout);
        // SAFETY: as above.
        inside.then(|| (unsafe { Buffer::scattered(base, len, layout.clone()) }, Some(layout)))
    };
    let stage = target.map(|(target, layout)| Stage::Data(target, words(layout)));
    Some(stage.unwrap_or(Stage::Rejected(RmaError::OutOfRange)))
}
