//! How large queues and pools are, given the device and the locked-memory limit.

use std::io;

use twill_transport::{Error, Header};

use crate::{Options, device::DeviceAttributes, unusable};

/// The least locked memory, in bytes, with which the transport opens.
pub const MIN_LOCKED_MEMORY: u64 = 2 << 20;

pub const HEADER: usize = size_of::<Header>();
/// The largest payload of a message.
pub const MAX_PAYLOAD: usize = 8 << 10;
/// A buffer for one message, in whole cache lines.
pub const BUFFER: usize = (HEADER + MAX_PAYLOAD).next_multiple_of(64);
/// The longest inline message, which fills a 256-byte request of common adapters.
pub const MAX_INLINE: usize = 220;
pub const MAX_SEND_QUEUE: usize = 128;
/// The depth of a connection's own receive queue, where there is no shared one.
pub const OWN_RECEIVES: u32 = 32;

/// About what a datagram's buffer takes, and what the kernel pins for a queue pair.
const DATAGRAM_BYTES: u64 = 4 << 10;
const QUEUE_PAIR_BYTES: u64 = 64 << 10;
/// Beyond this an adapter's cache of queue-pair contexts thrashes, and datagrams are faster.
const MAX_CONNECTIONS: usize = 256;

/// How to raise the locked-memory limit.
pub const LIMIT_REMEDY: &str = "raise it with `ulimit -l unlimited` (memlock in \
    /etc/security/limits.conf, LimitMEMLOCK=infinity for slurmd or sshd, or --ulimit memlock=-1 for a \
    container)";

/// The sizes of one VCI's queues and pools on each rail, and the limits of its process.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub datagram_buffers: u32,
    /// What datagrams may bring while the program does not receive.
    pub inbox_bytes: usize,
    /// For the messages of all connections.
    pub receive_buffers: u32,
    /// The buffers that all connections share, for what does not go inline.
    pub send_buffers: usize,
    /// The reliable queue pairs of all VCIs together.
    pub queue_pairs: usize,
    /// The bytes of the program's memory that may be pinned at once, and those that may stay so.
    pub pinned_bytes: usize,
    pub cached_bytes: usize,
    /// The bytes of buffers that all further VCIs may have together.
    pub vci_bytes: usize,
}

impl Sizes {
    /// Under a limit, a quarter each goes to the connections' receives, their queue pairs and the
    /// program's memory. Further VCIs get an eighth, and datagrams a sixteenth.
    pub fn new(options: &Options, devices: &[&DeviceAttributes]) -> Result<Self, Error> {
        let (limit, rails) = (options.locked_memory.unwrap_or(u64::MAX), devices.len() as u64);
        if limit < MIN_LOCKED_MEMORY {
            let (found, needed) = (limit >> 10, MIN_LOCKED_MEMORY >> 10);
            return Err(unusable(format!(
                "the locked-memory limit is {found} KiB, and at least {needed} KiB is needed; \
                 {LIMIT_REMEDY}"
            )));
        }
        let receive_buffers =
            (options.receive_memory.min(limit / 4 / rails) / MAX_PAYLOAD as u64) as u32;
        let ranks = options.local_ranks.max(1) as usize;
        // Half of an adapter's queue pairs are left for datagrams, the kernel and other jobs.
        let share = devices.iter().map(|it| it.queue_pairs as usize / 2 / ranks).min().unwrap_or(0);
        let share = share.min((limit / 4 / QUEUE_PAIR_BYTES) as usize);
        let machine = rustix::system::sysinfo();
        let memory = machine.totalram as usize * machine.mem_unit as usize;
        Ok(Self {
            datagram_buffers: ((options.receive_memory / 4).min(limit / 16 / rails)
                / DATAGRAM_BYTES)
                .max(8) as u32,
            inbox_bytes: options.receive_memory as usize,
            receive_buffers,
            send_buffers: (receive_buffers as usize / 8).clamp(8, 256),
            queue_pairs: options.connections.unwrap_or(MAX_CONNECTIONS).min(share),
            pinned_bytes: (limit / 4) as usize,
            cached_bytes: (memory / 2 / ranks).min((limit / 4) as usize),
            vci_bytes: (limit / 8) as usize,
        })
    }

    /// Those of a further VCI, given the first's. It serves few threads, and there may be 63.
    pub fn for_vci(self) -> Self {
        let fewer = |first: u32| (first / 16).max(16).min(first);
        let receive_buffers = fewer(self.receive_buffers);
        let send_buffers = (receive_buffers as usize / 4).clamp(8, self.send_buffers);
        Self {
            datagram_buffers: fewer(self.datagram_buffers),
            receive_buffers,
            send_buffers,
            ..self
        }
    }

    /// About what a VCI pins on a rail that has connections.
    pub fn buffer_bytes(&self) -> usize {
        (self.receive_buffers as usize + self.send_buffers) * BUFFER
            + self.datagram_buffers as usize * DATAGRAM_BYTES as usize * 5 / 4
    }
}

/// The depth of a connection's send queue.
pub fn send_queue_depth(device: &DeviceAttributes) -> u32 {
    device.queue_depth.min(device.completions).clamp(1, MAX_SEND_QUEUE as u32)
}

/// Explains a failure to make something on the device, where a bare `ENOMEM` would not.
pub fn shortage(error: &io::Error, options: &Options) -> String {
    match (error.raw_os_error(), options.locked_memory) {
        (Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN), Some(limit)) => {
            format!("{error}; the locked-memory limit is {} KiB; {LIMIT_REMEDY}", limit >> 10)
        }
        _ => error.to_string(),
    }
}
