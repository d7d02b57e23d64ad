//! Runs a user's command in the guest, on pipes or on a terminal.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::fchown;
use std::path::Path;
use std::process;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use rustix::process::Pid;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};
use snapblk_cache::{Code, Result};

use super::children::{Child, Children};
use super::output::{Output, Sink};
use super::protocol::{Frame, Start, WindowSize};
use super::user::{self, User};
use crate::sys;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The exit statuses that a shell gives to a command that it cannot run, and cannot find.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// The parts of a command that has been started. Different threads act on them.
pub struct Command {
    pub controls: Controls,
    pub process: Process,
    pub output: Output,
}

/// What the host can do to a command.
pub struct Controls {
    /// `None` if the command has failed to start.
    group: Option<Pid>,
    /// Leads to the thread that writes the command's input, until the input ends.
    input: Option<Sender<Vec<u8>>>,
    /// The master side of the command's terminal.
    terminal: Option<File>,
}

pub enum Process {
    Started {
        child: Child,
        timeout: Option<Duration>,
    },
    FailedToStart {
        exit_status: u8,
    },
}

impl Command {
    /// A program that cannot be run is no error here. It is reported as a shell would report it.
    pub fn start(start: &Start, children: &Children, sink: Sink) -> Result<Self> {
        let user = user::find(start.user.as_deref().unwrap_or_default())?;
        let mut command = build_command(start, &user)?;

        let output = Output::new(Arc::clone(&sink))?;
        let stdin = match &start.terminal {
            Some(terminal) => attach_terminal(&mut command, terminal.window, &user, &output)?,
            None => attach_pipes(&mut command, &user, &output)?,
        };
        let has_terminal = start.terminal.is_some();
        let mut controls = Controls {
            group: None,
            terminal: has_terminal.then(|| stdin.try_clone()).transpose()?,
            input: Some(forward_input(stdin, sink)?),
        };

        sys::lead_session(&mut command, has_terminal);
        sys::run_as(&mut command, user.id, user.group, &user.groups);
        let process = match children.spawn(&mut command) {
            Ok(child) => {
                controls.group = Some(child.pid);
                let timeout = start.timeout;
                Process::Started { child, timeout }
            }
            Err(error) => {
                let program = command.get_program();
                let newline = if has_terminal { "\r\n" } else { "\n" };
                output.report(format!(
                    "snapblk: cannot run {program:?} in the guest: {error}{newline}"
                ))?;
                let exit_status = match error.kind() {
                    io::ErrorKind::NotFound => NOT_FOUND,
                    _ => CANNOT_RUN,
                };
                Process::FailedToStart { exit_status }
            }
        };
        Ok(Self {
            controls,
            process,
            output,
        })
    }
}

impl Process {
    /// Returns the exit status, or `None` if the guest has shut down first.
    pub fn wait(self) -> Option<u8> {
        match self {
            Self::Started { child, timeout } => child.wait(timeout),
            Self::FailedToStart { exit_status } => Some(exit_status),
        }
    }
}

impl Controls {
    pub fn has_terminal(&self) -> bool {
        self.terminal.is_some()
    }

    /// Acts on a frame from the host.
    pub fn handle(&mut self, frame: Frame) {
        match frame {
            Frame::Input(bytes) => {
                if let Some(input) = &self.input {
                    // If the command has closed its input, the bytes are dropped.
                    let _ = input.send(bytes);
                }
            }
            Frame::InputEnded => self.input = None,
            Frame::Resize(size) => {
                if let Some(terminal) = &self.terminal {
                    resize(terminal, size);
                }
            }
            Frame::Signal(number) => {
                if let Some(group) = self.group {
                    // The command may have exited already.
                    let _ = sys::signal_group(group, number);
                }
            }
            _ => {}
        }
    }
}

fn build_command(start: &Start, user: &User) -> Result<process::Command> {
    let program = match start.command.first() {
        Some(program) => program,
        None if Path::new("/bin/bash").exists() => OsStr::new("/bin/bash"),
        None => OsStr::new("/bin/sh"),
    };
    let mut command = process::Command::new(program);
    command.args(start.command.iter().skip(1));

    let system = rustix::system::uname();
    command
        .env_clear()
        .env("PATH", DEFAULT_PATH)
        .env("HOME", &user.home)
        .env("HOSTNAME", OsStr::from_bytes(system.nodename().to_bytes()));
    if let Some(terminal) = &start.terminal {
        command.env("TERM", &terminal.kind);
    }
    for variable in &start.env {
        if let Some((name, value)) = variable.split_once('=') {
            command.env(name, value);
        }
    }

    if let Some(folder) = start.folder() {
        if !Path::new(folder).is_dir() {
            return Err(Code::NotFound.error(format!(
                "there is no folder {folder} to start in; make it, or give another --workdir"
            )));
        }
        command.current_dir(folder);
    }
    Ok(command)
}

/// Returns our end of the command's input.
fn attach_pipes(command: &mut process::Command, user: &User, output: &Output) -> io::Result<File> {
    let (stdin_reader, stdin_writer) = pipe_for(user)?;
    let (stdout_reader, stdout_writer) = pipe_for(user)?;
    let (stderr_reader, stderr_writer) = pipe_for(user)?;
    command
        .stdin(stdin_reader)
        .stdout(stdout_writer)
        .stderr(stderr_writer);

    output.forward(stdout_reader, Frame::Output)?;
    output.forward(stderr_reader, Frame::Errors)?;
    Ok(stdin_writer)
}

/// Only a pipe's owner can open it again, by a path such as `/dev/stdout`.
fn pipe_for(user: &User) -> io::Result<(File, File)> {
    let (reader, writer) = io::pipe()?;
    fchown(&reader, Some(user.id), None)?;
    Ok((OwnedFd::from(reader).into(), OwnedFd::from(writer).into()))
}

/// Returns the master side of the terminal.
fn attach_terminal(
    command: &mut process::Command,
    size: WindowSize,
    user: &User,
    output: &Output,
) -> io::Result<File> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = File::from(pty::openpt(flags)?);
    pty::unlockpt(&master)?;
    resize(&master, size);

    let peer = pty::ioctl_tiocgptpeer(&master, flags)?;
    fchown(&peer, Some(user.id), None)?;
    command
        .stdin(peer.try_clone()?)
        .stdout(peer.try_clone()?)
        .stderr(peer);

    output.forward(master.try_clone()?, Frame::Output)?;
    Ok(master)
}

fn resize(terminal: &File, size: WindowSize) {
    let size = Winsize {
        ws_row: size.rows,
        ws_col: size.columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // A terminal of the wrong size still works.
    let _ = termios::tcsetwinsize(terminal, size);
}

/// Writes input on a thread of its own, so that a command that does not read still gets signals.
fn forward_input(mut stdin: File, sink: Sink) -> io::Result<Sender<Vec<u8>>> {
    let (sender, receiver) = mpsc::channel::<Vec<u8>>();
    thread::Builder::new().spawn(move || {
        for bytes in receiver {
            if stdin.write_all(&bytes).is_err() {
                return;
            }
            sink(&Frame::InputTaken);
        }
    })?;
    Ok(sender)
}
