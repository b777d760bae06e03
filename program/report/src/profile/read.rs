//! Reads a profile, and refuses one whose parts contradict each other.

use twill_profile::{Cost, FORMAT, Profile, SCHEMA, Spread};

use crate::{ReadError, stored};

/// A million ranks for thirty years. It keeps every sum finite.
const MAX_SECONDS: f64 = 1e15;

pub fn from_json(text: &str) -> Result<Profile, ReadError> {
    let profile = stored::read_up_to(SCHEMA, FORMAT, text)?;
    check(&profile).map_err(ReadError::Inconsistent)?;
    Ok(profile)
}

fn check(profile: &Profile) -> Result<(), String> {
    let Profile { size, ranks, hosts, peers, .. } = profile;
    let (size, known) = (*size, ranks.len());
    require(size > 0, || "it has no ranks".into())?;
    require(known == size as usize || profile.interrupted.is_some(), || {
        format!("it lists {known} of {size} ranks, though the job finalized")
    })?;
    if let Some([a, b]) = ranks.windows(2).find(|two| two[0].rank >= two[1].rank) {
        return Err(format!("rank {} is listed after rank {}", b.rank, a.rank));
    }
    let world = World(size);
    for it in ranks {
        within(format_args!("rank {}", it.rank), || {
            world.has([it.rank])?;
            require((it.host as usize) < hosts.len(), || {
                format!("its host is number {}, and {} are listed", it.host, hosts.len())
            })?;
            times([it.seconds, it.mpi, it.waiting, it.file, it.caused, it.preempted])?;
            part("MPI", it.mpi, it.seconds)?;
            part("waiting and files", it.waiting + it.file, it.mpi)
        })?;
    }
    for it in &profile.functions {
        within(format_args!("function {:?}", it.name), || {
            times(it.sizes.iter().map(|size| size.seconds))?;
            let odd = it.sizes.iter().find(|size| size.up_to.count_ones() > 1);
            odd.map_or(Ok(()), |size| Err(format!("size {} is no power of two", size.up_to)))?;
            world.check_cost(&it.cost)
        })?;
    }
    for it in &profile.sites {
        within(format_args!("{:?} at {}", it.function, it.location), || {
            world.has(it.waited_for.iter().map(|cause| cause.rank))?;
            times(it.waited_for.iter().map(|cause| cause.seconds))?;
            world.check_cost(&it.cost)
        })?;
    }
    for it in &profile.regions {
        within(format_args!("region {:?}", it.name), || {
            world.check_spread(&it.seconds).and(world.check_cost(&it.mpi))
        })?;
    }
    within(format_args!("the peers"), || {
        let mut ends = peers.cells.iter().flat_map(|cell| [cell.from, cell.to]);
        world.has(ends.clone().chain(peers.transports.iter().flat_map(|it| it.busiest)))?;
        ends.try_for_each(|rank| {
            require(rank.checked_rem(peers.bin) == Some(0), || {
                format!("no bin of {} ranks begins at rank {rank}", peers.bin)
            })
        })
    })?;
    within(format_args!("the counters"), || {
        world.has(profile.counters.iter().map(|it| it.max_rank))
    })
}

/// The number of ranks.
struct World(u32);

impl World {
    fn has(&self, ranks: impl IntoIterator<Item = u32>) -> Result<(), String> {
        let outside = ranks.into_iter().find(|rank| *rank >= self.0);
        outside.map_or(Ok(()), |rank| Err(format!("a job of {} ranks has no rank {rank}", self.0)))
    }

    fn check_spread(&self, it: &Spread) -> Result<(), String> {
        self.has([it.min_rank, it.max_rank]).and(times([it.total, it.min, it.max]))
    }

    fn check_cost(&self, it: &Cost) -> Result<(), String> {
        self.check_spread(&it.seconds).and(times([it.waiting]))?;
        part("waiting", it.waiting, it.seconds.total)
    }
}

fn times(seconds: impl IntoIterator<Item = f64>) -> Result<(), String> {
    let odd = seconds.into_iter().find(|it| !(0.0..=MAX_SECONDS).contains(it));
    odd.map_or(Ok(()), |seconds| Err(format!("{seconds:?} s is not a possible time")))
}

/// A part may exceed its whole a little, since a job that is stopped is read while it runs.
fn part(name: &str, part: f64, whole: f64) -> Result<(), String> {
    require(part <= 1.5 * whole + 1.0, || format!("{part} s of its {whole} s are in {name}"))
}

fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem()) }
}

fn within(
    place: std::fmt::Arguments<'_>,
    check: impl FnOnce() -> Result<(), String>,
) -> Result<(), String> {
    check().map_err(|problem| format!("in {place}, {problem}"))
}
