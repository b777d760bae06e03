//! The safe, typed API: lifetimes and marker types carry the raw layer's safety contracts.

/// Records the rest of a `#[track_caller]` function as one call, with the length of its buffer.
macro_rules! profiled {
    ($class:ident, $name:expr $(, $data:expr)?) => {
        // SAFETY: only the length is used.
        profiled!($class, $name; None $(.or(unsafe { lend(&*$data) }.ok().map(|it| it.len())))?);
    };
    ($class:ident, $name:expr; $bytes:expr) => {
        use twill_profile::{Class, record::{Entered, Routine}};
        static ROUTINE: Routine = Routine { name: $name, class: Class::$class };
        let _call = Entered::new(&ROUTINE, || $bytes);
    };
}

mod buffers;
mod collective;
mod communicator;
mod completion;
mod counts;
mod creation;
mod datatype;
mod debug;
mod dynamic;
mod fault_tolerance;
mod file;
mod future;
mod intercommunicator;
mod locality;
mod memory;
mod metadata;
#[cfg(feature = "serde")]
mod objects;
mod partitioned;
mod point_to_point;
mod reduction;
mod request;
mod scope;
mod session;
#[doc(hidden)]
pub mod testing;
mod topology;
mod universe;
mod values;
mod window;

#[doc(hidden)]
pub use buffers::data;
pub use buffers::{AsBuffer, AsBufferMut, Selection, SelectionMut, data::Data};
use buffers::{lend, lend_mut};
pub use collective::Collectives;
pub use communicator::Communicator;
pub use completion::{test_all, test_any, test_some, wait_all, wait_any, wait_some};
pub use counts::{Counts, Displaced};
pub use creation::Duplication;
pub use dynamic::Port;
pub use fault_tolerance::Underway;
pub use file::File;
pub use future::{Futures, Pending};
pub use intercommunicator::Intercommunicator;
pub use locality::{Cpus, Locality, Resource};
pub use memory::Memory;
pub use num_complex::Complex;
pub use partitioned::{Partition, PartitionedReceive, PartitionedSend};
pub use point_to_point::{Message, Tags};
pub use reduction::{Commutative, Located, Operation, Reducible, reduce_local};
pub use request::{AnyRequest, Request};
pub use scope::Scope;
pub use session::Session;
pub use universe::{
    Funneled, Multiple, Threading, Universe, check_settings, init, init_multiple, init_with,
};
pub use window::{Epoch, Lock, Window};
