//! The one thing that only the mlx5 provider can be asked for: completions of 128 bytes.

use std::{ffi::c_void, mem::transmute, ptr::NonNull};

use crate::sys;

/// `struct mlx5dv_cq_init_attr` of mlx5dv_create_cq(3).
#[repr(C)]
struct QueueAttributes {
    comp_mask: u64,
    cqe_comp_res_format: u8,
    flags: u32,
    cqe_size: u16,
}

const MASK_CQE_SIZE: u64 = 1 << 2;

type IsSupported = unsafe extern "C" fn(*mut sys::ibv_device) -> bool;
type CreateQueue = unsafe extern "C" fn(
    *mut sys::ibv_context,
    *mut sys::ibv_cq_init_attr_ex,
    *mut QueueAttributes,
) -> *mut sys::ibv_cq_ex;

/// Makes queues whose completions carry a message of up to 64 bytes, which spares the adapter a second
/// write over PCIe.
#[derive(Clone, Copy)]
pub(super) struct WideQueues(CreateQueue);

impl WideQueues {
    /// `None` unless the mlx5 provider drives `device`. It takes the loader's lock.
    ///
    /// # Safety
    /// `device` is one of the system's libibverbs.
    pub unsafe fn find(device: *mut sys::ibv_device) -> Option<Self> {
        // SAFETY: libibverbs has loaded the provider if it drives a device, and never unloads it. The
        // names are C strings, and the functions have the types of their manual pages.
        unsafe {
            let provider =
                libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            let provider = NonNull::new(provider)?.as_ptr();
            let is_supported = libc::dlsym(provider, c"mlx5dv_is_supported".as_ptr());
            let create = libc::dlsym(provider, c"mlx5dv_create_cq".as_ptr());
            let create = transmute::<*mut c_void, Option<CreateQueue>>(create)?;
            transmute::<*mut c_void, Option<IsSupported>>(is_supported)?(device)
                .then_some(Self(create))
        }
    }

    /// # Safety
    /// As for ibv_create_cq_ex(3), on the device that this was found for.
    pub unsafe fn create(
        self,
        context: *mut sys::ibv_context,
        wanted: &mut sys::ibv_cq_init_attr_ex,
    ) -> *mut sys::ibv_cq_ex {
        let mut wide = QueueAttributes {
            comp_mask: MASK_CQE_SIZE,
            cqe_comp_res_format: 0,
            flags: 0,
            cqe_size: 128,
        };
        // SAFETY: the caller's promise.
        unsafe { self.0(context, wanted, &mut wide) }
    }
}
