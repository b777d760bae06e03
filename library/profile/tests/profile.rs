//! Findings, summaries and files of made-up profiles.

use twill_profile::{FindingKind, Profile, example, findings, summary};

#[test]
fn a_late_rank_leads_the_summary_and_a_balanced_job_has_no_finding() {
    let late = example(16, Some(1));
    assert_eq!(findings(&late)[0].kind, FindingKind::LateRank);
    let text = summary(&late);
    let first = text.lines().next().unwrap();
    assert!(first.contains("MPI_Allreduce at solver.c:88") && first.contains("rank 1"), "{text}");
    assert_eq!(findings(&example(16, None)), []);
}

#[test]
fn ten_thousand_ranks_make_a_small_file_that_reads_back() {
    let profile = example(10_000, Some(7));
    let text = profile.to_json();
    assert!(text.len() < 4 << 20, "{}", text.len());
    let read: Profile = serde_json::from_str(&text).unwrap();
    assert_eq!((summary(&read), read.peers), (summary(&profile), profile.peers));
}
