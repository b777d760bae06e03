//! Memory for a program's buffers that peers map, so that they copy it without the kernel.
//!
//! A process has one heap: a memfd that is mapped whole, and only grows. So a peer's view never goes
//! stale, and an address is turned into an offset with no lock.

mod blocks;
mod fork;
mod view;

use std::{
    ops::Range,
    os::fd::OwnedFd,
    ptr,
    sync::{
        LazyLock, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicPtr, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
};

use blocks::{Blocks, CAPACITY};
use rustix::{
    fs::{self, FallocateFlags, SealFlags},
    mm::{self, MapFlags, MprotectFlags, ProtFlags},
    process::{Resource, getrlimit},
};
use twill_transport::{Mapping, Region};
pub use view::View;

use crate::{node, ring::MAX_PAYLOAD, whereabouts::Whereabouts};

/// Longer blocks are more likely a program's working set, which is better off on huge pages.
const LONGEST: usize = 64 << 20;
const PURPOSE: &str = "heap";
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

static HEAP: Mutex<Heap> = Mutex::new(Heap { backing: Backing::Unmade, blocks: Blocks::new() });
/// Where the heap starts, and how much of it is accessible. They change under the lock, `START` first.
static START: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());
static MAPPED: AtomicUsize = AtomicUsize::new(0);
/// The heap's [`Whereabouts`], once it is made. Peers read it by cross-memory attach.
static NOTICE: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];

enum Backing {
    Unmade,
    File(OwnedFd),
    Impossible,
}

struct Heap {
    backing: Backing,
    blocks: Blocks,
}

/// A block that is the program's until this is dropped.
pub struct Loan(Region);

fn heap() -> MutexGuard<'static, Heap> {
    HEAP.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Allows the process a heap, and gives the address of its notice. A limit on address space rules
/// that out, since views of peers' heaps would use it up.
pub fn permit() -> Option<u64> {
    static FORKS_ARE_WATCHED: LazyLock<bool> = LazyLock::new(fork::watch);
    let possible = getrlimit(Resource::As).current.is_none() && *FORKS_ARE_WATCHED;
    possible.then(|| NOTICE.as_ptr().expose_provenance() as u64)
}

/// Lends `len` bytes, unless they would go in one message anyway or the heap cannot hold them. It
/// needs [`permit`].
pub fn lend(len: usize) -> Option<Loan> {
    if !(MAX_PAYLOAD + 1..=LONGEST).contains(&len) {
        return None;
    }
    let Heap { backing, blocks } = &mut *heap();
    if let Backing::Unmade = backing {
        *backing = make().map_or(Backing::Impossible, Backing::File);
    }
    let Backing::File(file) = backing else { return None };
    let offset = blocks.lend(len, |end| map_up_to(file, end), |range| release(file, range))?;
    Some(Loan(Region { start: START.load(SeqCst).wrapping_add(offset), len }))
}

/// Where `region` is in the heap, if all of it is there.
pub fn offset_of(region: Region) -> Option<u64> {
    let mapped = MAPPED.load(SeqCst);
    let offset = region.start.addr().wrapping_sub(START.load(SeqCst).addr());
    (offset < mapped && region.len <= mapped - offset).then_some(offset as u64)
}

fn make() -> Option<OwnedFd> {
    // With strict accounting a shortage must fail the allocation, and here it would be a signal.
    if node::read("/proc/sys/vm/overcommit_memory")? == "2" {
        return None;
    }
    let (file, place) = Whereabouts::create(PURPOSE, 0, SealFlags::empty())?;
    // Peers open it the same way, and would fail too.
    place.open(PURPOSE)?;
    // SAFETY: the kernel chooses the address, so no other mapping is replaced.
    let room = unsafe {
        mm::mmap(ptr::null_mut(), CAPACITY, ProtFlags::empty(), MapFlags::SHARED, &file, 0)
    };
    START.store(room.ok()?.cast(), SeqCst);
    let words: [u64; 3] = bytemuck::cast(place);
    NOTICE.iter().zip(words).for_each(|(notice, word)| notice.store(word, SeqCst));
    Some(file)
}

/// Only what is needed is accessible, since a program that locks its memory gets pages for all of it.
fn map_up_to(file: &OwnedFd, end: usize) -> Option<()> {
    let mapped = MAPPED.load(SeqCst);
    if end <= mapped {
        return Some(());
    }
    // Past the limit on a file's size, the kernel would send a fatal signal.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| end as u64 > limit) {
        return None;
    }
    fs::ftruncate(file, end as u64).ok()?;
    let at = START.load(SeqCst).wrapping_add(mapped).cast();
    // SAFETY: this is a part of our own mapping, and the file now reaches its end.
    unsafe { mm::mprotect(at, end - mapped, MprotectFlags::READ | MprotectFlags::WRITE) }.ok()?;
    MAPPED.store(end, SeqCst);
    Some(())
}

/// If this fails, the pages only stay.
fn release(file: &OwnedFd, range: Range<usize>) {
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let _ = fs::fallocate(file, punch, range.start as u64, range.len() as u64);
}

// SAFETY: a block stays mapped for good, and is not lent again before this is dropped.
unsafe impl Mapping for Loan {
    fn region(&self) -> Region {
        self.0
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let offset = self.0.start.addr() - START.load(SeqCst).addr();
        let Heap { backing, blocks } = &mut *heap();
        if let Backing::File(file) = backing {
            blocks.take_back(offset, |range| release(file, range));
        }
    }
}
