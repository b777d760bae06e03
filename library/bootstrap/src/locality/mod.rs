//! Where in its node a process runs: its package, NUMA domain, caches, core and nearest adapter.

mod cpus;
mod domains;
mod fake;
#[cfg(feature = "hwloc")]
mod hwloc;
mod machine;
mod resource;
mod sysfs;
#[cfg(test)]
mod test_trees;

use std::collections::BTreeMap;

pub use cpus::Cpus;
pub use domains::{Domains, LARGEST_UNSPLIT, Store, Survey};
pub use fake::faked_kernel;
pub(crate) use fake::faked_nodes;
pub use machine::{Cpu, Device, Machine};
pub use resource::Resource;
use sysfs::Sysfs;
use twill_transport::settings::Settings;

/// One instance of a [`Resource`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Part {
    /// The kernel's number for a NUMA domain, and the lowest CPU of anything else.
    pub number: u32,
    pub cpus: Cpus,
}

impl Part {
    fn named_by_first(cpus: Cpus) -> Option<Self> {
        Some(Self { number: cpus.first()?, cpus })
    }
}

/// A description of a node.
pub(crate) trait Hardware {
    /// The instance of `resource`, which lies between node and thread, that has `cpu`.
    fn part(&self, resource: Resource, cpu: u32) -> Option<Part>;

    /// The RDMA adapters, each with the CPUs that it is local to.
    fn adapters(&self) -> Vec<(String, Cpus)>;
}

/// This node. Finding its adapters takes hwloc much longer than all the rest.
#[cfg_attr(not(feature = "hwloc"), expect(unused_variables))]
fn hardware(with_adapters: bool) -> Box<dyn Hardware> {
    #[cfg(feature = "hwloc")]
    if let Some(topology) = hwloc::load(with_adapters) {
        return Box::new(topology);
    }
    Box::new(Sysfs::real())
}

/// If the node has `resource`, the instance that holds all of `cpus`. Only what holds the first can
/// hold all, so the cost does not grow with the node.
fn instance(hardware: &dyn Hardware, resource: Resource, cpus: &Cpus) -> Option<Option<u32>> {
    match resource {
        Resource::Node => Some(Some(0)),
        Resource::Thread => Some(cpus.first().filter(|_| cpus.iter().count() == 1)),
        _ => {
            let part = hardware.part(resource, cpus.first()?)?;
            Some(cpus.is_within(&part.cpus).then_some(part.number))
        }
    }
}

/// The hardware that a process is confined to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Locality {
    cpus: Cpus,
    /// What the node has, with the instance that holds all of `cpus`.
    parts: BTreeMap<Resource, Option<u32>>,
}

impl Locality {
    /// That of the calling thread as it is bound now, or what `settings` fake for `rank`.
    #[doc(hidden)]
    pub fn find(rank: u32, settings: &Settings) -> Self {
        let cpus = Cpus::allowed();
        match fake::parts(rank, settings) {
            Some(parts) => Self { cpus, parts },
            None => Self::on(&*hardware(false), cpus),
        }
    }

    /// Its [`Self::domain`]. Every rank of a full node needs that to start, so it comes from sysfs:
    /// loading hwloc would take as long as all the rest of the start.
    fn find_domain(rank: u32, settings: &Settings) -> u32 {
        let cpus = Cpus::allowed();
        let parts = fake::parts(rank, settings).unwrap_or_else(|| {
            let sysfs = Sysfs::real();
            let part = |resource| Some((resource, instance(&sysfs, resource, &cpus)?));
            let cache = Resource::CACHES.into_iter().find_map(part);
            part(Resource::Numa).into_iter().chain(cache).collect()
        });
        Self { cpus, parts }.domain()
    }

    fn on(hardware: &dyn Hardware, cpus: Cpus) -> Self {
        let part = |&resource| Some((resource, instance(hardware, resource, &cpus)?));
        let parts = Resource::ALL.iter().filter_map(part).collect();
        Self { cpus, parts }
    }

    /// The CPUs that the process may run on.
    pub fn cpus(&self) -> &Cpus {
        &self.cpus
    }

    /// The kinds of resource that the node is known to have, outermost first.
    pub fn resources(&self) -> impl Iterator<Item = Resource> {
        self.parts.keys().copied()
    }

