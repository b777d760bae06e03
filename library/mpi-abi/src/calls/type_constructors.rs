//! Making and freeing datatypes (MPI 4.1 section 5.1).

use twill::{
    datatype::{Constructor, Datatype, Distribution, Order},
    raw::fallible,
};

use crate::{
    abi::{ABI, LB, UB},
    argument::{HandleCell, Handles, Numbers, Width},
    error::{Result, fail},
    objects::{HasMetadata, Object, Origin, Type},
};

fn derive_from_all(width: Width, old: &[&Type], new: HandleCell, how: Constructor) -> Result {
    let items = fallible::collect(old.iter().map(|item| item.keep()))?;
    new.set(Type::create(Datatype::new(how)?, Origin::Derived { width, items })?)
}

fn derive(
    width: Width,
    old: &Type,
    new: HandleCell,
    how: impl FnOnce(Datatype) -> Constructor,
) -> Result {
    derive_from_all(width, &[old], new, how(old.raw.clone()))
}

pub fn contiguous(width: Width, count: usize, old: &Type, new: HandleCell) -> Result {
    derive(width, old, new, |item| Constructor::Contiguous { count, item })
}

pub fn vector(
    width: Width,
    count: usize,
    length: usize,
    stride: isize,
    old: &Type,
    new: HandleCell,
) -> Result {
    derive(width, old, new, |item| Constructor::Vector { count, length, stride, item })
}

pub fn hvector(
    width: Width,
    count: usize,
    length: usize,
    stride: isize,
    old: &Type,
    new: HandleCell,
) -> Result {
    derive(width, old, new, |item| Constructor::Hvector { count, length, stride, item })
}

pub unsafe fn indexed(
    width: Width,
    count: usize,
    lengths: Numbers,
    displs: Numbers,
    old: &Type,
    new: HandleCell,
) -> Result {
    let (lengths, displacements) = (lengths.counts(count)?, displs.signed(count)?);
    derive(width, old, new, |item| Constructor::Indexed { lengths, displacements, item })
}

pub unsafe fn hindexed(
    width: Width,
    count: usize,
    lengths: Numbers,
    displs: Numbers,
    old: &Type,
    new: HandleCell,
) -> Result {
    let (lengths, displacements) = (lengths.counts(count)?, displs.signed(count)?);
    derive(width, old, new, |item| Constructor::Hindexed { lengths, displacements, item })
}

pub unsafe fn indexed_block(
    width: Width,
    count: usize,
    length: usize,
    displs: Numbers,
    old: &Type,
    new: HandleCell,
) -> Result {
    let displacements = displs.signed(count)?;
    derive(width, old, new, |item| Constructor::IndexedBlock { length, displacements, item })
}

pub unsafe fn hindexed_block(
    width: Width,
    count: usize,
    length: usize,
    displs: Numbers,
    old: &Type,
    new: HandleCell,
) -> Result {
    let displacements = displs.signed(count)?;
    derive(width, old, new, |item| Constructor::HindexedBlock { length, displacements, item })
}

pub unsafe fn structure(
    width: Width,
    count: usize,
    lengths: Numbers,
    displs: Numbers,
    types: Handles,
    new: HandleCell,
) -> Result {
    let old = types.objects::<Type>(count)?;
    let (lengths, displacements) = (lengths.counts(count)?, displs.signed(count)?);
    let marked = |marker| {
        let entries = old.iter().zip(&displacements).zip(&lengths);
        entries
            .filter(move |((item, _), length)| item.handle == marker && **length > 0)
            .map(|it| *it.0.1)
    };
    let (lower, upper) = (marked(LB).min(), marked(UB).max());
    let items = fallible::collect(old.iter().map(|item| item.raw.clone()))?;
    derive_from_all(width, &old, new, Constructor::Struct { lengths, displacements, items })?;
    if lower.is_none() && upper.is_none() {
        return Ok(());
    }
    // The markers that MPI 3 removed do what a resize does.
    let unmarked = new.object::<Type>()?;
    let own_lower = unmarked.raw.lower_bound();
    let own_upper = own_lower + unmarked.raw.extent();
    let lower = lower.unwrap_or(upper.map_or(own_lower, |upper| own_lower.min(upper)));
    let made = resized(width, unmarked, lower, upper.unwrap_or(own_upper).wrapping_sub(lower), new);
    Type::free(unmarked.handle, "newtype").and(made)
}

