//! One process's descriptor of a file, and the system calls on it.

use std::{
    fmt,
    fs::{self, OpenOptions},
    io::{self, ErrorKind},
    ops::Range,
    os::{
        fd::{AsRawFd, IntoRawFd},
        unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    ptr,
    sync::{
        PoisonError, RwLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rustix::{
    fs::{Advice, AtFlags, FallocateFlags, OFlags, StatxFlags, fallocate},
    mm::{self, MapFlags, ProtFlags},
};

use super::{
    Mode,
    bytes::{Bytes, Moved},
    hints::{Hint, Hints},
    lustre::{self, Stripes},
};
use crate::{Error, ErrorClass, Result};

const EXT4: u32 = 0xef53;
/// From this length on, ext4 takes a write faster if its blocks are allocated first, all at once.
const LONG_WRITE: usize = 256 << 10;

/// What a file system guarantees to processes that share a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileSystem {
    /// They share one page cache, and a system call is cheap.
    Local,
    /// A client writes back whole cached pages, other clients' bytes with them. So the cache is bypassed.
    Nfs,
    /// Its servers keep the clients' caches coherent.
    Lustre,
    /// A cache may be stale until it is dropped.
    Other,
}

impl FileSystem {
    fn of(magic: u32) -> Self {
        const XFS: u32 = 0x5846_5342;
        const BTRFS: u32 = 0x9123_683e;
        const F2FS: u32 = 0xf2f5_2010;
        const TMPFS: u32 = 0x0102_1994;
        const OVERLAY: u32 = 0x794c_7630;
        const NFS: u32 = 0x6969;
        match magic {
            EXT4 | XFS | BTRFS | F2FS | TMPFS | OVERLAY => Self::Local,
            NFS => Self::Nfs,
            lustre::MAGIC => Self::Lustre,
            _ => Self::Other,
        }
    }
}

pub(super) struct Storage {
    /// As the program gave it, without a prefix.
    pub path: PathBuf,
    pub system: FileSystem,
    pub inode: u64,
    /// For a local file, a digest of its node and device, since those number their inodes alike. Else 0.
    pub device: u64,
    is_ext4: bool,
    /// Absent once it is closed.
    file: RwLock<Option<fs::File>>,
    /// Whether this process has changed the file since its last sync.
    is_dirty: AtomicBool,
    /// Cleared when a mapping fails, so that it is not tried again.
    may_map: AtomicBool,
}

/// The error for `cause`, which has kept Twill from doing `action` to `path`.
#[cold]
pub(super) fn failure(action: impl fmt::Display, path: &Path, cause: &io::Error) -> Error {
    let class = match cause.raw_os_error().unwrap_or(0) {
        libc::ENOENT => ErrorClass::NoSuchFile,
        libc::EEXIST => ErrorClass::FileExists,
        libc::EACCES | libc::EPERM => ErrorClass::Access,
        libc::EROFS => ErrorClass::ReadOnly,
        libc::ENOSPC => ErrorClass::NoSpace,
        libc::EDQUOT => ErrorClass::Quota,
        libc::ENOMEM => ErrorClass::NoMem,
        libc::EBUSY | libc::ETXTBSY => ErrorClass::FileInUse,
        libc::ENAMETOOLONG | libc::ENOTDIR | libc::EISDIR | libc::ELOOP => ErrorClass::BadFile,
        _ if cause.kind() == ErrorKind::InvalidFilename && cause.raw_os_error().is_none() => {
            ErrorClass::BadFile
        }
        _ => ErrorClass::Io,
    };
    Error::new(class, format_args!("cannot {action} {}: {cause}", path.display()))
}

impl Storage {
    /// Only the `first` process creates the file. `is_remote` overrides a local file system.
    pub fn open(path: &Path, mode: Mode, first: Option<&Hints>, is_remote: bool) -> Result<Self> {
        let opened = open(path, mode, first).and_then(|file| {
            let magic = rustix::fs::fstatfs(&file).map_or(0, |it| it.f_type as u32);
            let (metadata, system) = (file.metadata()?, FileSystem::of(magic));
            if system == FileSystem::Nfs {
                rustix::fs::fcntl_setfl(&file, OFlags::DIRECT)?;
            }
            let node = twill_transport::boot_id().unwrap_or(0) as u64;
            let device =
                if system == FileSystem::Local { (node ^ metadata.dev()).max(1) } else { 0 };
            let system =
                if is_remote && system == FileSystem::Local { FileSystem::Other } else { system };
            Ok(Self {
                path: path.into(),
                system,
                inode: metadata.ino(),
                device,
                file: RwLock::new(Some(file)),
                is_ext4: magic == EXT4,
                is_dirty: false.into(),
                may_map: (system == FileSystem::Local && metadata.is_file()).into(),
            })
        });
        opened.map_err(|cause| failure("open", path, &cause))
    }

    fn with<T>(&self, call: impl FnOnce(&fs::File) -> io::Result<T>) -> io::Result<T> {
        let file = self.file.read().unwrap_or_else(PoisonError::into_inner);
        call(file.as_ref().ok_or_else(|| io::Error::other("it has been closed"))?)
    }

    fn try_to<T>(&self, action: &str, call: impl FnOnce(&fs::File) -> io::Result<T>) -> Result<T> {
        self.with(call).map_err(|cause| failure(action, &self.path, &cause))
    }

    /// The stripes that Lustre has given the file, after a request for the `wanted` ones.
    pub fn stripes(&self, wanted: Stripes) -> Stripes {
        let stripes = self.with(|file| {
            if wanted != Stripes::default() {
                wanted.request(file);
            }
            Ok(Stripes::of(file))
        });
        stripes.unwrap_or_default()
    }

    /// Reads or writes all of `bytes` at `offset`, unless the file ends or fails first.
    pub fn transfer(&self, offset: usize, mut bytes: Bytes<'_>) -> Moved {
        let (len, mut moved) = (bytes.len(), 0);
        let is_write = matches!(bytes, Bytes::Write(_));
        let ended = self.with(|file| {
            if is_write && self.is_ext4 && len >= LONG_WRITE {
                // If it fails, the write finds out how much fits.
                let _ = fallocate(file, FallocateFlags::KEEP_SIZE, offset as u64, len as u64);
            }
            while moved < len {
                let at = (offset + moved) as u64;
                let step = match bytes.part(moved..len) {
                    Bytes::Read(out) => file.read_at(out, at),
                    Bytes::Write(data) => file.write_at(data, at),
                };
                match step {
                    Ok(0) if !is_write => break,
                    Ok(0) => return Err(io::Error::other("the system accepts no more data")),
                    Ok(step) => moved += step,
                    Err(error) if error.kind() == ErrorKind::Interrupted => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        });
        if is_write {
            self.is_dirty.store(true, Relaxed);
        }
        let error = ended.err().map(|cause| {
            let action = if is_write { "write" } else { "read" };
            let (rest, at) = (len - moved, offset + moved);
            failure(format_args!("{action} {rest} bytes at offset {at} of"), &self.path, &cause)
        });
        Moved { bytes: moved, error }
    }

    pub fn may_map(&self) -> bool {
        self.may_map.load(Relaxed)
    }

    /// Maps `span`, which the file must already reach.
    pub fn map(&self, span: Range<usize>) -> Option<Mapped<'_>> {
        let start = span.start - span.start % rustix::param::page_size();
        let (len, access) = (span.end - start, ProtFlags::READ | ProtFlags::WRITE);
        let address = self.with(|file| {
            // SAFETY: the kernel chooses the address, so no other mapping is replaced.
            Ok(unsafe {
                mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, start as u64)
            }?)
        });
        let address = address.inspect_err(|_| self.may_map.store(false, Relaxed)).ok()?;
        Some(Mapped { storage: self, address: address.cast(), span: start..span.end })
    }

    pub fn size(&self) -> Result<usize> {
        self.try_to("find the size of", |file| match self.system {
            FileSystem::Local | FileSystem::Lustre => Ok(file.metadata()?.len() as usize),
            FileSystem::Nfs | FileSystem::Other => {
                let uncached = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
                Ok(rustix::fs::statx(file, "", uncached, StatxFlags::SIZE)?.stx_size as usize)
            }
        })
    }

    pub fn set_size(&self, size: u64) -> Result<()> {
        self.is_dirty.store(true, Relaxed);
        self.try_to("resize", |file| file.set_len(size))
    }

    /// Where the file system cannot allocate, the C library rewrites a byte of each block. So no
    /// member may be writing.
    pub fn preallocate(&self, size: u64) -> Result<()> {
        self.is_dirty.store(true, Relaxed);
        self.try_to("allocate space for", |file| {
            // SAFETY: it takes no pointer.
            match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, size as i64) } {
                code if code == 0 || size == 0 => Ok(()),
                code => Err(io::Error::from_raw_os_error(code)),
            }
        })
    }

    /// As [`Self::flush`], if there are any. No access may be under way.
    pub fn flush_if_dirty(&self) -> Result<()> {
        if self.is_dirty.load(Relaxed) {
            self.flush()?;
            self.is_dirty.store(false, Relaxed);
        }
        Ok(())
    }

    /// Has this process's changes reach the device.
    pub fn flush(&self) -> Result<()> {
        self.try_to("sync", |file| match file.sync_data() {
            // It is a device, such as /dev/null, with nothing to sync.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
            synced => synced,
        })
    }

    /// Makes later reads see what other nodes have flushed.
    pub fn invalidate(&self) {
        if self.system == FileSystem::Other {
            // It fails only for a file that has no cache.
            let _ = self.with(|file| Ok(rustix::fs::fadvise(file, 0, None, Advice::DontNeed)?));
        }
    }

    /// A network file system may report a failed write only now.
    pub fn close(&self) -> Result<()> {
        let file = self.file.write().unwrap_or_else(PoisonError::into_inner).take();
        // SAFETY: the descriptor is this function's own.
        match file.map_or(0, |file| unsafe { libc::close(file.into_raw_fd()) }) {
            0 => Ok(()),
            _ => Err(failure("close", &self.path, &io::Error::last_os_error())),
        }
    }
}

