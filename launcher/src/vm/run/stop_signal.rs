//! Reads an image's `STOPSIGNAL`.

use signal_hook::low_level::signal_name;

/// The real-time signals, as Docker numbers them.
const FIRST_REAL_TIME: i32 = 34;
const LAST_REAL_TIME: i32 = 64;

/// Takes a number, or a name such as `SIGQUIT`, `quit` or `SIGRTMIN+3`.
pub fn parse(text: &str) -> Option<i32> {
    let text = text.to_ascii_uppercase();
    let name = text.strip_prefix("SIG").unwrap_or(&text);
    let offset = |text: &str| match text {
        "" => Some(0),
        _ => text.parse::<i8>().ok().map(i32::from),
    };

    let number = if let Ok(number) = name.parse() {
        number
    } else if let Some(rest) = name.strip_prefix("RTMIN") {
        FIRST_REAL_TIME + offset(rest)?
    } else if let Some(rest) = name.strip_prefix("RTMAX") {
        LAST_REAL_TIME + offset(rest)?
    } else if name == "PWR" {
        libc::SIGPWR
    } else {
        let full_name = format!("SIG{name}");
        (1..FIRST_REAL_TIME).find(|&number| signal_name(number) == Some(&full_name))?
    };
    (1..=LAST_REAL_TIME).contains(&number).then_some(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_a_name_or_a_number() {
        let good = ["SIGQUIT", "winch", "9", "SIGRTMIN+3", "RTMAX-1"].map(parse);
        assert_eq!(good, [3, 28, 9, 37, 63].map(Some));
        assert_eq!(["", "0", "65", "SIGNONE", "RTMAX+1"].map(parse), [None; 5]);
    }
}
