//! What an attribute and its key are in C and in Fortran.

use crate::argument::Width;

/// The language of a key's callbacks. Fortran's deprecated ones take default integers.
#[derive(Clone, Copy)]
pub enum Language {
    C,
    Fortran(Width),
}

/// The value of an attribute, as C or Fortran set it (MPI 4.1 section 19.3.7).
#[derive(Clone, Copy)]
pub enum Value {
    Pointer(usize),
    Integer(i64),
}

impl Value {
    /// C gets the address of an integer, and reads it at the width that Fortran wrote.
    pub fn in_c(&self) -> usize {
        match self {
            Self::Pointer(pointer) => *pointer,
            Self::Integer(integer) => std::ptr::from_ref(integer).expose_provenance(),
        }
    }

    pub fn in_fortran(&self) -> i64 {
        match *self {
            Self::Pointer(pointer) => pointer as i64,
            Self::Integer(integer) => integer,
        }
    }
}
