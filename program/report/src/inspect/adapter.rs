//! RDMA adapters, from sysfs and from libibverbs. Sysfs shows even one that cannot be opened.

use std::{fs, path::Path};

use twill_transport_verbs::select::{Candidate, Chosen, Survey};

use super::{entries, read};
use crate::{Device, Gid, Pcie, PcieLink, Port};

pub fn describe_all(root: &Path, survey: Option<&Survey>) -> Vec<Device> {
    let class = root.join("sys/class/infiniband");
    let mut devices: Vec<_> =
        entries(&class).iter().map(|name| from_sysfs(name, &class.join(name))).collect();
    for candidate in survey.iter().flat_map(|survey| &survey.ports) {
        let (name, directory) = (candidate.device.name(), candidate.device.directory());
        let place = devices.iter().position(|device| device.name == name).unwrap_or_else(|| {
            devices.push(from_sysfs(name, directory));
            devices.len() - 1
        });
        let (device, able) = (&mut devices[place], candidate.device.attributes());
        if device.firmware.is_empty() {
            device.firmware.clone_from(&able.firmware);
        }
        device.max_queue_pairs = Some(able.queue_pairs);
        device.has_connections = Some(able.reads_in_flight > 0);
        device.has_shared_receives = Some(able.shared_receives > 0);
        device.ports.retain(|port| port.number != candidate.port.number);
        device.ports.push(from_verbs(candidate));
        device.ports.sort_by_key(|port| port.number);
    }
    devices
}

pub fn mark_used(devices: &mut [Device], chosen: &Chosen<'_>) {
    let Chosen { candidate, is_standby, .. } = *chosen;
    let device = devices.iter_mut().filter(|device| device.name == candidate.device.name());
    for port in device.flat_map(|device| &mut device.ports) {
        if port.number == candidate.port.number {
            (port.used, port.standby) = (true, is_standby);
        }
    }
}

fn from_sysfs(name: &str, directory: &Path) -> Device {
    let file = |name: &str| read(directory.join(name));
    let model = [file("hca_type"), file("board_id")].into_iter().filter(|it| !it.is_empty());
    let ports = entries(directory.join("ports")).into_iter().filter_map(|number| {
        let file = |name| file(&format!("ports/{number}/{name}"));
        Some(Port {
            number: number.parse().ok()?,
            // Such as "4: ACTIVE".
            state: file("state").rsplit(' ').next()?.into(),
            link_layer: file("link_layer"),
            megabits: (leading_number(&file("rate")).unwrap_or(0.0) * 1000.0) as u32,
            lid: u16::from_str_radix(file("lid").trim_start_matches("0x"), 16).unwrap_or(0),
            ..Port::default()
        })
    });
    Device {
        name: name.into(),
        model: model.collect::<Vec<_>>().join(", "),
        driver: target_name(&directory.join("device/driver")).unwrap_or_default(),
        firmware: file("fw_ver"),
        guid: file("node_guid"),
        pcie: pcie(&directory.join("device")),
        numa_node: file("device/numa_node").parse().ok(),
        local_cpus: file("device/local_cpulist"),
        ports: ports.collect(),
        ..Device::default()
    }
}

fn from_verbs(candidate: &Candidate) -> Port {
    let Candidate { device, port, gids, verdict, .. } = candidate;
    let choice = verdict.as_ref().ok();
    let interface = choice.map(|choice| &choice.entry).or(gids.first()).map(|entry| {
        read(
            device
                .directory()
                .join(format!("ports/{}/gid_attrs/ndevs/{}", port.number, entry.index)),
        )
    });
    let gids = gids.iter().map(|entry| Gid {
        index: entry.index,
        address: entry.gid.to_string(),
        kind: entry.kind.to_string(),
    });
    Port {
        number: port.number,
        state: port.state.to_string(),
        link_layer: format!("{:?}", port.link_layer),
        megabits: port.megabits,
        mtu: port.mtu.bytes() as u32,
        max_mtu: port.max_mtu.bytes() as u32,
        lid: port.lid,
        interface: interface.filter(|name| !name.is_empty()),
        gids: gids.collect(),
        gid_index: choice.map(|choice| choice.entry.index),
        gid_reason: choice.map(|choice| choice.reason.to_string()).unwrap_or_default(),
        used: false,
        standby: false,
        partition_key: choice.map(|choice| choice.partition.0),
        traffic_class: choice.map(|choice| choice.traffic_class),
        bond_members: choice.map(|choice| choice.bond_members).filter(|members| *members > 1),
    }
}

fn pcie(function: &Path) -> Option<Pcie> {
    let address = target_name(function).filter(|_| function.join("max_link_width").exists())?;
    // A virtual function has no link of its own.
    let physical =
        function.join("physfn").canonicalize().or_else(|_| function.canonicalize()).ok()?;
    Some(Pcie {
        address,
        current: link(&physical, "current"),
        capable: link(&physical, "max"),
        slot: physical.parent().and_then(|bridge| link(bridge, "max")),
    })
}

/// From files such as "16.0 GT/s PCIe" and "16", which may also hold "Unknown", 0 or 255.
fn link(function: &Path, which: &str) -> Option<PcieLink> {
    let file = |what| read(function.join(format!("{which}_link_{what}")));
    let lanes = file("width").parse().ok().filter(|lanes| (1..=32).contains(lanes))?;
    Some(PcieLink { gigatransfers: leading_number(&file("speed"))?, lanes })
}

fn leading_number(text: &str) -> Option<f64> {
    text.split(' ').next()?.parse().ok().filter(|number: &f64| number.is_finite())
}

fn target_name(link: &Path) -> Option<String> {
    Some(fs::canonicalize(link).ok()?.file_name()?.to_string_lossy().into())
}
