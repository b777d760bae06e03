//! Versions, time, memory and other queries about the library and the machine.

use std::{
    collections::BTreeMap,
    fs::File,
    os::unix::fs::FileExt,
    sync::{LazyLock, Mutex},
    time::Instant,
};

use rustix::time::{ClockId, clock_getres};
use twill::{Info, Resource, raw::Allocation};
use twill_profile::record;

use crate::{
    abi::ABI,
    argument::{Address, HandleCell, Out, TextOut},
    error::{Result, fail},
    lock,
    objects::{MpiInfo, Object},
    process,
};

pub fn get_version(version: Out, subversion: Out) -> Result {
    version.set(ABI.VERSION)?;
    subversion.set(ABI.SUBVERSION)
}

pub unsafe fn get_library_version(text: TextOut, len: Out) -> Result {
    let abi = if ABI.is_mpich() { "MPICH" } else { "standard" };
    let version = format!("Twill {}, {abi} ABI", env!("CARGO_PKG_VERSION"));
    text.set_with_len(&version, ABI.MAX_LIBRARY_VERSION_STRING, len)
}

pub unsafe fn get_processor_name(name: TextOut, len: Out) -> Result {
    name.set_with_len(twill::raw::host_name(), ABI.MAX_PROCESSOR_NAME, len)
}

pub fn get_hw_resource_info(info: HandleCell) -> Result {
    let locality = process::running()?.engine.locality();
    let mut resources = Info::new();
    for resource in locality.resources() {
        resources.set(&resource_uri(resource), &locality.within(resource).is_some().to_string())?;
    }
    info.set(MpiInfo::create(resources)?)
}

/// How MPI names a kind of hardware.
pub fn resource_uri(resource: Resource) -> String {
    format!("hwloc://{}", resource.name())
}

/// When MPI started, or the first `MPI_Wtime` if that was earlier. Times are small, so that a
/// `float` can hold their differences. Each process has its own, so `MPI_WTIME_IS_GLOBAL` is false.
pub static TIME_ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

pub fn wtime() -> f64 {
    TIME_ORIGIN.elapsed().as_secs_f64()
}

pub fn wtick() -> f64 {
    let tick = clock_getres(ClockId::Monotonic);
    tick.tv_sec as f64 + tick.tv_nsec as f64 * 1e-9
}

/// What `MPI_Alloc_mem` has given out, by address.
static ALLOCATED: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());

/// The alignment that `info` requests for new memory.
pub fn alignment(info: &Info) -> Result<usize> {
    let wanted = info.get("mpi_minimum_memory_alignment").unwrap_or("1");
    let Some(alignment) = wanted.parse::<usize>().ok().filter(|n| n.is_power_of_two()) else {
        fail!(ERR_INFO_VALUE, "mpi_minimum_memory_alignment is \"{wanted}\", not a power of two");
    };
    Ok(alignment)
}

pub unsafe fn alloc_mem(size: usize, info: Info, base: Address) -> Result {
    base.required()?;
    let engine = process::running().ok().map(|process| &*process.engine);
    let allocation = Allocation::new(engine, size, alignment(&info)?)?;
    let address = allocation.start().expose_provenance();
    lock(&ALLOCATED).insert(address, allocation);
    base.set_pointer(address)
}

pub fn free_mem(base: Address) -> Result {
    let allocation = lock(&ALLOCATED).remove(&base.value());
    if allocation.is_none() && !base.start.is_null() {
        fail!(ERR_BASE, "{:p} is not from MPI_Alloc_mem, or was freed", base.start);
    }
    Ok(())
}

/// `further` is the address of a name at level -1, as for IPM, and otherwise anything.
pub fn pcontrol(level: i32, further: usize) -> Result {
    match level {
        0 => record::set_paused(true),
        1 => {
            record::set_paused(false);
            record::begin_region(1);
        }
        -1 => record::end_region(1, || name_at(further).unwrap_or("1".into())),
        3.. => record::begin_region(level.unsigned_abs()),
        ..=-3 => record::end_region(level.unsigned_abs(), || level.unsigned_abs().to_string()),
        _ => {}
    }
    Ok(())
}

/// The text at `address`, if there is any. The kernel reads it, since a program may pass none.
fn name_at(address: usize) -> Option<String> {
    static MEMORY: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/self/mem").ok());
    let mut bytes = [0; 64];
    let len = MEMORY.as_ref()?.read_at(&mut bytes, address as u64).ok()?;
    let name = bytes[..len].split(|&it| it == 0).next()?.utf8_chunks().next()?.valid();
    (!name.is_empty()).then(|| name.into())
}

pub fn abi_get_version(major: Out, minor: Out) -> Result {
    let version = if ABI.is_mpich() { [-1, -1] } else { [1, 0] };
    major.set(version[0])?;
    minor.set(version[1])
}

pub fn abi_get_info(info: HandleCell) -> Result {
    info.set(MpiInfo::of([
        ("mpi_aint_size", "8"),
        ("mpi_count_size", "8"),
        ("mpi_offset_size", "8"),
    ])?)
}

/// The default kinds that the Fortran bindings are made for.
pub fn abi_get_fortran_info(info: HandleCell) -> Result {
    // Each build of MPICH has its own optional types, so the program's header may lack any of them.
    if ABI.is_mpich() {
        return info.set(MpiInfo::null());
    }
    let mut known = Info::new();
    for (name, size) in
        [("logical", "4"), ("integer", "4"), ("real", "4"), ("double_precision", "8")]
    {
        known.set(&format!("mpi_{name}_size"), size)?;
    }
    let sized: [(_, &[_]); 4] = [
        ("logical", &[1, 2, 4, 8, 16]),
        ("integer", &[1, 2, 4, 8, 16]),
        ("real", &[2, 4, 8, 16]),
        ("complex", &[4, 8, 16, 32]),
    ];
    for (name, sizes) in sized {
        sizes
            .iter()
            .try_for_each(|size| known.set(&format!("mpi_{name}{size}_supported"), "true"))?;
    }
    known.set("mpi_double_complex_supported", "true")?;
    info.set(MpiInfo::create(known)?)
}

pub unsafe fn abi_get_fortran_booleans(size: usize, yes: Address, no: Address, set: Out) -> Result {
    if !(size.is_power_of_two() && size <= 16) {
        fail!(ERR_ARG, "logical_size is {size}; a LOGICAL has 1, 2, 4, 8 or 16 bytes");
    }
    for (place, value) in [(yes, 1u128), (no, 0)] {
        place.required()?.as_ptr().copy_from(value.to_le_bytes().as_ptr(), size);
    }
    set.set(true)
}

/// They can be set only once, and Twill's own bindings have done that (MPI 5.0 section 20.4).
pub fn abi_set_fortran() -> Result {
    fail!(ERR_ABI, "Twill's Fortran bindings have set the properties of Fortran already")
}
