//! The life of a guest: which command the host talks to, and what happens when that one exits.

use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus};
use snapblk_cache::{Context, Result};

use super::command::{Command, Process};
use super::connection::HostWriter;
use super::protocol::{Frame, Greeting, Start, status_of_signal};
use super::system;
use super::volumes::MountedVolumes;

const ALREADY_ENDED: &str = "the command that was suspended has ended, and the VM with it";

#[derive(Clone, Default)]
pub struct Session {
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The host talks to the last of these. The others keep running, with their input open and
    /// their output dropped.
    commands: Vec<Command>,
    host: HostWriter,
    volumes: MountedVolumes,
    /// Whether the last command has exited, and the guest is shutting down.
    is_ending: bool,
}

impl Session {
    /// Answers the host's greeting on a new connection, and starts the command that it names.
    pub fn greet(&self, greeting: &Greeting, connection: File) {
        let mut state = self.state();
        let Some(start) = &greeting.start else {
            // A wrong clock or hostname is no reason to stop a command that is running.
            let _ = system::apply_greeting(greeting);
            state.answer_greeting(connection);
            return;
        };
        if state.is_ending {
            // The exit status that is on its way is another command's, and must not be sent.
            state.host.switch_to_next_command();
            let refusal = Frame::Failed(ALREADY_ENDED.into());
            state.host.reconnect(connection, &refusal);
            return;
        }

        let is_first = state.commands.is_empty();
        let started = state.start_command(greeting, start);
        state.answer_greeting(connection);

        let session = self.clone();
        match started {
            Ok(Process::Started(_)) => {
                // One thread reaps for all commands.
                if is_first {
                    thread::spawn(move || session.reap_until_last_command_exits());
                }
            }
            Ok(Process::FailedToStart { exit_status }) => {
                thread::spawn(move || shut_down(session.state(), Ok(exit_status)));
            }
            Err(error) => {
                thread::spawn(move || shut_down(session.state(), Err(error)));
            }
        }
    }

    pub fn is_ending(&self) -> bool {
        self.state().is_ending
    }

    /// Ends the connection to the host.
    pub fn park(&self) {
        // Parking may wait for a sender, so it is done without the session's lock.
        let host = self.state().host.clone();
        host.park();
    }

    pub fn pass_to_command(&self, frame: Frame) {
        let mut state = self.state();
        if let Some(command) = state.commands.last_mut() {
            command.handle(frame);
        }
    }

    /// Init inherits every orphan, and so has to reap more than its own commands.
    fn reap_until_last_command_exits(&self) {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        while retry_on_intr(|| rustix::process::waitid(WaitId::All, peek)).is_ok() {
            // The child is reaped only under the lock. A command is spawned under that lock too,
            // and if it fails to start, the spawning thread must be the one to reap it.
            let state = self.state();
            let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) else {
                continue;
            };
            if let Some(last) = state.commands.last()
                && last.process == Process::Started(pid)
            {
                shut_down(state, Ok(exit_status(status)));
                return;
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no thread panics")
    }
}

impl State {
    fn start_command(&mut self, greeting: &Greeting, start: &Start) -> Result<Process> {
        let applied = system::apply_greeting(greeting);
        // Even after a failure, the host is to hear no more of the command before.
        self.host.switch_to_next_command();
        applied?;

        if self.commands.is_empty() {
            system::enter_disk(&start.disk)?;
            self.volumes.mount_all(&start.volumes)?;
        }
        let command = Command::start(start, &self.host)?;
        let process = command.process;
        self.commands.push(command);
        Ok(process)
    }

    fn answer_greeting(&self, connection: File) {
        let has_terminal = self.commands.last().is_some_and(Command::has_terminal);
        self.host
            .reconnect(connection, &Frame::Running { has_terminal });
    }
}

fn exit_status(status: WaitStatus) -> u8 {
    if let Some(code) = status.exit_status() {
        return u8::try_from(code).unwrap_or(u8::MAX);
    }
    status.terminating_signal().map_or(0, status_of_signal)
}

/// Kills every process, and reports `status` once all output is sent and the filesystem is clean.
fn shut_down(mut state: MutexGuard<'_, State>, status: Result<u8>) {
    state.is_ending = true;
    let commands = std::mem::take(&mut state.commands);
    let volumes = std::mem::take(&mut state.volumes);
    let host = state.host.clone();
    drop(state);

    // This is `kill(-1)`, which reaches every process but our own. It fails if there is none.
    let _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
    while retry_on_intr(|| rustix::process::wait(WaitOptions::empty())).is_ok() {}
    for command in commands {
        command.drain();
    }

    let cleaned =
        system::leave_disks_clean(&volumes).context(|| "cannot leave the filesystem clean");
    let last_frame = match (status, cleaned) {
        (Ok(status), Ok(())) => Frame::Exit(status),
        (Err(error), _) | (_, Err(error)) => Frame::Failed(error.message),
    };
    host.send(&last_frame);
}
