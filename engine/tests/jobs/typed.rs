//! The kinds of buffer, values, objects and futures, in tests as a user's crate would write them.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    pin::pin,
    process::Command,
    sync::{Arc, Mutex},
    task::{Context, Waker},
};

use ndarray::{Array3, s};
use twill::{
    Communicator, Data, Displaced, ErrorClass, Located, Multiple, Result, Selection, SelectionMut,
    datatype::Datatype,
    io::{At, Mode, Representation, View},
    op::Op,
};

#[derive(Clone, Copy, Debug, PartialEq, Data)]
enum Phase {
    Solid = 1,
    Liquid = 0x0101_0000,
}

#[derive(Clone, Copy, Debug, PartialEq, Data)]
struct Cell<T> {
    flags: [bool; 3],
    value: T,
    state: (Phase, char),
}

fn cell(index: usize) -> Cell<f64> {
    let phase = if index.is_multiple_of(3) { Phase::Solid } else { Phase::Liquid };
    Cell {
        flags: [index.is_multiple_of(2), true, false],
        value: index as f64,
        state: (phase, '\u{1f600}'),
    }
}

fn class<T>(result: Result<T>) -> Option<ErrorClass> {
    result.err().map(|it| it.class())
}

/// They take 19 bytes, so the fragments of a long message cut through them.
#[twill::test(ranks = 3)]
fn padded_structs_go_through_every_kind_of_call(world: &Communicator) -> Result<()> {
    let (rank, len) = (world.rank() as usize, 20_000);
    let all: Vec<_> = (0..3 * len).map(cell).collect();
    let mut got = vec![cell(1); 3 * len];
    let (next, previous) = (rank as u32 + 1, rank as u32 + 2);
    let status =
        world.sendrecv(&all, next % 3, &mut got, previous % 3, (next as i32 % 3, rank as i32))?;
    assert_eq!((status.count::<Cell<f64>>(), status.bytes, got == all), (3 * len, 57 * len, true));
    assert!(world.allgather_vec(&all[rank * len..][..len])? == all);

    got.fill(cell(if rank == 1 { 5 } else { 0 }));
    let mut every_other = SelectionMut::strided(&mut got, len, 1, 2)?;
    world.scope(|scope| world.nonblocking(scope).bcast(&mut every_other, 1).map(drop))?;
    assert_eq!(got[2 * len - 2..][..2], [cell(5), cell(if rank == 1 { 5 } else { 0 })]);

    let sum = |a: Cell<f64>, b: Cell<f64>| Cell { value: a.value + b.value, ..a };
    world.allreduce(&all, &mut got, &sum)?;
    assert!(got.iter().zip(&all).all(|(got, one)| *got == Cell { value: 3.0 * one.value, ..*one }));
    Ok(())
}

#[twill::test]
fn bytes_that_are_no_value_are_an_error_and_are_not_stored(world: &Communicator) -> Result<()> {
    let (mut flags, mut letters) = ([false; 3], ['a'; 2]);
    if world.rank() == 0 {
        (0..6).try_for_each(|_| world.send(&[1u8, 2, 1], 1, 0))?;
        return world.bcast(&mut ['b' as u32, 0xd800], 0);
    }
    let classes = [
        class(world.recv(&mut flags, 0, 0)),
        class(world.recv_vec::<bool>(0, 0)),
        class(world.recv_value::<Phase>(0, 0)),
        class(world.scope(|scope| world.irecv(scope, &mut flags, 0, 0).map(std::mem::forget))),
        class(world.scope(|scope| world.irecv(scope, &mut flags, 0, 0)?.wait())),
        class(pollster::block_on(world.futures().recv(flags, 0, 0))),
        class(world.bcast(&mut letters, 0)),
    ];
    assert_eq!(classes, [Some(ErrorClass::Type); 7]);
    assert_eq!((flags.map(u8::from), letters), ([1, 0, 1], ['b', 'a']));
    Ok(())
}

