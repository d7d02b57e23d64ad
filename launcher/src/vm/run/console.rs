//! Joins this process's input and output to a guest's command, by way of the VM's supervisor.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use signal_hook::consts::{SIGPIPE, SIGWINCH};
use signal_hook::iterator::Signals;

use super::terminal;
use crate::vm::guest::protocol::{Frame, INPUT_WINDOW, MAX_DATA_BYTES};

/// Ctrl-], with which a visitor on a terminal leaves.
const LEAVE_KEY: u8 = 0x1d;

/// What this process is to the guest's command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The `run` that started it. The end of our input, and of our output, are the command's too.
    Owner,
    /// An `attach`. The command outlives us.
    Visitor,
}

/// Why a console has ended.
pub enum Ending {
    CommandExited(u8),
    RunFailed(String),
    /// The connection has ended before the command.
    Disconnected,
}

/// Relays input and output until the command or the connection ends.
///
/// This may leave the terminal in raw mode, so the caller must hold a `SavedTerminal`.
pub fn relay(mut supervisor: UnixStream, role: Role) -> io::Result<Ending> {
    let sender = FrameSender::new(supervisor.try_clone()?);
    let mut input_credits: Option<SyncSender<()>> = None;

    while let Ok(frame) = Frame::read(&mut supervisor) {
        let mut written = Ok(());
        match frame {
            Frame::Output(bytes) => written = write_stdout(&bytes),
            Frame::Errors(bytes) => written = io::stderr().write_all(&bytes),
            Frame::Running { has_terminal } => {
                if input_credits.is_none() {
                    input_credits = Some(start_input(&sender, role, has_terminal)?);
                }
            }
            Frame::InputTaken => {
                if let Some(credits) = &input_credits {
                    // The window may be full, if this answers an earlier console's input.
                    let _ = credits.try_send(());
                }
            }
            Frame::Exit(status) => return Ok(Ending::CommandExited(status)),
            Frame::Failed(why) => return Ok(Ending::RunFailed(why)),
            _ => break,
        }

        if written.is_err() {
            match role {
                // The command gets what it would get for writing to a closed pipe itself.
                Role::Owner => sender.send(&Frame::Signal(SIGPIPE)),
                Role::Visitor => break,
            }
        }
    }
    Ok(Ending::Disconnected)
}

fn write_stdout(bytes: &[u8]) -> io::Result<()> {
    io::stdout().write_all(bytes)?;
    io::stdout().flush()
}

/// Starts the thread that sends our input. Returns where to grant it credit for one more frame.
///
/// The credits keep little input under way, so that a signal never has to queue behind much of it.
fn start_input(sender: &FrameSender, role: Role, has_terminal: bool) -> io::Result<SyncSender<()>> {
    let shares_terminal = has_terminal && terminal::is_present();
    if shares_terminal {
        share_terminal(sender.clone())?;
    }

    let (grant, credits) = mpsc::sync_channel(INPUT_WINDOW);
    for _ in 0..INPUT_WINDOW {
        grant.send(()).expect("the receiver is still here");
    }

    let sender = sender.clone();
    let can_leave_by_key = shares_terminal && role == Role::Visitor;
    thread::spawn(move || {
        // A background job would be stopped for reading, whether or not the command wants input.
        if !terminal::is_in_background() {
            forward_input(&sender, &credits, can_leave_by_key);
        }
        if role == Role::Owner {
            sender.send(&Frame::InputEnded);
        }
    });
    Ok(grant)
}

/// From here on, keys go to the guest as they are typed, and so does each new size of the window.
fn share_terminal(sender: FrameSender) -> io::Result<()> {
    let mut resizes = Signals::new([SIGWINCH])?;
    terminal::enter_raw_mode()?;

    sender.send(&Frame::Resize(terminal::size()));
    thread::spawn(move || {
        for _ in resizes.forever() {
            sender.send(&Frame::Resize(terminal::size()));
        }
    });
    Ok(())
}

/// Sends one frame of input for each credit, until the input ends.
fn forward_input(sender: &FrameSender, credits: &Receiver<()>, can_leave_by_key: bool) {
    let mut buffer = vec![0; MAX_DATA_BYTES];
    while credits.recv().is_ok() {
        let input = match io::stdin().read(&mut buffer) {
            Ok(0) | Err(_) => return,
            Ok(length) => &buffer[..length],
        };
        if can_leave_by_key && let Some(end) = input.iter().position(|&key| key == LEAVE_KEY) {
            sender.send(&Frame::Input(input[..end].to_vec()));
            sender.disconnect();
            return;
        }
        sender.send(&Frame::Input(input.to_vec()));
    }
}

/// The sending half of the connection, which several threads share.
///
/// It ignores errors: once the connection has ended, [`relay`] finds that out by reading.
#[derive(Clone)]
struct FrameSender {
    supervisor: Arc<Mutex<UnixStream>>,
}

impl FrameSender {
    fn new(supervisor: UnixStream) -> Self {
        Self {
            supervisor: Arc::new(Mutex::new(supervisor)),
        }
    }

    fn send(&self, frame: &Frame) {
        let _ = frame.write(&mut *self.lock());
    }

    fn disconnect(&self) {
        let _ = self.lock().shutdown(Shutdown::Both);
    }

    fn lock(&self) -> MutexGuard<'_, UnixStream> {
        self.supervisor.lock().expect("no sender panics")
    }
}
