//! How a file is opened (MPI 4.1 section 14.2.1).

use std::ops::BitOr;

use crate::{Result, error::fail};

/// How a file is opened: one of the first three constants, joined by `|` with any of the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mode(pub(super) u16);

impl Mode {
    /// For reading only.
    pub const READ: Self = Self(1);
    /// For writing only. The file keeps its contents.
    pub const WRITE: Self = Self(2);
    /// For reading and writing.
    pub const READ_WRITE: Self = Self(4);
    /// Creates the file if it does not exist.
    pub const CREATE: Self = Self(8);
    /// With [`Self::CREATE`], fails if the file exists.
    pub const EXCLUSIVE: Self = Self(16);
    /// Deletes the file when it is closed.
    pub const DELETE_ON_CLOSE: Self = Self(32);
    /// Nothing else has the file open meanwhile.
    pub const UNIQUE_OPEN: Self = Self(64);
    /// Only the shared file pointer is used, and it only advances.
    pub const SEQUENTIAL: Self = Self(128);
    /// The file pointers start at the end of the file.
    pub const APPEND: Self = Self(256);

    /// Whether it has all of `flags`.
    pub fn contains(self, flags: Self) -> bool {
        self.0 & flags.0 == flags.0
    }

    pub(super) fn check(self) -> Result<()> {
        let access = [Self::READ, Self::WRITE, Self::READ_WRITE];
        if access.into_iter().filter(|&it| self.contains(it)).count() != 1 {
            fail!(
                Amode,
                "a file is opened in exactly one of read-only, write-only and read-write mode"
            );
        }
        if self.contains(Self::READ | Self::CREATE) || self.contains(Self::READ | Self::EXCLUSIVE) {
            fail!(Amode, "a file cannot be created in read-only mode");
        }
        if self.contains(Self::READ_WRITE | Self::SEQUENTIAL) {
            fail!(Amode, "a sequential file cannot be opened in read-write mode");
        }
        Ok(())
    }
}

impl BitOr for Mode {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
