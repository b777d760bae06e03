//! From the command line to a job.

use std::{
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    mem,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use twill_launcher::{
    Inherits, Job, Launch, MAX_PROCESSES, Mapping, Plan, Program, Slots,
    remote::{Access, Starter},
    scheduler::hostlist,
};
use twill_transport::settings::{FAULT_TOLERANT, Settings};

use super::{
    access::AccessOptions,
    flags::{self, Flag, Forward, Pin, Place},
    hostfile::{self, HostFile},
    pinning::Pinning,
    placement::{DISAGREEMENT, MapBy, Placement, Source, count},
    streams::Streams,
    syntax::{self, Given, Syntax, assignment},
    text, usage,
    variables::{self, Variables},
};
use crate::units;

pub enum Invocation {
    /// With the options that were ignored, since they only tune another library.
    Run(Box<Job>, Vec<String>),
    Print(String),
}

/// What the options say about one program, or by default about all.
#[derive(Default)]
struct Section {
    launch: Launch,
    count: Option<u32>,
    hosts: Vec<Slots>,
    /// Which variables go to other hosts, with a list of names.
    forward: Option<(Forward, OsString)>,
}

#[derive(Default)]
struct Options {
    /// The launcher's own.
    variables: Variables,
    sections: Vec<Section>,
    defaults: Section,
    hosts: HostFile,
    per_node: Option<u32>,
    timeout: Option<Duration>,
    plan: Plan,
    placement: Placement,
    pinning: Pinning,
    streams: Streams,
    access: AccessOptions,
    ignored: Vec<String>,
}

/// `variables` is the launcher's environment.
pub fn parse(words: &[OsString], variables: Variables) -> Result<Invocation> {
    let sections = match syntax::parse(words)? {
        Syntax::Sections(sections) => sections,
        Syntax::Request(Flag::Help) => return Ok(Invocation::Print(usage::help())),
        Syntax::Request(_) => {
            return Ok(Invocation::Print(format!("twill {}\n", env!("CARGO_PKG_VERSION"))));
        }
    };
    let (mut options, mut flags) = (Options { variables, ..Options::default() }, Vec::new());
    // The first value of each of these that a program has.
    let mut policies: Vec<(Flag, usize, OsString)> = Vec::new();
    let mut host_lists = Vec::new();
    for (index, syntax::Section { options: given, program, arguments }) in
        sections.into_iter().enumerate()
    {
        let launch = Launch { program, arguments, ..Launch::default() };
        options.sections.push(Section { launch, ..Section::default() });
        options.placement.source = Source::Program(index);
        let mut given: Vec<_> = given.into_iter().map(variables::translate).collect();
        drop_repeated_hosts(&mut given, &mut host_lists)?;
        for given in given {
            if matches!(given.flag, Flag::PerNode | Flag::Place(Place::BindTo | Place::CpuSet)) {
                policies.retain(|it| it.0 != given.flag || it.1 != index && it.2 != given.value);
                let differs = policies.iter().any(|it| it.0 == given.flag);
                ensure!(!differs, "{}: {DISAGREEMENT}", given.source);
                policies.push((given.flag, index, given.value.clone()));
            }
            flags.extend((!flags.contains(&given.flag)).then_some(given.flag));
            options.take(&given, true).with_context(|| given.source.clone())?;
        }
    }
    options.placement.source = Source::Variable;
    let has_cpus = options.placement.binds()
        || flags.contains(&Flag::Place(Place::MapBy)) && options.placement.maps_within_hosts();
    for given in options.options_in_variables()? {
        let is_pinning = matches!(given.flag, Flag::Pin(pin) if pin != Pin::Exclude);
        if is_pinning && has_cpus {
            continue;
        }
        if !flags.iter().any(|&flag| variables::overrides(flag, given.flag)) {
            options.take(&given, false).with_context(|| given.source.clone())?;
        }
    }
    let ignored = mem::take(&mut options.ignored);
    options.into_job().map(|job| Invocation::Run(Box::new(job), ignored))
}

/// Only one program's options list the job's hosts: `first`. Another's may repeat them.
fn drop_repeated_hosts(options: &mut Vec<Given>, first: &mut Vec<(Flag, OsString)>) -> Result<()> {
    let lists_hosts =
        |it: &Given| matches!(it.flag, Flag::Hosts | Flag::HostRanges | Flag::Hostfile);
    let own = options.iter().filter(|it| lists_hosts(it)).map(|it| (it.flag, it.value.clone()));
    if first.is_empty() {
        first.extend(own);
    } else if let Some(Given { source, .. }) = options.iter().find(|it| lists_hosts(it)) {
        ensure!(
            own.eq(first.iter().cloned()),
            "{source}: {DISAGREEMENT}; give a program its own hosts with -host"
        );
        options.retain(|it| !lists_hosts(it));
    }
    Ok(())
}

/// The entries of a list of hosts. They are not merged, for `--map-by seq`.
fn host_entries(text: &str) -> Result<impl Iterator<Item = Slots>> {
    Slots::parse_list(text).map_err(|reason| anyhow!(reason))?;
    Ok(text.split(',').filter_map(|entry| Slots::parse(entry.trim()).ok()))
}

impl Options {
    /// Other launchers' variables count when an option sets them, too.
    fn options_in_variables(&self) -> Result<Vec<Given>> {
        let of = |section: &Section| {
            let set =
                [&self.defaults, section].into_iter().flat_map(|it| it.launch.environment.clone());
            variables::options_in(&self.variables.clone().into_iter().chain(set).collect())
        };
        let first = of(&self.sections[0]);
        for other in self.sections.iter().skip(1).map(of) {
            let is_missing = |it: &&Given| !first.contains(it) || !other.contains(it);
            if let Some(Given { source, .. }) = first.iter().chain(&other).find(is_missing) {
                bail!("{source}: it holds for the whole job, and the programs do not agree on it");
            }
        }
        Ok(first)
    }

    fn take(&mut self, given: &Given, is_on_command_line: bool) -> Result<()> {
        let (text, value) = (&*given.text(), &given.value);
        let variable = || (given.name.clone(), value.clone());
        let (own, all) =
            (self.sections.last_mut().expect("there is a program"), &mut self.defaults);
        match given.flag {
            Flag::Count => own.count = Some(count(text)?),
            Flag::Env => own.launch.environment.push(variable()),
            Flag::Directory => own.launch.directory = value.clone(),
            Flag::Path => own.launch.search = Some(value.clone()),
            Flag::Host => own.hosts.extend(host_entries(text)?),
            Flag::Forward(forward) => own.forward = Some((forward, value.clone())),
            Flag::GlobalEnv => all.launch.environment.push(variable()),
            Flag::GlobalDirectory => all.launch.directory = value.clone(),
            Flag::GlobalPath => all.launch.search = Some(value.clone()),
            Flag::GlobalForward(forward) => all.forward = Some((forward, value.clone())),
            Flag::Export => self.export(value)?,
            Flag::ExportList => {
                let earlier = all.launch.environment.len();
                text.split_terminator(';').try_for_each(|it| self.export(it.as_ref()))?;
                if !is_on_command_line {
                    // The last value of a name counts, and that must be an option's.
                    self.defaults.launch.environment.rotate_left(earlier);
                }
            }
            flags::FAULT_TOLERANT if matches!(text, "ulfm" | "mpi") => {
                all.launch.environment.push(("TWILL_FAULT_TOLERANT".into(), "1".into()))
            }
            // Twill's own variable has the last word.
            Flag::Setting(name)
                if !is_on_command_line && self.variables.contains_key(OsStr::new(name)) => {}
            Flag::Setting(name) if !is_on_command_line => {
                all.launch.environment.insert(0, (name.into(), value.clone()))
            }
            // The ranks may start in another directory.
            Flag::Setting(name @ ("TWILL_PROFILE" | "TWILL_TIMELINE")) => {
                let path = std::path::absolute(value)
                    .with_context(|| format!("{text:?} is no file's name"))?;
                all.launch.environment.push((name.into(), path.into()))
            }
            Flag::Setting(name) => all.launch.environment.push((name.into(), value.clone())),
            Flag::Hosts => self.hosts.entries.extend(host_entries(text)?),
            Flag::HostRanges => {
                let names = hostlist::expand(text).map_err(|reason| anyhow!(reason))?;
                let entries =
                    names.iter().map(|name| Slots::parse(name).map_err(|reason| anyhow!(reason)));
                self.hosts.entries.extend(entries.collect::<Result<Vec<_>>>()?);
            }
            Flag::Hostfile => {
                let file = hostfile::read(value.as_ref())?;
                self.ignored.extend(file.has_interfaces.then(|| format!("ifhn= in {text}")));
                self.hosts.append(file);
            }
            Flag::PerNode if text == "allcores" => {
                self.placement.take(Place::MapBy, "ppr:1:core")?
            }
            Flag::PerNode if text == "all" => {
                self.placement.take(Place::MapBy, "ppr:1:hwthread")?
            }
            Flag::PerNode => self.per_node = Some(count(text)?),
            Flag::NoLocal => self.placement.avoids_this_host = true,
            Flag::Place(Place::BindTo) if text.contains('=') => self.pinning.take_all(text)?,
            Flag::Place(place) => self.placement.take(place, text)?,
            Flag::Pin(pin) => self.pinning.take(pin, text)?,
            Flag::Io(io) => self.streams.take(io, value)?,
            Flag::Rsh => self.access.set_shell(text, is_on_command_line)?,
            Flag::RshArguments => self.access.add_shell_arguments(text)?,
            Flag::Launcher => self.access.set_launcher(text, is_on_command_line)?,
            Flag::Scheduler => self.access.set_scheduler(text)?,
            Flag::Prefix if self.access.set_prefix(value.as_ref())? => {}
            // Hydra takes these for no limit.
            Flag::Timeout if !is_on_command_line && matches!(text, "0" | "-1") => {}
            Flag::Timeout => self.timeout = Some(time_limit(text)?),
            Flag::ShowBindings => self.plan.show_bindings = true,
            Flag::DryRun => (self.plan.show_bindings, self.plan.is_dry_run) = (true, true),
            Flag::TuningFile => {
                let text = text::read(value.as_ref()).unwrap_or_default();
                let matters = |word: &str| {
                    word == "-x"
                        || ["rmaps", "hwloc_", "env_list"].iter().any(|it| word.contains(it))
                };
                ensure!(
                    !text.split_whitespace().any(matters),
                    "it sets variables or places ranks; give those as options"
                );
                self.ignored.push(given.source.clone());
            }
            Flag::Tuning | Flag::Prefix => self.ignored.push(given.source.clone()),
            Flag::Refused(instead) => bail!("Twill cannot honour it; {instead}"),
            Flag::NoOp | Flag::Mca | Flag::ConfigFile | Flag::Help | Flag::Version => {}
        }
        Ok(())
    }

    /// Takes `NAME=VALUE`, `NAME` or `PREFIX*`. A variable that is not set here is not set there.
    fn export(&mut self, word: &OsStr) -> Result<()> {
        let environment = &mut self.defaults.launch.environment;
        match assignment(word)? {
            (name, Some(value)) => environment.push((name.into(), value.into())),
            (name, None) => {
                let prefix = name.as_bytes().strip_suffix(b"*");
                let is_meant = |it: &OsString| {
                    prefix.map_or(it == name, |start| it.as_bytes().starts_with(start))
                };
                environment
                    .extend(self.variables.clone().into_iter().filter(|(it, _)| is_meant(it)));
            }
        }
        Ok(())
    }

    fn into_job(mut self) -> Result<Job> {
        let access = self.take_access()?;
        let is_alone = self.sections.len() == 1;
        let allocated = access.allocation.as_ref().map(|allocation| &allocation.hosts);
        let mut entries = mem::take(&mut self.hosts.entries);
        if entries.is_empty() && is_alone {
            entries = mem::take(&mut self.sections[0].hosts);
        }
        let mut is_listed = !entries.is_empty() || allocated.is_some();
        if entries.is_empty() {
            entries = allocated.cloned().unwrap_or_else(|| vec![Slots::local()]);
        }
        if self.placement.avoids_this_host {
            let own = self
                .sections
                .iter_mut()
                .map(|section| &mut section.hosts)
                .filter(|it| !it.is_empty());
            for hosts in own.chain([&mut entries]) {
                hosts.retain(|slots| !access.is_this_machine(&slots.host));
                ensure!(!hosts.is_empty(), "--nolocal leaves no host to run on");
            }
        }
        if let Some(MapBy::PerNode(count)) = self.placement.mapping {
            self.per_node = Some(count);
        }
        is_listed |= self.per_node.is_some();
        let mut programs = self.take_programs()?;
        let Self { mut plan, mut placement, per_node, variables, .. } = self;
        plan.has_fixed_slots = per_node.is_some();
        plan.allocation =
            access.allocation.clone().filter(|_| matches!(access.starter, Starter::Scheduler(_)));
        for slots in programs.iter_mut().flat_map(|it| &mut it.hosts).chain(&mut entries) {
            slots.host = plan.name_of(&slots.host).into();
        }
        let resize = |hosts: Vec<Slots>| -> Vec<Slots> {
            let resize = |slots: Slots| Slots { count: per_node.unwrap_or(slots.count), ..slots };
            Slots::merged(hosts).into_iter().map(resize).collect()
        };
        plan.threads =
            programs.iter().map(|program| threads(program, &variables)).max().unwrap_or(0);
        plan.largest_share =
            access.allocation.as_ref().and_then(|allocation| allocation.cpus_per_task);
        self.pinning.apply(&mut placement, &mut plan);
        let avoids_this_host = placement.avoids_this_host;
        placement.apply(&mut plan, &entries)?;
        if avoids_this_host
            && let Mapping::Listed(locations) = &plan.mapping
            && let Some(rank) = locations.iter().position(|it| access.is_this_machine(&it.host))
        {
            bail!("--nolocal: the mapping lists this host for rank {rank}; drop one of the two");
        }
        (plan.hosts, plan.host_options) = (resize(entries), self.hosts.options);
        for program in &mut programs {
            program.hosts = resize(mem::take(&mut program.hosts));
            let slots = if program.hosts.is_empty() && is_listed && is_alone {
                &plan.hosts
            } else {
                &program.hosts
            };
            program.count = match &plan.mapping {
                _ if program.count > 0 => program.count,
                Mapping::Listed(locations) if is_alone => locations.len() as u32,
                // As many as fit.
                _ if plan.needs_topology() && (is_alone || !slots.is_empty()) => 0,
                _ => slots.iter().fold(0, |sum: u32, slots| sum.saturating_add(slots.count)).max(1),
            };
        }
        let ranks: u64 = programs.iter().map(|program| u64::from(program.count)).sum();
        ensure!(
            ranks <= MAX_PROCESSES.into(),
            "that makes {ranks} ranks, and twill run starts at most {MAX_PROCESSES}"
        );
        plan.readers = mem::take(&mut self.streams.readers);
        let is_beyond = programs.iter().all(|it| it.count > 0)
            && plan.readers.0.iter().any(|it| u64::from(*it.start()) >= ranks);
        ensure!(!is_beyond, "--stdin: the ranks are 0 to {}", ranks.saturating_sub(1));
        let settings =
            Settings::from_vars(variables.into_iter().chain(self.defaults.launch.environment))?;
        plan.fault_tolerant = settings.get(&FAULT_TOLERANT) == Some(true);
        Ok(Job {
            plan,
            programs,
            access,
            output: self.streams.into_output(),
            settings,
            timeout: self.timeout,
        })
    }

    fn take_access(&mut self) -> Result<Access> {
        let value = |name: &str| self.variables.get(OsStr::new(name)).filter(|it| !it.is_empty());
        let variable = |name: &str| value(name).map(|value| value.to_string_lossy().into_owned());
        let needs_hosts =
            self.hosts.entries.is_empty() && self.sections.iter().any(|it| it.hosts.is_empty());
        let mut access = mem::take(&mut self.access).into_access(&variable, needs_hosts)?;
        access.shell.logins = mem::take(&mut self.hosts.logins);
        Ok(access)
    }

    /// A program whose count was not given has 0.
    fn take_programs(&mut self) -> Result<Vec<Program>> {
        let (origin, all) = (current_directory()?, &self.defaults);
        let mut programs = Vec::new();
        for (index, Section { mut launch, count, hosts, forward }) in
            self.sections.drain(..).enumerate()
        {
            launch.environment.splice(..0, all.launch.environment.iter().cloned());
            if let Some((forward @ (Forward::Only | Forward::AllBut), list)) =
                forward.as_ref().or(all.forward.as_ref())
            {
                let names: BTreeSet<_> =
                    list.as_bytes().split(|&byte| byte == b',').map(<[u8]>::trim_ascii).collect();
                // The job's ranks must agree on its settings.
                let is_setting =
                    |name: &[u8]| name.starts_with(b"TWILL_") && name != b"TWILL_SINGLETON";
                let inherits = if *forward == Forward::Only {
                    let is_kept = |name: &[u8]| names.contains(name) || is_setting(name);
                    let kept = self
                        .variables
                        .clone()
                        .into_iter()
                        .filter(|(name, _)| is_kept(name.as_bytes()));
                    launch.environment.splice(..0, kept);
                    Inherits::Nothing
                } else {
                    let excluded = names.into_iter().filter(|name| !is_setting(name));
                    Inherits::AllBut(excluded.map(|name| OsStr::from_bytes(name).into()).collect())
                };
                self.plan.inherits.insert(index, inherits);
            }
            let variables = self.variables.iter();
            let variables =
                variables.chain(launch.environment.iter().map(|(name, value)| (name, value)));
            twill::check_settings(&Settings::from_vars(variables)?)?;
            let directory =
                if launch.directory.is_empty() { &all.launch.directory } else { &launch.directory };
            launch.directory = origin.join(directory).components().as_path().into();
            launch.search = launch.search.or(all.launch.search.clone());
            launch.origin = origin.clone().into();
            programs.push(Program { launch, count: count.unwrap_or(0), hosts });
        }
        Ok(programs)
    }
}

fn time_limit(text: &str) -> Result<Duration> {
    units::span("1ms", "1e9s")(text).map_err(|_| {
        anyhow!("expected seconds from 0.001 to 1000000000, or a time such as 10min, not {text:?}")
    })
}

/// How many OpenMP threads the program is set to run, or 0. A list has those of nested levels.
fn threads(program: &Program, variables: &Variables) -> u32 {
    let name = OsStr::new("OMP_NUM_THREADS");
    let own = program.launch.environment.iter().rfind(|(other, _)| other == name);
    let Some(list) = own.map(|(_, value)| value).or(variables.get(name)) else { return 0 };
    let level = |text: &str| text.trim().parse().unwrap_or(0);
    list.to_string_lossy().split(',').map(level).fold(1, u32::saturating_mul)
}

/// The working directory as the user's shell spells it, which other hosts are likelier to share.
fn current_directory() -> Result<PathBuf> {
    let real = env::current_dir().context("cannot find the working directory")?;
    let spelt = env::var_os("PWD").map(PathBuf::from).filter(|path| path.is_absolute());
    Ok(spelt.filter(|path| path.canonicalize().is_ok_and(|path| path == real)).unwrap_or(real))
}
