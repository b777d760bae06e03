//! Open MPI's rank files, with lines such as `rank 0=node1 slot=1:0-2`.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use twill_launcher::{CpuList, CpuRange, Location, Resource, Slots};

use super::{placement::numbers, text};

/// The place of each rank. `+n0` is the first of `hosts`, and slots count instances of `cpu`.
pub fn read(path: &Path, hosts: &[Slots], cpu: Resource) -> Result<Vec<Location>> {
    parse(&text::read(path)?, hosts, cpu).with_context(|| path.display().to_string())
}

fn parse(text: &str, hosts: &[Slots], cpu: Resource) -> Result<Vec<Location>> {
    let mut locations = BTreeMap::new();
    text::for_each_entry(text, |line| {
        let (rank, location) = parse_line(line, hosts, cpu)?;
        ensure!(locations.insert(rank, location).is_none(), "rank {rank} has a line already");
        Ok(())
    })?;
    match (0..=locations.len()).find(|rank| !locations.contains_key(rank)) {
        Some(rank) if rank < locations.len() || rank == 0 => bail!("rank {rank} has no line"),
        _ => Ok(locations.into_values().collect()),
    }
}

fn parse_line(line: &str, hosts: &[Slots], cpu: Resource) -> Result<(usize, Location)> {
    const FORM: &str = "write rank N=HOST slot=CORES, or slot=SOCKET:CORES";
    let mut words = line.split_whitespace();
    words.next().filter(|word| word.eq_ignore_ascii_case("rank")).context(FORM)?;
    let (rank, host) = words.next().and_then(|word| word.split_once('=')).context(FORM)?;
    let host = match host.to_lowercase().strip_prefix("+n") {
        Some(index) => {
            let host = index.parse().ok().and_then(|index: usize| hosts.get(index));
            host.with_context(|| format!("the hosts are +n0 to +n{}", hosts.len() - 1))?
                .host
                .clone()
        }
        None => Slots::parse(host).map_err(|reason| anyhow!(reason))?.host,
    };
    // A list may have spaces after its commas, but two numbers must not run together.
    let slots =
        words.collect::<Vec<_>>().join(" ").to_lowercase().replace(", ", ",").replace("; ", ";");
    let cpus = match slots.split_once('=') {
        Some(("slot" | "slots", "*")) => None,
        Some(("slot" | "slots", list)) => Some(slot_list(list, cpu)?),
        _ if slots.is_empty() => None,
        _ => bail!(FORM),
    };
    Ok((rank.parse().ok().context(FORM)?, Location { host, cpus }))
}

/// Reads `1-2,5`, `0:*` or `0:0,1;1:0-2`.
fn slot_list(text: &str, cpu: Resource) -> Result<CpuList> {
    let mut ranges = Vec::new();
    for group in text.split(';') {
        let mut packages = None;
        for item in group.split(',') {
            let (own, cores) =
                item.split_once(':').map_or((None, item), |(own, cores)| (Some(own), cores));
            packages = own.map(numbers).transpose()?.or(packages);
            match (&packages, cores) {
                (Some(packages), "*") => {
                    ranges.push(CpuRange::Indices(Resource::Package, packages.clone()))
                }
                (Some(packages), _) => {
                    let cores = numbers(cores)?;
                    ensure!(packages.iter().count() <= 64, "a host has at most 64 sockets");
                    ranges.extend(
                        packages.iter().map(|it| CpuRange::InPackage(it, cpu, cores.clone())),
                    );
                }
                (None, _) => ranges.push(CpuRange::Indices(cpu, numbers(cores)?)),
            }
        }
    }
    Ok(CpuList(ranges))
}
