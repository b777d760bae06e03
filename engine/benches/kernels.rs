//! The speed of every predefined reduction on this processor, in the first-level cache.
//!
//! The kernels are vectorised by the compiler, so a new compiler can make some many times slower.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use twill::{
    datatype::{Datatype, Primitive},
    op::{Predefined, Reduction, vector_instructions},
};

/// Every primitive's size divides it.
const LEN: usize = 9600;
const CALLS: u32 = 50;

#[repr(align(64))]
struct Vector([u8; LEN]);

fn gigabytes_per_second(reduction: &Reduction) -> f64 {
    let (input, mut inout) = (Vector([0; LEN]), Vector([0; LEN]));
    let batch = |_| -> Duration {
        let began = Instant::now();
        (0..CALLS).for_each(|_| reduction.apply(black_box(&input.0), black_box(&mut inout.0)));
        began.elapsed() / CALLS
    };
    LEN as f64 / (0..100).map(batch).min().unwrap_or_default().as_nanos() as f64
}

fn main() {
    println!("GB/s of result, with {}", vector_instructions());
    for &operation in Predefined::ALL {
        for &primitive in Primitive::ALL {
            if let Some(reduction) = operation.on_primitives(&Datatype::predefined(primitive)) {
                let name = format!("{operation:?} of {primitive}");
                println!("{name:40} {:6.1}", gigabytes_per_second(&reduction));
            }
        }
    }
}
