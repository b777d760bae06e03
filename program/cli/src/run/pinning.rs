//! Intel MPI's pinning, from its `I_MPI_PIN` variables or its `-binding`.

use anyhow::{Context, Result, bail};
use twill_launcher::{
    Binding, CpuList, CpuRange, Cpus, Mapping, Plan, Ranking, Resource, Spread, Unit,
};

use super::{
    flags::Pin,
    placement::{MapBy, Placement, count, numbers, ordered_numbers},
};

#[derive(Default)]
pub struct Pinning {
    is_off: bool,
    domain: Option<Domain>,
    /// It counts only where there is no domain.
    list: Option<Domain>,
    order: Order,
    counts_cores: bool,
    excluded: Cpus,
}

enum Domain {
    Resource(Resource),
    /// An equal share of the node.
    Auto,
    /// So many CPUs, or with `None` one for each OpenMP thread.
    Size(Option<u32>, Layout),
    Lists(Vec<Cpus>),
}

enum Layout {
    Compact,
    /// In the order of the kernel's numbers.
    Platform,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Order {
    /// Evenly over the sockets, with consecutive ranks side by side.
    #[default]
    Bunch,
    Compact,
    Scatter,
}

impl Pinning {
    /// Takes the value of `-binding`, such as `pin=on;domain=omp`.
    pub fn take_all(&mut self, text: &str) -> Result<()> {
        for item in text.split(';').map(str::trim).filter(|item| !item.is_empty()) {
            let (key, value) = item.split_once('=').unwrap_or((item, ""));
            match key {
                "pin" => self.take(Pin::Enable, value),
                "domain" => self.take(Pin::Domain, value),
                "order" => self.take(Pin::Order, value),
                "cell" => self.take(Pin::Cell, value),
                "map" if value.starts_with(char::is_numeric) => self.take(Pin::List, value),
                "map" => self.take(Pin::Order, value),
                _ => bail!("cannot honour {item:?}; the keys are pin, domain, order, cell and map"),
            }?;
        }
        Ok(())
    }

    pub fn take(&mut self, pin: Pin, text: &str) -> Result<()> {
        let lower = text.trim().to_lowercase();
        match (pin, &*lower) {
            (Pin::Enable, "off" | "0" | "no" | "disable") => self.is_off = true,
            (Pin::Enable, "on" | "1" | "yes" | "enable") => self.is_off = false,
            (Pin::Enable, _) => bail!("{text:?} is neither on nor off"),
            (Pin::Order, "bunch" | "spread") => self.order = Order::Bunch,
            (Pin::Order, "compact") => self.order = Order::Compact,
            (Pin::Order, "scatter") => self.order = Order::Scatter,
            (Pin::Order, _) => {
                bail!("cannot honour {text:?}; the choices are bunch, spread, compact and scatter")
            }
            (Pin::Cell, "unit" | "core") => self.counts_cores = lower == "core",
            (Pin::Cell, _) => bail!("{text:?} is neither unit nor core"),
            (Pin::Exclude, _) => self.excluded = numbers(&lower)?,
            (Pin::Domain, _) => self.domain = Some(domain(&lower)?),
            (Pin::List, _) => {
                let (set, order) = lower.split_once("map=").unwrap_or((&lower, ""));
                if !order.is_empty() {
                    self.take(Pin::Order, order)?;
                }
                self.list = Some(match set.trim_end_matches(':') {
                    "all" => Domain::Resource(Resource::Thread),
                    "allcores" | "" => Domain::Resource(Resource::Core),
                    "allsocks" | "allsockets" => Domain::Resource(Resource::Package),
                    list => Domain::Lists(ordered_numbers(list)?),
                });
            }
        }
        Ok(())
    }

