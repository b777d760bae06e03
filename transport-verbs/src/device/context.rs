//! An open device.

use std::{
    fs, io,
    mem::offset_of,
    os::fd::{AsFd, BorrowedFd},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{Library, Raw, check, mlx5::WideQueues, never_block, text};
use crate::sys::{self, Api, Blank};

/// An open adapter. Its descriptor is readable while an asynchronous [`Event`](super::Event) waits.
#[derive(Clone)]
pub struct Device(Arc<Context>);

struct Context {
    raw: Raw<sys::ibv_context>,
    library: Library,
    name: String,
    directory: PathBuf,
    attributes: DeviceAttributes,
    wide_queues: Option<WideQueues>,
}

/// A device's identity and limits, from ibv_query_device(3).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceAttributes {
    /// The firmware's version.
    pub firmware: String,
    /// The node's globally unique id.
    pub guid: u64,
    /// The vendor's IEEE id.
    pub vendor: u32,
    /// The vendor's number for the model.
    pub part: u32,
    /// Whether it has unreliable datagrams, as all but iWARP adapters have.
    pub datagrams: bool,
    /// The most queue pairs of all processes together.
    pub queue_pairs: u32,
    /// The number of ports, which count from 1.
    pub ports: u8,
    /// The most requests on a queue pair's send or receive queue.
    pub queue_depth: u32,
    /// The most segments in a request.
    pub segments: u32,
    /// The most entries of a completion queue.
    pub completions: u32,
    /// The most requests on a shared receive queue, or 0 if there are no such queues.
    pub shared_receives: u32,
    /// The most registrations.
    pub registrations: u32,
    /// The most reads and atomics in flight on a queue pair, as initiator or as target.
    pub reads_in_flight: u8,
    /// Whether it has 64-bit atomics.
    pub atomics: bool,
    /// Whether they are also atomic with the CPU's and other adapters' (`IBV_ATOMIC_GLOB`).
    pub global_atomics: bool,
}

impl Device {
    /// # Safety
    /// `device` is in a live list of `library`.
    pub(super) unsafe fn open(library: Library, device: *mut sys::ibv_device) -> io::Result<Self> {
        let api = library.api;
        // SAFETY: the caller's promise.
        let wide_queues =
            library.provider.is_none().then(|| unsafe { WideQueues::find(device) }).flatten();
        // SAFETY: the caller's promise.
        let (raw, device) = unsafe { (Raw::new((api.ibv_open_device)(device))?, &*device) };
        let (name, directory) = (text(&device.name), text(&device.ibdev_path).into());
        let mut context = Context {
            raw,
            library,
            name,
            directory,
            attributes: DeviceAttributes::default(),
            wide_queues,
        };
        let mut found = sys::ibv_device_attr::blank();
        // SAFETY: the context is open.
        check(unsafe { (api.ibv_query_device)(context.raw.get(), &mut found) })?;
        let count = |value: i32| value.max(0) as u32;
        context.attributes = DeviceAttributes {
            firmware: text(&found.fw_ver),
            guid: u64::from_be(found.node_guid),
            vendor: found.vendor_id,
            part: found.vendor_part_id,
            datagrams: matches!(
                device.transport_type,
                sys::IBV_TRANSPORT_IB | sys::IBV_TRANSPORT_UNSPECIFIED
            ),
            queue_pairs: count(found.max_qp),
            ports: found.phys_port_cnt,
            queue_depth: count(found.max_qp_wr),
            segments: count(found.max_sge),
            completions: count(found.max_cqe),
            shared_receives: if found.max_srq > 0 { count(found.max_srq_wr) } else { 0 },
            registrations: count(found.max_mr),
            reads_in_flight: found.max_qp_rd_atom.min(found.max_qp_init_rd_atom).clamp(0, 255)
                as u8,
            atomics: found.atomic_cap != sys::IBV_ATOMIC_NONE,
            global_atomics: found.atomic_cap == sys::IBV_ATOMIC_GLOB,
        };
        let device = Self(Arc::new(context));
        never_block(device.as_fd())?;
        Ok(device)
    }

    /// The kernel's name for it, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its directory in sysfs, which has the counters, and the PCI function under `device`.
    pub fn directory(&self) -> &Path {
        &self.0.directory
    }

    /// Its identity and limits.
    pub fn attributes(&self) -> &DeviceAttributes {
        &self.0.attributes
    }

    /// Whether any of `cpus` is in the device's NUMA node, if the kernel knows.
    pub fn is_near(&self, cpus: &[usize]) -> Option<bool> {
        let list = fs::read_to_string(self.directory().join("device/local_cpulist")).ok()?;
        list.trim().split(',').try_fold(false, |near, range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let range = first.parse::<usize>().ok()?..=last.parse().ok()?;
            Some(near || cpus.iter().any(|cpu| range.contains(cpu)))
        })
    }

    /// Whether both are handles of one open context. Objects of different ones do not mix.
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn wide_queues(&self) -> Option<WideQueues> {
        self.0.wide_queues
    }

    pub(super) fn api(&self) -> &'static Api {
        self.0.library.api
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_context {
        self.0.raw.get()
    }

    /// The provider's functions for the data path.
    pub(super) fn operations(&self) -> &sys::ibv_context_ops {
        // SAFETY: the table does not change while the context is open.
        unsafe { &(*self.raw()).ops }
    }

    /// The provider's extended function at `offset` in a [`sys::verbs_context`], if it has it.
    ///
    /// # Safety
    /// The field at `offset` is an `Option<F>`.
    pub(super) unsafe fn extended_at<F>(&self, offset: usize) -> Option<F> {
        let context = self.raw();
        // The table lies before the context, and grows at its front.
        let table = context.wrapping_byte_sub(offset_of!(sys::verbs_context, context));
        let table = table.cast::<sys::verbs_context>();
        // SAFETY: an extended context has the marker, and `sz` says how much of the table exists.
        unsafe {
            let exists = (*context).abi_compat.addr() == usize::MAX
                && (&raw const (*table).sz).read() >= size_of::<sys::verbs_context>() - offset;
            exists.then(|| table.byte_add(offset).cast::<Option<F>>().read())?
        }
    }
}

/// The extended function of `$device` with this name, if its provider has it.
macro_rules! extended {
    ($device:expr, $name:ident) => {{
        fn read<F>(
            device: &$crate::device::Device,
            _: fn(&sys::verbs_context) -> &Option<F>,
        ) -> Option<F> {
            // SAFETY: the closure below gives `F` the type of this very field.
            unsafe { device.extended_at(std::mem::offset_of!(sys::verbs_context, $name)) }
        }
        read($device, |table| &table.$name)
    }};
}
pub(super) use extended;

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).async_fd) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: everything that was made from the context held it, and so is gone.
        unsafe { (self.library.api.ibv_close_device)(self.raw.get()) };
    }
}
