//! The C library, installed and used as a program's author would use it.

mod debugging;
mod files;
mod fortran;
mod install;
mod interface;
mod loading;
mod prebuilt;
mod profile;
mod programs;
mod wrappers;
