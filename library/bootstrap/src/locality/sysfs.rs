//! A node as `/sys` describes it. Any file may be missing, as in many containers.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{Cpus, Device, Hardware, Part, Resource};

const GPU_DRIVERS: [&str; 4] = ["nvidia", "amdgpu", "i915", "xe"];

/// The directory that sysfs is mounted on.
pub(crate) struct Sysfs(pub PathBuf);

impl Sysfs {
    pub fn real() -> Self {
        Self("/sys".into())
    }

    pub fn devices(&self) -> Vec<Device> {
        let device = |name: String, folder: PathBuf| {
            let cpus = read_cpus(&folder.join("local_cpulist"))?.to_string();
            let address = folder.read_link().ok()?.file_name()?.to_str()?.into();
            Some(Device { address, name, cpus })
        };
        let mut devices = Vec::new();
        for driver in GPU_DRIVERS {
            let folder = self.0.join("bus/pci/drivers").join(driver);
            devices
                .extend(names_in(&folder).filter_map(|it| device(String::new(), folder.join(it))));
        }
        devices.sort();
        (0..).zip(&mut devices).for_each(|(index, gpu)| gpu.name = format!("gpu{index}"));
        for class in ["class/net", "class/infiniband"].map(|class| self.0.join(class)) {
            let in_class = |name: String| device(name.clone(), class.join(name).join("device"));
            devices.extend(names_in(&class).filter_map(in_class));
        }
        devices.sort();
        devices
    }
}

impl Hardware for Sysfs {
    fn part(&self, resource: Resource, cpu: u32) -> Option<Part> {
        let folder = self.0.join(format!("devices/system/cpu/cpu{cpu}"));
        let list = match resource {
            Resource::Numa => {
                let number =
                    names_in(&folder).find_map(|it| it.strip_prefix("node")?.parse().ok())?;
                let list = self.0.join(format!("devices/system/node/node{number}/cpulist"));
                return Some(Part { number, cpus: read_cpus(&list)? });
            }
            Resource::Package => folder.join("topology/core_siblings_list"),
            Resource::L3 => cache_list(&folder, "3")?,
            Resource::L2 => cache_list(&folder, "2")?,
            Resource::L1 => cache_list(&folder, "1")?,
            Resource::Core => folder.join("topology/thread_siblings_list"),
            Resource::Node | Resource::Thread => return None,
        };
        Part::named_by_first(read_cpus(&list)?)
    }

    fn adapters(&self) -> Vec<(String, Cpus)> {
        let class = self.0.join("class/infiniband");
        let local = |name: &str| read_cpus(&class.join(name).join("device/local_cpulist"));
        let adapter = |name: String| {
            let cpus = local(&name).unwrap_or_default();
            (name, cpus)
        };
        names_in(&class).map(adapter).collect()
    }
}

fn cache_list(cpu: &Path, level: &str) -> Option<PathBuf> {
    let has = |cache: &Path, file, value| {
        fs::read_to_string(cache.join(file)).is_ok_and(|text| text.trim() == value)
    };
    let caches = (0..).map(|index| cpu.join(format!("cache/index{index}")));
    let is_it = |cache: &PathBuf| has(cache, "level", level) && !has(cache, "type", "Instruction");
    Some(caches.take_while(|cache| cache.exists()).find(is_it)?.join("shared_cpu_list"))
}

fn read_cpus(file: &Path) -> Option<Cpus> {
    Cpus::parse(&fs::read_to_string(file).ok()?)
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}
