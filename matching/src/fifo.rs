//! The shallow part of a queue: entries in order of age.

use std::mem;

const LEAST_ROOM: usize = 4;

/// A ring of items. `VecDeque` has an item built on the stack in words and copied in vectors, and
/// that stall is a tenth of what it takes to receive a short message.
pub(crate) struct Fifo<T> {
    /// There are none, or a power of two. Those that hold no item are `None`.
    places: Box<[Option<T>]>,
    first: usize,
    len: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { places: Box::default(), first: 0, len: 0 }
    }
}

impl<T> Fifo<T> {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn capacity(&self) -> usize {
        self.places.len()
    }

    #[inline(always)]
    fn place(&self, at: usize) -> usize {
        (self.first + at) & self.capacity().wrapping_sub(1)
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, item: T) {
        // If it could be dropped by an unwinding, it would have to be in memory.
        let item = mem::ManuallyDrop::new(item);
        if self.len == self.capacity() {
            self.grow();
        }
        let vacant = &mut self.places[self.place(self.len)];
        mem::forget(vacant.replace(mem::ManuallyDrop::into_inner(item)));
        self.len += 1;
    }

    /// Makes room for one more item, and says whether there was memory for it.
    #[inline(always)]
    pub(crate) fn reserve(&mut self) -> bool {
        self.len != self.capacity() || self.try_grow()
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        assert!(self.try_grow(), "no memory for a queue of more than {} entries", self.len);
    }

    #[cold]
    #[inline(never)]
    fn try_grow(&mut self) -> bool {
        let (mut places, room) =
            (mem::take(&mut self.places).into_vec(), (2 * self.len).max(LEAST_ROOM));
        let has_grown = places.try_reserve_exact(room - self.len).is_ok();
        if has_grown {
            places.rotate_left(mem::take(&mut self.first));
            places.resize_with(room, || None);
        }
        self.places = places.into();
        has_grown
    }

    #[inline(always)]
    pub(crate) fn oldest(&self) -> Option<&T> {
        self.places.get(self.first)?.as_ref()
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<T> {
        let item = self.places.get_mut(self.first)?.take()?;
        (self.first, self.len) = (self.place(1), self.len - 1);
        Some(item)
    }

    /// The item that has `at` older ones.
    #[inline(always)]
    pub(crate) fn get(&self, at: usize) -> Option<&T> {
        self.places.get(self.place(at)).filter(|_| at < self.len)?.as_ref()
    }

    /// Takes as long as the search that found `at`.
    pub(crate) fn remove(&mut self, at: usize) -> Option<T> {
        self.get(at)?;
        for older in (0..at).rev() {
            self.places.swap(self.place(older), self.place(older + 1));
        }
        self.pop()
    }

    /// Oldest first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        (0..).map_while(|at| self.get(at))
    }

    /// Removes the items as it gives them, oldest first.
    #[inline(always)]
    pub(crate) fn drain(&mut self) -> impl ExactSizeIterator<Item = T> {
        (0..self.len).map(|_| self.pop().expect("it holds that many"))
    }
}
