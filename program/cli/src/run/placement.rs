//! The grammars of `--map-by`, `--bind-to` and `--rank-by`, as Open MPI and Hydra have them.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use twill_launcher::{
    Binding, CpuList, CpuRange, Cpus, Devices, Location, Mapping, Plan, Ranking, Resource, Slots,
    Unit,
};

use super::{flags::Place, hostfile, rankfile};

pub const DISAGREEMENT: &str = "it holds for the whole job, and another program has another";
const RESOURCES: &str = "hwthread, l1cache, l2cache, l3cache, numa, socket";

/// What the options have said so far.
#[derive(Default)]
pub struct Placement {
    pub mapping: Option<MapBy>,
    pub binding: Option<Binding>,
    pub ranking: Choice<Ranking>,
    /// Where the options that it takes next come from.
    pub source: Source,
    pub avoids_this_host: bool,
    spans_hosts: bool,
    oversubscribes: Choice<bool>,
    cpus_per_rank: Choice<u32>,
    counts_threads: Choice<bool>,
    cpu_set: Choice<Vec<Cpus>>,
    /// Whether each rank gets the next CPU of the set.
    is_ordered: bool,
    file: Choice<PathBuf>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Source {
    /// An option before the program with this index.
    Program(usize),
    #[default]
    Variable,
}

/// A value that holds for the whole job.
#[derive(Default)]
pub struct Choice<T> {
    pub value: Option<T>,
    source: Source,
}

impl<T: PartialEq> Choice<T> {
    /// A program may change its own choice. A variable, which comes last, changes no program's.
    fn set(&mut self, value: T, source: Source) -> Result<()> {
        match &self.value {
            Some(earlier) if *earlier == value => {}
            Some(_) if source != self.source => ensure!(source == Source::Variable, DISAGREEMENT),
            _ => *self = Self { value: Some(value), source },
        }
        Ok(())
    }
}

#[derive(PartialEq)]
pub enum MapBy {
    Policy(Mapping),
    /// This many on each node.
    PerNode(u32),
    /// A rank for each entry of the hosts.
    Sequence,
    Rankfile,
    /// The index of each rank's host.
    Indices(Vec<usize>),
}

pub fn count(text: &str) -> Result<u32> {
    Slots::parse_count(text).map_err(|reason| anyhow!(reason))
}

/// Reads a list such as `0-3,8`.
pub fn numbers(text: &str) -> Result<Cpus> {
    let is_whole = |range| Cpus::parse(range).is_some_and(|it| it.iter().next().is_some());
    let cpus = Cpus::parse(text).filter(|_| text.split(',').all(is_whole));
    cpus.with_context(|| format!("{text:?} is not a list of numbers such as 0-3,8"))
}

/// The same, with each number by itself and in the order written.
pub fn ordered_numbers(text: &str) -> Result<Vec<Cpus>> {
    ensure!(text.len() <= 1 << 15, "the list is longer than 32 KiB");
    let mut each = Vec::new();
    for range in text.split(',') {
        each.extend(numbers(range.trim())?.iter().map(|number| Cpus::from_iter([number])));
        ensure!(each.len() <= 1 << 15, "the list has more than 32,768 numbers");
    }
    Ok(each)
}

fn resource(word: &str) -> Option<Resource> {
    // Hydra tells a level's data, instruction and unified caches apart.
    let level = ["dcache", "icache", "ucache"].iter().find_map(|kind| word.strip_suffix(kind));
    Resource::named(level.unwrap_or(if word == "board" { "machine" } else { word }))
}

/// Reads a kind of device as Hydra has them, such as `gpu`, or one device, such as `gpu1`.
fn devices(word: &str) -> Option<Devices> {
    let kind = word.trim_end_matches(char::is_numeric);
    Some(match (kind, &word[kind.len()..]) {
        ("en" | "eth", "") => Devices::Kind(vec!["en".into(), "eth".into()]),
        ("gpu" | "ib" | "hfi" | "hsn", "") => Devices::Kind(vec![kind.into()]),
        ("hfi", index) => Devices::One(format!("hfi1_{index}")),
        ("gpu" | "ib" | "hsn" | "en" | "eth", _) => Devices::One(word.into()),
        _ => return None,
    })
}

/// Whether `word` is `name`, or the start of it, as Open MPI allows.
fn abbreviates(word: &str, name: &str) -> bool {
    word.len() >= 4 && name.starts_with(word)
}

pub fn binding(text: &str) -> Result<Binding> {
    let lower = text.to_lowercase();
    let is_harmless = |word: &&str| {
        ["overload-allowed", "no-overload", "if-supported", "report"]
            .iter()
            .any(|it| abbreviates(word, it))
    };
    let words: Vec<_> = lower.split(':').filter(|word| !is_harmless(word)).collect();
    let unit = |word, count| Some(Binding::To(Unit { resource: resource(word)?, count }));
    let near = |word, count| Some(Binding::Near(devices(word)?, count));
    let binding = match words[..] {
        [] => Some(Binding::Auto),
        ["none"] => Some(Binding::None),
        ["rr"] => Some(Binding::Consecutive(1)),
        ["user", lists] => {
            let list =
                |it: &str| Ok(CpuList(vec![CpuRange::Numbers(numbers(&it.replace('+', ","))?)]));
            Some(Binding::ListsOnce(lists.split(',').map(list).collect::<Result<_>>()?))
        }
        ["pci", .., _, _] => Some(Binding::Near(Devices::One(words[1..].join(":")), 1)),
        [word] => unit(word, 1).or(near(word, 1)),
        [word, number] if number.starts_with(char::is_numeric) => {
            unit(word, count(number)?).or(near(word, count(number)?))
        }
        _ => None,
    };
    binding.with_context(|| {
        format!("cannot bind to {text:?}; the choices are {RESOURCES}, core and none, as in core or core:2")
    })
}

impl Placement {
    pub fn take(&mut self, place: Place, text: &str) -> Result<()> {
        match place {
            Place::MapBy => self.map_by(text)?,
            Place::Qualifier => self.qualify(text)?,
            Place::BindTo => match &*text.to_lowercase() {
                "cpu-list" => {}
                "cpu-list:ordered" => self.is_ordered = true,
                _ => self.binding = Some(binding(text)?),
            },
            Place::RankBy => self.ranking.set(ranking(text)?, self.source)?,
            Place::CpuSet => self.cpu_set.set(ordered_numbers(text)?, self.source)?,
            Place::RankMap => {
                let indices = text.split(',').map(|index| index.trim().parse().ok());
                let indices = indices.collect::<Option<_>>();
                let wrong = || format!("{text:?} is not a host's index for each rank, as in 0,1,0");
                self.set_mapping(MapBy::Indices(indices.with_context(wrong)?))?;
            }
            Place::Membind => ensure!(
                ["none", "firsttouch"].contains(&text),
                "Twill cannot honour {text:?}; run the program under numactl"
            ),
        }
        Ok(())
    }

