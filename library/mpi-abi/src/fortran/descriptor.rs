//! What a compiler passes for an assumed-rank argument.
//!
//! The standard gives a procedure one name for all compilers, and each has its own layout. All
//! begin with the address, and have three words for each dimension:
//!
//! | word | gfortran 8 and later | LLVM's flang | Intel's compilers |
//! |---|---|---|---|
//! | 1 | offset | element size | element size |
//! | 2 | element size | version (a date), rank, type | offset |
//! | 3 | version (0 or 1), rank, type | first dimension | flags, of which the lowest is set |
//! | 4 | the unit of strides | | rank |
//! | dimensions from word | 5 | 3 | 6 |
//! | a dimension | stride, lower bound, upper bound | lower bound, extent, stride | extent, stride, lower bound |

use std::{ffi::c_void, mem::MaybeUninit};

/// The words of gfortran's descriptor of the highest rank.
type GnuWords = [isize; 5 + 3 * 15];

/// One dimension of an array.
#[derive(Clone, Copy)]
pub struct Dimension {
    /// The last of an assumed-size array is negative.
    pub extent: isize,
    /// In bytes.
    pub stride: isize,
}

#[derive(Clone, Copy)]
enum Compiler {
    Gnu,
    Llvm,
    Intel,
}

#[derive(Clone, Copy)]
pub struct Descriptor {
    words: *const isize,
    compiler: Compiler,
}

impl Descriptor {
    #[inline(always)]
    pub unsafe fn new(descriptor: *mut c_void) -> Self {
        let words = descriptor.cast::<isize>();
        // The byte after a version and a rank is a type's code, which is never 0.
        let has_type = |word: isize| (word >> 40) as u8 != 0;
        let is_date = |word: isize| (20_180_000..21_000_000).contains(&(word as u32));
        let compiler = if is_date(*words.add(2)) && has_type(*words.add(2)) {
            Compiler::Llvm
        } else if *words.add(3) & 1 == 0 || has_type(*words.add(3)) {
            Compiler::Gnu
        } else {
            Compiler::Intel
        };
        Self { words, compiler }
    }

    /// gfortran's own descriptor, made in `space`, for the one that it passes under `BIND(C)`.
    /// That lies as flang's does.
    #[inline(always)]
    pub unsafe fn from_c(
        descriptor: *mut c_void,
        space: &mut MaybeUninit<GnuWords>,
    ) -> *mut c_void {
        const DERIVED_TYPE: isize = 5 << 40;
        let given = Self { words: descriptor.cast(), compiler: Compiler::Llvm };
        let (words, size) = (space.as_mut_ptr().cast::<isize>(), given.element_size());
        let is_whole =
            size > 0 && given.dimensions().all(|it| it.stride == size || it.stride % size == 0);
        let (unit, mut rank) = (if is_whole { size } else { 1 }, 0);
        for Dimension { extent, stride } in given.dimensions() {
            let stride = if stride == unit { 1 } else { stride / unit };
            words.offset(5 + 3 * rank).cast::<[isize; 3]>().write([stride, 0, extent - 1]);
            rank += 1;
        }
        words.cast::<[isize; 5]>().write([given.word(0), 0, size, DERIVED_TYPE | rank << 32, unit]);
        words.cast()
    }

    #[inline(always)]
    unsafe fn word(self, index: usize) -> isize {
        *self.words.add(index)
    }

    /// The address of the first element.
    #[inline(always)]
    pub unsafe fn base(self) -> *mut c_void {
        *self.words.cast()
    }

    #[inline(always)]
    pub unsafe fn element_size(self) -> isize {
        self.word(if matches!(self.compiler, Compiler::Gnu) { 2 } else { 1 })
    }

    #[inline(always)]
    pub unsafe fn dimensions(self) -> impl ExactSizeIterator<Item = Dimension> {
        let (rank, first) = match self.compiler {
            Compiler::Gnu => (self.word(3) >> 32, 5),
            Compiler::Llvm => (self.word(2) >> 32, 3),
            Compiler::Intel => (self.word(4), 6),
        };
        (0..usize::from(rank as u8)).map(move |index| {
            let [a, b, c] = [0, 1, 2].map(|word| self.word(first + 3 * index + word));
            match self.compiler {
                Compiler::Gnu => {
                    let unit = Some(self.word(4)).filter(|&unit| unit > 0);
                    Dimension { extent: c - b + 1, stride: a * unit.unwrap_or(self.element_size()) }
                }
                Compiler::Llvm => Dimension { extent: b, stride: c },
                Compiler::Intel => Dimension { extent: a, stride: b },
            }
        })
    }

    /// The address of the elements, if they have no gaps or there are none.
    #[inline(always)]
    pub unsafe fn contiguous(self) -> Option<*mut c_void> {
        // Each arm is compiled for its own layout.
        let is_vector = match self.compiler {
            Compiler::Gnu => Self { compiler: Compiler::Gnu, ..self }.is_vector(),
            Compiler::Llvm => Self { compiler: Compiler::Llvm, ..self }.is_vector(),
            Compiler::Intel => false,
        };
        (is_vector || !self.has_gaps()).then(|| self.base())
    }

    /// Whether it is the usual buffer: a scalar, or one dimension with no gaps.
    #[inline(always)]
    unsafe fn is_vector(self) -> bool {
        let mut dimensions = self.dimensions();
        dimensions.len() < 2 && dimensions.next().is_none_or(|it| it.stride == self.element_size())
    }

    #[inline(never)]
    unsafe fn has_gaps(self) -> bool {
        // An array that is not allocated has no valid dimensions.
        if self.base().is_null() {
            return false;
        }
        let (mut size, mut has_gaps) = (self.element_size(), false);
        for Dimension { extent, stride } in self.dimensions() {
            has_gaps |= extent != 1 && stride != size;
            size = size.wrapping_mul(extent.max(0));
        }
        has_gaps && size != 0
    }
}
