//! Put, get and accumulate at the origin: argument checks, and the choice between loads and stores,
//! RDMA and an active message.

use std::sync::Arc;

use twill_transport::{Atomics, Operation, Region};

use super::{
    Flavor, Member, Window,
    adapter::Claim,
    control::{DIRECTORY, DIRECTORY_ENTRIES, DirectoryEntry},
    layout::{self, TargetLayout},
    mapped::{self, MAX_SWAP_LEN},
    rdma,
    wire::{Opcode, RequestHeader},
    words::Words,
};
use crate::{
    Buffer, Result,
    comm::NO_PROCESS,
    datatype::{Datatype, displaced},
    error::fail,
    op::{Op, Predefined, Reduction},
    pt2pt::{RdmaAccess, RemoteKeys, RmaMessage, RmaOperation},
    worker::{Completer, Request},
};

/// Up to this many bytes, a message to an active target on this node is faster than a system call.
const MAX_SHORT_MESSAGE: usize = 8 << 10;

/// The memory of a member that an access touches.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    /// The member, or [`NO_PROCESS`].
    pub rank: u32,
    /// From the member's base, in its units.
    pub displacement: isize,
    /// The number of items.
    pub count: usize,
    /// The type of each.
    pub datatype: &'a Datatype,
}

impl Target<'_> {
    /// # Safety
    /// Its items at `base` are `memory`, which is in a window.
    unsafe fn words(&self, base: *mut u8, memory: &Buffer) -> Result<Option<Words>> {
        let (base, layout) = match memory.region() {
            Some(region) => (region.start, None),
            None => {
                let blocks = layout::describe(self.datatype, self.count)?;
                let layout = TargetLayout::parse(bytemuck::cast_slice(&blocks))?;
                (base, Some(Arc::new(layout.expect("a datatype has no empty runs"))))
            }
        };
        // SAFETY: the caller's terms.
        Ok(unsafe { Words::new(base, layout) })
    }
}

/// What to do at a [`Target`]. The buffers are borrowed until the access is locally complete.
#[non_exhaustive]
pub enum Access {
    /// Stores these bytes.
    Put(Buffer),
    /// Loads into these bytes.
    Get(Buffer),
    /// Sets each element to `data op element`, atomically.
    Accumulate {
        /// The operands, which are empty for [`Predefined::NoOp`].
        data: Buffer,
        /// The operation.
        op: Predefined,
        /// Receives the previous values.
        old: Option<Buffer>,
    },
    /// Replaces one element if it is as expected, atomically.
    CompareSwap {
        /// The new value.
        desired: Buffer,
        /// The value that must be there.
        expected: Buffer,
        /// Receives the previous value.
        old: Buffer,
    },
}

impl Access {
    /// The packed bytes that it touches, of a target that has `size`.
    #[inline]
    fn len(&self, size: usize) -> Result<usize> {
        let fits = |len: usize, capacity: usize, place| match len <= capacity {
            true => Ok(len),
            false => {
                fail!(Truncate, "{len} bytes do not fit in the {place} buffer of {capacity} bytes")
            }
        };
        match self {
            Self::Put(data) => fits(data.len(), size, "target"),
            Self::Get(buffer) => fits(size, buffer.len(), "origin"),
            Self::Accumulate { data, op, old } => {
                let len = match (op, old) {
                    (Predefined::NoOp, _) if !data.is_empty() => {
                        fail!(Count, "{op:?} takes no operands, but has {} bytes", data.len())
                    }
                    (Predefined::NoOp, Some(_)) => size,
                    _ => data.len(),
                };
                fits(fits(len, size, "target")?, old.as_ref().map_or(len, Buffer::len), "result")
            }
            Self::CompareSwap { desired, expected, old } => {
                if size > MAX_SWAP_LEN || [desired, expected, old].iter().any(|it| it.len() != size)
                {
                    fail!(
                        Type,
                        "a swap takes one element of up to {MAX_SWAP_LEN} bytes, not {size}"
                    );
                }
                Ok(size)
            }
        }
    }

