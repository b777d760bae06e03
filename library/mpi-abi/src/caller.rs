//! Finds the MPI call that this thread is in, by walking its stack. Only a report or a profile needs
//! that, so no call has to leave its name anywhere.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    path::Path,
};

use twill::raw::Call;
use twill_profile::Location;

/// Calls are a few dozen frames deep at most, in a debug build.
const MOST_FRAMES: usize = 128;

type Visit = unsafe extern "C" fn(frame: *mut c_void, addresses: *mut c_void) -> c_int;

unsafe extern "C" {
    fn _Unwind_Backtrace(visit: Visit, state: *mut c_void) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
    fn _Unwind_GetCFA(frame: *mut c_void) -> usize;
}

#[derive(Default)]
struct Walk {
    frames: usize,
    call: Option<String>,
    /// The file that the call is in.
    library: String,
    frame: Option<Frame>,
}

/// The program's frame that has made a call.
pub struct Frame {
    place: Place,
    pub returns_to: usize,
    /// Its stack pointer.
    pub stack: usize,
}

impl Frame {
    pub fn location(&self) -> Location {
        let Place { file, symbol, address } = &self.place;
        // The dynamic linker knows the program only by the name that it was started with.
        let file = if self.place.is_program() { "/proc/self/exe" } else { file };
        let object = std::fs::canonicalize(file).map_or(file.into(), |it| it.display().to_string());
        let caller = Some(symbol.clone()).filter(|it| !it.is_empty());
        Location {
            object: Some(object),
            address: Some(*address as u64),
            caller,
            ..Location::default()
        }
    }
}

/// The innermost MPI call of this thread, and where it was made.
pub fn find() -> Option<Call> {
    let (name, frame) = find_frame()?;
    let site = frame.map(|Frame { place, .. }| {
        format!(
            "{}+{:#x}",
            Path::new(&place.file).file_name().unwrap_or_default().display(),
            place.address
        )
    });
    Some(Call { name, site })
}

/// As [`find`].
pub fn find_frame() -> Option<(String, Option<Frame>)> {
    let mut walk = Walk::default();
    // SAFETY: `visit` takes its state for a `Walk`, which outlives the call.
    unsafe { _Unwind_Backtrace(visit, (&raw mut walk).cast()) };
    Some((walk.call?, walk.frame))
}

/// Any result but 0 ends the walk.
///
/// # Safety
/// Only the unwinder calls it, for [`find_frame`].
unsafe extern "C" fn visit(frame: *mut c_void, walk: *mut c_void) -> c_int {
    // SAFETY: the unwinder passes a frame of its own, and the state that `find_frame` gave it.
    let (walk, resumes_at) = unsafe { (&mut *walk.cast::<Walk>(), _Unwind_GetIP(frame)) };
    // The instruction before the return address is the call.
    // SAFETY: it is in a frame of this stack.
    let Some(place) = (unsafe { Place::of(resumes_at.wrapping_sub(1)) }) else { return 1 };
    walk.frames += 1;
    let name = place.symbol.strip_prefix('P').unwrap_or(&place.symbol);
    match &walk.call {
        // A profiling wrapper of the same name is not the caller that the user looks for.
        Some(call) if call == name => {}
        // Nor is a procedure of the Fortran bindings.
        Some(_) if walk.library == place.file => {}
        Some(_) => {
            // SAFETY: the frame is the unwinder's.
            let stack = unsafe { _Unwind_GetCFA(frame) };
            walk.frame = Some(Frame { place, returns_to: resumes_at, stack });
            return 1;
        }
        None if name.starts_with("MPI_") || name.starts_with("MPIX_") => {
            walk.call = Some(name.into());
            walk.library = place.file;
        }
        None => {}
    }
    (walk.frames >= MOST_FRAMES).into()
}

/// What the dynamic linker knows of an instruction.
struct Place {
    file: String,
    /// The exported function that it is in, or nothing.
    symbol: String,
    /// Its address in the file.
    address: usize,
}

impl Place {
    fn is_program(&self) -> bool {
        std::env::args_os().next().is_some_and(|it| it.to_string_lossy() == self.file)
    }

    /// # Safety
    /// `address` is that of an instruction with a frame on this thread's stack.
    unsafe fn of(address: usize) -> Option<Self> {
        /// Where an ELF header has the file's type.
        const TYPE_OFFSET: usize = 16;
        // SAFETY: `dladdr` only compares the address. On success its strings are null or live as
        // long as their file, which has a frame on this stack, and its base is that file's header.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            if libc::dladdr(std::ptr::without_provenance(address), &raw mut info) == 0 {
                return None;
            }
            let text = |it: *const c_char| match it.is_null() {
                true => String::new(),
                false => CStr::from_ptr(it).to_string_lossy().into_owned(),
            };
            let is_fixed =
                info.dli_fbase.byte_add(TYPE_OFFSET).cast::<u16>().read() == libc::ET_EXEC;
            let address = if is_fixed { address } else { address - info.dli_fbase.addr() };
            Some(Self { file: text(info.dli_fname), symbol: text(info.dli_sname), address })
        }
    }
}
