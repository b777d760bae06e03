//! What a profile shows to be slow. Each rule is one function, which states its threshold.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{
    Class, Profile, Rank, Site,
    units::{self, percent, plural},
};

/// The share of the job's time from which a cost is worth a finding.
const NOTABLE: f64 = 0.1;
/// Fewer events than this for each rank are no flood.
const MANY: u64 = 10_000;

/// One cause of lost time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// The rule that found it.
    pub kind: FindingKind,
    /// The part of the job's time that it concerns, as far as that is known.
    pub share: f64,
    /// What was found. It has names from the program, as they are.
    pub text: String,
    /// What to do about it, where the cause is certain.
    pub advice: Option<String>,
}

/// The rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    /// A few ranks cause most of a call's waiting.
    LateRank,
    /// A call waits long, but for no rank in particular.
    Waiting,
    /// Very many short messages.
    TinyMessages,
    /// Very many short reads or writes.
    TinyFileAccesses,
    /// A call is long because of the data that it moves.
    Moving,
    /// A pair uses TCP.
    Tcp,
    /// Ranks take turns on a processor.
    SharedCore,
    /// Sends waited for credit.
    NoCredit,
    /// Buffers were registered again and again.
    RegistrationMisses,
    /// A setting chose a collective's algorithm.
    ForcedAlgorithm,
}

/// The findings, the most important first. One that names a cause comes before one that does not.
pub fn findings(profile: &Profile) -> Vec<Finding> {
    let late = late_ranks(profile);
    let mut found: Vec<_> =
        profile.sites.iter().filter_map(|it| long_call(profile, it, &late)).collect();
    let blamed = found.iter().filter(|it| it.kind == FindingKind::LateRank).map(|it| it.share);
    // What is left for the other rules to explain.
    let rest = profile.share(profile.ranks.iter().map(|it| it.mpi).sum()) - blamed.sum::<f64>();
    let rules =
        [tcp, shared_core, tiny_messages, tiny_file_accesses, no_credit, registrations, forced];
    found.extend(rules.iter().filter_map(|rule| rule(profile, rest.max(0.0))));
    let is_vague = |it: &Finding| matches!(it.kind, FindingKind::Waiting | FindingKind::Moving);
    let order = |it: &Finding| (it.share < NOTABLE, is_vague(it));
    found.sort_by(|a, b| order(a).cmp(&order(b)).then(b.share.total_cmp(&a.share)));
    found
}

fn advise(kind: FindingKind, share: f64, text: String, advice: &str) -> Option<Finding> {
    Some(Finding { kind, share, text, advice: Some(advice.into()) })
}

fn outside_mpi(rank: &Rank) -> f64 {
    rank.seconds - rank.mpi + rank.file
}

/// The ranks that wait less than half as long as the mean, because they are busy elsewhere. In a tree
/// or a ring most ranks wait for a neighbour that waits itself, and these are where the chains end.
fn late_ranks(profile: &Profile) -> BTreeSet<u32> {
    let mean = |part: fn(&Rank) -> f64| {
        profile.ranks.iter().map(part).sum::<f64>() / profile.ranks.len() as f64
    };
    let (waiting, outside) = (mean(|it| it.waiting), mean(outside_mpi));
    let is_late = |it: &&Rank| {
        it.caused > 0.0 && it.waiting < waiting / 2.0 && outside_mpi(it) > outside + waiting / 4.0
    };
    profile.ranks.iter().filter(is_late).map(|it| it.rank).collect()
}

/// The ranks that cause the waiting at `site`, if some do.
fn culprits(
    profile: &Profile,
    site: &Site,
    is_collective: bool,
    late: &BTreeSet<u32>,
) -> Option<Vec<u32>> {
    let worst = site.waited_for.first()?.seconds;
    let direct: Vec<_> = site.waited_for.iter().filter(|it| it.seconds >= worst / 2.0).collect();
    let is_busy = |rank: u32| {
        // A rank that is copying a long message is not late.
        let least = site.cost.waiting / f64::from(site.cost.seconds.ranks.max(1)) / 2.0;
        profile.ranks.iter().any(|it| it.rank == rank && outside_mpi(it) >= least)
    };
    let is_concentrated = direct.len() <= profile.size as usize / 2
        && direct.iter().map(|it| it.seconds).sum::<f64>() > site.cost.waiting / 2.0
        && direct.iter().all(|it| is_busy(it.rank));
    let has_late = site.waited_for.iter().any(|it| late.contains(&it.rank));
    if is_concentrated && (late.is_empty() || direct.iter().all(|it| late.contains(&it.rank))) {
        return Some(direct.iter().map(|it| it.rank).collect());
    }
    (has_late || !late.is_empty() && (is_collective || is_concentrated))
        .then(|| late.iter().copied().collect())
}

