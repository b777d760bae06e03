//! What each predefined datatype is to the engine.

use twill::datatype::{Constructor, Datatype, Primitive::*};

use crate::{
    abi::{ABI, LB, UB},
    handle::Handle,
};

/// Each predefined type, with its handle and its name.
pub fn all() -> Vec<(Handle, &'static str, Datatype)> {
    macro_rules! list {
        ($($datatype:expr => $($name:ident)+;)*) => {
            vec![$($((ABI.$name, concat!("MPI_", stringify!($name)), $datatype.into()),)+)*]
        };
    }
    let mut all = list! {
        Byte => BYTE;
        Packed => PACKED;
        Char => CHAR CHARACTER;
        WChar => WCHAR;
        Bool => C_BOOL CXX_BOOL LOGICAL1;
        Logical => LOGICAL LOGICAL4;
        I8 => SIGNED_CHAR INT8_T INTEGER1;
        I16 => SHORT INT16_T INTEGER2 LOGICAL2;
        I32 => INT INT32_T INTEGER INTEGER4;
        I64 => LONG_LONG_INT INT64_T INTEGER8 LOGICAL8 AINT COUNT OFFSET;
        I128 => INTEGER16 LOGICAL16;
        U8 => UNSIGNED_CHAR UINT8_T;
        U16 => UNSIGNED_SHORT UINT16_T;
        U32 => UNSIGNED UINT32_T;
        U64 => UNSIGNED_LONG_LONG UINT64_T;
        Long => LONG;
        ULong => UNSIGNED_LONG;
        F16 => REAL2;
        F32 => FLOAT REAL REAL4;
        F64 => DOUBLE DOUBLE_PRECISION REAL8;
        LongDouble => LONG_DOUBLE;
        F128 => REAL16;
        ComplexF16 => COMPLEX4;
        ComplexF32 => C_COMPLEX CXX_FLOAT_COMPLEX COMPLEX COMPLEX8;
        ComplexF64 => C_DOUBLE_COMPLEX CXX_DOUBLE_COMPLEX DOUBLE_COMPLEX COMPLEX16;
        ComplexLongDouble => C_LONG_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX;
        ComplexF128 => COMPLEX32;
        ShortInt => SHORT_INT;
        LongInt => LONG_INT;
        FloatInt => FLOAT_INT;
        DoubleInt => DOUBLE_INT;
        LongDoubleInt => LONG_DOUBLE_INT;
    };
    let nothing = Constructor::Contiguous { count: 0, item: Byte.into() };
    let nothing = Datatype::new(nothing).expect("an empty type");
    all.extend([
        // Programs that were built with MPICH may use it without checking that it exists.
        (ABI.MPIX_C_FLOAT16, "MPIX_C_FLOAT16", F16.into()),
        (ABI._2INT, "MPI_2INT", TwoInt.into()),
        (ABI._2INTEGER, "MPI_2INTEGER", TwoInt.into()),
        (ABI._2REAL, "MPI_2REAL", TwoF32.into()),
        (ABI._2DOUBLE_PRECISION, "MPI_2DOUBLE_PRECISION", TwoF64.into()),
        (LB, "MPI_LB", nothing.clone()),
        (UB, "MPI_UB", nothing),
    ]);
    all
}