pub unsafe fn subarray(
    width: Width,
    dimensions: usize,
    sizes: Numbers,
    subsizes: Numbers,
    starts: Numbers,
    order: i32,
    old: &Type,
    new: HandleCell,
) -> Result {
    let (sizes, subsizes) = (sizes.counts(dimensions)?, subsizes.counts(dimensions)?);
    let (starts, order) = (starts.counts(dimensions)?, order_of(order)?);
    derive(width, old, new, |item| Constructor::Subarray { sizes, subsizes, starts, order, item })
}

pub unsafe fn darray(
    width: Width,
    size: usize,
    rank: usize,
    dimensions: usize,
    sizes: Numbers,
    kinds: Numbers,
    arguments: Numbers,
    grid: Numbers,
    order: i32,
    old: &Type,
    new: HandleCell,
) -> Result {
    let pairs = kinds.ints(dimensions)?.into_iter().zip(arguments.ints(dimensions)?);
    let distributions = fallible::try_collect(pairs.map(distribution_of))?;
    let (sizes, grid) = (sizes.counts(dimensions)?, grid.counts(dimensions)?);
    let order = order_of(order)?;
    derive(width, old, new, |item| Constructor::Darray {
        size,
        rank,
        sizes,
        distributions,
        grid,
        order,
        item,
    })
}

fn order_of(order: i32) -> Result<Order> {
    match order {
        _ if order == ABI.ORDER_C => Ok(Order::C),
        _ if order == ABI.ORDER_FORTRAN => Ok(Order::Fortran),
        _ => fail!(ERR_ARG, "order is {order}; it must be MPI_ORDER_C or MPI_ORDER_FORTRAN"),
    }
}

fn distribution_of((kind, argument): (i32, i32)) -> Result<Distribution> {
    let length = match usize::try_from(argument) {
        _ if kind == ABI.DISTRIBUTE_NONE => return Ok(Distribution::None),
        _ if argument == ABI.DISTRIBUTE_DFLT_DARG => None,
        Ok(length) => Some(length),
        Err(_) => fail!(ERR_ARG, "a distribution's block length cannot be {argument}"),
    };
    match kind {
        _ if kind == ABI.DISTRIBUTE_BLOCK => Ok(Distribution::Block(length)),
        _ if kind == ABI.DISTRIBUTE_CYCLIC => Ok(Distribution::Cyclic(length)),
        _ => fail!(ERR_ARG, "the distribution {kind} is no MPI_DISTRIBUTE_ constant"),
    }
}

pub fn resized(
    width: Width,
    old: &Type,
    lower_bound: isize,
    extent: isize,
    new: HandleCell,
) -> Result {
    derive(width, old, new, |item| Constructor::Resized { lower_bound, extent, item })
}

pub unsafe fn dup(old: &Type, new: HandleCell) -> Result {
    derive(Width::Int, old, new, |item| Constructor::Dup { item })?;
    let copy = new.object::<Type>()?;
    if old.is_committed() {
        copy.commit();
    }
    old.metadata().attributes.copy_to(old.handle.widened(), || &copy.metadata().attributes).or_else(
        |error| {
            free(new)?;
            Err(error.into())
        },
    )
}

pub unsafe fn commit(datatype: HandleCell) -> Result {
    datatype.object().map(Type::commit)
}

pub unsafe fn free(datatype: HandleCell) -> Result {
    Type::free(datatype.get(), datatype.name)?;
    datatype.set(Type::null())
}
