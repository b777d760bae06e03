//! What this process has asked of the adapter.

use std::ffi::{CStr, c_char};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

macro_rules! counts {
    ($($count:ident $name:literal,)*) => {
        #[derive(Clone, Copy)]
        pub enum Count { $($count),* }
        const NAMES: &[&str] = &[$($name),*];
    };
}

counts! {
    Doorbells "doorbells",
    BlueflameDoorbells "blueflame_doorbells",
    CqDoorbells "cq_doorbells",
    Wqes "wqes",
    Sends "wqes_send",
    SendsWithImmediate "wqes_send_imm",
    Writes "wqes_write",
    WritesWithImmediate "wqes_write_imm",
    Reads "wqes_read",
    CompareSwaps "wqes_cmp_swap",
    FetchAdds "wqes_fetch_add",
    InlineWqes "wqes_inline",
    DatagramWqes "wqes_ud",
    SendCqes "send_cqes",
    ReceiveCqes "receive_cqes",
    ErrorCqes "error_cqes",
    ScatteredReceives "scattered_receives",
    RnrWaits "rnr_waits",
    CompletionEvents "completion_events",
    Registrations "registrations",
    RelaxedRegistrations "relaxed_registrations",
    Cqs "cqs",
    WideCqs "cqs_128",
    Qps "qps",
    SharedDoorbellQps "shared_doorbell_qps",
    ThreadDomainQps "thread_domain_qps",
    ThreadDomainUars "thread_domain_uars",
}

static VALUES: [AtomicU64; NAMES.len()] = [const { AtomicU64::new(0) }; NAMES.len()];

impl Count {
    pub fn add(self) {
        VALUES[self as usize].fetch_add(1, Relaxed);
    }

    pub fn add_if(self, condition: bool) {
        if condition {
            self.add();
        }
    }
}

/// The count of that name so far, or -1. A program finds this function with `dlsym`.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5_standin_count(name: *const c_char) -> i64 {
    // SAFETY: the caller passes a terminated string.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    let index = NAMES.iter().position(|known| known.as_bytes() == name);
    index.map_or(-1, |index| VALUES[index].load(Relaxed) as i64)
}

/// Lines of a name and a count, kept current so that a process that is killed leaves them too.
pub struct CountsFile {
    file: File,
    written: Option<[u64; NAMES.len()]>,
}

impl CountsFile {
    pub fn create(directory: &Path) -> io::Result<Self> {
        let file = File::create(directory.join(std::process::id().to_string()))?;
        Ok(Self { file, written: None })
    }

    pub fn update(&mut self) {
        let values = VALUES.each_ref().map(|value| value.load(Relaxed));
        if self.written != Some(values) {
            let lines = NAMES.iter().zip(values).map(|(name, value)| format!("{name} {value}\n"));
            // Counts only grow, so the new text covers the old.
            let outcome = self.file.write_all_at(String::from_iter(lines).as_bytes(), 0);
            self.written = outcome.ok().map(|()| values);
        }
    }
}
