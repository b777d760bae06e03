//! Each rank sends rank 0 a greeting.
//!
//! `cargo build --example hello && twill run -n 4 target/debug/examples/hello`

pub(crate) fn main() -> twill::Result<()> {
    let universe = twill::init()?;
    let world = universe.world();
    if world.rank() == 0 {
        println!("rank 0 of {} is listening", world.size());
        for source in 1..world.size() {
            let (greeting, _) = world.recv_vec::<u8>(source, twill::ANY_TAG)?;
            println!("{}", String::from_utf8_lossy(&greeting));
        }
    } else {
        world.send(&format!("hello from rank {}", world.rank()), 0, 0)?;
    }
    universe.finalize()
}