    /// Sets what `placement` has left open. The plan has its threads already.
    pub fn apply(self, placement: &mut Placement, plan: &mut Plan) {
        plan.excluded_cpus = self.excluded;
        let counts_cores = self.counts_cores && self.domain.is_none();
        let cell = counts_cores.then_some(Domain::Resource(Resource::Core));
        let scattered = (self.order == Order::Scatter).then_some(Domain::Auto);
        let binding = match self.domain.or(self.list).or(cell).or(scattered) {
            _ if self.is_off => Binding::None,
            None => return,
            Some(Domain::Resource(resource)) => Binding::To(resource.into()),
            Some(Domain::Auto) => Binding::Auto,
            Some(Domain::Size(None, _)) if plan.threads == 0 => Binding::Auto,
            Some(Domain::Size(size, layout)) => match (size.unwrap_or(plan.threads), layout) {
                (count, Layout::Platform) => Binding::Consecutive(count),
                (count, Layout::Compact) if self.order != Order::Compact => {
                    (plan.threads, plan.largest_share) = (count, Some(count));
                    Binding::Auto
                }
                (count, Layout::Compact) => Binding::To(Unit { resource: Resource::Thread, count }),
            },
            Some(Domain::Lists(lists)) => {
                let range = |it| {
                    if counts_cores {
                        CpuRange::Indices(Resource::Core, it)
                    } else {
                        CpuRange::Numbers(it)
                    }
                };
                Binding::Lists(lists.into_iter().map(|it| CpuList(vec![range(it)])).collect())
            }
        };
        let goes_round_sockets = match &binding {
            Binding::To(unit) => unit.resource >= Resource::L3 && self.order != Order::Compact,
            Binding::Auto => self.order == Order::Scatter,
            _ => false,
        };
        if goes_round_sockets && placement.mapping.is_none() {
            placement.mapping = Some(MapBy::Policy(Mapping::Across(Resource::Package.into())));
            if self.order == Order::Bunch {
                placement.ranking.value.get_or_insert(Ranking::Fill);
            }
        } else if placement.mapping.is_some() && !placement.maps_within_hosts() {
            plan.spread = match binding {
                _ if placement.binding.is_some() => None,
                _ if goes_round_sockets => Some(Spread {
                    unit: Resource::Package.into(),
                    is_bunched: self.order == Order::Bunch,
                }),
                Binding::To(unit) if unit.resource < Resource::L1 => {
                    Some(Spread { unit, is_bunched: false })
                }
                _ => None,
            };
        }
        placement.binding.get_or_insert(binding);
    }
}

fn domain(text: &str) -> Result<Domain> {
    if let Some(masks) = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')) {
        return masks.split(',').map(mask).collect::<Result<_>>().map(Domain::Lists);
    }
    let (size, layout) = match text.split_once(':').unwrap_or((text, "compact")) {
        (size, "compact") => (size, Layout::Compact),
        (size, "platform") => (size, Layout::Platform),
        (_, layout) => {
            bail!("cannot honour the layout {layout:?}; the choices are compact and platform")
        }
    };
    Ok(match (size, &layout) {
        ("core" | "cache1", _) => Domain::Resource(Resource::Core),
        ("cache2", _) => Domain::Resource(Resource::L2),
        ("cache3" | "cache", _) => Domain::Resource(Resource::L3),
        ("numa", _) => Domain::Resource(Resource::Numa),
        ("socket" | "sock", _) => Domain::Resource(Resource::Package),
        ("node", _) => Domain::Resource(Resource::Node),
        ("auto", Layout::Compact) => Domain::Auto,
        ("omp", _) => Domain::Size(None, layout),
        _ => {
            let choices = "core, cache1, cache2, cache3, numa, socket, node, omp, auto, a number and [MASK,...]";
            let size = count(size)
                .ok()
                .with_context(|| format!("cannot honour {text:?}; the choices are {choices}"))?;
            Domain::Size(Some(size), layout)
        }
    })
}

/// Reads a hexadecimal mask of CPUs.
fn mask(text: &str) -> Result<Cpus> {
    let digits = text.trim().trim_start_matches("0x").chars().rev().map(|digit| digit.to_digit(16));
    let bits = |(index, digit): (u32, u32)| {
        (0..4).filter(move |bit| digit >> bit & 1 == 1).map(move |bit| 4 * index + bit)
    };
    let cpus =
        digits.collect::<Option<Vec<_>>>().map(|it| (0..).zip(it).flat_map(bits).collect::<Cpus>());
    cpus.filter(|cpus| cpus.iter().next().is_some())
        .with_context(|| format!("{text:?} is not a mask such as f0"))
}
