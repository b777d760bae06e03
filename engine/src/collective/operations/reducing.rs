//! The collectives that combine data.

use super::{Root, Schedule, Shape};
use crate::{
    Buffer, Result,
    collective::{
        Algorithm, Kind, dispatch,
        flat::{self, reduce::Vectors},
        inter::InterTeams,
        memory::{Blocks, Scratch, Span, cut, part},
        subteam::Subteam,
    },
    error::fail,
    op::{Predefined, Reduction},
};

/// Checks that `reduction` may be used, and that a vector of `len` bytes holds whole items.
#[inline(always)]
fn check_vector(reduction: &Reduction, len: usize) -> Result<()> {
    if let Some((operation @ (Predefined::Replace | Predefined::NoOp), _)) = reduction.predefined()
    {
        fail!(Op, "{operation:?} serves only one-sided accumulation, not a collective");
    }
    if !reduction.divides(len) {
        fail!(Count, "{len} bytes are no whole number of items of {} bytes", reduction.unit());
    }
    Ok(())
}

#[inline(always)]
fn check_vectors(send: &Option<Buffer>, receive: &Buffer, reduction: &Reduction) -> Result<()> {
    match send {
        Some(send) if send.len() != receive.len() => {
            fail!(Count, "a reduction of {} bytes has {} for its result", send.len(), receive.len())
        }
        _ => check_vector(reduction, receive.len()),
    }
}

/// A reduction's input and output in packed form.
struct Packed<'a> {
    input: Option<Scratch>,
    output: Scratch,
    receive: &'a Buffer,
}

impl<'a> Packed<'a> {
    /// # Safety
    /// As for [`Scratch::new`].
    #[inline(always)]
    unsafe fn new(team: Subteam<'_>, send: Option<&Buffer>, receive: &'a Buffer) -> Self {
        // SAFETY: the caller's promise.
        let (input, output) = unsafe {
            match send {
                Some(send) => (Some(Scratch::reading(team, send)), Scratch::writing(team, receive)),
                None => (None, Scratch::reading(team, receive)),
            }
        };
        Self { input, output, receive }
    }

    #[inline(always)]
    fn vectors(&self, reduction: &'a Reduction) -> Vectors<'a> {
        let input = **self.input.as_ref().unwrap_or(&self.output);
        Vectors { input, output: *self.output, reduction }
    }

    #[inline(always)]
    fn finish(&self) {
        self.output.write_back(self.receive);
    }
}

macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $field:ident: $type:ty),* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            /// This rank's operand.
            pub send: Option<Buffer>,
            /// Where the result goes.
            pub receive: Buffer,
            /// The operation.
            pub reduction: Reduction,
            $($(#[$about])* pub $field: $type,)*
        }

        impl $name {
            #[inline(always)]
            fn operand(&self) -> &Buffer {
                self.send.as_ref().unwrap_or(&self.receive)
            }
        }
    )*};
}

reductions! {
    /// The root gets the reduction of all operands.
    Reduce {
        /// Who gets the result.
        root: Root
    }
    /// All get the reduction of all operands, with the same bits.
    Allreduce {}
    /// Each rank gets an equal block of the reduction. In place, `receive` holds the whole
    /// operand, and the block lands at its start.
    ReduceScatterBlock {}
    /// As [`ReduceScatterBlock`], with blocks of any lengths.
    ReduceScatter {
        /// The length of each rank's block, in packed bytes.
        lengths: Vec<usize>
    }
    /// Each rank gets the reduction of the operands up to its own.
    Scan {}
    /// Each rank gets the reduction of the operands before its own. Rank 0 gets nothing.
    Exscan {}
}

impl Schedule for Reduce {
    #[inline(always)]
    fn check(&self, shape: Shape) -> Result<()> {
        match (shape.check_rooted(self.root, &self.send)?, &self.send) {
            _ if self.root == Root::Elsewhere => Ok(()),
            (true, _) if !shape.is_inter => {
                check_vectors(&self.send, &self.receive, &self.reduction)
            }
            (false, Some(send)) => check_vector(&self.reduction, send.len()),
            _ => check_vector(&self.reduction, self.receive.len()),
        }
    }

    async fn run_intra<'a>(&'a self, team: Subteam<'a>) {
        let (root, nothing) = (self.root.rank(), Buffer::EMPTY);
        let receive = if team.rank() == root { &self.receive } else { &nothing };
        // SAFETY: it outlives its spans and transfers, which use it in turn.
        let packed = unsafe { Packed::new(team, self.send.as_ref(), receive) };
        dispatch::reduce(team, packed.vectors(&self.reduction), root).await;
        packed.finish();
    }

    async fn run_inter<'a>(&'a self, teams: InterTeams<'a>) {
        match self.root {
            Root::Here => teams.remote.receive(0, self.receive.clone()).await,
            Root::Rank(root) => {
                teams.reduce_to(self.operand(), &self.reduction, root as usize, None).await
            }
            Root::Elsewhere => {}
        }
    }
}

impl Schedule for Allreduce {
    #[inline(always)]
    fn check(&self, shape: Shape) -> Result<()> {
        shape.check_in_place(&self.send)?;
        check_vectors(&self.send, &self.receive, &self.reduction)
    }

