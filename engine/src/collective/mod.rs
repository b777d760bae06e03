//! Collectives. Each algorithm is one `async fn`, whose steps are [`Round`]s.

mod round;

use bytemuck::Pod;
use round::Round;

use crate::{Buffer, Result, comm::Comm};

impl Comm {
    /// Waits until every member has entered.
    pub async fn barrier(&self) -> Result<()> {
        let (tag, rank, size) = (self.next_collective_tag(), self.rank(), self.size());
        for distance in (0..).map(|step| 1 << step).take_while(|&distance| distance < size) {
            let mut round = Round::new(self, tag);
            round.receive(Buffer::EMPTY, (rank + size - distance) % size);
            round.send(Buffer::EMPTY, (rank + distance) % size);
            round.finish().await?;
        }
        Ok(())
    }

    /// Every member's `value`, by rank, through Bruck's algorithm. Nobody has it before all have
    /// entered, which creation relies on.
    pub(crate) async fn allgather_values<T: Pod + Send>(&self, value: T) -> Result<Vec<T>> {
        let (tag, rank, size) = (self.next_collective_tag(), self.rank(), self.size());
        let mut values = vec![value; size as usize];
        for distance in (0..).map(|step| 1 << step).take_while(|&distance| distance < size) {
            let bytes = distance.min(size - distance) as usize * size_of::<T>();
            // SAFETY: the two ranges are apart and inside `values`, and the round ends before
            // `values` is touched again.
            let (known, room) = unsafe {
                let first = values.as_mut_ptr();
                let room = first.add(distance as usize);
                (Buffer::contiguous(first.cast(), bytes), Buffer::contiguous(room.cast(), bytes))
            };
            let mut round = Round::new(self, tag);
            round.receive(room, (rank + distance) % size);
            round.send(known, (rank + size - distance) % size);
            round.finish().await?;
        }
        values.rotate_right(rank as usize);
        Ok(values)
    }
}
