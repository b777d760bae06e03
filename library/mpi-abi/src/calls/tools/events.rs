//! Events and their sources (MPI 4.1 section 15.3.8). Twill has none, since each would be a branch
//! on the message path.

use super::{call, put_required};

pub unsafe fn get_num(count: *mut i32) -> i32 {
    call(|_| put_required(count, 0))
}

/// For a call that names an event, a source or a registration.
pub fn refuse(code: i32) -> i32 {
    call(|_| Err(code))
}