    #[inline(always)]
    fn run_single_step(&self, team: Subteam<'_>) -> bool {
        let input = self.send.as_ref().unwrap_or(&self.receive);
        // SAFETY: the buffers are lent under that contract, and the step ends before this returns.
        let spans = unsafe { (Span::of(input), Span::of(&self.receive)) };
        let (Some(input), Some(output)) = spans else { return false };
        dispatch::allreduce_blocking(team, Vectors { input, output, reduction: &self.reduction })
    }

    #[inline(always)]
    async fn run_intra<'a>(&'a self, team: Subteam<'a>) {
        // SAFETY: it outlives its spans and transfers, which use it in turn.
        let packed = unsafe { Packed::new(team, self.send.as_ref(), &self.receive) };
        dispatch::allreduce(team, packed.vectors(&self.reduction)).await;
        packed.finish();
    }

    async fn run_inter<'a>(&'a self, teams: InterTeams<'a>) {
        teams.allreduce(self.operand(), &self.receive, &self.reduction).await;
    }
}

/// Checks a reduce-scatter whose blocks have `total` bytes, of which this rank gets `own`.
fn check_scattered(
    operand: &Buffer,
    receive: &Buffer,
    total: Option<usize>,
    own: usize,
) -> Result<()> {
    let len = operand.len();
    if total != Some(len) {
        fail!(Count, "the blocks of a reduce-scatter do not add up to its operand's {len} bytes");
    }
    if receive.len() < own {
        fail!(Count, "a block of {own} bytes does not fit in {}", receive.len());
    }
    Ok(())
}

impl Schedule for ReduceScatterBlock {
    fn check(&self, shape: Shape) -> Result<()> {
        let each = self.operand().len() / shape.size;
        shape.check_in_place(&self.send)?;
        check_scattered(self.operand(), &self.receive, Some(each * shape.size), each)?;
        check_vector(&self.reduction, each)
    }

    async fn run_intra<'a>(&'a self, team: Subteam<'a>) {
        let each = self.operand().len() / team.size();
        let (input, output) = (Blocks::Even(self.operand(), each), part(&self.receive, 0..each));
        dispatch::reduce_scatter(team, input, &output, &self.reduction).await;
    }

    async fn run_inter<'a>(&'a self, teams: InterTeams<'a>) {
        let lengths = vec![self.operand().len() / teams.local.size(); teams.local.size()];
        teams.reduce_scatter(self.operand(), &self.receive, &lengths, &self.reduction).await;
    }
}

impl Schedule for ReduceScatter {
    fn check(&self, shape: Shape) -> Result<()> {
        let given = self.lengths.len();
        if given != shape.size {
            fail!(Count, "{given} block lengths were given for {} ranks", shape.size);
        }
        let total = self.lengths.iter().try_fold(0usize, |total, &len| total.checked_add(len));
        shape.check_in_place(&self.send)?;
        check_scattered(self.operand(), &self.receive, total, self.lengths[shape.rank])?;
        self.lengths.iter().try_for_each(|&len| check_vector(&self.reduction, len))
    }

    async fn run_intra<'a>(&'a self, team: Subteam<'a>) {
        let input = cut(self.operand(), self.lengths.iter().copied());
        let output = part(&self.receive, 0..self.lengths[team.rank()]);
        team.call.fix_lengths(self.lengths.iter().copied());
        dispatch::reduce_scatter(team, Blocks::Listed(&input), &output, &self.reduction).await;
    }

    async fn run_inter<'a>(&'a self, teams: InterTeams<'a>) {
        teams.reduce_scatter(self.operand(), &self.receive, &self.lengths, &self.reduction).await;
    }
}

macro_rules! scans {
    ($($name:ident $inclusive:literal),*) => {$(
        impl Schedule for $name {
            const TAKES_TURN: bool = false;

            fn check(&self, shape: Shape) -> Result<()> {
                match &self.send {
                    _ if shape.is_inter => fail!(Comm, "a scan needs an intracommunicator"),
                    Some(send) if !$inclusive && shape.rank == 0 => check_vector(&self.reduction, send.len()),
                    _ => check_vectors(&self.send, &self.receive, &self.reduction),
                }
            }

            async fn run_intra<'a>(&'a self, team: Subteam<'a>) {
                team.record_run(Kind::Scan, Algorithm::Doubling);
                let nothing = Buffer::EMPTY;
                let (send, receive) = match $inclusive || team.rank() != 0 {
                    true => (self.send.as_ref(), &self.receive),
                    false => (Some(self.operand()), &nothing),
                };
                // SAFETY: it outlives its spans and transfers, which use it in turn.
                let packed = unsafe { Packed::new(team, send, receive) };
                flat::reduce::scan(team, packed.vectors(&self.reduction), $inclusive).await;
                packed.finish();
            }

            async fn run_inter<'a>(&'a self, _: InterTeams<'a>) {
                unreachable!("the check refuses an intercommunicator")
            }
        }
    )*};
}

scans!(Scan true, Exscan false);
