//! Profiles as text, as pages, as CSV and side by side.

use std::{env, fs, path::Path};

use serde_json::{Value, json};
use twill_profile::{Cell, Profile, SCHEMA, example};
use twill_report::{Comparison, Format, Stored};

use crate::{
    has,
    stored::{every_format, leaves},
};

/// It goes through its file, and so through the checks.
fn stored(profile: &Profile) -> Stored {
    Stored::from_json(&profile.to_json()).unwrap()
}

/// With `KEEP_PAGES=DIRECTORY`, the profile is kept there for viewing.
fn page(name: &str, profile: &Profile) -> String {
    if let Some(directory) = env::var_os("KEEP_PAGES") {
        fs::write(Path::new(&directory).join(format!("{name}.json")), profile.to_json()).unwrap();
    }
    stored(profile).render(Format::Html)
}

#[test]
fn the_text_leads_with_the_finding_and_does_not_grow_with_the_job() {
    let [small, large] = [64, 10_000].map(|size| stored(&example(size, Some(17))).to_table());
    for text in [&small, &large] {
        has(text.lines().next().unwrap(), &["MPI_Allreduce at solver.c:88", "rank 17"]);
        has(text, &["outside MPI\n 17 node000 17 ", "\n solve 95.0% ", "File I/O", "8 B "]);
        assert!(text.lines().count() < 90, "{text}");
    }
    has(&small, &["solver: 64 ranks on 1 host for 20.0 s", "shm 128 512 k 31.2 GiB 0 to 1"]);
    has(&large, &["node[000-156]", "ranks 0-78 ranks 0-78 shm"]);
    assert!(stored(&example(64, None)).to_table().starts_with("Nothing stands out."));
}

