//! `TWILL_CHECK`: before a collective, each pair of members compares arguments.
//!
//! If any pair disagrees, the collective does not run, and every member gets an error that says why.

use bytemuck::{Pod, Zeroable};

use super::{
    Allgather, Allreduce, Alltoall, Order, ReservedTags, Root, Team,
    arguments::{Arguments, HasArguments, PeerLengths},
};
use crate::{
    Error, ErrorClass, Result,
    buffer::lend_mut,
    datatype::{Datatype, Primitive},
    op::Op,
};

/// The datatypes of a collective that only moves data, which its buffers do not record. Each list
/// has one type for all peers, one for each, or none if they are not known.
#[derive(Clone, Debug, Default)]
pub struct Types {
    /// Of what this rank sends.
    pub send: Vec<Option<Datatype>>,
    /// Of what it receives.
    pub receive: Vec<Option<Datatype>>,
}

impl Types {
    /// Those of a collective on elements of type `E`, if that is a number.
    pub(crate) fn of<E: 'static>() -> Self {
        // Bytes may stand for anything.
        let types =
            vec![Primitive::of::<E>().filter(|&it| it != Primitive::U8).map(Datatype::from)];
        Self { send: types.clone(), receive: types }
    }
}

/// Text of a fixed length, padded with zeros.
fn fixed<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
}

fn text(fixed: &[u8]) -> String {
    String::from_utf8_lossy(fixed).trim_end_matches('\0').into()
}

/// One rank's arguments for the data that goes in one direction between it and a peer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Descriptor {
    name: [u8; 23],
    is_blocking: u8,
    operation: [u8; 32],
    root: i64,
    /// Or [`Self::NO_DATA`].
    bytes: u64,
    /// Of the type signature, or 0 for one that matches any.
    fingerprint: u64,
    /// The only primitive in it, if there is one.
    primitive: u64,
}

impl Descriptor {
    const NO_DATA: u64 = u64::MAX;
    const HERE: i64 = -1;
    const ELSEWHERE: i64 = -2;

    fn for_each_peer(
        arguments: &Arguments<'_>,
        order: Order,
        lengths: PeerLengths<'_>,
        types: &[Option<Datatype>],
        peers: usize,
    ) -> Vec<Self> {
        let common = Self {
            name: fixed(arguments.name),
            is_blocking: u8::from(order == Order::Blocking),
            operation: fixed(&arguments.operation().unwrap_or_default()),
            root: match arguments.root {
                Some(Root::Rank(root)) => root.into(),
                Some(Root::Here) => Self::HERE,
                Some(Root::Elsewhere) | None => Self::ELSEWHERE,
            },
            bytes: Self::NO_DATA,
            fingerprint: 0,
            primitive: u64::MAX,
        };
        let reduced = [arguments.reduction.map(|reduction| reduction.datatype())];
        let types = match lengths {
            _ if arguments.reduction.is_some() => &reduced[..],
            // A neighbour may get several blocks, of which only the total length is compared.
            PeerLengths::Listed(_) => &[],
            _ => types,
        };
        let mut descriptors: Vec<Self> = Vec::with_capacity(peers);
        for peer in 0..peers {
            let datatype =
                types.get(if types.len() == 1 { 0 } else { peer }).and_then(Option::as_ref);
            descriptors.push(match (lengths.of(peer), descriptors.last()) {
                (None, _) => common,
                (Some(len), Some(last)) if types.len() == 1 && last.bytes == len as u64 => *last,
                (Some(len), _) => Self {
                    bytes: len as u64,
                    fingerprint: datatype.map_or(0, |it| it.signature_hash(len)),
                    primitive: datatype
                        .and_then(Datatype::uniform_primitive)
                        .map_or(u64::MAX, |it| it as u64),
                    ..common
                },
            });
        }
        descriptors
    }

    fn root(&self) -> String {
        match self.root {
            Self::HERE => "itself as the root".into(),
            Self::ELSEWHERE => "another rank of its own group as the root".into(),
            root => format!("root {root}"),
        }
    }

    fn data(&self) -> String {
        match Primitive::ALL.get(self.primitive as usize) {
            Some(primitive) => format!("{} bytes of {primitive}", self.bytes),
            None if self.fingerprint == 0 => format!("{} bytes", self.bytes),
            None => format!("{} bytes of mixed types", self.bytes),
        }
    }

    fn root_agrees(&self, theirs: &Self, peer: usize, is_inter: bool) -> bool {
        match self.root {
            root if !is_inter => root == theirs.root,
            root @ 0.. if root == peer as i64 => theirs.root == Self::HERE,
            0.. => theirs.root == Self::ELSEWHERE,
            _ => theirs.root >= 0,
        }
    }

