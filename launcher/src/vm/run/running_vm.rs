//! The phases of a VM, from the start of its VMM until its command has ended.

use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGKILL, SIGTERM};
use snapblk_cache::{Code, Error, Result};

use super::link::Link;
use super::request::{self, SuspendRequest};
use super::suspender::Suspender;
use crate::engine::commands::snapshot::Taken;
use crate::vm::guest::protocol::{Frame, status_of_signal};
use crate::vm::vmm::Vm;

/// This is generous, since a guest may be emulated twice over on a busy host.
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// How long the command has to act on a signal before it is killed, and then how long the guest
/// has to shut down before the VMM is.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// What the supervisor is to do after an event.
pub enum Next {
    Continue,
    /// End the VM, and exit with this status.
    Exit(u8),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// No command of ours has started, so a signal ends the VM at once.
    Starting,
    /// The guest is being told what to run, so the command may have started.
    Connected,
    Running,
    /// The command has been sent this signal.
    Signalled {
        signal: i32,
    },
    /// The command has been killed, since it outlasted this signal.
    Killed {
        signal: i32,
    },
}

pub struct RunningVm<'a> {
    vm: &'a Vm,
    link: Link,
    /// `None` if the VM is not suspendable.
    suspender: Option<Suspender<'a>>,
    phase: Phase,
    /// When the start, or the current step of a stop, has taken too long.
    deadline: Option<Instant>,
}

impl<'a> RunningVm<'a> {
    pub fn new(vm: &'a Vm, link: Link, suspender: Option<Suspender<'a>>) -> Self {
        Self {
            vm,
            link,
            suspender,
            phase: Phase::Starting,
            deadline: Some(Instant::now() + START_TIMEOUT),
        }
    }

    pub fn send(&self, frame: Frame) {
        self.link.send(frame);
    }

    /// The guest also connects again after each suspend, which changes no phase.
    pub fn guest_connected(&mut self) {
        if self.phase == Phase::Starting {
            self.phase = Phase::Connected;
        }
    }

    /// Calls `on_running` the first time, unless the VM is stopping already.
    pub fn command_running(&mut self, on_running: impl FnOnce()) {
        if self.phase != Phase::Connected {
            return;
        }
        self.phase = Phase::Running;
        self.deadline = None;

        // The disk may have grown while the VM was suspended or starting.
        if let Err(error) = self.disk_grown() {
            tracing::warn!("the guest does not know that its disk has grown: {error}");
        }
        on_running();
    }

    /// Tells a guest that runs the sizes of its disks. One that is starting is told once it runs.
    ///
    /// This is for a disk that is a file. Over vhost-user, the backend tells the VMM itself.
    pub fn disk_grown(&mut self) -> Result<()> {
        match &mut self.suspender {
            Some(suspender) if self.phase == Phase::Running => suspender.announce_size(),
            _ => Ok(()),
        }
    }

    /// Takes the next step of a stop: passes `signal` on, then kills the command, then gives up.
    pub fn stop(&mut self, signal: i32) -> Next {
        match self.phase {
            Phase::Starting => return Next::Exit(status_of_signal(signal)),
            Phase::Connected | Phase::Running => {
                self.phase = Phase::Signalled { signal };
                self.send(Frame::Signal(signal));
            }
            Phase::Signalled { signal: first } => {
                self.phase = Phase::Killed { signal: first };
                self.send(Frame::Signal(SIGKILL));
            }
            Phase::Killed { signal: first } => return Next::Exit(status_of_signal(first)),
        }
        self.deadline = Some(Instant::now() + STOP_TIMEOUT);
        Next::Continue
    }

    /// Begins a stop for the `stop` command. Unlike a second signal, a second one hurries nothing.
    pub fn stop_on_request(&mut self, stop_signal: Option<i32>) -> Next {
        if self.is_stopping() {
            return Next::Continue;
        }
        if let Some(signal) = stop_signal {
            return self.stop(signal);
        }
        let next = self.stop(SIGTERM);
        if self.is_stopping() {
            // An interactive shell ignores SIGTERM. SIGHUP alone would not do either, since a
            // daemon takes that for a reload.
            self.send(Frame::Signal(SIGHUP));
        }
        next
    }

    fn is_stopping(&self) -> bool {
        matches!(self.phase, Phase::Signalled { .. } | Phase::Killed { .. })
    }

    pub fn time_to_deadline(&self) -> Duration {
        match self.deadline {
            Some(deadline) => deadline.saturating_duration_since(Instant::now()),
            None => Duration::MAX,
        }
    }

    pub fn deadline_passed(&mut self) -> Result<Next> {
        if self.is_stopping() {
            return Ok(self.stop(SIGKILL));
        }
        let seconds = START_TIMEOUT.as_secs();
        Err(self
            .vm
            .failure(&format!("the VM did not start within {seconds}s")))
    }

    /// The error for a VM that has gone without reporting its command's status.
    pub fn lost_error(&self) -> Error {
        if self.phase == Phase::Starting {
            self.vm.failure("the VM stopped before it had started")
        } else {
            self.vm
                .failure("the VM stopped before its command had ended")
        }
    }

    /// If this fails, or the request says to keep running, the VM runs on afterwards.
    pub fn suspend(&mut self, request: &SuspendRequest) -> Result<Taken> {
        let Some(suspender) = &mut self.suspender else {
            return Err(request::not_suspendable());
        };
        if self.phase != Phase::Running || !self.link.is_connected() {
            return Err(Code::Busy.error("its VM is starting or stopping; try again in a moment"));
        }

        let prepared = suspender.prepare(request)?;
        self.link.park()?;
        let result = suspender.capture(prepared, request);

        if request.keep_running || result.is_err() {
            self.link.reopen(self.vm.guest_connector());
        }
        if let Ok(taken) = &result {
            suspender.record_working_set(&taken.entry);
        }
        result
    }
}
