//! Passes input, output, signals and the exit status between this process and the guest's command.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use rustix::termios::{self, OptionalActions, Termios};
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGQUIT, SIGTERM, SIGWINCH};
use signal_hook::iterator::Signals;
use snapblk_cache::{Code, Result};

use crate::guest::protocol::{Frame, INPUT_WINDOW, MAX_DATA_BYTES, Start};
use crate::vmm::Vm;

/// Generous, since a guest may be emulated twice over on a busy host.
const BOOT_PATIENCE: Duration = Duration::from_secs(300);
/// How long the command has to act on a signal before it is killed, and then the guest to wind up.
const STOP_PATIENCE: Duration = Duration::from_secs(10);

enum Event {
    Connected(UnixStream),
    Guest(Frame),
    /// Standard input, as a frame for the guest.
    Input(Frame),
    OutputClosed,
    Signal(i32),
    /// The VMM has exited, or the guest has broken the protocol.
    Gone,
}

pub struct Relay {
    sender: SyncSender<Event>,
    events: Receiver<Event>,
}

impl Relay {
    /// Starts to catch signals.
    pub fn new() -> io::Result<Self> {
        let (sender, events) = sync_channel(16);
        let (mut signals, for_signals) =
            (Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGWINCH])?, sender.clone());
        thread::spawn(move || {
            signals.forever().try_for_each(|signal| for_signals.send(Event::Signal(signal)).ok())
        });
        Ok(Self { sender, events })
    }

    /// Boots the VM, and returns the command's exit status. The VMM is gone by then.
    pub fn run(self, vm: &Vm, start: &Start) -> Result<u8> {
        let (listener, for_exit, for_guest) = (vm.listen()?, self.sender.clone(), self.sender.clone());
        let _vmm = vm.start(move || _ = for_exit.send(Event::Gone))?;
        let accepting = listener.listener.try_clone()?;
        thread::spawn(move || {
            let _ = accepting.accept().and_then(|(guest, _)| hear_guest(guest, &for_guest));
            let _ = for_guest.send(Event::Gone);
        });
        let (mut guest, deadline) = (None, Instant::now() + BOOT_PATIENCE);
        // Until it is told to start, the guest has only read the disk, so it can be killed at any moment.
        loop {
            match (self.events.recv_timeout(deadline.saturating_duration_since(Instant::now())), &guest) {
                (Ok(Event::Connected(stream)), _) => guest = Some(stream),
                (Ok(Event::Guest(Frame::Hello)), Some(guest)) => return self.converse(vm, guest, start),
                (Ok(Event::Signal(signal)), _) if signal != SIGWINCH => return Ok(killed_by(signal)),
                (Ok(Event::Gone), _) => return Err(vm.failure("the VM stopped before it had booted")),
                (Ok(_), _) => {}
                (Err(_), _) => {
                    return Err(vm.failure(&format!("the VM did not boot within {BOOT_PATIENCE:?}")));
                }
            }
        }
    }

    fn converse(&self, vm: &Vm, guest: &UnixStream, start: &Start) -> Result<u8> {
        // A guest that has stopped reading must not keep us from acting on a signal.
        let (outbox, outgoing) = std::sync::mpsc::channel::<Frame>();
        let mut writer = guest.try_clone()?;
        thread::spawn(move || outgoing.iter().try_for_each(|frame| frame.write(&mut writer)));
        let send = |frame| _ = outbox.send(frame);
        let resize = || {
            termios::tcgetwinsize(io::stdout())
                .into_iter()
                .for_each(|size| send(Frame::Resize(size.ws_row, size.ws_col)))
        };

        let _raw = start.terminal.is_some().then(RawTerminal::enter).transpose()?;
        resize();
        send(Frame::Start(start.clone()));
        let credits = self.read_input();
        // After a signal: which, when to go one step further, and whether the command has been killed.
        let mut stopping: Option<(i32, Instant, bool)> = None;
        loop {
            let patience =
                stopping.map_or(Duration::MAX, |(_, due, _)| due.saturating_duration_since(Instant::now()));
            match (self.events.recv_timeout(patience), stopping) {
                (Ok(Event::Guest(Frame::Exit(status))), _) => return Ok(status),
                (Ok(Event::Guest(Frame::Failed(why))), _) => {
                    return Err(Code::Failed.error(format!("in the guest: {}", why.escape_debug())));
                }
                (Ok(Event::Guest(Frame::InputTaken)), _) => _ = credits.try_send(()),
                (Ok(Event::Input(frame)), _) => send(frame),
                (Ok(Event::OutputClosed), _) => send(Frame::Signal(SIGPIPE)),
                (Ok(Event::Signal(SIGWINCH)), _) => resize(),
                (Ok(Event::Signal(signal)), None) => {
                    send(Frame::Signal(signal));
                    stopping = Some((signal, Instant::now() + STOP_PATIENCE, false));
                }
                (Ok(Event::Signal(_)) | Err(RecvTimeoutError::Timeout), Some((signal, _, false))) => {
                    send(Frame::Signal(SIGKILL));
                    stopping = Some((signal, Instant::now() + STOP_PATIENCE, true));
                }
                (Ok(Event::Signal(_)) | Err(_), Some((signal, ..))) => return Ok(killed_by(signal)),
                (Ok(Event::Gone) | Err(_), _) => {
                    return Err(vm.failure("the VM stopped before its command had ended"));
                }
                (Ok(Event::Connected(_) | Event::Guest(_)), _) => {}
            }
        }
    }

    /// Reads standard input, one piece for each credit, so that a signal never queues behind much of it.
    fn read_input(&self) -> SyncSender<()> {
        let ((credits, granted), sender) = (sync_channel(INPUT_WINDOW), self.sender.clone());
        (0..INPUT_WINDOW).for_each(|_| _ = credits.send(()));
        thread::spawn(move || {
            // A background job that reads its terminal is stopped, whether or not the command wants input.
            let in_background =
                termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group != rustix::process::getpgrp());
            let mut bytes = vec![0; MAX_DATA_BYTES];
            while !in_background
                && granted.recv().is_ok()
                && let Ok(length @ 1..) = io::stdin().read(&mut bytes)
            {
                let _ = sender.send(Event::Input(Frame::Input(bytes[..length].to_vec())));
            }
            let _ = sender.send(Event::Input(Frame::InputEnded));
        });
        credits
    }
}

/// Output is written here, so that a slow reader holds up the guest and nothing else.
fn hear_guest(mut guest: UnixStream, sender: &SyncSender<Event>) -> io::Result<()> {
    let tell = |event| sender.send(event).map_err(|_| io::Error::from(io::ErrorKind::BrokenPipe));
    tell(Event::Connected(guest.try_clone()?))?;
    loop {
        let written = match Frame::read(&mut guest)? {
            Frame::Output(bytes) => io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush()),
            Frame::Errors(bytes) => io::stderr().write_all(&bytes),
            frame => Ok(tell(Event::Guest(frame))?),
        };
        written.or_else(|_| tell(Event::OutputClosed))?;
    }
}

fn killed_by(signal: i32) -> u8 {
    u8::try_from(128 + signal).unwrap_or(u8::MAX)
}

/// While this lives, keys go to the guest as they are typed, Ctrl-C included.
struct RawTerminal(Termios);

impl RawTerminal {
    fn enter() -> io::Result<Self> {
        let cooked = termios::tcgetattr(io::stdin())?;
        let mut raw = cooked.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(cooked))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
