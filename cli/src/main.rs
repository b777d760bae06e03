//! The twill program: launcher and benchmarks.

fn main() {}
