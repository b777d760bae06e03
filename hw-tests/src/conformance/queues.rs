//! Queue pairs' states, shared receives, datagrams and completion events.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use twill_transport_verbs::device::{
    AddressHandle, Opcode, QueuePairState, QueuePairType, ReceiveQueue, SharedReceiveQueue,
};

use super::{errors::FLUSHED, transfers::Transfer};
use crate::{
    CheckError, During, Result,
    endpoint::{Endpoint, GRH, SendFlags, connect_pair},
    fixture::Fixture,
    require,
};

pub fn expect_state(endpoint: &Endpoint<'_>, expected: QueuePairState) -> Result {
    let found = endpoint.pair.state().during("querying a queue pair")?;
    require!(found == expected, "the queue pair's state is {found:?}, and should be {expected:?}");
    Ok(())
}

pub fn states(fixture: &Fixture<'_>) -> Result<String> {
    let endpoints = [fixture.endpoint(|_| {})?, fixture.endpoint(|_| {})?];
    let [requester, responder] = &endpoints;
    let (out, back) = (requester.path_to(responder), responder.path_to(requester));
    expect_state(requester, QueuePairState::Init)?;
    require!(requester.pair.modify_to_rts(&out).is_err(), "INIT to RTS was accepted, with no RTR");
    expect_state(requester, QueuePairState::Init).during("after a refused change")?;

    responder.pair.modify_to_rtr(&back).during("INIT to RTR")?;
    expect_state(responder, QueuePairState::ReadyToReceive)?;
    requester.pair.connect(&out).during("INIT to RTR to RTS")?;
    expect_state(requester, QueuePairState::ReadyToSend)?;
    Transfer::Send.check(&endpoints, 100, 0, 0).during("to a queue pair in RTR")?;

    let buffer = fixture.target(0, 8);
    (1..=2).try_for_each(|id| requester.post_receive(id, &[buffer]))?;
    requester.pair.modify_to_error().during("RTS to ERR")?;
    expect_state(requester, QueuePairState::Error)?;
    (1..=2)
        .try_for_each(|id| requester.expect_failure(id, FLUSHED))
        .during("a receive, after RTS to ERR")?;
    requester.post(3, Opcode::Send, &[], SendFlags::Signalled)?;
    requester.expect_failure(3, FLUSHED).during("a send in ERR")?;

    for endpoint in &endpoints {
        endpoint.pair.reset().during("going through RESET to INIT")?;
        expect_state(endpoint, QueuePairState::Init)?;
    }
    Transfer::Send.check(&connect_pair(endpoints, |_| {})?, 100, 0, 0).during("after a reset")?;
    Ok("INIT, RTR, RTS, ERR with its flush, and RESET".into())
}

pub fn shared_receives(fixture: &Fixture<'_>) -> Result<String> {
    const LEN: usize = 300;
    let depth = fixture.test_port.device.attributes().shared_receives.min(16);
    if depth == 0 {
        return Err(CheckError::Skipped("the adapter has no shared receive queues".into()));
    }
    let queue = SharedReceiveQueue::new(&fixture.domain, depth).during("making the queue")?;
    let link = || {
        let receiver =
            fixture.endpoint(|config| config.receives = ReceiveQueue::Shared(queue.clone()))?;
        connect_pair([fixture.endpoint(|_| {})?, receiver], |_| {})
    };
    let (links, source) = ([link()?, link()?, link()?], fixture.source(0, LEN));
    let targets: Vec<_> = (0..depth as usize).map(|slot| fixture.target(slot * 512, LEN)).collect();
    // The second time, the queue has been emptied and wraps around.
    for _ in 0..2 {
        let mut guarded_targets: Vec<_> =
            targets.iter().map(|span| Some(fixture.guard(*span))).collect();
        let receives: Vec<_> =
            (0..).zip(targets.iter().map(|span| fixture.segment(*span))).collect();
        // SAFETY: the fixture's memory outlives the queue, and is reached only by raw copies.
        unsafe { queue.post(receives.into_iter()) }.during("posting receives")?;
        for [requester, responder] in links.iter().cycle().take(targets.len()) {
            let data = fixture.fill(source);
            requester.run(Opcode::Send, &[source])?;
            let arrival = responder.next()?;
            let (id, named, expected) =
                (arrival.id(), arrival.queue_pair(), responder.pair.number());
            require!(
                named == expected,
                "a message for queue pair {expected} is reported for {named}"
            );
            let len =
                arrival.outcome().map_err(|failure| CheckError::Failed(failure.to_string()))?.len;
            require!(len == LEN, "the receiver counts {len} bytes of {LEN}");
            let Some(guarded) = guarded_targets.get_mut(id as usize).and_then(Option::take) else {
                return Err(CheckError::Failed(format!(
                    "receive {id} completed, and was not posted"
                )));
            };
            fixture.expect_data(&guarded, &data)?;
        }
    }
    Ok(format!("{} queue pairs share {depth} receives, twice over", links.len()))
}

