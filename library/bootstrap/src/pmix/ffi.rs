//! The types and constants of the PMIx standard's ABI that Twill uses.

use std::ffi::{CStr, c_char, c_int, c_void};

pub type Status = c_int;

pub const SUCCESS: Status = 0;
pub const UNREACHABLE: Status = -25;
pub const LOST_CONNECTION: Status = -61;
/// What PMIx 2 and 3 report in its place.
pub const LOST_CONNECTION_TO_SERVER: Status = -101;
/// A nonblocking call finished at once, and will not call back.
pub const ALREADY_DONE: Status = -157;
pub const EVENT_HANDLED: Status = -334;

pub const EVERY_RANK: u32 = u32::MAX - 1;
pub const SCOPE_GLOBAL: u8 = 3;
pub const MAX_KEY: usize = 511;

const BOOL: u16 = 1;
const STRING: u16 = 3;
const UINT32: u16 = 14;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Proc {
    pub namespace: [u8; 256],
    pub rank: u32,
}

/// A tagged union. Every member used here lies in its first word.
#[repr(C)]
pub struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    number: u32,
    string: *const c_char,
    whole: [usize; 3],
}

#[repr(C)]
pub struct Info {
    key: [u8; MAX_KEY + 1],
    flags: u32,
    value: Value,
}

#[repr(C)]
pub struct Published {
    publisher: Proc,
    key: [u8; MAX_KEY + 1],
    pub value: Value,
}

#[repr(C)]
pub struct App {
    pub command: *const c_char,
    pub arguments: *const *const c_char,
    pub environment: *const *const c_char,
    pub directory: *const c_char,
    pub count: c_int,
    pub info: *const Info,
    pub info_count: usize,
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<Value>() == 32 && size_of::<Info>() == 552);

pub type Done = unsafe extern "C" fn(Status, *mut c_void);
pub type Got = unsafe extern "C" fn(Status, *const Value, *mut c_void);
pub type Found = unsafe extern "C" fn(Status, *const Published, usize, *mut c_void);
pub type Spawned = unsafe extern "C" fn(Status, *const c_char, *mut c_void);
pub type Handled =
    unsafe extern "C" fn(Status, *const Info, usize, Option<Done>, *mut c_void, *mut c_void);
pub type Handler = unsafe extern "C" fn(
    usize,
    Status,
    *const Proc,
    *const Info,
    usize,
    *const Info,
    usize,
    Option<Handled>,
    *mut c_void,
);

/// A copy of a [`Value`].
#[derive(Debug)]
pub enum Datum {
    Number(u32),
    Text(String),
    Other,
}

impl Value {
    pub fn yes() -> Self {
        let mut data = Data { whole: [0; 3] };
        data.flag = true;
        Self { kind: BOOL, data }
    }

    /// The result points at `text`.
    pub fn string(text: *const c_char) -> Self {
        let mut data = Data { whole: [0; 3] };
        data.string = text;
        Self { kind: STRING, data }
    }

    /// # Safety
    /// The library made this value, and has not freed it.
    pub unsafe fn read(&self) -> Datum {
        // SAFETY: `kind` says which member is set, and strings end in a zero.
        unsafe {
            match self.kind {
                UINT32 => Datum::Number(self.data.number),
                STRING if !self.data.string.is_null() => {
                    Datum::Text(CStr::from_ptr(self.data.string).to_string_lossy().into_owned())
                }
                _ => Datum::Other,
            }
        }
    }

    /// # Safety
    /// `value` came from `PMIx_Get`, and is not used again.
    pub unsafe fn take(value: *mut Self) -> Datum {
        // SAFETY: the library allocates a value and its string with `malloc`, for the caller to free.
        unsafe {
            let datum = (*value).read();
            if (*value).kind == STRING {
                libc::free((*value).data.string.cast_mut().cast());
            }
            libc::free(value.cast());
            datum
        }
    }
}

impl Info {
    /// # Panics
    /// If `key` is longer than [`MAX_KEY`].
    pub fn new(key: &str, value: Value) -> Self {
        let mut padded = [0; MAX_KEY + 1];
        padded[..MAX_KEY][..key.len()].copy_from_slice(key.as_bytes());
        Self { key: padded, flags: 0, value }
    }
}