#[test]
fn a_page_points_at_the_late_rank_at_any_size_and_stays_small() {
    for (size, late) in [(2, 1), (64, 17), (10_000, 7654)] {
        let page = page(&format!("late-{size}"), &example(size, Some(late)));
        assert_eq!(page.matches("<svg").count(), 6);
        has(&page, &[&format!(">rank {late}</text>"), "MPI_File_write_at_all", "<td>solve</td>"]);
        assert_eq!(page.contains("; rank 7654 is outside MPI for"), size == 10_000);
        assert!(["<script", "<link", "src=", "href=", "url("].iter().all(|it| !page.contains(it)));
        assert!(page.len() < 400 << 10, "{size} ranks take {} bytes", page.len());
    }
    assert!(!page("balanced-64", &example(64, None)).contains(r#"class="label""#));
}

#[test]
fn a_full_matrix_stays_small_and_shows_one_pair_on_tcp() {
    let (mut profile, mut random) = (example(10_000, None), fastrand::Rng::with_seed(1));
    let firsts = || (0..10_000).step_by(79);
    let cell = |from, to, transport: &str, bytes| Cell {
        from,
        to,
        transport: transport.into(),
        messages: 1,
        bytes,
    };
    let pairs = firsts().flat_map(|from| firsts().map(move |to| (from, to)));
    profile.peers.cells =
        pairs.map(|(from, to)| cell(from, to, "verbs", 1 << random.u8(20..32))).collect();
    profile.peers.cells.push(cell(79 * 30, 79 * 100, "tcp", 8));
    let page = page("full-10000", &profile);
    has(&page, &[r#"<path class="c1" d="M100 30h1v1h-1z">"#]);
    assert!(page.len() < 500 << 10, "{} bytes", page.len());
}

#[test]
fn an_interrupted_job_is_shown_with_the_ranks_that_it_has() {
    let mut profile = example(64, Some(3));
    profile.interrupted = Some("it ran out of time".into());
    profile.ranks.retain(|it| !(20..40).contains(&it.rank));
    has(&page("interrupted-64", &profile), &["it ran out of time. This covers 44 of its 64 ranks"]);
    let empty = Profile { size: 4, interrupted: profile.interrupted, ..Profile::default() };
    let formats = every_format(&stored(&empty));
    has(&formats[0], &["covers 0 of its 4 ranks"]);
    assert!(formats.iter().all(|text| !text.contains("NaN")));
}

#[test]
fn the_csv_has_each_function_site_region_and_rank() {
    let profile = example(3, None);
    let sheet = stored(&profile).render(Format::Csv);
    let rows: Vec<_> =
        csv::Reader::from_reader(sheet.as_bytes()).into_records().flatten().collect();
    let of = |kind: &'static str| rows.iter().filter(move |row| &row[0] == kind);
    assert_eq!(["function", "site", "region", "rank"].map(|it| of(it).count()), [5, 5, 1, 3]);
    for (row, site) in of("site").zip(&profile.sites) {
        assert_eq!(row[2], site.location.to_string());
        assert!((row[8].parse::<f64>().unwrap() - site.cost.waiting).abs() < 1e-9);
    }
}

#[test]
fn a_comparison_has_the_largest_change_first_and_judges_only_times_that_matter() {
    let (old, mut new) = (example(8, Some(1)), example(16, None));
    new.functions.last_mut().unwrap().cost.seconds.total *= 3.0;
    // The same line may be at another address, or at two.
    let mut twin = new.sites[0].clone();
    twin.location.address = Some(1);
    new.sites.push(twin);
    let runs = [("old", old), ("new", new)].map(|(name, it)| (name.into(), stored(&it)));
    let both = Comparison::new(runs.into()).unwrap();
    let text = both.to_table();
    has(&text, &["B Nothing stands out.", "layout 8 ranks on 1 host 16 ranks on 1 host"]);
    has(&text, &["change\n MPI_Allreduce 7.", "change\n MPI_Allreduce at solver.c:88 7."]);
    let verdict = |start| {
        let line = text.lines().find(|line| line.trim_start().starts_with(start)).unwrap();
        ["better", "worse"].into_iter().find(|word| line.ends_with(word))
    };
    let rows = ["waiting", "MPI_Waitall at", "MPI_Irecv", "messages by shm", "elapsed"];
    assert_eq!(rows.map(verdict), [Some("better"), Some("worse"), None, None, None], "{text}");
    has(&both.to_html(), &["Time of a rank", "solver.c:88"]);
    has(&both.to_csv(), &[r#""The job","elapsed","","ns",20000000000,20000000000"#]);
}

#[test]
fn a_damaged_profile_is_refused_with_the_cause() {
    let text = example(4, Some(1)).to_json();
    let error = |text: &str| Stored::from_json(text).unwrap_err().to_string();
    for (pointer, new, cause) in [
        ("/schema", json!(SCHEMA + 1), "upgrade Twill"),
        ("/size", json!(0), "it has no ranks"),
        ("/size", json!(5), "it lists 4 of 5 ranks"),
        ("/ranks/2/rank", json!(1), "rank 1 is listed after rank 1"),
        ("/ranks/3/rank", json!(4), "a job of 4 ranks has no rank 4"),
        ("/ranks/1/host", json!(1), "in rank 1, its host is number 1"),
        ("/ranks/1/mpi", json!(100), "100 s of its 20 s are in MPI"),
        ("/ranks/1/seconds", json!(-1), "-1.0 s is not a possible time"),
        ("/ranks/1/seconds", json!(null), "expected f64"),
        ("/functions/0/waiting", json!(1e300), "in function \"MPI_Allreduce\", 1e300 s"),
        ("/functions/0/sizes/0/up_to", json!(12), "size 12 is no power of two"),
        ("/sites/0/waited_for/0/rank", json!(9), "at solver.c:88, a job of 4 ranks has no rank 9"),
        ("/peers/bin", json!(0), "no bin of 0 ranks"),
        ("/peers/cells/0/to", json!(4), "in the peers, a job of 4 ranks"),
    ] {
        let mut value: Value = serde_json::from_str(&text).unwrap();
        *value.pointer_mut(pointer).unwrap() = new;
        has(&error(&value.to_string()), &[cause]);
    }
    for len in (0..text.len() - 1).step_by(97) {
        has(&error(&text[..len]), &["not a whole report", &format!("column {len}")]);
    }
}

#[test]
fn any_absurd_number_is_refused_or_shown() {
    let mut original: Value = serde_json::from_str(&example(2, Some(1)).to_json()).unwrap();
    original["interrupted"] = "so that any size will do".into();
    let (mut random, mut shown) = (fastrand::Rng::with_seed(1), 0);
    let numbers = leaves(&original).into_iter().filter(|(_, old)| old.is_number());
    for (pointer, old) in numbers.filter(|(pointer, _)| !pointer.contains(['2', '3', '4'])) {
        let absurd = match old.is_f64() {
            true => [json!(0), json!(1e-308), json!(1e15)],
            false => [json!(0), json!(u32::MAX), json!(u64::MAX << (63 * random.u8(..2)))],
        };
        for new in absurd {
            let mut value = original.clone();
            *value.pointer_mut(&pointer).unwrap() = new;
            let Ok(profile) = Stored::from_json(&value.to_string()) else { continue };
            let is_finite = |text: &String| !text.contains("NaN") && !text.contains("inf%");
            assert!(every_format(&profile).iter().all(is_finite), "{pointer} in {value}");
            shown += 1;
        }
    }
    assert!(shown >= 100, "{shown}");
}
