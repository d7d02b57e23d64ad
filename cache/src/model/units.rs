//! Sizes and times, as people type them.

use std::time::Duration;

/// A hundred years, which is for ever, and which no clock overflows on.
pub(crate) const LONGEST: Duration = Duration::from_secs(36_525 * 86_400);

/// A number, perhaps with a fraction, and a unit that is a power of 1024 however it is spelled.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    let unit = unit.trim_start().to_ascii_lowercase();
    let is_unit = |letter: &str| {
        ["", "b", "i", "ib"]
            .iter()
            .any(|ending| unit == format!("{letter}{ending}"))
    };
    let power = if matches!(&*unit, "" | "b") {
        Some(0)
    } else {
        ["k", "m", "g", "t", "p"]
            .into_iter()
            .position(is_unit)
            .map(|at| at + 1)
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let bytes = || {
        let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        let scaled = format!("{whole}{fraction}")
            .parse::<u128>()
            .ok()?
            .checked_mul(1 << (10 * power?))?;
        u64::try_from(scaled.div_ceil(scale)).ok()
    };
    bytes().ok_or_else(|| "write a size such as 512M, 10G or 1.5TiB".into())
}

/// A time with a unit, or a number of seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let time = text
        .parse()
        .map(Duration::from_secs)
        .or_else(|_| humantime::parse_duration(text));
    time.ok()
        .filter(|&time| time <= LONGEST)
        .ok_or_else(|| "write a time such as 50us, 30s, 10m or 24h, of up to 100y".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_past_the_limit_is_refused_and_never_shortened() {
        assert_eq!(duration("100y"), Ok(LONGEST));
        assert!(duration("101y").is_err() && duration(&u64::MAX.to_string()).is_err());
    }

    #[test]
    fn sizes_are_powers_of_1024_however_they_are_spelled() {
        for text in [
            "10G",
            "10g",
            "10GiB",
            "10GB",
            "10Gi",
            " 10 gib ",
            "10240M",
            "10737418240",
            "10737418240B",
            "10.0G",
        ] {
            assert_eq!(size(text), Ok(10 << 30), "{text}");
        }
        assert_eq!(size("1.5T"), Ok(3 << 39));
        for bad in [
            "",
            "G",
            "-1G",
            "1,5G",
            "1.2.3G",
            "10X",
            "10i",
            "1e9",
            "99999999999P",
            "１G",
        ] {
            assert!(size(bad).is_err(), "{bad}");
        }
    }
}
