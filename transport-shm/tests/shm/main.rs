//! The shared-memory transport, through its public interface.

mod conformance;
