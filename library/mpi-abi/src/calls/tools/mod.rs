//! The tool information interface (MPI 4.1 section 15.3).
//!
//! | file | has |
//! |---|---|
//! | `control` | control variables, which are the settings, and their one enumeration |
//! | `performance` | sessions and handles of performance variables |
//! | `variables` | which performance variables there are, and how each is read |
//! | `categories` | the groups of both |
//! | `events` | events and sources, of which there are none |
//!
//! It has a lifetime of its own, before `MPI_Init` and after `MPI_Finalize` too. Its calls return
//! their errors without a handler. One mutex covers all of it, and no message takes that.

pub mod categories;
pub mod control;
pub mod events;
pub mod performance;
mod variables;

use std::{
    collections::HashMap,
    ffi::{CStr, c_char, c_void},
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use crate::{
    abi::ABI,
    argument::{CHandle, HandleCell},
    handle::Handle,
    lock, process,
};

/// Its error is one of the `MPI_T_ERR_` codes.
type Result<T = ()> = std::result::Result<T, i32>;

/// Present while the interface is initialized.
static TOOLS: Mutex<Option<Tools>> = Mutex::new(None);

#[derive(Default)]
struct Tools {
    /// The calls of `MPI_T_init_thread` that no `MPI_T_finalize` has answered.
    users: usize,
    controls: Handles<control::Control>,
    sessions: Handles<performance::Session>,
    /// A reading has waited in vain for a queue, so it had interrupted the queue's owner from a
    /// signal handler. Later ones do not wait, or each sample would stall the program.
    reads_in_handler: bool,
}

pub unsafe fn init_thread(required: i32, provided: *mut i32) -> i32 {
    let mut level = process::level_for(required);
    if level == ABI.THREAD_MULTIPLE && !process::allow_tool_threads() {
        level = ABI.THREAD_SERIALIZED;
    }
    control::note_first_use();
    lock(&TOOLS).get_or_insert_default().users += 1;
    put(provided, level);
    ABI.SUCCESS
}

pub fn finalize() -> i32 {
    let mut tools = lock(&TOOLS);
    let Some(Tools { users, .. }) = &mut *tools else { return ABI.T_ERR_NOT_INITIALIZED };
    *users -= 1;
    if *users == 0 {
        *tools = None;
    }
    ABI.SUCCESS
}

/// Runs a call that needs the interface to be initialized, and gives its code.
fn call(body: impl FnOnce(&mut Tools) -> Result) -> i32 {
    let outcome = lock(&TOOLS).as_mut().ok_or(ABI.T_ERR_NOT_INITIALIZED).and_then(body);
    outcome.err().unwrap_or(ABI.SUCCESS)
}

/// Objects whose handles are pointers in both ABIs. No number is given twice, so a handle that was
/// freed, or is of another kind or session, is refused.
struct Handles<T>(HashMap<usize, T>);

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Handles<T> {
    /// Stores `object`, and its handle in `place`.
    unsafe fn insert(&mut self, object: T, place: *mut c_void) -> Result {
        /// Above every constant.
        static NEXT: AtomicUsize = AtomicUsize::new(0x100);
        let number = NEXT.fetch_add(1, Relaxed);
        self.0.try_reserve(1).map_err(|_| ABI.T_ERR_MEMORY)?;
        put_required(place.cast(), number)?;
        self.0.insert(number, object);
        Ok(())
    }

    fn get(&mut self, handle: *mut c_void) -> Option<&mut T> {
        self.0.get_mut(&handle.addr())
    }

    fn objects(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.values_mut()
    }

    /// Frees the handle in `place` and makes it null, or fails with `invalid`.
    unsafe fn free(&mut self, place: *mut c_void, invalid: i32) -> Result {
        let handle = place.cast::<usize>().as_mut().ok_or(ABI.T_ERR_INVALID)?;
        self.0.remove(handle).ok_or(invalid)?;
        *handle = 0;
        Ok(())
    }
}

fn item<T>(items: &[T], index: i32) -> Result<&T> {
    usize::try_from(index).ok().and_then(|it| items.get(it)).ok_or(ABI.T_ERR_INVALID_INDEX)
}

/// Stores the index of the first of `items` that `is_named`.
unsafe fn find<T>(
    items: &[T],
    name: *mut c_char,
    is_named: impl Fn(&T, &str) -> bool,
    index: *mut i32,
) -> Result {
    let name = CStr::from_ptr(non_null(name)?).to_string_lossy();
    let found = items.iter().position(|it| is_named(it, &name)).ok_or(ABI.T_ERR_INVALID_NAME)?;
    put_required(index, found as i32)
}

fn non_null<T>(pointer: *mut T) -> Result<*mut T> {
    if pointer.is_null() { Err(ABI.T_ERR_INVALID) } else { Ok(pointer) }
}

/// Stores a result that the caller may decline with a null pointer.
unsafe fn put<T>(place: *mut T, value: T) {
    if !place.is_null() {
        place.write_unaligned(value);
    }
}

unsafe fn put_required<T>(place: *mut T, value: T) -> Result {
    non_null(place).map(|place| put(place, value))
}

unsafe fn put_datatype(place: *mut CHandle, datatype: Handle) {
    if let Some(cell) = HandleCell::unless_null(place) {
        cell.write(datatype);
    }
}

/// Stores as much of `text` as fits in `len` bytes with its terminator, and then in `len` what all
/// of it needs (section 15.3.3).
unsafe fn put_text(buffer: *mut c_char, len: *mut i32, text: &str) {
    let Some(len) = len.as_mut() else { return };
    if !buffer.is_null() && *len > 0 {
        let kept = text.len().min(*len as usize - 1);
        buffer.copy_from_nonoverlapping(text.as_ptr().cast(), kept);
        buffer.add(kept).write(0);
    }
    *len = text.len() as i32 + 1;
}
