//! The hints that a file takes (MPI 4.1 section 14.2.8, and those of ROMIO that programs set).

use crate::{Info, Result};

/// How a value is written. A number stands for it, and 0 for none.
#[derive(Clone, Copy)]
enum Syntax {
    Count,
    Octal,
    /// `*:N` for so many on each node, or `*:*` for all.
    PerNode,
    /// The place of one of these words, from 1.
    Words(&'static [&'static str]),
}

const SWITCH: Syntax = Syntax::Words(&["automatic", "enable", "disable"]);
const FLAG: Syntax = Syntax::Words(&["false", "true"]);

/// The largest count. It keeps products of two from overflowing.
const MOST: i64 = 1 << 31;

macro_rules! hints {
    ($($name:ident $key:literal $syntax:expr;)*) => {
        #[derive(Clone, Copy)]
        pub(super) enum Hint { $($name),* }

        const TABLE: [(&str, Syntax); Hints::COUNT] = [$(($key, $syntax)),*];

        impl Hints {
            pub const COUNT: usize = [$($key),*].len();
        }
    };
}

hints! {
    Aggregators "cb_nodes" Syntax::Count;
    AggregatorsPerNode "cb_config_list" Syntax::PerNode;
    BufferSize "cb_buffer_size" Syntax::Count;
    Buffering "collective_buffering" FLAG;
    AggregateReads "romio_cb_read" SWITCH;
    AggregateWrites "romio_cb_write" SWITCH;
    OnlyCollective "romio_no_indep_rw" FLAG;
    SieveReads "romio_ds_read" SWITCH;
    MapWrites "romio_ds_write" SWITCH;
    SieveSize "ind_rd_buffer_size" Syntax::Count;
    MapSize "ind_wr_buffer_size" Syntax::Count;
    StripeCount "striping_factor" Syntax::Count;
    StripeSize "striping_unit" Syntax::Count;
    Permissions "file_perm" Syntax::Octal;
}

impl Syntax {
    fn parse(self, text: &str) -> Option<i64> {
        let count = |text: &str| text.parse().ok().filter(|&it| it > 0).map(|it| MOST.min(it));
        match self {
            Self::Count => count(text),
            Self::Octal => i64::from_str_radix(text, 8).ok().filter(|it| (1..=0o777).contains(it)),
            Self::PerNode if text == "*:*" => Some(MOST),
            Self::PerNode => count(text.strip_prefix("*:")?),
            Self::Words(words) => {
                words.iter().position(|it| it.eq_ignore_ascii_case(text)).map(|it| it as i64 + 1)
            }
        }
    }

    fn show(self, value: i64) -> String {
        match self {
            Self::Count => value.to_string(),
            Self::Octal => format!("{value:04o}"),
            Self::PerNode if value == MOST => "*:*".into(),
            Self::PerNode => format!("*:{value}"),
            Self::Words(words) => words[(value as usize - 1) % words.len()].into(),
        }
    }
}

/// A number for each [`Hint`], so that members that give different values can take the greatest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Hints(pub [i64; Self::COUNT]);

impl Hints {
    /// Leaves out any other key, and any value that is invalid for its key.
    pub fn parse(info: &Info) -> Self {
        Self(TABLE.map(|(key, syntax)| {
            info.get(key).and_then(|text| syntax.parse(text.trim())).unwrap_or(0)
        }))
    }

    pub fn get(&self, hint: Hint) -> Option<usize> {
        usize::try_from(self.0[hint as usize]).ok().filter(|&it| it > 0)
    }

    pub fn set(&mut self, hint: Hint, value: Option<usize>) {
        self.0[hint as usize] = value.map_or(0, |it| it as i64);
    }

    /// What a hint of `true` and `false` says.
    pub fn flag(&self, hint: Hint) -> Option<bool> {
        self.get(hint).map(|it| it == 2)
    }

    /// What a hint of `enable` and `disable` says, unless that is `automatic`.
    pub fn switch(&self, hint: Hint) -> Option<bool> {
        self.get(hint).filter(|&it| it > 1).map(|it| it == 2)
    }

    /// Takes the values that `later` has, but for those that are fixed when a file is opened.
    pub fn update(&mut self, mut later: Self) {
        for hint in [Hint::StripeCount, Hint::StripeSize, Hint::Permissions] {
            later.set(hint, None);
        }
        self.0.iter_mut().zip(later.0).filter(|it| it.1 > 0).for_each(|(own, it)| *own = it);
    }

    /// The values that are set, and `automatic` for each switch that is not.
    pub fn to_info(self) -> Result<Info> {
        let mut info = Info::new();
        for ((key, syntax), value) in TABLE.into_iter().zip(self.0) {
            if value > 0 || matches!(syntax, Syntax::Words(["automatic", ..])) {
                info.set(key, &syntax.show(value.max(1)))?;
            }
        }
        Ok(info)
    }
}
