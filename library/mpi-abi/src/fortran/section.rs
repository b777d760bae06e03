//! Buffers that are array sections with gaps (MPI 4.1 section 19.1.12).
//!
//! A count and a type apply to a section as if its elements were contiguous. Where a buffer has
//! one count and one type, a datatype is made that picks the same bytes from the section in place,
//! so nothing remains to do when the operation ends. Other buffers are [staged](super::staged).

use std::{ffi::c_void, iter};

use twill::{
    datatype::{Constructor, Datatype, Primitive},
    raw::fallible,
};

use super::{
    descriptor::{Descriptor, Dimension},
    staged::{self, Staged},
};
use crate::{
    abi::ABI,
    argument::Width,
    entry::guard,
    error::{Error, Result, error, fail},
    handle::Handle,
    objects::{Object, Origin, Type},
};

/// A section as equal runs of bytes.
pub struct Section {
    pub base: *mut u8,
    /// The bytes in a run.
    pub run: usize,
    /// How the runs repeat, fastest first.
    outer: Vec<Dimension>,
}

impl Section {
    unsafe fn new(descriptor: Descriptor) -> Self {
        let mut outer = descriptor.dimensions().filter(|it| it.extent != 1).peekable();
        let mut run = descriptor.element_size();
        while let Some(adjacent) = outer.next_if(|it| it.stride == run) {
            run *= adjacent.extent;
        }
        Self { base: descriptor.base().cast(), run: run as usize, outer: outer.collect() }
    }

    /// The bytes in all runs.
    pub fn len(&self) -> usize {
        self.outer.iter().fold(self.run, |len, it| len * it.extent as usize)
    }

    /// How far from the base the byte lies that would be at `position` without the gaps.
    pub fn offset(&self, position: usize) -> isize {
        let (mut offset, mut index) =
            ((position % self.run) as isize, (position / self.run) as isize);
        for Dimension { extent, stride } in &self.outer {
            offset += index % extent * stride;
            index /= extent;
        }
        offset
    }

    /// The type of the bytes that `count` items of `datatype` would cover without the gaps.
    fn datatype(
        &self,
        name: &str,
        count: usize,
        datatype: &Datatype,
        is_for_file: bool,
    ) -> Result<Datatype> {
        let mut runs = Ok(Vec::new());
        datatype.for_each_run(count, |start, len| {
            if let Err(error) = runs.as_mut().map_or(Ok(()), |it| fallible::push(it, (start, len)))
            {
                runs = Err(error);
            }
        })?;
        let runs = runs?;
        let is_inside =
            |&(start, len): &(isize, usize)| start >= 0 && start as usize + len <= self.len();
        if !runs.iter().all(is_inside) {
            fail!(
                ERR_BUFFER,
                "{count} items of {datatype} do not fit in {name}, a section of {} bytes",
                self.len()
            );
        }
        // An accumulate or a data representation needs to know the elements' type.
        let is_whole = |size| {
            self.run.is_multiple_of(size)
                && runs.iter().all(|it| (it.0 as usize).is_multiple_of(size))
        };
        let item = datatype
            .uniform_primitive()
            .filter(|it| it.size() == it.extent() && is_whole(it.size()));
        let item = match item {
            Some(_) if datatype.primitive().is_some() => datatype.clone(),
            None if is_for_file => return self.elements(name, &runs, count, datatype),
            item => item.map_or(Datatype::BYTE, Datatype::predefined),
        };
        match runs[..] {
            [(0, len)] => self.first_bytes(len, item),
            _ => self.scattered(&runs, item),
        }
    }

    /// The `runs` of `count` items, with each element's type kept for a file's representation.
    fn elements(
        &self,
        name: &str,
        runs: &[(isize, usize)],
        count: usize,
        datatype: &Datatype,
    ) -> Result<Datatype> {
        let (mut lengths, mut displacements, mut items) = (Vec::new(), Vec::new(), Vec::new());
        let (mut runs, mut position, mut end) = (runs.iter(), 0, 0);
        let mut add = |primitive: Primitive, mut left: usize| {
            while left > 0 {
                if position == end {
                    let &(start, len) = runs.next().expect("the runs hold every element");
                    (position, end) = (start as usize, start as usize + len);
                }
                let room = (self.run - position % self.run).min(end - position);
                let most = if primitive.size() == primitive.extent() { left } else { 1 };
                let length = most.min(room / primitive.size());
                if length == 0 {
                    fail!(
                        ERR_BUFFER,
                        "a gap in the section {name} splits an element of {datatype}"
                    );
                }
                fallible::push(&mut lengths, length)?;
                fallible::push(&mut displacements, self.offset(position))?;
                fallible::push(&mut items, Datatype::predefined(primitive))?;
                position += length * primitive.size();
                left -= length;
            }
            Ok(())
        };
        let mut added: Result = Ok(());
        datatype.for_each_primitive(count, &mut |primitive, length| {
            if added.is_ok() {
                added = add(primitive, length);
            }
        });
        added?;
        Ok(Datatype::new(Constructor::Struct { lengths, displacements, items })?)
    }

