//! What a communicator's context knows of it, for reports.

use std::sync::{Arc, Weak};

use super::{Comm, Shared};

/// A communicator's name, which outlasts it, and the way back to it.
#[derive(Default)]
pub(crate) struct Label {
    pub(crate) name: Option<Box<str>>,
    comm: Weak<Shared>,
}

impl Label {
    /// The communicator, unless it has been freed.
    pub(crate) fn comm(&self) -> Option<Comm> {
        self.comm.upgrade().map(Comm)
    }
}

impl Comm {
    /// Lets its context find it.
    pub(super) fn labelled(self) -> Self {
        let comm = Arc::downgrade(&self.0);
        self.engine().with(&self.0.context, move |_, context| context.label.comm = comm);
        self
    }

    /// Gives it the name that reports show, cut to 128 characters.
    pub fn set_label(&self, name: &str) {
        let name = (!name.is_empty()).then(|| name.chars().take(128).collect());
        self.engine().with(&self.0.context, move |_, context| context.label.name = name);
    }

    /// The name that reports show. This thread must own no cell but an agenda.
    pub(crate) fn label(&self) -> String {
        self.engine().name_of_comm(&self.engine().await_turn(&self.0.context))
    }

    /// How many collectives this process has begun on it.
    pub(crate) fn collectives_begun(&self) -> u32 {
        self.collective_state().begun()
    }
}
