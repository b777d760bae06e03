use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut};

use super::half::Half;
use super::kernel::Isa;
use super::{Predefined as O, *};
use crate::ErrorClass;
use crate::datatype::LongDouble;
use crate::datatype::{Constructor, Primitive as P};

/// Runs each kernel that this processor can, in all three aliasings, on every length to 150.
fn check<T: Pod>(operation: O, primitive: P, value: impl Fn(u8) -> T, expect: impl Fn(T, T) -> T) {
    let mut rng = fastrand::Rng::with_seed(1);
    let [left, right] = [(); 2].map(|()| [(); 150].map(|()| value(rng.u8(..) & rng.u8(..) & 0x87)));
    let expected: Vec<T> = left.iter().zip(&right).map(|(&a, &b)| expect(a, b)).collect();
    let [left, right, expected] = [&left[..], &right, &expected].map(cast_slice::<T, u8>);
    for &isa in Isa::ALL.iter().filter(|&&isa| isa <= Isa::detect()) {
        let kernel = table::choose(isa, operation, primitive).unwrap();
        for len in (0..left.len()).step_by(size_of::<T>()) {
            for (alias, before) in [left, right, left].into_iter().enumerate() {
                let mut out = before.to_vec();
                let mut operands = [left.as_ptr(), right.as_ptr(), std::ptr::null()];
                let target = out.as_mut_ptr();
                operands[alias] = target;
                // SAFETY: all three hold more than `len` bytes.
                unsafe { kernel(target, operands[0], operands[1], len) };
                let good = out[..len] == expected[..len] && out[len..] == before[len..];
                assert!(good, "{operation:?} on {len} bytes of {primitive} with {isa:?}");
            }
        }
    }
}

#[test]
fn integer_kernels_agree_with_scalar_arithmetic() {
    macro_rules! integers {
        ($($primitive:ident $type:ty),*) => {$(
            let run = |op, f: fn($type, $type) -> $type| check(op, P::$primitive, |n| n as i8 as $type, f);
            run(O::Max, Ord::max);
            run(O::Min, Ord::min);
            run(O::Sum, <$type>::wrapping_add);
            run(O::Prod, <$type>::wrapping_mul);
            run(O::LogicalAnd, |a, b| (a != 0 && b != 0).into());
            run(O::LogicalOr, |a, b| (a != 0 || b != 0).into());
            run(O::LogicalXor, |a, b| ((a != 0) != (b != 0)).into());
            run(O::BitAnd, |a, b| a & b);
            run(O::BitOr, |a, b| a | b);
            run(O::BitXor, |a, b| a ^ b);
            run(O::Replace, |a, _| a);
            run(O::NoOp, |_, b| b);
        )*};
    }
    integers!(I8 i8, I16 i16, I32 i32, I64 i64, Long i64, I128 i128);
    integers!(U8 u8, U16 u16, U32 u32, U64 u64, ULong u64, U128 u128);
}

#[test]
fn real_complex_and_pair_kernels_agree_with_scalar_arithmetic() {
    macro_rules! reals {
        ($($real:ident $complex:ident $pair:ident $type:ty),*) => {$(
            let value = |n: u8| <$type>::from(n as i8) / 3.0;
            check(O::Max, P::$real, value, <$type>::max);
            check(O::Min, P::$real, value, <$type>::min);
            check(O::Sum, P::$real, value, |a, b| a + b);
            check(O::Prod, P::$real, value, |a, b| a * b);
            let two = |n: u8| [value(n & 3), value(n)];
            check(O::Sum, P::$complex, two, |[a, b], [c, d]| [a + c, b + d]);
            check(O::Prod, P::$complex, two, |[a, b], [c, d]| [a * c - b * d, a * d + b * c]);
            check(O::MinLoc, P::$pair, two, |a, b| if a < b { a } else { b });
            check(O::MaxLoc, P::$pair, two, |a, b| if [-a[0], a[1]] < [-b[0], b[1]] { a } else { b });
        )*};
    }
    reals!(F32 ComplexF32 TwoF32 f32, F64 ComplexF64 TwoF64 f64);
}

