//! Sends, writes and reads deliver the right bytes to the right place, and touch no others.

use twill_transport_verbs::device::{Mtu, Opcode};

use crate::{
    CheckError, During, Result,
    endpoint::{Endpoint, SendFlags, connect_pair},
    fixture::{Fixture, GUARD, Span},
};

const SIZES: [usize; 8] = [0, 1, 8, 63, 64, 1000, 4097, 65_539];

/// The three ways to move bytes.
#[derive(Clone, Copy, Debug)]
pub enum Transfer {
    Send,
    Write,
    Read,
}

impl Transfer {
    const ALL: [Self; 3] = [Self::Send, Self::Write, Self::Read];

    /// Moves `len` bytes, posted on the first endpoint, between these offsets of the fixture's
    /// memory.
    pub fn check(
        self,
        [requester, responder]: &[Endpoint<'_>; 2],
        len: usize,
        from: usize,
        to: usize,
    ) -> Result {
        let fixture = requester.fixture;
        let (source, target) = (fixture.source(from, len), fixture.target(to, len));
        let (data, guarded) = (fixture.fill(source), fixture.guard(target));
        let transfer = || {
            match self {
                Self::Send => {
                    responder.post_receive(1, &[target])?;
                    requester.run(Opcode::Send, &[source])?;
                    responder.expect_receive(1, len, None)?;
                }
                Self::Write => {
                    requester.run(Opcode::Write(fixture.remote(target)), &[source])?;
                    requester.flush_writes(fixture.remote(target))?;
                }
                Self::Read => requester.run(Opcode::Read(fixture.remote(source)), &[target])?,
            }
            responder.expect_no_completion()?;
            fixture.expect_data(&guarded, &data)
        };
        let name = ["a send", "a write", "a read"][self as usize];
        transfer().during(format_args!("{name} of {len} bytes"))
    }

    fn check_each_size(self, endpoints: &[Endpoint<'_>; 2]) -> Result {
        SIZES.into_iter().try_for_each(|len| self.check(endpoints, len, 0, 0))
    }
}

/// A source and a watched target for each request of a full queue.
fn full_queue(fixture: &Fixture<'_>) -> Vec<(u64, Span, Span)> {
    let slot = |index: u32| {
        let (offset, len) = (index as usize * 512, 256 - index as usize);
        (index.into(), fixture.source(offset, len), fixture.target(offset, len))
    };
    (0..fixture.depth()).map(slot).collect()
}

pub fn send_and_receive(fixture: &Fixture<'_>) -> Result<String> {
    let endpoints = fixture.endpoints()?;
    Transfer::Send.check_each_size(&endpoints)?;

    let ([requester, responder], slots) = (&endpoints, full_queue(fixture));
    let last = slots.len() as u64 - 1;
    let in_order = || {
        let guarded_targets: Vec<_> =
            slots.iter().map(|&(_, _, target)| fixture.guard(target)).collect();
        for &(id, source, target) in &slots {
            fixture.fill(source);
            responder.post_receive(id, &[target])?;
            let flags = if id == last { SendFlags::Signalled } else { SendFlags::Unsignalled };
            requester.post(id, Opcode::Send, &[source], flags)?;
        }
        requester.expect_success(last)?;
        for (&(id, source, _), guarded) in slots.iter().zip(&guarded_targets) {
            responder.expect_receive(id, source.len, None)?;
            fixture.expect_data(guarded, &fixture.read(source))?;
        }
        requester.expect_no_completion()
    };
    in_order().during("a full queue of sends, of which the last is signalled")?;
    Ok(format!("0 to 65,539 bytes, and {} in order", slots.len()))
}

pub fn immediate_data(fixture: &Fixture<'_>) -> Result<String> {
    let [requester, responder] = fixture.endpoints()?;
    for (word, len) in [(0x0102_0304, 100), (u32::MAX, 0), (0, 5000)] {
        let (source, target) = (fixture.source(0, len), fixture.target(0, len));
        let write = Opcode::WriteWithImm(fixture.remote(target), word);
        for (name, opcode, buffer) in
            [("send", Opcode::SendWithImm(word), &[target][..]), ("write", write, &[])]
        {
            let (data, guarded) = (fixture.fill(source), fixture.guard(target));
            let transfer = || {
                responder.post_receive(1, buffer)?;
                requester.run(opcode, &[source])?;
                responder.expect_receive(1, len, Some(word))?;
                fixture.expect_data(&guarded, &data)
            };
            transfer().during(format_args!("a {name} of {len} bytes with immediate data"))?;
        }
    }
    Ok("with sends and writes, empty ones too".into())
}

pub fn scatter_gather(fixture: &Fixture<'_>) -> Result<String> {
    let count = fixture.segments() as usize;
    if count < 2 {
        return Err(CheckError::Skipped("the adapter takes one segment in a request".into()));
    }
    let endpoint = || fixture.endpoint(|config| config.segments = count as u32);
    let [requester, responder] = connect_pair([endpoint()?, endpoint()?], |_| {})?;
    // The two sides are cut at different places, and neither is in the order of its addresses.
    let lens: Vec<usize> = (0..count).map(|index| 1 + 701 * index).collect();
    let stride = lens[count - 1] + GUARD;
    let places = (0..count).rev().map(|index| index * stride);
    let sources: Vec<_> =
        places.clone().zip(&lens).map(|(at, len)| fixture.source(at, *len)).collect();
    let cuts: Vec<_> = places.zip(lens.iter().rev().copied()).collect();
    let targets: Vec<_> = cuts.iter().map(|&(at, len)| fixture.target(at, len)).collect();
    let (total, whole) = (lens.iter().sum(), fixture.target(0, count * stride));
    let gathered = || sources.iter().flat_map(|span| fixture.fill(*span)).collect::<Vec<_>>();
    let scattered = |guarded, mut data: &[u8]| {
        let mut part = |len| data.split_off(..len).unwrap_or_default();
        fixture.expect_data_at(
            guarded,
            &cuts.iter().map(|&(at, len)| (at, part(len))).collect::<Vec<_>>(),
        )
    };

    let (data, guarded) = (gathered(), fixture.guard(whole));
    responder.post_receive(1, &targets)?;
    let sent = requester
        .run(Opcode::Send, &sources)
        .and_then(|()| responder.expect_receive(1, total, None));
    sent.and_then(|()| scattered(&guarded, &data))
        .during("a gathered send to a scattered receive")?;

    let (data, guarded) = (gathered(), fixture.guard(whole));
    let written = requester.run(Opcode::Write(fixture.remote(whole)), &sources);
    let written = written.and_then(|()| requester.flush_writes(fixture.remote(whole)));
    written.and_then(|()| fixture.expect_data(&guarded, &data)).during("a gathered write")?;
    Ok(format!("{count} segments"))
}

pub fn inline_boundary(fixture: &Fixture<'_>) -> Result<String> {
    let [requester, responder] =
        connect_pair([fixture.inline_endpoint(1024)?, fixture.endpoint(|_| {})?], |_| {})?;
    let most = requester.pair.inline();
    if most == 0 {
        return Err(CheckError::Skipped("the adapter grants no inline data".into()));
    }
    for len in (1..=most.min(68)).chain([most - 1, most]) {
        let (source, target) = (fixture.source(0, len), fixture.target(0, len));
        for opcode in [Opcode::Send, Opcode::Write(fixture.remote(target))] {
            let (data, guarded) = (fixture.fill(source), fixture.guard(target));
            let is_send = matches!(opcode, Opcode::Send);
            let transfer = || {
                if is_send {
                    responder.post_receive(1, &[target])?;
                }
                requester.post(2, opcode, &[source], SendFlags::Inline)?;
                // An inline buffer may be reused as soon as the post returns: see ibv_post_send(3).
                fixture.fill(source);
                requester.expect_success(2)?;
                if is_send {
                    responder.expect_receive(1, len, None)?;
                } else {
                    requester.flush_writes(fixture.remote(target))?;
                }
                fixture.expect_data(&guarded, &data)
            };
            let name = if is_send { "send" } else { "write" };
            transfer().during(format_args!("an inline {name} of {len} of at most {most} bytes"))?;
        }
    }
    Transfer::Send.check(&[requester, responder], most + 1, 0, 0)?;
    Ok(format!("up to the {most} bytes granted"))
}

pub fn mtu_boundaries(fixture: &Fixture<'_>) -> Result<String> {
    let active = fixture.test_port.port.mtu.bytes();
    for mtu in [256, 512, 1024, 2048, 4096].into_iter().filter(|&mtu| mtu <= active) {
        let endpoints = [fixture.endpoint(|_| {})?, fixture.endpoint(|_| {})?];
        let endpoints = connect_pair(endpoints, |path| path.mtu = Mtu::at_most(mtu))?;
        // One packet, a first and a last, and a middle one too.
        for len in [mtu - 1, mtu, mtu + 1, 2 * mtu - 1, 2 * mtu, 2 * mtu + 1] {
            let checked =
                Transfer::ALL.into_iter().try_for_each(|kind| kind.check(&endpoints, len, 0, 0));
            checked.during(format_args!("with an MTU of {mtu}"))?;
        }
    }
    Ok(format!("each MTU from 256 to {active}"))
}

pub fn unaligned_buffers(fixture: &Fixture<'_>) -> Result<String> {
    let endpoints = fixture.endpoints()?;
    for (from, to) in [(0, 1), (1, 0), (2, 7), (3, 3), (5, 62), (63, 6), (4029, 4031)] {
        // The longest crosses a page wherever it starts.
        for len in [1, 7, 4099] {
            let checked = Transfer::ALL
                .into_iter()
                .try_for_each(|kind| kind.check(&endpoints, len, from, to));
            checked.during(format_args!("from {from} to {to} bytes past an aligned address"))?;
        }
    }
    Ok("sends, writes and reads at odd addresses, and across pages".into())
}

pub fn write(fixture: &Fixture<'_>) -> Result<String> {
    let endpoints = fixture.endpoints()?;
    Transfer::Write.check_each_size(&endpoints)?;

    let ([requester, responder], len) = (&endpoints, SIZES[SIZES.len() - 1]);
    let (source, target) = (fixture.source(0, len), fixture.target(0, len));
    let (data, guarded) = (fixture.fill(source), fixture.guard(target));
    let announced = || {
        responder.post_receive(1, &[])?;
        requester.post(
            2,
            Opcode::Write(fixture.remote(target)),
            &[source],
            SendFlags::Unsignalled,
        )?;
        requester.post(3, Opcode::Send, &[], SendFlags::Signalled)?;
        responder.expect_receive(1, 0, None)?;
        fixture.expect_data(&guarded, &data)?;
        requester.expect_success(3)
    };
    announced().during("a write, once a later send has arrived")?;

    let len = SIZES[SIZES.len() - 2];
    let (source, target, copy) =
        (fixture.source(0, len), fixture.target(0, len), fixture.target(2 * len, len));
    let (data, guarded, remote) =
        (fixture.fill(source), fixture.guard(copy), fixture.remote(target));
    let read_back = || {
        requester.post(4, Opcode::Write(remote), &[source], SendFlags::Unsignalled)?;
        requester.run(Opcode::Read(remote), &[copy])?;
        fixture.expect_data(&guarded, &data)
    };
    read_back().during("a read that is posted right after a write")?;
    Ok("0 to 65,539 bytes, in place before a later send, and shown by a later read".into())
}

pub fn read(fixture: &Fixture<'_>) -> Result<String> {
    let endpoints = fixture.endpoints()?;
    Transfer::Read.check_each_size(&endpoints)?;

    let (requester, slots) = (&endpoints[0], full_queue(fixture));
    let at_once = || {
        let guarded_targets: Vec<_> =
            slots.iter().map(|&(_, _, target)| fixture.guard(target)).collect();
        for &(id, source, target) in &slots {
            fixture.fill(source);
            requester.post(
                id,
                Opcode::Read(fixture.remote(source)),
                &[target],
                SendFlags::Signalled,
            )?;
        }
        slots.iter().zip(&guarded_targets).try_for_each(|(&(id, source, _), guarded)| {
            requester.expect_success(id)?;
            fixture.expect_data(guarded, &fixture.read(source))
        })
    };
    at_once().during("a full queue of reads")?;
    Ok(format!("0 to 65,539 bytes, and {} at once", slots.len()))
}
