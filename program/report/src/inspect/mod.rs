//! Inspects this machine.
//!
//! What Twill will use is found by opening each transport as a job would, so the two cannot disagree.

mod adapter;
mod advice;
mod cma;
mod machine;

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

use twill_transport::{
    Error, Identity, JobKey, Kind, ProcessName, WorldName,
    settings::{self, SettingError, Settings},
};
use twill_transport_verbs::{Options, Thresholds, device::Library, select::Survey};

use crate::{Node, Problem, Severity, Tuning};

/// The inputs of an inspection, which a test can replace to mock any machine.
pub struct Sources {
    /// Where `sys`, `proc` and `etc` are.
    pub root: PathBuf,
    /// The environment.
    pub variables: BTreeMap<String, String>,
    /// libibverbs, or why it cannot be loaded.
    pub library: Result<Library, String>,
    /// The bytes that the process may lock, if there is a limit.
    pub locked_memory: Option<u64>,
    /// The CPUs that it may run on.
    pub cpus: Vec<usize>,
    /// Whether it may copy from another process, if that could be tried.
    pub cross_memory_attach: Option<bool>,
}

impl Sources {
    /// Those of this process.
    pub fn system() -> Self {
        let Options { locked_memory, cpus, .. } = Options::new(&Settings::default());
        let text = |word: std::ffi::OsString| word.to_string_lossy().into_owned();
        Self {
            root: "/".into(),
            variables: env::vars_os().map(|(name, value)| (text(name), text(value))).collect(),
            cross_memory_attach: cma::works(),
            library: Library::load(),
            locked_memory,
            cpus,
        }
    }
}

impl Node {
    /// Inspects this machine. It opens each transport and closes it again, and sends nothing.
    pub fn inspect() -> Self {
        Self::inspect_with(&Sources::system())
    }

    /// Inspects the machine that `sources` describe.
    pub fn inspect_with(sources: &Sources) -> Self {
        let mut node = machine::describe(sources);
        let settings = node.check_settings();
        let allowed = settings.get(&settings::TRANSPORTS).unwrap_or(Kind::ALL.into());
        // This name is never published, and nothing is accepted before the transports close.
        let name = ProcessName::new(WorldName::random().unwrap_or(WorldName::from_bits(0)), 0);
        let identity = Identity { name, key: JobKey::random().unwrap_or(JobKey([0; 16])) };

        let wants_verbs = allowed.contains(&Kind::Verbs);
        let verbs = node.inspect_verbs(sources, &settings, wants_verbs.then_some(identity));
        let mut opens = |kind, open: fn(Identity, &Settings) -> Result<_, Error>| {
            let outcome = allowed.contains(&kind).then(|| open(identity, &settings));
            if let Some(Err(error)) = &outcome {
                node.note(Severity::Error, &error.to_string());
            }
            outcome.is_some_and(|outcome| outcome.is_ok()).then_some(kind)
        };
        let shm = opens(Kind::Shm, twill_transport_shm::open);
        let network = match verbs {
            true => Some(Kind::Verbs),
            false => opens(Kind::Tcp, twill_transport_tcp::open),
        };
        node.within_node = shm.or(network).map(|kind| kind.to_string());
        node.between_nodes = network.map(|kind| kind.to_string());
        let advice = advice::problems(&node, sources, &allowed);
        node.problems.extend(advice);
        node.problems.sort_by_key(|problem| problem.severity);
        node
    }

    /// Records a problem for each variable that a job would refuse, and returns the rest.
    fn check_settings(&mut self) -> Settings {
        let mut good = self.settings.clone();
        good.retain(|name, value| {
            let malformed =
                |why| (format!("no job will start with {why}"), "unset it, or correct it".into());
            let (found, remedy) = match Settings::from_vars([(name, &*value)]) {
                Ok(alone) => match twill::check_settings(&alone) {
                    Ok(()) => return true,
                    Err(error) => malformed(error.to_string()),
                },
                Err(SettingError::Unknown { name, closest }) => (
                    format!("{name} is not a Twill setting, so no job will start"),
                    format!("unset it, or correct it; the closest setting is {closest}"),
                ),
                Err(other) => malformed(other.to_string()),
            };
            self.problems.push(Problem { severity: Severity::Error, found, remedy });
            false
        });
        Settings::from_vars(good).unwrap_or_default()
    }

