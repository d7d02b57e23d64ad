//! The life of a guest: which command the host talks to, and what happens when that one exits.

use std::fs;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use snapblk_cache::{Context, Result};

use super::children::Children;
use super::command::{Command, Controls, Process};
use super::connection::HostWriter;
use super::output::Output;
use super::protocol::{Frame, Greeting, Start};
use super::sender::FrameSender;
use super::streams::Streams;
use super::system;
use super::tasks::Tasks;
use super::volumes::MountedVolumes;

const ALREADY_ENDED: &str = "the command that was suspended has ended, and the VM with it";

#[derive(Clone)]
pub struct Session {
    state: Arc<Mutex<State>>,
    children: Children,
    streams: Streams,
    tasks: Tasks,
}

#[derive(Default)]
struct State {
    /// The host talks to the last of these. The others keep running, with their input open and
    /// their output dropped.
    commands: Vec<Controls>,
    /// The output of the last command.
    output: Option<Output>,
    host: HostWriter,
    volumes: MountedVolumes,
    /// Whether the last command has exited, and the guest is shutting down.
    is_ending: bool,
}

impl Session {
    pub fn new() -> Self {
        let children = Children::start_reaper();
        let streams = Streams::default();
        Self {
            state: Arc::default(),
            tasks: Tasks::new(streams.clone(), children.clone()),
            children,
            streams,
        }
    }

    /// Answers the host's greeting on a new connection, and starts the command that it names.
    pub fn greet(&self, greeting: &Greeting, connection: &FrameSender) {
        let kept = greeting.open_streams.as_deref().unwrap_or_default();
        self.streams.abandon_all_but(kept);

        let mut state = self.state();
        let Some(start) = &greeting.start else {
            // A wrong clock or hostname is no reason to stop a command that is running.
            let _ = system::apply_greeting(greeting);
            self.answer_greeting(&state, greeting, connection);
            return;
        };
        if state.is_ending {
            // The exit status that is on its way is another command's, and must not be sent.
            state.host.switch_to_next_command();
            connection.send(&Frame::Failed(ALREADY_ENDED.into()));
            return;
        }

        let started = self.start_command(&mut state, greeting, start);
        self.answer_greeting(&state, greeting, connection);

        let session = self.clone();
        let command_count = state.commands.len();
        match started {
            Ok(process) => thread::spawn(move || session.wait_for(process, command_count)),
            Err(error) => thread::spawn(move || session.shut_down(session.state(), Err(error))),
        };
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

    /// Acts on any frame from the host that does not begin or end a connection.
    pub fn handle(&self, frame: Frame) {
        match frame {
            Frame::StreamOpened(id, task) => self.tasks.start(id, *task),
            Frame::StreamData(..) | Frame::StreamTaken(_) | Frame::StreamClosed(_) => {
                self.streams.receive(frame);
            }
            Frame::OutputTaken => self.state().host.output_taken(),
            _ => {
                if let Some(command) = self.state().commands.last_mut() {
                    command.handle(frame);
                }
            }
        }
    }

    fn start_command(
        &self,
        state: &mut State,
        greeting: &Greeting,
        start: &Start,
    ) -> Result<Process> {
        let applied = system::apply_greeting(greeting);
        // Even after a failure, the host is to hear no more of the command before.
        state.host.switch_to_next_command();
        applied?;

        if state.commands.is_empty() {
            system::enter_disk(&start.disk)?;
            state.volumes.mount_all(&start.volumes)?;
        }
        if let Some(folder) = start.folder() {
            fs::create_dir_all(folder)
                .context(|| format!("cannot make the working folder {folder}"))?;
        }

        let host = state.host.clone();
        let sink = Arc::new(move |frame: &Frame| host.send(frame));
        let command = Command::start(start, &self.children, sink)?;
        state.commands.push(command.controls);
        if let Some(earlier) = state.output.replace(command.output) {
            // Its frames are dropped by now, so this does not wait for the host.
            earlier.drain();
        }
        self.tasks.allow(start);
        Ok(command.process)
    }

    fn answer_greeting(&self, state: &State, greeting: &Greeting, connection: &FrameSender) {
        let host_has_streams = greeting.open_streams.is_some();
        if host_has_streams {
            connection.send(&Frame::HasStreams);
            self.streams.connect(connection.clone());
        }
        let has_terminal = state.commands.last().is_some_and(Controls::has_terminal);
        connection.send(&Frame::Running { has_terminal });
        state.host.reconnect(connection.clone(), host_has_streams);
    }

    /// Shuts the guest down once this process has exited, unless a later command has taken its place.
    fn wait_for(&self, process: Process, command_count: usize) {
        let Some(status) = process.wait() else {
            return;
        };
        let state = self.state();
        if state.commands.len() == command_count {
            self.shut_down(state, Ok(status));
        }
    }

    /// Kills every process, and reports `status` once all output is sent and the filesystem is clean.
    fn shut_down(&self, mut state: MutexGuard<'_, State>, status: Result<u8>) {
        if state.is_ending {
            return;
        }
        state.is_ending = true;
        state.commands.clear();
        let output = state.output.take();
        let volumes = std::mem::take(&mut state.volumes);
        let host = state.host.clone();
        drop(state);

        self.children.kill_all();
        self.tasks.end_all();
        if let Some(output) = output {
            output.drain();
        }

        let cleaned =
            system::leave_disks_clean(&volumes).context(|| "cannot leave the filesystem clean");
        let last_frame = match (status, cleaned) {
            (Ok(status), Ok(())) => Frame::Exit(status),
            (Err(error), _) | (_, Err(error)) => Frame::Failed(error.message),
        };
        host.send(&last_frame);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no thread panics")
    }
}
