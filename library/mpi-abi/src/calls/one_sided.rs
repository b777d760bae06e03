//! Puts, gets and accumulates.

use twill::{
    Buffer,
    datatype::Primitive,
    op::Predefined,
    raw::{Access, NO_PROCESS, Target},
};

use crate::{
    argument::{Address, DeferredCount, DeferredType, Destination, HandleCell, check_disjoint},
    error::{Result, fail},
    objects::{MpiRequest, Operation, Type, Win},
};

/// The arguments that name the memory of a member: its rank, a displacement, a count and a type.
struct Place<'a>(Destination, isize, usize, &'a Type);

impl Place<'_> {
    /// Starts `access`, with a request if there is a cell for one.
    #[inline(always)]
    fn start(self, access: Access, win: &Win, request: Option<HandleCell>) -> Result {
        let Self(Destination(rank), displacement, count, datatype) = self;
        if !datatype.is_committed() {
            fail!(ERR_TYPE, "target_datatype is not committed; call MPI_Type_commit first");
        }
        let target = Target { rank, displacement, count, datatype: &datatype.raw };
        match request {
            None => win.run(win.raw.access(access, target)),
            Some(cell) => cell.set(MpiRequest::without_status(
                win.handle,
                win.run(win.raw.request(access, target))?,
            )?),
        }
    }
}

fn predefined(op: Operation) -> Result<Predefined> {
    match op {
        Operation::Predefined(op) => Ok(op),
        Operation::User { .. } => fail!(ERR_OP, "an accumulate takes only predefined operations"),
    }
}

/// Defines a call and its request-based form. `$access` is made of the arguments before the
/// target's, of those after, and of the target's type.
macro_rules! accesses {
    ($($plain:ident, $request:ident($($front:ident: $a:ty),*; $($back:ident: $b:ty)?) |$target:ident| $access:block)*) => {$(
        #[inline]
        pub unsafe fn $plain(
            $($front: $a,)* rank: Destination, at: isize, count: usize, datatype: DeferredType, $($back: $b,)?
            win: &Win,
        ) -> Result {
            let $target = datatype.resolve(count)?;
            Place(rank, at, count, $target).start($access, win, None)
        }

        pub unsafe fn $request(
            $($front: $a,)* rank: Destination, at: isize, count: usize, datatype: DeferredType, $($back: $b,)?
            win: &Win, request: HandleCell,
        ) -> Result {
            let $target = datatype.resolve(count)?;
            Place(rank, at, count, $target).start($access, win, Some(request))
        }
    )*};
}

accesses! {
    put, rput(origin: Address, items: usize, item: DeferredType;) |_target| {
        Access::Put(item.buffer(origin, items)?)
    }

    get, rget(origin: Address, items: usize, item: DeferredType;) |_target| {
        Access::Get(item.buffer(origin, items)?)
    }

    accumulate, raccumulate(origin: Address, items: usize, item: DeferredType; op: Operation) |target| {
        accumulation(op, target, || Ok((origin, items, item.resolve(items)?)), None)?
    }

    get_accumulate, rget_accumulate(
        origin: Address, items: DeferredCount, item: DeferredType,
        result: Address, results: usize, result_item: DeferredType; op: Operation
    ) |target| {
        let operands = || items.check().and_then(|items| Ok((origin, items, item.resolve(items)?)));
        accumulation(op, target, operands, Some(result_item.buffer(result, results)?))?
    }
}

/// Whether it is an integer, a logical or a byte.
fn is_exact(primitive: Primitive) -> bool {
    use Primitive::{F16, F32, F64, F128, LongDouble};
    !matches!(primitive, F16 | F32 | F64 | F128 | LongDouble)
        && primitive.pair().is_none()
        && primitive.complex_part().is_none()
}

/// Whether the target can compute on the operands. Integers of one size may differ in name.
fn elements_match(operands: &Type, target: &Type) -> bool {
    match (operands.raw.uniform_primitive(), target.raw.uniform_primitive()) {
        (Some(Primitive::Byte | Primitive::Packed), _) | (_, None) => true,
        (Some(one), Some(other)) => {
            one == other || one.size() == other.size() && is_exact(one) && is_exact(other)
        }
        (None, Some(_)) => false,
    }
}

/// `MPI_NO_OP` ignores the arguments that `operands` would check.
unsafe fn accumulation<'a>(
    op: Operation,
    target: &Type,
    operands: impl FnOnce() -> Result<(Address, usize, &'a Type)>,
    old: Option<Buffer>,
) -> Result<Access> {
    let op = predefined(op)?;
    if op == Predefined::NoOp {
        if old.is_none() {
            fail!(ERR_OP, "MPI_NO_OP is only for the accumulates that fetch");
        }
        return Ok(Access::Accumulate { data: Buffer::EMPTY, op, old });
    }
    let (origin, count, datatype) = operands()?;
    let data = datatype.buffer(origin, count)?;
    if op != Predefined::Replace && !data.is_empty() && !elements_match(datatype, target) {
        fail!(ERR_TYPE, "the origin has {}, but the target {}", datatype.raw, target.raw);
    }
    check_disjoint([&data], &old)?;
    Ok(Access::Accumulate { data, op, old })
}

pub unsafe fn fetch_and_op(
    origin: Address,
    result: Address,
    datatype: &Type,
    rank: Destination,
    at: isize,
    op: Operation,
    win: &Win,
) -> Result {
    if rank.0 == NO_PROCESS {
        return Ok(());
    }
    let access = accumulation(
        op,
        datatype,
        || Ok((origin, 1, datatype)),
        Some(datatype.buffer(result, 1)?),
    )?;
    Place(rank, at, 1, datatype).start(access, win, None)
}

pub unsafe fn compare_and_swap(
    origin: Address,
    compare: Address,
    result: Address,
    datatype: &Type,
    rank: Destination,
    at: isize,
    win: &Win,
) -> Result {
    if rank.0 == NO_PROCESS {
        return Ok(());
    }
    if !datatype.raw.primitive().is_some_and(is_exact) {
        fail!(ERR_TYPE, "a swap takes an integer, a logical or a byte, not {}", datatype.raw);
    }
    let (desired, expected) = (datatype.buffer(origin, 1)?, datatype.buffer(compare, 1)?);
    let access = Access::CompareSwap { desired, expected, old: datatype.buffer(result, 1)? };
    Place(rank, at, 1, datatype).start(access, win, None)
}
