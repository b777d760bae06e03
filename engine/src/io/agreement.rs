//! The reduction with which a file's collective calls begin and end. It gives every member any one's
//! error, so that none goes on to wait for a member that has given up.

use crate::{
    Error, ErrorClass, Result,
    buffer::lend_mut,
    collective::{Allreduce, Bcast},
    comm::Comm,
    datatype::Datatype,
    error::fail,
    op::Op,
};

/// The collective calls on a file.
#[derive(Clone, Copy, Debug)]
pub(super) enum Call {
    Open,
    Close,
    Sync,
    Resize,
    Preallocate,
    SetView,
    SetHints,
    SetAtomicity,
    Seek,
    Ordered,
    Read,
    Write,
}

const CALLS: [&str; 12] = [
    "open",
    "close",
    "sync",
    "set_size",
    "preallocate",
    "set_view",
    "set_info",
    "set_atomicity",
    "seek_shared",
    "an ordered access",
    "read",
    "write",
];

/// The classes that keep their identity on the way to other members. Any other becomes the first.
const CLASSES: [ErrorClass; 17] = {
    use ErrorClass::*;
    [
        Io,
        Access,
        Amode,
        Arg,
        BadFile,
        Conversion,
        FileExists,
        FileInUse,
        NoMem,
        NoSpace,
        NoSuchFile,
        ProcFailed,
        Quota,
        ReadOnly,
        Type,
        UnsupportedDatarep,
        UnsupportedOperation,
    ]
};

/// Every agreement has the same length, so that members in different calls learn of that.
const WORDS: usize = 24;
const OWN_WORDS: usize = 5;
/// The longest message that is passed on. A longer one loses its middle, since the cause comes last.
const LONGEST: usize = 1022;

pub(super) struct Agreement<'a> {
    comm: &'a Comm,
    call: Call,
    /// An argument that all members must share, with its name.
    same: (&'static str, i64),
}

impl<'a> Agreement<'a> {
    pub fn new(comm: &'a Comm, call: Call) -> Self {
        Self { comm, call, same: ("", 0) }
    }

    pub fn with_same(self, name: &'static str, value: i64) -> Self {
        Self { same: (name, value), ..self }
    }

    /// Waits for every member, and fails at all if it has at one.
    pub async fn check(&self, own: Result<()>) -> Result<()> {
        self.greatest(own.map(|()| [])).await.map(drop)
    }

    /// The same, and gives the greatest of each value. The future must be run to its end.
    pub async fn greatest<const N: usize>(&self, own: Result<[i64; N]>) -> Result<[i64; N]> {
        let values = own.as_ref().map_or([i64::MIN; N], |it| *it);
        let (values, error) = self.greatest_and_error(values, own.err()).await?;
        error.map_or(Ok(values), Err)
    }

    /// The greatest of each value, and this member's error or else that of the lowest with one.
    pub async fn greatest_and_error<const N: usize>(
        &self,
        values: [i64; N],
        error: Option<Error>,
    ) -> Result<([i64; N], Option<Error>)> {
        const { assert!(OWN_WORDS + N <= WORDS) };
        let (comm, call, (name, same)) = (self.comm, self.call as i64, self.same);
        let failed = if error.is_some() { !i64::from(comm.rank()) } else { i64::MIN };
        let mut words = [0; WORDS];
        words[..OWN_WORDS].copy_from_slice(&[failed, call, !call, same, !same]);
        words[OWN_WORDS..][..N].copy_from_slice(&values);
        let reduction = Op::MAX.bind(&Datatype::of::<i64>())?;
        // SAFETY: the collective ends before `words` is used again.
        let receive = unsafe { lend_mut(&mut words) };
        comm.collective(&Allreduce { send: None, receive, reduction }).await?;

        let [failed, last_call, first_call, most, least, ..] = words;
        if last_call != !first_call {
            let [one, other] = [!first_call, last_call].map(|it| CALLS[it as usize % CALLS.len()]);
            fail!(NotSame, "the file's ranks are in different collective calls: {one} and {other}");
        }
        let error = match u32::try_from(!failed) {
            Ok(rank) => Some(self.spread(rank, error).await?),
            Err(_) if most != !least => fail!(NotSame, "all ranks must give the same {name}"),
            Err(_) => None,
        };
        Ok((std::array::from_fn(|index| words[OWN_WORDS + index]), error))
    }

    /// This member's `own` error, or else that of `rank`.
    async fn spread(&self, rank: u32, own: Option<Error>) -> Result<Error> {
        let mut bytes = vec![0; LONGEST + 2];
        if let Some(error) = &own {
            let mut text = error.to_string().into_bytes();
            if text.len() > LONGEST {
                text.splice(LONGEST / 2..text.len() - LONGEST / 2 + 3, *b"...");
            }
            bytes[0] = CLASSES.iter().position(|&it| it == error.class()).unwrap_or(0) as u8;
            bytes[1..][..text.len()].copy_from_slice(&text);
        }
        // SAFETY: the collective ends before `bytes` is used again.
        let buffer = unsafe { lend_mut(&mut bytes) };
        self.comm.collective(&Bcast { buffer, root: rank.into() }).await?;
        let text = String::from_utf8_lossy(&bytes[1..]);
        let (class, text) =
            (CLASSES[usize::from(bytes[0]) % CLASSES.len()], text.trim_end_matches('\0'));
        Ok(own.unwrap_or_else(|| Error::new(class, format_args!("{text}, at rank {rank}"))))
    }
}
