//! The MPI library as an archive. `cargo xtask install` links it into a shared library for each ABI.

extern crate twill_mpi_abi;
