//! The procedures that Fortran calls (MPI 4.1 chapter 19). They are generated from the table, and
//! each converts its arguments with these files and calls the C function.
//!
//! | file | converts |
//! |---|---|
//! | `handles`, `numbers`, `text` | handles, indices and narrow addresses, strings |
//! | `sentinel` | `MPI_IN_PLACE` and the other constants that are known by their address |
//! | `descriptor`, `section`, `staged` | the buffers of `mpi_f08`, which may be array sections |
//! | `attributes`, `callbacks` | what Fortran passes by reference and C by value |
//!
//! `predefined` has the procedures that are not in the table. A status needs no conversion.
//!
//! Everything here has [the terms of a call](crate), with Fortran's types: each argument is a
//! pointer to at least as many items as the standard says.

mod attributes;
mod callbacks;
mod descriptor;
mod handles;
mod numbers;
mod predefined;
mod section;
mod sentinel;
mod staged;
mod text;

#[allow(non_snake_case, unused_variables, clippy::all, clippy::undocumented_unsafe_blocks)]
#[allow(dead_code, reason = "an attribute's procedures do not call the C function")]
mod generated {
    use std::{ffi::c_void, mem::MaybeUninit};

    use super::{
        attributes, callbacks,
        descriptor::Descriptor,
        handles::{WideHandle, WideHandles, degrees, is_root, peers},
        numbers::{Narrow, count_from_one, set_ierror, widened},
        section::{self, Sections},
        sentinel::{self, Detached},
        text,
    };
    use crate::{
        abi::ABI,
        argument::Width,
        entry::guard,
        handle::Handle,
        objects::{Communicator, Type, Win},
    };

    include!(concat!(env!("OUT_DIR"), "/fortran.rs"));
}