    /// The one instance of `resource` that the process runs in, or `None` if it spans several. A
    /// NUMA domain is identified by the kernel's number, and anything else by its lowest CPU.
    pub fn within(&self, resource: Resource) -> Option<u32> {
        *self.parts.get(&resource)?
    }

    /// The NUMA domain, as for [`Self::within`].
    pub fn numa_domain(&self) -> Option<u32> {
        self.within(Resource::Numa)
    }

    /// The last-level cache, as for [`Self::within`].
    pub fn last_level_cache(&self) -> Option<u32> {
        *Resource::CACHES.iter().find_map(|cache| self.parts.get(cache))?
    }

    /// The RDMA adapter that is local to most of the CPUs, or else one on their package, or any.
    pub fn nearest_adapter(&self) -> Option<String> {
        self.nearest_adapter_on(&*hardware(true))
    }

    fn nearest_adapter_on(&self, hardware: &dyn Hardware) -> Option<String> {
        let package = self.cpus.first().and_then(|cpu| hardware.part(Resource::Package, cpu));
        let distance = |(name, local): (String, Cpus)| {
            let remote_cpus = self.cpus.iter().filter(|&cpu| !local.contains(cpu)).count();
            let on_package = |part: &Part| local.iter().any(|cpu| part.cpus.contains(cpu));
            // An adapter whose location is unknown counts as local to every CPU.
            (remote_cpus, !package.as_ref().is_some_and(on_package), local.iter().count(), name)
        };
        hardware.adapters().into_iter().map(distance).min().map(|(.., name)| name)
    }

    /// Equal for processes that share both NUMA domain and last-level cache. Either may be the
    /// smaller. It is 0 for those that are confined to neither.
    fn domain(&self) -> u32 {
        let code = |number: Option<u32>| number.map_or(0, |number| number + 1);
        code(self.numa_domain()) << 16 | code(self.last_level_cache())
    }
}

#[cfg(test)]
mod tests {
    use super::{test_trees::Tree, *};

    fn locality(tree: &Tree, cpus: &str) -> Locality {
        Locality::on(&tree.sysfs(), Cpus::parse(cpus).unwrap())
    }

    #[test]
    fn a_process_has_only_the_parts_that_hold_all_its_cpus() {
        let epyc = Tree::epyc();
        let place = |cpus| {
            let it = locality(&epyc, cpus);
            (it.within(Resource::Package), it.numa_domain(), it.last_level_cache())
        };
        assert_eq!(place("45"), (Some(0), Some(1), Some(12)));
        assert_eq!(place("16-23"), (Some(16), Some(2), None));
        assert_eq!(place("7-8"), (Some(0), None, None));
        assert_eq!(place("0-63"), (None, None, None));
        let core = locality(&epyc, "5,37");
        assert_eq!((core.within(Resource::Core), core.within(Resource::Thread)), (Some(5), None));
    }

    #[test]
    fn a_domain_is_the_smaller_of_cache_and_numa_domain() {
        let (epyc, xeon) = (Tree::epyc(), Tree::xeon());
        let alike = |tree, a, b| locality(tree, a).domain() == locality(tree, b).domain();
        assert!(alike(&epyc, "0", "3") && !alike(&epyc, "0", "4"));
        assert!(alike(&xeon, "0", "4") && !alike(&xeon, "0", "2"));
        assert_eq!(locality(&xeon, "0,2").last_level_cache(), Some(0));
        assert_eq!(locality(&xeon, "0-15").domain(), 0);
    }

    #[test]
    fn the_last_level_cache_may_be_the_second() {
        let a64fx = locality(&Tree::a64fx(), "13");
        assert_eq!((a64fx.last_level_cache(), a64fx.within(Resource::L3)), (Some(12), None));
    }

    #[test]
    fn the_nearest_adapter_is_in_the_numa_domain_or_else_on_the_package() {
        let epyc = Tree::epyc();
        let nearest = |cpus| locality(&epyc, cpus).nearest_adapter_on(&epyc.sysfs()).unwrap();
        assert_eq!(["8", "0", "30", "16"].map(nearest), ["mlx5_1", "mlx5_1", "mlx5_0", "mlx5_0"]);
    }

    #[test]
    fn without_sysfs_a_process_has_only_its_node() {
        let empty = Tree::empty();
        let bare = locality(&empty, "0-3");
        assert!(bare.resources().eq([Resource::Node, Resource::Thread]));
        assert_eq!((bare.domain(), bare.nearest_adapter_on(&empty.sysfs())), (0, None));
    }
}
