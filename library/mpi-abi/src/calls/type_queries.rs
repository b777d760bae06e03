//! Datatype and address queries, and choosing predefined types.

use std::{collections::BTreeMap, sync::Mutex};

use twill::{
    datatype::{Combiner, Contents, Distribution, Order},
    raw::fallible,
};

use crate::{
    abi::ABI,
    argument::{Address, HandleCell, Handles, Numbers, Out, Width},
    error::{Result, fail},
    handle::Handle,
    lock,
    objects::{Object, Origin, Type},
};

pub fn size(datatype: &Type, size: Out) -> Result {
    size.set_or_undefined(Some(datatype.raw.size()))
}

pub fn get_extent(datatype: &Type, low: Out, length: Out) -> Result {
    lower_bound(datatype, low)?;
    extent(datatype, length)
}

pub fn get_true_extent(datatype: &Type, low: Out, length: Out) -> Result {
    low.set(datatype.raw.true_lower_bound())?;
    length.set(datatype.raw.true_extent())
}

pub fn extent(datatype: &Type, extent: Out) -> Result {
    extent.set(datatype.raw.extent())
}

pub fn lower_bound(datatype: &Type, bound: Out) -> Result {
    bound.set(datatype.raw.lower_bound())
}

pub fn upper_bound(datatype: &Type, bound: Out) -> Result {
    bound.set(datatype.raw.lower_bound() + datatype.raw.extent())
}

/// A constructor's arguments, sorted into MPI's arrays.
#[derive(Default)]
struct Arguments {
    combiner: i32,
    integers: Vec<isize>,
    addresses: Vec<isize>,
    large_counts: Vec<isize>,
    types: Vec<Handle>,
}

impl Arguments {
    fn of(made: &Type) -> Result<Self> {
        let mut all = Self { combiner: ABI.COMBINER_NAMED, ..Self::default() };
        match (&made.origin, made.raw.constructor()) {
            (Origin::Fortran { combiner, arguments }, _) => {
                all.combiner = *combiner;
                all.integers.extend(arguments.iter().map(|&argument| argument as isize));
            }
            (Origin::Derived { width, items }, Some(constructor)) => {
                all.combiner = combiner_constant(constructor.combiner());
                all.types = fallible::collect(items.iter().map(|item| item.handle))?;
                let mut pushed = Ok(());
                constructor.for_each_argument(|argument| {
                    if pushed.is_ok() {
                        pushed = all.push(argument, *width);
                    }
                });
                pushed?;
            }
            _ => {}
        }
        Ok(all)
    }

    fn push(&mut self, argument: Contents, width: Width) -> twill::Result<()> {
        let constant = match argument {
            Contents::Count(n) | Contents::Address(n) if width == Width::Count => {
                return fallible::push(&mut self.large_counts, n);
            }
            Contents::Address(n) => return fallible::push(&mut self.addresses, n),
            Contents::Count(n) => return fallible::push(&mut self.integers, n),
            Contents::Integer(n) | Contents::DistributionArgument(Some(n)) => n as i32,
            Contents::DistributionArgument(None) => ABI.DISTRIBUTE_DFLT_DARG,
            Contents::Order(Order::C) => ABI.ORDER_C,
            Contents::Order(Order::Fortran) => ABI.ORDER_FORTRAN,
            Contents::Distribution(Distribution::Block(_)) => ABI.DISTRIBUTE_BLOCK,
            Contents::Distribution(Distribution::Cyclic(_)) => ABI.DISTRIBUTE_CYCLIC,
            Contents::Distribution(Distribution::None) => ABI.DISTRIBUTE_NONE,
        };
        fallible::push(&mut self.integers, constant as isize)
    }

    fn without_large_counts(self) -> Result<Self> {
        if !self.large_counts.is_empty() {
            fail!(ERR_TYPE, "a _c call made the datatype, so use this call's _c form");
        }
        Ok(self)
    }

    fn envelope(&self, integers: Out, addresses: Out, types: Out, combiner: Out) -> Result {
        integers.set(self.integers.len())?;
        addresses.set(self.addresses.len())?;
        types.set(self.types.len())?;
        combiner.set(self.combiner)
    }

