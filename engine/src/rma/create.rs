//! Creating and freeing windows.
//!
//! The members on a node share one mapping: their control blocks, and then the memory that the
//! window allocates. Where they cannot, each has a mapping of its own.

use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use twill_transport::{Mapping, Region};

use super::{
    Flavor, Member, Window,
    completion::Outstanding,
    control::{Control, DIRECTORY_ENTRIES},
    memory::{Attached, Guards, Memory, Registrar},
    target::serve,
};
use crate::{
    Result,
    comm::{Comm, Private},
    error::fail,
    pt2pt::RemoteKeys,
};

/// Where a new window's memory comes from. All members choose the same variant.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Source {
    /// The program's own.
    Lent {
        /// The first byte.
        base: *mut u8,
        /// The number of bytes.
        size: usize,
    },
    /// New zeroed memory.
    Allocated {
        /// The number of bytes.
        size: usize,
        /// A power of two.
        alignment: usize,
    },
    /// New zeroed memory that all members map. They must be on one node.
    Shared {
        /// The number of bytes.
        size: usize,
        /// A power of two. If the parts are contiguous, only the first is aligned, to a page at most.
        alignment: usize,
        /// Whether the parts may be noncontiguous (`alloc_shared_noncontig`). They are only if all
        /// members allow it.
        apart: bool,
    },
    /// Whatever is [attached](Window::attach) later.
    Dynamic,
}

// SAFETY: it only holds an address, and `Window::create` has the terms for accessing that.
unsafe impl Send for Source {}

/// One member's arguments.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parameters {
    size: usize,
    unit: usize,
    alignment: usize,
    apart: u32,
    flavor: u32,
}

/// A member's remote keys.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MemberKeys {
    memory: RemoteKeys,
    control: RemoteKeys,
    /// Where its allocated memory is in its mapping, or `NO_MEMORY`.
    offset: usize,
}

const NO_MEMORY: usize = usize::MAX;

/// The layout of a mapping that some members share.
struct MappingLayout {
    /// In ascending order.
    ranks: Vec<u32>,
    entries: usize,
    /// The offset of each member's memory, before alignment.
    offsets: Vec<usize>,
    /// It saturates, and then cannot be mapped.
    len: usize,
}

impl MappingLayout {
    fn new(flavor: Flavor, ranks: Vec<u32>, parameters: &[Parameters]) -> Self {
        let page = rustix::param::page_size();
        let paged = |len: usize| len.checked_next_multiple_of(page).unwrap_or(usize::MAX);
        let entries = if flavor == Flavor::Dynamic { DIRECTORY_ENTRIES } else { 0 };
        let mut len = paged(ranks.len() * Control::len(entries));
        let apart = parameters.iter().all(|it| it.apart != 0);
        let place = |&rank: &u32| {
            let (offset, Parameters { size, alignment, .. }) = (len, parameters[rank as usize]);
            len = len.saturating_add(match flavor {
                Flavor::Created | Flavor::Dynamic => 0,
                _ if apart => paged(size.saturating_add(alignment.saturating_sub(page))),
                _ => size,
            });
            offset
        };
        Self { offsets: ranks.iter().map(place).collect(), ranks, entries, len: paged(len) }
    }

    fn index_of(&self, rank: u32) -> Option<usize> {
        self.ranks.binary_search(&rank).ok()
    }

    fn control_region(&self, mapping: Region, index: usize) -> Region {
        let len = Control::len(self.entries);
        Region { start: mapping.start.wrapping_add(index * len), len }
    }

    /// # Safety
    /// `mapping` was made for this layout, and outlives the result.
    unsafe fn control(&self, mapping: Region, index: usize) -> Control {
        // SAFETY: the caller's terms, and the layout has a block for each index.
        unsafe { Control::new(self.control_region(mapping, index).start, self.entries) }
    }
}

