//! Reduction operations.

use std::sync::OnceLock;

use twill::op::{
    Op,
    Predefined::{self, *},
};

use super::{Type, bad_handle, counted::Counted};
use crate::{
    abi::ABI,
    argument::{Address, FromC, Width},
    error::{Error, Result, fail},
    handle::{Handle, Kind, Table},
    mpich::{ExtraState, OperationProxy},
};

static OPERATIONS: Table<Counted<UserOperation>> = Table::new();

/// It reads its count and its type at whichever width it expects, in C as in Fortran.
type Function = unsafe extern "C" fn(*const u8, *mut u8, *mut usize, *mut usize);

enum Callback {
    Plain(Function, OnceLock<OperationProxy>),
    WithState(unsafe extern "C" fn(*const u8, *mut u8, usize, Handle, usize), ExtraState),
}

/// A function that the program gave for this.
pub struct UserOperation {
    callback: Callback,
    width: Width,
    commutes: bool,
}

/// An `MPI_Op`.
#[derive(Clone, Copy)]
pub enum Operation {
    Predefined(Predefined),
    User(&'static Counted<UserOperation>),
}

impl FromC<Handle> for Operation {
    #[inline]
    unsafe fn from_c(handle: Handle, name: &'static str) -> Result<Self> {
        Self::get(handle, name)
    }
}

impl Operation {
    #[inline]
    unsafe fn get(handle: Handle, name: &str) -> Result<Self> {
        macro_rules! predefined {
            ($($constant:ident $operation:ident),*) => {$(
                if handle == ABI.$constant {
                    return Ok(Self::Predefined($operation));
                }
            )*};
        }
        predefined!(SUM Sum, MAX Max, MIN Min, PROD Prod, REPLACE Replace, NO_OP NoOp);
        predefined!(LAND LogicalAnd, LOR LogicalOr, LXOR LogicalXor, MAXLOC MaxLoc, MINLOC MinLoc);
        predefined!(BAND BitAnd, BOR BitOr, BXOR BitXor);
        OPERATIONS.get(handle).map(Self::User).ok_or_else(|| missing(handle, name))
    }

    pub unsafe fn create(function: Address, width: Width, commutes: bool) -> Result<Handle> {
        let callback = Callback::Plain(function.callback()?, OnceLock::new());
        Counted::insert(&OPERATIONS, Kind::Op, |_| UserOperation { callback, width, commutes })
    }

    pub unsafe fn create_with_state(
        function: Address,
        state: ExtraState,
        commutes: bool,
    ) -> Result<Handle> {
        let (callback, width) = (Callback::WithState(function.callback()?, state), Width::Int);
        Counted::insert(&OPERATIONS, Kind::Op, |_| UserOperation { callback, width, commutes })
    }

    pub unsafe fn set_proxy(handle: Handle, proxy: OperationProxy) {
        if let Some(Callback::Plain(_, place)) = OPERATIONS.get(handle).map(|it| &it.callback) {
            place.get_or_init(|| proxy);
        }
    }

    pub unsafe fn free(handle: Handle, name: &str) -> Result {
        if let Self::Predefined(operation) = Self::get(handle, name)? {
            fail!(ERR_OP, "{operation:?} is predefined, and cannot be freed");
        }
        let released = OPERATIONS.get(handle).and_then(|user| user.release());
        released.map(drop).ok_or_else(|| missing(handle, name))
    }

    pub fn commutes(self) -> bool {
        match self {
            Self::Predefined(operation) => Op::predefined(operation).commutes(),
            Self::User(user) => user.commutes,
        }
    }

    /// The engine's operation, for a reduction of items of the type `datatype`.
    #[inline]
    pub fn on(self, datatype: &Type) -> Result<Op> {
        match self {
            Self::Predefined(operation @ (Replace | NoOp)) => {
                fail!(ERR_OP, "{operation:?} is only for one-sided communication")
            }
            Self::Predefined(operation) => Ok(Op::predefined(operation)),
            Self::User(operation) => Ok(user(operation, datatype)),
        }
    }
}

fn user(operation: &'static Counted<UserOperation>, datatype: &Type) -> Op {
    let most = if operation.width == Width::Int { i32::MAX as usize } else { usize::MAX };
    let (operation, kept) = (operation.reference(), datatype.keep());
    Op::user(operation.commutes, move |input, inout, count, datatype| {
        let kept = &kept;
        for done in (0..count).step_by(most) {
            let offset = (done as isize).wrapping_mul(datatype.extent());
            let (input, inout) = (input.wrapping_offset(offset), inout.wrapping_offset(offset));
            // SAFETY: the program gave the function for this, and the engine lends the items.
            unsafe { operation.callback.call(input, inout, most.min(count - done), kept.handle) };
        }
    })
}

impl Callback {
    unsafe fn call(&self, input: *const u8, inout: *mut u8, mut count: usize, datatype: Handle) {
        match self {
            Self::Plain(function, proxy) => match proxy.get() {
                Some(proxy) => proxy(input, inout, count as i32, datatype, *function as usize),
                None => function(input, inout, &mut count, &mut datatype.widened()),
            },
            Self::WithState(function, extra) => {
                function(input, inout, count, datatype, extra.state)
            }
        }
    }
}

#[cold]
fn missing(handle: Handle, name: &str) -> Error {
    bad_handle(ABI.ERR_OP, "operation", name, (handle != ABI.OP_NULL).then_some(handle))
}