fn open(path: &Path, mode: Mode, first: Option<&Hints>) -> io::Result<fs::File> {
    use std::os::unix::fs::FileTypeExt;
    let mut options = OpenOptions::new();
    options.write(!mode.contains(Mode::READ));
    if let Some(hints) = first {
        // Opening a pipe would wait for its other end.
        match fs::metadata(path).map(|it| it.file_type()) {
            Ok(kind) if kind.is_dir() || kind.is_fifo() || kind.is_socket() => {
                return Err(io::Error::new(ErrorKind::InvalidFilename, "it is not a regular file"));
            }
            _ => {}
        }
        options.create(mode.contains(Mode::CREATE));
        options.create_new(mode.contains(Mode::CREATE | Mode::EXCLUSIVE));
        options.mode(hints.get(Hint::Permissions).unwrap_or(0o666) as u32);
        if hints.get(Hint::StripeCount).or(hints.get(Hint::StripeSize)).is_some() {
            options.custom_flags(lustre::DELAY_CREATE);
        }
    }
    // A mapping needs the right to read.
    match options.read(true).open(path) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied && mode.contains(Mode::WRITE) => {
            options.read(false).open(path)
        }
        opened => opened,
    }
}

/// Part of a file, mapped so that many short runs can be written with one system call.
pub(super) struct Mapped<'a> {
    storage: &'a Storage,
    address: *mut u8,
    span: Range<usize>,
}

