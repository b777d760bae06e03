//! How a process reports what it waits for. `docs/debugging.md` describes what users see.
//!
//! Only the program's own threads serve this, and a wait does nothing for it until the worker's watchdog finds
//! it long. Queries come to the `listener`, and are answered with a `status`.

mod counters;
mod flush;
mod hosts;
mod leftovers;
mod listener;
mod profile;
mod queues;
mod status;

use std::sync::{
    Arc, Mutex, OnceLock,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

pub use counters::Counter;
pub(crate) use hosts::Hosts;
pub use queues::{MatchQueue, MatchQueues};
pub use twill_diagnosis::Call;
use twill_diagnosis::{Listener, ProcessInfo};
use twill_matching::Envelope;
use twill_transport::Header;

use crate::{
    Result,
    group::Address,
    pt2pt::{Chapter, Context, Engine, Routes, Unexpected},
    worker::{WaitReason, lock, with_wait_reason},
};

/// The chapter.
#[derive(Default)]
pub(crate) struct Diagnosis {
    listener: Mutex<Option<(Arc<Listener>, ProcessInfo)>>,
    /// When to look for queries next, in milliseconds on the engine's clock.
    due: AtomicU64,
    leftovers: Mutex<leftovers::Leftovers>,
    /// Whether the last fence has been asked for.
    fenced: AtomicBool,
    /// Present if the process is profiled.
    outputs: OnceLock<profile::Outputs>,
}

impl Chapter for Diagnosis {
    fn active_message(
        &self,
        engine: &Engine,
        routes: &mut Routes,
        from: Address,
        header: &Header,
        _: &[u8],
    ) {
        flush::receive_marker(engine, routes, from, header.context);
    }

    fn message_dropped(
        &self,
        engine: &Engine,
        context: Option<&Context>,
        envelope: Envelope,
        message: &Unexpected,
    ) {
        if engine.is_checked() {
            lock(&self.leftovers).add_message(engine, context, envelope, message);
        }
    }

    fn close(&self) {
        lock(&self.listener).take();
    }
}

impl Engine {
    /// Makes reports use the C API's names. `find_call` names the call that its thread is in.
    pub fn name_calls_with(&self, find_call: fn() -> Option<Call>) {
        self.long_waits.find_call.get_or_init(|| find_call);
    }
}

/// Runs the `fence` of finalizing, between the reports that the settings ask for.
pub(crate) async fn with_final_reports<T>(
    engine: &Engine,
    fence: impl Future<Output = Result<T>>,
) -> Result<T> {
    let fence = std::pin::pin!(async {
        profile::report(engine).await;
        if engine.is_checked() {
            flush::await_delivery(engine).await;
        }
        engine.chapter::<Diagnosis>().fenced.store(true, Relaxed);
        fence.await
    });
    let ended = with_wait_reason(fence, || WaitReason::Finalize).await;
    if engine.is_checked() {
        leftovers::report(engine);
    }
    ended
}
