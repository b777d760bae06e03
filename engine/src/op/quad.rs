//! IEEE binary128, which is Fortran's `REAL(16)`. The compiler's runtime library has its arithmetic.

#[cfg(target_arch = "aarch64")]
pub(super) use crate::datatype::LongDouble as Quad;

#[cfg(target_arch = "x86_64")]
pub(super) use x86_64::Quad;

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use std::arch::{asm, x86_64::__m128i};
    use std::cmp::Ordering;
    use std::ops::{Add, Mul, Sub};

    #[derive(Clone, Copy)]
    #[repr(transparent)]
    pub(in crate::op) struct Quad(__m128i);

    /// Calls a routine on two values, and gives both the value and the integer that it may return.
    macro_rules! call {
        ($routine:ident, $left:expr, $right:expr) => {{
            unsafe extern "C" {
                fn $routine();
            }
            let (mut value, integer): (_, i32);
            value = $left.0;
            // SAFETY: the routine takes binary128 values in vector registers, which a Rust
            // signature cannot say.
            unsafe {
                asm!(
                    "call {}", sym $routine,
                    inout("xmm0") value, in("xmm1") $right.0, out("eax") integer,
                    clobber_abi("C"),
                );
            }
            (Quad(value), integer)
        }};
    }

    macro_rules! arithmetic {
        ($($trait:ident $method:ident $routine:ident),*) => {$(
            impl $trait for Quad {
                type Output = Self;

                fn $method(self, other: Self) -> Self {
                    call!($routine, self, other).0
                }
            }
        )*};
    }

    arithmetic!(Add add __addtf3, Sub sub __subtf3, Mul mul __multf3);

    impl PartialEq for Quad {
        fn eq(&self, other: &Self) -> bool {
            call!(__eqtf2, self, other).1 == 0
        }
    }

    impl PartialOrd for Quad {
        fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
            let is_ordered = call!(__unordtf2, self, other).1 == 0;
            is_ordered.then(|| call!(__letf2, self, other).1.cmp(&0))
        }
    }
}
