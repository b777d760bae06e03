//! Reduction operations (MPI 4.1 section 6.9).
//!
//! An [`Op`] bound to a datatype is a [`Reduction`], which combines data in packed form.

mod half;
mod kernel;
mod number;
mod quad;
mod reduction;
mod table;
#[cfg(test)]
mod tests;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub use kernel::vector_instructions;
pub use reduction::Reduction;

use crate::Result;
use crate::datatype::{Datatype, Element, Primitive};

/// Lists each predefined operation with its constant in [`Op`] and its documentation.
macro_rules! predefined {
    ($($name:ident $constant:ident $text:literal)*) => {
        /// The operations that the standard defines.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        #[non_exhaustive]
        pub enum Predefined {
            $(#[doc = $text] $name,)*
        }

        impl Predefined {
            /// Every operation, in the order of its discriminant.
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }

        impl Op {
            $(#[doc = $text] pub const $constant: Self = Self::predefined(Predefined::$name);)*
        }
    };
}

predefined! {
    Max MAX "The greater."
    Min MIN "The lesser."
    Sum SUM "The sum. Integers wrap."
    Prod PROD "The product. Integers wrap."
    LogicalAnd LAND "Whether both are nonzero."
    LogicalOr LOR "Whether either is nonzero."
    LogicalXor LXOR "Whether exactly one is nonzero."
    BitAnd BAND "The bits set in both."
    BitOr BOR "The bits set in either."
    BitXor BXOR "The bits set in exactly one."
    MaxLoc MAXLOC "The pair with the greater value, or else the lesser index."
    MinLoc MINLOC "The pair with the lesser value, or else the lesser index."
    Replace REPLACE "The left operand, which in an accumulation is the incoming one."
    NoOp NO_OP "The right operand, which in an accumulation is the target."
}

/// A user's function of `(input, inout, count, datatype)`.
type UserFunction = dyn Fn(*const u8, *mut u8, usize, &Datatype) + Send + Sync;

struct User {
    function: Box<UserFunction>,
    commutes: bool,
    /// The only type that a typed function takes.
    element: Option<Primitive>,
}

impl User {
    /// A panic ends the process, since unwinding would free buffers that messages still use.
    fn call(&self, input: *const u8, inout: *mut u8, count: usize, datatype: &Datatype) {
        let call = AssertUnwindSafe(|| (self.function)(input, inout, count, datatype));
        if catch_unwind(call).is_err() {
            std::process::abort();
        }
    }
}

/// A predefined or user-defined operation. Cloning is cheap.
#[derive(Clone)]
pub struct Op(Kind);

#[derive(Clone)]
enum Kind {
    Predefined(Predefined),
    User(Arc<User>),
}

impl Op {
    /// A predefined operation.
    #[inline]
    pub const fn predefined(operation: Predefined) -> Self {
        Self(Kind::Predefined(operation))
    }

    /// An operation whose `function(input, inout, count, datatype)` sets each of `count` items
    /// at `inout` to `input op inout`. It must be associative. Unless it `commutes`, operands are
    /// combined in rank order. If it panics, the process aborts.
    pub fn user(
        commutes: bool,
        function: impl Fn(*const u8, *mut u8, usize, &Datatype) + Send + Sync + 'static,
    ) -> Self {
        Self(Kind::User(Arc::new(User { function: Box::new(function), commutes, element: None })))
    }

    /// An associative operation on single values of `T`, and on no other type.
    pub fn from_fn<T: Element>(
        commutes: bool,
        combine: impl Fn(T, T) -> T + Send + Sync + 'static,
    ) -> Self {
        let function = Box::new(move |input: *const u8, inout: *mut u8, count, _: &Datatype| {
            let (input, inout) = (input.cast::<T>(), inout.cast::<T>());
            for index in 0..count {
                // SAFETY: binding checks the type, so both hold `count` values of `T`.
                unsafe {
                    let (left, right) = (input.add(index), inout.add(index));
                    right.write_unaligned(combine(left.read_unaligned(), right.read_unaligned()));
                }
            }
        });
        Self(Kind::User(Arc::new(User { function, commutes, element: Some(T::PRIMITIVE) })))
    }

    /// Which predefined operation this is, if any.
    #[inline]
    pub fn as_predefined(&self) -> Option<Predefined> {
        match self.0 {
            Kind::Predefined(operation) => Some(operation),
            Kind::User(_) => None,
        }
    }

    /// Whether the order of the operands does not matter.
    #[inline]
    pub fn commutes(&self) -> bool {
        match &self.0 {
            Kind::Predefined(operation) => {
                !matches!(operation, Predefined::Replace | Predefined::NoOp)
            }
            Kind::User(user) => user.commutes,
        }
    }

    /// Sets each of `count` items at `inout` to `input op inout`, as `MPI_Reduce_local` does.
    ///
    /// # Safety
    /// The items at `input` are readable, and those at `inout` writable and apart from them.
    pub unsafe fn reduce_local(
        &self,
        input: *const u8,
        inout: *mut u8,
        count: usize,
        datatype: &Datatype,
    ) -> Result<()> {
        let reduction = self.bind(datatype)?;
        // SAFETY: the caller's promise.
        let (from, to) =
            unsafe { (datatype.buffer(input, count)?, datatype.buffer(inout, count)?) };
        match (&self.0, from.bytes()) {
            _ if from.is_empty() => {}
            (Kind::User(user), _) => user.call(input, inout, count, datatype),
            (_, Some(data)) => reduction.accumulate(data, &to, 0),
            (_, None) => {
                let step = reduction::CHUNK.next_multiple_of(reduction.unit());
                let mut chunk = vec![0; step.min(from.len())];
                for offset in (0..from.len()).step_by(step) {
                    let chunk = &mut chunk[..step.min(from.len() - offset)];
                    from.read(offset, chunk);
                    reduction.accumulate(chunk, &to, offset);
                }
            }
        }
        Ok(())
    }
}

impl From<Predefined> for Op {
    fn from(operation: Predefined) -> Self {
        Self::predefined(operation)
    }
}

impl fmt::Debug for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.as_predefined() {
            Some(operation) => operation.fmt(f),
            None => f.write_str("a user operation"),
        }
    }
}
