//! Which kernel serves which operation on which primitive (MPI 4.1 section 6.9.2). The table is
//! built at compile time.

use std::num::Wrapping;

use super::Predefined;
use super::half::Half;
use super::kernel::{Isa, Kernel, scalar, take_left, take_right};
use super::number::{
    And, Complex, LogicalAnd, LogicalOr, LogicalXor, Max, Min, MinMaxLoc, Or, Pair, Prod, Sum, Xor,
};
use super::quad::Quad;
use crate::datatype::LongDouble;
use crate::datatype::Primitive;

type Table = [[[Option<Kernel>; Primitive::ALL.len()]; Predefined::ALL.len()]; Isa::ALL.len()];

static TABLE: Table = {
    let mut table: Table = [[[None; _]; _]; _];
    let mut index = 0;
    while index < Isa::ALL.len() * Predefined::ALL.len() * Primitive::ALL.len() {
        let (row, primitive) = (index / Primitive::ALL.len(), index % Primitive::ALL.len());
        let (isa, operation) = (row / Predefined::ALL.len(), row % Predefined::ALL.len());
        table[isa][operation][primitive] =
            choose(Isa::ALL[isa], Predefined::ALL[operation], Primitive::ALL[primitive]);
        index += 1;
    }
    table
};

/// The kernel for this processor, if the operation applies to the primitive.
#[inline(always)]
pub(super) fn kernel(operation: Predefined, primitive: Primitive) -> Option<Kernel> {
    TABLE[Isa::detect() as usize][operation as usize][primitive as usize]
}

/// The standard leaves out `char`, but programs reduce it and other libraries let them.
pub(super) const fn choose(
    isa: Isa,
    operation: Predefined,
    primitive: Primitive,
) -> Option<Kernel> {
    use {Predefined as O, Primitive as P};

    macro_rules! vector {
        ($type:ty, $combine:ty) => {
            isa.vector::<$type, $combine, { 64 / size_of::<$type>() }>()
        };
    }
    macro_rules! pick {
        ($($primitive:pat => $kernel:expr),* $(,)?) => {
            match primitive { $($primitive => $kernel,)* _ => return None }
        };
    }
    macro_rules! ordered {
        ($combine:ty) => {
            pick! {
                P::Char => vector!(std::ffi::c_char, $combine),
                P::I8 => vector!(i8, $combine),
                P::I16 => vector!(i16, $combine),
                P::I32 => vector!(i32, $combine),
                P::I64 | P::Long => vector!(i64, $combine),
                P::I128 => scalar::<i128, $combine>,
                P::U8 => vector!(u8, $combine),
                P::U16 => vector!(u16, $combine),
                P::U32 => vector!(u32, $combine),
                P::U64 | P::ULong => vector!(u64, $combine),
                P::U128 => scalar::<u128, $combine>,
                P::F16 => vector!(Half, $combine),
                P::F32 => vector!(f32, $combine),
                P::F64 => vector!(f64, $combine),
                P::F128 => scalar::<Quad, $combine>,
                P::LongDouble => scalar::<LongDouble, $combine>,
            }
        };
    }
    macro_rules! arithmetic {
        ($combine:ty) => {
            pick! {
                P::I8 | P::U8 | P::Char => vector!(Wrapping<u8>, $combine),
                P::I16 | P::U16 => vector!(Wrapping<u16>, $combine),
                P::I32 | P::U32 => vector!(Wrapping<u32>, $combine),
                P::I64 | P::U64 | P::Long | P::ULong => vector!(Wrapping<u64>, $combine),
                P::I128 | P::U128 => scalar::<Wrapping<u128>, $combine>,
                P::F16 => vector!(Half, $combine),
                P::F32 => vector!(f32, $combine),
                P::F64 => vector!(f64, $combine),
                P::LongDouble => scalar::<LongDouble, $combine>,
                P::F128 => scalar::<Quad, $combine>,
                P::ComplexF128 => scalar::<Complex<Quad>, $combine>,
                P::ComplexF16 => scalar::<Complex<Half>, $combine>,
                P::ComplexF32 => vector!(Complex<f32>, $combine),
                P::ComplexF64 => vector!(Complex<f64>, $combine),
                P::ComplexLongDouble => scalar::<Complex<LongDouble>, $combine>,
            }
        };
    }
    macro_rules! logical {
        ($combine:ty) => {
            pick! {
                P::I8 | P::U8 | P::Char | P::Bool => vector!(u8, $combine),
                P::I16 | P::U16 => vector!(u16, $combine),
                P::I32 | P::U32 | P::Logical => vector!(u32, $combine),
                P::I64 | P::U64 | P::Long | P::ULong => vector!(u64, $combine),
                P::I128 | P::U128 => scalar::<u128, $combine>,
            }
        };
    }
    macro_rules! bitwise {
        ($combine:ty) => {
            pick! {
                P::I8 | P::U8 | P::Char | P::Byte | P::I16 | P::U16 => vector!(u8, $combine),
                P::I32 | P::U32 => vector!(u32, $combine),
                P::I64 | P::U64 | P::Long | P::ULong | P::I128 | P::U128 => vector!(u64, $combine),
            }
        };
    }
    macro_rules! pairs {
        ($combine:ty) => {
            pick! {
                P::ShortInt => scalar::<Pair<i16, i32>, $combine>,
                P::TwoInt => scalar::<Pair<i32, i32>, $combine>,
                P::LongInt => scalar::<Pair<i64, i32>, $combine>,
                P::FloatInt => scalar::<Pair<f32, i32>, $combine>,
                P::DoubleInt => scalar::<Pair<f64, i32>, $combine>,
                P::LongDoubleInt => scalar::<Pair<LongDouble, i32>, $combine>,
                P::TwoF32 => scalar::<Pair<f32, f32>, $combine>,
                P::TwoF64 => scalar::<Pair<f64, f64>, $combine>,
            }
        };
    }

    Some(match operation {
        O::Max => ordered!(Max),
        O::Min => ordered!(Min),
        O::Sum => arithmetic!(Sum),
        O::Prod => arithmetic!(Prod),
        O::LogicalAnd => logical!(LogicalAnd),
        O::LogicalOr => logical!(LogicalOr),
        O::LogicalXor => logical!(LogicalXor),
        O::BitAnd => bitwise!(And),
        O::BitOr => bitwise!(Or),
        O::BitXor => bitwise!(Xor),
        O::MaxLoc => pairs!(MinMaxLoc<true>),
        O::MinLoc => pairs!(MinMaxLoc<false>),
        O::Replace => take_left,
        O::NoOp => take_right,
    })
}
