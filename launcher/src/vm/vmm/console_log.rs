//! The file that gets the output of the VMM and of the guest's kernel, which explains a failure.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

/// An error shows at most this much of the log.
const TAIL_LINES: usize = 12;
const TAIL_BYTES: u64 = 8192;
/// This much of the log has all that a kernel prints while it boots, even without `quiet`.
const BOOT_BYTES: u64 = 256 << 10;

/// Linux unpacks the initramfs into memory. If that fills up, it prints this and boots on.
const INITRAMFS_TOO_LARGE: &str = "Initramfs unpacking failed: write error";
const KERNEL_PANIC: &str = "Kernel panic - not syncing";

pub fn open(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).open(path)
}

/// Adds to `what` the reason that the log gives for it. A log that cannot be read adds nothing.
pub fn explain(what: &str, path: &Path) -> String {
    let boot = read_boot(path).unwrap_or_default();
    if boot.contains(INITRAMFS_TOO_LARGE) {
        return format!(
            "{what}: the guest has too little memory to unpack its initramfs; \
             give it more with --memory"
        );
    }

    let tail = read_tail(path).unwrap_or_default();
    let mut lines: Vec<&str> = tail.lines().collect();
    if lines.is_empty() {
        return what.into();
    }
    // The cause of a panic comes before it. The stack trace after it would crowd that out.
    if let Some(panic) = lines.iter().position(|line| line.contains(KERNEL_PANIC)) {
        lines.truncate(panic + 1);
    }

    let shown = lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n  ");
    format!("{what}; its console ends with these lines:\n  {shown}")
}

fn read_boot(path: &Path) -> io::Result<String> {
    read_text(File::open(path)?, BOOT_BYTES)
}

fn read_tail(path: &Path) -> io::Result<String> {
    let mut log = File::open(path)?;
    let start = log.metadata()?.len().saturating_sub(TAIL_BYTES);
    log.seek(SeekFrom::Start(start))?;
    read_text(log, TAIL_BYTES)
}

fn read_text(log: File, max_bytes: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    log.take(max_bytes).read_to_end(&mut bytes)?;
    // The guest is not trusted, and must not send escape sequences to the user's terminal.
    Ok(String::from_utf8_lossy(&bytes).replace(|c: char| c.is_control() && c != '\n', ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PANIC_LINE: &str = "[6.06] Kernel panic - not syncing: Attempted to kill init!\r\n";
    const TRACE_LINE: &str = "[6.07]  do_syscall_64+0x5d/0x90\r\n";

    fn explain_log(text: &str) -> String {
        let log = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&log, text).unwrap();
        explain("it stopped", log.path())
    }

    #[test]
    fn an_initramfs_that_does_not_fit_is_blamed_on_the_memory_however_much_follows() {
        let cause = "[3.39] Initramfs unpacking failed: write error\r\n";
        let message = explain_log(&[cause, PANIC_LINE, &TRACE_LINE.repeat(1000)].concat());
        assert!(message.contains("--memory"), "{message}");
    }

    #[test]
    fn a_panic_is_shown_with_the_lines_before_it_and_without_its_trace() {
        let cause = "/init: not found\r\n";
        let message = explain_log(&[cause, PANIC_LINE, &TRACE_LINE.repeat(30)].concat());
        let expected =
            "/init: not found\n  [6.06] Kernel panic - not syncing: Attempted to kill init!";
        assert!(message.ends_with(expected), "{message}");
    }

    #[test]
    fn any_other_log_is_shown_by_its_last_lines_without_control_characters() {
        assert_eq!(explain_log(""), "it stopped");

        let message = explain_log(&[&TRACE_LINE.repeat(30), "\x1b[2Jlast\n"].concat());
        assert_eq!(message.lines().count(), 1 + TAIL_LINES);
        assert!(message.ends_with("\n  [2Jlast"), "{message}");
    }
}
