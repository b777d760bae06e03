//! Error handlers, and the choice of one for an error.

use std::sync::{Mutex, Once};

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
    lock, process,
};

static HANDLERS: Table<Counted<UserHandler>> = Table::new();

/// A function of the program that handles the errors of one kind of object.
pub struct UserHandler {
    kind: Kind,
    function: unsafe extern "C-unwind" fn(owner: *mut usize, code: *mut i32, ...),
}

impl UserHandler {
    pub unsafe fn create(kind: Kind, function: Address) -> Result<Handle> {
        // SAFETY: every kind of handler has this type.
        let function = unsafe { function.callback() }?;
        Counted::insert(&HANDLERS, Kind::Errhandler, |_| Self { kind, function })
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
        let mut all = [Self::Fatal, Self::Abort, Self::Return].into_iter().chain(user);
        all.find(|handler| handler.handle() == handle).ok_or_else(|| missing(handle, name))
    }

    fn handle(&self) -> Handle {
        match self {
            Self::Fatal => ABI.ERRORS_ARE_FATAL,
            Self::Abort => ABI.ERRORS_ABORT,
            Self::Return | Self::FileDefault => ABI.ERRORS_RETURN,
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
            Handler::Return => {}
            Handler::FileDefault => warn_of_lost_data(code, message),
            Handler::Fatal | Handler::Abort => {
                let meaning = error_codes::meaning(code).unwrap_or_else(|_| format!("code {code}"));
                process::abort(code, &format!("{message} [{meaning}]"))
            }
            // SAFETY: the program gave the function for this. It may read an `int` or a pointer.
            Handler::User(user) => unsafe { (user.function)(&mut self.owner.widened(), &mut code) },
        }
        code
    }
}

/// Many programs check no result of a call on a file, and would end as if they had written it.
fn warn_of_lost_data(code: i32, message: &str) {
    static WARNING: Once = Once::new();
    // A failed open may only be a test of whether the file exists, until the program uses the handle.
    static FAILED_OPEN: Mutex<String> = Mutex::new(String::new());
    let cause = match message.split_once(':') {
        Some(("MPI_File_open", _)) => return *lock(&FAILED_OPEN) = format!(", after {message}"),
        Some(("MPI_File_set_view", _)) if code != ABI.ERR_FILE => return,
        _ if code == ABI.ERR_FILE => lock(&FAILED_OPEN).clone(),
        _ if [ABI.ERR_NO_SPACE, ABI.ERR_QUOTA, ABI.ERR_IO].contains(&code) => String::new(),
        _ => return,
    };
    let message = format!("{message}{cause}");
    WARNING.call_once(|| eprintln!("twill: {}", twill::raw::visible_lines(&message)));
}
