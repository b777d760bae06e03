//! The start and the end of an engine (MPI 4.1, chapter 11). It is the one place that lists the
//! chapters.

mod environment;
mod session;

use std::sync::{Arc, atomic::Ordering::Relaxed};

pub use session::PROCESS_SETS;
use twill_bootstrap::Question;

use crate::{
    Result, collective,
    diagnosis::{self, Diagnosis},
    dpm::{self, DynamicProcesses},
    ft::FaultTolerance,
    io::Files,
    pt2pt::{Chapter, CreditReview, Engine, IdlePeers, VirtualInterfaces},
    rma::OneSided,
    worker::{Parts, Threads},
};

impl Engine {
    /// Builds an engine and publishes its endpoint address, which waits for the rest of the world.
    ///
    /// # Safety
    /// With [`Threads::OneAtATime`], the engine and all that comes from it are used by one thread
    /// at a time. The `parts` do what their traits document: the engine lends them buffers, and
    /// trusts the lengths and descriptors that they give.
    pub unsafe fn new(parts: Parts, threads: Threads) -> Result<Arc<Self>> {
        let segments = parts.transports.iter().find_map(|transport| transport.shared_segments());
        let chapters: Vec<Box<dyn Chapter>> = vec![
            Box::new(collective::Resources::new(&parts.settings, segments)?),
            Box::new(VirtualInterfaces::default()),
            Box::new(OneSided),
            Box::new(FaultTolerance),
            Box::new(DynamicProcesses::default()),
            Box::new(Diagnosis::default()),
            Box::new(CreditReview::default()),
            Box::new(IdlePeers::default()),
            Box::new(Files::default()),
        ];
        // SAFETY: the caller's promise.
        unsafe { Self::with_chapters(parts, threads, chapters) }
    }

    /// Waits until the whole world has called this, serving peers meanwhile, then closes the
    /// transports and notifies the launcher.
    pub async fn finalize(&self) -> Result<()> {
        self.chapter::<CreditReview>().is_finalizing.store(true, Relaxed);
        self.await_chapters(None).await;
        dpm::leave_other_worlds(self).await;
        // A peer enters the fence only after its receives have ended, so nothing is owed after it.
        diagnosis::with_final_reports(self, async { self.ask(Question::Fence).await }).await?;
        self.close();
        self.query(&self.poller, |_, poller| poller.bootstrap.finish()).await?;
        Ok(())
    }
}