    /// Fills in the devices. Given an identity, it returns whether the transport opens.
    fn inspect_verbs(
        &mut self,
        sources: &Sources,
        settings: &Settings,
        identity: Option<Identity>,
    ) -> bool {
        let (locked_memory, cpus) = (sources.locked_memory, sources.cpus.clone());
        let options = Options { locked_memory, cpus, ..Options::new(settings) };
        let survey = sources.library.as_ref().ok().and_then(|it| Survey::take(it, &options).ok());
        self.devices = adapter::describe_all(&sources.root, survey.as_ref());
        let Some(identity) = identity else { return false };
        let (Ok(library), Some(survey)) = (&sources.library, &survey) else {
            let problem = self.devices.first().map(|it| advice::unusable_device(&it.name, sources));
            self.problems.extend(problem);
            return false;
        };

        let opened = twill_transport_verbs::open_with(library, identity, &options).map(drop);
        let faults = survey.ports.iter().filter_map(|port| port.verdict.as_ref().err());
        let faults: Vec<_> = faults.chain(&survey.problems).collect();
        let chosen = survey.choose();
        // A second port with no cable is common, and harmless.
        let severity = if chosen.is_ok() { Severity::Warning } else { Severity::Error };
        faults.iter().for_each(|fault| self.note(severity, fault));
        match &opened {
            Ok(()) => {
                for chosen in chosen.unwrap_or_default() {
                    adapter::mark_used(&mut self.devices, &chosen);
                }
                self.tuning = tuning(library, identity, &options, machine::cores(sources)).ok();
                let tuning = self.tuning.as_ref().filter(|_| options.registration_cache);
                self.problems.extend(tuning.and_then(advice::uncached));
            }
            Err(Error::Unusable { reason, .. }) => {
                if !faults.iter().any(|fault| reason.starts_with(*fault)) {
                    self.note(Severity::Error, reason);
                }
            }
            Err(other) => self.note(Severity::Error, &other.to_string()),
        }
        opened.is_ok()
    }

    /// Records a transport's error message, which has its remedy after a semicolon.
    fn note(&mut self, severity: Severity, message: &str) {
        let otherwise = "see the kernel's log (dmesg), and this user's limits (ulimit -a)";
        let (found, remedy) = message.split_once("; ").unwrap_or((message, otherwise));
        self.problems.push(Problem { severity, found: found.into(), remedy: remedy.into() });
    }
}

fn tuning(
    library: &Library,
    identity: Identity,
    options: &Options,
    cores: u32,
) -> Result<Tuning, Error> {
    let alone = twill_transport_verbs::tuning(library, identity, options)?;
    let Thresholds { get, uncached_get, pipelined, fragment, costs, megabits } = alone.thresholds;
    let crowded = Options { local_ranks: cores, costs: Some(costs), ..options.clone() };
    let crowded = twill_transport_verbs::tuning(library, identity, &crowded)?;
    let bytes = |length: usize| (length != usize::MAX).then_some(length as u64);
    Ok(Tuning {
        get_bytes: bytes(get),
        uncached_get_bytes: bytes(uncached_get),
        pipelined_bytes: bytes(pipelined),
        fragment_bytes: fragment as u64,
        megabits,
        registration_ns: costs.registration,
        registered_byte_ns: costs.registered_byte,
        copied_byte_ns: costs.copied_byte,
        uncached_because: alone.uncached_because,
        queue_pairs: alone.queue_pairs as u32,
        cores,
        queue_pairs_per_core: crowded.queue_pairs as u32,
    })
}

/// The text of a file, which is empty if it cannot be read.
fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).trim().into()
}

/// The names in a directory, with `mlx5_2` before `mlx5_10`.
fn entries(path: impl AsRef<Path>) -> Vec<String> {
    let found = fs::read_dir(path).into_iter().flatten().flatten();
    let mut names: Vec<String> = found.map(|it| it.file_name().to_string_lossy().into()).collect();
    names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    names
}
