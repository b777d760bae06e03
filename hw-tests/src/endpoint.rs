//! One queue pair of a check, with its own completion queue.

use std::{thread, time::Instant};

use twill_transport_verbs::{
    device::{
        AccessFlags, Completion, CompletionChannel, CompletionError, CompletionQueue, Opcode, Path,
        QueuePair, QueuePairConfig, QueuePairType, ReceiveQueue, Received, RemoteAddress,
        SendRequest, Sge,
    },
    sys::ibv_wc_status,
};

use crate::{
    CheckError, During, Result,
    fixture::{Fixture, Span},
    require,
};

/// A completion's status, and its name.
pub type Status = (ibv_wc_status, &'static str);

/// Every datagram's receive begins with space for a GRH: see ibv_post_recv(3).
pub const GRH: usize = 40;

/// The deepest queue, and the most segments, that a check uses.
const DEPTH: u32 = 64;
const SEGMENTS: u32 = 8;

pub struct Endpoint<'r> {
    pub pair: QueuePair,
    pub completions: CompletionQueue,
    pub channel: CompletionChannel,
    pub fixture: &'r Fixture<'r>,
}

/// A request's send flags.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SendFlags {
    Signalled,
    Unsignalled,
    /// And signalled.
    Inline,
}

impl<'r> Fixture<'r> {
    /// The depth of each endpoint's send and receive queues.
    pub fn depth(&self) -> u32 {
        let attributes = self.test_port.device.attributes();
        attributes.queue_depth.min(attributes.completions / 2).min(DEPTH)
    }

    /// The most segments in a request of an endpoint.
    pub fn segments(&self) -> u32 {
        self.test_port.device.attributes().segments.min(SEGMENTS)
    }

