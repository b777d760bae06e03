//! Twill's checks that need a verbs device.
