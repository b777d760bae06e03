//! One-sided communication (MPI 4.1, chapter 12).
//!
//! A [`Window`] uses loads and stores on a member whose memory is mapped here. For any other it
//! starts an [`RmaOperation`](crate::pt2pt::RmaOperation), which is RDMA or an active message.
//!
//! | file | concern |
//! |---|---|
//! | `create`, `memory` | creating and freeing a window; registering this process's memory |
//! | `access` | put, get and accumulate at the origin; `mapped` does them by loads and stores |
//! | `adapter`, `words` | accumulates by an adapter's atomics, and by the CPU's beside those |
//! | `wire`, `layout`, `target` | the active messages, their datatypes, and their handler |
//! | `completion` | counting outstanding operations, and flushing them |
//! | `active`, `passive` | active and passive target synchronization |
//! | `lock` | the algorithm of the window lock |
//! | `control`, `rdma` | a member's control block, when mapped here and when reached by RDMA |

mod access;
mod active;
mod adapter;
mod attention;
mod completion;
mod control;
mod create;
mod layout;
mod lock;
mod mapped;
mod memory;
mod passive;
mod rdma;
mod target;
mod wire;
mod words;

use std::sync::{
    Arc, Mutex, OnceLock,
    atomic::{AtomicU8, Ordering::Relaxed},
};

pub use access::{Access, Target};
pub use create::Source;
pub use lock::Lock;
pub(crate) use target::OneSided;
use twill_transport::Region;

use crate::{
    Result,
    comm::{Comm, NO_PROCESS},
    error::fail,
    group::{Address, Group},
    pt2pt::{Engine, RemoteKeys},
};

/// The origin of a window's memory (`MPI_WIN_CREATE_FLAVOR`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    /// The program provided it.
    Created,
    /// Twill allocated it.
    Allocated,
    /// Twill allocated it, and every member maps all of it.
    Shared,
    /// The program attaches it later.
    Dynamic,
}

/// Memory that the members of a group access without involving its owner.
///
/// Dropping one that was not [freed](Self::free) leaks its memory, which other members may still
/// access.
pub struct Window {
    /// A private duplicate, for collectives and synchronization. Its id names the window on the
    /// wire.
    comm: Comm,
    flavor: Flavor,
    memory: Arc<memory::Memory>,
    members: Box<[Member]>,
    outstanding: Arc<completion::Outstanding>,
    active: active::Active,
    passive: passive::Passive,
    /// Whether any member may send active messages here.
    receives_messages: bool,
    attention: attention::Attention,
    /// Counts the calls that had nothing to wait for.
    idle_calls: AtomicU8,
}

/// One member's part of the window, as seen from this process.
struct Member {
    address: Address,
    size: usize,
    unit: usize,
    /// Its memory and its control block, where they are mapped here.
    mapped: Option<Region>,
    control: Option<control::Control>,
    memory_keys: RemoteKeys,
    control_keys: RemoteKeys,
    epoch: passive::AtomicEpochState,
    /// Allocated by the first accumulate that may use its adapter.
    in_flight: OnceLock<Arc<Mutex<adapter::InFlight>>>,
}

/// A member's memory, as this process may load and store it.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    /// The first byte, or null.
    pub base: *mut u8,
    /// The number of bytes, which is 0 if they are not mapped here.
    pub size: usize,
    /// The bytes in one unit of displacement.
    pub unit: usize,
}

impl Window {
    /// The engine that it belongs to.
    #[inline]
    pub fn engine(&self) -> &Arc<Engine> {
        self.comm.engine()
    }

    /// Its members.
    pub fn group(&self) -> &Group {
        self.comm.group()
    }

    /// The origin of its memory.
    pub fn flavor(&self) -> Flavor {
        self.flavor
    }

    /// This process's memory.
    pub fn own_part(&self) -> Part {
        self.members[self.comm.rank() as usize].part()
    }

    /// The memory of `rank`, or for [`NO_PROCESS`] of the first member that has any.
    pub fn part(&self, rank: u32) -> Result<Part> {
        if self.flavor == Flavor::Dynamic {
            fail!(RmaFlavor, "a dynamic window has no memory that other ranks could map");
        }
        if rank != NO_PROCESS {
            return Ok(self.member(rank)?.part());
        }
        let first = self.members.iter().find(|member| member.size > 0).map(Member::part);
        Ok(first.unwrap_or(Part { base: std::ptr::null_mut(), ..self.members[0].part() }))
    }

    #[inline]
    fn member(&self, rank: u32) -> Result<&Member> {
        match self.members.get(rank as usize) {
            Some(member) => Ok(member),
            None => {
                let (rank, last) = (rank as i32, self.members.len() - 1);
                fail!(Rank, "there is no rank {rank}; the window's ranks are 0 to {last}")
            }
        }
    }

    /// Makes progress in a call that needed none, since the program may be looping on that call
    /// until a peer has done something.
    #[inline]
    fn progress_if_idle(&self) {
        const UNSERVED_INTERVAL: u8 = 64;
        let calls = self.idle_calls.load(Relaxed).wrapping_add(1);
        self.idle_calls.store(calls, Relaxed);
        if self.receives_messages || calls.is_multiple_of(UNSERVED_INTERVAL) {
            self.engine().progress();
        }
    }
}

impl Member {
    fn part(&self) -> Part {
        let (base, size) = self.mapped.map_or((std::ptr::null_mut(), 0), |it| (it.start, it.len));
        Part { base, size, unit: self.unit }
    }
}
