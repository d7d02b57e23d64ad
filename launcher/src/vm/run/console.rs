//! Joins this process's input and output to a guest's command, by way of the VM's supervisor.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use signal_hook::consts::{SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGWINCH};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use super::terminal::{self, SavedTerminal};
use crate::vm::guest::protocol::{Frame, INPUT_WINDOW, MAX_DATA_BYTES};
use crate::vm::guest::sender::FrameSender;

/// Ctrl-], with which a visitor on a terminal leaves.
const LEAVE_KEY: u8 = 0x1d;

/// What this process is to the guest's command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The `run` that started it. The end of our input, and of our output, are the command's too.
    Owner,
    /// The `exec` that started it. It is like an owner, and also passes on its own signals.
    Exec,
    /// An `attach`. The command outlives us.
    Visitor,
}

/// Why a console has ended.
pub enum Ending {
    CommandExited(u8),
    RunFailed(String),
    /// A visitor has chosen to leave.
    Left,
    /// The connection has been silent for longer than its read timeout.
    TimedOut,
    /// The other side has ended the connection before the command.
    Disconnected,
}

/// Relays input and output until the command or the connection ends.
///
/// This may leave the terminal in raw mode, so the caller must hold a `SavedTerminal`.
pub fn relay(mut supervisor: UnixStream, role: Role) -> io::Result<Ending> {
    let sender = Connection::new(&supervisor)?;
    match role {
        Role::Owner => {}
        Role::Exec => forward_signals(sender.clone())?,
        Role::Visitor => leave_on_signal(sender.clone())?,
    }
    let mut input_credits: Option<SyncSender<()>> = None;

    loop {
        let frame = match Frame::read(&mut supervisor) {
            Ok(frame) => frame,
            Err(_) if sender.has_left() => return Ok(Ending::Left),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(Ending::TimedOut),
            Err(_) => return Ok(Ending::Disconnected),
        };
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
            _ => return Ok(Ending::Disconnected),
        }

        if written.is_err() {
            match role {
                // The command gets what it would get for writing to a closed pipe itself.
                Role::Owner | Role::Exec => sender.send(&Frame::Signal(SIGPIPE)),
                Role::Visitor => return Ok(Ending::Left),
            }
        }
    }
}

/// Passes the first signal on to the command. The second ends this process, and so kills the command.
fn forward_signals(sender: Connection) -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT])?;
    let saved_terminal = SavedTerminal::save();
    thread::spawn(move || {
        let mut signals = signals.forever();
        if let Some(first) = signals.next() {
            // A guest that has stopped reading must not keep us from the second signal.
            thread::spawn(move || sender.send(&Frame::Signal(first)));
        }
        if let Some(second) = signals.next() {
            drop(saved_terminal);
            // This fails only for a signal that it does not know.
            let _ = emulate_default_handler(second);
        }
    });
    Ok(())
}

/// Makes a signal end the console in order, so that the terminal is restored.
fn leave_on_signal(sender: Connection) -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    thread::spawn(move || {
        for _ in signals.forever() {
            sender.leave();
        }
    });
    Ok(())
}

fn write_stdout(bytes: &[u8]) -> io::Result<()> {
    io::stdout().write_all(bytes)?;
    io::stdout().flush()
}

/// Starts the thread that sends our input. Returns where to grant it credit for one more frame.
///
/// The credits keep little input under way, so that a signal never has to queue behind much of it.
fn start_input(sender: &Connection, role: Role, has_terminal: bool) -> io::Result<SyncSender<()>> {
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
        if role != Role::Visitor {
            sender.send(&Frame::InputEnded);
        }
    });
    Ok(grant)
}

/// From here on, keys go to the guest as they are typed, and so does each new size of the window.
fn share_terminal(sender: Connection) -> io::Result<()> {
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
fn forward_input(sender: &Connection, credits: &Receiver<()>, can_leave_by_key: bool) {
    let mut buffer = vec![0; MAX_DATA_BYTES];
    while credits.recv().is_ok() {
        let input = match io::stdin().read(&mut buffer) {
            Ok(0) | Err(_) => return,
            Ok(length) => &buffer[..length],
        };
        if can_leave_by_key && let Some(end) = input.iter().position(|&key| key == LEAVE_KEY) {
            sender.send(&Frame::Input(input[..end].to_vec()));
            sender.leave();
            return;
        }
        sender.send(&Frame::Input(input.to_vec()));
    }
}

/// The sending half of the connection, which several threads share.
///
/// It ignores errors: once the connection has ended, [`relay`] finds that out by reading.
#[derive(Clone)]
struct Connection {
    sender: FrameSender,
    supervisor: Arc<UnixStream>,
    has_left: Arc<AtomicBool>,
}

impl Connection {
    fn new(supervisor: &UnixStream) -> io::Result<Self> {
        Ok(Self {
            sender: FrameSender::new(supervisor.try_clone()?),
            supervisor: Arc::new(supervisor.try_clone()?),
            has_left: Arc::default(),
        })
    }

    fn send(&self, frame: &Frame) {
        self.sender.send(frame);
    }

    fn leave(&self) {
        self.has_left.store(true, Ordering::SeqCst);
        let _ = self.supervisor.shutdown(Shutdown::Both);
    }

    fn has_left(&self) -> bool {
        self.has_left.load(Ordering::SeqCst)
    }
}
