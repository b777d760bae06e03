//! Timing operations that are hardly slower than reading the clock.
//!
//! The clock is read once between samples. A sample holds as many steps as it takes to make that
//! reading a hundredth of it, and no more, so that slow outliers still show.

use std::time::{Duration, Instant};

use crate::report::Row;

/// How many times longer than a reading of the clock a sample lasts.
const CLOCK_MARGIN: f64 = 100.0;

const MIN_SAMPLES: usize = 10;
const MAX_SAMPLES: usize = 100_000;
/// Bounds the memory of the rank that collects every rank's samples.
const MAX_SAMPLES_IN_JOB: usize = 4_000_000;

/// The seconds that one reading of the clock takes.
pub fn clock_cost() -> f64 {
    const READINGS: u32 = 100;
    let trial = |_| {
        let start = Instant::now();
        (0..READINGS).fold(start, |_, _| std::hint::black_box(Instant::now())) - start
    };
    (0..20).map(trial).min().unwrap_or_default().as_secs_f64() / f64::from(READINGS)
}

/// How a measurement is cut into samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    pub samples: usize,
    pub steps_per_sample: u64,
}

impl Schedule {
    /// Fills `time`, given the seconds that a step and a reading of the clock take.
    pub fn new(step: f64, clock: f64, time: Duration, ranks: u32) -> Self {
        let step = step.max(1e-9);
        let most = (MAX_SAMPLES_IN_JOB / ranks as usize).clamp(MIN_SAMPLES, MAX_SAMPLES);
        let steps = time.as_secs_f64() / step;
        let steps_per_sample =
            (CLOCK_MARGIN * clock / step).max(steps / most as f64).ceil().max(1.0);
        let samples = ((steps / steps_per_sample) as usize).clamp(MIN_SAMPLES, most);
        Self { samples, steps_per_sample: steps_per_sample as u64 }
    }

    /// The nanoseconds that each sample took. `run` does the given number of steps.
    pub fn take<E>(self, mut run: impl FnMut(u64) -> Result<(), E>) -> Result<Vec<f64>, E> {
        // Filled now, so that no page is first touched between two readings.
        let mut readings = vec![Instant::now(); self.samples + 1];
        // The first sample is dropped: it holds the ranks' differences in starting.
        for reading in &mut readings {
            run(self.steps_per_sample)?;
            *reading = Instant::now();
        }
        Ok(readings.windows(2).map(|pair| (pair[1] - pair[0]).as_nanos() as f64).collect())
    }
}

/// Summarizes samples, of which there is at least one.
pub fn summarize(bytes: usize, operations_per_sample: u64, mut samples: Vec<f64>) -> Row {
    samples.sort_unstable_by(f64::total_cmp);
    let each = |sample: f64| (sample / operations_per_sample as f64 * 100.0).round() / 100.0;
    let percentile = |percent: usize| each(samples[(samples.len() * percent).div_ceil(100) - 1]);
    Row {
        bytes: bytes as u64,
        samples: samples.len() as u64,
        operations_per_sample,
        min_ns: each(samples[0]),
        median_ns: percentile(50),
        p99_ns: percentile(99),
        mean_ns: each(samples.iter().sum::<f64>() / samples.len() as f64),
        algorithm: None,
        exposed_ns: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIME: Duration = Duration::from_millis(100);

    #[test]
    fn quick_steps_are_grouped_until_the_clock_is_a_hundredth_of_a_sample() {
        let schedule = Schedule::new(210e-9, 25e-9, TIME, 2);
        assert_eq!(schedule, Schedule { samples: 39_682, steps_per_sample: 12 });
    }

    #[test]
    fn slow_steps_are_timed_singly_and_at_least_ten_times() {
        assert_eq!(
            Schedule::new(1.0, 25e-9, TIME, 2),
            Schedule { samples: 10, steps_per_sample: 1 }
        );
    }

    #[test]
    fn a_long_run_of_a_large_job_takes_longer_samples_and_no_more_of_them() {
        let schedule = Schedule::new(1e-5, 25e-9, 600 * TIME, 4000);
        assert!(schedule.samples <= 1000);
        assert!(schedule.samples as u64 * schedule.steps_per_sample > 5_900_000);
    }

    #[test]
    fn percentiles_are_by_nearest_rank_and_for_one_operation() {
        let row = summarize(8, 2, (1..=200).rev().map(|n| f64::from(2 * n)).collect());
        assert_eq!(
            [row.min_ns, row.median_ns, row.p99_ns, row.mean_ns],
            [1.0, 100.0, 198.0, 100.5]
        );
    }
}
