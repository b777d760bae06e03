//! Installs Twill and runs its test beds.

fn main() {}
