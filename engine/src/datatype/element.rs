//! Complex numbers as elements, and finding the primitive of a Rust type.

use std::any::TypeId;

use num_complex::Complex;

use super::{Element, Primitive};

// SAFETY: it is two numbers, with no padding.
unsafe impl Element for Complex<f32> {
    const PRIMITIVE: Primitive = Primitive::ComplexF32;
}

// SAFETY: as for `f32`.
unsafe impl Element for Complex<f64> {
    const PRIMITIVE: Primitive = Primitive::ComplexF64;
}

impl Primitive {
    /// That of `E`, if it is a number.
    pub(crate) fn of<E: 'static>() -> Option<Self> {
        macro_rules! among {
            ($($type:ty),*) => { [$((TypeId::of::<$type>(), <$type>::PRIMITIVE)),*] };
        }
        let integers = among!(i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);
        let mut numbers = integers.into_iter().chain(among!(f32, f64, Complex<f32>, Complex<f64>));
        numbers.find(|(id, _)| *id == TypeId::of::<E>()).map(|(_, primitive)| primitive)
    }
}