#[twill::test(ranks = 1)]
fn selections_and_arrays_send_their_elements_in_row_major_order(
    world: &Communicator,
) -> Result<()> {
    let cube = Array3::from_shape_fn((3, 4, 5), |(x, y, z)| 100 * x + 10 * y + z);
    let (flat, mut other) = (cube.as_slice().unwrap(), Array3::zeros((3, 4, 5)));
    let face = Selection::subarray(flat, [3, 4, 5], [0..3, 2..3, 3..5])?;
    assert_eq!(world.allgather_vec(&face)?, [23, 24, 123, 124, 223, 224]);
    let picked =
        Selection::with_datatype(flat, &Datatype::of::<usize>().indexed(&[1, 2], &[59, 5])?)?;
    assert_eq!(world.allgather_vec(&picked)?, [234, 10, 11]);
    let (from, to) = (cube.slice(s![..;-1, 1, ..;2]), other.slice_mut(s![.., 1.., 4]));
    world.sendrecv(&from, 0, &mut to.reversed_axes(), 0, 0)?;
    assert_eq!((other.slice(s![.., 1.., 4]).t(), other.sum()), (from, from.sum()));

    let mut small = [0u8; 6];
    let refused = [
        class(Selection::subarray(&small, [2, 3], [0..2, 1..4])),
        class(Selection::strided(&small, 3, 2, 3)),
        class(Selection::with_datatype(&small, &Datatype::of::<u8>().vector(2, 1, -1)?)),
        class(SelectionMut::subarrays(&mut small, [2, 3], [[0..1, 0..3], [0..2, 2..3]])),
    ];
    assert_eq!(refused, [Some(ErrorClass::Arg); 4]);
    assert_eq!(class(Selection::subarray(&small, [2, 4], [0..1, 0..1])), Some(ErrorClass::Count));
    Ok(())
}

#[twill::test(ranks = 3)]
fn values_and_vectors_come_back(world: &Communicator) -> Result<()> {
    let rank = world.rank();
    assert_eq!(world.reduce_value(rank, &Op::SUM, 2)?, (rank == 2).then_some(3));
    assert_eq!(world.scan_value(rank + 1, &Op::PROD)?, [1, 2, 6][rank as usize]);
    let value = [f64::NAN, 2.0, 2.0][rank as usize];
    let found = world.allreduce_value(Located { value, index: 10 - rank }, &Op::MINLOC)?;
    assert_eq!(found, Located { value: 2.0, index: 8 });
    assert_eq!(world.scatter_vec("abcd", &[0, 3, 1], 0)?, [&b""[..], b"abc", b"d"][rank as usize]);

    let (mut own, mut all) = ([rank; 2], [9; 7]);
    world.sendrecv_replace(&mut own, (rank + 1) % 3, (rank + 2) % 3, 0)?;
    world.allgatherv(&own, &mut all, &Displaced { counts: &[2; 3], displacements: &[5, 0, 2] })?;
    assert_eq!(all, [0, 0, 1, 1, 9, 2, 2]);
    let overlapping = Displaced { counts: &[2; 3], displacements: &[0, 1, 4] };
    assert_eq!(class(world.allgatherv(&own, &mut all, &overlapping)), Some(ErrorClass::Buffer));
    twill::reduce_local(&[3, 5], &mut own, &Op::MAX)?;
    assert_eq!(own, [3, 5]);
    Ok(())
}

#[twill::test(ranks = 2)]
fn only_the_root_judges_its_buffer_and_no_element_is_split(world: &Communicator) -> Result<()> {
    let mut all = vec![0; if world.rank() == 0 { 3 } else { 0 }];
    world.gatherv(&vec![7; 1 + world.rank() as usize], &mut all, &[1, 2], 0)?;
    world.reduce_in_place(&mut [1], &twill::Commutative(|a: i32, b: i32| a + b), 0)?;
    let line = world.cart_create([0], [true])?;
    assert_eq!(class(line.neighbour_alltoall(&[0.0; 3], &mut [0.0; 3])), Some(ErrorClass::Count));
    assert!(line.scatter_vec(&all, &[1, 1], 0).is_err());
    Ok(())
}

