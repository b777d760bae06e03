//! The profile of a job: how a process [records](record) it, its format, its [`findings`] and its
//! [`summary`].

mod example;
mod findings;
pub mod interruption;
#[cfg(feature = "lines")]
mod lines;
mod model;
mod part;
pub mod record;
pub mod store;
mod summary;
mod timeline;
mod units;

pub use example::example;
pub use findings::{Finding, FindingKind, findings};
pub use model::{
    Cause, Cell, Class, Cost, Counter, FORMAT, Function, Location, Peers, Profile, Rank, Region,
    SCHEMA, Site, Size, Spread, Transport,
};
pub use part::Part;
pub use summary::{counters_table, summary};
pub use timeline::most_events;

impl Profile {
    /// The file's text. Beside the profile it has a header, and the findings for scripts to read.
    pub fn to_json(&self) -> String {
        #[derive(serde::Serialize)]
        struct File<'a> {
            format: &'a str,
            schema: u32,
            findings: Vec<Finding>,
            #[serde(flatten)]
            profile: &'a Profile,
        }
        let file = File { format: FORMAT, schema: SCHEMA, findings: findings(self), profile: self };
        json(&file)
    }
}

/// One line.
fn json(value: &impl serde::Serialize) -> String {
    let write = |bits: u32| {
        let mut text = vec![0; 1 << bits];
        let len = serde_json_core::to_slice(value, &mut text).ok()?;
        Some(String::from_utf8_lossy(&text[..len]).into_owned() + "\n")
    };
    (20..40).step_by(2).find_map(write).expect("it fails only for want of room")
}
