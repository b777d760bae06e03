//! Rates, times and ratios as people type them.

use std::time::Duration;

/// Splits a number from the front of `text`. A comma is a decimal mark, unless it may not be one.
fn number(text: &str) -> Result<(f64, &str), String> {
    let text = text.trim();
    let digits = |at: usize| at + text[at..].bytes().take_while(u8::is_ascii_digit).count();
    let mut end = text.find(|c: char| !matches!(c, '0'..='9' | '.' | ',')).unwrap_or(text.len());
    if let Some(exponent) = text[end..].strip_prefix(['e', 'E']) {
        let start = text.len() - exponent.trim_start_matches(['+', '-']).len();
        end = if digits(start) > start { digits(start) } else { end };
    }
    let (written, rest) = text.split_at(end);
    if let Some((whole, part)) = may_be_thousands(written, ',') {
        return Err(format!("{written} is ambiguous; write {whole}{part} or {whole}.{part}0"));
    }
    let value = written.replace(',', ".").parse().ok().filter(|value: &f64| value.is_finite());
    let value = value.ok_or("expected a positive number, with no thousands separators")?;
    Ok((value, rest.trim_start()))
}

/// The digits on each side of `mark`, if it could separate thousands.
fn may_be_thousands(written: &str, mark: char) -> Option<(&str, &str)> {
    written.split_once(mark).filter(|(whole, part)| part.len() == 3 && !matches!(*whole, "" | "0"))
}

/// Bytes a second. `b` is a bit and `B` a byte, and `Gi` is a power of 1,024.
pub fn bandwidth(text: &str) -> Result<f64, String> {
    let (value, unit) = number(text)?;
    let unit: String = unit.split_whitespace().collect();
    let expected = || "expected bits or bytes a second, such as 11000MB/s or 90Gb/s".to_owned();
    if !unit.is_ascii() {
        return Err(expected());
    }
    let lower = unit.to_lowercase();
    let per =
        ["/second", "/sec", "/s", "persecond", "ps"].into_iter().find(|it| lower.ends_with(it));
    let amount = &lower[..lower.len() - per.map_or(0, str::len)];
    let (power, rest) = match amount.chars().next().and_then(|first| "kmgt".find(first)) {
        Some(index) => (index as i32 + 1, &amount[1..]),
        None => (0, amount),
    };
    let (base, rest) = rest.strip_prefix('i').map_or((1000f64, rest), |rest| (1024.0, rest));
    // Read as a decimal point, a thousands mark would lower the limit so far that anything passes.
    let written = text.trim().split(|c| !matches!(c, '0'..='9' | '.')).next().unwrap_or_default();
    if power <= 2
        && let Some((whole, part)) = may_be_thousands(written, '.')
    {
        return Err(format!("{written} is ambiguous; write {whole}{part} or {written}0"));
    }
    let bytes = match rest {
        "bit" | "bits" => 0.125,
        "byte" | "bytes" => 1.0,
        "b" if unit.ends_with("BPS") => return Err(expected()),
        "b" if unit.contains('B') => 1.0,
        "b" => 0.125,
        _ => return Err(expected()),
    };
    positive(value * base.powi(power) * bytes)
}

fn positive(value: f64) -> Result<f64, String> {
    Some(value).filter(|it| it.is_normal()).ok_or_else(|| "expected more than 0".into())
}

/// Reads `2us`, `1.5 min`, `1h30m` or `1:30:00`, in nanoseconds.
fn nanoseconds(text: &str) -> Result<f64, String> {
    if text.contains(':') {
        let parts: Option<Vec<u32>> = text.trim().split(':').map(|it| it.parse().ok()).collect();
        return match parts.as_deref() {
            Some(&[hours, minutes @ ..60, seconds @ ..60]) => {
                Ok((f64::from(hours) * 3600.0 + f64::from(minutes * 60 + seconds)) * 1e9)
            }
            _ => Err("expected hours:minutes:seconds, or a time such as 90s or 1h30min".into()),
        };
    }
    let (value, rest) = number(text)?;
    let (unit, rest) = rest.split_at(rest.find(|c: char| !c.is_alphabetic()).unwrap_or(rest.len()));
    let scale = match unit.to_lowercase().as_str() {
        "ns" | "nsec" | "nsecs" | "nanosecond" | "nanoseconds" => 1.0,
        // The micro sign, and the Greek letter.
        "us" | "\u{b5}s" | "\u{3bc}s" | "\u{b5}sec" | "\u{3bc}sec" => 1e3,
        "usec" | "usecs" | "microsecond" | "microseconds" => 1e3,
        "ms" | "msec" | "msecs" | "millisecond" | "milliseconds" => 1e6,
        "s" | "sec" | "secs" | "second" | "seconds" => 1e9,
        "m" | "min" | "mins" | "minute" | "minutes" => 60e9,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3600e9,
        "d" | "day" | "days" => 86_400e9,
        _ => return Err("expected a time with one of the units ns, us, ms, s, min, h, d".into()),
    };
    Ok(value * scale + if rest.trim().is_empty() { 0.0 } else { nanoseconds(rest)? })
}

