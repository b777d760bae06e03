//! Every example runs, and checks its own result. `faults` runs `survive`.

use std::{env, fs, path::Path};

use crate::harness::{Ending, job};

macro_rules! examples {
    ($($name:ident $path:literal)*) => {
        $(#[path = $path] mod $name;)*

        #[test]
        fn every_example_passes_on_two_and_on_six_ranks() {
            for (main, ranks) in [$($name::main),*].into_iter().flat_map(|it| [(it, 2), (it, 6)]) {
                if let Some(Ending { status, output }) = job(ranks).ending(|| main().unwrap()) {
                    assert!(status.success(), "{output}");
                }
            }
        }

        #[test]
        fn no_example_is_left_out_or_unsafe() {
            for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples")).unwrap() {
                let path = file.unwrap().path();
                let name = path.file_stem().unwrap().to_str().unwrap();
                assert!([$(stringify!($name),)* "heat", "survive"].contains(&name), "{name}");
                assert!(!fs::read_to_string(&path).unwrap().contains("unsafe"), "{name}");
            }
        }
    };
}

examples! {
    columns "../../examples/columns.rs"
    conjugate_gradients "../../examples/conjugate_gradients.rs"
    futures "../../examples/futures.rs"
    gather "../../examples/gather.rs"
    grid "../../examples/grid.rs"
    halo "../../examples/halo.rs"
    hello "../../examples/hello.rs"
    objects "../../examples/objects.rs"
    reductions "../../examples/reductions.rs"
    requests "../../examples/requests.rs"
    sample_sort "../../examples/sample_sort.rs"
    split "../../examples/split.rs"
    structs "../../examples/structs.rs"
    task_farm "../../examples/task_farm.rs"
    threads "../../examples/threads.rs"
    window "../../examples/window.rs"
}

#[path = "../../examples/heat.rs"]
mod heat;

#[test]
fn heat_goes_on_from_its_checkpoint_on_any_number_of_ranks() {
    // Only the test's own process makes folders, and its jobs find theirs by a variable.
    let folders =
        env::var_os("FOLDER").is_none().then(|| [(); 2].map(|()| tempfile::tempdir().unwrap()));
    let path = |index: usize| folders.as_ref().map_or("", |it| it[index].path().to_str().unwrap());
    let mut means = Vec::new();
    for (folder, ranks) in [(0, 1), (0, 1), (1, 6), (1, 4)] {
        let ending = job(ranks).set("FOLDER", path(folder)).ending(|| {
            env::set_current_dir(env::var_os("FOLDER").unwrap()).unwrap();
            heat::main().unwrap();
        });
        let mean = |it: Ending| {
            it.output.split_once("temperature is ").expect(&it.output).1[..8].to_owned()
        };
        means.extend(ending.map(mean));
    }
    assert!(means[0] < means[1] && means[..2] == means[2..], "{means:?}");
    let [one, other] = [0, 1].map(|it| fs::read(format!("{}/heat.checkpoint", path(it))).unwrap());
    assert!(one.len() == 48 * 48 * 8 && one == other);
}

#[test]
fn the_manual_quotes_its_example_and_names_only_what_the_reference_finds() {
    let read = |path: &Path| fs::read_to_string(path).unwrap();
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (page, heat) =
        (read(&root.join("../docs/rust-api.md")), read(&root.join("examples/heat.rs")));
    let lesson = page.split("\n## ").find(|it| it.starts_with("A whole program")).unwrap();
    let code: Vec<_> =
        lesson.split("```").skip(1).step_by(2).flat_map(|it| it.lines().skip(1)).collect();
    assert!(code.len() > 10);
    code.iter()
        .for_each(|line| assert!(heat.contains(line.trim()) || line.contains("// ..."), "{line}"));

    let files =
        walkdir::WalkDir::new(root.join("src")).into_iter().map(|it| it.unwrap().into_path());
    let source: String = files.filter(|it| it.is_file()).map(|it| read(&it)).collect();
    for name in page.split('`').filter(|it| it.starts_with("MPI_") && it.len() > 4) {
        assert!(source.contains(&format!("\"{name}\"")), "{name} is no alias");
    }
}
