//! A lock between a link and the control thread, for which neither ever waits.

use std::{
    cell::UnsafeCell,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    sync::atomic::{
        AtomicU8,
        Ordering::{Acquire, Relaxed, Release},
    },
};

const FREE: u8 = 0;
/// The link holds the lock, or failed to take it from the control thread.
const LOCKED_BY_LINK: u8 = 1;
const LOCKED_BY_CONTROL: u8 = 2;

pub struct LinkLock<T> {
    /// Whoever changed this from `FREE` has the value. Each acquire pairs with the release that
    /// stored that `FREE`.
    state: AtomicU8,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time has the value.
unsafe impl<T: Send> Sync for LinkLock<T> {}

impl<T> LinkLock<T> {
    pub fn new(value: T) -> Self {
        Self { state: AtomicU8::new(FREE), value: UnsafeCell::new(value) }
    }

    /// For the link. Fails while the control thread holds the lock.
    #[inline]
    pub fn try_lock(&self) -> Option<LinkGuard<'_, T>> {
        (self.state.swap(LOCKED_BY_LINK, Acquire) == FREE).then(|| LinkGuard(self, PhantomData))
    }

    /// For the control thread. Runs `work` unless the lock is held, and then `wake` if the link
    /// tried to lock meanwhile.
    pub fn try_with<R>(&self, work: impl FnOnce(&mut T) -> R, wake: impl FnOnce()) -> Option<R> {
        self.state.compare_exchange(FREE, LOCKED_BY_CONTROL, Acquire, Relaxed).ok()?;
        // SAFETY: this thread changed the state from `FREE`.
        let result = work(unsafe { &mut *self.value.get() });
        if self.state.swap(FREE, Release) == LOCKED_BY_LINK {
            wake();
        }
        Some(result)
    }
}

pub struct LinkGuard<'a, T>(&'a LinkLock<T>, PhantomData<&'a mut T>);

impl<T> Deref for LinkGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the thread that made this guard changed the state from `FREE`.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for LinkGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for LinkGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.state.store(FREE, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_that_fails_to_lock_is_woken_and_the_two_never_overlap() {
        let (lock, mut wakes) = (LinkLock::new(0), 0);
        lock.try_with(|value| *value += 1, || wakes += 1).unwrap();
        assert_eq!(wakes, 0);
        lock.try_with(
            |_| assert!(lock.try_lock().is_none() && lock.try_lock().is_none()),
            || wakes += 1,
        );
        let guard = lock.try_lock().unwrap();
        assert_eq!((*guard, wakes), (1, 1));
        assert!(lock.try_with(|_| (), || ()).is_none());
    }
}
