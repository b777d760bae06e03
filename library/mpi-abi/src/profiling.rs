//! Tells the profile about a C call: where it was made, and how long its buffer is.
//!
//! Stable Rust cannot ask for a return address, and unwinding takes microseconds. So the first call
//! at each stack depth unwinds and notes where on the stack the program's return address is, and
//! later calls read it from there.

use std::cell::RefCell;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
pub use twill_profile::record::{Routine, is_on, leave};
use twill_profile::{
    Location,
    record::{self, SiteId},
};

use crate::{
    argument::{CHandle, FromC, Handles},
    caller,
    handle::Handle,
    objects::{Communicator, Object, Type},
};

/// A recursive program may call at ever new depths. Past so many they are learnt anew.
const MOST_DEPTHS: usize = 1 << 14;
/// The bits of a saved return address that are no signature.
const ADDRESS: usize = (1 << 48) - 1;

#[derive(Default)]
struct Slots {
    addresses: SmallVec<[usize; 2]>,
    /// The return address that was found last, and its site.
    last: (usize, Option<SiteId>),
}

/// Each key begins with a routine's address.
#[derive(Default)]
struct Known {
    /// By stack pointer: the words of the stack that have held a return address, the lowest first.
    slots: FxHashMap<[usize; 2], Slots>,
    /// By return address.
    sites: FxHashMap<[usize; 2], Option<SiteId>>,
}

thread_local!(static KNOWN: RefCell<Known> = RefCell::default());

/// Begins the record of a call. Only its entry point calls this.
#[cold]
#[inline(never)]
pub fn enter(routine: &'static Routine, bytes: Option<u64>) {
    let marker = 0_usize;
    let depth = std::ptr::from_ref(&marker).expose_provenance();
    let site = |known: &RefCell<Known>| known.try_borrow_mut().ok()?.site(routine, depth);
    record::enter(routine, bytes, || KNOWN.try_with(site).ok().flatten());
}

impl Known {
    #[inline(always)]
    fn site(&mut self, routine: &'static Routine, depth: usize) -> Option<SiteId> {
        let id = std::ptr::from_ref(routine).addr();
        if let Some(Slots { addresses, last }) = self.slots.get_mut(&[id, depth]) {
            for &slot in addresses.iter() {
                // SAFETY: it was in a frame of this thread above the same depth.
                let word = unsafe { read_word(slot) };
                if last.0 == word && last.1.is_some() {
                    return last.1;
                }
                if let Some(&site) = self.sites.get(&[id, word]) {
                    *last = (word, site);
                    return site;
                }
            }
        }
        self.learn(routine, depth)
    }

    #[cold]
    #[inline(never)]
    fn learn(&mut self, routine: &'static Routine, depth: usize) -> Option<SiteId> {
        let Some((_, Some(frame))) = caller::find_frame() else {
            return record::site(routine, Location::default());
        };
        let (id, returns_to) = (std::ptr::from_ref(routine).addr(), frame.returns_to & ADDRESS);
        if self.slots.len() >= MOST_DEPTHS {
            self.slots.clear();
        }
        let mut words = (depth..frame.stack).step_by(size_of::<usize>()).rev();
        // SAFETY: they are the frames of the calls that led here.
        if let Some(slot) = words.find(|&it| unsafe { read_word(it) } == returns_to) {
            let slots = &mut self.slots.entry([id, depth]).or_default().addresses;
            slots.binary_search(&slot).err().inspect(|&at| slots.insert(at, slot));
        }
        *self
            .sites
            .entry([id, returns_to])
            .or_insert_with(|| record::site(routine, frame.location()))
    }
}

/// # Safety
/// `address` is that of a word on this thread's stack.
#[inline(always)]
unsafe fn read_word(address: usize) -> usize {
    // SAFETY: the caller's promise. The compiler knows nothing of that memory.
    unsafe { std::ptr::with_exposed_provenance::<usize>(address).read_volatile() & ADDRESS }
}

/// The bytes of `count` items, unless the call will refuse them.
///
/// # Safety
/// The terms of a call.
pub unsafe fn bytes(count: impl Into<i64>, datatype: Handle) -> Option<u64> {
    // SAFETY: the caller's terms.
    let size = unsafe { Type::find(datatype) }?.raw.size();
    u64::try_from(count.into()).ok()?.checked_mul(size as u64)
}

/// How many ranks a collective on `comm` sends to, or reduces for.
///
/// # Safety
/// The terms of a call.
pub unsafe fn peers(comm: Handle, which: Peers) -> Option<usize> {
    // SAFETY: the caller's terms.
    let comm = unsafe { Communicator::find(comm) }?.if_created()?;
    Some(match which {
        Peers::Targets => comm.targets().size() as usize,
        Peers::Members => comm.size() as usize,
        Peers::Neighbours => comm.neighbours().ok()?.1.len(),
    })
}

pub enum Peers {
    Targets,
    Members,
    Neighbours,
}

/// The bytes of as many blocks as there are `peers`.
///
/// # Safety
/// The terms of a call.
pub unsafe fn sum<C: Into<i64>>(
    peers: usize,
    counts: *const C,
    datatype: impl Fn(usize) -> Option<Handle>,
) -> Option<u64> {
    if counts.is_null() {
        return None;
    }
    // SAFETY: the caller's terms.
    let block = |at| unsafe {
        match counts.add(at).read().into() {
            0 => Some(0),
            count => bytes(count, datatype(at)?),
        }
    };
    (0..peers).try_fold(0_u64, |sum, at| sum.checked_add(block(at)?))
}

/// # Safety
/// The terms of a call.
pub unsafe fn handle_at(handles: *mut CHandle, at: usize) -> Option<Handle> {
    // SAFETY: the caller's terms.
    unsafe { Some(<Handles>::from_c(handles, "").ok()?.cells(at + 1).ok()?.nth(at)?.get()) }
}
