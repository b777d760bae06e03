//! A mock machine: a temporary sysfs and procfs, and the strict verbs device.

use std::{collections::BTreeMap, fs, os::unix::fs::symlink};

use tempfile::TempDir;
use twill_report::{Node, Sources};
use twill_transport_verbs::{
    device::Mtu,
    strict::{Adapter, Fabric},
};

pub const BRIDGE: &str = "sys/devices/pci0000:3a/0000:3a:00.0";
pub const FUNCTION: &str = "sys/devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0";
pub const DEVICE: &str = "sys/class/infiniband/mlx5_0";

pub struct Machine {
    pub root: TempDir,
    /// What libibverbs finds, if it is installed.
    pub adapters: Option<Vec<Adapter>>,
    pub variables: BTreeMap<String, String>,
    pub locked_memory: Option<u64>,
    pub cpus: Vec<usize>,
    pub attaches: bool,
}

impl Machine {
    /// Two NUMA nodes, and no adapter.
    pub fn bare() -> Self {
        let machine = Self {
            root: TempDir::new().unwrap(),
            adapters: None,
            variables: BTreeMap::new(),
            locked_memory: None,
            cpus: (0..16).collect(),
            attaches: true,
        };
        machine.write("proc", "meminfo=MemTotal:  263842816 kB|cpuinfo=model name\t: Some CPU");
        machine.write("sys/devices/system/node", "node0/cpulist=0-7|node1/cpulist=8-15");
        machine
    }

    /// The same with a RoCE adapter on the second NUMA node, and nothing wrong.
    pub fn healthy() -> Self {
        let mut machine = Self::bare();
        let link = "max_link_speed=16.0 GT/s PCIe|max_link_width=16|\
                    current_link_speed=16.0 GT/s PCIe|current_link_width=16";
        machine.write(BRIDGE, link);
        machine.write(FUNCTION, link);
        machine.write(FUNCTION, "numa_node=1|local_cpulist=8-15");
        machine.write(DEVICE, "fw_ver=22.39.1002|hca_type=MT4125|node_guid=0c42:a103:0065:1a2c");
        let port =
            "state=4: ACTIVE|rate=100 Gb/sec (4X EDR)|link_layer=Ethernet|gid_attrs/ndevs/12=ens1";
        machine.write(&format!("{DEVICE}/ports/1"), port);
        let [function, device] = [FUNCTION, DEVICE].map(|path| machine.root.path().join(path));
        symlink(function, device.join("device")).unwrap();
        let (name, directory) = ("mlx5_0".into(), device.to_str().unwrap().into());
        let mut adapter = Adapter { name, directory, ..Adapter::routed_roce(1) };
        adapter.ports[0].mtu = Mtu::at_most(4096);
        machine.adapters = Some(vec![adapter]);
        // The machine that runs the tests may deny userfaultfd.
        machine.set("TWILL_VERBS_REGISTRATION_CACHE", "off");
        machine
    }

    /// Writes `files`, such as `a=1|b/c=2`, under `directory`.
    pub fn write(&self, directory: &str, files: &str) {
        for (name, text) in files.split('|').map(|file| file.split_once('=').unwrap()) {
            let path = self.root.path().join(directory).join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.variables.insert(name.into(), value.into());
    }

    pub fn adapter(&mut self) -> &mut Adapter {
        &mut self.adapters.as_mut().unwrap()[0]
    }

    /// The strict device fails the test if the inspection breaks a rule or leaks anything.
    pub fn inspect(&self) -> Node {
        let fabric = Fabric::default();
        let library = self.adapters.clone().map(|adapters| fabric.host(|_| adapters).library());
        let node = Node::inspect_with(&Sources {
            root: self.root.path().into(),
            variables: self.variables.clone(),
            library: library.ok_or("libibverbs.so.1 is missing".into()),
            locked_memory: self.locked_memory,
            cpus: self.cpus.clone(),
            cross_memory_attach: Some(self.attaches),
        });
        Node { host: "node".into(), kernel: "6.1.0 x86_64".into(), interfaces: vec![], ..node }
    }
}
