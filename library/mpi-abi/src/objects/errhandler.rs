//! Error handlers, and the choice of one for an error.

use std::sync::{Mutex, OnceLock};

use super::{
    Communicator, FileHandler, Object, Session, Win, bad_handle,
    counted::{Counted, Reference},
};
use crate::{
    abi::ABI,
    argument::{Address, FromC},
    calls::error_codes,
    error::{Error, Result, fail},
    handle::{Handle, Kind, Table},
    lock,
    mpich::{ExtraState, HandlerProxy, THROW_EXCEPTIONS, proxy_kind},
    process,
};

static HANDLERS: Table<Counted<UserHandler>> = Table::new();

/// It may read its object as an `int` or as a pointer, in C as in Fortran.
type Function = unsafe extern "C-unwind" fn(owner: *mut usize, code: *mut i32, ...);

enum Callback {
    Plain(Function, OnceLock<HandlerProxy>),
    WithState(unsafe extern "C-unwind" fn(owner: usize, code: i32, state: usize), ExtraState),
}

/// A function of the program that handles the errors of one kind of object.
pub struct UserHandler {
    kind: Kind,
    callback: Callback,
}

impl UserHandler {
    pub unsafe fn create(kind: Kind, function: Address) -> Result<Handle> {
        let callback = Callback::Plain(function.callback()?, OnceLock::new());
        Counted::insert(&HANDLERS, Kind::Errhandler, |_| Self { kind, callback })
    }

    pub unsafe fn create_with_state(
        kind: Kind,
        function: Address,
        state: ExtraState,
    ) -> Result<Handle> {
        let callback = Callback::WithState(function.callback()?, state);
        Counted::insert(&HANDLERS, Kind::Errhandler, |_| Self { kind, callback })
    }

    pub unsafe fn set_proxy(handle: Handle, proxy: HandlerProxy) {
        if let Some(Callback::Plain(_, place)) = HANDLERS.get(handle).map(|it| &it.callback) {
            place.get_or_init(|| proxy);
        }
    }

    unsafe fn call(&self, owner: Handle, code: &mut i32) {
        let mut owner = owner.widened();
        match &self.callback {
            Callback::Plain(function, proxy) => match proxy.get() {
                Some(proxy) => proxy(proxy_kind(self.kind), &mut owner, code, *function as usize),
                None => function(&mut owner, code),
            },
            Callback::WithState(function, extra) => function(owner, *code, extra.state),
        }
    }
}

/// What to do about an error.
#[derive(Clone, PartialEq)]
pub enum Handler {
    Fatal,
    Abort,
    Return,
    /// The first handler of files. It is `Return`, though the program may not know that.
    FileDefault,
    /// It is `Return` too. MPICH's C++ library throws an exception when it finds this one.
    Throw,
    User(Reference<UserHandler>),
}

impl FromC<Handle> for Handler {
    unsafe fn from_c(handle: Handle, name: &'static str) -> Result<Self> {
        Self::get(handle, name)
    }
}

impl Handler {
    unsafe fn get(handle: Handle, name: &str) -> Result<Self> {
        let user = HANDLERS.get(handle).map(|user| Self::User(user.reference()));
        let throw = ABI.is_mpich().then_some(Self::Throw);
        let mut all = [Self::Fatal, Self::Abort, Self::Return].into_iter().chain(throw).chain(user);
        all.find(|handler| handler.handle() == handle).ok_or_else(|| missing(handle, name))
    }

    fn handle(&self) -> Handle {
        match self {
            Self::Fatal => ABI.ERRORS_ARE_FATAL,
            Self::Abort => ABI.ERRORS_ABORT,
            Self::Return | Self::FileDefault => ABI.ERRORS_RETURN,
            Self::Throw => THROW_EXCEPTIONS,
            Self::User(user) => user.handle(),
        }
    }

    /// A handle for the program to free.
    pub fn export(&self) -> Handle {
        if let Self::User(user) = self { user.export() } else { self.handle() }
    }

    /// Frees one of the program's handles.
    pub unsafe fn free(handle: Handle, name: &str) -> Result {
        match HANDLERS.get(handle) {
            Some(user) => user.release().map(drop).ok_or_else(|| missing(handle, name)),
            None => Self::get(handle, name).map(drop),
        }
    }

    /// This handler, if it suits objects of `kind`.
    pub fn check_kind(self, kind: Kind) -> Result<Self> {
        match &self {
            Self::User(user) if user.kind != kind => {
                fail!(ERR_ARG, "the error handler is for MPI_{:?}, not for MPI_{kind:?}", user.kind)
            }
            _ => Ok(self),
        }
    }
}

fn missing(handle: Handle, name: &str) -> Error {
    let handle = (handle != ABI.ERRHANDLER_NULL).then_some(handle);
    bad_handle(ABI.ERR_ERRHANDLER, "error handler", name, handle)
}

/// An object with an error handler. [`ErrorTarget::of`] lists them.
pub trait HasHandler: Object {
    const KIND: Kind;

    fn handler(&self) -> &Mutex<Handler>;
}

/// A handler, and the object that it is called with.
pub struct ErrorTarget {
    pub handler: Handler,
    pub owner: Handle,
}

impl ErrorTarget {
    /// Where the errors of `owner` go, if it has a handler. A request may outlive its owner, so
    /// another thread may be freeing that.
    pub fn of(owner: Handle) -> Option<Self> {
        fn of(object: &impl HasHandler) -> Handler {
            lock(object.handler()).clone()
        }
        let handler = Communicator::visit(owner, of)
            .or_else(|| Session::visit(owner, of))
            .or_else(|| Win::visit(owner, of))
            .or_else(|| FileHandler::visit(owner, of))?;
        Some(Self { handler, owner })
    }

    /// Where the errors go of a call that is given `handler` for a new object of `kind`.
    pub unsafe fn given(handler: Handle, kind: Kind) -> Option<Self> {
        let owner = if kind == Kind::Session { Session::null() } else { Communicator::null() };
        Some(Self {
            handler: Handler::get(handler, "errhandler").ok()?.check_kind(kind).ok()?,
            owner,
        })
    }

    /// Where errors go that belong to no object: to `MPI_COMM_SELF` since MPI 4. Older programs
    /// expect them on `MPI_COMM_WORLD`, which gets them while the other has its first handler.
    pub fn fallback() -> Self {
        let chosen = Self::of(ABI.COMM_SELF).filter(|target| target.handler != Handler::Fatal);
        let fatal = Self { handler: Handler::Fatal, owner: ABI.COMM_NULL };
        chosen.or_else(|| Self::of(ABI.COMM_WORLD)).unwrap_or(fatal)
    }

    /// Calls the handler, and gives the code to return, which one of the program's may have changed.
    pub fn invoke(self, mut code: i32, message: &str) -> i32 {
        match self.handler {
            Handler::Return | Handler::Throw => {}
            Handler::FileDefault => super::file::warn_of_lost_data(code, message),
            Handler::Fatal | Handler::Abort => {
                let meaning = error_codes::meaning(code).unwrap_or_else(|_| format!("code {code}"));
                process::abort(code, &format!("{message} [{meaning}]"))
            }
            // SAFETY: the program gave the function for this.
            Handler::User(user) => unsafe { user.call(self.owner, &mut code) },
        }
        code
    }
}
