//! `TWILL_CHECK`: before a collective, each pair of members compares terms.
//!
//! If any pair disagrees, the collective does not run, and every member gets an error that says why.

use std::any::TypeId;

use bytemuck::{Pod, Zeroable};

use super::{
    Allgather, Allreduce, Alltoall, Lane, Order, Root,
    terms::{HasTerms, Share, Terms},
};
use crate::{
    Buffer, Error, ErrorClass, Result,
    comm::Comm,
    datatype::{Datatype, Element, Primitive},
    op::Op,
};

/// The datatypes of a collective that only moves data, which its buffers do not tell. Each list has
/// one type for all peers, one for each, or none if they are not known.
#[derive(Clone, Default)]
pub struct Types {
    /// Of what this rank gives.
    pub send: Vec<Option<Datatype>>,
    /// Of what it gets.
    pub receive: Vec<Option<Datatype>>,
}

impl Types {
    /// Those of a collective on elements of type `E`, if that is a number.
    pub(crate) fn of<E: 'static>() -> Self {
        macro_rules! among {
            ($($type:ty),*) => { [$((TypeId::of::<$type>(), <$type>::PRIMITIVE)),*] };
        }
        let numbers = among!(i8, i16, i32, i64, i128, isize, u16, u32, u64, u128, usize, f32, f64);
        let found = numbers.into_iter().find(|(id, _)| *id == TypeId::of::<E>());
        let types = vec![found.map(|(_, primitive)| primitive.into())];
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

/// One rank's terms for the data that goes one way between it and a peer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Clause {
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

impl Clause {
    const NO_DATA: u64 = u64::MAX;
    const HERE: i64 = -1;
    const ELSEWHERE: i64 = -2;

