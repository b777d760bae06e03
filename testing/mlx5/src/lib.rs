//! A stand-in for the kernel and a ConnectX adapter, for `LD_PRELOAD`. See `README.md`.
//!
//! | concern | modules |
//! |---|---|
//! | the kernel | `interpose`, `ioctl`, `commands`, `capabilities`, `events`, `uar` |
//! | the adapter's objects | `adapter`, `memory`, `qp`, `rq`, `cq` |
//! | its transport | `requester`, `responder`, `fabric` |
//! | what it reports | `counts` |
#![cfg(target_os = "linux")]

mod adapter;
mod capabilities;
mod commands;
mod counts;
mod cq;
mod events;
mod fabric;
mod fields;
mod interpose;
mod ioctl;
mod memory;
mod qp;
mod requester;
mod responder;
mod rq;
mod uar;
