//! Numbers with their units.

use std::time::{Duration, UNIX_EPOCH};

use crate::Quantity;

/// How a value is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unit {
    /// From nanoseconds.
    Time,
    /// From bytes a second, as ports and buses are rated.
    Bits,
    /// From bytes a second, always as MB/s. Every measured bandwidth has this unit.
    Bandwidth,
    /// From operations a second.
    Rate,
    /// From bytes, exactly.
    Size,
    /// From bytes, rounded.
    Volume,
    /// From a number of events, exactly up to 99,999.
    Count,
    /// From hundredths.
    Percent,
}

impl From<Quantity> for Unit {
    fn from(quantity: Quantity) -> Self {
        match quantity {
            Quantity::Latency => Self::Time,
            Quantity::Bandwidth => Self::Bandwidth,
            Quantity::Rate => Self::Rate,
        }
    }
}

impl Unit {
    /// With at least three significant digits. A value that is missing is a dash.
    pub fn show(self, value: impl Into<Option<f64>>) -> String {
        let Some(value) = value.into().filter(|value| value.is_finite()) else { return "-".into() };
        let (mut value, names): (_, &[_]) = match self {
            Self::Size => return size(value as u64),
            Self::Volume if value < 1000.0 => return format!("{value:.0} B"),
            Self::Volume => (value, &[" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"]),
            Self::Count if value < 1e5 => return format!("{value:.0}"),
            Self::Count => (value, &["", " k", " M", " G", " T"]),
            Self::Time if value == 0.0 => return "0".into(),
            Self::Percent => (value, &["%"]),
            Self::Time => (value, &[" ns", " µs", " ms", " s"]),
            Self::Bits => (value * 8.0, &[" b/s", " kb/s", " Mb/s", " Gb/s", " Tb/s"]),
            Self::Bandwidth if (1.0..999_500.0).contains(&value) => {
                return format!("{:.1$} MB/s", value / 1e6, 8 - value.log10() as usize);
            }
            Self::Bandwidth => (value / 1e6, &[" MB/s"]),
            Self::Rate => (value, &["/s", " k/s", " M/s", " G/s"]),
        };
        let (mut step, base) = (0, if self == Self::Volume { 1024.0 } else { 1000.0 });
        while value >= 999.5 && step + 1 < names.len() {
            (value, step) = (value / base, step + 1);
        }
        let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
        format!("{value:.decimals$}{}", names[step])
    }

    /// The same without zeros after the point, for an axis or a rating.
    pub fn round(self, value: f64) -> String {
        let text = self.show(value);
        let (number, name) = text.split_at(text.find([' ', '/', '%']).unwrap_or(text.len()));
        match number.contains('.') {
            true => format!("{}{name}", number.trim_end_matches('0').trim_end_matches('.')),
            false => text,
        }
    }

    /// How many times worse `value` is than `usual`. More bytes or events are no worse.
    pub fn times_worse(self, value: f64, usual: f64) -> f64 {
        match self {
            _ if value == usual => 1.0,
            Self::Volume | Self::Count => 1.0,
            Self::Time => value / usual,
            _ => usual / value,
        }
    }

    /// The name that a CSV file has for the unit of the bare value.
    pub fn stored_name(self) -> &'static str {
        match self {
            Self::Time => "ns",
            Self::Bits | Self::Bandwidth => "bytes_per_second",
            Self::Rate => "per_second",
            Self::Size | Self::Volume => "bytes",
            Self::Count => "count",
            Self::Percent => "percent",
        }
    }
}

pub use twill_benches::table::size;

/// Seconds since 1970 as a date and a time.
pub fn date(seconds: u64) -> String {
    const END_OF_9999: u64 = 253_402_300_799;
    let time = UNIX_EPOCH + Duration::from_secs(seconds.min(END_OF_9999));
    let stamp = humantime::format_rfc3339_seconds(time).to_string();
    format!("{} {} UTC", &stamp[..10], &stamp[11..16])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_have_three_digits_in_the_unit_that_suits() {
        assert_eq!(Unit::Time.show(999.6), "1.00 µs");
        assert_eq!(Unit::Time.show(f64::NAN), "-");
        assert_eq!(Unit::Bits.show(12.25e9), "98.0 Gb/s");
        assert_eq!(Unit::Bits.round(12.5e9), "100 Gb/s");
        assert_eq!(Unit::Bandwidth.round(2.5e6), "2.5 MB/s");
        let bandwidths = [12.25e9, 123e3, 1230.0].map(|value| Unit::Bandwidth.show(value));
        assert_eq!(bandwidths, ["12250 MB/s", "0.123 MB/s", "0.00123 MB/s"]);
    }

    #[test]
    fn dates_handle_leap_years() {
        assert_eq!(date(0), "1970-01-01 00:00 UTC");
        assert_eq!(date(951_868_740), "2000-02-29 23:59 UTC");
        assert_eq!(date(4_107_542_400), "2100-03-01 00:00 UTC");
        assert_eq!(date(u64::MAX), "9999-12-31 23:59 UTC");
    }
}