    /// The first `len` bytes, as one nest of vectors for each dimension.
    fn first_bytes(&self, len: usize, mut item: Datatype) -> Result<Datatype> {
        let size = item.size() as isize;
        let innermost = Dimension { extent: self.run as isize / size, stride: size };
        let (mut items, mut displacements) = (Vec::new(), Vec::new());
        for &Dimension { extent, stride } in iter::once(&innermost).chain(&self.outer) {
            let repeat = |count| {
                Datatype::new(Constructor::Hvector { count, length: 1, stride, item: item.clone() })
            };
            let whole = repeat(extent as usize)?;
            let rest = len % whole.size();
            if rest >= item.size() {
                items.insert(0, repeat(rest / item.size())?);
                displacements.insert(0, self.offset(len - rest));
            }
            item = whole;
        }
        if len == self.len() {
            return Ok(item);
        }
        let lengths = vec![1; items.len()];
        Ok(Datatype::new(Constructor::Struct { lengths, displacements, items })?)
    }

    /// Any `runs` of bytes, each cut where the section has a gap.
    fn scattered(&self, runs: &[(isize, usize)], item: Datatype) -> Result<Datatype> {
        let (mut lengths, mut displacements) = (Vec::new(), Vec::new());
        for &(start, len) in runs {
            let (mut position, end) = (start as usize, start as usize + len);
            while position < end {
                let piece = (self.run - position % self.run).min(end - position);
                fallible::push(&mut lengths, piece / item.size())?;
                fallible::push(&mut displacements, self.offset(position))?;
                position += piece;
            }
        }
        Ok(Datatype::new(Constructor::Hindexed { lengths, displacements, item })?)
    }
}

/// The address of a buffer that MPI keeps using, which therefore may have no gaps.
pub unsafe fn contiguous(descriptor: *mut c_void, name: &str) -> Result<*mut c_void> {
    let start = Descriptor::new(descriptor).contiguous();
    start.ok_or_else(|| error!(ERR_BUFFER, "{name} is a section with gaps; it must be contiguous"))
}

/// What one call needs for its sections.
#[derive(Default)]
pub struct Sections {
    /// The types that were made, of which a call has at most two.
    types: [Option<Handle>; 2],
    /// The count and the handle that the call gets for each of its described buffers.
    arguments: [[i64; 2]; 2],
    described: usize,
    staged: Vec<Staged>,
    has_request: bool,
    is_for_file: bool,
    /// Why a file access got no data. It still takes place, as other ranks may wait for it.
    refusal: Option<Error>,
}

impl Sections {
    /// Runs `call`, which returns the C function's code. `request` is null, or where that stores one.
    pub unsafe fn around(
        name: &str,
        owner: Handle,
        request: *mut c_void,
        call: &mut dyn FnMut(&mut Self) -> Result<i32>,
    ) -> i32 {
        let mut code = ABI.SUCCESS;
        let own_code = guard(name, owner, &mut || {
            let mut sections = Self {
                has_request: !request.is_null(),
                is_for_file: name.starts_with("MPI_File_"),
                ..Self::default()
            };
            let called = call(&mut sections);
            // An operation keeps its own reference.
            sections.types.into_iter().flatten().try_for_each(|it| Type::free(it, "datatype"))?;
            code = called?;
            sections.refusal.map_or(Ok(()), Err)?;
            if !sections.has_request {
                sections.staged.iter_mut().for_each(|it| it.copy_out());
            } else if code == ABI.SUCCESS && !sections.staged.is_empty() {
                *request.cast() = staged::request(owner, *request.cast(), sections.staged)?;
            }
            Ok(())
        });
        if own_code == ABI.SUCCESS { code } else { own_code }
    }

    /// The buffer, count and type to pass for `count` items of `datatype` in a section.
    pub unsafe fn describe(
        &mut self,
        descriptor: *mut c_void,
        name: &str,
        count: i64,
        datatype: Handle,
    ) -> Result<[*mut c_void; 3]> {
        let (descriptor, index) = (Descriptor::new(descriptor), self.described);
        self.described += 1;
        self.arguments[index] = [count, datatype.0.into()];
        // The C function refuses the arguments that are left as they are, or moves no data.
        let valid = Type::find(datatype).filter(|it| it.is_committed() && it.raw.size() > 0);
        if let (None, Some(datatype), 1..) = (descriptor.contiguous(), valid, count) {
            let section = Section::new(descriptor);
            match section.datatype(name, count as usize, &datatype.raw, self.is_for_file) {
                Ok(picked) => {
                    let origin = Origin::Derived { width: Width::Count, items: Vec::new() };
                    let handle = *self.types[index].insert(Type::create(picked, origin)?);
                    Type::get(handle, "datatype")?.commit();
                    self.arguments[index] = [1, handle.0.into()];
                }
                Err(error) if self.is_for_file => {
                    self.refusal = Some(error);
                    self.arguments[index][0] = 0;
                }
                Err(error) => return Err(error),
            }
        }
        // A narrower integer is the low half of each.
        let arguments = (&raw mut self.arguments[index]).cast::<i64>();
        Ok([descriptor.base(), arguments.cast(), arguments.add(1).cast()])
    }

    /// A contiguous buffer to pass for a section.
    pub unsafe fn stage(
        &mut self,
        descriptor: *mut c_void,
        is_output: bool,
    ) -> Result<*mut c_void> {
        let descriptor = Descriptor::new(descriptor);
        if let Some(start) = descriptor.contiguous() {
            return Ok(start);
        }
        let mut staged = Staged::new(Section::new(descriptor), is_output)?;
        let start = staged.start();
        self.staged.push(staged);
        Ok(start)
    }
}
