//! Transfers follow the program's pages, whatever it does to them in between.

use std::{
    ffi::c_void,
    os::unix::process::CommandExt,
    process::Command,
    ptr, slice,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use rustix::{
    fs::{MemfdFlags, ftruncate, memfd_create},
    mm::{self, Advice, MapFlags, MremapFlags, ProtFlags},
};
use twill_transport::{Access, Link, Operation, PeerAddress, Region, RegisteredMemory, Transport};

use crate::common::{identity, open, pattern, region, transfer, until};

const LEN: usize = 32 << 10;
const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

struct Pair {
    link: Box<dyn Link>,
    owner: Box<dyn Transport>,
    _reader: Box<dyn Transport>,
}

impl Pair {
    fn new() -> Self {
        let [mut reader, owner] = [0, 1].map(|rank| open(identity(rank)));
        let link =
            reader.connect(&PeerAddress { identity: identity(1), address: &owner.address() });
        Self { link: link.unwrap(), owner, _reader: reader }
    }

    fn register(&self, bytes: &mut [u8], access: Access) -> RegisteredMemory {
        // SAFETY: each test's memory outlives its registrations.
        unsafe { self.owner.registry().unwrap().register(region(bytes), access) }.unwrap()
    }

    /// Fills `there` anew and gets it into `here`. Returns whether the bytes came, and the key.
    ///
    /// # Safety
    /// Both are `LEN` bytes that nothing else uses.
    unsafe fn get(&mut self, seed: usize, there: *mut c_void, here: *mut c_void) -> (bool, u32) {
        // SAFETY: the caller's promise.
        let [there, here] =
            [there, here].map(|it| unsafe { slice::from_raw_parts_mut(it.cast(), LEN) });
        there.copy_from_slice(&pattern(seed, LEN));
        let registration = self.register(there, Access::Read);
        transfer(&mut *self.link, Operation::Get, here, registration.key);
        (here == there, registration.key.rkeys[0])
    }
}

unsafe fn map(at: *mut c_void, len: usize, flags: MapFlags) -> *mut c_void {
    // SAFETY: the caller replaces only its own mappings.
    unsafe { mm::mmap_anonymous(at, len, WRITABLE, MapFlags::PRIVATE | flags) }.unwrap()
}

fn fresh() -> *mut c_void {
    // SAFETY: the kernel chooses the address.
    unsafe { map(ptr::null_mut(), LEN, MapFlags::empty()) }
}

/// An address far from any that the kernel chooses, so that no other thread takes it while it is free.
fn secluded() -> *mut c_void {
    let at = ptr::without_provenance_mut((fastrand::usize(1 << 8..1 << 16)) << 28);
    // SAFETY: it replaces nothing.
    unsafe { map(at, LEN, MapFlags::FIXED_NOREPLACE) }
}

/// A buffer of `LEN` bytes, and what gives it other pages.
type Case = (&'static str, *mut c_void, Box<dyn Fn(*mut c_void)>);

fn cases() -> Vec<Case> {
    let case = |name, start, change: fn(*mut c_void)| (name, start, Box::new(change) as _);
    // SAFETY: each changes only its own buffer, while that is not borrowed. Only the main thread's
    // allocator moves the break, and that thread waits for the tests.
    unsafe {
        let moved = MremapFlags::MAYMOVE;
        let page = rustix::param::page_size();
        libc::sbrk(libc::sbrk(0).align_offset(page) as isize);
        let mut cases: Vec<Case> = vec![
            case("munmap", secluded(), |at| {
                mm::munmap(at, LEN).unwrap();
                map(at, LEN, MapFlags::FIXED_NOREPLACE);
            }),
            case("a raw system call", secluded(), |at| {
                assert_eq!(libc::syscall(libc::SYS_munmap, at, LEN), 0);
                map(at, LEN, MapFlags::FIXED_NOREPLACE);
            }),
            case("MAP_FIXED on one page", fresh(), |at| {
                _ = map(at.byte_add(LEN / 2), 1, MapFlags::FIXED)
            }),
            case("MADV_DONTNEED", fresh(), |at| {
                mm::madvise(at, LEN, Advice::LinuxDontNeed).unwrap()
            }),
            (
                "mremap onto it",
                fresh(),
                Box::new(move |at| _ = mm::mremap_fixed(fresh(), LEN, LEN, moved, at).unwrap()),
            ),
            (
                "mremap of it",
                secluded(),
                Box::new(move |at| {
                    mm::mremap_fixed(at, LEN, LEN, moved, fresh()).unwrap();
                    map(at, LEN, MapFlags::FIXED_NOREPLACE);
                }),
            ),
            case("brk", libc::sbrk(LEN as isize), |at| {
                assert_eq!(libc::sbrk(-(LEN as isize)), at.byte_add(LEN));
                assert_eq!(libc::sbrk(LEN as isize), at);
            }),
        ];
        for (name, flags) in [
            ("truncation", MapFlags::SHARED),
            ("truncation under a private mapping", MapFlags::PRIVATE),
        ] {
            let file = memfd_create("pages", MemfdFlags::CLOEXEC).unwrap();
            ftruncate(&file, LEN as u64).unwrap();
            let start = mm::mmap(ptr::null_mut(), LEN, WRITABLE, flags, &file, 0).unwrap();
            cases.push((
                name,
                start,
                Box::new(move |_| {
                    [0, LEN as u64].iter().for_each(|len| ftruncate(&file, *len).unwrap())
                }),
            ));
        }
        cases
    }
}

#[test]
#[ignore = "needs an RDMA device that pins pages"]
fn no_registration_goes_stale_however_its_pages_leave() {
    let (mut pair, other) = (Pair::new(), fresh());
    for (name, start, change) in cases() {
        for [there, here] in [[start, other], [other, start]] {
            // SAFETY: the buffers are this test's own.
            let mut get = |seed| unsafe { pair.get(seed, there, here) };
            if !name.starts_with("truncation") {
                until("the registration is cached", || get(1) == get(2));
            }
            assert!(get(3).0);
            change(start);
            assert!(get(4).0, "stale bytes after {name}");
        }
        // With invalidation switched off by a false promise, the same change must give stale bytes.
        let (mut pair, buffer) = (Pair::new(), Region { start: start.cast(), len: LEN });
        // SAFETY: the adapter then reads pages that it has pinned, and nothing else.
        unsafe {
            let _promise = pair.owner.registry().unwrap().cache_registrations(buffer);
            assert!(pair.get(5, start, other).0);
            change(start);
            assert!(!pair.get(6, start, other).0, "{name} shows nothing on this device");
        }
    }
}

#[test]
#[ignore = "needs an RDMA device that pins pages"]
fn no_registration_goes_stale_when_another_thread_frees_its_address() {
    let (mut pair, here, there) = (Pair::new(), fresh(), secluded());
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        // Its changes keep events unread, and the list of mappings moving.
        scope.spawn(|| {
            let (pair, churned) = (Pair::new(), fresh());
            while !is_done.load(Relaxed) {
                // SAFETY: the buffer is this thread's own.
                drop(pair.register(
                    unsafe {
                        slice::from_raw_parts_mut(map(churned, LEN, MapFlags::FIXED).cast(), LEN)
                    },
                    Access::Read,
                ));
            }
        });
        let _stop = scopeguard::guard((), |()| is_done.store(true, Relaxed));
        for round in 0..40 {
            // SAFETY: the buffers are this test's own. The address is taken again as soon as it is
            // free, which is before `munmap` returns.
            unsafe {
                assert!(
                    (0..3).all(|turn| pair.get(3 * round + turn, there, here).0),
                    "round {round}"
                );
                let address = there.expose_provenance();
                scope.spawn(move || {
                    mm::munmap(ptr::with_exposed_provenance_mut(address), LEN).unwrap()
                });
                let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
                until("the address is free", || {
                    mm::mmap_anonymous(there, LEN, WRITABLE, flags).is_ok()
                });
            }
        }
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_mapping_of_which_a_part_is_cached_can_still_grow() {
    let mut pair = Pair::new();
    // SAFETY: the buffers are this test's own.
    unsafe {
        let (whole, other) = (map(ptr::null_mut(), 3 * LEN, MapFlags::empty()), fresh());
        until("it is cached", || {
            pair.get(1, whole.byte_add(LEN), other) == pair.get(2, whole.byte_add(LEN), other)
        });
        mm::mremap(whole, 3 * LEN, 6 * LEN, MremapFlags::MAYMOVE).unwrap();
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn registered_memory_stays_with_the_parent_across_fork_and_exec() {
    let (mut there, mut here) = (pattern(1, LEN), vec![0; LEN]);
    let mut pair = Pair::new();
    let registration = pair.register(&mut there, Access::Read);
    transfer(&mut *pair.link, Operation::Get, &mut here, registration.key);

    let mut command = Command::new("ls");
    // SAFETY: the closure does nothing. Having one makes this a real `fork`.
    let child =
        unsafe { command.args(["-l", "/proc/self/fd"]).pre_exec(|| Ok(())) }.output().unwrap();
    let inherited = String::from_utf8_lossy(&child.stdout);
    assert!(child.status.success() && !inherited.contains("infiniband"), "{inherited}");

    there.copy_from_slice(&pattern(2, LEN));
    transfer(&mut *pair.link, Operation::Get, &mut here, registration.key);
    assert!(here == there, "the adapter reads the pages from before the fork");
}
