//! The C interface of libibverbs, which is loaded at run time and never linked.

#[allow(missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]
mod bindings;

use std::{
    ffi::{CStr, c_int, c_uint, c_void},
    mem::transmute,
    sync::OnceLock,
};

pub use bindings::*;

const LIBRARY: &CStr = c"libibverbs.so.1";

macro_rules! api {
    (
        required { $($name:ident: $type:ty;)* }
        optional { $($newer:ident: $newer_type:ty;)* }
    ) => {
        /// The library's exported functions. Posting, polling and notification are not among them:
        /// those go through each device's own tables, [`ibv_context_ops`] and [`verbs_context`].
        pub(crate) struct Api {
            $(pub $name: $type,)*
            $(pub $newer: Option<$newer_type>,)*
        }

        // Holds each signature against the generated one, without linking to anything.
        const _: () = {
            $(let _: $type = bindings::$name;)*
            $(let _: $newer_type = bindings::$newer;)*
        };

        impl Api {
            /// # Safety
            /// `library` is an open handle of libibverbs that is never closed.
            unsafe fn resolve(library: *mut c_void) -> Result<Self, String> {
                // SAFETY: each name ends in a zero, and names a function of the checked type.
                unsafe {
                    let find = |name: &str| libc::dlsym(library, name.as_ptr().cast());
                    Ok(Self {
                        $($name: transmute::<*mut c_void, Option<$type>>(
                            find(concat!(stringify!($name), "\0"))
                        ).ok_or(concat!("libibverbs lacks ", stringify!($name)))?,)*
                        $($newer: transmute::<*mut c_void, Option<$newer_type>>(
                            find(concat!(stringify!($newer), "\0"))
                        ),)*
                    })
                }
            }
        }
    };
}

api! {
    required {
        ibv_get_device_list: unsafe extern "C" fn(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list: unsafe extern "C" fn(*mut *mut ibv_device);
        ibv_open_device: unsafe extern "C" fn(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device: unsafe extern "C" fn(*mut ibv_context) -> c_int;
        ibv_query_device: unsafe extern "C" fn(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port:
            unsafe extern "C" fn(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
        ibv_query_gid: unsafe extern "C" fn(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_query_pkey: unsafe extern "C" fn(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        ibv_get_async_event: unsafe extern "C" fn(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event: unsafe extern "C" fn(*mut ibv_async_event);
        ibv_fork_init: unsafe extern "C" fn() -> c_int;
        ibv_alloc_pd: unsafe extern "C" fn(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd: unsafe extern "C" fn(*mut ibv_pd) -> c_int;
        ibv_reg_mr: unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
        ibv_dereg_mr: unsafe extern "C" fn(*mut ibv_mr) -> c_int;
        ibv_create_comp_channel: unsafe extern "C" fn(*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel: unsafe extern "C" fn(*mut ibv_comp_channel) -> c_int;
        ibv_create_cq: unsafe extern "C" fn(
            *mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int,
        ) -> *mut ibv_cq;
        ibv_destroy_cq: unsafe extern "C" fn(*mut ibv_cq) -> c_int;
        ibv_get_cq_event:
            unsafe extern "C" fn(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events: unsafe extern "C" fn(*mut ibv_cq, c_uint);
        ibv_create_srq: unsafe extern "C" fn(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        ibv_destroy_srq: unsafe extern "C" fn(*mut ibv_srq) -> c_int;
        ibv_create_qp: unsafe extern "C" fn(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_query_qp: unsafe extern "C" fn(
            *mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr,
        ) -> c_int;
        ibv_destroy_qp: unsafe extern "C" fn(*mut ibv_qp) -> c_int;
        ibv_create_ah: unsafe extern "C" fn(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        ibv_destroy_ah: unsafe extern "C" fn(*mut ibv_ah) -> c_int;
    }
    optional {
        _ibv_query_gid_table:
            unsafe extern "C" fn(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
        ibv_is_fork_initialized: unsafe extern "C" fn() -> ibv_fork_status;
        ibv_reg_mr_iova2:
            unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        ibv_qp_to_qp_ex: unsafe extern "C" fn(*mut ibv_qp) -> *mut ibv_qp_ex;
    }
}

impl Api {
    /// Loads the system's library, once.
    pub fn system() -> Result<&'static Self, String> {
        static API: OnceLock<Result<Api, String>> = OnceLock::new();
        // SAFETY: the name is a C string, the handle is checked and kept, and after a failure
        // `dlerror` returns this thread's message.
        let load = || unsafe {
            let library = libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            if library.is_null() {
                return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned());
            }
            Self::resolve(library)
        };
        API.get_or_init(load).as_ref().map_err(String::clone)
    }
}

/// A C structure whose unset state is all zeros.
///
/// # Safety
/// All zeros is a value of the type.
pub(crate) unsafe trait Blank: Sized {
    #[inline]
    fn blank() -> Self {
        // SAFETY: the trait's promise.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! blank {
    ($($type:ty)*) => {
        // SAFETY: each holds only integers, raw pointers and optional function pointers.
        $(unsafe impl Blank for $type {})*
    };
}
blank! {
    ibv_ah ibv_ah_attr ibv_async_event ibv_comp_channel ibv_context ibv_cq ibv_device
    ibv_device_attr ibv_gid ibv_gid_entry ibv_mr ibv_pd ibv_port_attr ibv_qp ibv_qp_attr
    ibv_qp_init_attr ibv_recv_wr ibv_send_wr ibv_srq ibv_srq_init_attr ibv_wc
    ibv_cq_ex ibv_cq_init_attr_ex ibv_parent_domain_init_attr ibv_qp_ex ibv_qp_init_attr_ex
    verbs_context
}
