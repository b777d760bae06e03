//! Packing and unpacking, in the native representation and in external32.

use crate::{
    argument::{Address, Out},
    fault::{Result, fail},
    objects::{Communicator, Type},
};

/// Runs `step` on the packed bytes from `position` on, and moves past those that it used.
fn advance(
    packed: Address,
    size: usize,
    position: Out,
    step: impl FnOnce(*mut [u8]) -> twill::Result<usize>,
) -> Result {
    let at = position.count()?;
    let start = match size.checked_sub(at) {
        None => fail!(ERR_ARG, "position is {at}, past the {size} bytes of {}", packed.name),
        Some(0) => std::ptr::dangling_mut(),
        Some(_) => packed.required()?.as_ptr().wrapping_add(at),
    };
    position.set(at + step(std::ptr::slice_from_raw_parts_mut(start, size - at))?)
}

fn check_representation(name: &str) -> Result {
    if name != "external32" {
        fail!(ERR_UNSUPPORTED_DATAREP, "datarep is \"{name:.64}\"; it must be \"external32\"");
    }
    Ok(())
}

pub fn pack(
    data: Address,
    count: usize,
    of: &Type,
    packed: Address,
    size: usize,
    position: Out,
    _: &Communicator,
) -> Result {
    let datatype = of.at(data, count)?;
    // SAFETY: the terms of `from_c`.
    advance(packed, size, position, |rest| unsafe { datatype.pack(data.start, count, &mut *rest) })
}

pub fn unpack(
    packed: Address,
    size: usize,
    position: Out,
    data: Address,
    count: usize,
    of: &Type,
    _: &Communicator,
) -> Result {
    let datatype = of.at(data, count)?;
    // SAFETY: the terms of `from_c`.
    advance(packed, size, position, |rest| unsafe { datatype.unpack(&*rest, data.start, count) })
}

pub fn pack_size(count: usize, of: &Type, _: &Communicator, size: Out) -> Result {
    size.set_or_undefined(Some(of.datatype.packed_size(count)?))
}

pub fn pack_external(
    representation: String,
    data: Address,
    count: usize,
    of: &Type,
    packed: Address,
    size: usize,
    position: Out,
) -> Result {
    check_representation(&representation)?;
    let datatype = of.at(data, count)?;
    // SAFETY: the terms of `from_c`.
    let step = |rest: *mut [u8]| unsafe { datatype.pack_external32(data.start, count, &mut *rest) };
    advance(packed, size, position, step)
}

pub fn unpack_external(
    representation: String,
    packed: Address,
    size: usize,
    position: Out,
    data: Address,
    count: usize,
    of: &Type,
) -> Result {
    check_representation(&representation)?;
    let datatype = of.at(data, count)?;
    // SAFETY: the terms of `from_c`.
    let step = |rest: *mut [u8]| unsafe { datatype.unpack_external32(&*rest, data.start, count) };
    advance(packed, size, position, step)
}

pub fn pack_external_size(representation: String, count: usize, of: &Type, size: Out) -> Result {
    check_representation(&representation)?;
    size.set(of.datatype.external32_size(count)?)
}
