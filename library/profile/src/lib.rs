//! The profile of a job: its format, its [`findings`] and its [`summary`].

mod example;
mod findings;
mod model;
mod summary;
mod units;

pub use example::example;
pub use findings::{Finding, FindingKind, findings};
pub use model::{
    Cause, Cell, Class, Cost, Counter, FORMAT, Function, Location, Peers, Profile, Rank, Region,
    SCHEMA, Site, Size, Spread, Transport,
};
pub use summary::summary;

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
        serde_json::to_string(&file).expect("every map has string keys") + "\n"
    }
}
