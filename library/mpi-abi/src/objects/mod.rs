//! What handles stand for. Every `unsafe fn` here has [the terms of a call](crate).

mod attached;
mod communicator;
mod counted;
mod datatype;
mod errhandler;
mod file;
mod group;
mod info;
mod keyval;
mod message;
mod operation;
mod predefined_types;
mod request;
mod session;
mod window;

pub use attached::Attachment;
pub use communicator::Communicator;
pub use datatype::{Origin, RetainedType, Type};
pub use errhandler::{ErrorTarget, Handler, HasHandler, UserHandler};
pub use file::{FileCall, FileHandler, MpiFile};
pub use group::MpiGroup;
pub use info::MpiInfo;
pub use keyval::Key;
pub use message::MpiMessage;
pub use operation::Operation;
pub use request::{CompoundRequest, MpiRequest, Persistent, Stage, is_stall};
pub use session::Session;
use twill::raw::Metadata;
pub use window::Win;

use crate::{
    error::{Error, Result},
    handle::{Handle, Kind},
};

/// Something that C holds by handle.
pub trait Object: Sized + Sync + 'static {
    /// What messages call it.
    const NOUN: &str;

    /// The null handle.
    fn null() -> Handle;

    /// The error class for a bad handle.
    fn class() -> i32;

    /// The object, predefined or not, that `handle` names.
    ///
    /// # Safety
    /// The object is not freed during this call, nor while the result is in use.
    unsafe fn find(handle: Handle) -> Option<&'static Self>;

    /// The object that the argument `name` names.
    ///
    /// # Safety
    /// As for [`Self::find`].
    #[inline]
    unsafe fn get(handle: Handle, name: &'static str) -> Result<&'static Self> {
        Self::find(handle).ok_or_else(|| Self::missing(handle, name))
    }

    /// The error for a handle that names no such object.
    #[cold]
    fn missing(handle: Handle, name: &str) -> Error {
        bad_handle(Self::class(), Self::NOUN, name, (handle != Self::null()).then_some(handle))
    }
}

#[cold]
#[inline(never)]
fn bad_handle(class: i32, noun: &str, name: &str, handle: Option<Handle>) -> Error {
    match handle {
        None => Error::new(class, format_args!("{name} is the null {noun}")),
        Some(handle) => Error::new(
            class,
            format_args!("{name} is {handle}, which is no {noun}: it was freed, or never set"),
        ),
    }
}

/// An object with a name and attributes.
pub trait HasMetadata: Object {
    const KIND: Kind;
    /// The name of the null handle.
    const NULL_NAME: &str;

    fn metadata(&self) -> &Metadata;

    /// Its name until the program sets one.
    fn default_name(&self) -> &str {
        ""
    }

    fn set_name(&self, name: &[u8]) {
        self.metadata().set_name(name);
    }

    /// The value under one of MPI's own keys, if `keyval` is one for this kind of object.
    fn predefined(&self, _keyval: i32) -> Option<Option<usize>> {
        None
    }
}