impl Window {
    /// Creates a window over the members of `parent`, whose displacements here count `unit` bytes.
    ///
    /// # Safety
    /// Lent memory can be read and written, and keeps its pages, until this fails or [`Self::free`]
    /// succeeds. If this future or the window is dropped instead, that must hold for ever.
    pub async unsafe fn create(parent: &Comm, source: Source, unit: usize) -> Result<Self> {
        if parent.remote_group().is_some() {
            fail!(Comm, "a window needs an intracommunicator; merge the intercommunicator first");
        }
        let (flavor, size, alignment, apart) = match source {
            Source::Lent { size, .. } => (Flavor::Created, size, 1, true),
            Source::Allocated { size, alignment } => (Flavor::Allocated, size, alignment, true),
            Source::Shared { size, alignment, apart } => (Flavor::Shared, size, alignment, apart),
            Source::Dynamic => (Flavor::Dynamic, 0, 1, true),
        };
        // Use the parent's collectives, which are already set up. The window's may never be needed.
        let (engine, me, comm) = (parent.engine(), parent.rank(), parent.dup().await?);
        let mine = Parameters { size, unit, alignment, apart: apart.into(), flavor: flavor as u32 };
        let parameters = parent.allgather_values(mine).await?;
        // Every member computes the layout from these, and a mismatch would overrun the mapping.
        if let Some(rank) = parameters.iter().position(|it| it.flavor != mine.flavor) {
            fail!(RmaFlavor, "the window is {flavor:?} here, but of another flavor at rank {rank}");
        }
        if let Some(rank) = parameters.iter().position(|it| !it.alignment.is_power_of_two()) {
            let alignment = parameters[rank].alignment;
            fail!(Arg, "rank {rank} gave the alignment {alignment}, which is not a power of two");
        }

        let mut neighbours = parent.layout().map_or(vec![me], |it| it.ranks_on_my_node());
        neighbours.sort_unstable();
        let mut layout = MappingLayout::new(flavor, neighbours, &parameters);
        let mut mapping = parent.map_shared(&layout.ranks, layout.len).await?;
        if mapping.is_none() {
            if layout.ranks.len() > 1 {
                tracing::debug!(layout.len, "no shared segment; the window uses private memory");
            }
            layout = MappingLayout::new(flavor, vec![me], &parameters);
            mapping = Private::map(layout.len);
        }
        let has_remote_members = layout.ranks.len() < parameters.len();
        if flavor == Flavor::Shared && has_remote_members {
            fail!(
                RmaShared,
                "the {} ranks cannot share the window's memory; they must be on one node, \
                 with shm in TWILL_TRANSPORTS, and the memory must exist",
                parameters.len()
            );
        }

        let registrar = Registrar { registries: engine.registries().await, has_remote_members };
        let alignment = if parameters.iter().all(|it| it.apart != 0) { alignment } else { 1 };
        // SAFETY: the mapping is the layout's, and lent memory is covered by this function's terms.
        let own =
            mapping.map(|it| unsafe { init_memory(it, &layout, me, source, alignment, registrar) });
        let (memory, keys) = own.unzip();
        serve(&comm, memory.clone()).await;
        let keys = keys.unwrap_or(MemberKeys { offset: NO_MEMORY, ..MemberKeys::zeroed() });
        let all_keys = match parent.allgather_values(keys).await {
            Ok(all_keys) => all_keys,
            Err(error) => {
                serve(&comm, None).await;
                return Err(error);
            }
        };
        let failed = all_keys.iter().position(|it| it.offset == NO_MEMORY);
        let (None, Some(memory)) = (failed, memory) else {
            serve(&comm, None).await;
            let rank = failed.unwrap_or(me as usize);
            fail!(NoMem, "rank {rank} cannot allocate a window of {} bytes", parameters[rank].size);
        };

        let mapped = memory.mapping.region();
        let is_allocated = matches!(flavor, Flavor::Allocated | Flavor::Shared);
        let member = |(rank, address): (usize, _)| {
            let (Parameters { size, unit, .. }, keys) = (parameters[rank], all_keys[rank]);
            let index = layout.index_of(rank as u32);
            let part = Region { start: mapped.start.wrapping_add(keys.offset), len: size };
            Member {
                address,
                size,
                unit,
                mapped: match rank == me as usize {
                    true => Some(memory.region),
                    false => index.filter(|_| is_allocated).map(|_| part),
                },
                // SAFETY: the window holds the mapping, through `memory`.
                control: index.map(|index| unsafe { layout.control(mapped, index) }),
                memory_keys: keys.memory,
                control_keys: keys.control,
                epoch: Default::default(),
                in_flight: Default::default(),
            }
        };
        let members: Box<[_]> = comm.group().addresses().enumerate().map(member).collect();
        log_access_methods(flavor, &members);
        memory.control.update_attention(comm.engine());
        Ok(Self {
            receives_messages: members.iter().any(|member| member.mapped.is_none()),
            attention: Default::default(),
            outstanding: Arc::new(Outstanding::new(members.len())),
            comm,
            flavor,
            memory,
            members,
            active: Default::default(),
            passive: Default::default(),
            idle_calls: 0.into(),
        })
    }

