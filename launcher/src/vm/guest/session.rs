//! The life of a guest: which command the host talks to, and the end that follows that command's.

use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitOptions};
use snapblk_cache::{Context, Result};

use super::command::Command;
use super::connection::ToHost;
use super::protocol::{Frame, Greeting};
use super::system;

const ENDED: &str = "the command that was suspended has ended, and the VM with it";

#[derive(Default)]
struct State {
    /// The host talks to the last. The others run on, with their input open and their output dropped.
    commands: Vec<Command>,
    to_host: ToHost,
    is_ending: bool,
}

#[derive(Clone, Default)]
pub struct Session(Arc<Mutex<State>>);

impl Session {
    pub fn greet(&self, greeting: &Greeting, host: File) {
        let mut state = self.state();
        let (is_first, start) = (state.commands.is_empty(), greeting.start.as_ref());
        if state.is_ending && start.is_some() {
            // The status that is on its way is another command's.
            state.to_host.turn_to_next_command();
            return state.to_host.open(host, &Frame::Failed(ENDED.into()));
        }
        let mut ready = system::adjust(greeting);
        if let Some(start) = start {
            state.to_host.turn_to_next_command();
            ready = ready
                .and_then(|()| if is_first { system::enter() } else { Ok(()) })
                .and_then(|()| Command::start(start, &state.to_host))
                .map(|command| state.commands.push(command));
        }
        let last = state.commands.last();
        state.to_host.open(
            host,
            &Frame::Running {
                has_terminal: last.is_some_and(Command::has_terminal),
            },
        );
        let (session, never_ran) = (
            self.clone(),
            start.and(last).and_then(|command| command.pid.err()),
        );
        match ready.err().map(Err).or(never_ran.map(Ok)) {
            Some(status) if start.is_some() => {
                drop(thread::spawn(move || end(session.state(), status)))
            }
            _ if is_first && start.is_some() => drop(thread::spawn(move || session.reap())),
            _ => {}
        }
    }

    /// Then a request to park goes unanswered, so that the host hears the exit status and takes no snapshot.
    pub fn is_ending(&self) -> bool {
        self.state().is_ending
    }

    pub fn park(&self) {
        let to_host = self.state().to_host.clone();
        to_host.park();
    }

    pub fn obey(&self, frame: Frame) {
        if let Some(command) = self.state().commands.last_mut() {
            command.obey(frame);
        }
    }

    /// Init inherits every orphan. The exit of the last command ends the session.
    fn reap(&self) {
        let exited = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        while retry_on_intr(|| rustix::process::waitid(WaitId::All, exited)).is_ok() {
            // It is reaped under the lock, since a command that fails to start must be reaped by its starter.
            let state = self.state();
            if let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG)
                && state
                    .commands
                    .last()
                    .is_some_and(|command| command.pid == Ok(pid))
            {
                let code = status
                    .exit_status()
                    .or(status.terminating_signal().map(|signal| 128 + signal));
                return end(state, Ok(code.unwrap_or(0).try_into().unwrap_or(u8::MAX)));
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no thread panics")
    }
}

/// Kills whatever is left, and reports once the output has been sent and the filesystem is clean.
fn end(mut state: MutexGuard<'_, State>, status: Result<u8>) {
    state.is_ending = true;
    let (commands, to_host) = (std::mem::take(&mut state.commands), state.to_host.clone());
    drop(state);
    // To the kernel, the group of process 1 means every other process. This is the guest's init.
    let _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
    while retry_on_intr(|| rustix::process::wait(WaitOptions::empty())).is_ok() {}
    commands.into_iter().for_each(Command::drain);
    let left = system::leave().context(|| "cannot leave the filesystem clean");
    let status = status.and_then(|status| left.map(|()| status));
    to_host.send(&status.map_or_else(|error| Frame::Failed(error.message), Frame::Exit));
}