    unsafe fn contents(
        self,
        capacity: [usize; 4],
        integers: Numbers,
        addresses: Numbers,
        types: Handles,
    ) -> Result<Vec<isize>> {
        let needed =
            [self.integers.len(), self.addresses.len(), self.large_counts.len(), self.types.len()];
        if self.combiner == ABI.COMBINER_NAMED {
            fail!(ERR_TYPE, "a named datatype has no contents");
        }
        if capacity.iter().zip(&needed).any(|(capacity, needed)| capacity < needed) {
            fail!(
                ERR_ARG,
                "the arrays hold {capacity:?} integers, addresses, counts and types, of {needed:?}"
            );
        }
        integers.write(self.integers)?;
        addresses.write(self.addresses)?;
        for (cell, handle) in types.cells(self.types.len())?.zip(self.types) {
            cell.set(Type::export(handle))?;
        }
        Ok(self.large_counts)
    }
}

fn combiner_constant(combiner: Combiner) -> i32 {
    match combiner {
        Combiner::Dup => ABI.COMBINER_DUP,
        Combiner::Contiguous => ABI.COMBINER_CONTIGUOUS,
        Combiner::Vector => ABI.COMBINER_VECTOR,
        Combiner::Hvector => ABI.COMBINER_HVECTOR,
        Combiner::Indexed => ABI.COMBINER_INDEXED,
        Combiner::Hindexed => ABI.COMBINER_HINDEXED,
        Combiner::IndexedBlock => ABI.COMBINER_INDEXED_BLOCK,
        Combiner::HindexedBlock => ABI.COMBINER_HINDEXED_BLOCK,
        Combiner::Struct => ABI.COMBINER_STRUCT,
        Combiner::Subarray => ABI.COMBINER_SUBARRAY,
        Combiner::Darray => ABI.COMBINER_DARRAY,
        Combiner::Resized => ABI.COMBINER_RESIZED,
        other => unreachable!("no call of the C library makes a type by {other:?}"),
    }
}

pub fn get_envelope(
    datatype: &Type,
    integers: Out,
    addresses: Out,
    types: Out,
    combiner: Out,
) -> Result {
    Arguments::of(datatype)?.without_large_counts()?.envelope(integers, addresses, types, combiner)
}

pub fn get_envelope_c(
    datatype: &Type,
    integers: Out,
    addresses: Out,
    large_counts: Out,
    types: Out,
    combiner: Out,
) -> Result {
    let arguments = Arguments::of(datatype)?;
    large_counts.set(arguments.large_counts.len())?;
    arguments.envelope(integers, addresses, types, combiner)
}

pub unsafe fn get_contents(
    datatype: &Type,
    max_integers: usize,
    max_addresses: usize,
    max_types: usize,
    integers: Numbers,
    addresses: Numbers,
    types: Handles,
) -> Result {
    let capacity = [max_integers, max_addresses, 0, max_types];
    Arguments::of(datatype)?
        .without_large_counts()?
        .contents(capacity, integers, addresses, types)
        .map(drop)
}

pub unsafe fn get_contents_c(
    datatype: &Type,
    max_integers: usize,
    max_addresses: usize,
    max_large_counts: usize,
    max_types: usize,
    integers: Numbers,
    addresses: Numbers,
    large_counts: Numbers,
    types: Handles,
) -> Result {
    let capacity = [max_integers, max_addresses, max_large_counts, max_types];
    large_counts.write(Arguments::of(datatype)?.contents(capacity, integers, addresses, types)?)
}

pub unsafe fn match_size(class: i32, size: usize, found: HandleCell) -> Result {
    let candidates = match class {
        _ if class == ABI.TYPECLASS_INTEGER => {
            &[ABI.INTEGER1, ABI.INTEGER2, ABI.INTEGER4, ABI.INTEGER8, ABI.INTEGER16][..]
        }
        _ if class == ABI.TYPECLASS_REAL => &[ABI.REAL2, ABI.REAL4, ABI.REAL8, ABI.REAL16],
        _ if class == ABI.TYPECLASS_COMPLEX => {
            &[ABI.COMPLEX4, ABI.COMPLEX8, ABI.COMPLEX16, ABI.COMPLEX32]
        }
        _ => fail!(ERR_ARG, "typeclass is {class}, which is no MPI_TYPECLASS_ constant"),
    };
    let mut types = candidates.iter().filter_map(|&handle| Type::find(handle));
    match types.find(|candidate| candidate.raw.size() == size) {
        Some(candidate) => found.set(candidate.handle),
        None => fail!(ERR_ARG, "no type of that class has {size} bytes"),
    }
}

