//! A communicator's name, hints and attributes. They are local to a process.

use std::{any::TypeId, sync::Arc};

use super::{Communicator, Threading};
use crate::{
    Attribute, Info,
    raw::{AttributeKey, Metadata},
};

/// Callbacks get a binding's handle, which a [`Communicator`] does not have.
const NO_HANDLE: usize = 0;
const INFALLIBLE: &str = "the callbacks of an `Attribute` cannot fail";

impl<T: Threading> Communicator<'_, T> {
    /// The name that it was given, which is at first empty.
    #[doc(alias = "MPI_Comm_get_name")]
    pub fn name(&self) -> String {
        String::from_utf8_lossy(&self.raw.metadata().name().unwrap_or_default()).into()
    }

    /// Names it. A duplicate does not inherit the name.
    #[doc(alias = "MPI_Comm_set_name")]
    pub fn set_name(&self, name: &str) {
        self.raw.set_name(name.as_bytes());
    }

    /// The hints that it was given.
    #[doc(alias = "MPI_Comm_get_info")]
    pub fn info(&self) -> Info {
        self.raw.metadata().hints()
    }

    /// Sets these hints, and keeps the others. A duplicate does not inherit them.
    #[doc(alias = "MPI_Comm_set_info")]
    pub fn set_info(&self, hints: &Info) {
        self.raw.metadata().update_hints(hints);
    }

    /// Its attribute of type `A`.
    #[doc(alias = "MPI_Comm_get_attr")]
    pub fn attribute<A: Attribute>(&self) -> Option<Arc<A>> {
        self.raw.metadata().attributes.get(AttributeKey::Type(TypeId::of::<A>()))
    }

    /// Makes `value` its attribute of type `A`, in place of any that it had.
    #[doc(alias("MPI_Comm_set_attr", "MPI_Comm_create_keyval"))]
    pub fn set_attribute<A: Attribute>(&self, value: A) {
        self.raw.metadata().attributes.set(NO_HANDLE, value).expect(INFALLIBLE);
    }

    /// Removes its attribute of type `A`.
    #[doc(alias = "MPI_Comm_delete_attr")]
    pub fn delete_attribute<A: Attribute>(&self) {
        let key = AttributeKey::Type(TypeId::of::<A>());
        self.raw.metadata().attributes.delete(NO_HANDLE, key).expect(INFALLIBLE);
    }

    /// What a duplicate inherits: attributes, but neither the name nor the hints.
    pub(super) fn metadata_for_duplicate(&self) -> Option<Arc<Metadata>> {
        let (original, copy) = (self.raw.existing_metadata()?, Arc::<Metadata>::default());
        original.attributes.copy_to(NO_HANDLE, || &copy.attributes).expect(INFALLIBLE);
        Some(copy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::raw::Comm;

    fn reported_name(comm: &Comm) -> String {
        comm.engine().acquire(comm.context()).display_name(comm.engine())
    }

    #[test]
    fn the_rust_api_a_binding_and_reports_see_the_same_metadata() {
        let universe = crate::init().unwrap();
        let (comm, mut hints) = (universe.alone().dup().unwrap(), Info::new());
        assert!(comm.raw.existing_metadata().is_none());

        comm.raw.set_name(b"caf\xe9");
        assert_eq!([comm.name(), reported_name(&comm.raw)], ["caf\u{fffd}"; 2]);
        comm.set_name("halo");
        assert_eq!(comm.raw.metadata().name().as_deref(), Some(&b"halo"[..]));
        assert_eq!(reported_name(&comm.raw), "halo");

        hints.set("mpi_assert_no_any_tag", "true").unwrap();
        comm.raw.metadata().update_hints(&hints);
        assert_eq!(comm.info(), hints);

        let prepared = Arc::<Metadata>::default();
        prepared.set_name(b"early");
        let copy = comm.block_on(comm.raw.idup()).unwrap().with_metadata(Some(prepared));
        assert_eq!(reported_name(&copy), "early");
        drop((copy, comm));
        universe.finalize().unwrap();
    }
}
