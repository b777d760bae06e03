//! A type's signature: the sequence of its primitives, wherever they lie.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Constructor, Datatype, Kind, Primitive};
use crate::{Result, error::fail};

/// A summary of a signature. No sum in it exceeds the type's size, so none overflows.
#[derive(Clone, Copy)]
pub(super) struct Signature {
    /// The only primitive in it.
    pub uniform: Option<Primitive>,
    /// The basic elements. A pair counts as two.
    pub elements: usize,
    pub external_size: usize,
    pub alignment: usize,
    pub depth: usize,
}

impl Signature {
    pub fn new(constructor: &Constructor, size: usize) -> Self {
        let (alignment, depth) = (constructor.alignment(), constructor.depth());
        let mut sum = Self { uniform: None, elements: 0, external_size: 0, alignment, depth };
        for (index, (item, count)) in constructor.parts(size).enumerate() {
            let part = item.signature();
            sum.uniform = part.uniform.filter(|_| index == 0 || sum.uniform == part.uniform);
            sum.elements += part.elements * count;
            sum.external_size += part.external_size * count;
        }
        sum
    }
}

impl Datatype {
    pub(super) fn signature(&self) -> Signature {
        match &self.0 {
            Kind::Derived(derived) => derived.signature,
            Kind::Predefined { primitive, .. } => Signature {
                uniform: Some(*primitive),
                elements: 1 + usize::from(primitive.pair().is_some()),
                external_size: primitive.external_size(),
                alignment: primitive.alignment(),
                depth: 0,
            },
        }
    }

    /// The whole items in `bytes` packed bytes, or `None` if they end inside an item.
    #[inline]
    pub fn count_in(&self, bytes: usize) -> Option<usize> {
        match self.size() {
            0 => Some(0),
            size => bytes.is_multiple_of(size).then(|| bytes / size),
        }
    }

    /// The basic elements in `bytes` packed bytes, or `None` if they end inside an element.
    pub fn elements_in(&self, bytes: usize) -> Option<usize> {
        self.convert(bytes, Self::size, |item| item.signature().elements)
    }

    /// Fails if data of `bytes` packed bytes ends inside a basic element of a derived type. A
    /// predefined type takes any length, since programs receive bytes into such buffers.
    pub fn check_whole_elements(&self, bytes: usize) -> Result<()> {
        if self.primitive().is_none() && self.elements_in(bytes).is_none() {
            fail!(Type, "{bytes} bytes end inside a basic element of {self}; the types must match");
        }
        Ok(())
    }

    /// The packed bytes of the first `elements` basic elements, or `None` on overflow.
    pub fn bytes_of_elements(&self, elements: usize) -> Option<usize> {
        self.convert(elements, |item| item.signature().elements, Self::size)
    }

    /// Measures by `to` the start of an array of this type that measures `amount` by `from`.
    fn convert(
        &self,
        amount: usize,
        from: fn(&Self) -> usize,
        to: fn(&Self) -> usize,
    ) -> Option<usize> {
        if from(self) == 0 {
            return Some(0);
        }
        let mut total = (amount / from(self)).checked_mul(to(self))?;
        let mut rest = amount % from(self);
        if rest == 0 {
            return Some(total);
        }
        let Some(constructor) = self.constructor() else {
            let value = Self::predefined(self.primitive()?.pair()?.0);
            return total.checked_add(to(&value)).filter(|_| rest == from(&value));
        };
        for (item, count) in constructor.parts(self.size()) {
            let part = rest.min(from(item) * count);
            total = total.checked_add(item.convert(part, from, to)?)?;
            rest -= part;
        }
        Some(total)
    }

    /// A hash of the signature of `bytes` packed bytes of this type. It is 0 if that holds raw or
    /// packed bytes, which may stand for anything.
    pub(crate) fn signature_hash(&self, bytes: usize) -> u64 {
        let (mut hasher, mut run, mut is_raw) = (DefaultHasher::new(), (Primitive::Byte, 0), false);
        let mut add = |primitive, count: usize| {
            is_raw |= matches!(primitive, Primitive::Byte | Primitive::Packed);
            // Rust has one name for what C has two for.
            let primitive = match primitive {
                Primitive::Long => Primitive::I64,
                Primitive::ULong => Primitive::U64,
                other => other,
            };
            if primitive != run.0 && count > 0 {
                std::mem::replace(&mut run, (primitive, 0)).hash(&mut hasher);
            }
            run.1 += count;
        };
        self.for_each_primitive(self.count_in(bytes).unwrap_or(0), &mut |primitive, count| {
            match primitive.pair() {
                Some((value, index)) => {
                    (0..count).for_each(|_| [value, index].into_iter().for_each(|it| add(it, 1)))
                }
                None => add(primitive, count),
            }
        });
        run.hash(&mut hasher);
        if is_raw { 0 } else { hasher.finish() | 1 }
    }

    /// Visits the signature of `count` items as runs of one primitive.
    pub fn for_each_primitive(&self, count: usize, visit: &mut dyn FnMut(Primitive, usize)) {
        if let Some(primitive) = self.uniform_primitive() {
            visit(primitive, count * (self.size() / primitive.size()));
        } else if let Some(constructor) = self.constructor().filter(|_| self.size() != 0) {
            for _ in 0..count {
                for (item, count) in constructor.parts(self.size()) {
                    item.for_each_primitive(count, visit);
                }
            }
        }
    }
}
