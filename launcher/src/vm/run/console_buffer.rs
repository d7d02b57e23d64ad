//! Where a guest's output goes: to the console that is attached, or else into a backlog for the next.

use std::collections::VecDeque;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::vm::guest::protocol::Frame;

/// The backlog keeps this much of the latest output.
const BACKLOG_BYTES: usize = 1 << 20;

#[derive(Default)]
struct State {
    console: Option<UnixStream>,
    /// Known once the command runs.
    has_terminal: Option<bool>,
    backlog: VecDeque<Frame>,
    backlog_bytes: usize,
}

#[derive(Clone, Default)]
pub struct ConsoleBuffer(Arc<Mutex<State>>);

impl ConsoleBuffer {
    /// Tells the console, and each later one, that the command runs.
    pub fn announce(&self, has_terminal: bool) {
        let mut state = self.state();
        if state.has_terminal.replace(has_terminal).is_none() {
            state.pass(Frame::Running { has_terminal });
        }
    }

    pub fn pass(&self, frame: Frame) {
        self.state().pass(frame);
    }

    /// Turns to a new console, which first gets the backlog.
    pub fn attach(&self, console: UnixStream) {
        let mut state = self.state();
        (state.console, state.backlog_bytes) = (Some(console), 0);
        let running = state
            .has_terminal
            .map(|has_terminal| Frame::Running { has_terminal });
        running
            .into_iter()
            .chain(std::mem::take(&mut state.backlog))
            .for_each(|frame| state.pass(frame));
    }

    /// Writes the output that no console has had.
    pub fn spill(&self, mut into: impl Write) {
        self.state()
            .backlog
            .drain(..)
            .for_each(|frame| _ = into.write_all(output(&frame)));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no writer panics")
    }
}

impl State {
    fn pass(&mut self, frame: Frame) {
        self.console
            .take_if(|console| frame.write(console).is_err());
        if self.console.is_some() || output(&frame).is_empty() {
            return;
        }
        self.backlog_bytes += cost(&frame);
        self.backlog.push_back(frame);
        while self.backlog_bytes > BACKLOG_BYTES {
            self.backlog_bytes -= self.backlog.pop_front().as_ref().map_or(0, cost);
        }
    }
}

fn output(frame: &Frame) -> &[u8] {
    match frame {
        Frame::Output(bytes) | Frame::Errors(bytes) => bytes,
        _ => &[],
    }
}

fn cost(frame: &Frame) -> usize {
    output(frame).len() + size_of::<Frame>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_no_console_only_the_latest_output_is_kept() {
        let (outlet, mut kept) = (ConsoleBuffer::default(), Vec::new());
        (0..=255).for_each(|byte| outlet.pass(Frame::Output(vec![byte; BACKLOG_BYTES / 8])));
        outlet.spill(&mut kept);
        assert_eq!(
            (kept.len(), kept[0], kept[kept.len() - 1]),
            (BACKLOG_BYTES / 8 * 7, 249, 255)
        );
    }
}