    #[inline]
    fn reduction(&self, datatype: &Datatype, len: usize) -> Result<Option<Reduction>> {
        let Self::Accumulate { op, .. } = self else { return Ok(None) };
        if datatype.uniform_primitive().is_none() {
            fail!(Type, "an accumulate needs elements of one predefined type, not {datatype}");
        }
        let reduction = Op::predefined(*op).bind(datatype)?;
        if !reduction.divides(len) {
            fail!(Type, "{len} bytes are not a whole number of elements of {datatype}");
        }
        Ok(Some(reduction))
    }
}

/// An access that has passed its checks.
pub(super) struct Checked<'a> {
    pub(super) target: Target<'a>,
    /// The target's displacement in bytes.
    offset: isize,
    /// The target's memory, if it is mapped here. Otherwise only its layout is valid.
    pub(super) memory: Buffer,
    pub(super) len: usize,
    reduction: Option<Reduction>,
    is_passive: bool,
}

impl Window {
    /// Starts an access. It is complete when its epoch ends, or after a flush.
    #[inline]
    pub async fn access(&self, access: Access, target: Target<'_>) -> Result<()> {
        self.issue(access, target, false).await.map(drop)
    }

    /// The address of `len` bytes of a member, if loads and stores may reach them now. A put or get
    /// is then one copy.
    #[inline(always)]
    pub fn mapped_target(&self, rank: u32, displacement: usize, len: usize) -> Option<*mut u8> {
        let member = self.members.get(rank as usize).filter(|it| it.control.is_some())?;
        let (memory, offset) = (member.mapped?, displacement.checked_mul(member.unit)?);
        let is_inside = self.flavor != Flavor::Dynamic && offset <= member.size.checked_sub(len)?;
        is_inside.then(|| self.open_epoch(rank))?.map(|_| memory.start.wrapping_add(offset))
    }

    /// Combines one element into a [mapped target](Self::mapped_target), and fetches the `old` one,
    /// unless that would have to wait.
    #[inline(always)]
    pub fn try_fetch_and_op(
        &self,
        reduction: &Reduction,
        data: &Buffer,
        old: &Buffer,
        rank: u32,
        displacement: usize,
    ) -> Option<()> {
        let data = data.bytes()?;
        let (start, len) = (self.mapped_target(rank, displacement, data.len())?, data.len());
        let member = &self.members[rank as usize];
        let control =
            member.control.filter(|_| member.control_keys.atomics() != Atomics::Processor)?;
        let _guard = control.try_lock_accumulate(self.engine())?;
        // SAFETY: it is window memory, and the lock keeps other accumulates from it.
        let target = unsafe { std::slice::from_raw_parts_mut(start, len) };
        old.write_if_fits(target).then(|| reduction.apply(data, target))
    }

    /// Starts an access, whose request completes when its buffers may be reused.
    pub async fn request(&self, access: Access, target: Target<'_>) -> Result<Request> {
        let request = self.issue(access, target, true).await?;
        Ok(request.unwrap_or_else(|| {
            self.progress_if_idle();
            Request::succeeded()
        }))
    }

