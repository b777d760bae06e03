//! Links the test as a user's program that calls C libraries is linked.

fn main() -> std::io::Result<()> {
    twill_mpi_table::export(twill_mpi_table::Abi::Standard)
}