    /// Whether the mapping chooses parts of hosts.
    pub fn maps_within_hosts(&self) -> bool {
        matches!(
            self.mapping,
            Some(MapBy::Rankfile | MapBy::Policy(Mapping::Across(_) | Mapping::PerResource(..)))
        )
    }

    /// Whether the ranks' CPUs are chosen, by a binding or by a qualifier.
    pub fn binds(&self) -> bool {
        self.binding.is_some() || self.cpus_per_rank.value.is_some() || self.is_ordered
    }

    fn set_mapping(&mut self, mapping: MapBy) -> Result<()> {
        let agrees = self.mapping.as_ref().is_none_or(|earlier| *earlier == mapping);
        ensure!(agrees, "the job has another mapping already, and takes only one");
        self.mapping = Some(mapping);
        Ok(())
    }

    fn map_by(&mut self, text: &str) -> Result<()> {
        // A file's name comes last, and may have a colon.
        let split = text.to_ascii_lowercase().find(":file=").unwrap_or(text.len());
        let (policy, file) = (text[..split].to_lowercase(), text.get(split + ":file=".len()..));
        file.map_or(Ok(()), |file| self.file.set(file.into(), self.source))?;
        // Open MPI 4 has commas between qualifiers.
        let list = |word: &'_ str| word.starts_with("pe-list=");
        let words =
            policy.split(':').flat_map(|it| it.split(move |letter| letter == ',' && !list(it)));
        let mut words = words.peekable();
        let wrong = || {
            format!(
                "cannot map by {text:?}; the choices are slot, ppr:N:WHAT, seq, core, {RESOURCES} and node"
            )
        };
        let mapping = match words.next().unwrap_or_default() {
            "" => None,
            "slot" => Some(MapBy::Policy(Mapping::Slot)),
            "node" => Some(MapBy::Policy(Mapping::Node)),
            "seq" => Some(MapBy::Sequence),
            "rankfile" => Some(MapBy::Rankfile),
            "ppr" => {
                let each = count(words.next().unwrap_or_default())?;
                Some(match words.next().and_then(resource).with_context(wrong)? {
                    Resource::Node => MapBy::PerNode(each),
                    resource => MapBy::Policy(Mapping::PerResource(each, resource)),
                })
            }
            // Hydra takes it only beside the same binding, which has that order by itself.
            word if word == "pci" || devices(word).is_some() => {
                self.binding = Some(binding(text)?);
                return Ok(());
            }
            word if list(word) => self.qualify(word).map(|()| None)?,
            word => {
                let resource = resource(word).with_context(wrong)?;
                let count =
                    words.next_if(|it| it.starts_with(char::is_numeric)).map_or(Ok(1), count)?;
                Some(MapBy::Policy(Mapping::Across(Unit { resource, count })))
            }
        };
        mapping.map_or(Ok(()), |mapping| self.set_mapping(mapping))?;
        words.try_for_each(|word| self.qualify(word))
    }

