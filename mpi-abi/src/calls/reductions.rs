//! The collectives that combine data, and their operations.

use crate::{
    abi::ABI,
    argument::{Address, HandleCell, Out, Width},
    fault::Result,
    objects::{Operation, Type},
};

pub fn reduce_local(
    data: Address,
    result: Address,
    count: usize,
    of: &Type,
    op: Operation,
) -> Result {
    of.at(data, count)?;
    let datatype = of.at(result, count)?;
    // SAFETY: the terms of `from_c`.
    Ok(unsafe { op.on(of)?.reduce_local(data.start, result.start, count, datatype) }?)
}

pub fn op_create(width: Width, function: Address, commutes: bool, op: HandleCell) -> Result {
    op.set(Operation::create(function, width, commutes)?)
}

pub fn op_commutative(op: Operation, commutes: Out) -> Result {
    commutes.set(op.commutes())
}

pub fn op_free(op: HandleCell) -> Result {
    Operation::free(op.get(), op.name)?;
    op.set(ABI.OP_NULL)
}
