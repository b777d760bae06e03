//! Latency and bandwidth between two ports, on raw verbs.
//!
//! They are taken as perftest's `ib_send_lat` and `ib_write_bw` take theirs, on one reliable
//! connection. Both sides make the same calls in the same order, and one of them leads.

use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use twill_transport_verbs::device::{Opcode, RemoteAddress};

use crate::{
    CheckError, During, Result, TestPort,
    endpoint::{Endpoint, SendFlags},
    fixture::Fixture,
    pattern::Pattern,
    port::Address,
    require,
};

/// The size of a message whose latency is taken.
pub const PING: usize = 8;

const WARM_UP: usize = 4;
const MIN_SAMPLES: usize = 16;
const MAX_SAMPLES: usize = 100_000;
/// The writes in flight hold about this much.
const WINDOW_BYTES: usize = 4 << 20;
const MIN_WRITES: usize = 8;

/// An out-of-band exchange: sends bytes to the other side, and returns the other side's.
pub type Exchange<'a> = &'a dyn Fn(&[u8]) -> Result<Vec<u8>>;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ConnectionInfo {
    address: Address,
    queue_pair: u32,
    key: u32,
    target: u64,
}

/// Returns the other side's value for this side's.
pub(crate) fn swap<T: Pod>(own: T, exchange: Exchange<'_>) -> Result<T> {
    bytemuck::try_pod_read_unaligned(&exchange(bytemuck::bytes_of(&own))?)
        .map_err(|_| CheckError::Failed("the peer's message is malformed".into()))
}

/// Skips on both sides unless both have reliable connections.
fn need_connections(test_port: &TestPort, exchange: Exchange<'_>) -> Result {
    let own = test_port.lacks_connections();
    let peer_lacks = swap(u8::from(own.is_some()), exchange)? != 0;
    let why = own.or(peer_lacks.then_some("the peer has no reliable connections"));
    why.map_or(Ok(()), |why| Err(CheckError::Skipped(why.into())))
}

fn connect(endpoint: &Endpoint<'_>, exchange: Exchange<'_>) -> Result<ConnectionInfo> {
    let RemoteAddress { address: target, key } =
        endpoint.fixture.remote(endpoint.fixture.target(0, 0));
    let (test_port, queue_pair) = (endpoint.fixture.test_port, endpoint.pair.number());
    let own = ConnectionInfo { address: test_port.address(), queue_pair, target, key };
    let other = swap(own, exchange)?;
    let path = test_port.path(&other.address, other.queue_pair);
    endpoint.pair.connect(&path).during("connecting to the peer")?;
    exchange(&[])?;
    Ok(other)
}

/// Sends back and forth for about `time`. The leader gets each round trip, in nanoseconds.
pub fn round_trips(
    test_port: &TestPort,
    leads: bool,
    time: Duration,
    exchange: Exchange<'_>,
) -> Result<Vec<f64>> {
    const SENT: u64 = 0;
    const RECEIVED: u64 = 1;
    need_connections(test_port, exchange)?;
    let fixture = Fixture::new(test_port, PING)?;
    let endpoint = fixture.inline_endpoint(PING as u32)?;
    let (source, target) = (fixture.source(0, PING), fixture.target(0, PING));
    let flags =
        if endpoint.pair.inline() >= PING { SendFlags::Inline } else { SendFlags::Signalled };
    (0..fixture.depth()).try_for_each(|_| endpoint.post_receive(RECEIVED, &[target]))?;
    connect(&endpoint, exchange)?;

    // An empty message ends the run. An inline send's completion is not waited for.
    let max_outstanding = if flags == SendFlags::Inline { fixture.depth() } else { 1 };
    let (mut sending, mut arrived) = (0, None);
    let mut turn = |reply: Option<&[_]>, awaits: bool| -> Result<usize> {
        if let Some(spans) = reply {
            endpoint.post(SENT, Opcode::Send, spans, flags)?;
            sending += 1;
            if awaits && arrived.take().is_some() {
                endpoint.post_receive(RECEIVED, &[target])?;
            }
        }
        while if awaits { arrived.is_none() || sending == max_outstanding } else { sending > 0 } {
            let done = endpoint.next()?;
            let len =
                done.outcome().map_err(|failure| CheckError::Failed(failure.to_string()))?.len;
            match done.id() {
                SENT => sending -= 1,
                _ => arrived = Some(len),
            }
        }
        Ok(arrived.unwrap_or(0))
    };

    let mut readings = Vec::with_capacity(if leads { WARM_UP + MAX_SAMPLES } else { 0 });
    if leads {
        let start = Instant::now();
        while readings.len() < WARM_UP + MIN_SAMPLES
            || readings.len() < WARM_UP + MAX_SAMPLES && readings[readings.len() - 1] < start + time
        {
            turn(Some(&[source]), true)?;
            readings.push(Instant::now());
        }
        turn(Some(&[]), false)?;
    } else {
        let mut len = turn(None, true)?;
        while len > 0 {
            len = turn(Some(&[source]), true)?;
        }
        turn(None, false)?;
    }
    // Neither queue pair is destroyed while the other may still retransmit a packet.
    exchange(&[])?;
    let trips = readings.windows(2).skip(WARM_UP - 1);
    Ok(trips.map(|pair| (pair[1] - pair[0]).as_nanos() as f64).collect())
}

/// Writes messages of up to `bytes` for about `time`, which the other side then checks. The leader
/// gets the bytes a second.
pub fn write_bandwidth(
    test_port: &TestPort,
    leads: bool,
    bytes: usize,
    time: Duration,
    exchange: Exchange<'_>,
) -> Result<Option<f64>> {
    need_connections(test_port, exchange)?;
    let fixture = Fixture::new(test_port, bytes)?;
    let (endpoint, guarded) = (fixture.endpoint(|_| {})?, fixture.guard(fixture.target(0, bytes)));
    let other = connect(&endpoint, exchange)?;
    let len = bytes.min(test_port.port.max_message.min(other.address.max_message) as usize);
    require!(len > 0, "a port takes no message of even one byte");
    let (source, data) = (fixture.source(0, len), Pattern(len as u64).bytes(len));
    if !leads {
        exchange(&[])?;
        return fixture
            .expect_data(&guarded, &data)
            .during(format_args!("a write of {len} bytes"))
            .map(|()| None);
    }

    fixture.write(source, &data);
    let target = RemoteAddress { address: other.target, key: other.key };
    let write = Opcode::Write(target);
    let first = Instant::now();
    endpoint.run(write, &[source])?;
    // On a slow link, a full window would take far longer than the time asked for.
    let affordable = time.div_duration_f64(first.elapsed()) as usize;
    let window = (WINDOW_BYTES / len).min(affordable).max(4).min(fixture.depth() as usize);
    let (start, mut posted, mut done) = (Instant::now(), 0, 0);
    while done < posted || posted == 0 {
        while posted - done < window && (posted < MIN_WRITES || start.elapsed() < time) {
            endpoint.post(posted as u64, write, &[source], SendFlags::Signalled)?;
            posted += 1;
        }
        endpoint.expect_success(done as u64)?;
        done += 1;
    }
    let rate = (done * len) as f64 / start.elapsed().as_secs_f64();
    endpoint.flush_writes(target)?;
    exchange(&[])?;
    Ok(Some(rate))
}
