//! Twill's shared-memory transport.