impl Mapped<'_> {
    /// The most runs in one write: the kernel's `UIO_MAXIOV`.
    pub const MOST_RUNS: usize = 1024;

    /// Where the `len` bytes at `offset` are mapped.
    #[inline]
    pub fn run(&self, offset: usize, len: usize) -> MappedRun {
        assert!(self.span.start <= offset && offset + len <= self.span.end);
        let start = self.address.wrapping_add(offset - self.span.start);
        MappedRun(libc::iovec { iov_base: start.cast(), iov_len: len })
    }

    /// Fills `runs`, which are of this mapping, from `data`, and returns whether all was written.
    ///
    /// The kernel does the copying, so a full disk is an error where a store would get `SIGBUS`.
    pub fn write(&self, runs: &[MappedRun], data: &[u8]) -> bool {
        let from = libc::iovec { iov_base: data.as_ptr().cast_mut().cast(), iov_len: data.len() };
        // SAFETY: it reads only `data`, and writes only to the mapping, which nothing borrows.
        let copied = unsafe {
            libc::process_vm_readv(
                libc::getpid(),
                runs.as_ptr().cast(),
                runs.len() as _,
                &from,
                1,
                0,
            )
        };
        let is_whole = copied == data.len() as isize;
        if !is_whole {
            self.storage.may_map.store(false, Relaxed);
        }
        is_whole
    }
}

#[repr(transparent)]
pub(super) struct MappedRun(libc::iovec);

impl Drop for Mapped<'_> {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, which nothing borrows.
        let _ = unsafe { mm::munmap(self.address.cast(), self.span.len()) };
    }
}
