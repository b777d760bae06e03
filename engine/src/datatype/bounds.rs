//! The bounds of a type map (MPI 4.1 section 5.1.6). Every function returns `None` on overflow.

/// A range of offsets. One set by resizing may run backwards.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Span {
    pub low: isize,
    pub high: isize,
}

impl Span {
    /// The span from `low` to `high`, if its length can be stated.
    fn new(low: isize, high: isize) -> Option<Self> {
        high.checked_sub(low).map(|_| Self { low, high })
    }

    #[inline]
    pub fn len(self) -> isize {
        self.high - self.low
    }

    #[inline(always)]
    fn widened(self, down: isize, up: isize) -> Option<Self> {
        Self::new(self.low.checked_add(down)?, self.high.checked_add(up)?)
    }
}

fn union(one: Option<Span>, other: Option<Span>) -> Option<Option<Span>> {
    match (one, other) {
        (Some(a), Some(b)) => Span::new(a.low.min(b.low), a.high.max(b.high)).map(Some),
        _ => Some(one.or(other)),
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Bounds {
    /// What the data covers, if there is any.
    data: Option<Span>,
    /// From the lower bound to the upper, if there is data or a resized part.
    outer: Option<Span>,
    /// Whether resizing set `outer`. Such bounds override those of other parts.
    resized: bool,
}

impl Bounds {
    pub fn of_primitive(data: usize, extent: usize) -> Self {
        let span = |len| Some(Span { low: 0, high: len as isize });
        Self { data: span(data), outer: span(extent), resized: false }
    }

    pub fn data(&self) -> Span {
        self.data.unwrap_or_default()
    }

    #[inline]
    pub fn outer(&self) -> Span {
        self.outer.unwrap_or_default()
    }

    #[inline(always)]
    pub fn shifted(self, offset: isize) -> Option<Self> {
        self.widened(offset, offset)
    }

    #[inline(always)]
    pub fn repeated(self, count: usize, stride: isize) -> Option<Self> {
        let Some(steps) = count.checked_sub(1) else { return Some(Self::default()) };
        let last = isize::try_from(steps).ok()?.checked_mul(stride)?;
        self.widened(last.min(0), last.max(0))
    }

    #[inline(always)]
    fn widened(self, down: isize, up: isize) -> Option<Self> {
        let widened =
            |span: Option<Span>| span.map_or(Some(None), |it| it.widened(down, up).map(Some));
        Some(Self { data: widened(self.data)?, outer: widened(self.outer)?, ..self })
    }

    pub fn joined(self, other: Self) -> Option<Self> {
        let outer = match (self.resized, other.resized) {
            (true, false) => self.outer,
            (false, true) => other.outer,
            _ => union(self.outer, other.outer)?,
        };
        let resized = self.resized || other.resized;
        Some(Self { data: union(self.data, other.data)?, outer, resized })
    }

    #[inline(always)]
    pub fn resized(self, low: isize, extent: isize) -> Option<Self> {
        Some(Self { outer: Span::new(low, low.checked_add(extent)?), resized: true, ..self })
    }

    /// Rounds the extent up as a C compiler pads a struct, unless resizing set it.
    pub fn padded(mut self, alignment: usize) -> Option<Self> {
        if let Some(outer) = self.outer.as_mut().filter(|_| !self.resized) {
            *outer = outer.widened(0, (-outer.len()).rem_euclid(alignment as isize))?;
        }
        Some(self)
    }
}
