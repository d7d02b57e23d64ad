//! Watches over one VM: acts on signals, on its guest's news, and on the commands that connect.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::socket::Socket;
use snapblk_cache::model::name::Name;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::Annotations;

use super::console::{self, Role};
use super::console_buffer::ConsoleBuffer;
use super::control::{NOT_SUSPENDABLE, Request};
use super::link::{Link, LinkContext};
use super::suspend::Suspender;
use crate::engine::snapshot::Taken;
use crate::vm::guest::protocol::{Frame, Start};
use crate::vm::vmm::Vm;

/// Generous, since a guest may be emulated twice over on a busy host.
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// How long the command has to act on a signal before it is killed, and then the guest to wind up.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub enum Event {
    /// The guest is about to be told what to do.
    Greeted,
    Running,
    Exit(u8),
    Failed(String),
    /// The VMM or the backend has exited, or the guest has broken the protocol.
    Gone,
    Signal(i32),
    /// A console has a frame for the guest.
    Typed(Frame),
    /// All that the command has said has been written out.
    Flushed,
    Request(Request, Channel),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// No command of ours has started, so a signal kills the VM at once.
    Starting,
    Greeted,
    Running,
    /// With the signal that began it, and whether the command has been killed.
    Stopping(i32, bool),
}

pub struct Supervisor {
    ends: LinkContext,
    events: Receiver<Event>,
    /// The console that is attached.
    console: Option<(UnixStream, Role)>,
    /// The commands that are answered once the disk is at rest.
    stopping: Vec<Channel>,
    suspended: Option<(Taken, Channel)>,
    was_told_to_stop: bool,
}

