//! Fortran's strings, which have a length and are padded with blanks.

use std::{ffi::c_void, ptr, slice};

use super::sentinel;
use crate::abi::Abi;

unsafe fn unpadded<'a>(start: *mut c_void, len: u32) -> &'a [u8] {
    let text = if len == 0 { &[] } else { slice::from_raw_parts(start.cast(), len as usize) };
    &text[..text.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1)]
}

/// A C string without the trailing blanks.
pub unsafe fn name(start: *mut c_void, len: u32) -> Vec<u8> {
    [unpadded(start, len), &[0]].concat()
}

/// A C string without the leading blanks either.
pub unsafe fn trimmed(start: *mut c_void, len: u32) -> Vec<u8> {
    unpadded(start, len).iter().copied().skip_while(|&byte| byte == b' ').chain([0]).collect()
}

/// The place for a string result, with a buffer that holds any of C's.
pub struct Output {
    original: *mut u8,
    len: usize,
    /// It has no terminator until C stores a string.
    buffer: Vec<u8>,
}

impl Output {
    pub fn new(original: *mut c_void, len: u32) -> Self {
        let buffer = vec![b' '; Abi::STANDARD.MAX_LIBRARY_VERSION_STRING as usize];
        Self { original: original.cast(), len: len as usize, buffer }
    }

    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.buffer.as_mut_ptr()
    }

    /// The length of as much of C's string as fits, if C stored one.
    fn stored(&self) -> Option<usize> {
        self.buffer.iter().position(|&byte| byte == 0).map(|len| len.min(self.len))
    }

    pub unsafe fn write_back(&self) {
        if let Some(stored) = self.stored() {
            self.original.copy_from_nonoverlapping(self.buffer.as_ptr(), stored);
            self.original.add(stored).write_bytes(b' ', self.len - stored);
        }
    }

    /// Corrects the length that C returned, for a string that did not fit.
    pub unsafe fn limit(&self, result_len: *mut c_void) {
        if let Some(stored) = self.stored() {
            *result_len.cast() = stored as i32;
        }
    }
}

/// The size of a string's buffer, which in C counts a terminator. In both, 0 only asks for the size.
pub struct Capacity {
    original: *mut i32,
    in_c: i32,
}

impl Capacity {
    pub unsafe fn new(original: *mut c_void) -> Self {
        let size = *original.cast::<i32>();
        Self { original: original.cast(), in_c: size.saturating_add((size > 0).into()) }
    }

    pub fn as_mut_ptr(&mut self) -> *mut i32 {
        &raw mut self.in_c
    }

    pub unsafe fn write_back(&self) {
        if self.in_c > 0 {
            *self.original = self.in_c - 1;
        }
    }
}

/// A C array of pointers that ends in null, with what they point to.
pub struct List<T> {
    pointers: Vec<*mut c_void>,
    _items: Vec<T>,
}

impl<T> List<T> {
    fn new(items: impl Iterator<Item = T>, pointer: fn(&mut T) -> *mut c_void) -> Self {
        let mut items: Vec<_> = items.collect();
        let pointers = items.iter_mut().map(pointer).chain([ptr::null_mut()]).collect();
        Self { pointers, _items: items }
    }

    pub fn as_mut_ptr(&mut self) -> *mut c_void {
        self.pointers.as_mut_ptr().cast()
    }
}

type Strings = List<Vec<u8>>;

fn strings(items: impl Iterator<Item = Vec<u8>>) -> Strings {
    List::new(items, |string| string.as_mut_ptr().cast())
}

/// Every `step`th string of an array, up to the first blank one.
unsafe fn until_blank(first: *mut c_void, len: u32, step: usize) -> impl Iterator<Item = Vec<u8>> {
    let all = (0..).map(move |index| trimmed(first.byte_add(index * step * len as usize), len));
    all.take_while(|string| string.len() > 1)
}

/// The arguments of a spawned program. They are read only if they are `significant`.
pub unsafe fn argv(first: *mut c_void, len: u32, significant: bool) -> Strings {
    let is_read = significant && !sentinel::is_no_arguments(first);
    strings(is_read.then(|| until_blank(first, len, 1)).into_iter().flatten())
}

pub unsafe fn commands(first: *mut c_void, len: u32, count: i32) -> Strings {
    strings((0..count).map(|index| trimmed(first.byte_add(index as usize * len as usize), len)))
}

/// The arguments of `count` programs. Each program has a row, and Fortran stores columns.
pub unsafe fn argvs(first: *mut c_void, len: u32, count: i32) -> List<Strings> {
    let (count, is_read) = (count.max(0) as usize, !sentinel::is_no_arguments(first));
    let row = |index| until_blank(first.byte_add(index * len as usize), len, count);
    let rows = (0..count).map(|index| strings(is_read.then(|| row(index)).into_iter().flatten()));
    List::new(rows, Strings::as_mut_ptr)
}
