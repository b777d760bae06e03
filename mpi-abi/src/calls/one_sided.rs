//! Puts, gets and accumulates.

use twill::{
    Buffer,
    datatype::Primitive,
    op::Predefined,
    raw::{Access, NO_PROCESS, Target},
};

use crate::{
    argument::{Address, Destination, HandleCell, LaterCount, LaterType},
    fault::{Result, fail},
    objects::{Operation, Pending, Type, Win},
};

/// The arguments that name the memory of a member: its rank, a displacement, a count and a type.
struct Place<'a>(Destination, isize, usize, &'a Type);

impl Place<'_> {
    /// Starts `access`, with a request if there is a cell for one.
    #[inline(always)]
    fn start(self, access: Access, win: &Win, request: Option<HandleCell>) -> Result {
        let Self(Destination(rank), displacement, count, of) = self;
        if !of.is_committed() {
            fail!(ERR_TYPE, "target_datatype is not committed; call MPI_Type_commit first");
        }
        let target = Target { rank, displacement, count, datatype: &of.datatype };
        match request {
            None => win.run(win.raw.access(access, target)),
            Some(cell) => {
                cell.set(Pending::quiet(win.handle, win.run(win.raw.request(access, target))?)?)
            }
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
/// target's and of those after.
macro_rules! accesses {
    ($($plain:ident, $request:ident($($front:ident: $a:ty),*; $($back:ident: $b:ty)?) $access:block)*) => {$(
        #[inline]
        pub fn $plain(
            $($front: $a,)* rank: Destination, at: isize, count: usize, of: &Type, $($back: $b,)?
            win: &Win,
        ) -> Result {
            Place(rank, at, count, of).start($access, win, None)
        }

        pub fn $request(
            $($front: $a,)* rank: Destination, at: isize, count: usize, of: &Type, $($back: $b,)?
            win: &Win, request: HandleCell,
        ) -> Result {
            Place(rank, at, count, of).start($access, win, Some(request))
        }
    )*};
}

accesses! {
    put, rput(origin: Address, items: usize, item: &Type;) {
        Access::Put(item.buffer(origin, items)?)
    }

    get, rget(origin: Address, items: usize, item: &Type;) {
        Access::Get(item.buffer(origin, items)?)
    }

    accumulate, raccumulate(origin: Address, items: usize, item: &Type; op: Operation) {
        accumulation(op, || item.buffer(origin, items), None)?
    }

    get_accumulate, rget_accumulate(
        origin: Address, items: LaterCount, item: LaterType,
        result: Address, results: usize, result_item: &Type; op: Operation
    ) {
        let old = result_item.buffer(result, results)?;
        accumulation(op, || origin.even(1, items, item), Some(old))?
    }
}

/// `MPI_NO_OP` ignores the arguments that `data` would check.
fn accumulation(
    op: Operation,
    data: impl FnOnce() -> Result<Buffer>,
    old: Option<Buffer>,
) -> Result<Access> {
    let op = predefined(op)?;
    let data = if op == Predefined::NoOp { Buffer::EMPTY } else { data()? };
    Ok(Access::Accumulate { data, op, old })
}

pub fn fetch_and_op(
    origin: Address,
    result: Address,
    of: &Type,
    rank: Destination,
    at: isize,
    op: Operation,
    win: &Win,
) -> Result {
    if rank.0 == NO_PROCESS {
        return Ok(());
    }
    let access = accumulation(op, || of.buffer(origin, 1), Some(of.buffer(result, 1)?))?;
    Place(rank, at, 1, of).start(access, win, None)
}

pub fn compare_and_swap(
    origin: Address,
    compare: Address,
    result: Address,
    of: &Type,
    rank: Destination,
    at: isize,
    win: &Win,
) -> Result {
    use Primitive::{F16, F32, F64, LongDouble};
    if rank.0 == NO_PROCESS {
        return Ok(());
    }
    let is_exact = |it: Primitive| {
        !matches!(it, F16 | F32 | F64 | LongDouble)
            && it.pair().is_none()
            && it.complex_part().is_none()
    };
    if !of.datatype.primitive().is_some_and(is_exact) {
        fail!(ERR_TYPE, "a swap takes an integer, a logical or a byte, not {}", of.datatype);
    }
    let (desired, expected) = (of.buffer(origin, 1)?, of.buffer(compare, 1)?);
    let access = Access::CompareSwap { desired, expected, old: of.buffer(result, 1)? };
    Place(rank, at, 1, of).start(access, win, None)
}
