//! Each thread's spare request slots, so that starting an operation needs no allocation and no
//! atomic operation.

use std::cell::RefCell;

use super::{Request, Slot};

/// The most spare slots that a thread keeps.
const KEPT: usize = 1 << 14;

thread_local! {
    // The boxes are what is being recycled.
    #[allow(clippy::vec_box)]
    static SPARE: RefCell<Vec<Box<Slot>>> = const { RefCell::new(Vec::new()) };
    static ORPHANS: RefCell<Orphans> = const { RefCell::new(Orphans(Vec::new())) };
}

#[inline(always)]
pub(super) fn take() -> Box<Slot> {
    let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
    spare.ok().flatten().unwrap_or_else(allocate)
}

#[cold]
fn allocate() -> Box<Slot> {
    Box::new(Slot::pending())
}

#[inline(always)]
pub(super) fn give(slot: Box<Slot>) {
    // A thread that is ending frees the slot instead.
    let _ = SPARE.try_with(|spare| {
        let mut spare = spare.borrow_mut();
        if spare.len() < KEPT {
            spare.push(slot);
        }
    });
}

/// Requests dropped before their end. Keeping them here spares every completion an atomic swap.
struct Orphans(Vec<Request>);

#[cold]
pub(super) fn adopt(request: Request) {
    let mut request = Some(request);
    let _ = ORPHANS.try_with(|orphans| {
        let Orphans(orphans) = &mut *orphans.borrow_mut();
        if orphans.len() == orphans.capacity() {
            orphans.retain(|orphan| !orphan.is_complete());
            orphans.reserve(orphans.len());
        }
        orphans.extend(request.take());
    });
    // With nowhere to wait, the slot is left to its completer for good.
    std::mem::forget(request);
}

impl Drop for Orphans {
    fn drop(&mut self) {
        self.0.drain(..).filter(|orphan| !orphan.is_complete()).for_each(std::mem::forget);
    }
}
