//! C strings.

use std::{
    ffi::{CStr, OsStr, OsString, c_char},
    os::unix::ffi::OsStrExt,
};

use super::{FromC, Out, not_null};
use crate::fault::Result;

/// Bytes that are not UTF-8 become U+FFFD.
impl FromC<*mut c_char> for String {
    unsafe fn from_c(raw: *mut c_char, name: &'static str) -> Result<Self> {
        // SAFETY: the caller's terms.
        Ok(unsafe { CStr::from_ptr(not_null(raw, name)?.as_ptr()) }.to_string_lossy().into_owned())
    }
}

/// The strings of an array, up to its first null and at most `most`. A null array has none.
///
/// # Safety
/// The array and its strings are valid that far.
pub unsafe fn strings(array: *const *const c_char, most: usize) -> Vec<OsString> {
    let most = if array.is_null() { 0 } else { most };
    // SAFETY: the caller's terms.
    unsafe {
        let starts = (0..most).map(|index| *array.add(index)).take_while(|start| !start.is_null());
        starts.map(|start| OsStr::from_bytes(CStr::from_ptr(start).to_bytes()).into()).collect()
    }
}

/// The place for a string result.
#[derive(Clone, Copy)]
pub struct TextOut {
    start: *mut c_char,
    name: &'static str,
}

impl FromC<*mut c_char> for TextOut {
    unsafe fn from_c(start: *mut c_char, name: &'static str) -> Result<Self> {
        Ok(Self { start, name })
    }
}

impl TextOut {
    /// Stores as much of `text` as fits in `room` bytes with its terminator, and says how much.
    pub fn set(self, text: &str, room: usize) -> Result<usize> {
        let Some(most) = room.checked_sub(1) else { return Ok(0) };
        let len = (0..=text.len().min(most)).rfind(|&len| text.is_char_boundary(len)).unwrap_or(0);
        let start = not_null(self.start, self.name)?.cast::<u8>().as_ptr();
        // SAFETY: the terms of `from_c`.
        unsafe {
            start.copy_from_nonoverlapping(text.as_ptr(), len);
            start.add(len).write(0);
        }
        Ok(len)
    }

    /// For a result whose room is a constant, and whose length goes in `len`.
    pub fn set_with_len(self, text: &str, room: i32, len: Out) -> Result {
        len.set(self.set(text, room as usize)?)
    }

    /// For a result whose room is in `room`, which then gets the room that all of it needs.
    pub fn set_within(self, text: &str, room: Out) -> Result {
        self.set(text, room.count()?)?;
        room.set(text.len() + 1)
    }
}
