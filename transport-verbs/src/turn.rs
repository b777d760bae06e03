//! A value with one regular user and an occasional visitor, neither of whom ever waits.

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
/// The user has the value, or was turned away by the visitor who has it.
const TAKEN: u8 = 1;
const VISITED: u8 = 2;

pub struct Turn<T> {
    /// Whoever changed this from `FREE` has the value. Each acquire pairs with the release that
    /// stored that `FREE`.
    state: AtomicU8,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time has the value.
unsafe impl<T: Send> Sync for Turn<T> {}

impl<T> Turn<T> {
    pub fn new(value: T) -> Self {
        Self { state: AtomicU8::new(FREE), value: UnsafeCell::new(value) }
    }

    /// Gives the user the value, unless it is being visited.
    #[inline]
    pub fn take(&self) -> Option<Taken<'_, T>> {
        (self.state.swap(TAKEN, Acquire) == FREE).then(|| Taken(self, PhantomData))
    }

    /// Runs `work` unless the value is in use, and then `recall` if the user was turned away.
    pub fn visit<R>(&self, work: impl FnOnce(&mut T) -> R, recall: impl FnOnce()) -> Option<R> {
        self.state.compare_exchange(FREE, VISITED, Acquire, Relaxed).ok()?;
        // SAFETY: this thread changed the state from `FREE`.
        let result = work(unsafe { &mut *self.value.get() });
        if self.state.swap(FREE, Release) == TAKEN {
            recall();
        }
        Some(result)
    }
}

pub struct Taken<'a, T>(&'a Turn<T>, PhantomData<&'a mut T>);

impl<T> Deref for Taken<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this guard's maker changed the state from `FREE`.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Taken<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Taken<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.state.store(FREE, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_who_is_turned_away_is_recalled_and_a_visitor_never_intrudes() {
        let (turn, mut recalls) = (Turn::new(0), 0);
        turn.visit(|value| *value += 1, || recalls += 1).unwrap();
        assert_eq!(recalls, 0);
        turn.visit(|_| assert!(turn.take().is_none() && turn.take().is_none()), || recalls += 1);
        let taken = turn.take().unwrap();
        assert_eq!((*taken, recalls), (1, 1));
        assert!(turn.visit(|_| (), || ()).is_none());
    }
}
