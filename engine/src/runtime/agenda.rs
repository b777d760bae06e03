//! A list of things that each round of progress looks after.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use twill_matching::Handover;

use super::Engine;

pub(crate) struct Agenda<T> {
    items: Handover<Vec<T>>,
    /// Written by the owner of `items`, so that an empty agenda costs one load.
    occupied: AtomicBool,
}

impl<T> Default for Agenda<T> {
    fn default() -> Self {
        Self { items: Handover::new(Vec::new()), occupied: AtomicBool::new(false) }
    }
}

/// An item that knows which of an engine's agendas it goes on.
pub(crate) trait Item: Send + Sized + 'static {
    fn agenda(engine: &Engine) -> &Agenda<Self>;
}

impl<T: Item> Agenda<T> {
    pub(crate) fn add(&self, engine: &Engine, item: T) {
        engine.with(&self.items, move |engine, items| {
            items.push(item);
            T::agenda(engine).occupied.store(true, Relaxed);
        });
        engine.rouse();
    }

    #[inline(always)]
    pub(super) fn is_occupied(&self) -> bool {
        self.occupied.load(Relaxed)
    }

    /// Visits the items in the order in which they were added, and keeps those that `stay`.
    pub(super) fn work(&self, engine: &Engine, mut stay: impl FnMut(&mut T) -> bool) {
        let Some(mut items) = self.items.enter(engine.sharing()) else {
            return engine.sleep.stay_awake();
        };
        items.retain_mut(&mut stay);
        if items.is_empty() {
            self.occupied.store(false, Relaxed);
        }
    }

    pub(super) fn len(&self, engine: &Engine) -> usize {
        engine.await_turn(&self.items).len()
    }

    pub(super) fn clear(&self, engine: &Engine) {
        engine.with(&self.items, |_, items| items.clear());
    }
}