pub fn datagrams(fixture: &Fixture<'_>) -> Result<String> {
    const KEY: u32 = 0x1234_5678;
    let endpoint = || fixture.endpoint(|config| config.service = QueuePairType::Datagram(KEY));
    let route = fixture.test_port.route(&fixture.test_port.address());
    let route = AddressHandle::new(&fixture.domain, &route).during("making an address handle")?;
    let (requester, responder, mtu) =
        (endpoint()?, endpoint()?, fixture.test_port.port.mtu.bytes());
    let to = |key| Opcode::SendDatagram {
        route: &route,
        number: responder.pair.number(),
        key,
        solicited: false,
    };
    for (len, after_wrong_key) in
        [(0, false), (1, false), (mtu - 1, false), (mtu, false), (9, true)]
    {
        let (source, target) = (fixture.source(0, len), fixture.target(0, GRH + mtu));
        let guarded = fixture.guard(target);
        let transfer = || {
            responder.post_receive(1, &[target])?;
            if after_wrong_key {
                requester.run(to(KEY + 1), &[fixture.source(0, len + 1)])?;
            }
            let data = fixture.fill(source);
            requester.run(to(KEY), &[source])?;
            responder.expect_receive(1, GRH + len, None)?;
            let header = fixture.read(fixture.target(0, GRH));
            fixture.expect_data(&guarded, &[header, data].concat())
        };
        let after = if after_wrong_key { ", after one with a wrong queue key" } else { "" };
        transfer().during(format_args!("a datagram of {len} bytes{after}"))?;
    }
    Ok(format!("0 to {mtu} bytes, and a wrong queue key is dropped"))
}

/// Arming is one-shot: see ibv_req_notify_cq(3).
pub fn completion_events(fixture: &Fixture<'_>) -> Result<String> {
    let endpoints = fixture.endpoints()?;
    let Endpoint { completions, channel, .. } = &endpoints[1];
    let timeout = fixture.test_port.timeout;
    for _ in 0..3 {
        Transfer::Send.check(&endpoints, 8, 0, 0)?;
        require!(channel.drain() == 0, "a queue that was not armed gave an event");
        completions.arm().during("arming a completion queue")?;
        require!(channel.drain() == 0, "an empty queue gave an event");

        Transfer::Send.check(&endpoints, 8, 0, 0)?;
        let (mut watched, limit) =
            ([PollFd::new(channel, PollFlags::IN)], Timespec::try_from(timeout));
        let ready = rustix::io::retry_on_intr(|| poll(&mut watched, limit.as_ref().ok()));
        let ready = ready.map_err(std::io::Error::from).during("waiting on the channel")?;
        require!(ready == 1, "an armed queue got a completion, and gave no event in {timeout:?}");
        let events = channel.drain();
        require!(events == 1, "a queue that was armed once gave {events} events");
    }
    Ok("one event each time that a queue is armed, and none otherwise".into())
}
