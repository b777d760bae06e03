//! Which running kernel this is.

/// The random number that names this boot of this kernel, unless `/proc` is missing.
pub fn boot_id() -> Option<u128> {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    u128::from_str_radix(&text.trim().replace('-', ""), 16).ok()
}

/// This host's name, which several nodes may share.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The kernel's release and the architecture, such as `6.12.0 x86_64`.
pub fn kernel_name() -> String {
    let system = rustix::system::uname();
    format!("{} {}", system.release().to_string_lossy(), system.machine().to_string_lossy())
}

/// The first two numbers of the kernel's release.
pub fn kernel_version() -> [u32; 2] {
    let name = kernel_name();
    let mut numbers = name.split(|it: char| !it.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
    [numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)]
}
