//! The procedures that have no C function. The table's `symbols.rs` gives them their public names.

use std::ffi::c_void;

use super::numbers::set_ierror;
use crate::abi::ABI;

type Unused = *mut c_void;

/// The attribute copy callbacks, with the type of the value that each copies, if any.
macro_rules! copy_callbacks {
    ($($name:ident $type:ty, $keeps:literal;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            _owner: Unused,
            _keyval: Unused,
            _state: Unused,
            value: *mut $type,
            copy: *mut $type,
            keep: *mut i32,
            ierror: *mut i32,
        ) {
            copy.copy_from(value, $keeps.into());
            (*keep, *ierror) = ($keeps.into(), ABI.SUCCESS);
        }
    )*};
}

copy_callbacks! {
    twill_fortran_copy i64, true;
    twill_fortran_copy_integer i32, true;
    twill_fortran_omit u8, false;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn twill_fortran_delete(
    _: Unused,
    _: Unused,
    _: Unused,
    _: Unused,
    ierror: *mut i32,
) {
    *ierror = ABI.SUCCESS;
}

/// `MPI_CONVERSION_FN_NULL` stands for no procedure, so a call of it fails.
#[unsafe(no_mangle)]
unsafe extern "C" fn twill_fortran_no_conversion(
    _user: Unused,
    _datatype: Unused,
    _count: Unused,
    _file: Unused,
    _position: Unused,
    _state: Unused,
    ierror: *mut i32,
) {
    *ierror = ABI.ERR_CONVERSION;
}

#[unsafe(no_mangle)]
extern "C" fn twill_fortran_nothing() {}

// The rest are the procedures of MPICH's modules. Twill's own modules have theirs in Fortran.

#[unsafe(no_mangle)]
extern "C" fn twill_fortran_equal(left: &i32, right: &i32) -> i32 {
    (left == right).into()
}

#[unsafe(no_mangle)]
extern "C" fn twill_fortran_unequal(left: &i32, right: &i32) -> i32 {
    (left != right).into()
}

macro_rules! for_sizes {
    (sizeof: $($size:literal)*; assign: $($bytes:literal)*) => {
        $(const _: () = {
            #[unsafe(export_name = concat!("twill_fortran_sizeof_", $size))]
            unsafe extern "C" fn sizeof(_: Unused, size: *mut i32, ierror: *mut i32) {
                *size = $size;
                set_ierror(ierror, ABI.SUCCESS);
            }
        };)*
        $(const _: () = {
            #[unsafe(export_name = concat!("twill_fortran_assign_", $bytes))]
            unsafe extern "C" fn assign(from: *mut u8, to: *mut u8) {
                to.copy_from(from, $bytes);
            }
        };)*
    };
}

for_sizes!(sizeof: 1 2 4 8 16 32; assign: 4 20);
