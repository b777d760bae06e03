//! Probes, plain and matched (MPI 4.1 section 3.8).

use twill_matching::{Envelope, Pattern};

use super::{Comm, point_to_point::FROM_NO_PROCESS};
use crate::{
    Buffer, Result,
    pt2pt::{Context, ContextCell, Engine, Receive, Unexpected, probe_key},
    worker::{Request, Status, WaitReason, is_collecting, report_key, with_wait_reason},
};

/// A message that a matched probe has taken, so that no other receive can. Dropping it discards it.
pub struct Message {
    comm: Comm,
    status: Status,
    /// `None` from [`NO_PROCESS`](super::NO_PROCESS), and once received.
    content: Option<Unexpected>,
}

/// The status of a message, and the message itself if a matched probe has taken it.
type Probed = (Status, Option<Unexpected>);

#[inline(always)]
fn probe_context(context: &mut Context, pattern: Pattern, take: bool) -> Option<Result<Probed>> {
    if context.has_no_message_or_fault() && !is_collecting() {
        return None;
    }
    search(context, pattern, take)
}

#[inline(never)]
fn search(context: &mut Context, pattern: Pattern, take: bool) -> Option<Result<Probed>> {
    let (queues, status) = (&mut context.queues, |of, it: &Unexpected| Status::of(of, it.len()));
    let found = match take {
        true => queues.take_unexpected(pattern).map(|(of, it)| (status(of, &it), Some(it))),
        false => queues.probe(pattern).map(|(of, it)| (status(of, it), None)),
    };
    if found.is_none() && is_collecting() {
        report_key(Some(probe_key(context.id(), pattern.tag)));
    }
    found.map(Ok).or_else(|| context.failure_for(pattern).map(Err))
}

#[inline(always)]
fn probe_once(
    engine: &Engine,
    context: &ContextCell,
    pattern: Pattern,
    take: bool,
) -> Option<Result<Probed>> {
    #[cold]
    fn when_free(
        engine: &Engine,
        context: &ContextCell,
        pattern: Pattern,
        take: bool,
    ) -> Option<Result<Probed>> {
        engine.block_on_probe(engine.query(context, move |_, it| probe_context(it, pattern, take)))
    }

    match context.enter() {
        Some(mut context) => probe_context(&mut context, pattern, take),
        None => when_free(engine, context, pattern, take),
    }
}

impl Comm {
    /// Describes the message that a receive would match, if there is one.
    #[inline(always)]
    pub fn iprobe(&self, source: u32, tag: i32) -> Result<Option<Status>> {
        Ok(self.poll_probe(source, tag, false)?.map(|(status, _)| status))
    }

    /// Waits for a message that a receive would match, and describes it.
    pub async fn probe(&self, source: u32, tag: i32) -> Result<Status> {
        Ok(self.wait_for_probe(source, tag, false).await?.0)
    }

    /// Takes the message that a receive would match, if there is one.
    pub fn improbe(&self, source: u32, tag: i32) -> Result<Option<Message>> {
        Ok(self.poll_probe(source, tag, true)?.map(|found| self.message(found)))
    }

    /// Waits for a message that a receive would match, and takes it.
    pub async fn mprobe(&self, source: u32, tag: i32) -> Result<Message> {
        Ok(self.message(self.wait_for_probe(source, tag, true).await?))
    }

    fn message(&self, (status, content): Probed) -> Message {
        Message { comm: self.clone(), status, content }
    }

    #[inline(always)]
    fn poll_probe(&self, source: u32, tag: i32, take: bool) -> Result<Option<Probed>> {
        let Some(pattern) = self.check_pattern(source, tag)? else {
            return Ok(Some((FROM_NO_PROCESS, None)));
        };
        let (engine, context) = (self.engine(), &self.receiving_shard(source, tag)?.0.context);
        engine.vcis.attend(|| context.placement.arrivals());
        if let Some(found) = probe_once(engine, context, pattern, take) {
            return found.map(Some);
        }
        if !engine.progress_or_yield() {
            return Ok(None);
        }
        probe_once(engine, context, pattern, take).transpose()
    }

    async fn wait_for_probe(&self, source: u32, tag: i32, take: bool) -> Result<Probed> {
        let Some(pattern) = self.check_pattern(source, tag)? else {
            return Ok((FROM_NO_PROCESS, None));
        };
        let context = &self.receiving_shard(source, tag)?.0.context;
        self.engine().vcis.attend(|| context.placement.arrivals());
        let probe = move |_: &_, it: &mut _| probe_context(it, pattern, take);
        let found = self.engine().query_until(context, probe);
        with_wait_reason(std::pin::pin!(found), || WaitReason::Probe(context.id(), pattern)).await
    }
}

impl Message {
    /// Its source, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// The communicator that it came on.
    pub fn comm(&self) -> &Comm {
        &self.comm
    }

    /// Starts receiving it.
    pub fn irecv(mut self, buffer: Buffer) -> Request {
        let Some(content) = self.content.take() else { return Request::ready(self.status.into()) };
        let (request, completer) = Request::pending();
        let envelope = Envelope { source: self.status.source, tag: self.status.tag };
        self.comm.engine().complete_match(Receive { buffer, completer }, envelope, content.view());
        request
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        self.content.take().inspect(|content| self.comm.engine().discard(content));
    }
}
