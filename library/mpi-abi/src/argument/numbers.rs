//! Integers of either width, so that one Rust function serves a call and its `_c` form.

use twill::raw::fallible;

use super::{FromC, check_array, not_null};
use crate::{
    abi::ABI,
    error::{Error, Result, error},
};

/// The C type of a count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Width {
    Int,
    Count,
}

macro_rules! by_value {
    ($($raw:ty => $rust:ty, |$value:ident, $name:pat_param| $convert:expr;)*) => {$(
        impl FromC<$raw> for $rust {
            #[inline]
            unsafe fn from_c($value: $raw, $name: &'static str) -> Result<Self> {
                $convert
            }
        }
    )*};
}

by_value! {
    i32 => i32, |value, _| Ok(value);
    i32 => bool, |value, _| Ok(value != 0);
    i32 => i64, |value, _| Ok(value.into());
    i64 => i64, |value, _| Ok(value);
    i32 => isize, |value, _| Ok(value as isize);
    i64 => isize, |value, _| Ok(value as isize);
    i32 => usize, |value, name| count(value.into(), name);
    i64 => usize, |value, name| count(value, name);
}

#[inline]
fn count(value: i64, name: &'static str) -> Result<usize> {
    #[cold]
    #[inline(never)]
    fn negative(value: i64, name: &str) -> Error {
        let class = if name.contains("count") { ABI.ERR_COUNT } else { ABI.ERR_ARG };
        Error::new(class, format_args!("{name} cannot be negative, but is {value}"))
    }
    usize::try_from(value).map_err(|_| negative(value, name))
}

/// An array of integers. Its unsafe methods need it to have as many as they read or write.
#[derive(Clone, Copy)]
pub struct Numbers {
    start: *mut u8,
    width: Width,
    name: &'static str,
}

/// The place for one integer result.
#[derive(Clone, Copy)]
pub struct Out(Numbers);

macro_rules! by_pointer {
    ($($raw:ty => $width:ident;)*) => {$(
        impl FromC<*mut $raw> for Numbers {
            #[inline]
            unsafe fn from_c(raw: *mut $raw, name: &'static str) -> Result<Self> {
                Ok(Self { start: raw.cast(), width: Width::$width, name })
            }
        }

        impl FromC<*mut $raw> for Out {
            #[inline]
            unsafe fn from_c(raw: *mut $raw, name: &'static str) -> Result<Self> {
                let start = not_null(raw, name)?.as_ptr().cast();
                Ok(Self(Numbers { start, width: Width::$width, name }))
            }
        }
    )*};
}

by_pointer! {
    i32 => Int;
    i64 => Count;
}

impl Numbers {
    /// Whether the array is the constant, such as `MPI_ERRCODES_IGNORE`.
    pub fn is(self, constant: isize) -> bool {
        self.start.addr() == constant as usize
    }

    /// The first `len`, which may have any sign.
    pub unsafe fn signed(self, len: usize) -> Result<Vec<isize>> {
        Ok(fallible::collect(self.values(len)?.map(|it| it as isize))?)
    }

    /// The first `len`, read as they are needed.
    #[inline]
    pub unsafe fn values(self, len: usize) -> Result<impl Iterator<Item = i64>> {
        check_array(self.start, len, self.name)?;
        Ok((0..len).map(move |index| self.load(index)))
    }

    /// The greatest of [`Self::counts`], or 0.
    #[inline]
    pub unsafe fn greatest_count(self, len: usize) -> Result<usize> {
        self.values(len)?.try_fold(0, |most, it| Ok(count(it, self.name)?.max(most)))
    }

    /// The first `len`, none of which may be negative.
    pub unsafe fn counts(self, len: usize) -> Result<Vec<usize>> {
        fallible::try_collect(self.values(len)?.map(|it| count(it, self.name)))
    }

    /// The first `len` of an array that is of `int` in every form of the call.
    pub unsafe fn ints(self, len: usize) -> Result<Vec<i32>> {
        Ok(fallible::collect(self.values(len)?.map(|it| it as i32))?)
    }

    /// Fills the array from its start.
    pub unsafe fn write<T: TryInto<i64>>(self, values: impl IntoIterator<Item = T>) -> Result {
        values.into_iter().enumerate().try_for_each(|(index, value)| self.set(index, value))
    }

    /// Stores one element.
    pub unsafe fn set(self, index: usize, value: impl TryInto<i64>) -> Result {
        check_array(self.start, 1, self.name)?;
        self.store(index, value)
    }

    #[inline]
    unsafe fn load(self, index: usize) -> i64 {
        // SAFETY: the caller's terms.
        unsafe {
            match self.width {
                Width::Int => self.start.cast::<i32>().add(index).read().into(),
                Width::Count => self.start.cast::<i64>().add(index).read(),
            }
        }
    }

    #[inline]
    unsafe fn store(self, index: usize, value: impl TryInto<i64>) -> Result {
        #[cold]
        #[inline(never)]
        fn too_large(value: i64, name: &str) -> Error {
            error!(ERR_VALUE_TOO_LARGE, "{name} cannot hold {value}; use the call's _c form")
        }
        let value = value.try_into().map_err(|_| too_large(i64::MAX, self.name))?;
        // SAFETY: the caller's terms.
        unsafe {
            match (self.width, i32::try_from(value)) {
                (Width::Count, _) => self.start.cast::<i64>().add(index).write(value),
                (Width::Int, Ok(value)) => self.start.cast::<i32>().add(index).write(value),
                (Width::Int, Err(_)) => return Err(too_large(value, self.name)),
            }
        }
        Ok(())
    }
}

impl Out {
    /// Stores the result, which must fit.
    #[inline]
    pub fn set(self, value: impl TryInto<i64>) -> Result {
        // SAFETY: `from_c` was given the place for one.
        unsafe { self.0.store(0, value) }
    }

    /// Stores the result, or `MPI_UNDEFINED` if there is none or it does not fit.
    pub fn set_or_undefined(self, value: Option<impl TryInto<i64>>) -> Result {
        match value.map(|value| self.set(value)) {
            Some(Ok(())) => Ok(()),
            _ => self.set(ABI.UNDEFINED),
        }
    }

    /// What the caller put there, for an argument that goes both ways.
    pub fn get(self) -> i64 {
        // SAFETY: as in `set`.
        unsafe { self.0.load(0) }
    }

    /// The same, if it must not be negative.
    pub fn count(self) -> Result<usize> {
        count(self.get(), self.0.name)
    }
}
