//! Which ports of two nodes reach each other, found by datagram as a job finds it.
//!
//! Both sides make the same calls in the same order, and one of them leads.

use std::{
    cmp::Reverse,
    fmt, thread,
    time::{Duration, Instant},
};

use twill_transport_verbs::device::{AddressHandle, GidKind, Opcode, QueuePairType};

use crate::{
    CheckError, During, Result, TestPort,
    endpoint::{GRH, SendFlags},
    fixture::Fixture,
    pattern::{Mismatch, Pattern},
    port::Address,
    require,
    speed::{Exchange, swap},
};

const QUEUE_KEY: u32 = 0x1234_5679;
const PROBE: usize = 8;
/// The datagrams of one attempt, of which one must arrive.
const COPIES: u32 = 4;
/// Each attempt waits for the port's timeout divided by one of these.
const WAITS: [u32; 3] = [1000, 100, 10];

/// One of this node's ports, and one of the other's.
pub struct PortPair {
    /// This node's.
    pub here: TestPort,
    there: Address,
}

/// The fastest pair of ports that carries datagrams both ways. `ports` are those that a job opens.
pub fn find(ports: &[TestPort], leads: bool, exchange: Exchange<'_>) -> Result<PortPair> {
    let own: Vec<_> = ports.iter().map(TestPort::address).collect();
    let others = exchange(bytemuck::cast_slice(&own))?;
    let others: Vec<Address> =
        others.chunks_exact(size_of::<Address>()).map(bytemuck::pod_read_unaligned).collect();
    let all = (0..own.len()).flat_map(|here| (0..others.len()).map(move |there| (here, there)));
    let mut order: Vec<_> = all.filter(|it| own[it.0].may_reach(&others[it.1])).collect();
    let list = |all: &[Address]| all.iter().map(Address::to_string).collect::<Vec<_>>().join(", ");
    let ends = format!("{} here and {} there", list(&own), list(&others));
    require!(
        !order.is_empty(),
        "no two ports have one kind of address and subnet, and one partition of which either is a \
         full member: {ends}; see TWILL_VERBS_PARTITION and TWILL_VERBS_GID_INDEX"
    );

    let rate = |&(here, there): &(usize, usize)| own[here].megabits.min(others[there].megabits);
    order.sort_by_key(|ends @ &(here, there)| {
        // An address on another RoCE subnet may take a second to refuse, so try the closest first.
        let differing = own[here].gid.ip().to_bits() ^ others[there].gid.ip().to_bits();
        let distance = (own[here].kind() == GidKind::RoceV2).then(|| differing.checked_ilog2());
        let (first, second) = if leads { (here, there) } else { (there, here) };
        (Reverse(rate(ends)), first, distance, second)
    });
    let mut one_way = "";
    for equals in order.chunk_by(|a, b| rate(a) == rate(b)) {
        for divisor in WAITS {
            for &(here, there) in equals {
                let pair = PortPair { here: ports[here].clone(), there: others[there] };
                match pair.attempt(PROBE, pair.here.timeout / divisor, exchange)? {
                    [true, true] => return Ok(pair),
                    [true, false] => one_way = " (they only arrive here)",
                    [false, true] => one_way = " (they only arrive there)",
                    [false, false] => {}
                }
            }
        }
    }
    Err(CheckError::Failed(format!(
        "no two ports exchange datagrams{one_way}: {ends}; check the cabling, and that the \
         switches carry this partition, service level and traffic class"
    )))
}

impl PortPair {
    /// Requires that datagrams as long as the MTU arrive too, and returns what was covered.
    pub fn check_datagrams(&self, exchange: Exchange<'_>) -> Result<String> {
        let len = self.here.port.mtu.min(self.there.mtu).bytes();
        for divisor in WAITS {
            if self.attempt(len, self.here.timeout / divisor, exchange)? == [true; 2] {
                return Ok(format!("{len} bytes each way, {self}"));
            }
        }
        Err(CheckError::Failed(format!(
            "datagrams of {PROBE} bytes arrive and those of {len} do not, {self}; check the \
             switches' MTU"
        )))
    }

    /// Returns whether a datagram of `len` bytes arrived here, and whether one did there.
    fn attempt(&self, len: usize, wait: Duration, exchange: Exchange<'_>) -> Result<[bool; 2]> {
        const SENT: u64 = 0;
        const RECEIVED: u64 = 1;
        let fixture = Fixture::new(&self.here, GRH + len)?;
        // On RoCE this fails if the address cannot be resolved.
        let route = AddressHandle::new(&fixture.domain, &self.here.route(&self.there)).ok();
        let endpoint = fixture.endpoint(|it| it.service = QueuePairType::Datagram(QUEUE_KEY))?;
        let (source, data) = (fixture.source(0, len), Pattern(len as u64).bytes(len));
        fixture.write(source, &data);
        endpoint.post_receive(RECEIVED, &[fixture.target(0, GRH + len)])?;
        let number = swap(endpoint.pair.number(), exchange)?;
        let mut sending = 0;
        if let Some(route) = &route {
            let send = Opcode::SendDatagram { route, number, key: QUEUE_KEY, solicited: false };
            sending = COPIES.min(fixture.depth());
            (0..sending)
                .try_for_each(|_| endpoint.post(SENT, send, &[source], SendFlags::Signalled))?;
        }
        // The wait starts once both sides have sent.
        exchange(&[])?;
        let (start, mut has_arrived) = (Instant::now(), false);
        while sending > 0 || !has_arrived {
            let is_late = start.elapsed() > wait;
            match endpoint.poll()? {
                Some(done) if done.id() == SENT => sending -= 1,
                Some(done) => has_arrived = done.outcome().is_ok(),
                None if is_late => break,
                None => thread::yield_now(),
            }
        }
        // Not `Corrupt`, after which the other side would go on alone.
        if has_arrived
            && let Some(wrong) = Mismatch::find(&data, &fixture.read(fixture.target(GRH, len)))
        {
            return Err(CheckError::Failed(wrong.to_string())).during("a datagram");
        }
        Ok([has_arrived, swap(u8::from(has_arrived), exchange)? != 0])
    }
}

impl fmt::Display for PortPair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { here, there } = self;
        let standby = if here.is_standby { " (a standby)" } else { "" };
        write!(f, "between {here}{standby} and {there}")?;
        match here.route(there).global {
            Some(global) => write!(f, ", in traffic class {}", global.traffic_class),
            None => Ok(()),
        }
    }
}
