//! Parses sizes and times as people type them. Each error says what to write instead.

use std::time::{Duration, SystemTime};

/// A hundred years. That is as good as for ever, and no clock overflows on it.
pub(crate) const MAX_DURATION: Duration = Duration::from_secs(36_525 * 86_400);

/// Parses a number, which may have a fraction, and a unit. Every unit is a power of 1024, so `G`,
/// `GB` and `GiB` are the same.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let is_in_number = |c: char| c.is_ascii_digit() || c == '.';
    let unit_start = text.find(|c| !is_in_number(c)).unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_start);

    let advice = "write a size such as 512M, 10G or 1.5TiB";
    let unit_bytes = bytes_in_unit(unit.trim_start()).ok_or(advice)?;
    let bytes = multiply_decimal(number, unit_bytes).ok_or(advice)?;
    Ok(bytes)
}

fn bytes_in_unit(unit: &str) -> Option<u64> {
    match unit.to_ascii_lowercase().as_str() {
        "" | "b" => Some(1),
        "k" | "kb" | "ki" | "kib" => Some(1 << 10),
        "m" | "mb" | "mi" | "mib" => Some(1 << 20),
        "g" | "gb" | "gi" | "gib" => Some(1 << 30),
        "t" | "tb" | "ti" | "tib" => Some(1 << 40),
        "p" | "pb" | "pi" | "pib" => Some(1 << 50),
        _ => None,
    }
}

/// Multiplies a decimal such as `1.5` by `factor`, and rounds up. It uses integers, because
/// floating point would lose the low digits of a large size.
fn multiply_decimal(decimal: &str, factor: u64) -> Option<u64> {
    let (whole, fraction) = decimal.split_once('.').unwrap_or((decimal, ""));
    let numerator: u128 = format!("{whole}{fraction}").parse().ok()?;
    let decimal_places = u32::try_from(fraction.len()).ok()?;
    let denominator = 10u128.checked_pow(decimal_places)?;

    let product = numerator.checked_mul(u128::from(factor))?;
    u64::try_from(product.div_ceil(denominator)).ok()
}

/// Parses a time with a unit, or a number of seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let parsed = match text.parse() {
        Ok(seconds) => Ok(Duration::from_secs(seconds)),
        Err(_) => humantime::parse_duration(text),
    };
    match parsed {
        Ok(time) if time <= MAX_DURATION => Ok(time),
        _ => Err("write a time such as 50us, 30s, 10m or 24h, of up to 100y".into()),
    }
}

/// Formats a time as records and events hold it.
pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_past_the_limit_is_refused_and_never_shortened() {
        assert_eq!(duration("100y"), Ok(MAX_DURATION));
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
