//! Opening, closing and deleting a file (MPI 4.1 sections 14.2.1 to 14.2.3).

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{self, Path},
};

use super::{
    Mode,
    agreement::{Agreement, Call},
    file::{Facts, File},
    hints::{Hint, Hints},
    lustre::Stripes,
    server::Server,
    storage::{FileSystem, Storage, failure},
};
use crate::{Info, Result, comm::Comm, error::fail};

/// The prefixes by which ROMIO's users name a file system, and whether that is a remote one.
const PREFIXES: [(&str, bool); 11] = [
    ("ufs:", false),
    ("xfs:", false),
    ("nfs:", true),
    ("lustre:", true),
    ("gpfs:", true),
    ("panfs:", true),
    ("pvfs2:", true),
    ("beegfs:", true),
    ("daos:", true),
    ("ime:", true),
    ("quobyte:", true),
];

/// The path in `name`, and whether a prefix calls it remote.
fn without_prefix(name: &Path) -> (&Path, bool) {
    let bytes = name.as_os_str().as_bytes();
    let stripped = PREFIXES.iter().find_map(|&(prefix, is_remote)| {
        let (start, path) = bytes.split_at_checked(prefix.len())?;
        let path = Path::new(OsStr::from_bytes(path));
        start.eq_ignore_ascii_case(prefix.as_bytes()).then_some((path, is_remote))
    });
    stripped.unwrap_or((name, false))
}

/// Deletes a file. Its name may have a prefix such as `ufs:`.
#[doc(alias = "MPI_File_delete")]
pub fn delete(name: impl AsRef<Path>) -> Result<()> {
    let (path, _) = without_prefix(name.as_ref());
    std::fs::remove_file(path).map_err(|cause| failure("delete", path, &cause))
}

/// What rank 0 finds out for all: the file's inode and device, its size, and its stripes' size and count.
fn examine(storage: &Storage, hints: &Hints) -> Result<[i64; 5]> {
    let mut stripes =
        Stripes { size: hints.get(Hint::StripeSize), count: hints.get(Hint::StripeCount) };
    if storage.system == FileSystem::Lustre {
        stripes = storage.stripes(stripes);
    }
    let [size, count] = [stripes.size, stripes.count].map(|it| it.unwrap_or(0) as i64);
    Ok([storage.inode as i64, storage.device as i64, storage.size()? as i64, size, count])
}

impl File {
    /// Opens a file at every member of `parent`, or at none.
    pub fn open(parent: &Comm, name: &Path, mode: Mode, hints: &Info) -> Result<Self> {
        if parent.remote_group().is_some() {
            fail!(Comm, "a file needs an intracommunicator; merge the intercommunicator first");
        }
        parent.engine().block_on(async {
            let ((path, is_remote), comm) = (without_prefix(name), parent.dup().await?);
            // The parent's collectives are already set up. The file's may hardly be needed.
            let agreement = Agreement::new(parent, Call::Open).with_same("mode", mode.0.into());
            let hints = mode.check().map(|()| Hints::parse(hints).0);
            let mut hints = Hints(agreement.greatest(hints).await?);

            let first =
                (parent.rank() == 0).then(|| Storage::open(path, mode, Some(&hints), is_remote));
            let examined = first.as_ref().map_or(Ok([i64::MIN; 5]), |storage| {
                examine(storage.as_ref().map_err(Clone::clone)?, &hints)
            });
            let [inode, device, size, stripe_size, stripe_count] =
                agreement.greatest(examined).await?;
            hints.set(Hint::StripeSize, Some(stripe_size as usize));
            hints.set(Hint::StripeCount, Some(stripe_count as usize));

            let storage = first.unwrap_or_else(|| Storage::open(path, mode, None, is_remote));
            let own = storage.as_ref().map_err(Clone::clone).map(|it| {
                let is_elsewhere = device != 0 && it.device != 0 && it.device as i64 != device;
                [it.inode as i64 != inode || is_elsewhere, it.system != FileSystem::Local]
                    .map(i64::from)
            });
            let [differs, is_remote] = agreement.greatest(own).await?.map(|it| it != 0);

            comm.set_label(&format!("the file {}", path.display()));
            // The program may change its directory before it closes the file.
            let delete_on_close = (mode.contains(Mode::DELETE_ON_CLOSE)
                && (differs || comm.rank() == 0))
                .then(|| path::absolute(path).unwrap_or_else(|_| path.into()));
            let facts = Facts {
                name: name.into(),
                mode,
                is_one_file: !differs,
                is_remote,
                delete_on_close,
            };
            let start = if mode.contains(Mode::APPEND) { size as usize } else { 0 };
            Self::new(comm, storage?, facts, hints, start)
        })
    }

    /// Waits for the accesses under way, and closes the file at every member. It is closed even if
    /// this fails.
    pub fn close(&self) -> Result<()> {
        self.in_turn(Call::Close, async |agreement| {
            self.thread.stop();
            let closed = agreement.greatest_and_error([], self.storage.close().err()).await;
            // Otherwise other members may still be using the shared pointer.
            let closed = closed.inspect(|_| Server(&self.comm).forget());
            let closed = closed.and_then(|([], error)| error.map_or(Ok(()), Err));
            if !self.facts.mode.contains(Mode::DELETE_ON_CLOSE) {
                return closed;
            }
            let deleted =
                self.facts.delete_on_close.as_deref().map_or(Ok(()), delete).or_else(|error| {
                    if error.class() == crate::ErrorClass::NoSuchFile { Ok(()) } else { Err(error) }
                });
            closed?;
            agreement.check(deleted).await
        })
    }
}
