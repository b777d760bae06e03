//! The rings that lead here: the hot ones, which are polled, and the parked ones, which are not.

use std::time::{Duration, Instant};

use twill_transport::Sink;

use crate::{
    bell::{Bell, TONES},
    inbound::{Inbound, Stop, tone},
    local::{Local, Token},
    segment::Segment,
    sync::heavy_barrier,
};

/// A ring is parked once it has been idle for this long and for this many polls. Parking interrupts
/// the job's other cores, so it must be rare.
const IDLE_TIME: Duration = Duration::from_millis(5);
const IDLE_POLLS: u64 = 4096;

pub struct Inbox {
    hot: Vec<Inbound>,
    /// Where the next poll starts, so that a sink that always pauses starves no ring.
    first: usize,
    polls: u64,
    pub bell: Segment<Bell>,
    /// By tone.
    parked: Box<[Vec<Inbound>; TONES]>,
    swept: Instant,
    /// Heavy barriers work here and reach every peer. If not, a wake-up can be missed.
    pub barriers_work: bool,
}

impl Inbox {
    pub fn new(bell: Segment<Bell>, barriers_work: bool) -> Self {
        let parked = Box::new([const { Vec::new() }; TONES]);
        let swept = Instant::now();
        Self { hot: Vec::new(), first: 0, polls: 0, bell, parked, swept, barriers_work }
    }

    /// Says whether anything happened, or names a ring that is damaged.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Token> {
        self.polls += 1;
        if self.bell.has_rung() {
            self.answer_bell();
        }
        let mut happened = false;
        let mut index = self.first;
        for _ in 0..self.hot.len() {
            if index >= self.hot.len() {
                index = 0;
            }
            let inbound = &mut self.hot[index];
            index += 1;
            match inbound.poll(sink) {
                None => {}
                Some(Stop::Done) => happened = true,
                Some(Stop::Paused) => {
                    self.first = index;
                    return Ok(true);
                }
                Some(Stop::Damaged) => return Err(inbound.token),
            }
        }
        Ok(happened)
    }

    #[cold]
    #[inline(never)]
    fn answer_bell(&mut self) {
        for tone in self.bell.answer() {
            self.unpark(tone, Inbound::was_unparked);
        }
    }

    fn unpark(&mut self, tone: usize, chosen: impl Fn(&Inbound) -> bool) {
        for mut inbound in self.parked[tone].extract_if(.., |inbound| chosen(inbound)) {
            inbound.unpark();
            self.hot.push(inbound);
        }
    }

    /// Parks idle rings now and then. Says whether it found a message that no bell announced.
    pub fn sweep(&mut self, local: &Local) -> bool {
        if self.polls >= IDLE_POLLS && !self.hot.is_empty() && self.swept.elapsed() >= IDLE_TIME {
            (self.polls, self.swept) = (0, Instant::now());
            let mut any = false;
            for inbound in &mut self.hot {
                if inbound.has_idled() {
                    inbound.park();
                    any = true;
                }
            }
            if any {
                self.finish_parking(local);
            }
        }
        let hot = self.hot.len();
        if !self.barriers_work {
            (0..TONES).for_each(|tone| self.unpark(tone, Inbound::has_work));
        }
        self.hot.len() > hot
    }

    /// Parks every ring and asks to be woken. Says whether all is quiet.
    pub fn fall_asleep(&mut self, local: &Local) -> bool {
        self.bell.fall_asleep();
        self.hot.iter().for_each(Inbound::park);
        self.finish_parking(local);
        self.hot.is_empty() && !self.bell.has_rung()
    }

    /// Stops polling the rings that were just parked, except those that a message got into first.
    fn finish_parking(&mut self, local: &Local) {
        self.barriers_work &= heavy_barrier();
        let quiet = |inbound: &mut Inbound| {
            if inbound.has_work() {
                inbound.unpark();
            }
            !inbound.was_unparked()
        };
        for mut inbound in self.hot.extract_if(.., quiet) {
            inbound.welcome(local);
            self.parked[tone(inbound.token)].push(inbound);
        }
    }

    pub fn insert(&mut self, inbound: Inbound) {
        self.hot.push(inbound);
    }

    /// Finds a ring, and has it polled from now on.
    pub fn heat(&mut self, token: Token) -> Option<&Inbound> {
        self.unpark(tone(token), |inbound| inbound.token == token);
        self.hot.iter().find(|inbound| inbound.token == token)
    }

    /// Takes out the chosen rings, oldest first.
    pub fn remove(&mut self, chosen: impl Fn(&Inbound) -> bool) -> Vec<Inbound> {
        let lists = self.parked.iter_mut().chain([&mut self.hot]);
        let mut removed: Vec<_> =
            lists.flat_map(|list| list.extract_if(.., |inbound| chosen(inbound))).collect();
        for inbound in &removed {
            self.parked[tone(inbound.token)].shrink_to_fit();
        }
        removed.sort_by_key(|inbound| inbound.token);
        removed
    }
}
