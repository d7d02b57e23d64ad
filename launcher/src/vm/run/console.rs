//! Joins this process's input, output and terminal to a guest's command, by way of its supervisor.

use std::io::{self, IsTerminal, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread;

use rustix::termios::{self, OptionalActions, Termios};
use signal_hook::consts::{SIGPIPE, SIGWINCH};
use signal_hook::iterator::Signals;

use crate::vm::guest::protocol::{Frame, INPUT_WINDOW, MAX_DATA_BYTES, Terminal};

/// Ctrl-], which leaves a visit on a terminal.
const LEAVE_KEY: u8 = 0x1d;

/// What the command is to this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Its own: the end of our input, and of our output, are the command's too.
    Owner,
    /// Someone else's, which outlives us.
    Visitor,
}

/// Our terminal, if we are on one.
pub fn terminal() -> Option<Terminal> {
    let kind = std::env::var("TERM").unwrap_or_else(|_| "vt100".into());
    (io::stdin().is_terminal() && io::stdout().is_terminal()).then(|| Terminal {
        kind,
        window: window(),
    })
}

fn window() -> (u16, u16) {
    termios::tcgetwinsize(io::stdout()).map_or((24, 80), |size| (size.ws_row, size.ws_col))
}

/// Puts the terminal back as it was, when dropped.
pub struct SavedTerminal(Option<Termios>);

impl SavedTerminal {
    pub fn remember() -> Self {
        Self(terminal().and_then(|_| termios::tcgetattr(io::stdin()).ok()))
    }
}

impl Drop for SavedTerminal {
    fn drop(&mut self) {
        self.0
            .iter()
            .for_each(|cooked| _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, cooked));
    }
}

#[derive(Clone)]
struct ToCommand(Arc<Mutex<UnixStream>>);

impl ToCommand {
    fn send(&self, frame: &Frame) {
        let _ = self
            .0
            .lock()
            .map(|mut supervisor| frame.write(&mut *supervisor));
    }

    fn leave(&self) {
        let _ = self
            .0
            .lock()
            .map(|supervisor| supervisor.shutdown(Shutdown::Both));
    }
}

/// Returns the frame that says how the command has ended, or `None` if we parted first. The caller has a [`SavedTerminal`].
pub fn relay(mut supervisor: UnixStream, tie: Role) -> io::Result<Option<Frame>> {
    let (to_command, (credits, granted)) = (
        ToCommand(Arc::new(supervisor.try_clone()?.into())),
        sync_channel(INPUT_WINDOW),
    );
    (0..INPUT_WINDOW).for_each(|_| _ = credits.send(()));
    let mut granted = Some(granted);
    while let Ok(frame) = Frame::read(&mut supervisor) {
        let written = match frame {
            Frame::Output(bytes) => io::stdout()
                .write_all(&bytes)
                .and_then(|()| io::stdout().flush()),
            Frame::Errors(bytes) => io::stderr().write_all(&bytes),
            Frame::InputTaken => Ok(_ = credits.try_send(())),
            Frame::Running { has_terminal } => {
                let (is_raw, to_command) =
                    (has_terminal && terminal().is_some(), to_command.clone());
                if is_raw {
                    share_terminal(to_command.clone())?;
                }
                granted.take().map(|granted| {
                    thread::spawn(move || read_input(&to_command, &granted, tie, is_raw))
                });
                Ok(())
            }
            last => return Ok(Some(last)),
        };
        match (written, tie) {
            (Ok(()), _) => {}
            (Err(_), Role::Owner) => to_command.send(&Frame::Signal(SIGPIPE)),
            (Err(_), Role::Visitor) => break,
        }
    }
    Ok(None)
}

/// From here on, keys go to the guest as they are typed, Ctrl-C included, and so does each new size of the window.
fn share_terminal(to_command: ToCommand) -> io::Result<()> {
    let (mut raw, mut resizes) = (termios::tcgetattr(io::stdin())?, Signals::new([SIGWINCH])?);
    raw.make_raw();
    termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
    let resize = move |(rows, columns)| to_command.send(&Frame::Resize(rows, columns));
    resize(window());
    thread::spawn(move || resizes.forever().for_each(|_| resize(window())));
    Ok(())
}

/// Reads one piece for each credit, so that a signal never queues behind much input.
fn read_input(to_command: &ToCommand, granted: &Receiver<()>, tie: Role, is_raw: bool) {
    // A background job that reads its terminal is stopped, whether or not the command wants input.
    let in_background =
        termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group != rustix::process::getpgrp());
    let mut bytes = vec![0; MAX_DATA_BYTES];
    while !in_background
        && granted.recv().is_ok()
        && let Ok(length @ 1..) = io::stdin().read(&mut bytes)
    {
        let leaves_at = bytes[..length]
            .iter()
            .position(|&key| is_raw && tie == Role::Visitor && key == LEAVE_KEY);
        to_command.send(&Frame::Input(bytes[..leaves_at.unwrap_or(length)].to_vec()));
        if leaves_at.is_some() {
            return to_command.leave();
        }
    }
    if tie == Role::Owner {
        to_command.send(&Frame::InputEnded);
    }
}
