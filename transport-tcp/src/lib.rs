//! Twill's TCP transport.
