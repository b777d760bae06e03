//! Real jobs under `twill run`, under other launchers, and under none.

mod alone;
mod bench;
mod contract;
mod doctor;
mod foreign;
mod harness;
mod local;
mod locality;
mod manual;
mod rank;
mod remote;
mod schedulers;
mod streams;
mod stuck;
mod tree;
mod validate;
mod wrappers;
