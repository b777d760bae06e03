//! What MPICH's C++ library needs of its C library, and MPICH's queries about GPUs.
//!
//! The C++ library is a layer over the C functions, so a program keeps its own. Its callbacks take
//! C++ objects, which it makes in proxies that it registers here. `table/mpich.txt` lists the names.

use std::ffi::c_void;

use crate::{
    argument::{Address, CHandle, FromC, HandleCell, Out},
    entry::guard,
    handle::{Handle, Kind},
    objects::{Key, Operation, UserHandler},
};

// Each proxy takes the callback to call, first or last. An attribute comes after its kind, which
// is 0 for a pointer.
pub type CopyProxy =
    unsafe extern "C" fn(usize, usize, i32, usize, i32, usize, &mut usize, &mut i32) -> i32;
pub type DeleteProxy = unsafe extern "C" fn(usize, usize, i32, i32, usize, usize) -> i32;
pub type OperationProxy = unsafe extern "C" fn(*const u8, *mut u8, i32, Handle, usize);
pub type HandlerProxy = unsafe extern "C-unwind" fn(i32, &mut usize, &mut i32, usize);

/// How a [`HandlerProxy`] is told the kind of its object.
pub fn proxy_kind(kind: Kind) -> i32 {
    match kind {
        Kind::File => 1,
        Kind::Win => 2,
        _ => 0,
    }
}

/// `MPI::ERRORS_THROW_EXCEPTIONS`.
pub const THROW_EXCEPTIONS: Handle = Handle(0x5400_0002);

/// The state of a callback of MPICH 4.2 and later, and the function that frees it.
pub struct ExtraState {
    pub state: usize,
    destructor: Option<unsafe extern "C" fn(usize)>,
}

impl Drop for ExtraState {
    fn drop(&mut self) {
        // SAFETY: the program gave the function for this.
        self.destructor.inspect(|destructor| unsafe { destructor(self.state) });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn PMPIX_Op_create_x(
    function: *mut c_void,
    destructor: Option<unsafe extern "C" fn(usize)>,
    commutes: i32,
    state: usize,
    op: *mut CHandle,
) -> i32 {
    guard("MPIX_Op_create_x", Handle::NONE, &mut || {
        let (op, function) =
            (HandleCell::from_c(op, "op")?, Address::from_c(function, "user_fn_x")?);
        op.set(Operation::create_with_state(
            function,
            ExtraState { state, destructor },
            commutes != 0,
        )?)
    })
}

macro_rules! handlers_with_state {
    ($($name:ident $kind:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(
            function: *mut c_void,
            destructor: Option<unsafe extern "C" fn(usize)>,
            state: usize,
            handler: *mut CHandle,
        ) -> i32 {
            guard(&stringify!($name)[1..], Handle::NONE, &mut || {
                let handler = HandleCell::from_c(handler, "errhandler")?;
                let function = Address::from_c(function, "errhandler_fn_x")?;
                let state = ExtraState { state, destructor };
                handler.set(UserHandler::create_with_state(Kind::$kind, function, state)?)
            })
        }
    )*};
}

handlers_with_state! {
    PMPIX_Comm_create_errhandler_x Comm
    PMPIX_File_create_errhandler_x File
    PMPIX_Session_create_errhandler_x Session
    PMPIX_Win_create_errhandler_x Win
}

/// MPICH 3.3 renamed these. Each is given an object that the C++ library has just made.
macro_rules! proxy_setters {
    ($($op:ident $handler:ident $key:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $op(op: Handle, proxy: OperationProxy) {
            Operation::set_proxy(op, proxy);
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $handler(handler: Handle, proxy: HandlerProxy) {
            UserHandler::set_proxy(handler, proxy);
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $key(keyval: i32, copy: CopyProxy, delete: DeleteProxy) {
            Key::set_proxies(keyval, copy, delete);
        }
    )*};
}

proxy_setters! {
    MPII_Op_set_cxx MPII_Errhandler_set_cxx MPII_Keyval_set_proxy;
    MPIR_Op_set_cxx MPIR_Errhandler_set_cxx MPIR_Keyval_set_proxy;
}

// Twill takes no buffer in a GPU's memory.

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn PMPIX_GPU_query_support(_kind: i32, is_supported: *mut i32) -> i32 {
    guard("MPIX_GPU_query_support", Handle::NONE, &mut || {
        Out::from_c(is_supported, "is_supported")?.set(false)
    })
}

macro_rules! no_support {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> i32 {
            0
        }
    )*};
}

no_support!(PMPIX_Query_cuda_support PMPIX_Query_hip_support PMPIX_Query_ze_support);
