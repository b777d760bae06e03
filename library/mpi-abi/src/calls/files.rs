//! Opening a file, and its size, hints, view and pointers (MPI 4.1 chapter 14).

use std::{ffi::OsStr, io::SeekFrom, os::unix::ffi::OsStrExt, path::Path};

use twill::{
    ErrorClass, Info,
    io::{self, Mode, Representation, View},
    raw::File,
};

use crate::{
    abi::ABI,
    argument::{HandleCell, Out, TextOut},
    error::{Error, Result, fail},
    handle::Handle,
    lock,
    objects::{Communicator, MpiFile, MpiGroup, MpiInfo, Object, Type},
};

fn modes() -> [(i32, Mode); 9] {
    [
        (ABI.MODE_RDONLY, Mode::READ),
        (ABI.MODE_WRONLY, Mode::WRITE),
        (ABI.MODE_RDWR, Mode::READ_WRITE),
        (ABI.MODE_CREATE, Mode::CREATE),
        (ABI.MODE_EXCL, Mode::EXCLUSIVE),
        (ABI.MODE_DELETE_ON_CLOSE, Mode::DELETE_ON_CLOSE),
        (ABI.MODE_UNIQUE_OPEN, Mode::UNIQUE_OPEN),
        (ABI.MODE_SEQUENTIAL, Mode::SEQUENTIAL),
        (ABI.MODE_APPEND, Mode::APPEND),
    ]
}

pub unsafe fn open(
    comm: &Communicator,
    name: Vec<u8>,
    amode: i32,
    info: Info,
    fh: HandleCell,
) -> Result {
    // A program that ignores a failure then gets an error from each call, and uses no stale handle.
    fh.set_file(MpiFile::null())?;
    let given = modes().into_iter().filter(|(bit, _)| amode & bit != 0);
    let mode = given.fold(Mode::default(), |mode, (_, flag)| mode | flag);
    let raw = File::open(comm.raw()?, Path::new(OsStr::from_bytes(&name)), mode, &info)?;
    fh.set_file(MpiFile::create(raw, comm.session)?)
}

pub unsafe fn close(fh: HandleCell) -> Result {
    let handle = fh.get();
    MpiFile::get(handle, fh.name)?;
    fh.set_file(MpiFile::null())?;
    MpiFile::close(handle, fh.name)
}

pub fn delete(name: Vec<u8>, _: Info) -> Result {
    Ok(io::delete(OsStr::from_bytes(&name))?)
}

pub fn get_amode(file: &MpiFile, amode: Out) -> Result {
    let given = modes().into_iter().filter(|&(_, flag)| file.raw.mode().contains(flag));
    amode.set(given.map(|(bit, _)| bit).sum::<i32>())
}

pub fn get_group(file: &MpiFile, group: HandleCell) -> Result {
    group.set(MpiGroup::create(file.raw.group().clone(), file.session)?)
}

pub fn get_size(file: &MpiFile, size: Out) -> Result {
    size.set(file.raw.size()?)
}

pub fn set_size(file: &MpiFile, size: i64) -> Result {
    Ok(file.raw.set_size(size as u64)?)
}

pub fn preallocate(file: &MpiFile, size: i64) -> Result {
    Ok(file.raw.preallocate(size as u64)?)
}

pub fn sync(file: &MpiFile) -> Result {
    Ok(file.raw.sync()?)
}

pub fn get_atomicity(file: &MpiFile, flag: Out) -> Result {
    flag.set(file.raw.is_atomic())
}

pub fn set_atomicity(file: &MpiFile, flag: bool) -> Result {
    Ok(file.raw.set_atomic(flag)?)
}

pub fn get_info(file: &MpiFile, info: HandleCell) -> Result {
    let mut hints = file.raw.hints()?;
    hints.set("mpi_memory_alloc_kinds", "mpi,system")?;
    info.set(MpiInfo::create(hints)?)
}

pub unsafe fn set_info(file: &MpiFile, info: Handle) -> Result {
    let hints = MpiInfo::copy(info, "info");
    file.raw.set_hints(hints.as_ref().unwrap_or(&Info::new()))?;
    hints.map(drop)
}