/// Nanoseconds.
pub fn latency(text: &str) -> Result<f64, String> {
    positive(nanoseconds(text)?)
}

/// A parser of times from `least` to `most`, for which a bare number is seconds.
pub fn span(
    least: &'static str,
    most: &'static str,
) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |text| {
        let given = match number(text) {
            Ok((seconds, "")) => seconds * 1e9,
            _ => nanoseconds(text)?,
        };
        let fits = (nanoseconds(least)?..=nanoseconds(most)?).contains(&given);
        let expected = || format!("expected from {least} to {most}");
        fits.then(|| Duration::from_nanos(given.round() as u64)).ok_or_else(expected)
    }
}

/// A percentage, as a part of 1.
pub fn share(text: &str) -> Result<f64, String> {
    match number(text)? {
        (value, "") if value > 0.0 && value < 1.0 => {
            Err(format!("{value} is ambiguous; write {value}% or {:.0}%", value * 100.0))
        }
        (value @ ..100.0, "" | "%") => Ok(value / 100.0),
        _ => Err("expected under 100%, such as 10%".into()),
    }
}

/// A ratio above 1, or `off`.
pub fn factor(text: &str) -> Result<f64, String> {
    match number(text) {
        Ok((value, "" | "x" | "X" | "×")) if value > 1.0 => Ok(value),
        _ if text.trim().eq_ignore_ascii_case("off") => Ok(f64::INFINITY),
        _ => Err("expected a factor above 1, such as 1.5, or off".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_and_bytes_are_told_apart() {
        for (text, bytes) in [
            ("90Gb/s", 11.25e9),
            (" 90 gbps ", 11.25e9),
            ("90 Gbit/s", 11.25e9),
            ("90 Gb/sec", 11.25e9),
            ("90\u{a0}Gbits / s", 11.25e9),
            ("11,25GB/s", 11.25e9),
            ("11.250 GB/s", 11.25e9),
            ("1.2500 MB/s", 1.25e6),
            ("11250 MBps", 11.25e9),
            ("9e10 b/s", 11.25e9),
            ("2 GiB/s", 2.0 * 1024.0 * 1024.0 * 1024.0),
            ("0.8Tb", 1e11),
        ] {
            assert_eq!(bandwidth(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn a_rate_that_could_mean_two_things_is_refused() {
        for text in [
            "90",
            "90G",
            "90 GBPS",
            "12,000 MB/s",
            "12.000 MB/s",
            "1.2.3Gb/s",
            "-1Gb/s",
            "0Gb/s",
            "2us",
            "",
            "1e999b",
            "9 İb",
        ] {
            assert!(bandwidth(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for text in ["2us", "2 µs", "2μs", "2 usec", "2000ns", "0,002 ms", "2e-6s", "2US"] {
            assert_eq!(latency(text).map(f64::round), Ok(2000.0), "{text}");
        }
        for text in ["5400", "90min", "1h30m", "1 hour 30 minutes", "1.5h", "1:30:00"] {
            assert_eq!(span("1s", "1d")(text), Ok(Duration::from_secs(5400)), "{text}");
        }
        for text in ["2", "0us", "1,500us", "2 parsecs", "1:30", "1h30"] {
            assert!(latency(text).is_err(), "{text}");
        }
        assert_eq!(span("1s", "1d")("2d").unwrap_err(), "expected from 1s to 1d");
    }

    #[test]
    fn a_bare_fraction_is_no_percentage() {
        assert_eq!([share("25"), share("25 %"), share("0.5%")], [Ok(0.25), Ok(0.25), Ok(0.005)]);
        assert!(share("0.1").is_err() && share("100%").is_err() && factor("1").is_err());
    }
}