    /// The first difference: its class, its subject, and what the peer and this rank each do.
    fn difference(&self, theirs: &Self, roots_agree: bool) -> Option<Difference> {
        let both = |has: fn(&Self) -> bool| has(theirs) && has(self);
        let each = |verb, what: fn(&Self) -> String| {
            [theirs, self].map(|it| format!("{verb} {}", what(it)))
        };
        let data = || [format!("gives {}", theirs.data()), format!("expects {}", self.data())];
        Some(if theirs.name != self.name {
            (ErrorClass::Other, "collective", each("calls", |it| text(&it.name)))
        } else if theirs.is_blocking != self.is_blocking {
            let calls = ["starts a nonblocking one", "calls a blocking one"];
            let calls = [theirs, self].map(|it| calls[usize::from(it.is_blocking != 0)].into());
            (ErrorClass::Other, "order of collectives", calls)
        } else if !roots_agree {
            (ErrorClass::Root, "root", each("gives", Self::root))
        } else if both(|it| it.operation[0] != 0) && theirs.operation != self.operation {
            (ErrorClass::Op, "operation", each("gives", |it| text(&it.operation)))
        } else if both(|it| it.bytes != Self::NO_DATA) && theirs.bytes != self.bytes {
            (ErrorClass::Count, "count", data())
        } else if both(|it| it.fingerprint != 0) && theirs.fingerprint != self.fingerprint {
            (ErrorClass::Type, "type", data())
        } else {
            return None;
        })
    }
}

type Difference = (ErrorClass, &'static str, [String; 2]);

/// The classes of a [`Mismatch`], from 1.
const CLASSES: [ErrorClass; 5] =
    [ErrorClass::Other, ErrorClass::Root, ErrorClass::Op, ErrorClass::Count, ErrorClass::Type];

/// An index into [`CLASSES`] counted from 1, and then the message. All zeros is none.
type Mismatch = [u8; 512];

impl Team {
    /// Succeeds if the members agree about `collective`. It runs collectives of its own with `reserved`.
    ///
    /// # Safety
    /// Those use its variables as buffers, so the future is run to its end, or leaked on the heap.
    pub(super) async unsafe fn compare_arguments(
        &self,
        reserved: ReservedTags,
        collective: &(dyn HasArguments + Sync),
        types: &Types,
    ) -> Result<()> {
        let (arguments, peers) = (collective.arguments(self.shape()), self.targets.size() as usize);
        let describe = |lengths, types: &[_]| {
            Descriptor::for_each_peer(&arguments, reserved.id.order, lengths, types, peers)
        };
        let mut sent = describe(arguments.sent, &types.send);
        let expected = describe(arguments.expected, &types.receive);
        let mut theirs = vec![Descriptor::zeroed(); peers];
        // SAFETY: each collective here ends before its memory is touched again.
        let (send, receive) = unsafe { (Some(lend_mut(&mut sent)), lend_mut(&mut theirs)) };
        self.run_with_tags(reserved, &Alltoall { send, receive }, false).await?;

        let is_inter = self.is_inter();
        let differ = |peer: usize| {
            let roots_agree = arguments.root.is_none()
                || expected[peer].root_agrees(&theirs[peer], peer, is_inter);
            Some((peer, expected[peer].difference(&theirs[peer], roots_agree)?))
        };
        let mut mismatch = Mismatch::zeroed();
        if let Some((peer, (class, what, [given, wanted]))) = (0..peers).find_map(differ) {
            let (me, side) = (self.rank, if is_inter { " of the other group" } else { "" });
            // A nonblocking call gets here inside progress, which must not wait for the context.
            let comm = self.engine.query(&self.context, |engine, it| it.display_name(engine)).await;
            mismatch = fixed(&format!(
                "?the ranks disagree about the {what} in {} on {comm}: rank {peer} {given}, but rank {me}{side} {wanted}",
                arguments.name
            ));
            mismatch[0] = CLASSES.iter().position(|it| *it == class).map_or(1, |at| at as u8 + 1);
        }
        // On an intercommunicator, a mismatch reaches a rank's own group by way of the other.
        for _ in 0..1 + usize::from(is_inter) {
            // SAFETY: the caller's promise.
            mismatch = unsafe { self.share_mismatch(reserved, mismatch) }.await?;
        }
        match CLASSES.get(usize::from(mismatch[0]).wrapping_sub(1)) {
            Some(class) => Err(Error::new(*class, text(&mismatch[1..]))),
            None => Ok(()),
        }
    }

    /// The mismatch of the first peer that found one, or else this rank's `own`.
    ///
    /// # Safety
    /// As for [`Self::compare_arguments`].
    async unsafe fn share_mismatch(
        &self,
        reserved: ReservedTags,
        own: Mismatch,
    ) -> Result<Mismatch> {
        let (mut ours, mut any, mut own) = ([own[0]], [0u8], [own]);
        let reduction = Op::MAX.bind(&Datatype::of::<u8>())?;
        // SAFETY: as in `compare_arguments`.
        let (send, receive) = unsafe { (Some(lend_mut(&mut ours)), lend_mut(&mut any)) };
        self.run_with_tags(reserved, &Allreduce { send, receive, reduction }, false).await?;
        // The groups of an intercommunicator get different results, and must still act alike.
        if any == [0] && !self.is_inter() {
            return Ok(own[0]);
        }
        let mut all = vec![Mismatch::zeroed(); self.targets.size() as usize];
        // SAFETY: as in `compare_arguments`.
        let (send, receive) = unsafe { (Some(lend_mut(&mut own)), lend_mut(&mut all)) };
        self.run_with_tags(reserved, &Allgather { send, receive }, false).await?;
        Ok(all.into_iter().find(|it| it[0] != 0).unwrap_or(own[0]))
    }
}
