//! The `TWILL_*` environment variables, all in one table so that a misspelt one is noticed.

mod description;
mod interface;
mod layout;

use std::{collections::BTreeMap, ffi::OsString};

use description::Value;
pub use description::{Description, Form, Scope};
pub use interface::InterfaceChoice;
pub use layout::{FakeLayout, FakePlace};
use tracing_subscriber::filter::{LevelFilter, Targets};

use crate::Kind;

/// A variable that Twill does not know, or whose value it cannot use.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingError {
    /// No setting has this name.
    #[error("{name} is not a Twill setting; the closest one is {closest}")]
    Unknown {
        /// The variable.
        name: String,
        /// The setting that it is most like.
        closest: &'static str,
    },
    /// The value is malformed or out of range.
    #[error("{name}={value:?}: {reason}")]
    Malformed {
        /// The variable.
        name: &'static str,
        /// Its value.
        value: String,
        /// What was expected.
        reason: String,
    },
}

/// One variable, and how its value is read.
pub struct Setting<T> {
    description: Description,
    parse: fn(&str) -> Result<T, String>,
}

/// A row may end with the fields `default` and `scope` of its [`Description`]. Tools show its
/// comment to users.
macro_rules! settings {
    ($(
        $(#[doc = $doc:literal])*
        $constant:ident: $type:ty = $parse:expr $(, $field:ident: $value:expr)*;
    )*) => {
        $(
            $(#[doc = $doc])*
            #[allow(clippy::needless_update, reason = "a row may give every field")]
            pub const $constant: Setting<$type> = Setting {
                description: Description {
                    name: concat!("TWILL_", stringify!($constant)),
                    meaning: concat!($($doc),*).trim_ascii(),
                    form: <$type>::FORM,
                    check: |text| ($constant.parse)(text).map(|value| value.number()),
                    $($field: $value,)*
                    ..Description::USUAL
                },
                parse: $parse,
            };
        )*

        /// Every setting.
        pub static ALL: &[Description] = &[$($constant.description),*];
    };
}

settings! {
    /// The transports that may be used.
    TRANSPORTS: Vec<Kind> = transports;
    /// The network interfaces that TCP may use, best first.
    TCP_INTERFACE: Vec<InterfaceChoice> = |value| value.split(',').map(str::parse).collect();
    /// Whether a job prints the transport that each pair of nodes uses.
    SHOW_TRANSPORTS: bool = switch;
    /// Whether `twill run` lets a job go on when a rank dies.
    FAULT_TOLERANT: bool = switch, scope: Scope::Launcher;
    /// How long a peer's machine may be silent, on any transport, before it counts as failed.
    PEER_TIMEOUT: std::time::Duration = peer_timeout, scope: Scope::World;
    /// The seconds of silence after which a fault-tolerant job treats a host as failed.
    HOST_TIMEOUT: u8 = |value| whole_number(value, 1, 255), scope: Scope::Launcher;
    /// How many agents the launcher, and each agent, connects to. With 32, two levels reach 1,056 hosts.
    LAUNCH_FANOUT: u32 = |value| whole_number(value, 1, 65_536), default: "32", scope: Scope::Launcher;
    /// Whether collectives' arguments are compared between ranks, and leftovers listed at the end.
    CHECK: bool = switch, scope: Scope::World;
    /// The file that a world writes its profile to.
    PROFILE: std::path::PathBuf = output_path, scope: Scope::World;
    /// The file that a world writes its longest calls to, in the Chrome trace format.
    TIMELINE: std::path::PathBuf = output_path, scope: Scope::World;
    /// Whether a world prints its profile's summary and counters at the end.
    STATS: bool = switch, scope: Scope::World;
    /// The `tracing` events to print on standard error.
    LOG: Targets = log_filter;
    /// Whether `twill run` ends a job that it has proved to be deadlocked.
    END_DEADLOCK: bool = switch, default: "on", scope: Scope::Launcher;
    /// Algorithms that collectives must use, as pairs of names. The engine checks the names.
    COLLECTIVES: Vec<(String, String)> = assignments, scope: Scope::World;
    /// Whether a reduction's bits depend only on its operands, and not on the layout or the length.
    REPRODUCIBLE: bool = switch, scope: Scope::World;
    /// Simulated nodes, NUMA domains and caches for the ranks, for tests.
    FAKE_LAYOUT: FakeLayout = str::parse, scope: Scope::World;
    /// The directory of published service names.
    NAME_DIR: std::path::PathBuf = absolute_path, scope: Scope::Launcher;
    /// Whether a process is a world of one, whatever launcher is above it.
    SINGLETON: bool = switch;
    /// The PMIx client library.
    PMIX_LIBRARY: String = |value| Ok(value.into());
    /// The memory that a process sets aside for messages that arrive before their receive.
    UNEXPECTED_BUDGET: u64 = |value| size(value, 0, 1 << 40);
    /// Whether a thread makes progress while the program is outside Twill.
    PROGRESS_THREAD: bool = on_or_off, default: "on";
    /// The most virtual communication interfaces that a process with threads opens.
    VCIS: u8 = |value| whole_number(value, 1, 64), default: "64";
    /// Whether large messages on one node may be copied directly between processes.
    SHM_SINGLE_COPY: bool = on_or_off, default: "on";
    /// Whether buffers that such copies use repeatedly may be moved to huge pages.
    SHM_HUGE_PAGES: bool = on_or_off, default: "on";
    /// Whether memory that is allocated for communication may be mapped by the node's other ranks.
    SHM_HEAP: bool = on_or_off, default: "on";
    /// The RDMA ports to use, each a device's name and perhaps a port's number.
    VERBS_PORTS: Vec<(String, Option<u8>)> = rdma_ports;
    /// The entry of the GID table to send from.
    VERBS_GID_INDEX: u8 = |value| whole_number(value, 0, 255);
    /// The service level of all verbs traffic.
    VERBS_SERVICE_LEVEL: u8 = |value| whole_number(value, 0, 15), default: "0";
    /// The traffic class of all verbs traffic that has a global route header.
    VERBS_TRAFFIC_CLASS: u8 = |value| whole_number(value, 0, 255);
    /// The partition of all verbs traffic, without the bit of membership.
    VERBS_PARTITION: u16 = partition;
    /// Whether registrations are cached, with `userfaultfd` to watch their pages.
    VERBS_REGISTRATION_CACHE: bool = on_or_off, default: "on";
    /// Whether the adapter may write the data of large messages in any order.
    VERBS_RELAXED_ORDERING: bool = on_or_off, default: "on";
    /// The most reliable connections of a process.
    VERBS_CONNECTIONS: u32 = |value| whole_number(value, 0, 1 << 16);
    /// The seconds within which a silent peer or link is reported as failed.
    VERBS_TIMEOUT: u8 = |value| whole_number(value, 1, 255);
    /// The memory of the shared receive queue.
    VERBS_RECEIVE_MEMORY: u64 = |value| size(value, 256 << 10, 1 << 30), default: "16M";
}

/// The checked settings of one process.
#[derive(Clone, Debug, Default)]
pub struct Settings(BTreeMap<&'static str, String>);

impl Settings {
    /// Reads this process's environment, with what has [overridden](Description::set_for_process) it.
    pub fn from_env() -> Result<Self, SettingError> {
        Self::from_vars(std::env::vars_os().chain(description::overrides()))
    }

    /// Checks the `TWILL_*` names among `vars`. An empty value counts as unset.
    pub fn from_vars(
        vars: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<Self, SettingError> {
        let mut values = BTreeMap::new();
        for (name, value) in vars {
            let name: OsString = name.into();
            if !name.as_encoded_bytes().starts_with(b"TWILL_") {
                continue;
            }
            let &Description { name, check, .. } = lookup(&name.to_string_lossy())?;
            let value = value.into().to_string_lossy().trim().to_owned();
            if value.is_empty() {
                values.remove(name);
                continue;
            }
            match check(&value) {
                Ok(_) => values.insert(name, value),
                Err(reason) => return Err(SettingError::Malformed { name, value, reason }),
            };
        }
        Ok(Self(values))
    }

    /// These settings, with `setting` at `value`. One that is malformed counts as unset.
    pub fn with<T>(mut self, setting: &Setting<T>, value: &str) -> Self {
        self.0.insert(setting.description.name, value.into());
        self
    }

    /// The value of `setting`, if it is set.
    pub fn get<T>(&self, setting: &Setting<T>) -> Option<T> {
        (setting.parse)(self.0.get(setting.description.name)?).ok()
    }

    /// The value of a setting that has a default. A switch that names none is off.
    pub fn value<T: Default>(&self, setting: &Setting<T>) -> T {
        let default = || (setting.parse)(setting.description.default).unwrap_or_default();
        self.get(setting).unwrap_or_else(default)
    }

    /// The value of `setting` as it was written, or else its default.
    pub fn text(&self, setting: &Description) -> &str {
        self.0.get(setting.name).map_or(setting.default, String::as_str)
    }
}

/// The name of every setting.
pub fn names() -> impl Iterator<Item = &'static str> {
    ALL.iter().map(|setting| setting.name)
}

fn lookup(name: &str) -> Result<&'static Description, SettingError> {
    ALL.iter().find(|setting| setting.name == name).ok_or_else(|| {
        let upper = name.to_uppercase();
        let closest = names().min_by_key(|known| strsim::damerau_levenshtein(known, &upper));
        SettingError::Unknown { name: name.into(), closest: closest.unwrap_or_default() }
    })
}

/// `Targets` reads any bare word as a target and `1` as `error`, so both would silently print nothing.
fn log_filter(value: &str) -> Result<Targets, String> {
    let items: Vec<_> = value.split(',').map(str::trim).collect();
    let is_clear = |item: &&str| {
        let is_level = item.starts_with(char::is_alphabetic) && item.parse::<LevelFilter>().is_ok();
        is_level || item.contains('=') || item.starts_with("twill")
    };
    items.join(",").parse().ok().filter(|_| items.iter().all(is_clear)).ok_or_else(|| {
        "expected a level (off, error, warn, info, debug or trace) or TARGET=LEVEL pairs, such as \
         twill_transport_verbs=debug"
            .into()
    })
}

/// A relative path is taken from the current directory.
fn output_path(value: &str) -> Result<std::path::PathBuf, String> {
    std::path::absolute(value).map_err(|error| error.to_string())
}

fn absolute_path(value: &str) -> Result<std::path::PathBuf, String> {
    value.starts_with('/').then(|| value.into()).ok_or_else(|| "expected an absolute path".into())
}

/// Linux gives up on unacknowledged TCP data after about 15 minutes, whatever is set here.
fn peer_timeout(value: &str) -> Result<std::time::Duration, String> {
    let seconds = value.parse().ok().filter(|seconds| (5..=900).contains(seconds));
    seconds.map(std::time::Duration::from_secs).ok_or_else(|| "expected 5 to 900 seconds".into())
}

fn switch(value: &str) -> Result<bool, String> {
    match value.to_ascii_lowercase().as_str() {
        "1" | "on" | "yes" | "true" => Ok(true),
        "0" | "off" | "no" | "false" => Ok(false),
        _ => Err("expected 1 or 0".into()),
    }
}

fn transports(value: &str) -> Result<Vec<Kind>, String> {
    let choices = [Kind::Shm, Kind::Verbs, Kind::Tcp];
    let named = |word: &str| {
        let word = word.trim();
        let found = choices.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(word));
        found.ok_or_else(|| format!("{word:?} is no transport; list some of shm,verbs,tcp"))
    };
    value.split(',').map(named).collect()
}

fn on_or_off(value: &str) -> Result<bool, String> {
    switch(value).map_err(|_| "expected on or off".into())
}

fn assignments(value: &str) -> Result<Vec<(String, String)>, String> {
    let word = |word: &str| word.trim().to_ascii_lowercase();
    let pair = |item: &str| item.split_once('=').map(|(left, right)| (word(left), word(right)));
    let pairs: Option<_> = value.split(',').map(pair).collect();
    pairs.ok_or_else(|| "expected pairs such as allreduce=ring,bcast=tree".into())
}

fn rdma_ports(value: &str) -> Result<Vec<(String, Option<u8>)>, String> {
    let port = |word: &str| match word.split_once([':', '/']) {
        None if !word.is_empty() => Ok((word.to_owned(), None)),
        Some((device, port)) if !device.is_empty() => {
            Ok((device.into(), Some(whole_number(port, 1, 255)?)))
        }
        _ => Err("expected devices or ports, such as mlx5_0:1,mlx5_1".to_owned()),
    };
    value.split(',').map(str::trim).map(port).collect()
}

/// Partition keys are always written in hexadecimal, with or without `0x`.
fn partition(value: &str) -> Result<u16, String> {
    let key = u16::from_str_radix(value.to_ascii_lowercase().trim_start_matches("0x"), 16);
    let partition = key.ok().map(|key| key & 0x7fff).filter(|&partition| partition != 0);
    partition.ok_or_else(|| "expected a partition key in hexadecimal, such as 0x8001".into())
}

fn whole_number<T>(value: &str, least: T, most: T) -> Result<T, String>
where
    T: std::str::FromStr + PartialOrd + std::fmt::Display + Copy,
{
    let number = value.parse().ok().filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| format!("expected a whole number from {least} to {most}, not {value:?}"))
}

