//! Attributes as integers (MPI 4.1 section 19.3.7). The [`Width`] is `Int` in the deprecated calls.

use std::ffi::c_void;

use crate::{
    abi::ABI,
    argument::{Address, FromC, Width},
    attribute::{Language, Value},
    error::Result,
    handle::Handle,
    objects::{HasMetadata, Key},
};

unsafe fn read(width: Width, integer: *mut c_void) -> i64 {
    // Programs pass a literal 0 of the default kind for an extra state that they do not use.
    if width == Width::Int {
        (*integer.cast::<i32>()).into()
    } else {
        integer.cast::<i64>().read_unaligned()
    }
}

pub unsafe fn create_keyval<T: HasMetadata>(
    width: Width,
    copy: *mut c_void,
    delete: *mut c_void,
    keyval: *mut i32,
    state: *mut c_void,
) -> Result {
    let (copy, delete) = (Address::from_c(copy, "copy_fn")?, Address::from_c(delete, "delete_fn")?);
    *keyval =
        Key::create(T::KIND, Language::Fortran(width), copy, delete, read(width, state) as usize)?;
    Ok(())
}

pub unsafe fn set<T: HasMetadata>(
    width: Width,
    owner: Handle,
    keyval: i32,
    value: *mut c_void,
) -> Result {
    let attributes = &T::get(owner, T::NOUN)?.metadata().attributes;
    Key::get(T::KIND, keyval)?.set_in(attributes, owner, Value::Integer(read(width, value)))
}

pub unsafe fn get<T: HasMetadata>(
    width: Width,
    owner: Handle,
    keyval: i32,
    value: *mut c_void,
    flag: *mut i32,
) -> Result {
    let owner = T::get(owner, T::NOUN)?;
    // MPICH's own keys are odd in C, and one more in Fortran.
    let in_c = if ABI.is_mpich() { keyval.wrapping_sub(1) | 1 } else { keyval };
    let found = match owner.predefined(in_c) {
        Some(found) => found.map(|pointer| predefined(in_c, pointer)),
        None => Key::get(T::KIND, keyval)?.get_in(&owner.metadata().attributes, Value::in_fortran),
    };
    match (found, width) {
        (Some(found), Width::Int) => *value.cast() = found as i32,
        (Some(found), Width::Count) => value.cast::<i64>().write_unaligned(found),
        (None, _) => {}
    }
    *flag = found.is_some().into();
    Ok(())
}

/// C gets a pointer to the value of each of MPI's own attributes, but for a window's base.
unsafe fn predefined(keyval: i32, pointer: usize) -> i64 {
    let value = std::ptr::with_exposed_provenance::<c_void>(pointer);
    match keyval {
        _ if keyval == ABI.WIN_BASE => pointer as i64,
        _ if keyval == ABI.WIN_SIZE => *value.cast(),
        _ => (*value.cast::<i32>()).into(),
    }
}
