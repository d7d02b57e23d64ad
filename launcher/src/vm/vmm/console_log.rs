//! Keeps the start and the end of what the VMM and the guest's kernel print, which explain a failure.
//!
//! A guest can print without end, so nothing else is kept, and nothing goes to a file.

use std::collections::VecDeque;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use rustix::event::{PollFd, PollFlags};
use rustix::io::retry_on_intr;

/// An error shows at most this much of the log.
const TAIL_LINES: usize = 12;
const TAIL_BYTES: usize = 8192;
/// This much of the log has all that a kernel prints while it boots, even without `quiet`.
const BOOT_BYTES: usize = 256 << 10;
/// The most that a pipe holds, even on a host with pages of 64 KiB.
const READ_BYTES: u64 = 1 << 20;

/// Linux unpacks the initramfs into memory. If that fills up, it prints this and boots on.
const INITRAMFS_TOO_LARGE: &str = "Initramfs unpacking failed: write error";
const KERNEL_PANIC: &str = "Kernel panic - not syncing";

pub struct ConsoleLog {
    writer: PipeWriter,
    shared: Arc<Shared>,
}

struct Shared {
    /// It does not block, and is read only under the lock, so that its bytes stay in order.
    reader: PipeReader,
    output: Mutex<Output>,
}

#[derive(Default)]
struct Output {
    boot: Vec<u8>,
    tail: VecDeque<u8>,
}

impl ConsoleLog {
    /// Starts a thread that reads the log, until this and every one of its writers are gone.
    pub fn start() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        let shared = Arc::new(Shared {
            reader,
            output: Mutex::default(),
        });

        let for_thread = Arc::clone(&shared);
        let builder = thread::Builder::new().name("console-log".into());
        builder.spawn(move || {
            while for_thread.wait_for_output() {
                drop(for_thread.read_output());
            }
        })?;
        Ok(Self { writer, shared })
    }

    /// Something for the VMM to print to.
    pub fn writer(&self) -> io::Result<PipeWriter> {
        self.writer.try_clone()
    }

    /// Adds to `what` the reason that the log gives for it.
    pub fn explain(&self, what: &str) -> String {
        // The thread may not have seen the VMM's last words yet.
        let mut output = self.shared.read_output();
        if to_text(&output.boot).contains(INITRAMFS_TOO_LARGE) {
            return format!(
                "{what}: the guest has too little memory to unpack its initramfs; \
                 give it more with --memory"
            );
        }

        let tail = to_text(output.tail.make_contiguous());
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
}

impl Shared {
    /// Returns false once nothing more can come.
    fn wait_for_output(&self) -> bool {
        let mut pipe = [PollFd::new(&self.reader, PollFlags::IN)];
        let polled = retry_on_intr(|| rustix::event::poll(&mut pipe, None));
        polled.is_ok() && pipe[0].revents().contains(PollFlags::IN)
    }

    /// Takes in what the pipe holds, and returns all that is kept.
    fn read_output(&self) -> MutexGuard<'_, Output> {
        let mut output = self.output.lock().expect("no reader panics");
        let mut bytes = Vec::new();
        // This fails once the pipe is empty, and leaves what it has read in `bytes`.
        let _ = (&self.reader).take(READ_BYTES).read_to_end(&mut bytes);
        output.append(&bytes);
        output
    }
}

impl Output {
    fn append(&mut self, bytes: &[u8]) {
        let room = BOOT_BYTES - self.boot.len();
        self.boot.extend(bytes.iter().take(room));

        self.tail.extend(bytes);
        let excess = self.tail.len().saturating_sub(TAIL_BYTES);
        self.tail.drain(..excess);
    }
}

/// The guest is not trusted, and must not send escape sequences to the user's terminal.
fn to_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(|c: char| c.is_control() && c != '\n', "")
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const PANIC_LINE: &str = "[6.06] Kernel panic - not syncing: Attempted to kill init!\r\n";
    const TRACE_LINE: &str = "[6.07]  do_syscall_64+0x5d/0x90\r\n";

    fn explain_log(text: &str) -> String {
        let log = ConsoleLog::start().unwrap();
        log.writer().unwrap().write_all(text.as_bytes()).unwrap();
        log.explain("it stopped")
    }

    #[test]
    fn a_flood_takes_bounded_memory_and_never_stops_its_writer() {
        let log = ConsoleLog::start().unwrap();
        let flood = [&TRACE_LINE.repeat(100_000), "last\n"].concat();
        log.writer().unwrap().write_all(flood.as_bytes()).unwrap();
        assert!(log.explain("it stopped").ends_with("\n  last"));
        let kept = log.shared.read_output();
        assert_eq!((kept.boot.len(), kept.tail.len()), (BOOT_BYTES, TAIL_BYTES));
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
