//! Numbers that are not as in C.

use std::{ffi::c_void, slice};

/// `ierror` is optional in `mpi_f08`.
#[inline(always)]
pub unsafe fn set_ierror(ierror: *mut i32, code: i32) {
    if !ierror.is_null() {
        *ierror = code;
    }
}

/// Turns `len` of C's indices into Fortran's. Either may be `MPI_UNDEFINED`, which is negative.
pub unsafe fn count_from_one(indices: *mut c_void, len: i32) {
    for index in (0..len).map(|at| indices.cast::<i32>().add(at as usize)) {
        *index += i32::from(*index >= 0);
    }
}

/// Default integers as `MPI_Aint`s.
pub unsafe fn widened(narrow: *mut c_void, len: i32) -> Vec<i64> {
    let narrow = slice::from_raw_parts(narrow.cast::<i32>(), len.max(0) as usize);
    narrow.iter().map(|&number| number.into()).collect()
}

/// An `MPI_Aint` result for a default integer, which gets its low half. So the difference of two
/// nearby addresses is right.
pub struct Narrow {
    original: *mut i32,
    wide: i64,
}

impl Narrow {
    pub fn new(original: *mut c_void) -> Self {
        Self { original: original.cast(), wide: 0 }
    }

    pub fn as_mut_ptr(&mut self) -> *mut i64 {
        &raw mut self.wide
    }

    pub unsafe fn write_back(&self) {
        *self.original = self.wide as i32;
    }
}
