//! The C library, installed and used as a program's author would use it.

mod debugging;
mod files;
mod install;
mod interface;
mod loading;
mod programs;
mod wrappers;
