//! Numbers as the summary shows them.

pub(crate) fn percent(share: f64) -> String {
    format!("{:.*}%", usize::from(share < 0.0995), 100.0 * share)
}

fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut at = 0;
    while value >= 999.5 && at + 1 < units.len() {
        (value, at) = (value / step, at + 1);
    }
    let is_whole = value >= 9.95 || at == 0;
    format!("{value:.*}{}", usize::from(!is_whole), units[at])
}

pub(crate) fn seconds(seconds: f64) -> String {
    scaled(seconds * 1e9, 1e3, &[" ns", " µs", " ms", " s"])
}

pub(crate) fn bytes(bytes: u64) -> String {
    scaled(bytes as f64, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB", " PiB"])
}

pub(crate) fn count(count: u64) -> String {
    match count {
        ..100_000 => count.to_string(),
        _ => scaled(count as f64, 1e3, &["", "k", "M", "G", "T"]),
    }
}

/// As in "1 host" and "2 hosts".
pub(crate) fn plural(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// As in "rank 1" and "ranks 1-3, 7", with at most six ranges.
pub(crate) fn ranks(ranks: impl IntoIterator<Item = u32>) -> String {
    const MOST: usize = 6;
    let mut ranks: Vec<_> = ranks.into_iter().collect();
    ranks.sort_unstable();
    let runs: Vec<_> = ranks.chunk_by(|a, b| b - a <= 1).collect();
    let range = |run: &&[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let shown: Vec<_> = runs.iter().take(MOST).map(range).collect();
    let more = match runs.iter().skip(MOST).map(|it| it.len()).sum() {
        0_usize => String::new(),
        more => format!(" and {more} more"),
    };
    format!("rank{} {}{more}", if ranks.len() == 1 { "" } else { "s" }, shown.join(", "))
}