/// A site with a notable share.
fn long_call(profile: &Profile, site: &Site, late: &BTreeSet<u32>) -> Option<Finding> {
    let Site { function, location, cost, .. } = site;
    let share = Some(profile.share(cost.seconds.total)).filter(|it| *it >= NOTABLE)?;
    let class = profile.functions.iter().find(|it| it.name == *function).map(|it| it.class);
    let part = cost.waiting.max(cost.moving()) / cost.seconds.total;
    let part = if part > 0.9 { "nearly all" } else { "most" };
    let (kind, cause) = if cost.waiting <= cost.moving() {
        let verb = if class == Some(Class::File) { "reading or writing" } else { "moving" };
        let what = match cost.bytes {
            0 => format!("the work of {}", plural(cost.calls, "call")),
            bytes => format!("{verb} {} in {}", units::bytes(bytes), plural(cost.calls, "call")),
        };
        (FindingKind::Moving, what)
    } else if let Some(ranks) = culprits(profile, site, class == Some(Class::Collective), late) {
        (FindingKind::LateRank, format!("waiting for {}", units::ranks(ranks)))
    } else {
        (FindingKind::Waiting, "waiting, for no rank in particular".into())
    };
    let text = format!(
        "{} of the time is in {function} at {location}, {part} of it {cause}",
        percent(share)
    );
    Some(Finding { kind, share, text, advice: None })
}

/// The calls of `class` with at most `bytes`, if they are many and most of those with a buffer: their
/// number and share, and the function with the most.
fn short_calls(profile: &Profile, class: Class, bytes: u64, many: u64) -> Option<(u64, f64, &str)> {
    let functions = || profile.functions.iter().filter(|it| it.class == class);
    let sizes = || functions().flat_map(|it| &it.sizes);
    let count = |sizes: &[crate::Size], most: u64| {
        sizes.iter().filter(|it| it.up_to <= most).fold(0, |sum, it| it.calls.saturating_add(sum))
    };
    let total = |most| functions().fold(0, |sum, it| count(&it.sizes, most).saturating_add(sum));
    let seconds = sizes().filter(|it| it.up_to <= bytes).map(|it| it.seconds).sum();
    let worst = functions()
        .max_by_key(|it| (count(&it.sizes, bytes), it.name.to_lowercase().contains("send")))?;
    let calls = total(bytes);
    (calls >= many * profile.ranks.len() as u64 && calls > total(u64::MAX) / 2)
        .then(|| (calls, profile.share(seconds), worst.name.as_str()))
}

fn longest_site(profile: &Profile, function: &str) -> String {
    let site = profile.sites.iter().find(|it| it.function == function);
    site.map_or(function.into(), |it| format!("{function} at {}", it.location))
}

/// Most sends and receives have at most 256 bytes, and each rank makes one every 20 µs or sooner.
fn tiny_messages(profile: &Profile, rest: f64) -> Option<Finding> {
    let (calls, _, worst) = short_calls(profile, Class::PointToPoint, 256, MANY)?;
    let is_message =
        |it: &&crate::Function| matches!(it.class, Class::PointToPoint | Class::Completion);
    let seconds = profile.functions.iter().filter(is_message).map(|it| it.cost.seconds.total).sum();
    let share = profile.share(seconds).min(rest);
    if share < NOTABLE || seconds / calls as f64 > 20e-6 {
        return None;
    }
    let text = format!(
        "{} of the time goes to tiny messages: {} sends and receives of at most 256 B, led by {}",
        percent(share),
        units::count(calls),
        longest_site(profile, worst)
    );
    advise(FindingKind::TinyMessages, share, text, "Send fewer and longer ones")
}

/// Most reads and writes have at most 4 KiB.
fn tiny_file_accesses(profile: &Profile, _: f64) -> Option<Finding> {
    let (calls, share, worst) =
        short_calls(profile, Class::File, 4096, MANY / 10).filter(|it| it.1 >= NOTABLE)?;
    let text = format!(
        "{} of the time goes to {} file accesses of at most 4 KiB, led by {}",
        percent(share),
        units::count(calls),
        longest_site(profile, worst)
    );
    advise(
        FindingKind::TinyFileAccesses,
        share,
        text,
        "Describe them with one view and one collective call",
    )
}

/// Any pair does. Its share is all that no late rank explains, since one slow pair holds up the rest.
fn tcp(profile: &Profile, rest: f64) -> Option<Finding> {
    let tcp = profile.peers.transports.iter().find(|it| it.name == "tcp")?;
    let [from, to] = tcp.busiest;
    let host = |rank| profile.ranks.iter().find(|it| it.rank == rank).map(|it| it.host);
    let text = format!(
        "ranks {} and {} talk over TCP{}: {} in {}",
        from.min(to),
        from.max(to),
        if tcp.pairs > 2 {
            format!(", one of {} that do", plural(tcp.pairs.div_ceil(2), "pair"))
        } else {
            String::new()
        },
        units::bytes(tcp.bytes),
        plural(tcp.messages, "message"),
    );
    let advice = match (profile.settings.contains_key("TWILL_TRANSPORTS"), host(from) == host(to)) {
        (true, _) => "TWILL_TRANSPORTS limits the choice; unset it",
        (false, true) => "They are on one host; twill doctor says why they share no memory",
        (false, false) => {
            "If the hosts have RDMA adapters, twill doctor says why those are not used"
        }
    };
    advise(FindingKind::Tcp, rest, text, advice)
}

