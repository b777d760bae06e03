//! The table that chooses an algorithm. Every member must make the same choice, so it depends only
//! on the layout, the settings and lengths that all members know.

use std::fmt;

use twill_transport::settings::{COLLECTIVES, REPRODUCIBLE, Settings};

use super::layout::{Placement, Subgroup};
use crate::{Result, error::fail};

macro_rules! named {
    ($(#[$doc:meta])* $type:ident { $($(#[$about:meta])* $variant:ident $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $type {
            $(#[doc = concat!("`", $name, "`")] $(#[$about])* $variant,)*
        }

        impl $type {
            /// All of them.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that users type and read.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

named! {
    /// The collectives that have a row in the selection table.
    Kind {
        Barrier "barrier",
        Bcast "bcast",
        Gather "gather",
        Scatter "scatter",
        /// (also with varying counts)
        Allgather "allgather",
        Alltoall "alltoall",
        Reduce "reduce",
        Allreduce "allreduce",
        ReduceScatter "reduce_scatter",
        /// (inclusive and exclusive)
        Scan "scan",
    }
}

named! {
    /// The families of algorithms. The crate's `README.md` describes each.
    Algorithm {
        Shared "shared",
        Levels "levels",
        Dissemination "dissemination",
        Tree "tree",
        Linear "linear",
        Ring "ring",
        Bruck "bruck",
        Pairwise "pairwise",
        Doubling "doubling",
        Rabenseifner "rabenseifner",
        Allreduce "allreduce",
    }
}

/// Which algorithm runs, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The algorithm.
    pub algorithm: Algorithm,
    /// The reason, in a few words.
    pub reason: &'static str,
}

/// What a choice depends on.
#[derive(Clone, Copy)]
pub(super) struct Case<'a> {
    pub subgroup: &'a Subgroup,
    /// The whole vector, or for a gather, scatter or alltoall, one block.
    pub bytes: usize,
    pub commutes: bool,
    /// Whether a shared segment may be used or set up.
    pub may_share: bool,
}

const K: usize = 1 << 10;

/// Each collective takes its first row whose algorithm can run and whose condition holds.
macro_rules! table {
    (|$ranks:ident, $bytes:ident, $nodes:ident|
     $($kind:ident { $($algorithm:ident $(if $condition:expr)? => $reason:literal,)* })*) => {
        impl Kind {
            /// The algorithms that can be forced.
            pub const fn algorithms(self) -> &'static [Algorithm] {
                match self { $(Self::$kind => &[$(Algorithm::$algorithm),*],)* }
            }
        }

        impl Tuning {
            #[inline(always)]
            fn look_up(&self, kind: Kind, case: Case<'_>) -> Choice {
                let ($ranks, $bytes) = (case.subgroup.size, case.bytes);
                let $nodes = case.subgroup.placement == Placement::Nodes;
                match kind {
                    $(Kind::$kind => {$(
                        if self.can_run(kind, Algorithm::$algorithm, case) $(&& $condition)? {
                            return Choice { algorithm: Algorithm::$algorithm, reason: $reason };
                        }
                    )*})*
                }
                unreachable!("the last row for {kind} takes every case")
            }
        }
    };
}

table! {
    |ranks, bytes, nodes|
    Barrier {
        Levels => "ranks share nodes or domains",
        Shared => "one node",
        Dissemination => "fewest rounds",
    }
    Bcast {
        Levels => "ranks share nodes or domains",
        Shared => "one node",
        Ring if ranks > 2 && bytes >= 32 * K * ranks => "long message: the root sends it only once",
        Tree => "short message or a pair: fewest rounds",
    }
    Gather {
        Levels if nodes && bytes <= 2 * K => "short blocks: one message from each node",
        Tree if ranks > 16 && bytes <= K => "short blocks, many ranks: fewest rounds",
        Linear => "each byte moves once",
    }
    Scatter {
        Levels if nodes && bytes <= 2 * K => "short blocks: one message to each node",
        Tree if ranks > 16 && bytes <= K => "short blocks, many ranks: fewest rounds",
        Linear => "each byte moves once",
    }
    Allgather {
        Levels if nodes => "ranks share nodes",
        Shared => "one node",
        Bruck if ranks > 3 && bytes <= 8 * K * ranks => "short blocks: fewest rounds",
        Ring => "long blocks or few ranks: no copies",
    }
    Alltoall {
        Levels if nodes && bytes <= 128 => "short blocks: one message for each pair of nodes",
        Shared if ranks == 2 || bytes <= 64 * K => "one node",
        Bruck if ranks > 16 && bytes <= 256 => "short blocks, many ranks: fewest rounds",
        Pairwise => "each byte moves once",
    }
    Reduce {
        Levels => "ranks share nodes or domains",
        Shared => "one node",
        Rabenseifner if ranks > 2 && bytes >= 64 * K => "long vector: each rank reduces a slice",
        Tree => "short vector: fewest rounds",
    }
    Allreduce {
        Levels => "ranks share nodes or domains",
        Shared => "one node",
        Doubling if bytes <= 16 * K => "short vector: fewest rounds",
        Ring if !ranks.is_power_of_two() && bytes >= 64 * K * ranks => "long vector: fewest bytes",
        Rabenseifner => "long vector: each rank reduces a slice",
    }
    ReduceScatter {
        Allreduce if bytes <= 256 * ranks => "short blocks: fewest rounds",
        Levels if nodes => "ranks share nodes",
        Pairwise => "each byte moves once",
    }
    Scan {
        Doubling => "fewest rounds",
    }
}

/// The settings for collectives.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tuning {
    forced: [Option<Algorithm>; Kind::ALL.len()],
    reproducible: bool,
    /// Whether each choice is logged.
    pub(super) logs_runs: bool,
}

