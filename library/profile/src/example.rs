//! A made-up profile of any size, for the tests of whatever shows one.

use std::collections::BTreeMap;

use crate::*;

const SECONDS: f64 = 20.0;
const STEPS: u64 = 4000;
const HALO: u64 = 64 << 10;
const RANKS_PER_HOST: u32 = 64;

/// A halo exchange on a ring, with an allreduce in each step and a checkpoint at the end. If a rank is
/// `late`, the others wait for it in the allreduce.
pub fn example(size: u32, late: Option<u32>) -> Profile {
    let mut random = 1_u64;
    let mut noise = move || {
        random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        0.9 + 0.2 * (random >> 40) as f64 / f64::from(1 << 24)
    };
    // Name, class, line, calls, bytes of a call, and the seconds of moving and of waiting.
    let calls = [
        ("MPI_Allreduce", Class::Collective, 88, STEPS, Some(8), 0.1, 0.2),
        ("MPI_Waitall", Class::Completion, 61, STEPS, None, 0.7, 0.2),
        ("MPI_File_write_at_all", Class::File, 130, 1, Some(256 << 20), 0.4, 0.05),
        ("MPI_Isend", Class::PointToPoint, 58, 2 * STEPS, Some(HALO), 0.05, 0.0),
        ("MPI_Irecv", Class::PointToPoint, 55, 2 * STEPS, Some(HALO), 0.002, 0.0),
    ];
    let mut profile = Profile {
        version: env!("CARGO_PKG_VERSION").into(),
        command: vec!["./solver".into(), "--steps=4000".into()],
        started: 1_800_000_000,
        size,
        hosts: (0..size.div_ceil(RANKS_PER_HOST)).map(|it| format!("node{it:03}")).collect(),
        ..Profile::default()
    };
    let mut costs = vec![Cost::default(); calls.len()];
    let mut solve = Region { name: "solve".into(), entries: size.into(), ..Region::default() };
    let mut caused = 0.0;
    for rank in 0..size {
        let (host, cpus) = (rank / RANKS_PER_HOST, (rank % RANKS_PER_HOST).to_string());
        let (seconds, sent) = (SECONDS, 2 * STEPS * HALO);
        let mut row = Rank { rank, host, cpus, threads: 1, seconds, sent, ..Rank::default() };
        row.peers = (size - 1).min(2);
        for (at, &(_, class, _, calls, bytes, moving, waiting)) in calls.iter().enumerate() {
            let delay = if at == 0 && late.is_some_and(|it| it != rank) { 8.0 } else { 0.0 };
            let (moving, delay) = (moving * noise(), delay * noise());
            let (waiting, bytes) = (waiting * noise() + delay, calls * bytes.unwrap_or(0));
            let cost = Cost { calls, bytes, seconds: Spread::of(rank, moving + waiting), waiting };
            costs[at].merge(&cost);
            caused += delay;
            row.calls += calls;
            row.mpi += moving + waiting;
            row.waiting += waiting;
            row.file += if class == Class::File { moving } else { 0.0 };
        }
        let seconds = Spread::of(rank, row.mpi - row.file);
        solve.seconds.merge(&Spread::of(rank, SECONDS - 1.0));
        solve.mpi.merge(&Cost { calls: row.calls - 1, bytes: sent, seconds, waiting: row.waiting });
        profile.ranks.push(row);
    }
    for (&(name, class, line, _, bytes, ..), cost) in calls.iter().zip(costs) {
        let size = |up_to| Size { up_to, calls: cost.calls, seconds: cost.seconds.total };
        let sizes = bytes.map(size).into_iter().collect();
        profile.functions.push(Function { name: name.into(), class, cost: cost.clone(), sizes });
        let location = Location {
            object: Some("/opt/solver".into()),
            address: Some(0x2000 + 16 * u64::from(line)),
            caller: Some("solve".into()),
            file: Some("/opt/solver.c".into()),
            line: Some(line),
        };
        profile.sites.push(Site { function: name.into(), location, cost, waited_for: Vec::new() });
    }
    if let Some(rank) = late {
        profile.ranks[rank as usize].caused = caused;
        profile.sites[0].waited_for.push(Cause { rank, seconds: caused });
    }
    profile.functions.sort_by(|a, b| b.cost.seconds.total.total_cmp(&a.cost.seconds.total));
    profile.sites.sort_by(|a, b| b.cost.seconds.total.total_cmp(&a.cost.seconds.total));
    profile.regions.push(solve);
    profile.peers = ring(size);
    for it in &profile.peers.transports {
        let name = format!("{}_rendezvous_messages", it.name);
        profile.counters.push(Counter { name, total: it.messages, max: 2 * STEPS, max_rank: 0 });
    }
    profile
}

fn ring(size: u32) -> Peers {
    let bin = Peers::bin_for(size);
    let (mut cells, mut transports) = (BTreeMap::new(), BTreeMap::new());
    for (from, to) in (0..size).flat_map(|it| [1, size - 1].map(|by| (it, (it + by) % size))) {
        let name = if from / RANKS_PER_HOST == to / RANKS_PER_HOST { "shm" } else { "verbs" };
        *cells.entry((from - from % bin, to - to % bin, name)).or_insert(0) += STEPS;
        transports.entry(name).or_insert((0, [from, to])).0 += 1;
    }
    let cell = |((from, to, name), messages): ((_, _, &str), u64)| Cell {
        from,
        to,
        transport: name.into(),
        messages,
        bytes: messages * HALO,
    };
    let transport = |(name, (pairs, busiest)): (&str, (u64, _))| {
        let messages = pairs * STEPS;
        Transport { name: name.into(), pairs, messages, bytes: messages * HALO, busiest }
    };
    let transports = transports.into_iter().map(transport).collect();
    Peers { bin, cells: cells.into_iter().map(cell).collect(), transports }
}