/// A member whose arguments are invalid still takes part, so that the others do not wait for it.
pub unsafe fn set_view(
    file: &MpiFile,
    disp: i64,
    etype: Handle,
    filetype: Handle,
    datarep: String,
    info: Handle,
) -> Result {
    let set: Result = (|| {
        let checked = (|| {
            let displacement = match disp {
                0.. => disp as u64,
                _ if disp == ABI.DISPLACEMENT_CURRENT as i64
                    && file.raw.mode().contains(Mode::SEQUENTIAL) =>
                {
                    View::CURRENT
                }
                _ => fail!(
                    ERR_ARG,
                    "disp is {disp}, but can be negative only as \
                    MPI_DISPLACEMENT_CURRENT, in a sequential file"
                ),
            };
            let types = [Type::get(etype, "etype")?, Type::get(filetype, "filetype")?];
            let [etype, filetype] = types.map(|it| it.raw.clone());
            let view = View {
                displacement,
                etype,
                filetype,
                representation: Representation::named(&datarep)?,
            };
            Ok((view, types, MpiInfo::copy(info, "info")?))
        })();
        let (view, types, hints) = checked.inspect_err(|error: &Error| {
            let _ = file
                .raw
                .set_view(Err(twill::Error::new(ErrorClass::Arg, &error.0.message)), &Info::new());
        })?;
        file.raw.set_view(Ok(view), &hints)?;
        *lock(&file.types) = types.map(Type::keep);
        Ok(())
    })();
    *lock(&file.refused_view) = set.as_ref().err().map(|it| it.0.message.clone());
    set
}

pub unsafe fn get_view(
    file: &MpiFile,
    disp: Out,
    etype: HandleCell,
    filetype: HandleCell,
    datarep: TextOut,
) -> Result {
    let (view, types) = (file.raw.view(), lock(&file.types));
    datarep.set(view.representation.name(), ABI.MAX_DATAREP_STRING as usize)?;
    etype.write(Type::export(types[0].handle));
    filetype.write(Type::export(types[1].handle));
    disp.set(view.displacement)
}

pub unsafe fn get_type_extent(file: &MpiFile, datatype: Handle, extent: Out) -> Result {
    let datatype = &Type::get(datatype, "datatype")?.raw;
    extent.set(file.raw.view().representation.stored(datatype)?.extent())
}

pub(super) fn unsigned(offset: i64) -> Result<u64> {
    match offset {
        0.. => Ok(offset as u64),
        _ => fail!(ERR_ARG, "offset cannot be negative, but is {offset}"),
    }
}

pub fn get_byte_offset(file: &MpiFile, offset: i64, disp: Out) -> Result {
    disp.set(file.raw.byte_offset(unsigned(offset)?)?)
}

fn target(offset: i64, whence: i32) -> Result<SeekFrom> {
    match whence {
        _ if whence == ABI.SEEK_SET => unsigned(offset).map(SeekFrom::Start),
        _ if whence == ABI.SEEK_CUR => Ok(SeekFrom::Current(offset)),
        _ if whence == ABI.SEEK_END => Ok(SeekFrom::End(offset)),
        _ => fail!(ERR_ARG, "whence is {whence}; it must be MPI_SEEK_SET, _CUR or _END"),
    }
}

pub fn seek(file: &MpiFile, offset: i64, whence: i32) -> Result {
    Ok(file.raw.seek(target(offset, whence)?)?)
}

pub fn seek_shared(file: &MpiFile, offset: i64, whence: i32) -> Result {
    // No view has this offset, so a member with invalid arguments fails the call at all.
    let to = target(offset, whence);
    let sought = file.raw.seek_shared(*to.as_ref().unwrap_or(&SeekFrom::Start(u64::MAX)));
    to.and(sought.map_err(Error::from))
}

pub fn get_position(file: &MpiFile, offset: Out) -> Result {
    offset.set(file.raw.position()?)
}

pub fn get_position_shared(file: &MpiFile, offset: Out) -> Result {
    offset.set(file.raw.shared_position()?)
}
