//! How a team comes by a board: late, by agreement, and from a bounded pool.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use twill_transport::{Commons, Invitation};

use super::{board::Board, track::Local};
use crate::{
    collective::{
        flat::{self, reduce::Vectors},
        memory::Scratch,
        team::Team,
    },
    datatype::Datatype,
    op::Op,
};

/// The most boards that a process is on at once.
const MOST_BOARDS: usize = 16;
/// A team asks for a board at its 16th collective. Each 16 KiB counts as one more.
const USES_BEFORE_BOARD: u64 = 16;
const BYTES_PER_USE: usize = 16 << 10;
/// After a refusal it asks again this seldom, since another team may have given one back.
const USES_BETWEEN_TRIES: u64 = 4096;

/// A process's source of boards.
pub(crate) struct Pool {
    commons: Option<Arc<dyn Commons>>,
    leased: Arc<AtomicUsize>,
}

/// One of the pool's places, until it is dropped.
pub struct Lease(Arc<AtomicUsize>);

impl Pool {
    pub(crate) fn new(commons: Option<Arc<dyn Commons>>) -> Self {
        Self { commons, leased: Arc::default() }
    }

    pub fn commons(&self) -> Option<&dyn Commons> {
        self.commons.as_deref()
    }

    pub fn is_open(&self) -> bool {
        self.commons.is_some()
    }

    fn lease(&self) -> Option<Lease> {
        let before = self.leased.fetch_add(1, Relaxed);
        Some(Lease(self.leased.clone())).filter(|_| before < MOST_BOARDS)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// Where one tier of a communicator keeps its board.
#[derive(Default)]
pub struct Seat {
    pub board: OnceLock<Box<Board>>,
    uses: Local,
    refusals: Local,
}

impl Seat {
    /// Counts a collective of `bytes`, and says whether it is time to ask for a board.
    pub fn is_due(&self, bytes: usize) -> bool {
        self.uses.set(self.uses.get() + 1 + (bytes / BYTES_PER_USE) as u64);
        self.uses.get() >= if self.was_refused() { USES_BETWEEN_TRIES } else { USES_BEFORE_BOARD }
    }

    pub fn was_refused(&self) -> bool {
        self.refusals.get() != 0 && self.board.get().is_none()
    }

    /// Rank 0 makes the memory and invites the others. Either all get the board, or none.
    pub async fn ask(&self, team: Team<'_>) {
        const NO: u8 = 0;
        const WITH_FENCES: u8 = 1;
        const YES: u8 = 2;

        let pool = team.call.pool();
        let (len, lease) = (Board::len(team.size()), pool.lease());
        let commons = pool.commons().filter(|_| lease.is_some());
        let hosted = commons.filter(|_| team.rank() == 0).and_then(|commons| commons.create(len));
        let (mut mapping, mut invitation) = hosted
            .map_or((None, Invitation::default()), |(mapping, invitation)| {
                (Some(mapping), invitation)
            });

        let message = Scratch::new(size_of::<Invitation>());
        message.set(&invitation.0);
        flat::bcast::tree(team, &message.buffer(), 0).await;
        message.get(&mut invitation.0);
        if team.rank() != 0 && invitation != Invitation::default() && !team.call.has_failed() {
            mapping = commons.and_then(|commons| commons.join(invitation, len));
        }

        let mut vote = [match commons.filter(|_| mapping.is_some()) {
            None => NO,
            Some(commons) if commons.can_interrupt() => YES,
            Some(_) => WITH_FENCES,
        }];
        let least = Op::MIN.bind(&Datatype::of::<u8>()).expect("integers have a minimum");
        let votes = message.part(0..1);
        votes.set(&vote);
        flat::reduce::doubling(team, Vectors { input: votes, output: votes, reduction: &least })
            .await;
        votes.get(&mut vote);

        match mapping.zip(lease).filter(|_| vote != [NO] && !team.call.has_failed()) {
            Some((mut mapping, lease)) => {
                mapping.stop_inviting();
                let board = Board::new(mapping, lease, team.size(), vote != [YES]);
                self.board.get_or_init(|| Box::new(board));
            }
            None => {
                self.uses.set(0);
                self.refusals.set(self.refusals.get() + 1);
            }
        }
    }
}