    fn qualify(&mut self, word: &str) -> Result<()> {
        let is = |name| abbreviates(word, name);
        match word.split_once('=') {
            Some(("pe", number)) => self.cpus_per_rank.set(count(number)?, self.source)?,
            Some(("pe-list", list)) => self.cpu_set.set(ordered_numbers(list)?, self.source)?,
            _ if is("span") => self.spans_hosts = true,
            _ if is("oversubscribe") => self.oversubscribes.set(true, self.source)?,
            _ if is("nooversubscribe") => self.oversubscribes.set(false, self.source)?,
            _ if is("nolocal") => self.avoids_this_host = true,
            _ if is("hwtcpus") => self.counts_threads.set(true, self.source)?,
            _ if is("corecpus") => self.counts_threads.set(false, self.source)?,
            _ if is("ordered") => self.is_ordered = true,
            _ if is("inherit") => {}
            _ => bail!(
                "cannot honour {word:?}; the qualifiers are PE=N, PE-LIST=CPUS, SPAN, NOLOCAL, \
                 ORDERED, HWTCPUS, CORECPUS, OVERSUBSCRIBE, NOOVERSUBSCRIBE and FILE=PATH"
            ),
        }
        Ok(())
    }

    /// Sets the policies of `plan`. `entries` are its hosts as they were listed.
    pub fn apply(mut self, plan: &mut Plan, entries: &[Slots]) -> Result<()> {
        let counts_threads = self.counts_threads.value == Some(true)
            || self.binding == Some(Binding::To(Resource::Thread.into()));
        let cpu = if counts_threads { Resource::Thread } else { Resource::Core };
        let is_fixed = matches!(
            self.mapping,
            Some(MapBy::PerNode(_) | MapBy::Policy(Mapping::PerResource(..)))
        );
        plan.refuses_oversubscription =
            self.oversubscribes.value.map_or(is_fixed, |allows| !allows);
        let mapping = self.mapping.take().map(|it| self.resolve(it, entries, cpu)).transpose()?;
        let list = |indices: &Cpus| CpuRange::Indices(cpu, indices.clone());
        plan.cpu_set =
            self.cpu_set.value.as_ref().map(|set| CpuList(set.iter().map(list).collect()));
        if self.is_ordered {
            let set =
                self.cpu_set.value.context("ranks cannot be bound in order without a --cpu-set")?;
            self.binding =
                Some(Binding::Lists(set.iter().map(|it| CpuList(vec![list(it)])).collect()));
        }
        plan.cpus_per_rank = self.cpus_per_rank.value.map(|count| Unit { resource: cpu, count });
        plan.binding = match (self.binding, plan.cpus_per_rank) {
            (binding, None) | (binding @ Some(Binding::None), _) => binding.unwrap_or_default(),
            (None | Some(Binding::Auto), Some(unit)) => Binding::To(unit),
            (
                Some(Binding::To(Unit { resource: Resource::Core | Resource::Thread, count: 1 })),
                Some(unit),
            ) => Binding::To(unit),
            _ => bail!("PE=N binds to cores, so --bind-to can only be core, hwthread or none"),
        };
        plan.mapping = match (mapping, &plan.binding, plan.cpus_per_rank) {
            // Each rank's cores follow the last one's.
            (Some(Mapping::Across(unit)), _, Some(cpus)) if unit.resource >= Resource::L1 => {
                if self.spans_hosts { Mapping::Across(cpus) } else { Mapping::Slot }
            }
            (None, Binding::To(unit), _) if unit.resource < Resource::L1 => Mapping::Across(*unit),
            (mapping, ..) => mapping.unwrap_or_default(),
        };
        self.spans_hosts &= plan.mapping != Mapping::Node;
        let can_span = matches!(plan.mapping, Mapping::Across(_));
        ensure!(
            can_span || !self.spans_hosts,
            "SPAN needs a mapping by a resource, such as socket"
        );
        (plan.spans_hosts, plan.ranking) =
            (self.spans_hosts, self.ranking.value.unwrap_or_default());
        Ok(())
    }