    /// Returns a request if one is `wanted` and the access is not complete yet.
    #[inline]
    async fn issue(
        &self,
        access: Access,
        target: Target<'_>,
        wanted: bool,
    ) -> Result<Option<Request>> {
        if target.rank == NO_PROCESS {
            return Ok(None);
        }
        let member = self.member(target.rank)?;
        let is_passive = self.check_epoch(target.rank).await?;
        let size = target.datatype.packed_size(target.count)?;
        let len = access.len(size)?;
        if len < size {
            target.datatype.check_whole_elements(len)?;
        }
        if len == 0 {
            return Ok(None);
        }
        let reduction = access.reduction(target.datatype, len)?;
        let offset = self.locate(member, target)?;
        let base = displaced(member.mapped.map_or(std::ptr::null_mut(), |it| it.start), offset);
        // SAFETY: it is touched only if it is mapped, and then it was found to be in the window.
        let memory = unsafe { target.datatype.buffer(base, target.count) }?;
        let (Some(_), Some(control)) = (member.mapped, member.control) else {
            self.outstanding.throttle().await;
            let (request, completer) = wanted.then(Request::pending).unzip();
            let checked = Checked { target, offset, memory, len, reduction, is_passive };
            if matches!(access, Access::Put(_) | Access::Get(_)) || !self.may_use_adapter(member) {
                self.dispatch(member, access, checked, None, completer)?;
            } else {
                Box::pin(async move {
                    let mut access = access;
                    let claim = self.claim(member, &mut access, &checked).await;
                    self.dispatch(member, access, checked, Some(claim), completer)
                })
                .await?;
            }
            return Ok(request);
        };
        match &access {
            Access::Put(data) => mapped::copy(data, &memory, 0, len),
            Access::Get(buffer) => mapped::copy(&memory, buffer, 0, len),
            _ => {
                let (engine, reduction) = (self.engine(), reduction.as_ref());
                let needs_words = member.control_keys.atomics() == Atomics::Processor
                    && Words::are_needed(reduction, len);
                // SAFETY: as for `memory`.
                let words = needs_words.then(|| unsafe { target.words(base, &memory) });
                let words = words.transpose()?.flatten();
                let words = words.as_ref();
                mapped::atomically(engine, control, &access, reduction, &memory, words, len).await;
            }
        }
        Ok(None)
    }

    /// The target's displacement in bytes, after the range checks that the origin can make.
    #[inline]
    fn locate(&self, member: &Member, target: Target<'_>) -> Result<isize> {
        let Target { rank, displacement, count, datatype } = target;
        if displacement < 0 {
            fail!(Disp, "the displacement cannot be negative, but is {displacement}");
        }
        let (low, len) = match datatype.primitive() {
            Some(_) if datatype.is_contiguous() => (0, count * datatype.size()),
            _ => datatype.span(count)?,
        };
        let offset = displacement.saturating_mul(member.unit as isize);
        let first = offset.saturating_add(low);
        if self.flavor != Flavor::Dynamic {
            if first < 0 || first as usize + len > member.size {
                let size = member.size;
                fail!(
                    RmaRange,
                    "{len} bytes at offset {first} exceed rank {rank}'s window of {size} bytes"
                );
            }
        } else if member.mapped.is_some() && !self.memory.contains(first, len) {
            let blocks = layout::describe(datatype, count)?;
            if !blocks.iter().all(|block| block.is_within(&self.memory, offset)) {
                fail!(RmaRange, "{len} bytes at {first:#x} are not all attached at rank {rank}");
            }
        }
        Ok(offset)
    }

