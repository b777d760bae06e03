//! A request that must fail does so with the right status, and changes no memory.

use std::thread;

use twill_transport_verbs::{
    device::{
        AccessFlags, CompletionError, CompletionQueue, Event, Opcode, QueuePairState, RemoteAddress,
    },
    sys,
};

use super::queues::expect_state;
use crate::{
    CheckError, During, Result,
    endpoint::{SendFlags, Status, connect_pair},
    fixture::{Fixture, Span},
    require,
};

pub const FLUSHED: Status = (sys::IBV_WC_WR_FLUSH_ERR, "WR_FLUSH_ERR");
const NO_ACCESS: Status = (sys::IBV_WC_REM_ACCESS_ERR, "REM_ACCESS_ERR");
const INVALID: Status = (sys::IBV_WC_REM_INV_REQ_ERR, "REM_INV_REQ_ERR");
const TOO_LONG: Status = (sys::IBV_WC_LOC_LEN_ERR, "LOC_LEN_ERR");
const NOT_READY: Status = (sys::IBV_WC_RNR_RETRY_EXC_ERR, "RNR_RETRY_EXC_ERR");

const LEN: usize = 128;

/// Requires that an access is refused and breaks its connection, and leaves `target` unchanged.
fn is_refused(fixture: &Fixture<'_>, opcode: Opcode<'_>, local: Span, target: Span) -> Result {
    let ([requester, _responder], guarded) = (fixture.endpoints()?, fixture.guard(target));
    requester.post(1, opcode, &[local], SendFlags::Signalled)?;
    requester.expect_failure(1, NO_ACCESS)?;
    requester.post(2, Opcode::Send, &[], SendFlags::Signalled)?;
    requester.expect_failure(2, FLUSHED).during("the next request")?;
    expect_state(&requester, QueuePairState::Error)?;
    fixture.expect_data(&guarded, &[])
}

fn both_are_refused(
    fixture: &Fixture<'_>,
    remote: impl Fn(Span) -> Result<RemoteAddress>,
) -> Result {
    let (source, target) = (fixture.source(0, LEN), fixture.target(0, LEN));
    fixture.fill(source);
    is_refused(fixture, Opcode::Write(remote(target)?), source, target).during("a write")?;
    is_refused(fixture, Opcode::Read(remote(source)?), target, target).during("a read")
}

pub fn bad_key(fixture: &Fixture<'_>) -> Result<String> {
    let deregistered =
        |span| Ok(fixture.register(span, AccessFlags::all(&fixture.test_port.device))?.remote);
    both_are_refused(fixture, deregistered).during("with a key that was deregistered")?;

    let (source, target) = (fixture.source(0, LEN), fixture.target(0, LEN));
    let read_only = fixture.register(target, AccessFlags::REMOTE_READ)?;
    is_refused(fixture, Opcode::Write(read_only.remote), source, target)
        .during("a write with a key for reading")?;
    Ok("REM_ACCESS_ERR for a deregistered key, and for one without the access flag".into())
}

pub fn region_overrun(fixture: &Fixture<'_>) -> Result<String> {
    let all = AccessFlags::all(&fixture.test_port.device);
    let short = [fixture.source(0, LEN - 1), fixture.target(0, LEN - 1)]
        .map(|it| fixture.register(it, all));
    let short = short.into_iter().collect::<Result<Vec<_>>>()?;
    let remote = |span| {
        let is_source = fixture.remote(span).address == short[0].remote.address;
        Ok(short[usize::from(!is_source)].remote)
    };
    both_are_refused(fixture, remote).during("one byte past a registration's end")?;
    Ok("REM_ACCESS_ERR one byte past a registration's end".into())
}

/// Sends one byte more than a receive holds, and returns the receiver's and the sender's failures.
fn overrun_receive(fixture: &Fixture<'_>) -> Result<[CompletionError; 2]> {
    let ([requester, responder], source, target) =
        (fixture.endpoints()?, fixture.source(0, LEN + 1), fixture.target(0, LEN));
    let (_, guarded) = (fixture.fill(source), fixture.guard(target));
    let overrun = || {
        responder.post_receive(1, &[target])?;
        requester.post(2, Opcode::Send, &[source], SendFlags::Signalled)?;
        let there = responder.expect_any_failure(1).during("at the receiver")?;
        let here = requester.expect_any_failure(2).during("at the sender")?;
        fixture.expect_guards_intact(&guarded).map(|()| [there, here])
    };
    overrun().during("a send that is one byte longer than its receive")
}

