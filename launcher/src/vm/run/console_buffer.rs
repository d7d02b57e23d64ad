//! Where a guest's output goes: to the attached console, or else into a backlog for the next one.

use std::collections::VecDeque;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::vm::guest::protocol::Frame;

/// The backlog keeps this much of the latest output.
const MAX_BACKLOG_BYTES: usize = 1 << 20;

#[derive(Clone, Default)]
pub struct ConsoleBuffer {
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    console: Option<UnixStream>,
    /// `None` until the command runs.
    has_terminal: Option<bool>,
    backlog: VecDeque<Frame>,
    backlog_bytes: usize,
}

impl ConsoleBuffer {
    /// Tells the console, and each later one, that the command runs. No console is told twice.
    pub fn announce_running(&self, has_terminal: bool) {
        let mut state = self.state();
        let is_first = state.has_terminal.is_none();
        state.has_terminal = Some(has_terminal);
        if is_first {
            state.send(Frame::Running { has_terminal });
        }
    }

    /// Waits for as long as the attached console does not read.
    pub fn send(&self, frame: Frame) {
        self.state().send(frame);
    }

    /// Replaces the console with a new one, which first gets the backlog.
    pub fn attach(&self, console: UnixStream) {
        let mut state = self.state();
        state.console = Some(console);
        if let Some(has_terminal) = state.has_terminal {
            state.send(Frame::Running { has_terminal });
        }
        for frame in state.take_backlog() {
            state.send(frame);
        }
    }

    /// Writes the output that no console has had.
    pub fn drain_into(&self, mut writer: impl Write) {
        let mut state = self.state();
        for frame in state.take_backlog() {
            // This is the last place that the output could go to.
            let _ = writer.write_all(output_of(&frame));
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no writer panics")
    }
}

impl State {
    fn send(&mut self, frame: Frame) {
        if let Some(console) = &mut self.console {
            if frame.write(console).is_ok() {
                return;
            }
            self.console = None;
        }
        // Any frame but output is meant only for the console of the moment.
        if !output_of(&frame).is_empty() {
            self.add_to_backlog(frame);
        }
    }

    fn add_to_backlog(&mut self, frame: Frame) {
        self.backlog_bytes += memory_used_by(&frame);
        self.backlog.push_back(frame);
        while self.backlog_bytes > MAX_BACKLOG_BYTES
            && let Some(oldest) = self.backlog.pop_front()
        {
            self.backlog_bytes -= memory_used_by(&oldest);
        }
    }

    fn take_backlog(&mut self) -> VecDeque<Frame> {
        self.backlog_bytes = 0;
        std::mem::take(&mut self.backlog)
    }
}

fn output_of(frame: &Frame) -> &[u8] {
    match frame {
        Frame::Output(bytes) | Frame::Errors(bytes) => bytes,
        _ => &[],
    }
}

/// The frame itself counts too, or a guest could fill our memory with frames of one byte.
fn memory_used_by(frame: &Frame) -> usize {
    output_of(frame).len() + size_of::<Frame>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_no_console_only_the_latest_output_is_kept() {
        let buffer = ConsoleBuffer::default();
        for byte in 0..=255 {
            buffer.send(Frame::Output(vec![byte; MAX_BACKLOG_BYTES / 8]));
        }
        let mut kept = Vec::new();
        buffer.drain_into(&mut kept);
        assert_eq!(kept.len(), MAX_BACKLOG_BYTES / 8 * 7);
        assert_eq!((kept[0], kept[kept.len() - 1]), (249, 255));
    }
}
