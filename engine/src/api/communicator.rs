//! The [`Communicator`], and how one makes another.

use std::marker::PhantomData;

use twill_transport::Kind;

use super::{Funneled, Multiple, Threading, Universe};
use crate::{Result, error::fail, raw::Comm};

/// A group of processes with a private space of messages.
///
/// A clone is the same communicator, and [`Self::dup`] makes a new one. It is freed when the last
/// clone is dropped. Members call its collectives and creations in the same order, one at a time.
pub struct Communicator<'u, T: Threading = Funneled> {
    pub(super) raw: Comm,
    universe: PhantomData<&'u Universe<T>>,
}

impl<T: Threading> Clone for Communicator<'_, T> {
    fn clone(&self) -> Self {
        Self::new(self.raw.clone())
    }
}

impl<'u> Communicator<'u, Multiple> {
    /// The same communicator as a handle that stays on this thread, for code that takes no other.
    #[doc(hidden)]
    pub fn funneled(&self) -> Communicator<'u> {
        Communicator::new(self.raw.clone())
    }
}

impl<T: Threading> Communicator<'_, T> {
    pub(super) fn new(raw: Comm) -> Self {
        Self { raw, universe: PhantomData }
    }

    /// The untyped communicator, for a binding.
    #[doc(hidden)]
    pub fn as_raw(&self) -> &Comm {
        &self.raw
    }

    /// # Safety
    /// `raw` is of a universe with this thread level and lifetime.
    #[doc(hidden)]
    pub unsafe fn from_raw(raw: Comm) -> Self {
        Self::new(raw)
    }

    #[inline(always)]
    pub(super) fn block_on<F: Future>(&self, future: F) -> F::Output {
        self.raw.engine().block_on(future)
    }

    /// This process's rank.
    #[inline]
    #[doc(alias = "MPI_Comm_rank")]
    pub fn rank(&self) -> u32 {
        self.raw.rank()
    }

    /// The number of processes.
    #[inline]
    #[doc(alias = "MPI_Comm_size")]
    pub fn size(&self) -> u32 {
        self.raw.size()
    }

    /// A communicator with the same members, whose messages never mix with this one's.
    #[doc(alias = "MPI_Comm_dup")]
    pub fn dup(&self) -> Result<Self> {
        Ok(Self::new(self.block_on(self.raw.dup())?.with_metadata(self.metadata_for_duplicate())))
    }

    /// A communicator for each colour, ranked by key and then by rank here. A process with no
    /// colour gets none.
    #[doc(alias = "MPI_Comm_split")]
    pub fn split(&self, colour: Option<u32>, key: i32) -> Result<Option<Self>> {
        self.make(self.raw.split(colour, key))
    }

    /// Ends the whole job with `status`, showing `reason`.
    #[doc(alias = "MPI_Abort")]
    pub fn abort(&self, status: i32, reason: &str) -> ! {
        self.raw.engine().abort(status, reason)
    }

    /// The transport that carries messages to `rank`. It connects if need be.
    pub fn transport_to(&self, rank: u32) -> Result<Kind> {
        let Some(peer) = self.raw.targets().address(rank) else {
            let last = self.raw.targets().size() - 1;
            fail!(Rank, "there is no rank {rank}; the ranks are 0 to {last}");
        };
        self.block_on(self.raw.engine().transport_to(peer))
    }
}
