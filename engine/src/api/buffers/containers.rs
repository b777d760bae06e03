//! The types that are buffers.

use std::{
    borrow::Cow,
    cell::{Ref, RefMut},
    ops::DerefMut,
    rc::Rc,
    slice,
    sync::{Arc, MutexGuard, RwLockReadGuard, RwLockWriteGuard},
};

use bytemuck::Pod;

use super::{AsBuffer, AsBufferMut, Selection, SelectionMut};
use crate::{
    Complex,
    api::{Memory, Partition, Threading},
};

/// Each row gives a buffer's generics, its element and its type. The expressions give its selection.
macro_rules! buffers {
    (|$it:ident| $shared:expr, $unique:expr; $([$($generics:tt)*] $element:ty: $type:ty;)*) => {
        buffers!(|$it| $shared; $([$($generics)*] $element: $type;)*);
        $(impl<$($generics)*> AsBufferMut<$element> for $type {
            #[inline(always)]
            fn selection_mut(&mut self) -> SelectionMut<'_, $element> {
                let $it = self;
                $unique
            }
        })*
    };
    (|$it:ident| $shared:expr; $([$($generics:tt)*] $element:ty: $type:ty;)*) => {$(
        impl<$($generics)*> AsBuffer<$element> for $type {
            #[inline(always)]
            fn selection(&self) -> Selection<'_, $element> {
                let $it = self;
                $shared
            }
        }
    )*};
}

buffers! {
    |it| <Selection<E> as From<&[E]>>::from(it), <SelectionMut<E> as From<&mut [E]>>::from(it);
    [E] E: [E];
    [E, const N: usize] E: [E; N];
    [E] E: Vec<E>;
    [E: Pod] E: Memory<E>;
    [E, T: Threading] E: Partition<'_, E, T>;
}

buffers! {
    |it| Selection::from(&it[..]);
    [E: Clone] E: Cow<'_, [E]>;
}

buffers! {
    |it| Selection::from(it.as_bytes());
    [] u8: str;
    [] u8: String;
}

macro_rules! scalars {
    ($($type:ty),*) => {
        buffers! {
            |it| slice::from_ref(it).into(), slice::from_mut(it).into();
            $([] $type: $type;)*
        }
    };
}

scalars!(i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize, f32, f64, bool, char);
scalars!(Complex<f32>, Complex<f64>);

buffers! {
    |it| (**it).selection();
    [E, B: AsBuffer<E> + ?Sized] E: &B;
    [E, B: AsBuffer<E> + ?Sized] E: &mut B;
    [E, B: AsBuffer<E> + ?Sized] E: Box<B>;
    [E, B: AsBuffer<E> + ?Sized] E: Rc<B>;
    [E, B: AsBuffer<E> + ?Sized] E: Arc<B>;
    [E, B: AsBuffer<E> + ?Sized] E: Ref<'_, B>;
    [E, B: AsBuffer<E> + ?Sized] E: RefMut<'_, B>;
    [E, B: AsBuffer<E>] E: MutexGuard<'_, B>;
    [E, B: AsBuffer<E> + ?Sized] E: RwLockReadGuard<'_, B>;
    [E, B: AsBuffer<E> + ?Sized] E: RwLockWriteGuard<'_, B>;
}

macro_rules! unique_pointers {
    ($($type:ty $(: ?$sized:ident)?),*) => {$(
        impl<E, B: AsBufferMut<E> $(+ ?$sized)?> AsBufferMut<E> for $type {
            #[inline(always)]
            fn selection_mut(&mut self) -> SelectionMut<'_, E> {
                B::selection_mut(self.deref_mut())
            }
        }
    )*};
}

unique_pointers!(&mut B: ?Sized, Box<B>: ?Sized, RefMut<'_, B>: ?Sized, RwLockWriteGuard<'_, B>: ?Sized);
unique_pointers!(MutexGuard<'_, B>);

buffers! {
    // SAFETY: the result borrows the selection, which borrows the elements.
    |it| unsafe { Selection::new(it.0.clone()) };
    [E] E: Selection<'_, E>;
    [E] E: SelectionMut<'_, E>;
}

impl<E> AsBufferMut<E> for SelectionMut<'_, E> {
    fn selection_mut(&mut self) -> SelectionMut<'_, E> {
        // SAFETY: the result borrows the selection mutably, and that the elements.
        unsafe { SelectionMut::new(self.0.clone()) }
    }
}

/// An array's elements go in row-major order, whatever its strides.
#[cfg(feature = "ndarray")]
mod arrays {
    use std::ptr::NonNull;

    use ndarray::{ArrayBase, Data, DataMut, Dimension, RawData};

    use super::{AsBuffer, AsBufferMut, Selection, SelectionMut};
    use crate::api::buffers::Places;

    fn places<S: RawData, D: Dimension>(
        array: &ArrayBase<S, D>,
        first: *mut S::Elem,
    ) -> Places<S::Elem> {
        let first = NonNull::new(first).expect("an array's pointer is never null");
        Places::along(
            first,
            array.shape().iter().copied().zip(array.strides().iter().copied()).collect(),
        )
    }

    impl<E, S: Data<Elem = E>, D: Dimension> AsBuffer<E> for ArrayBase<S, D> {
        #[inline]
        fn selection(&self) -> Selection<'_, E> {
            // SAFETY: they are the array's elements, and it is borrowed.
            let strided = || unsafe { Selection::new(places(self, self.as_ptr().cast_mut())) };
            self.as_slice().map_or_else(strided, Selection::from)
        }
    }

    impl<E, S: DataMut<Elem = E>, D: Dimension> AsBufferMut<E> for ArrayBase<S, D> {
        #[inline]
        fn selection_mut(&mut self) -> SelectionMut<'_, E> {
            if self.is_standard_layout() {
                return self.as_slice_mut().expect("it is contiguous").into();
            }
            // This comes first, since a shared array is copied here, and may get other strides.
            let first = self.as_mut_ptr();
            // SAFETY: they are the array's elements, which do not overlap, and it is borrowed mutably.
            unsafe { SelectionMut::new(places(self, first)) }
        }
    }
}