    fn for_each_peer(
        (terms, order): (&Terms<'_>, Order),
        share: Share<'_>,
        types: &[Option<Datatype>],
        peers: usize,
    ) -> Vec<Self> {
        let common = Self {
            name: fixed(terms.name),
            is_blocking: u8::from(order == Order::Blocking),
            operation: fixed(&terms.operation().unwrap_or_default()),
            root: match terms.root {
                Some(Root::Rank(root)) => root.into(),
                Some(Root::Here) => Self::HERE,
                Some(Root::Elsewhere) | None => Self::ELSEWHERE,
            },
            bytes: Self::NO_DATA,
            fingerprint: 0,
            primitive: u64::MAX,
        };
        let reduced = [terms.reduction.map(|reduction| reduction.datatype())];
        let types = if terms.reduction.is_some() { &reduced } else { types };
        let mut clauses: Vec<Self> = Vec::with_capacity(peers);
        for peer in 0..peers {
            let datatype =
                types.get(if types.len() == 1 { 0 } else { peer }).and_then(Option::as_ref);
            clauses.push(match (share.of(peer), clauses.last()) {
                (None, _) => common,
                (Some(len), Some(last)) if types.len() == 1 && last.bytes == len as u64 => *last,
                (Some(len), _) => Self {
                    bytes: len as u64,
                    fingerprint: datatype.map_or(0, |it| it.fingerprint(len)),
                    primitive: datatype
                        .and_then(Datatype::uniform_primitive)
                        .map_or(u64::MAX, |it| it as u64),
                    ..common
                },
            });
        }
        clauses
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
}

/// The classes of a [`Complaint`], from 1.
const CLASSES: [ErrorClass; 5] =
    [ErrorClass::Other, ErrorClass::Root, ErrorClass::Op, ErrorClass::Count, ErrorClass::Type];

/// A place in [`CLASSES`] counted from 1, and then text. All zeros is none.
type Complaint = [u8; 512];

impl Comm {
    /// Succeeds if the members agree about `collective`. It runs collectives of its own on `lane`.
    ///
    /// # Safety
    /// It lends them its variables, so the future is run to its end, or leaked on the heap.
    pub(super) async unsafe fn compare_terms(
        &self,
        (lane, order): (Lane, Order),
        collective: &(dyn HasTerms + Sync),
        types: &Types,
    ) -> Result<()> {
        let (terms, peers) = (collective.terms(self.shape()), self.targets().size() as usize);
        let mut theirs = vec![Clause::zeroed(); peers];
        let mut sent = Clause::for_each_peer((&terms, order), terms.sent, &types.send, peers);
        let expected =
            Clause::for_each_peer((&terms, order), terms.expected, &types.receive, peers);
        // SAFETY: each collective here ends before its memory is touched again.
        let (send, receive) = unsafe { (Some(lend(&mut sent)), lend(&mut theirs)) };
        self.on_lane(lane, &Alltoall { send, receive }).await?;

        let mut pairs = theirs.iter().zip(&expected).enumerate();
        let found =
            pairs.find_map(|(peer, (theirs, ours))| self.complaint(&terms, peer, theirs, ours));
        let mut complaint = found.unwrap_or(Complaint::zeroed());
        // On an intercommunicator, news gets to a rank's own group by way of the other.
        for _ in 0..1 + usize::from(self.local().is_some()) {
            // SAFETY: the caller's promise.
            complaint = unsafe { self.spread(lane, complaint) }.await?;
        }
        match CLASSES.get(usize::from(complaint[0]).wrapping_sub(1)) {
            Some(class) => Err(Error::new(*class, text(&complaint[1..]))),
            None => Ok(()),
        }
    }

    /// The first peer's complaint, or else this rank's `own`.
    ///
    /// # Safety
    /// As for [`Self::compare_terms`].
    async unsafe fn spread(&self, lane: Lane, own: Complaint) -> Result<Complaint> {
        let (mut ours, mut any, mut own) = ([own[0]], [0u8], [own]);
        let reduction = Op::MAX.bind(&Datatype::of::<u8>())?;
        // SAFETY: as in `compare_terms`.
        let (send, receive) = unsafe { (Some(lend(&mut ours)), lend(&mut any)) };
        self.on_lane(lane, &Allreduce { send, receive, reduction }).await?;
        // The groups of an intercommunicator get different results, and must still act alike.
        if any == [0] && self.local().is_none() {
            return Ok(own[0]);
        }
        let mut all = vec![Complaint::zeroed(); self.targets().size() as usize];
        // SAFETY: as in `compare_terms`.
        let (send, receive) = unsafe { (Some(lend(&mut own)), lend(&mut all)) };
        self.on_lane(lane, &Allgather { send, receive }).await?;
        Ok(all.into_iter().find(|it| it[0] != 0).unwrap_or(own[0]))
    }

    fn complaint(
        &self,
        terms: &Terms<'_>,
        peer: usize,
        theirs: &Clause,
        ours: &Clause,
    ) -> Option<Complaint> {
        let is_inter = self.local().is_some();
        let roots_agree = match ours.root {
            _ if terms.root.is_none() => true,
            root if !is_inter => root == theirs.root,
            root @ 0.. if root == peer as i64 => theirs.root == Clause::HERE,
            0.. => theirs.root == Clause::ELSEWHERE,
            _ => theirs.root >= 0,
        };
        let both = |has: fn(&Clause) -> bool| has(theirs) && has(ours);
        let has_data = both(|it| it.bytes != Clause::NO_DATA);
        let (class, what, given, wanted) = if theirs.name != ours.name {
            (
                ErrorClass::Other,
                "collective",
                format!("calls {}", text(&theirs.name)),
                format!("calls {}", terms.name),
            )
        } else if theirs.is_blocking != ours.is_blocking {
            let calls = |it: &Clause| match it.is_blocking {
                0 => "starts a nonblocking one".to_owned(),
                _ => "calls a blocking one".to_owned(),
            };
            (ErrorClass::Other, "order of collectives", calls(theirs), calls(ours))
        } else if !roots_agree {
            (
                ErrorClass::Root,
                "root",
                format!("gives {}", theirs.root()),
                format!("gives {}", ours.root()),
            )
        } else if both(|it| it.operation[0] != 0) && theirs.operation != ours.operation {
            let gives = |it: &Clause| format!("gives {}", text(&it.operation));
            (ErrorClass::Op, "operation", gives(theirs), gives(ours))
        } else {
            let (class, what) = match has_data {
                true if theirs.bytes != ours.bytes => (ErrorClass::Count, "count"),
                true if both(|it| it.fingerprint != 0)
                    && theirs.fingerprint != ours.fingerprint =>
                {
                    (ErrorClass::Type, "type")
                }
                _ => return None,
            };
            (class, what, format!("gives {}", theirs.data()), format!("expects {}", ours.data()))
        };
        let (me, side) = (self.rank(), if is_inter { " of the other group" } else { "" });
        let (name, comm) = (terms.name, self.label());
        let mut complaint: Complaint = fixed(&format!(
            "?the ranks disagree about the {what} in {name} on {comm}: rank {peer} {given}, but rank {me}{side} {wanted}"
        ));
        complaint[0] = CLASSES.iter().position(|it| *it == class)? as u8 + 1;
        Some(complaint)
    }
}

/// # Safety
/// As for [`Buffer::contiguous`].
unsafe fn lend<T: Pod>(items: &mut [T]) -> Buffer {
    // SAFETY: the caller's terms.
    unsafe { Buffer::contiguous(items.as_mut_ptr().cast(), size_of_val(items)) }
}
