//! Files.

use std::sync::{Mutex, Once};

use twill::{
    io::At,
    raw::{Direction, File, Request, Transfer},
};

use super::{Handler, HasHandler, Object, RetainedType, Type};
use crate::{
    abi::ABI,
    error::{Error, Result},
    handle::{Handle, Kind, Table},
    lock,
};

static FILES: Table<MpiFile> = Table::new();
/// That of `MPI_FILE_NULL`, which gets the errors of calls that have no file, and which new files inherit.
static DEFAULT: FileHandler = FileHandler(Mutex::new(Handler::FileDefault));

/// An `MPI_File`.
pub struct MpiFile {
    pub handle: Handle,
    /// The session that it comes from, if any.
    pub session: Handle,
    pub raw: File,
    /// The view's etype and filetype.
    pub types: Mutex<[RetainedType; 2]>,
    /// The split collective access that has begun.
    pub split: Mutex<Option<(FileCall, Request)>>,
    /// Why the latest `MPI_File_set_view` failed, if it did.
    pub refused_view: Mutex<Option<String>>,
    handler: FileHandler,
}

impl Object for MpiFile {
    const NOUN: &str = "file";

    fn null() -> Handle {
        ABI.FILE_NULL
    }

    fn class() -> i32 {
        ABI.ERR_FILE
    }

    unsafe fn find(handle: Handle) -> Option<&'static Self> {
        FILES.get(handle)
    }
}

impl MpiFile {
    pub unsafe fn create(raw: File, session: Handle) -> Result<Handle> {
        let byte = Type::get(ABI.BYTE, "MPI_BYTE")?;
        FILES.insert(Kind::File, |handle| Self {
            handle,
            session,
            raw,
            types: Mutex::new([byte.keep(), byte.keep()]),
            split: Mutex::default(),
            refused_view: Mutex::default(),
            handler: FileHandler(Mutex::new(lock(&DEFAULT.0).clone())),
        })
    }

    /// Whose handler gets the errors of a call that is given `handle`, which may be anything.
    pub fn owner(handle: Handle) -> Handle {
        if handle.is_of(Kind::File) { handle } else { Self::null() }
    }

    /// Precedes a write, which goes to the wrong place if the program has missed that its view was refused.
    pub fn warn_of_refused_view(&self) {
        if let Some(reason) = lock(&self.refused_view).take()
            && *lock(&self.handler.0) == Handler::FileDefault
        {
            warn(&format!("a write uses the file's old view, after MPI_File_set_view: {reason}"));
        }
    }

    /// Frees the handle, and closes the file with the other members.
    pub unsafe fn close(handle: Handle, name: &'static str) -> Result {
        let Self { raw, handler, split, .. } =
            FILES.remove(handle).ok_or_else(|| Self::missing(handle, name))?;
        let closed = raw.close();
        // Closing has waited for a split access that was never ended, and must not hide its failure.
        let unended = lock(&split).take().and_then(|(_, it)| it.outcome()?.error.clone());
        let error = unended.or(closed.err());
        error.map_or(Ok(()), |it| Err(Error::from(it).to(lock(&handler.0).clone(), Self::null())))
    }
}

/// The error handler of a file, or of `MPI_FILE_NULL`.
pub struct FileHandler(Mutex<Handler>);

impl FileHandler {
    /// Inspects that of a handle that Twill has kept, as [`Table::visit`] does.
    pub fn visit<R>(handle: Handle, inspect: impl FnOnce(&Self) -> R) -> Option<R> {
        // A request may outlive its file.
        if handle == Self::null()
            || handle.is_of(Kind::File) && FILES.visit(handle, |_| ()).is_none()
        {
            return Some(inspect(&DEFAULT));
        }
        FILES.visit(handle, |file| inspect(&file.handler))
    }
}

impl Object for FileHandler {
    const NOUN: &str = MpiFile::NOUN;

    fn null() -> Handle {
        MpiFile::null()
    }

    fn class() -> i32 {
        MpiFile::class()
    }

    unsafe fn find(handle: Handle) -> Option<&'static Self> {
        if handle == Self::null() { Some(&DEFAULT) } else { Some(&FILES.get(handle)?.handler) }
    }
}

impl HasHandler for FileHandler {
    const KIND: Kind = Kind::File;

    fn handler(&self) -> &Mutex<Handler> {
        &self.0
    }
}

/// A family of calls that access data, named after its blocking member with no explicit offset.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileCall(Direction, At, bool);

impl FileCall {
    pub const READ: Self = Self(Direction::Read, At::Individual, false);
    pub const READ_ALL: Self = Self(Direction::Read, At::Individual, true);
    pub const READ_SHARED: Self = Self(Direction::Read, At::Shared, false);
    pub const READ_ORDERED: Self = Self(Direction::Read, At::Shared, true);
    pub const WRITE: Self = Self(Direction::Write, At::Individual, false);
    pub const WRITE_ALL: Self = Self(Direction::Write, At::Individual, true);
    pub const WRITE_SHARED: Self = Self(Direction::Write, At::Shared, false);
    pub const WRITE_ORDERED: Self = Self(Direction::Write, At::Shared, true);

    pub fn transfer(self, offset: Option<u64>) -> Transfer {
        let Self(direction, pointer, is_collective) = self;
        Transfer { direction, at: offset.map_or(pointer, At::Offset), is_collective }
    }
}

/// Many programs check no result of a call on a file, and would end as if they had written it.
pub(super) fn warn_of_lost_data(code: i32, message: &str) {
    // A failed open may only be a test of whether the file exists, until the program uses the handle.
    static FAILED_OPEN: Mutex<String> = Mutex::new(String::new());
    let losses = [ABI.ERR_NO_SPACE, ABI.ERR_QUOTA, ABI.ERR_IO, ABI.ERR_NO_MEM, ABI.ERR_CONVERSION];
    match message.split_once(':') {
        Some(("MPI_File_open", _)) => *lock(&FAILED_OPEN) = format!(", after {message}"),
        _ if code == ABI.ERR_FILE => warn(&format!("{message}{}", lock(&FAILED_OPEN))),
        Some(("MPI_File_set_view", _)) => {}
        _ if losses.contains(&code) => warn(message),
        _ => {}
    }
}

fn warn(message: &str) {
    static FIRST: Once = Once::new();
    FIRST.call_once(|| eprintln!("twill: {}", twill::raw::visible_lines(message)));
}