/// Reads a number of bytes such as `4096`, `64K`, `16MiB` or `1 GB`. Units are powers of 1,024.
pub fn size(value: &str, least: u64, most: u64) -> Result<u64, String> {
    let (digits, unit) = value.split_at(value.bytes().take_while(u8::is_ascii_digit).count());
    let shift = match unit.trim().to_ascii_lowercase().as_str() {
        _ if digits.is_empty() => None,
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        _ => None,
    };
    let shift = shift.ok_or("expected a whole number of bytes, such as 4096, 64K, 16M or 1G")?;
    let bytes = digits.parse::<u64>().ok().and_then(|number| number.checked_mul(1 << shift));
    let bytes = bytes.filter(|bytes| (least..=most).contains(bytes));
    bytes.ok_or_else(|| format!("expected between {least} and {most} bytes"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, value: &str) -> Result<Settings, SettingError> {
        Settings::from_vars([("PATH", "/bin"), (name, value)])
    }

    #[test]
    fn a_misspelt_name_gets_the_closest_setting() {
        let error = read("TWILL_TRANSPORT", "shm").unwrap_err().to_string();
        assert!(error.ends_with("the closest one is TWILL_TRANSPORTS"), "{error}");
    }

    #[test]
    fn a_malformed_value_is_quoted_with_the_choices() {
        let error = read("TWILL_TRANSPORTS", "shm,ib").unwrap_err().to_string();
        assert!(error.contains("\"ib\"") && error.contains("shm,verbs,tcp"), "{error}");
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        let settings = read("TWILL_TRANSPORTS", " TCP, shm ").unwrap();
        assert_eq!(settings.get(&TRANSPORTS), Some(vec![Kind::Tcp, Kind::Shm]));
        assert_eq!(read("TWILL_TRANSPORTS", "").unwrap().get(&TRANSPORTS), None);
        assert_eq!(size("16 MiB", 0, u64::MAX), Ok(16 << 20));
    }

    #[test]
    fn a_default_is_valid_and_yields_to_a_value_that_is_set() {
        for setting in ALL.iter().filter(|it| !it.default.is_empty()) {
            assert!((setting.check)(setting.default).is_ok(), "{}", setting.name);
        }
        let settings = read("TWILL_SHM_HEAP", "off").unwrap();
        assert!(!settings.value(&SHM_HEAP) && settings.value(&SHM_HUGE_PAGES));
        assert!(!settings.value(&CHECK));
    }

    #[test]
    fn sizes_that_are_malformed_or_out_of_range_are_refused() {
        for value in ["M", "-1", "1.5G", "12 parsecs", "99999999999999999999", "2G", "0"] {
            assert!(size(value, 1, 1 << 30).is_err(), "{value}");
        }
    }
}