#[twill::test(ranks = 1)]
fn an_invalid_element_hides_no_other_request_that_has_ended(world: &Communicator) -> Result<()> {
    let mut flags = [[false], [false]];
    world.scope(|scope| {
        let mut requests = flags.each_mut().map(|it| world.irecv(scope, it, 0, 0).unwrap());
        [1u8, 2].iter().try_for_each(|it| world.ssend(it, 0, 0))?;
        assert_eq!(class(twill::wait_some(&mut requests)), Some(ErrorClass::Type));
        assert_eq!(twill::wait_some(&mut requests)?[0].0, 0);
        Ok(())
    })
}

/// The barrier queues behind a reduction that the progress thread may not run.
#[twill::test]
fn a_future_ends_though_it_needs_the_programs_thread(world: &Communicator) -> Result<()> {
    if world.rank() == 1 {
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    let sum = world.futures().allreduce_in_place(1, &|a: u32, b: u32| a + b);
    pollster::block_on(world.futures().barrier())?;
    assert_eq!(pollster::block_on(sum)?, 2);
    Ok(())
}

#[twill::test]
fn structs_are_stored_in_files(world: &Communicator) -> Result<()> {
    let (id, mut both) = (world.allreduce_value(std::process::id(), &Op::MAX)?, [cell(9); 2]);
    let mode = Mode::READ_WRITE | Mode::CREATE | Mode::DELETE_ON_CLOSE;
    let file = world.open(std::env::temp_dir().join(format!("twill-cells-{id}")), mode)?;
    file.write_all(At::Shared, &cell(world.rank() as usize))?;
    file.read_all(0, &mut both)?;
    assert_eq!((both, file.size()?), ([cell(0), cell(1)], 38));
    file.set_view(View { representation: Representation::EXTERNAL32, ..View::default() })?;
    assert_eq!(class(file.write(0, &both)), Some(ErrorClass::Conversion));
    file.close()
}

/// As programs for the released API pass them.
#[twill::test(ranks = 1)]
fn a_slice_may_come_in_any_of_its_containers(world: &Communicator) -> Result<()> {
    fn twice<E: bytemuck::Pod>(world: &Communicator, data: &[E], buffer: &mut [E]) -> Result<()> {
        world.allgather(data, buffer)?;
        world.gatherv::<E>(data, buffer, &vec![data.len()].into_boxed_slice(), 0)
    }
    let (shared, guarded) = (Arc::<[[f32; 2]]>::from([[1.0, 2.0]]), Mutex::new(vec![[0.0; 2]]));
    twice(world, &shared, &mut guarded.lock().unwrap())?;
    world.allgather(&shared, &mut guarded.lock().unwrap())?;
    world.allgather::<u8>(&[], &mut [])?;
    assert_eq!(guarded.into_inner().unwrap(), [[1.0, 2.0]]);
    Ok(())
}

#[twill::test(ranks = 3)]
fn any_serde_value_is_sent_and_a_failure_keeps_no_rank_waiting(world: &Communicator) -> Result<()> {
    let rank = world.rank();
    let json = |rank: u32| serde_json::json!({ "rank": rank, "list": [null, 1.5, "text"] });
    let all: Vec<_> = (0..3).map(json).collect();
    assert_eq!(world.scatter_objects(&all, 1)?, json(rank));
    assert_eq!(world.alltoall_objects(&all)?, vec![json(rank); 3]);
    world.send_object(&BTreeMap::from([((1, 2), u128::MAX)]), rank, 0)?;
    assert_eq!(world.recv_object::<BTreeMap<(u8, u8), u128>>(rank, 0)?.0[&(1, 2)], u128::MAX);
    world.send_object("text", rank, 0)?;
    assert_eq!(class(world.recv_object::<f64>(rank, 0)), Some(ErrorClass::Type));

    // A cell cannot be serialized while it is borrowed.
    let cell = std::cell::RefCell::new(0);
    let _borrow = (rank == 1).then(|| cell.borrow_mut());
    assert_eq!(class(world.allgather_objects(&cell)), Some(ErrorClass::Type));
    Ok(())
}

/// A buffer whose drop is seen.
struct Watched(Vec<u8>, #[expect(dead_code)] Arc<()>);

impl twill::AsBufferMut<u8> for Watched {
    fn selection_mut(&mut self) -> SelectionMut<'_, u8> {
        self.0.as_mut_slice().into()
    }
}

#[twill::test]
fn a_future_keeps_its_buffer_until_the_engine_is_done_with_it(world: &Communicator) -> Result<()> {
    let alive = Arc::new(());
    let buffer = || Watched(vec![1; 1 << 20], Arc::clone(&alive));
    if world.rank() == 1 {
        world.barrier()?;
        pollster::block_on(world.futures().bcast(vec![2u8; 1 << 20], 1))?;
        return (0..2).try_for_each(|tag| world.send(&[7u8], 0, tag));
    }
    drop(world.futures().bcast(buffer(), 1));
    assert_eq!(Arc::strong_count(&alive), 2);
    drop(world.futures().recv(buffer(), 1, 0));
    std::mem::forget(world.futures().recv(buffer(), 1, 1));
    world.barrier()?;
    // The receive that was dropped has taken nothing.
    assert_eq!(world.recv_value::<u8>(1, 0)?.0, 7);
    while Arc::strong_count(&alive) > 2 {
        world.iprobe(1, 9)?;
    }
    Ok(())
}

/// Only the progress thread can end the receive, since the executor sleeps.
#[twill::test]
fn a_sleeping_executor_is_woken(world: &Communicator<Multiple>) -> Result<()> {
    if world.rank() == 1 {
        return world.send(&world.recv_value::<u8>(0, 0)?.0, 0, 0);
    }
    struct Flag(std::sync::atomic::AtomicBool);
    impl std::task::Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, std::sync::atomic::Ordering::SeqCst);
        }
    }
    let (mut receive, flag) = (pin!(world.futures().recv(0u8, 1, 0)), Arc::new(Flag(true.into())));
    while flag.0.swap(false, std::sync::atomic::Ordering::SeqCst) {
        let waker = Waker::from(Arc::clone(&flag));
        assert!(receive.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    }
    let mut has_asked = false;
    let received = poll_fn(|context| {
        let poll = receive.as_mut().poll(context);
        if !std::mem::replace(&mut has_asked, true) {
            world.send(&5u8, 1, 0).unwrap();
        }
        poll
    });
    let on_another_thread = || pollster::block_on(received);
    assert_eq!(
        std::thread::scope(|threads| threads.spawn(on_another_thread).join()).unwrap()?.0,
        5
    );
    Ok(())
}

/// The next test runs it with a fault.
#[twill::test(ranks = [2, 3])]
fn a_test_runs_on_each_count_of_ranks(world: &Communicator) -> anyhow::Result<()> {
    match std::env::var("FAULT").as_deref() {
        Ok("error") => anyhow::ensure!(world.rank() != 2, "rank 2 is wrong"),
        Ok(_) => drop(world.recv(&mut 0, twill::ANY_SOURCE, 0)?),
        Err(_) => {}
    }
    assert!([2, 3].contains(&world.allreduce_value(1, &Op::SUM)?));
    Ok(())
}

#[test]
fn a_test_fails_with_its_cause_if_a_rank_fails_or_the_job_deadlocks() {
    for (fault, cause) in [("error", "rank 2 is wrong"), ("receive", "deadlock")] {
        let mut test = Command::new(std::env::current_exe().unwrap());
        let ended =
            test.arg("a_test_runs_on_each_count_of_ranks").env("FAULT", fault).output().unwrap();
        let output = String::from_utf8_lossy(&ended.stdout);
        assert!(!ended.status.success() && output.contains(cause), "{output}");
    }
}