    /// Fails if an epoch is open that [`Self::free`] would not end.
    pub fn check_idle(&self) -> Result<()> {
        self.check_no_access_epoch()?;
        self.active.check_not_posted()
    }

    /// Waits until no member uses the window, and releases its memory.
    pub async fn free(self) -> Result<()> {
        let flushed = self.complete(None).await;
        self.comm.barrier().await?;
        serve(&self.comm, None).await;
        flushed
    }
}

/// Sets up this process's part of the window.
///
/// # Safety
/// `mapping` was made for `layout`, and lent memory keeps its pages while the result lives.
unsafe fn init_memory(
    mapping: Box<dyn Mapping>,
    layout: &MappingLayout,
    me: u32,
    source: Source,
    alignment: usize,
    registrar: Registrar,
) -> (Arc<Memory>, MemberKeys) {
    let (mapped, index) =
        (mapping.region(), layout.index_of(me).expect("the layout includes this rank"));
    let first = mapped.start.addr() + layout.offsets[index];
    // The layout has padding only for alignments above a page.
    let padding =
        if alignment > rustix::param::page_size() { first.wrapping_neg() % alignment } else { 0 };
    let offset = layout.offsets[index] + padding;
    let region = match source {
        Source::Lent { base, size } => Region { start: base, len: size },
        Source::Allocated { size, .. } | Source::Shared { size, .. } => {
            Region { start: mapped.start.wrapping_add(offset), len: size }
        }
        Source::Dynamic => Region { start: std::ptr::null_mut(), len: 0 },
    };
    let (mut guards, regions) = (Guards::new(), [region, layout.control_region(mapped, index)]);
    // SAFETY: the caller's terms, and the result holds the mapping longer than the guards.
    let [memory, control_keys] = regions.map(|it| unsafe { registrar.register(it, &mut guards) });
    // SAFETY: the caller's terms, and the result holds the mapping.
    let control = unsafe { layout.control(mapped, index) };
    let attached = matches!(source, Source::Dynamic).then(|| Mutex::new(Attached::new()));
    let atomics = control_keys.atomics();
    let own = Memory { _guards: guards, region, control, atomics, attached, registrar, mapping };
    (Arc::new(own), MemberKeys { memory, control: control_keys, offset })
}

/// Logs how many members are reached in each way. A link may still refuse RDMA.
fn log_access_methods(flavor: Flavor, members: &[Member]) {
    let count = |test: fn(&Member) -> bool| members.iter().filter(|it| test(it)).count();
    tracing::debug!(
        ?flavor,
        load_store = count(|it| it.mapped.is_some()),
        rdma = count(|it| it.mapped.is_none() && !it.control_keys.is_empty()),
        messages = count(|it| it.mapped.is_none() && it.control_keys.is_empty()),
        cpu_locks = count(|it| it.control.is_some()),
        rdma_locks = count(|it| it.control.is_none() && it.control_keys.for_atomics().is_some()),
        message_locks = count(|it| it.control.is_none() && it.control_keys.for_atomics().is_none()),
        "created a window"
    );
}
