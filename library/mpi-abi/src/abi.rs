//! All that differs between the two ABIs.

use std::ffi::c_void;

use crate::handle::Handle;

include!(concat!(env!("OUT_DIR"), "/abi.rs"));

#[unsafe(no_mangle)]
static TWILL_STANDARD_ABI: Abi = Abi::STANDARD;
#[unsafe(no_mangle)]
static TWILL_MPICH_ABI: Abi = Abi::MPICH;

// SAFETY: the linker script makes the name an alias of one of the two statics above.
unsafe extern "C" {
    /// The constants of the ABI that this library was linked for.
    #[link_name = "TWILL_ABI"]
    pub safe static ABI: Abi;
}

impl Abi {
    /// Whether handles are `int`s, not pointers.
    #[inline]
    pub fn is_mpich(&self) -> bool {
        self.COMM_WORLD == Self::MPICH.COMM_WORLD
    }
}

/// Defines the pointers that MPICH's header declares as variables.
macro_rules! variables {
    ($($name:ident = $value:expr;)*) => {$(
        #[unsafe(no_mangle)]
        static $name: isize = $value;
    )*};
}

variables! {
    MPI_UNWEIGHTED = Abi::MPICH.UNWEIGHTED;
    MPI_WEIGHTS_EMPTY = Abi::MPICH.WEIGHTS_EMPTY;
    MPI_T_PVAR_ALL_HANDLES = Abi::MPICH.T_PVAR_ALL_HANDLES;
}

/// What MPICH's header calls `MPI_COMM_DUP_FN`.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPIR_Dup_fn(
    _owner: usize,
    _keyval: i32,
    _state: *mut c_void,
    value: usize,
    copy: *mut usize,
    keep: *mut i32,
) -> i32 {
    // SAFETY: a copy callback is given a place for each result.
    unsafe { (*copy, *keep) = (value, 1) };
    ABI.SUCCESS
}