    /// An unconnected RC endpoint, unless `adjust` changes its configuration.
    pub fn endpoint(&'r self, adjust: impl FnOnce(&mut QueuePairConfig)) -> Result<Endpoint<'r>> {
        let Fixture { test_port, domain, .. } = self;
        let channel =
            CompletionChannel::new(&test_port.device).during("making a completion channel")?;
        let completions = CompletionQueue::new(&channel, 2 * self.depth())
            .during(test_port.with_memlock_hint("making a completion queue"))?;
        let mut config = QueuePairConfig {
            service: QueuePairType::Reliable(AccessFlags::all(&test_port.device)),
            port: test_port.port.number,
            partition: test_port.setup.partition_index,
            send_completions: completions.clone(),
            receive_completions: completions,
            sends: self.depth(),
            receives: ReceiveQueue::Own(self.depth()),
            segments: 1,
            inline: 0,
        };
        adjust(&mut config);
        let completions = config.send_completions.clone();
        let pair = QueuePair::new(domain, config)
            .during(test_port.with_memlock_hint("making a queue pair"))?;
        Ok(Endpoint { pair, completions, channel, fixture: self })
    }

    /// An endpoint with the largest inline size available, up to `most`. No query returns that
    /// limit.
    pub fn inline_endpoint(&'r self, most: u32) -> Result<Endpoint<'r>> {
        self.endpoint(|config| config.inline = most).or_else(|error| match most {
            0 => Err(error),
            _ => self.inline_endpoint(most / 2),
        })
    }

    /// Two endpoints that are connected to each other.
    pub fn endpoints(&'r self) -> Result<[Endpoint<'r>; 2]> {
        connect_pair([self.endpoint(|_| {})?, self.endpoint(|_| {})?], |_| {})
    }
}

/// Connects two endpoints on one port, by a path that `adjust` may change.
pub fn connect_pair(
    endpoints: [Endpoint<'_>; 2],
    adjust: impl Fn(&mut Path),
) -> Result<[Endpoint<'_>; 2]> {
    for (endpoint, other) in [(&endpoints[0], &endpoints[1]), (&endpoints[1], &endpoints[0])] {
        let mut path = endpoint.path_to(other);
        adjust(&mut path);
        endpoint.pair.connect(&path).during("connecting a queue pair")?;
    }
    Ok(endpoints)
}

impl Endpoint<'_> {
    pub fn path_to(&self, other: &Self) -> Path {
        self.fixture.test_port.path(&other.fixture.test_port.address(), other.pair.number())
    }

    /// A segment of no bytes means 2 GiB to some adapters, so it is left out.
    fn segments(&self, spans: &[Span]) -> ([Sge; SEGMENTS as usize], usize) {
        let (mut segments, mut count) = <([Sge; _], _)>::default();
        for span in spans.iter().filter(|span| span.len > 0) {
            segments[count] = self.fixture.segment(*span);
            count += 1;
        }
        (segments, count)
    }

    pub fn post(&self, id: u64, opcode: Opcode<'_>, spans: &[Span], flags: SendFlags) -> Result {
        let (segments, count) = self.segments(spans);
        let (signalled, inline) = (flags != SendFlags::Unsignalled, flags == SendFlags::Inline);
        let request = SendRequest { id, opcode, segments: &segments[..count], signalled, inline };
        // SAFETY: the fixture's memory outlives the queue pair, and is reached only by raw copies.
        unsafe { self.pair.post(request) }.during("posting a request")
    }

    pub fn post_receive(&self, id: u64, spans: &[Span]) -> Result {
        let (segments, count) = self.segments(spans);
        // SAFETY: as in `post`.
        unsafe { self.pair.post_receive(id, &segments[..count]) }.during("posting a receive")
    }

    /// Posts a request, and waits for it to succeed.
    pub fn run(&self, opcode: Opcode<'_>, spans: &[Span]) -> Result {
        const ID: u64 = 0xfedc_ba98_7654_3210;
        self.post(ID, opcode, spans, SendFlags::Signalled)?;
        self.expect_success(ID).map(drop)
    }

    /// Waits until memory has the earlier writes, whose completions only say that the far adapter
    /// has. It reads the byte at `written` into the first byte of the sources.
    pub fn flush_writes(&self, written: RemoteAddress) -> Result {
        self.run(Opcode::Read(written), &[self.fixture.source(0, 1)]).during("a read after it")
    }

    pub fn poll(&self) -> Result<Option<Completion>> {
        let mut buffer = [Completion::default()];
        let count = self.completions.poll(&mut buffer).during("polling a completion queue")?;
        Ok((count == 1).then_some(buffer[0]))
    }

    /// Waits for the next completion.
    pub fn next(&self) -> Result<Completion> {
        self.eventually("completion", || self.poll())
    }

    /// Polls `look` until it returns a value. `what` names that in the timeout's message.
    pub fn eventually<T>(&self, what: &str, look: impl Fn() -> Result<Option<T>>) -> Result<T> {
        /// A quick result needs no reading of the clock and no system call.
        const SPINS: u32 = 1000;
        let (timeout, mut start) = (self.fixture.test_port.timeout, None);
        loop {
            // Checked before polling, so that being descheduled is no failure.
            let is_late = start.is_some_and(|start: Instant| start.elapsed() > timeout);
            for _ in 0..SPINS {
                if let Some(found) = look()? {
                    return Ok(found);
                }
            }
            require!(!is_late, "no {what} came in {timeout:?}");
            start.get_or_insert_with(Instant::now);
            thread::yield_now();
        }
    }

    fn next_of(&self, id: u64) -> Result<Completion> {
        let (found, own) = (self.next()?, self.pair.number());
        require!(found.id() == id, "request {} completed, and {id} was expected", found.id());
        let named = found.queue_pair();
        require!(named == own, "a completion of queue pair {own} names {named}");
        Ok(found)
    }

    /// Requires that the next completion is the success of request `id`.
    pub fn expect_success(&self, id: u64) -> Result<Received> {
        self.next_of(id)?.outcome().map_err(|failure| CheckError::Failed(failure.to_string()))
    }

    /// Requires that the next completion is that of receive `id`, with this length and immediate
    /// data.
    pub fn expect_receive(&self, id: u64, len: usize, immediate: Option<u32>) -> Result {
        let found = self.expect_success(id).during("at the receiver")?;
        require!(found.len == len, "the receiver counts {} bytes of {len}", found.len);
        let (found, expected) = (found.immediate, immediate);
        require!(
            found == expected,
            "the immediate data is {found:x?}, and should be {expected:x?}"
        );
        Ok(())
    }

    /// Requires that the next completion is the failure of request `id`, and returns its status.
    pub fn expect_any_failure(&self, id: u64) -> Result<CompletionError> {
        let failure = self.next_of(id)?.outcome().err();
        failure.ok_or_else(|| CheckError::Failed("it succeeded, and should have failed".into()))
    }

    /// Requires that the next completion is the failure of request `id` with this status.
    pub fn expect_failure(&self, id: u64, (status, name): Status) -> Result {
        let found = self.expect_any_failure(id).during(format_args!("waiting for {name}"))?;
        require!(found.status == status, "expected {name}, but {found}");
        Ok(())
    }

    /// Requires that no completion is pending.
    pub fn expect_no_completion(&self) -> Result {
        match self.poll()? {
            Some(stray) => {
                Err(CheckError::Failed(format!("request {} completed unexpectedly", stray.id())))
            }
            None => Ok(()),
        }
    }
}