    fn resolve(&self, mapping: MapBy, entries: &[Slots], cpu: Resource) -> Result<Mapping> {
        let at = |slots: &Slots| Location { host: slots.host.clone(), cpus: None };
        let hosts = || Slots::merged(entries.to_vec());
        Ok(match (mapping, &self.file.value) {
            (MapBy::Rankfile, file) => {
                let file =
                    file.as_ref().context("a rank file is missing; write rankfile:FILE=PATH")?;
                Mapping::Listed(rankfile::read(file, &hosts(), cpu)?)
            }
            (MapBy::Sequence, Some(file)) => {
                Mapping::Listed(hostfile::read(file)?.entries.iter().map(at).collect())
            }
            (MapBy::Sequence, None) => Mapping::Listed(entries.iter().map(at).collect()),
            (_, Some(_)) => bail!("FILE=PATH is for mapping by seq or rankfile"),
            (MapBy::Indices(indices), None) => {
                let hosts = hosts();
                let locations = indices.iter().map(|&index| hosts.get(index).map(at));
                let wrong =
                    || format!("-rankmap: the hosts have the indices 0 to {}", hosts.len() - 1);
                Mapping::Listed(locations.collect::<Option<_>>().with_context(wrong)?)
            }
            (MapBy::PerNode(_), None) => Mapping::Slot,
            (MapBy::Policy(mapping), None) => mapping,
        })
    }
}

fn ranking(text: &str) -> Result<Ranking> {
    let lower = text.to_lowercase();
    let (word, qualifier) = lower.split_once(':').unwrap_or((&lower, ""));
    Ok(match (word, resource(word), qualifier) {
        ("slot", _, "") => Ranking::Slot,
        ("node", _, "") => Ranking::Node,
        ("span", _, "") | (_, Some(_), "span") => Ranking::Span,
        ("fill", _, "") | (_, Some(_), "fill") => Ranking::Fill,
        (_, Some(Resource::Core | Resource::Thread), "") => Ranking::Fill,
        (_, Some(resource), "") => Ranking::Across(resource),
        _ => bail!(
            "cannot rank by {text:?}; the choices are slot, node, fill, span, {RESOURCES} and core"
        ),
    })
}
