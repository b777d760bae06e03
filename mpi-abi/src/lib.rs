//! Twill as an MPI library for C.
