//! What the kernel says about this node.

/// The text of a file in `/proc` or `/sys`, either of which may be missing.
pub fn read(path: &str) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().into())
}

/// Zeros if it is unknown, so that only an attempt to connect tells.
pub fn boot_id() -> [u8; 16] {
    let digits = read("/proc/sys/kernel/random/boot_id").unwrap_or_default().replace('-', "");
    u128::from_str_radix(&digits, 16).unwrap_or(0).to_be_bytes()
}
