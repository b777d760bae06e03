//! User access regions, which are the pages of doorbell registers, and the trap that counts writes.
//!
//! The adapter learns of work from doorbell records, so it needs nothing that is written here. To
//! count, the pages lose all access, and a handler of `SIGSEGV` steps over each store.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};
use std::{mem, ptr};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::io::{DupFlags, Result, dup3};
use rustix::mm::{MprotectFlags, mprotect};
use rustix::param::page_size;

use crate::counts::Count;

/// A BlueFlame register has two halves, which the provider writes in turn.
pub const REGISTER_SIZE: usize = 512;
const FILE_NAME: &str = "mlx5-standin-uars";
const UAR_SIZE: usize = 4096;
const FIRST_REGISTER: usize = 0x800;
const CQ_DOORBELL: usize = 0x20;
const MMAP_ALLOC_WC: usize = 6;

static TRAPPING: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("MLX5_STANDIN_TRAP").is_some_and(|value| value == "1"));
static PAGES: [AtomicUsize; 4096] = [const { AtomicUsize::new(0) }; 4096];
static MAPPED: AtomicUsize = AtomicUsize::new(0);
static PREVIOUS_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

/// Puts a file in place of a context's descriptor, from which the provider will map its UARs.
///
/// `mmap` is not interposed, because Open MPI and UCX hook it in ways that bypass a preloaded one.
pub fn back(context: RawFd) -> Result<()> {
    let file = memfd_create(FILE_NAME, MemfdFlags::CLOEXEC)?;
    // An offset encodes the kind of a page and its index. The file is sparse.
    ftruncate(&file, (1 << 20) * page_size() as u64)?;
    // SAFETY: libibverbs has the descriptor open, and it is not closed here.
    let mut context = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(context) });
    dup3(file, &mut context, DupFlags::CLOEXEC)
}

/// The pages that have been seen, by their inodes and indices.
#[derive(Default)]
pub struct Uars(BTreeSet<(u64, usize)>);

impl Uars {
    /// Finds the pages that the provider has mapped since. Each is mapped before a queue uses it.
    pub fn discover(&mut self) {
        let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
        for line in String::from_utf8_lossy(&maps).lines().filter(|line| line.contains(FILE_NAME)) {
            self.add(line);
        }
    }

    fn add(&mut self, mapping: &str) -> Option<()> {
        let fields: Vec<_> = mapping.split(' ').collect();
        let hex = |text| usize::from_str_radix(text, 16).ok();
        let ((start, end), inode) = (fields[0].split_once('-')?, fields[4].parse().ok()?);
        let pages = (hex(start)?..hex(end)?).step_by(page_size());
        for (page, index) in pages.zip(hex(fields[2])? / page_size()..) {
            if self.0.insert((inode, index)) {
                Count::ThreadDomainUars.add_if(index >> 8 & 0xff == MMAP_ALLOC_WC);
                if *TRAPPING {
                    trap(page);
                }
            }
        }
        Some(())
    }
}

fn trap(page: usize) {
    PAGES[MAPPED.fetch_add(1, Relaxed) % PAGES.len()].store(page, Relaxed);
    // SAFETY: zero is a valid `sigaction`, and the handler has the signature of `SA_SIGINFO`.
    PREVIOUS_ACTION.get_or_init(|| unsafe {
        let [mut action, mut previous]: [libc::sigaction; 2] = mem::zeroed();
        action.sa_sigaction = on_fault as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGSEGV, &action, &mut previous);
        previous
    });
    // SAFETY: the provider only stores to this page, and the handler steps over those stores.
    unsafe { mprotect(page as *mut c_void, page_size(), MprotectFlags::empty()) }
        .expect("a UAR is mapped");
}

extern "C" fn on_fault(_: c_int, info: *mut libc::siginfo_t, context: *mut libc::ucontext_t) {
    // SAFETY: the kernel passes both, and `SIGSEGV` has an address.
    let (address, context) = unsafe { ((*info).si_addr() as usize, &mut *context) };
    let page = address & !(page_size() - 1);
    let ours = page != 0 && PAGES.iter().any(|known| known.load(Relaxed) == page);
    if !ours || step_over_store(context).is_none() {
        let previous = PREVIOUS_ACTION.get().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: this action was installed before. It gets the fault, which happens again.
        unsafe { libc::sigaction(libc::SIGSEGV, previous, ptr::null_mut()) };
        return;
    }
    match (address % UAR_SIZE, address % (REGISTER_SIZE / 2)) {
        (CQ_DOORBELL, _) => Count::CqDoorbells.add(),
        (FIRST_REGISTER.., 0) => Count::Doorbells.add(),
        // A plain doorbell is 8 bytes. A WQE is at least 64, in stores of at most 32.
        (FIRST_REGISTER.., 32) => Count::BlueflameDoorbells.add(),
        _ => {}
    }
}

/// Knows `mov`, `movnti`, and the SSE and two-byte VEX stores.
#[cfg(target_arch = "x86_64")]
fn step_over_store(context: &mut libc::ucontext_t) -> Option<()> {
    let counter = &mut context.uc_mcontext.gregs[libc::REG_RIP as usize];
    // SAFETY: only bytes of the instruction that faulted are read.
    let byte = |at: i64| unsafe { *(at as *const u8) };
    let mut at = *counter;
    while matches!(byte(at), 0x40..=0x4f | 0x66 | 0xf2 | 0xf3) {
        at += 1;
    }
    at += match (byte(at), byte(at + 1)) {
        (0x89, _) => 1,
        (0x0f, 0x11 | 0x29 | 0x7f | 0xc3 | 0xd6 | 0xe7) => 2,
        (0xc5, _) => 3,
        _ => return None,
    };
    let (mode, indexed) = (byte(at) >> 6, byte(at) & 7 == 4);
    at += i64::from(indexed);
    let displacement = match (mode, byte(at) & 7) {
        (0, 5) | (2, _) => 4,
        (1, _) => 1,
        _ => 0,
    };
    *counter = at + 1 + displacement;
    Some(())
}

#[cfg(not(target_arch = "x86_64"))]
fn step_over_store(_: &mut libc::ucontext_t) -> Option<()> {
    None
}