#[test]
fn half_precision_round_trips_and_rounds_to_even() {
    for bits in 0..0x7c00u16 {
        let (value, next) = (Half(bits).to_f32(), Half(bits + 1).to_f32().min(65536.0));
        assert_eq!(Half::from_f32(-value).0, bits | 0x8000);
        assert_eq!(Half::from_f32((value + next) / 2.0).0, bits.next_multiple_of(2));
    }
    assert_eq!((Half(0x3c00).to_f32(), Half(1).to_f32()), (1.0, 1.0 / 16_777_216.0));
    assert!((Half(0x7c00) - Half(0x7c00)).to_f32().is_nan());
}

#[test]
fn long_double_keeps_more_bits_than_double() {
    let number = |exponent: i128, fraction: u128| {
        LongDouble::from_binary128(((16383 + exponent) as u128) << 112 | fraction)
    };
    let (one, tiny) = (number(0, 0), number(-60, 0));
    assert_eq!((one + tiny).to_binary128(), 16383 << 112 | 1 << 52);
    assert_eq!((one + tiny) - one, tiny);
    assert_eq!(number(0, 1 << 111) * number(1, 0), number(1, 1 << 111));
    assert!(tiny - one < tiny && tiny < one);
}

#[test]
fn binary128_keeps_all_its_bits_and_orders_as_numbers_do() {
    let number = |exponent: i128, fraction: u128| ((16383 + exponent) as u128) << 112 | fraction;
    let (one, tiny, minus_two) = (number(0, 0), number(-112, 0), 1 << 127 | number(1, 0));
    for (operation, left, right, result) in [
        (O::Sum, one, tiny, number(0, 1)),
        (O::Prod, number(0, 1), minus_two, minus_two | 1),
        (O::Max, minus_two, tiny, tiny),
        (O::Max, number(0, 1), one, number(0, 1)),
        (O::Min, minus_two, tiny, minus_two),
    ] {
        let (kernel, mut out) = (table::kernel(operation, P::F128).unwrap(), 0u128);
        // SAFETY: each is one value.
        unsafe {
            kernel((&raw mut out).cast(), bytes_of(&left).as_ptr(), bytes_of(&right).as_ptr(), 16)
        };
        assert_eq!(out, result, "{operation:?}");
    }
}

#[test]
fn an_operation_that_does_not_apply_is_an_error_that_names_both() {
    for (op, primitive) in [(Op::BAND, P::F64), (Op::MAX, P::ComplexF32), (Op::SUM, P::TwoInt)] {
        let error = op.bind(&primitive.into()).err().unwrap();
        assert_eq!(error.class(), ErrorClass::Op);
        assert!(error.to_string().contains(&format!("{op:?} does not apply to {primitive}")));
    }
    assert!(Op::from_fn(true, u8::max).bind(&P::F64.into()).is_err());
}

#[test]
fn padded_pairs_reduce_in_place_and_keep_their_padding() {
    let pair = |value: f64, index: u64| [value.to_bits(), index | 0xabcd << 32];
    let (input, mut inout) = ([pair(2.0, 7), pair(1.0, 3)], [pair(1.0, 5), pair(1.0, 4)]);
    let (from, to) = (bytes_of(&input).as_ptr(), inout.as_mut_ptr().cast());
    // SAFETY: each array holds two pairs.
    unsafe { Op::MAXLOC.reduce_local(from, to, 2, &P::DoubleInt.into()) }.unwrap();
    assert_eq!(inout, input);
}

#[test]
fn a_user_function_sees_packed_data_laid_out_by_its_type() {
    let item = Datatype::of::<i32>();
    let spread = Constructor::IndexedBlock { length: 1, displacements: vec![1, -1], item };
    let datatype = Datatype::new(spread).unwrap();
    let subtract = Op::user(false, |input, inout, count, _| {
        for at in (0..count as isize).flat_map(|item| [3 * item + 1, 3 * item - 1]) {
            // SAFETY: these are the places of the type's integers.
            unsafe {
                let target = inout.cast::<i32>().offset(at);
                *target = *input.cast::<i32>().offset(at) - *target;
            }
        }
    });
    let (input, mut inout): (Vec<i32>, Vec<i32>) = (0..3000).map(|n| (3 * n, n)).unzip();
    subtract.bind(&datatype).unwrap().apply(cast_slice(&input), cast_slice_mut(&mut inout));
    assert!(inout.into_iter().eq((0..3000).map(|n| 2 * n)));
}