impl Tuning {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        let reproducible = settings.get(&REPRODUCIBLE) == Some(true);
        let mut tuning = Self { reproducible, ..Self::default() };
        for (kind, algorithm) in settings.get(&COLLECTIVES).unwrap_or_default() {
            let kind = find(&kind, Kind::ALL, "collective")?;
            let what = format!("algorithm for {kind}");
            tuning.forced[kind as usize] = Some(find(&algorithm, kind.algorithms(), &what)?);
        }
        Ok(tuning)
    }

    #[inline(always)]
    pub(super) fn choose(&self, kind: Kind, case: Case<'_>) -> Choice {
        match self.forced[kind as usize] {
            Some(algorithm) if self.can_run(kind, algorithm, case) => {
                Choice { algorithm, reason: "forced by TWILL_COLLECTIVES" }
            }
            _ => self.look_up(kind, case),
        }
    }

    #[inline(always)]
    fn can_run(&self, kind: Kind, algorithm: Algorithm, case: Case<'_>) -> bool {
        // All other algorithms combine operands in the shape of `Fold`, and so in rank order.
        let reduces = matches!(kind, Kind::Reduce | Kind::Allreduce | Kind::ReduceScatter);
        let any_order = !reduces || case.commutes && !self.reproducible;
        match algorithm {
            Algorithm::Shared => {
                case.may_share
                    && matches!(case.subgroup.placement, Placement::Node | Placement::Domains)
            }
            Algorithm::Levels => case.subgroup.split.is_some() && any_order,
            Algorithm::Ring => any_order,
            _ => true,
        }
    }
}

fn find<T: Copy + fmt::Display>(name: &str, among: &[T], what: &str) -> Result<T> {
    let names: Vec<String> = among.iter().map(T::to_string).collect();
    let Some(index) = names.iter().position(|known| known == name) else {
        fail!(Other, "TWILL_COLLECTIVES: {name:?} is no {what}; choose from {}", names.join(", "));
    };
    Ok(among[index])
}
