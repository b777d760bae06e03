//! Slurm's short form of a list of hosts, such as `n[01-03,7],gpu[1-2]x[1-4]`.

use std::fmt::Write;

/// Bounds the work that a mistyped range causes.
const MAX_HOSTS: usize = 1 << 20;

/// Every name in `list`, in order.
pub fn expand(list: &str) -> Result<Vec<String>, String> {
    let mut depth = 0;
    let ends_entry = |letter: char| {
        depth += i32::from(letter == '[') - i32::from(letter == ']');
        depth == 0 && (letter == ',' || letter.is_whitespace())
    };
    let mut hosts = Vec::new();
    for entry in list.split(ends_entry).filter(|entry| !entry.is_empty()) {
        hosts.extend(expand_entry(entry, MAX_HOSTS - hosts.len()).ok_or_else(|| {
            format!("{entry:?} is not a list of at most {MAX_HOSTS} hosts, such as n[01-04,7]")
        })?);
    }
    if hosts.is_empty() { Err(format!("{list:?} names no host")) } else { Ok(hosts) }
}

fn expand_entry(mut rest: &str, most: usize) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    while let Some((text, after)) = rest.split_once('[') {
        let (ranges, after) = after.split_once(']')?;
        let mut numbers = Vec::new();
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (width, first, last) =
                (first.len(), first.parse::<u64>().ok()?, last.parse::<u64>().ok()?);
            let count = last.checked_sub(first)?.saturating_add(1 + numbers.len() as u64);
            (count.saturating_mul(names.len() as u64) <= most as u64).then_some(())?;
            numbers.extend((first..=last).map(|number| format!("{text}{number:0width$}")));
        }
        names =
            names.iter().flat_map(|name| numbers.iter().map(move |it| name.clone() + it)).collect();
        rest = after;
    }
    let names: Vec<_> = names.into_iter().map(|name| name + rest).collect();
    (names.len() <= most && !names[0].contains(']')).then_some(names)
}

/// The short form of `hosts`, which keeps ten thousand of them within one argument.
pub fn compress<'a>(hosts: impl Iterator<Item = &'a str>) -> String {
    let split = |host: &'a str| {
        let prefix = host.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let digits = &host[prefix.len()..];
        digits.parse::<u32>().map_or((host, "", 0), |number| (prefix, digits, u64::from(number)))
    };
    let (hosts, mut entries): (Vec<_>, _) = (hosts.map(split).collect(), Vec::new());
    for group in hosts.chunk_by(|a, b| a.0 == b.0 && !a.1.is_empty() && !b.1.is_empty()) {
        let mut entry = group[0].0.to_owned();
        let runs = group.chunk_by(|a, b| a.2 + 1 == b.2 && a.1.len() == b.1.len());
        for (index, run) in runs.filter(|run| !run[0].1.is_empty()).enumerate() {
            entry += if index == 0 { "[" } else { "," };
            entry += run[0].1;
            if let [_, .., (_, last, _)] = run {
                write!(entry, "-{last}").expect("a string takes any text");
            }
        }
        entries.push(entry + if group[0].1.is_empty() { "" } else { "]" });
    }
    entries.join(",")
}

#[cfg(test)]
mod tests {
    use twill_fuzz::{cases, mutate_text};

    use super::*;

    #[test]
    fn ranges_keep_their_zeros_and_multiply() {
        let hosts = expand("n[08-10,7],login r[1-2]x[9-10]-ib").unwrap().join(" ");
        assert_eq!(hosts, "n08 n09 n10 n7 login r1x9-ib r1x10-ib r2x9-ib r2x10-ib");
        for list in
            ["", "n[", "n[3-1]", "n[]", "n1]", "n[a-b]", "n[0-99999999999]", "a[0-9999]b[0-9999]"]
        {
            assert!(expand(list).is_err(), "{list}");
        }
    }

    #[test]
    fn ten_thousand_hosts_are_written_short() {
        let hosts = expand("nid[00001-05000,05002-10001],login").unwrap();
        assert_eq!(
            compress(hosts.iter().map(String::as_str)),
            "nid[00001-05000,05002-10001],login"
        );
    }

    #[test]
    fn a_list_is_refused_or_read_back() {
        cases(1000, |rng| {
            let list = mutate_text(rng, "n[08-11,7],a,a,r[1-2]x[9-10],9");
            let Ok(hosts) = expand(&String::from_utf8_lossy(&list)) else { return true };
            if hosts.iter().all(|host| host.bytes().all(|byte| byte.is_ascii_alphanumeric())) {
                assert_eq!(expand(&compress(hosts.iter().map(String::as_str))).unwrap(), hosts);
            }
            false
        });
    }
}
