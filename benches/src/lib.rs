//! The measurements behind twill bench.
