//! Reading and writing files (MPI 4.1 section 14.4): blocking, nonblocking and split collective.

use twill::{
    io::Items,
    raw::{Direction, Request, Transfer},
};

use super::files::unsigned;
use crate::{
    argument::{Address, DeferredCount, DeferredType, HandleCell, StatusOut},
    error::{Result, fail},
    lock,
    objects::{FileCall, MpiFile, MpiRequest},
};

struct Arguments {
    call: FileCall,
    offset: Option<i64>,
    buffer: Address,
    count: DeferredCount,
    datatype: DeferredType,
}

impl Arguments {
    /// If they are invalid, this member still takes part in a collective access, with no data.
    unsafe fn check(self, file: &MpiFile) -> Result<(Transfer, Items)> {
        let Self { call, offset, buffer, count, datatype } = self;
        if call.transfer(None).direction == Direction::Write {
            file.warn_of_refused_view();
        }
        let checked = (|| {
            let (offset, count) = (offset.map(unsigned).transpose()?, count.check()?);
            let datatype = datatype.resolve(count)?;
            let mut items = Items::new(buffer.start, count, datatype.at(buffer, count)?.clone())?;
            items.binding = Some(Box::new(datatype.keep()));
            Ok((call.transfer(offset), items))
        })();
        if checked.is_err() && call.transfer(None).is_collective {
            drop(file.raw.start(call.transfer(offset.and(Some(0))), Items::none()));
        }
        checked
    }

    unsafe fn transfer(self, file: &MpiFile, status: StatusOut) -> Result {
        let (transfer, items) =
            self.check(file).inspect_err(|_| status.set(&twill::Status::EMPTY))?;
        status.report(&file.raw.transfer(transfer, items))
    }

    unsafe fn started(self, file: &MpiFile) -> Result<Request> {
        self.check(file).map(|(transfer, items)| file.raw.start(transfer, items))
    }

    unsafe fn start(self, file: &MpiFile, request: HandleCell) -> Result {
        MpiRequest::reserve()?;
        request.set(MpiRequest::plain(file.handle, self.started(file)?)?)
    }

    unsafe fn begin(self, file: &MpiFile) -> Result {
        if lock(&file.split).is_some() {
            fail!(ERR_OTHER, "a split collective access is active on the file; end it first");
        }
        let split = (self.call, self.started(file)?);
        *lock(&file.split) = Some(split);
        Ok(())
    }
}

/// Defines a form of access, with a file pointer and with an explicit offset.
macro_rules! forms {
    ($($name:ident, $name_at:ident $(, $last:ident: $type:ty)?;)*) => {$(
        pub unsafe fn $name(
            call: FileCall,
            file: &MpiFile,
            buffer: Address,
            count: DeferredCount,
            datatype: DeferredType,
            $($last: $type)?
        ) -> Result {
            Arguments { call, offset: None, buffer, count, datatype }.$name(file, $($last)?)
        }

        pub unsafe fn $name_at(
            call: FileCall,
            file: &MpiFile,
            offset: i64,
            buffer: Address,
            count: DeferredCount,
            datatype: DeferredType,
            $($last: $type)?
        ) -> Result {
            Arguments { call, offset: Some(offset), buffer, count, datatype }.$name(file, $($last)?)
        }
    )*};
}

forms! {
    transfer, transfer_at, status: StatusOut;
    start, start_at, request: HandleCell;
    begin, begin_at;
}

pub fn end(call: FileCall, file: &MpiFile, _: Address, status: StatusOut) -> Result {
    let Some((_, request)) = lock(&file.split).take_if(|(begun, _)| *begun == call) else {
        fail!(ERR_OTHER, "no split collective access of this kind has begun on the file");
    };
    status.report(file.raw.engine().wait(&request))
}
