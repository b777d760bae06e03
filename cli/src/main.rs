//! The twill program: launcher and benchmarks.

fn main() -> std::process::ExitCode {
    twill_cli::main()
}
