//! The constants that Fortran passes as variables, which are known by their addresses.
//!
//! Each is in a common block, and in the MPICH ABI also in a variable of `mpi_f08`. The table's
//! `symbols.rs` defines them all. The loader may bind a name to the program's own definition.

use std::{ffi::c_void, ptr};

use twill::raw::cold_path;

use crate::abi::ABI;

/// The addresses of the variables with these symbols.
macro_rules! addresses {
    ($($symbol:expr),*) => {
        [$({
            unsafe extern "C" {
                #[link_name = $symbol]
                static VARIABLE: u8;
            }
            (&raw const VARIABLE).addr()
        }),*]
    };
}

/// The addresses of a variable of MPICH's `mpi_f08`, under gfortran and under Intel's compilers.
macro_rules! in_module {
    ($name:literal) => {
        addresses!(
            concat!("__mpi_f08_link_constants_MOD_mpi_", $name),
            concat!("mpi_f08_link_constants_mp_mpi_", $name, "_")
        )
    };
}

#[inline(always)]
fn is<const N: usize>(argument: *mut c_void, offset: usize, bases: [usize; N]) -> bool {
    bases.into_iter().any(|base| argument.addr() == base + offset)
}

#[inline(always)]
fn constant(value: isize) -> *mut c_void {
    ptr::without_provenance_mut(value as usize)
}

/// The block of `MPI_BOTTOM`, `MPI_IN_PLACE` and `MPI_STATUS_IGNORE`.
#[inline(always)]
fn first_block() -> [usize; 2] {
    addresses!("mpipriv1_", "MPIPRIV1")
}

/// The block of `MPI_STATUSES_IGNORE` and `MPI_ERRCODES_IGNORE`.
#[inline(always)]
fn second_block() -> [usize; 2] {
    addresses!("mpipriv2_", "MPIPRIV2")
}

#[inline(always)]
pub fn is_in_place(argument: *mut c_void) -> bool {
    is(argument, 4, first_block()) || is(argument, 0, addresses!("MPIR_F08_MPI_IN_PLACE"))
}

#[inline(always)]
pub fn buffer(argument: *mut c_void) -> *mut c_void {
    // One comparison covers the first two integers of a block.
    let is_constant = first_block().into_iter().any(|it| argument.addr().wrapping_sub(it) < 8)
        || is(argument, 0, addresses!("MPIR_F08_MPI_IN_PLACE", "MPIR_F08_MPI_BOTTOM"));
    if !is_constant {
        return argument;
    }
    cold_path();
    constant(if is_in_place(argument) { ABI.IN_PLACE } else { ABI.BOTTOM })
}

/// One status or several. Programs confuse the two constants, so each stands for both.
#[inline(always)]
pub fn status(argument: *mut c_void) -> *mut c_void {
    let objects = addresses!("MPIR_F08_MPI_STATUS_IGNORE_OBJ", "MPIR_F08_MPI_STATUSES_IGNORE_OBJ");
    let is_ignored = is(argument, 8, first_block())
        || is(argument, 0, second_block())
        || is(argument, 0, objects);
    if is_ignored { constant(ABI.STATUS_IGNORE) } else { argument }
}

pub fn error_codes(argument: *mut c_void) -> *mut c_void {
    let is_ignored = is(argument, 4 * ABI.F_STATUS_SIZE as usize, second_block())
        || is(argument, 0, in_module!("errcodes_ignore"));
    if is_ignored { constant(ABI.ERRCODES_IGNORE) } else { argument }
}

pub fn weights(argument: *mut c_void) -> *mut c_void {
    let is_either = |block, variable| is::<2>(argument, 0, block) || is::<2>(argument, 0, variable);
    if is_either(addresses!("mpifcmb5_", "MPIFCMB5"), in_module!("unweighted")) {
        constant(ABI.UNWEIGHTED)
    } else if is_either(addresses!("mpifcmb9_", "MPIFCMB9"), in_module!("weights_empty")) {
        constant(ABI.WEIGHTS_EMPTY)
    } else {
        argument
    }
}

/// Whether it is `MPI_ARGV_NULL` or `MPI_ARGVS_NULL`.
pub fn is_no_arguments(argument: *mut c_void) -> bool {
    (0..2).any(|offset| is(argument, offset, addresses!("mpiprivc_", "MPIPRIVC")))
        || is(argument, 0, in_module!("argv_null"))
        || is(argument, 0, in_module!("argvs_null"))
}

/// Whether it is `MPI_CONVERSION_FN_NULL`. In a program that is not position-independent each name
/// of a procedure has its own address.
pub fn is_no_conversion(argument: *mut c_void) -> bool {
    let names = addresses!(
        "mpi_conversion_fn_null_",
        "mpi_conversion_fn_null__",
        "MPI_CONVERSION_FN_NULL",
        "mpi_conversion_fn_null_c_",
        "__mpi_f08_callbacks_MOD_mpi_conversion_fn_null",
        "__mpi_f08_callbacks_MOD_mpi_conversion_fn_null_c",
        "mpi_f08_callbacks_mp_mpi_conversion_fn_null_c_"
    );
    is(argument, 0, names)
}

/// The addresses of `MPI_BUFFER_AUTOMATIC`, in its block and in MPICH's `mpi_f08`.
fn automatic() -> [[usize; 2]; 2] {
    [addresses!("mpifcmba_", "MPIFCMBA"), in_module!("buffer_automatic")]
}

/// The buffer of a buffered send, or one to attach.
pub fn attached(argument: *mut c_void) -> *mut c_void {
    let is_automatic = automatic().as_flattened().contains(&argument.addr());
    if is_automatic { constant(ABI.BUFFER_AUTOMATIC) } else { buffer(argument) }
}

/// The place for the address of a detached buffer, or null in a binding that returns none.
pub struct Detached {
    original: *mut usize,
    address: usize,
}

impl Detached {
    pub fn new(original: *mut c_void) -> Self {
        Self { original: original.cast(), address: 0 }
    }

    pub fn as_mut_ptr(&mut self) -> *mut usize {
        &raw mut self.address
    }

    pub unsafe fn write_back(&self) {
        if !self.original.is_null() {
            *self.original = match self.address as isize == ABI.BUFFER_AUTOMATIC {
                true => automatic()[usize::from(ABI.is_mpich())][0],
                false => self.address,
            };
        }
    }
}
