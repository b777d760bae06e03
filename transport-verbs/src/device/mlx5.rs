//! The one thing that only the mlx5 provider can be asked for: completions of 128 bytes.

use std::{ffi::c_void, mem::transmute};

use super::Device;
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

/// Makes a queue whose completions carry a message of up to 64 bytes, which spares the adapter a
/// second write over PCIe. Null unless `device` is an mlx5 one that can.
///
/// # Safety
/// As for ibv_create_cq_ex(3).
pub(super) unsafe fn create_wide_queue(
    device: &Device,
    wanted: &mut sys::ibv_cq_init_attr_ex,
) -> *mut sys::ibv_cq_ex {
    // SAFETY: libibverbs has loaded the provider if it drives a device, and never unloads it. The
    // names are C strings, and the functions have the types of their manual pages.
    unsafe {
        let provider = libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if provider.is_null() || !device.is_of_the_system() {
            return std::ptr::null_mut();
        }
        let is_supported = libc::dlsym(provider, c"mlx5dv_is_supported".as_ptr());
        let create = libc::dlsym(provider, c"mlx5dv_create_cq".as_ptr());
        match (
            transmute::<*mut c_void, Option<IsSupported>>(is_supported),
            transmute::<*mut c_void, Option<CreateQueue>>(create),
        ) {
            (Some(is_supported), Some(create)) if is_supported((*device.raw()).device) => {
                let mut wide = QueueAttributes {
                    comp_mask: MASK_CQE_SIZE,
                    cqe_comp_res_format: 0,
                    flags: 0,
                    cqe_size: 128,
                };
                create(device.raw(), wanted, &mut wide)
            }
            _ => std::ptr::null_mut(),
        }
    }
}
