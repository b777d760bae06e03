//! A derived type, and the few operations on type maps that all constructors are made of.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, LazyLock};

use super::bounds::Bounds;
use super::layout::{Layout, List, Shape};
use super::signature::Signature;
use super::{Constructor, Primitive};
use crate::{Result, error::fail};

/// How deep derived types may nest. An array type counts once for each of its dimensions.
pub const MAX_DEPTH: usize = 512;

pub(super) struct Derived {
    /// Shared with its replicas.
    pub constructor: Arc<Constructor>,
    pub map: Arc<Map>,
    pub signature: Signature,
    pub label: AtomicUsize,
}

impl Derived {
    pub fn new(constructor: Constructor) -> Result<Self> {
        constructor.check()?;
        let depth = constructor.depth();
        if depth > MAX_DEPTH {
            fail!(Type, "the type would nest {depth} deep, and the limit is {MAX_DEPTH}");
        }
        let Some(map) = constructor.map()? else {
            let combiner = constructor.combiner();
            fail!(Arg, "the size or bounds of this {combiner:?} type overflow 63 bits");
        };
        let signature = Signature::new(&constructor, map.size());
        let (constructor, map) = (Arc::new(constructor), Arc::new(map));
        Ok(Self { constructor, map, signature, label: AtomicUsize::new(0) })
    }

    pub fn replica(&self) -> Self {
        let (constructor, map) = (Arc::clone(&self.constructor), Arc::new(Map::clone(&self.map)));
        Self { constructor, map, signature: self.signature, label: AtomicUsize::new(0) }
    }
}

/// Where a type's bytes lie. Functions that make one return `None` on overflow.
#[derive(Clone, Debug, Default)]
pub(super) struct Map {
    pub layout: Layout,
    pub bounds: Bounds,
}

impl Map {
    pub fn of(primitive: Primitive) -> &'static Arc<Self> {
        static MAPS: LazyLock<Vec<Arc<Map>>> = LazyLock::new(|| {
            Primitive::ALL.iter().map(|&primitive| Arc::new(Map::predefined(primitive))).collect()
        });
        &MAPS[primitive as usize]
    }

    fn predefined(primitive: Primitive) -> Self {
        let mut list = List::default();
        let mut end = 0usize;
        let parts = primitive.pair().map_or(vec![primitive], |(value, index)| vec![value, index]);
        for part in parts {
            let offset = end.next_multiple_of(part.alignment());
            list.push(offset as isize, Shape::Run(part.size()));
            end = offset + part.size();
        }
        let layout = list.finish().expect("a primitive is small");
        Self { layout, bounds: Bounds::of_primitive(end, primitive.extent()) }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.layout.shape.size()
    }

    #[inline]
    pub fn extent(&self) -> isize {
        self.bounds.outer().len()
    }

    /// Whether `count` items are contiguous in packed order.
    #[inline]
    pub fn is_contiguous(&self, count: usize) -> bool {
        matches!(self.layout.shape, Shape::Run(len) if count <= 1 || len as isize == self.extent())
    }

    /// `count` copies, each an extent after the last.
    #[inline(always)]
    pub fn array(&self, count: usize) -> Option<Self> {
        self.repeated(count, self.extent())
    }

    #[inline(always)]
    pub fn repeated(&self, count: usize, stride: isize) -> Option<Self> {
        let shape = self.layout.shape.repeated(count, stride)?;
        let bounds = self.bounds.repeated(count, stride)?;
        Some(Self { layout: Layout { offset: self.layout.offset, shape }, bounds })
    }

    #[inline(always)]
    pub fn shifted(mut self, offset: isize) -> Option<Self> {
        self.bounds = self.bounds.shifted(offset)?;
        self.layout.offset = self.layout.offset.wrapping_add(offset);
        Some(self)
    }

    #[inline(always)]
    pub fn resized(self, lower_bound: isize, extent: isize) -> Option<Self> {
        Some(Self { bounds: self.bounds.resized(lower_bound, extent)?, ..self })
    }

    /// The parts, one after another in packed order.
    pub fn joined(parts: impl IntoIterator<Item = Option<Self>>) -> Result<Option<Self>> {
        let (mut list, mut bounds) = (List::default(), Bounds::default());
        for part in parts {
            list.reserve_one()?;
            let appended = part.and_then(|part| {
                bounds = bounds.joined(part.bounds)?;
                list.push(part.layout.offset, part.layout.shape)
            });
            if appended.is_none() {
                return Ok(None);
            }
        }
        Ok(list.finish().map(|layout| Self { layout, bounds }))
    }
}
