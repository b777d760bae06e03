//! Host lists such as `a,b:4`, from a command line or a spawn's `host` hint.

/// The most processes that one job of Twill's own launcher runs at a time.
pub const MAX_PROCESSES: u32 = twill_transport::ProcessName::MAX_WORLD_SIZE;

/// A host, and how many ranks it gets in each pass over the list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slots {
    /// Its name.
    pub host: String,
    /// The number of ranks.
    pub count: u32,
}

impl Slots {
    /// This machine, with a slot for each CPU that its affinity mask and cgroup quota allow.
    pub fn local() -> Self {
        let count = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
        Self { host: twill_transport::host_name(), count }
    }

    /// Whether `host` names this machine.
    pub fn is_local(host: &str) -> bool {
        let name = twill_transport::host_name();
        let short = name.split('.').next().unwrap_or_default();
        ["localhost", &name, short].iter().any(|local| local.eq_ignore_ascii_case(host))
    }

    /// Reads `host`, `host:4` or `[fe80::1]:4`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (host, count) = match text.rsplit_once(':') {
            Some((host, count)) if host.ends_with(']') || !host.contains(':') => {
                (host, Some(count))
            }
            _ => (text, None),
        };
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let address = host.split('%').next().unwrap_or_default();
        let valid = match host.contains(':') {
            true => address.parse::<std::net::Ipv6Addr>().is_ok(),
            false => host.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_'),
        };
        if !valid || !host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@:%".contains(c)) {
            return Err(format!("{text:?} is not a host; write HOST or HOST:SLOTS"));
        }
        Ok(Self { host: host.into(), count: count.map_or(Ok(1), Self::parse_count)? })
    }

    /// Reads a list such as `a,b:4`.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, String> {
        let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let hosts = entries.map(Self::parse).collect::<Result<Vec<_>, _>>()?;
        if hosts.is_empty() {
            Err(format!("{text:?} names no host"))
        } else {
            Ok(Self::merged(hosts))
        }
    }

    /// Reads a number of slots or processes.
    pub fn parse_count(text: &str) -> Result<u32, String> {
        let count = text.trim().parse().ok().filter(|count| (1..=MAX_PROCESSES).contains(count));
        count.ok_or_else(|| format!("{text:?} is not a whole number from 1 to {MAX_PROCESSES}"))
    }

    /// Adds the slots of a repeated name to its first entry.
    pub fn merged(hosts: Vec<Self>) -> Vec<Self> {
        let indices = crate::pmi::mapping::renumber(hosts.iter().map(|it| it.host.to_lowercase()));
        let mut merged: Vec<Self> = Vec::new();
        for (slots, index) in hosts.into_iter().zip(indices) {
            match merged.get_mut(index as usize) {
                Some(first) => first.count = first.count.saturating_add(slots.count),
                None => merged.push(slots),
            }
        }
        merged
    }
}