pub fn receive_overrun(fixture: &Fixture<'_>) -> Result<String> {
    overrun_receive(fixture)
        .map(|_| "both sides fail, and nothing past the buffer is written".into())
}

pub fn receive_overrun_status(fixture: &Fixture<'_>) -> Result<String> {
    const SOFT_ROCE: u32 = 0xff_ffff;
    let found = overrun_receive(fixture)?;
    let is_soft = fixture.test_port.device.attributes().vendor == SOFT_ROCE;
    let known = [sys::IBV_WC_LOC_QP_OP_ERR, sys::IBV_WC_REM_OP_ERR];
    if is_soft && found.map(|failure| failure.status) == known {
        return Err(CheckError::Skipped(
            "Soft-RoCE is known to give LOC_QP_OP_ERR and REM_OP_ERR, as here, where the \
             specification has LOC_LEN_ERR and REM_INV_REQ_ERR"
                .into(),
        ));
    }
    for (side, found, (expected, name)) in
        [("receiver", found[0], TOO_LONG), ("sender", found[1], INVALID)]
    {
        require!(found.status == expected, "the {side} should get {name}, but {found}");
    }
    Ok("LOC_LEN_ERR at the receiver, and REM_INV_REQ_ERR at the sender".into())
}

pub fn receiver_not_ready(fixture: &Fixture<'_>) -> Result<String> {
    let (source, target) = (fixture.source(0, LEN), fixture.target(0, LEN));
    let (data, guarded) = (fixture.fill(source), fixture.guard(target));
    for retries in [0, 2] {
        let endpoints = [fixture.endpoint(|_| {})?, fixture.endpoint(|_| {})?];
        let [requester, _responder] = connect_pair(endpoints, |path| path.rnr_retries = retries)?;
        requester.post(1, Opcode::Send, &[source], SendFlags::Signalled)?;
        requester
            .expect_failure(1, NOT_READY)
            .during(format_args!("a send with {retries} retries"))?;
    }

    let [requester, responder] = fixture.endpoints()?;
    let late = || {
        requester.post(1, Opcode::Send, &[source], SendFlags::Signalled)?;
        // Longer than seven RNR timeouts, which is where an adapter that counts them would give up.
        thread::sleep(std::time::Duration::from_millis(20));
        requester.expect_no_completion()?;
        responder.post_receive(2, &[target])?;
        requester.expect_success(1)?;
        responder.expect_receive(2, LEN, None)?;
        fixture.expect_data(&guarded, &data)
    };
    late().during("a send with infinite retries, whose receive comes late")?;
    Ok("RNR_RETRY_EXC_ERR when retries run out, and delivery when they do not".into())
}

pub fn completion_overrun(fixture: &Fixture<'_>) -> Result<String> {
    let (device, responder) = (&fixture.test_port.device, fixture.endpoint(|_| {})?);
    let small = CompletionQueue::new(&responder.channel, 1).during("making a completion queue")?;
    let (capacity, requests) = (small.capacity(), small.capacity() + 2);
    if requests > fixture.depth() {
        return Err(CheckError::Skipped(format!(
            "the smallest completion queue has {capacity} entries"
        )));
    }
    let [requester, _responder] = connect_pair(
        [fixture.endpoint(|config| config.send_completions = small)?, responder],
        |_| {},
    )?;
    while device.next_event().is_some() {}
    let write = Opcode::Write(fixture.remote(fixture.target(0, 8)));
    for id in 0..requests {
        let posted =
            requester.post(id.into(), write, &[fixture.source(0, 8)], SendFlags::Signalled);
        // After the overrun, the queue pair may take no more.
        if id <= capacity {
            posted?;
        }
    }
    let overrun =
        || Ok(device.next_event().filter(|event| *event == Event::COMPLETION_QUEUE_FAILED));
    requester
        .eventually("CQ_ERR event", overrun)
        .during(format_args!("{requests} completions on a queue for {capacity}"))?;
    Ok("a CQ_ERR event".into())
}
