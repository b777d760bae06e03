//! The library, and the devices that it finds.

use std::{io, ptr, sync::Arc};

use super::{Device, Raw, check, text};
use crate::sys::{self, Api};

/// libibverbs, or the strict test device in its place.
#[derive(Clone)]
pub struct Library {
    pub(super) api: &'static Api,
    pub(super) provider: Option<Arc<dyn Provider>>,
}

/// Devices that are not the system's.
pub(crate) trait Provider: Send + Sync {
    /// The devices, which live as long as the provider.
    fn devices(&self) -> Vec<*mut sys::ibv_device>;
}

/// How registered memory stays with the parent across `fork`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForkSupport {
    /// The child gets a copy of pinned pages, as it does since Linux 5.12.
    Copied,
    /// Registered pages are hidden from the child (ibv_fork_init(3)).
    Hidden,
}

impl Library {
    /// Loads the system's libibverbs, or returns why that failed.
    pub fn load() -> Result<Self, String> {
        Ok(Self { api: Api::system()?, provider: None })
    }

    #[cfg(feature = "strict")]
    pub(crate) fn provided(api: &'static Api, provider: Arc<dyn Provider>) -> Self {
        Self { api, provider: Some(provider) }
    }

    /// Opens every device. Each comes with its name, which is known even if opening it failed.
    pub fn devices(&self) -> io::Result<Vec<(String, io::Result<Device>)>> {
        // SAFETY: each device comes from a list that is still alive.
        let open = |raw: &*mut sys::ibv_device| unsafe {
            (text(&(**raw).name), Device::open(self.clone(), *raw))
        };
        if let Some(provider) = &self.provider {
            return Ok(provider.devices().iter().map(open).collect());
        }
        let mut count = 0;
        // SAFETY: the list has `count` entries, and open devices outlive it.
        unsafe {
            let list = Raw::new((self.api.ibv_get_device_list)(&mut count))?;
            let devices = &*ptr::slice_from_raw_parts(list.get(), count as usize);
            let devices = devices.iter().map(open).collect();
            (self.api.ibv_free_device_list)(list.get());
            Ok(devices)
        }
    }

    /// Makes registered memory stay with the parent across `fork`. Call it before registering.
    pub fn protect_from_fork(&self) -> io::Result<ForkSupport> {
        // SAFETY: neither function takes an argument.
        unsafe {
            match self.api.ibv_is_fork_initialized.map(|status| status()) {
                Some(sys::IBV_FORK_UNNEEDED) => Ok(ForkSupport::Copied),
                Some(sys::IBV_FORK_ENABLED) => Ok(ForkSupport::Hidden),
                // The library may be older than the kernel, or unable to ask it.
                _ if self.provider.is_none() && twill_transport::kernel_version() >= [5, 12] => {
                    Ok(ForkSupport::Copied)
                }
                _ => check((self.api.ibv_fork_init)()).map(|()| ForkSupport::Hidden),
            }
        }
    }
}
