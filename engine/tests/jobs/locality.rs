//! Layouts and splits by hardware, on faked nodes and on the real one.

use twill::{Communicator, Resource, Result, Threading};

use crate::{creation::sum, dynamic::children, harness::job};

const FAKE: &str = "TWILL_FAKE_LAYOUT";

/// The nodes, the most members on one, and whether it is disjoint, which all members must see alike.
fn shape<T: Threading>(comm: &Communicator<T>) -> Result<(usize, usize, bool)> {
    let layout = comm.layout();
    let mine = [layout.nodes(), layout.most_on_a_node(), layout.is_disjoint().into()];
    let mut all = vec![[0; 3]; comm.size() as usize];
    comm.allgather(&[mine], &mut all)?;
    assert!(all.iter().all(|theirs| *theirs == mine), "{all:?}");
    Ok((mine[0], mine[1], layout.is_disjoint()))
}

#[test]
fn ranks_dealt_in_turn_or_unevenly_agree_on_their_layout_after_splits() {
    for (fake, whole, even_ranks) in [
        ("0,1", (2, 3, false), (1, 3, false)),
        ("0,1,2", (3, 2, false), (3, 1, true)),
        ("0:3,1,2", (3, 3, false), (2, 2, false)),
    ] {
        job(5).set(FAKE, fake).run(|world| {
            assert_eq!(shape(world)?, whole);
            if let Some(even) = world.split((world.rank() % 2 == 0).then_some(0), 0)? {
                assert_eq!(shape(&even)?, even_ranks);
            }
            let node = world.split_by_resource(Resource::Node, 0)?.unwrap();
            assert_eq!(node.size() as usize, world.layout().ranks_on_my_node().len());
            assert_eq!(shape(&node)?.0, 1);
            let leaders = world.split((node.rank() == 0).then_some(0), 0)?;
            let spread = leaders.as_ref().map(shape).transpose()?;
            assert!(spread.is_none_or(|spread| spread == (whole.0, 1, true)));
            Ok(())
        });
    }
}

#[test]
fn a_crowded_node_gets_a_level_for_its_domains_also_after_spawn_and_merge() {
    job(2).set(FAKE, "1,0.0:8,0.1:8,0").run_multiple(|universe| {
        let world = universe.world();
        let (inter, is_child) = match universe.take_parent() {
            Some(parents) => (parents, true),
            None => (world.spawn(&[children(18, || ())], 0)?, false),
        };
        let levels = if world.rank() == 0 { 2 } else { 3 };
        if is_child {
            assert_eq!((shape(&world)?, world.layout().levels()), ((2, 17, false), levels));
        }
        let merged = inter.merge(is_child)?;
        assert_eq!((shape(&merged)?, merged.layout().levels()), ((2, 18, false), levels));
        for _ in 0..20 {
            assert_eq!(sum(&merged, merged.rank())?, 190);
        }
        Ok(())
    });
}

#[test]
fn splits_by_hardware_leave_out_ranks_that_span_several_parts() {
    job(6).set(FAKE, "0.0.0,0.0.1,0.1,0,1.0.0:2").run_multiple(|universe| {
        let (world, rank) = (universe.world(), universe.world().rank() as usize);
        let numa = [Some(0), Some(0), Some(1), None, Some(0), Some(0)];
        assert_eq!(universe.locality().numa_domain(), numa[rank]);
        let size = |resource| {
            twill::Result::<u32>::Ok(
                world.split_by_resource(resource, 0)?.map_or(0, |comm| comm.size()),
            )
        };
        assert_eq!(size(Resource::Numa)?, [2, 2, 1, 0, 2, 2][rank]);
        assert_eq!(size(Resource::L3)?, [1, 1, 0, 0, 2, 2][rank]);

        let (mut comm, mut path) = (world, Vec::new());
        while let Some((part, resource)) = comm.split_by_next_level(0)? {
            comm = part;
            path.push(resource);
        }
        assert_eq!(
            path,
            [Resource::Node, Resource::Numa, Resource::L3][..[3, 3, 2, 1, 1, 1][rank]]
        );
        Ok(())
    });
}

#[test]
fn a_process_finds_the_cpus_that_the_kernel_allows_it() {
    job(2).run_multiple(|universe| {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        let (locality, allowed) = (universe.locality(), allowed.unwrap().trim());
        // The kernel lists CPUs that are offline too, where the process is not bound.
        let ends = allowed.split(['-', ',']).map(|cpu| cpu.parse::<u32>().unwrap());
        let (first, last) = (ends.clone().min().unwrap(), ends.max().unwrap());
        assert!(locality.cpus().iter().all(|cpu| (first..=last).contains(&cpu)));
        assert!(first != last || locality.within(Resource::Thread) == Some(first));
        Ok(())
    });
}
