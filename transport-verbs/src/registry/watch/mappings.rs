//! This process's mappings, from proc_pid_maps(5).

use std::{
    fs::File,
    io::{BufRead, BufReader},
    ops::Range,
};

use rustix::param::page_size;

/// Memory that is added beside a watched mapping does not merge with it. So nothing more is watched
/// beyond this many, long before `vm.max_map_count` is reached.
const MOST_MAPPINGS: usize = 4096;

struct Mapping {
    range: Range<usize>,
    permissions: [u8; 4],
    inode: u64,
}

impl Mapping {
    /// No other kind can be watched: truncating a file or shared memory takes its pages with no event.
    fn is_anonymous(&self) -> bool {
        self.permissions[3] == b'p' && self.inode == 0
    }

    fn is_writable(&self) -> bool {
        self.permissions[..2] == *b"rw"
    }
}

fn all() -> impl Iterator<Item = Mapping> {
    let lines =
        File::open("/proc/self/maps").into_iter().flat_map(|it| BufReader::new(it).split(b'\n'));
    lines.map_while(Result::ok).filter_map(|line| parse(&String::from_utf8_lossy(&line)))
}

fn parse(line: &str) -> Option<Mapping> {
    let mut fields = line.split(' ');
    let ((start, end), permissions) = (fields.next()?.split_once('-')?, fields.next()?);
    let address = |text| usize::from_str_radix(text, 16).ok();
    let (range, inode) = (address(start)?..address(end)?, fields.nth(2)?.parse().ok()?);
    Some(Mapping { range, permissions: permissions.as_bytes().try_into().ok()?, inode })
}

/// The private mappings that have no file behind them, in order.
pub fn anonymous() -> impl Iterator<Item = Range<usize>> {
    all().filter(Mapping::is_anonymous).map(|it| it.range)
}

/// The adjacent anonymous mappings that hold all of `pages`, if there are such, and the reserve that
/// they may grow into.
///
/// A static array may begin in the last page of its file's data. Other variables live there, so that
/// page goes only with the rest, and is left out.
pub fn anonymous_around(pages: &Range<usize>) -> Option<Range<usize>> {
    let (mut mappings, mut last_code, mut count) = (all(), None, 0);
    let mut first = mappings.find(|it| {
        last_code = if it.permissions[2] == b'x' { Some(it.inode) } else { last_code };
        count += usize::from(it.is_anonymous());
        it.range.end > pages.start || count > MOST_MAPPINGS
    })?;
    let mut start = pages.start;
    if !first.is_anonymous() && last_code == Some(first.inode) && first.is_writable() {
        start += page_size();
        first =
            mappings.next().filter(|it| it.range.start == first.range.end && start < pages.end)?;
    }
    let is_usable = |it: &Mapping| it.is_anonymous() && it.is_writable();
    let mut around = Some(first).filter(|it| is_usable(it) && it.range.contains(&start))?.range;
    while around.end < pages.end {
        around.end =
            mappings.next().filter(|it| is_usable(it) && it.range.start == around.end)?.range.end;
    }
    let reserve = mappings.next().filter(|it| it.is_anonymous() && it.permissions == *b"---p");
    around.end =
        reserve.filter(|it| it.range.start == around.end).map_or(around.end, |it| it.range.end);
    Some(around)
}
