//! What a Rust program hangs on a communicator: a name, hints and attributes.

use std::{
    any::{Any, TypeId},
    convert::Infallible,
    sync::{Arc, Mutex},
};

use super::Comm;
use crate::{
    Info,
    attribute::{Attributes, Keyval},
};

/// A value that a library keeps with a communicator, under its type. It is dropped with that.
pub trait Attribute: Any + Send + Sync + Sized {
    /// What a duplicate of the communicator gets. By default it gets nothing.
    fn duplicate(&self) -> Option<Self> {
        None
    }
}

type Value = Arc<dyn Any + Send + Sync>;

/// The key of the attributes of one type.
#[derive(Clone)]
pub(crate) struct TypeKey {
    id: TypeId,
    duplicate: fn(&Value) -> Option<Value>,
}

impl TypeKey {
    pub(crate) fn of<A: Attribute>() -> Self {
        let duplicate = |it: &Value| Some(Arc::new(it.downcast_ref::<A>()?.duplicate()?) as Value);
        Self { id: TypeId::of::<A>(), duplicate }
    }
}

impl PartialEq for TypeKey {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Keyval for TypeKey {
    type Owner = ();
    type Value = Value;
    type Error = Infallible;

    fn copy(&self, _: &(), value: &Value) -> Result<Option<Value>, Infallible> {
        Ok((self.duplicate)(value))
    }

    fn delete(&self, _: &(), _: &Value) -> Result<(), Infallible> {
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Notes {
    pub(crate) name: Mutex<String>,
    pub(crate) hints: Mutex<Info>,
    pub(crate) attributes: Attributes<TypeKey>,
}

impl Comm {
    /// They take memory only once they are used.
    pub(crate) fn notes(&self) -> &Notes {
        self.0.notes.get_or_init(Box::default)
    }

    /// What a duplicate inherits: attributes, but neither the name nor the hints.
    pub(crate) fn notes_for_duplicate(&self) -> Option<Box<Notes>> {
        let (attributes, copy) = (&self.0.notes.get()?.attributes, Box::<Notes>::default());
        let Ok(()) = attributes.copy_to(&(), &copy.attributes);
        Some(copy)
    }

    pub(crate) fn with_notes(self, notes: Option<Box<Notes>>) -> Self {
        if let Some(notes) = notes {
            self.0.notes.get_or_init(|| notes);
        }
        self
    }
}
