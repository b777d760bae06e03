//! The predefined types.

use std::fmt;

/// Lists each primitive with its documentation, size, extent, alignment and size in external32.
macro_rules! primitives {
    ($($name:ident $text:literal: $size:literal, $extent:literal, $align:literal, $external:literal;)*) => {
        /// A predefined type, as it lies in memory on 64-bit Linux.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        #[non_exhaustive]
        pub enum Primitive {
            $(#[doc = concat!("`", $text, "`")] $name,)*
        }

        impl Primitive {
            /// Every primitive, in the order of its discriminant.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// The bytes of data in one item.
            #[inline]
            pub const fn size(self) -> usize {
                match self { $(Self::$name => $size,)* }
            }

            /// The distance between items of an array. Only some pairs have padding.
            #[inline]
            pub const fn extent(self) -> usize {
                match self { $(Self::$name => $extent,)* }
            }

            /// The alignment that C gives it.
            pub const fn alignment(self) -> usize {
                match self { $(Self::$name => $align,)* }
            }

            pub(super) const fn external_size(self) -> usize {
                match self { $(Self::$name => $external,)* }
            }
        }

        impl fmt::Display for Primitive {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$name => $text,)* })
            }
        }
    };
}

primitives! {
    Byte "byte": 1, 1, 1, 1;
    Packed "packed": 1, 1, 1, 1;
    Char "char": 1, 1, 1, 1;
    WChar "wchar_t": 4, 4, 4, 2;
    Bool "bool": 1, 1, 1, 1;
    Logical "LOGICAL": 4, 4, 4, 4;
    I8 "int8_t": 1, 1, 1, 1;
    I16 "int16_t": 2, 2, 2, 2;
    I32 "int32_t": 4, 4, 4, 4;
    I64 "int64_t": 8, 8, 8, 8;
    I128 "__int128": 16, 16, 16, 16;
    U8 "uint8_t": 1, 1, 1, 1;
    U16 "uint16_t": 2, 2, 2, 2;
    U32 "uint32_t": 4, 4, 4, 4;
    U64 "uint64_t": 8, 8, 8, 8;
    U128 "unsigned __int128": 16, 16, 16, 16;
    Long "long": 8, 8, 8, 4;
    ULong "unsigned long": 8, 8, 8, 4;
    F16 "_Float16": 2, 2, 2, 2;
    F32 "float": 4, 4, 4, 4;
    F64 "double": 8, 8, 8, 8;
    LongDouble "long double": 16, 16, 16, 16;
    ComplexF16 "_Float16 _Complex": 4, 4, 2, 4;
    ComplexF32 "float _Complex": 8, 8, 4, 8;
    ComplexF64 "double _Complex": 16, 16, 8, 16;
    ComplexLongDouble "long double _Complex": 32, 32, 16, 32;
    ShortInt "{short, int}": 6, 8, 4, 6;
    TwoInt "{int, int}": 8, 8, 4, 8;
    LongInt "{long, int}": 12, 16, 8, 8;
    FloatInt "{float, int}": 8, 8, 4, 8;
    DoubleInt "{double, int}": 12, 16, 8, 12;
    LongDoubleInt "{long double, int}": 20, 32, 16, 20;
    TwoF32 "{float, float}": 8, 8, 4, 8;
    TwoF64 "{double, double}": 16, 16, 8, 16;
    F128 "_Float128": 16, 16, 16, 16;
    ComplexF128 "_Float128 _Complex": 32, 32, 16, 32;
}

impl Primitive {
    /// The value and the index of a pair for `MINLOC` and `MAXLOC`.
    pub const fn pair(self) -> Option<(Self, Self)> {
        Some(match self {
            Self::ShortInt => (Self::I16, Self::I32),
            Self::TwoInt => (Self::I32, Self::I32),
            Self::LongInt => (Self::Long, Self::I32),
            Self::FloatInt => (Self::F32, Self::I32),
            Self::DoubleInt => (Self::F64, Self::I32),
            Self::LongDoubleInt => (Self::LongDouble, Self::I32),
            Self::TwoF32 => (Self::F32, Self::F32),
            Self::TwoF64 => (Self::F64, Self::F64),
            _ => return None,
        })
    }

    /// The type of each part of a complex number.
    pub const fn complex_part(self) -> Option<Self> {
        Some(match self {
            Self::ComplexF16 => Self::F16,
            Self::ComplexF32 => Self::F32,
            Self::ComplexF64 => Self::F64,
            Self::ComplexF128 => Self::F128,
            Self::ComplexLongDouble => Self::LongDouble,
            _ => return None,
        })
    }
}

/// A Rust type that is sent as one predefined type.
///
/// # Safety
/// The type's size equals both the size and the extent of its primitive.
pub unsafe trait Element: bytemuck::Pod + Send + Sync {
    /// The predefined type.
    const PRIMITIVE: Primitive;
}

macro_rules! elements {
    ($($type:ty => $primitive:ident),*) => {$(
        // SAFETY: the assertion checks the size, and these primitives have no padding.
        unsafe impl Element for $type {
            const PRIMITIVE: Primitive = Primitive::$primitive;
        }
        const _: () = assert!(size_of::<$type>() == Primitive::$primitive.size());
    )*};
}

elements!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, i128 => I128, isize => I64, f32 => F32);
elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, u128 => U128, usize => U64, f64 => F64);
