//! This process's mappings, from proc_pid_maps(5).

use std::{
    fs::File,
    io::{BufRead, BufReader},
    ops::Range,
};

/// The private, writable mappings that have no file behind them, in order.
///
/// No other kind can be watched: truncating a file or shared memory takes its pages with no event.
pub fn anonymous() -> impl Iterator<Item = Range<usize>> {
    let lines =
        File::open("/proc/self/maps").into_iter().flat_map(|it| BufReader::new(it).split(b'\n'));
    lines.map_while(Result::ok).filter_map(|line| parse(&String::from_utf8_lossy(&line)))
}

/// The adjacent anonymous mappings that hold all of `pages`, if there are such.
pub fn anonymous_around(pages: &Range<usize>) -> Option<Range<usize>> {
    let mut mappings = anonymous().skip_while(|it| it.end <= pages.start);
    let mut around = mappings.next().filter(|it| it.start <= pages.start)?;
    while around.end < pages.end {
        around.end = mappings.next().filter(|it| it.start == around.end)?.end;
    }
    Some(around)
}

fn parse(line: &str) -> Option<Range<usize>> {
    let mut fields = line.split(' ');
    let ((start, end), permissions) = (fields.next()?.split_once('-')?, fields.next()?);
    let is_anonymous = matches!(permissions, "rw-p" | "rwxp") && fields.nth(2)? == "0";
    let address = |text| usize::from_str_radix(text, 16).ok();
    is_anonymous.then(|| Some(address(start)?..address(end)?))?
}