    /// Starts an access as an RMA operation.
    fn dispatch(
        &self,
        member: &Member,
        access: Access,
        checked: Checked<'_>,
        mut claim: Option<Claim>,
        completer: Option<Completer>,
    ) -> Result<()> {
        let prefers_message = member.control.is_some_and(|control| match checked.is_passive {
            // Only a flush times the answer.
            true => {
                completer.is_none()
                    && control.is_attentive()
                    && self.attention.chooses_message(checked.len)
            }
            false => checked.len <= MAX_SHORT_MESSAGE,
        });
        let atomic = claim.as_ref().and_then(|it| it.transfer).map(|(operation, _)| operation);
        let local = match &access {
            Access::Put(data) => data.region().map(|it| (Operation::Put, it.start)),
            Access::Get(buffer) => buffer.region().map(|it| (Operation::Get, it.start)),
            Access::Accumulate { old: Some(old), .. } | Access::CompareSwap { old, .. } => {
                atomic.zip(old.region().map(|it| it.start))
            }
            Access::Accumulate { old: None, .. } => None,
        };
        let (len, peer) = (checked.len, member.address);
        let pair = local.zip(checked.memory.region()).filter(|_| !prefers_message);
        let has_reply = !matches!(access, Access::Put(_) | Access::Accumulate { old: None, .. });
        let message = Some(self.describe(access, &checked)?);
        let mut then = self.outstanding.begin(checked.target.rank, pair.is_some(), completer);
        // Without a reply, the claim lasts until this returns, and so past `record_posted`.
        if let Some(claim) = claim.take_if(|_| has_reply) {
            then = Box::new(move |outcome| {
                drop(claim);
                then(outcome)
            });
        }
        let mut rma = RmaOperation { direct: None, message, then };
        let Some(((operation, start), there)) = pair else {
            self.engine().start_rma_operation(peer, rma);
            if !has_reply {
                self.outstanding.record_posted(checked.target.rank);
            }
            return Ok(());
        };
        let (local, first) = (Region { start, len }, there.start.addr());
        let scope = member.control_keys.atomics();
        let direct = move |keys: RemoteKeys| {
            let remote = match atomic {
                Some(_) => keys.for_atomics().filter(|it| it.atomics() == scope)?,
                None => keys,
            };
            // SAFETY: the bytes are the start of the access's buffer, which is valid until it
            // completes.
            Some(unsafe { RdmaAccess::new(operation, local, remote) })
        };
        rma.direct = match (self.flavor, member.control) {
            (Flavor::Dynamic, Some(control)) => control.keys_for(first, len).and_then(direct),
            (Flavor::Dynamic, None) if member.control_keys.crosses_nodes() => {
                // Read the directory each time: a cached key may have been deregistered, and using
                // it would break the link.
                let (engine, at) = (Arc::clone(self.engine()), member.control_keys.at(DIRECTORY));
                self.engine().spawn_detached(async move {
                    let words = DIRECTORY_ENTRIES * size_of::<DirectoryEntry>() / size_of::<u64>();
                    let read = rdma::fetch(&engine, peer, Operation::Get, at, words).await;
                    let words = read.ok().flatten().unwrap_or_default();
                    let mut entries = bytemuck::cast_slice::<_, DirectoryEntry>(&words).iter();
                    rma.direct = entries.find_map(|it| it.keys_for(first, len)).and_then(direct);
                    engine.start_rma_operation(peer, rma);
                });
                return Ok(());
            }
            (Flavor::Dynamic, None) => None,
            _ => direct(member.memory_keys.at(first)),
        };
        self.engine().start_rma_operation(peer, rma);
        Ok(())
    }

    /// An access as a message.
    fn describe(&self, access: Access, checked: &Checked<'_>) -> Result<RmaMessage> {
        let Checked { target, len, .. } = *checked;
        let (offset, blocks) = match checked.memory.region() {
            Some(there) => (there.start.addr() as isize, Vec::new()),
            None => (checked.offset, layout::describe(target.datatype, target.count)?),
        };
        let Ok(count) = u32::try_from(blocks.len()) else {
            fail!(Type, "{} blocks in the target exceed the limit of {}", blocks.len(), u32::MAX);
        };
        let message = |opcode, copied: &[u8], data, buffer: Option<Buffer>| {
            let mut header = RequestHeader::new(opcode);
            (header.blocks, header.offset, header.len) = (count, offset, len);
            let header = checked.reduction.as_ref().map_or(header, |it| header.with_reduction(it));
            self.message(header, &blocks, copied, data, buffer.map(|buffer| buffer.first(len)))
        };
        match access {
            Access::Put(data) => message(Opcode::Put, &[], data, None),
            Access::Get(buffer) => message(Opcode::Get, &[], Buffer::EMPTY, Some(buffer)),
            Access::Accumulate { data, old: None, .. } => {
                message(Opcode::Accumulate, &[], data, None)
            }
            Access::Accumulate { data, old, .. } => message(Opcode::GetAccumulate, &[], data, old),
            Access::CompareSwap { desired, expected, old } => {
                let operands = mapped::operands(&desired, &expected);
                message(Opcode::CompareSwap, &operands[..2 * len], Buffer::EMPTY, Some(old))
            }
        }
    }
}
