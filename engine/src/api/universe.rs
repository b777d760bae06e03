//! Joining a job and leaving it.

use std::{
    marker::PhantomData,
    sync::{Arc, Mutex},
    time::Duration,
};

use twill_bootstrap::Bootstrap;
use twill_transport::{Transport, settings::Settings};

use super::Communicator;
use crate::{
    Result,
    raw::{Comm, Engine, Threads},
};

/// A thread level: [`Funneled`] or [`Multiple`].
pub trait Threading: sealed::Level {
    /// Whether several threads may communicate.
    const ALLOWS_THREADS: bool = matches!(Self::THREADS, Threads::Concurrent);
}

/// Only the thread that called [`init`] communicates, which the compiler checks. No message costs
/// an atomic operation. It stands for MPI's single and funneled levels.
pub struct Funneled(PhantomData<*mut ()>);

/// Any thread communicates at any time. It stands for MPI's serialized and multiple levels.
pub struct Multiple(());

impl Threading for Funneled {}
impl Threading for Multiple {}

mod sealed {
    use super::{Funneled, Multiple, Threads};

    pub trait Level {
        const THREADS: Threads;
    }

    impl Level for Funneled {
        const THREADS: Threads = Threads::OneAtATime;
    }

    impl Level for Multiple {
        const THREADS: Threads = Threads::Concurrent;
    }
}

/// This process's membership of a job.
///
/// End it with [`Self::finalize`]. Dropping it, as an early return or a panic does, leaves without
/// waiting for the others, and the launcher then ends the job instead of letting them hang.
#[must_use = "a process that drops its universe without finalizing it fails the job"]
pub struct Universe<T: Threading = Funneled> {
    world: Comm,
    alone: Comm,
    pub(super) parent: Mutex<Option<Comm>>,
    threading: PhantomData<T>,
}

/// Joins the job that this process was launched in. With no launcher it is a world of one.
#[doc(alias = "MPI_Init")]
pub fn init() -> Result<Universe> {
    Universe::join()
}

/// As [`init`], for a process in which several threads communicate.
#[doc(alias = "MPI_Init_thread")]
pub fn init_multiple() -> Result<Universe<Multiple>> {
    Universe::join()
}

/// As [`init`], for a program that is its own launcher and has opened its own transports.
#[doc(hidden)]
pub fn init_with(
    bootstrap: Box<dyn Bootstrap>,
    transports: Vec<Box<dyn Transport>>,
    settings: Settings,
) -> Result<Universe> {
    // SAFETY: neither the universe nor anything from it can leave this thread.
    Universe::with_engine(unsafe {
        Engine::in_real_time(bootstrap, transports, settings, Threads::OneAtATime)?
    })
}

/// Refuses what [`init`] would, of the settings whose values only the engine can judge.
#[doc(hidden)]
pub fn check_settings(settings: &Settings) -> Result<()> {
    crate::collective::Resources::new(settings, None).map(drop)
}

impl<T: Threading> Universe<T> {
    pub(super) fn join() -> Result<Self> {
        // SAFETY: with `Funneled`, neither the universe nor anything from it can leave this thread.
        Self::with_engine(unsafe { Engine::from_environment(T::THREADS)? })
    }

    fn with_engine(engine: Arc<Engine>) -> Result<Self> {
        Ok(Self {
            world: Comm::world(&engine)?,
            alone: Comm::alone(&engine),
            parent: Mutex::new(engine.block_on(Comm::parent(&engine))?),
            threading: PhantomData,
        })
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        self.world.engine()
    }

    /// The processes that were launched together.
    #[doc(alias = "MPI_COMM_WORLD")]
    pub fn world(&self) -> Communicator<'_, T> {
        Communicator::new(self.world.clone())
    }

    /// This process alone.
    #[doc(alias = "MPI_COMM_SELF")]
    pub fn alone(&self) -> Communicator<'_, T> {
        Communicator::new(self.alone.clone())
    }

    /// The time since this process joined.
    #[doc(alias = "MPI_Wtime")]
    pub fn elapsed(&self) -> Duration {
        self.engine().now()
    }

    /// The name of this process's host.
    #[doc(alias = "MPI_Get_processor_name")]
    pub fn processor_name(&self) -> String {
        twill_transport::host_name()
    }

    /// How many messages were dropped because their communicator had been freed.
    pub fn dropped_messages(&self) -> u64 {
        self.engine().dropped_messages()
    }

    /// Waits for the rest of the world to finalize too, and leaves the job in good order.
    #[doc(alias = "MPI_Finalize")]
    pub fn finalize(self) -> Result<()> {
        self.engine().block_on(self.engine().finalize())
    }

    /// Ends the whole job with `status`, showing `reason`.
    pub fn abort(&self, status: i32, reason: &str) -> ! {
        self.engine().abort(status, reason)
    }
}

impl<T: Threading> Drop for Universe<T> {
    fn drop(&mut self) {
        self.engine().close();
    }
}
