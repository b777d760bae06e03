//! Files, through the safe API. The C library's tests cover the engine's side in depth.

use std::{io::SeekFrom, path::PathBuf};

use twill::{
    Communicator, ErrorClass, Result,
    datatype::{Constructor, Datatype, Order},
    io::{At, Conversion, Items, ItemsMut, Mode, Representation, View},
};

use crate::harness::job;

fn new_path(world: &Communicator) -> Result<(PathBuf, Mode)> {
    let mut id = [std::process::id()];
    world.bcast(&mut id, 0)?;
    let mode = Mode::READ_WRITE | Mode::CREATE | Mode::EXCLUSIVE | Mode::DELETE_ON_CLOSE;
    Ok((std::env::temp_dir().join(format!("twill-file-{}", id[0])), mode))
}

#[test]
fn columns_of_a_matrix_are_written_during_a_scope_and_read_back_whole() {
    const ROWS: usize = 5000;
    job(3).run(|world| {
        let ((path, mode), rank) = (new_path(world)?, world.rank() as usize);
        let file = world.open(&path, mode)?;
        file.set_view(View::of::<usize>(0).through(Datatype::new(Constructor::Subarray {
            sizes: vec![ROWS, 3],
            subsizes: vec![ROWS, 1],
            starts: vec![0, rank],
            order: Order::C,
            item: Datatype::of::<usize>(),
        })?))?;
        let column: Vec<_> = (0..ROWS).map(|row| row * 3 + rank).collect();
        world.scope(|scope| {
            for half in column.chunks(ROWS / 2) {
                file.iwrite_all(scope, At::Individual, half)?;
            }
            Ok(())
        })?;
        file.set_view(View::of::<usize>(0))?;
        let mut matrix = vec![0; 3 * ROWS + 1];
        let status = world.scope(|scope| file.iread(scope, 0, &mut matrix)?.wait())?;
        assert!(matrix[..status.count::<usize>()].iter().copied().eq(0..3 * ROWS));
        file.seek_shared(SeekFrom::End(-3))?;
        file.read_all(At::Shared, &mut matrix[..1])?;
        assert_eq!(matrix[0], column[ROWS - 1]);
        assert_eq!(world.open(&path, mode).err().unwrap().class(), ErrorClass::FileExists);
        file.close()?;
        assert!(!path.exists());
        Ok(())
    });
}

/// Keeps an `f64` as an `f32`.
struct Single;

impl Conversion for Single {
    fn size(&self, _: &Datatype) -> Result<usize> {
        Ok(4)
    }

    fn write(&self, items: &Items, _: usize, stored: &mut [u8]) -> Result<()> {
        for (index, single) in stored.chunks_mut(4).enumerate() {
            let mut double = [0; 8];
            items.get(8 * index, &mut double);
            single.copy_from_slice(&(f64::from_ne_bytes(double) as f32).to_ne_bytes());
        }
        Ok(())
    }

    fn read(&self, stored: &[u8], count: usize, mut items: ItemsMut) -> Result<()> {
        for (index, &single) in stored.as_chunks().0[..count].iter().enumerate() {
            items.set(8 * index, &f64::from(f32::from_ne_bytes(single)).to_ne_bytes());
        }
        Ok(())
    }
}

#[test]
fn a_registered_representation_converts_both_ways() {
    job(2).run(|world| {
        let (path, mode) = new_path(world)?;
        let (file, mut all) = (world.open(path, mode)?, [9.0; 3]);
        let representation = Representation::register("single", Single)?;
        file.set_view(View { representation, ..View::of::<f64>(0) })?;
        file.write_all(At::Shared, &[f64::from(world.rank()) + 0.5])?;
        let status = file.read_all(0, &mut all)?;
        assert_eq!((all, status.count::<f64>(), file.size()?), ([0.5, 1.5, 9.0], 2, 8));
        file.close()
    });
}