pub fn get_value_index(value: &Type, index: &Type, pair: HandleCell) -> Result {
    let pairs = [
        (ABI.FLOAT, ABI.INT, ABI.FLOAT_INT),
        (ABI.DOUBLE, ABI.INT, ABI.DOUBLE_INT),
        (ABI.LONG_DOUBLE, ABI.INT, ABI.LONG_DOUBLE_INT),
        (ABI.SHORT, ABI.INT, ABI.SHORT_INT),
        (ABI.INT, ABI.INT, ABI._2INT),
        (ABI.LONG, ABI.INT, ABI.LONG_INT),
        (ABI.INTEGER, ABI.INTEGER, ABI._2INTEGER),
        (ABI.REAL, ABI.REAL, ABI._2REAL),
        (ABI.DOUBLE_PRECISION, ABI.DOUBLE_PRECISION, ABI._2DOUBLE_PRECISION),
    ];
    let found = pairs.into_iter().find(|pair| (pair.0, pair.1) == (value.handle, index.handle));
    pair.set(found.map_or(Type::null(), |pair| pair.2))
}

pub unsafe fn f90_integer(range: i32, new: HandleCell) -> Result {
    let kinds = [
        ([2], ABI.INTEGER1),
        ([4], ABI.INTEGER2),
        ([9], ABI.INTEGER4),
        ([18], ABI.INTEGER8),
        ([38], ABI.INTEGER16),
    ];
    new.set(fortran_type(ABI.COMBINER_F90_INTEGER, [range], &kinds)?)
}

pub unsafe fn f90_real(precision: i32, range: i32, new: HandleCell) -> Result {
    let kinds = floating_kinds([ABI.FLOAT, ABI.DOUBLE, ABI.LONG_DOUBLE, ABI.REAL16]);
    new.set(fortran_type(ABI.COMBINER_F90_REAL, [precision, range], &kinds)?)
}

pub unsafe fn f90_complex(precision: i32, range: i32, new: HandleCell) -> Result {
    let kinds =
        floating_kinds([ABI.COMPLEX8, ABI.COMPLEX16, ABI.C_LONG_DOUBLE_COMPLEX, ABI.COMPLEX32]);
    new.set(fortran_type(ABI.COMBINER_F90_COMPLEX, [precision, range], &kinds)?)
}

/// Each of C's three floating types and binary128, under the decimal precision and range that it has at least.
fn floating_kinds([single, double, long, quad]: [Handle; 4]) -> [([i32; 2], Handle); 4] {
    [([6, 37], single), ([15, 307], double), ([18, 4931], long), ([33, 4931], quad)]
}

/// The first of `kinds` that offers what is `wanted`. The same arguments get the same handle.
unsafe fn fortran_type<const N: usize>(
    combiner: i32,
    wanted: [i32; N],
    kinds: &[([i32; N], Handle)],
) -> Result<Handle> {
    static MADE: Mutex<BTreeMap<(i32, Vec<i32>), Handle>> = Mutex::new(BTreeMap::new());
    let suffices =
        |offered: &[i32; N]| offered.iter().zip(wanted).all(|(&has, wants)| has >= wants);
    let Some(&(_, like)) = kinds.iter().find(|(offered, _)| suffices(offered)) else {
        fail!(ERR_ARG, "no type offers the precision or range {wanted:?}");
    };
    let (mut made, key) = (lock(&MADE), (combiner, wanted.to_vec()));
    if let Some(&handle) = made.get(&key) {
        return Ok(handle);
    }
    let origin = Origin::Fortran { combiner, arguments: wanted.to_vec() };
    let handle = Type::create(Type::get(like, "kind")?.raw.clone(), origin)?;
    made.insert(key, handle);
    Ok(handle)
}

pub fn get_address(location: Address, address: Out) -> Result {
    address.set(location.value() as i64)
}

pub fn aint_add(base: i64, displacement: i64) -> i64 {
    base.wrapping_add(displacement)
}

pub fn aint_diff(first: i64, second: i64) -> i64 {
    first.wrapping_sub(second)
}