impl Supervisor {
    /// Starts to catch signals.
    pub fn new(hostname: String) -> io::Result<Self> {
        let ((sender, events), mut signals) = (
            mpsc::channel(),
            Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT])?,
        );
        let ends = LinkContext {
            hostname,
            outlet: ConsoleBuffer::default(),
            events: sender.clone(),
            untaken: Default::default(),
        };
        thread::spawn(move || {
            signals
                .forever()
                .try_for_each(|signal| sender.send(Event::Signal(signal)).ok())
        });
        Ok(Self {
            ends,
            events,
            console: None,
            stopping: Vec::new(),
            suspended: None,
            was_told_to_stop: false,
        })
    }

    /// What to call when a process has exited that the VM cannot do without.
    pub fn on_exit(&self) -> impl FnOnce() + Send + use<> {
        let events = self.ends.events.clone();
        move || _ = events.send(Event::Gone)
    }

    pub fn listen(&self, socket: &Socket) -> io::Result<()> {
        let (listener, events) = (socket.listener.try_clone()?, self.ends.events.clone());
        thread::spawn(move || {
            for client in listener.incoming().map_while(io::Result::ok).map(Channel) {
                let events = events.clone();
                thread::spawn(move || match client.receive() {
                    Ok(request) => {
                        _ = request.map(|request| events.send(Event::Request(request, client)))
                    }
                    Err(error) => _ = client.send(&Result::<()>::Err(error.into())),
                });
            }
        });
        Ok(())
    }

    /// Makes this process's own input and output the console.
    pub fn attach_own(&mut self) -> io::Result<()> {
        let ((near, far), events) = (UnixStream::pair()?, self.ends.events.clone());
        thread::spawn(move || {
            let _ = console::relay(far, Role::Owner);
            let _ = events.send(Event::Flushed);
        });
        self.attach(near, Role::Owner)
    }

    /// Returns the command's exit status, or 0 once it is suspended. `connect` finds the guest.
    pub fn run(
        &mut self,
        vm: &Vm,
        mut suspender: Option<Suspender<'_>>,
        start: Option<Start>,
        connect: impl FnOnce() -> io::Result<UnixStream> + Send + 'static,
        mut running: impl FnMut(),
    ) -> Result<u8> {
        let mut link = Link::open(&self.ends, None, start, connect);
        let (mut phase, mut due) = (Phase::Starting, Some(Instant::now() + START_TIMEOUT));
        loop {
            let patience = due.map_or(Duration::MAX, |due| {
                due.saturating_duration_since(Instant::now())
            });
            let mut signals = Vec::new();
            match (self.events.recv_timeout(patience), phase) {
                (Ok(Event::Greeted), Phase::Starting) => phase = Phase::Greeted,
                (Ok(Event::Running), Phase::Greeted) => {
                    (phase, due) = (Phase::Running, None);
                    let told = suspender.as_mut().map_or(Ok(()), Suspender::announce_size);
                    told.unwrap_or_else(|error| {
                        tracing::warn!("the guest does not know that its disk has grown: {error}")
                    });
                    running();
                }
                (Ok(Event::Greeted | Event::Running), _) => {}
                (Ok(Event::Flushed), _) => self.console = None,
                (Ok(Event::Exit(status)), _) => return Ok(status),
                (Ok(Event::Failed(why)), _) => {
                    return Err(Code::Failed.error(format!("in the guest: {}", why.escape_debug())));
                }
                (Ok(Event::Typed(frame)), _) => link.send(frame),
                (Ok(Event::Signal(number)), _) => signals.push(number),
                (Ok(Event::Request(Request::Stop, client)), _) => {
                    self.stopping.push(client);
                    // An interactive shell ignores the first, and a daemon takes the second for a reload.
                    signals.extend(
                        [SIGTERM, SIGHUP]
                            .iter()
                            .filter(|_| !matches!(phase, Phase::Stopping(..))),
                    );
                }
                (Ok(Event::Request(Request::Attach, client)), _) => self.welcome(client),
                (Ok(Event::Request(Request::Grown, client)), _) => {
                    // A guest that is starting is told once it runs.
                    let running = suspender.as_mut().filter(|_| phase == Phase::Running);
                    let _ = client.send(&running.map_or(Ok(()), Suspender::announce_size));
                }
                (
                    Ok(Event::Request(
                        Request::Suspend {
                            name,
                            annotations,
                            keeps_running,
                        },
                        client,
                    )),
                    _,
                ) => {
                    let taken;
                    (link, taken) = self.suspend(
                        link,
                        phase,
                        suspender.as_mut(),
                        (&name, &annotations),
                        keeps_running,
                    );
                    match taken {
                        Ok(taken) if !keeps_running => {
                            self.suspended = Some((taken, client));
                            return Ok(0);
                        }
                        taken => _ = client.send(&taken),
                    }
                }
                (Err(RecvTimeoutError::Timeout), Phase::Stopping(..)) => signals.push(SIGKILL),
                (Err(_), _) => {
                    return Err(
                        vm.failure(&format!("the VM did not start within {START_TIMEOUT:?}"))
                    );
                }
                (Ok(Event::Gone), Phase::Starting) => {
                    return Err(vm.failure("the VM stopped before it had started"));
                }
                (Ok(Event::Gone), _) => {
                    return Err(vm.failure("the VM stopped before its command had ended"));
                }
            }
            if let [signal, ..] = signals[..] {
                self.was_told_to_stop = true;
                phase = match phase {
                    Phase::Starting => return Ok(killed_by(signal)),
                    Phase::Stopping(first, true) => return Ok(killed_by(first)),
                    Phase::Stopping(first, false) => {
                        signals = vec![SIGKILL];
                        Phase::Stopping(first, true)
                    }
                    Phase::Greeted | Phase::Running => Phase::Stopping(signal, false),
                };
                signals
                    .iter()
                    .for_each(|&signal| link.send(Frame::Signal(signal)));
                due = Some(Instant::now() + STOP_TIMEOUT);
            }
        }
    }

    /// Tells everyone who waits how it has ended, and returns once our own console has written all that it has.
    pub fn finish(mut self, status: &Result<u8>) -> Option<Name> {
        self.stopping
            .iter()
            .for_each(|client| _ = client.send(status));
        let name = self.suspended.take().map(|(taken, client)| {
            let name = taken.entry.name.clone();
            let _ = client.send(
                &status
                    .clone()
                    .map(|_| taken)
                    .context(|| format!("it is saved as \"{name}\"")),
            );
            name
        });
        let (outlet, events, is_own) = (
            self.ends.outlet,
            self.ends.events,
            matches!(self.console, Some((_, Role::Owner))),
        );
        let last = status
            .clone()
            .map_or_else(|error| Frame::Failed(error.message), Frame::Exit);
        thread::spawn(move || {
            outlet.pass(last);
            outlet.spill(io::stderr());
            (!is_own).then(|| events.send(Event::Flushed));
        });
        // Only a reader that is stuck makes this take long. Ours is waited for, unless we are told not to.
        let patience = if is_own && !self.was_told_to_stop {
            Duration::MAX
        } else {
            STOP_TIMEOUT
        };
        while self
            .events
            .recv_timeout(patience)
            .is_ok_and(|event| !matches!(event, Event::Flushed | Event::Signal(_)))
        {}
        name
    }

    fn welcome(&mut self, client: Channel) {
        if matches!(self.console, Some((_, Role::Owner))) {
            let pid = std::process::id();
            let message =
                format!("its console belongs to process {pid}, which was started without --detach");
            let _ = client.send(&Result::<()>::Err(Code::Busy.error(message)));
        } else if client.send(&Result::Ok(())).is_ok() {
            let _ = self.attach(client.0, Role::Visitor);
        }
    }

    /// The console before it is put out, which also frees anyone who waits to write to that.
    fn attach(&mut self, mut console: UnixStream, tie: Role) -> io::Result<()> {
        let (writer, LinkContext { outlet, events, .. }) =
            (console.try_clone()?, self.ends.clone());
        self.console
            .replace((console.try_clone()?, tie))
            .inspect(|(old, _)| _ = old.shutdown(Shutdown::Both));
        thread::spawn(move || {
            outlet.attach(writer);
            while Frame::read(&mut console)
                .is_ok_and(|frame| events.send(Event::Typed(frame)).is_ok())
            {}
        });
        Ok(())
    }

    /// Unless the VM is suspended and is to end, it runs again afterwards, on a new link.
    fn suspend(
        &self,
        link: Link,
        phase: Phase,
        suspender: Option<&mut Suspender<'_>>,
        (name, annotations): (&Name, &Annotations),
        keeps_running: bool,
    ) -> (Link, Result<Taken>) {
        let Some(suspender) = suspender else {
            return (link, Err(Code::Usage.error(NOT_SUSPENDABLE)));
        };
        if phase != Phase::Running || !link.is_open() {
            return (
                link,
                Err(Code::Busy.error("its VM is starting or stopping; try again in a moment")),
            );
        }
        let (api, mut was_parked) = (suspender.api.clone(), false);
        let park = || {
            was_parked = link.park();
            was_parked
                .then_some(())
                .ok_or_else(|| Code::NotFound.error("its command has just ended"))
        };
        let taken = suspender.suspend(name, annotations, keeps_running, park);
        match was_parked && (keeps_running || taken.is_err()) {
            true => (
                Link::open(&self.ends, Some(link), None, move || api.dial()),
                taken,
            ),
            false => (link, taken),
        }
    }
}

fn killed_by(signal: i32) -> u8 {
    u8::try_from(128 + signal).unwrap_or(u8::MAX)
}
