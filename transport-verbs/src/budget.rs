//! A limited amount of something that a process's threads share.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

pub struct Budget {
    total: usize,
    left: AtomicUsize,
}

/// A part of a budget, which goes back when this is dropped.
pub struct Share(Arc<Budget>, usize);

impl Budget {
    pub fn new(total: usize) -> Arc<Self> {
        Arc::new(Self { total, left: total.into() })
    }

    pub fn total(&self) -> usize {
        self.total
    }

    pub fn left(&self) -> usize {
        self.left.load(Relaxed)
    }

    pub fn take(self: &Arc<Self>, amount: usize) -> Option<Share> {
        self.left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(amount)).ok()?;
        Some(Share(self.clone(), amount))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.left.fetch_add(self.1, Relaxed);
    }
}
