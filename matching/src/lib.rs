//! Twill's lock-free tag matching: contexts, queues and the pending list.