/// Ranks with the same processors outnumber those, and were kept from running for a notable time.
fn shared_core(profile: &Profile, _: f64) -> Option<Finding> {
    let mut sharers = BTreeMap::<_, Vec<_>>::new();
    profile.ranks.iter().for_each(|it| sharers.entry((it.host, &it.cpus)).or_default().push(it));
    let count = |cpus: &str| {
        let range = |it: &str| {
            let (first, last) = it.split_once('-').unwrap_or((it, it));
            Some(usize::from(last.parse::<u16>().ok()?.checked_sub(first.parse().ok()?)?) + 1)
        };
        cpus.split(',').map(range).sum::<Option<usize>>()
    };
    sharers.retain(|(_, cpus), ranks| count(cpus).is_some_and(|it| it < ranks.len()));
    let preempted = |ranks: &[&Rank]| ranks.iter().map(|it| it.preempted).sum::<f64>();
    let share = profile.share(sharers.values().map(|it| preempted(it)).sum());
    let ((host, cpus), ranks) =
        sharers.iter().max_by(|a, b| preempted(a.1).total_cmp(&preempted(b.1)))?;
    let own = preempted(ranks) / ranks.iter().map(|it| it.seconds).sum::<f64>();
    let text = format!(
        "{} share processor{} {cpus} of {}, and were kept from running for {} of their time",
        units::ranks(ranks.iter().map(|it| it.rank)),
        if count(cpus) == Some(1) { "" } else { "s" },
        profile.hosts.get(*host as usize)?,
        percent(own),
    );
    // Others wait for them meanwhile.
    let advice = "Start fewer ranks there, or check the binding with --report-bindings";
    advise(FindingKind::SharedCore, share.max(own), text, advice).filter(|_| own >= NOTABLE)
}

/// The part of the messages that `counter` counts, if those are at least 100 and a hundredth.
fn frequent<'a>(profile: &'a Profile, counter: &str) -> Option<(&'a crate::Counter, f64)> {
    let messages: f64 = profile.peers.transports.iter().map(|it| it.messages as f64).sum();
    let counter = profile.counter(counter).filter(|it| it.total >= 100)?;
    Some((counter, (counter.total as f64 / messages).min(1.0))).filter(|it| it.1 >= 0.01)
}

fn no_credit(profile: &Profile, rest: f64) -> Option<Finding> {
    let (counter, part) = frequent(profile, "sends_without_credit")?;
    let text = format!(
        "{} waited for credit, most at rank {}, because their receivers held too many unexpected messages",
        plural(counter.total, "send"),
        counter.max_rank
    );
    advise(
        FindingKind::NoCredit,
        rest * part,
        text,
        "Post the receives earlier, or raise TWILL_UNEXPECTED_BUDGET",
    )
}

fn registrations(profile: &Profile, rest: f64) -> Option<Finding> {
    let (counter, part) = frequent(profile, "registration_misses")?;
    let text = format!(
        "memory was registered with an adapter {} times, most at rank {}",
        units::count(counter.total),
        counter.max_rank
    );
    advise(
        FindingKind::RegistrationMisses,
        rest * part,
        text,
        "Reuse the buffers, or take them from MPI_Alloc_mem",
    )
}

/// An algorithm that `TWILL_COLLECTIVES` names has run. Its share is that of its collective.
fn forced(profile: &Profile, _: f64) -> Option<Finding> {
    let pairs =
        profile.settings.get("TWILL_COLLECTIVES")?.split(',').filter_map(|it| it.split_once('='));
    let clean = |it: &str| it.trim().to_lowercase().replace('-', "_");
    let ran = pairs.map(|it| (clean(it.0), clean(it.1)));
    let ran = ran
        .filter(|(kind, algorithm)| profile.counter(&format!("{kind}_{algorithm}_runs")).is_some());
    let with_share = |(kind, algorithm): (String, String)| {
        let calls = profile.functions.iter().filter(|it| it.name.to_lowercase().contains(&kind));
        (profile.share(calls.map(|it| it.cost.seconds.total).sum()), kind, algorithm)
    };
    let (share, kind, algorithm) = ran.map(with_share).max_by(|a, b| a.0.total_cmp(&b.0))?;
    let text = format!(
        "TWILL_COLLECTIVES forces {algorithm} on {kind}, which has {} of the time",
        percent(share)
    );
    advise(FindingKind::ForcedAlgorithm, share, text, "Compare with a run in which it is unset")
}
