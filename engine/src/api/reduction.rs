//! What a reduction combines, and with which operation.

use std::cmp::Ordering;

use super::{
    AsBuffer, AsBufferMut, Data, Selection, SelectionMut,
    data::{Packer, Unpacker},
};
use crate::{
    Result,
    datatype::{Constructor, Datatype, Element, Primitive},
    error::fail,
    op::{Op, Predefined, Reduction},
};

/// What combines two values of `E`: an [`Op`], or a closure.
///
/// An `Op` takes numbers, [complex](crate::Complex) ones too, `bool` and [`Located`]. A closure takes
/// any [`Data`]. It must be associative, and gets its operands in rank order. If it panics, the process
/// aborts.
///
/// ```
/// # fn main() -> twill::Result<()> {
/// use twill::{Located, op::Op};
///
/// # let universe = twill::init()?;
/// # let world = universe.world();
/// assert!(world.allreduce_value(true, &Op::LAND)?);
/// let least = world.allreduce_value(Located { value: 0.5, index: world.rank() }, &Op::MINLOC)?;
/// assert_eq!(least.index, 0);
/// assert_eq!(world.allreduce_value('a', &|a: char, b: char| a.max(b))?, 'a');
/// # drop(world); universe.finalize() }
/// ```
///
/// No operation can make an invalid value, as a sum of characters might:
///
/// ```compile_fail,E0277
/// fn sum(world: &twill::Communicator) {
///     world.allreduce_value('a', &twill::op::Op::SUM);
/// }
/// ```
#[doc(alias = "MPI_Op_create")]
pub trait Operation<E> {
    /// The operation on packed elements.
    #[doc(hidden)]
    fn reduction(&self) -> Result<Reduction>;
}

/// A type that a predefined [`Op`] may apply to.
pub trait Reducible: Data {
    /// `op` on packed elements.
    #[doc(hidden)]
    fn reduction(op: &Op) -> Result<Reduction>;
}

impl<E: Element> Reducible for E {
    #[inline(always)]
    fn reduction(op: &Op) -> Result<Reduction> {
        op.bind(&Datatype::of::<E>())
    }
}

impl Reducible for bool {
    fn reduction(op: &Op) -> Result<Reduction> {
        op.bind(&Primitive::Bool.into())
    }
}

impl<E: Reducible> Operation<E> for Op {
    #[inline(always)]
    fn reduction(&self) -> Result<Reduction> {
        E::reduction(self)
    }
}

impl<E: Reducible> Operation<E> for &Op {
    #[inline(always)]
    fn reduction(&self) -> Result<Reduction> {
        E::reduction(self)
    }
}

impl<E: Data, F: Fn(E, E) -> E + Clone + Send + Sync + 'static> Operation<E> for F {
    fn reduction(&self) -> Result<Reduction> {
        combining(false, self.clone())
    }
}

/// A closure whose operands may come in any order, which allows faster algorithms.
#[derive(Clone, Copy, Debug)]
pub struct Commutative<F>(pub F);

impl<E: Data, F: Fn(E, E) -> E + Clone + Send + Sync + 'static> Operation<E> for Commutative<F> {
    fn reduction(&self) -> Result<Reduction> {
        combining(true, self.0.clone())
    }
}

fn combining<E: Data>(
    commutes: bool,
    combine: impl Fn(E, E) -> E + Send + Sync + 'static,
) -> Result<Reduction> {
    let op = Op::user(commutes, move |input, inout, count, _| {
        for at in (0..count).map(|index| index * E::SIZE) {
            // SAFETY: both hold `count` items of the type that it is bound to below, and are apart.
            let (left, right) = unsafe {
                let right = std::slice::from_raw_parts_mut(inout.add(at), E::SIZE);
                (std::slice::from_raw_parts(input.add(at), E::SIZE), right)
            };
            // An invalid operand becomes the result, so that it is reported.
            match (E::unpack(left), E::unpack(right)) {
                (Some(a), Some(b)) => combine(a, b).pack(right),
                (None, _) => right.copy_from_slice(left),
                (_, None) => {}
            }
        }
    });
    op.bind(&Datatype::new(Constructor::Contiguous { count: E::SIZE, item: Datatype::BYTE })?)
}

/// A value and where it was found, for [`Op::MINLOC`] and [`Op::MAXLOC`]. Of equal values they take the
/// one with the lowest index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(alias("MPI_MINLOC", "MPI_MAXLOC", "MPI_DOUBLE_INT"))]
pub struct Located<V, I = u32> {
    /// What is compared.
    pub value: V,
    /// Such as a rank, or a position in an array.
    pub index: I,
}

// SAFETY: it is not plain, and its methods only call those of its fields.
unsafe impl<V: Data, I: Data> Data for Located<V, I> {
    const SIZE: usize = V::SIZE + I::SIZE;

    fn pack(&self, out: &mut [u8]) {
        let mut out = Packer(out);
        out.put(&self.value);
        out.put(&self.index);
    }

    fn unpack(bytes: &[u8]) -> Option<Self> {
        let mut bytes = Unpacker(bytes);
        Some(Self { value: bytes.take()?, index: bytes.take()? })
    }
}

impl<V: Data + PartialOrd, I: Data + Ord> Reducible for Located<V, I> {
    fn reduction(op: &Op) -> Result<Reduction> {
        let better = match op.as_predefined() {
            Some(Predefined::MinLoc) => Ordering::Less,
            Some(Predefined::MaxLoc) => Ordering::Greater,
            _ => fail!(Op, "a located value takes MINLOC or MAXLOC, but not {op:?}"),
        };
        combining(true, move |a: Self, b: Self| {
            // A NaN is taken only if there is nothing else, whatever the order of the operands.
            let is_number = |it: &Self| it.value.partial_cmp(&it.value).is_some();
            let takes_first = match a.value.partial_cmp(&b.value) {
                None if is_number(&a) != is_number(&b) => is_number(&a),
                None | Some(Ordering::Equal) => a.index < b.index,
                Some(order) => order == better,
            };
            if takes_first { a } else { b }
        })
    }
}

impl<V, I> AsBuffer<Self> for Located<V, I> {
    fn selection(&self) -> Selection<'_, Self> {
        std::slice::from_ref(self).into()
    }
}

impl<V, I> AsBufferMut<Self> for Located<V, I> {
    fn selection_mut(&mut self) -> SelectionMut<'_, Self> {
        std::slice::from_mut(self).into()
    }
}

/// Sets each element of `inout` to that of `input` combined with it, in this process alone.
#[doc(alias = "MPI_Reduce_local")]
pub fn reduce_local<E: Data>(
    input: &(impl AsBuffer<E> + ?Sized),
    inout: &mut (impl AsBufferMut<E> + ?Sized),
    op: &impl Operation<E>,
) -> Result<()> {
    // SAFETY: neither is used after this returns.
    let (input, inout) = unsafe { (super::lend(input)?, super::lend_mut(inout)?) };
    if input.len() != inout.buffer.len() {
        let [one, other] = [input.len(), inout.buffer.len()].map(|it| it / E::SIZE);
        fail!(Count, "the operands have {one} and {other} elements");
    }
    let mut packed = crate::fallible::zeroed(input.len())?;
    input.read(0, &mut packed);
    op.reduction()?.accumulate(&packed, &inout.buffer, 0);
    inout.check.after(Ok(()))
}
