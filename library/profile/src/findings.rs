//! What a profile shows to be slow. Each rule is one function, which states its threshold.

use serde::{Deserialize, Serialize};

use crate::{
    Class, Profile, Site,
    units::{self, percent},
};

/// The share of the job's time from which a cost is worth a finding.
const NOTABLE: f64 = 0.1;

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

/// The findings, the most important first.
pub fn findings(profile: &Profile) -> Vec<Finding> {
    let mut found: Vec<_> = profile.sites.iter().filter_map(|it| long_call(profile, it)).collect();
    found.sort_by(|a, b| b.share.total_cmp(&a.share));
    found
}

fn long_call(profile: &Profile, site: &Site) -> Option<Finding> {
    let Site { function, location, cost, waited_for } = site;
    let share = Some(profile.share(cost.seconds.total)).filter(|it| *it >= NOTABLE)?;
    let class = profile.functions.iter().find(|it| it.name == *function).map(|it| it.class);
    let caused: f64 = waited_for.iter().map(|it| it.seconds).sum();
    let (kind, cause) = if caused > cost.seconds.total / 2.0 {
        let late = units::ranks(waited_for.iter().map(|it| it.rank));
        (FindingKind::LateRank, format!("most of it waiting for {late}"))
    } else if cost.waiting > cost.moving() {
        (FindingKind::Waiting, "most of it waiting, for no rank in particular".into())
    } else {
        let verb = if class == Some(Class::File) { "reading or writing" } else { "moving" };
        (FindingKind::Moving, format!("most of it {verb} {}", units::bytes(cost.bytes)))
    };
    let text = format!("{} of the time is in {function} at {location}, {cause}", percent(share));
    Some(Finding { kind, share, text, advice: None })
}
