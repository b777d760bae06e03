//! Fault tolerance (ULFM), in a job that `twill run --fault-tolerant` started.

use std::{
    marker::PhantomData,
    sync::{Arc, Mutex},
};

use super::{Communicator, Funneled, Intercommunicator, Threading, Universe};
use crate::{
    Consensus, Result,
    raw::{Comm, Engine, Group, Request},
    worker::lock,
};

/// An agreement or a shrink that has been started, and will give an `R`. Any number may be.
#[must_use]
pub struct Underway<'u, R, T: Threading = Funneled> {
    engine: Arc<Engine>,
    request: Request,
    /// Takes the result out of where the task leaves it.
    finish: Box<dyn FnOnce() -> R + Send + 'u>,
    universe: PhantomData<&'u Universe<T>>,
}

impl<'u, R: 'u, T: Threading> Underway<'u, R, T> {
    fn start<V: Send + 'static>(
        engine: &Arc<Engine>,
        work: impl Future<Output = V> + Send + 'static,
        wrap: fn(V) -> R,
    ) -> Self {
        let (engine, slot) = (Arc::clone(engine), Arc::new(Mutex::new(None)));
        let filled = Arc::clone(&slot);
        let request = engine.spawn(async move {
            let value = work.await;
            *lock(&filled) = Some(value);
            Result::Ok(())
        });
        let finish = Box::new(move || wrap(lock(&slot).take().expect("the engine is open")));
        Self { engine, request, finish, universe: PhantomData }
    }

    /// Makes progress, and returns whether [`Self::wait`] would return at once.
    pub fn test(&self) -> bool {
        self.engine.progress();
        self.request.is_complete()
    }

    /// Waits for the result.
    pub fn wait(self) -> R {
        self.engine.wait(&self.request);
        (self.finish)()
    }
}

impl<T: Threading> Universe<T> {
    /// Whether the job goes on when a process dies.
    pub fn is_fault_tolerant(&self) -> bool {
        self.engine().is_fault_tolerant()
    }
}

impl<'u, T: Threading> Communicator<'u, T> {
    /// Ends every operation on the communicator with [`Revoked`](crate::ErrorClass::Revoked), now
    /// and later, at every member. Only agreeing and shrinking still work. It does not block.
    #[doc(alias = "MPIX_Comm_revoke")]
    pub fn revoke(&self) {
        self.raw.revoke();
    }

    /// Makes progress, and returns whether this process has received a revoke.
    #[doc(alias = "MPIX_Comm_is_revoked")]
    pub fn is_revoked(&self) -> bool {
        self.raw.engine().progress();
        self.raw.is_revoked()
    }

    /// Makes progress, and gives the members that this process knows to have failed, in the order
    /// in which they became known. Those of both groups of an intercommunicator count.
    #[doc(alias = "MPIX_Comm_get_failed")]
    pub fn failed(&self) -> Group {
        self.raw.engine().progress();
        self.block_on(self.raw.failed())
    }

    /// Acknowledges the first `count` of [`Self::failed`], or all if there are fewer, and returns how
    /// many are acknowledged now. Wildcard receives and agreements no longer report those.
    #[doc(alias = "MPIX_Comm_ack_failed")]
    pub fn acknowledge_failed(&self, count: u32) -> u32 {
        self.block_on(self.raw.acknowledge_failed(count))
    }

    /// Gives every member that survives it the same result, whoever dies and though the
    /// communicator is revoked. Members call agreements and shrinks in the same order.
    ///
    /// ```
    /// # fn main() -> twill::Result<()> {
    /// let universe = twill::init()?;
    /// let mut comm = universe.world();
    /// let worked = comm.barrier().is_ok();
    /// let consensus = comm.agree(worked.into());
    /// if consensus.flag == 0 || consensus.failure.is_some() {
    ///     comm = comm.shrink()?;
    /// }
    /// # drop(comm); universe.finalize() }
    /// ```
    #[doc(alias = "MPIX_Comm_agree")]
    pub fn agree(&self, flag: u32) -> Consensus {
        self.block_on(self.raw.agree(flag))
    }

    /// Starts what [`Self::agree`] does.
    #[doc(alias = "MPIX_Comm_iagree")]
    pub fn iagree(&self, flag: u32) -> Underway<'u, Consensus, T> {
        let comm = self.raw.clone();
        Underway::start(self.raw.engine(), async move { comm.iagree(flag).await }, |it| it)
    }

    /// A new communicator, in the same order, without the members that any knew to have failed.
    /// All that survive the call get the same one.
    #[doc(alias = "MPIX_Comm_shrink")]
    pub fn shrink(&self) -> Result<Self> {
        self.block_on(self.raw.shrink()).map(Self::new)
    }

    /// Starts what [`Self::shrink`] does.
    #[doc(alias = "MPIX_Comm_ishrink")]
    pub fn ishrink(&self) -> Underway<'u, Result<Self>, T> {
        self.start_shrink(|made| made.map(Self::new))
    }

    fn start_shrink<R: 'u>(&self, wrap: fn(Result<Comm>) -> R) -> Underway<'u, R, T> {
        let comm = self.raw.clone();
        Underway::start(self.raw.engine(), async move { comm.ishrink().await }, wrap)
    }
}

impl<'u, T: Threading> Intercommunicator<'u, T> {
    /// An intercommunicator between the survivors of both groups. It fails if one has none.
    pub fn shrink(&self) -> Result<Self> {
        self.block_on(self.raw.shrink()).map(Self::new)
    }

    /// Starts what [`Self::shrink`] does.
    pub fn ishrink(&self) -> Underway<'u, Result<Self>, T> {
        self.start_shrink(|made| made.map(Self::new))
    }
}
