//! Runs the user's command in the guest, on pipes or on a terminal.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, Signal};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};
use snapblk_cache::{Context, Result};

use super::connection::HostWriter;
use super::protocol::{Frame, MAX_DATA_BYTES, Start, WindowSize};
use crate::sys;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The exit statuses that a shell gives to a command that it cannot run, and cannot find.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

pub struct Command {
    pub process: Process,
    /// Leads to the thread that writes the command's input, until the input ends.
    input: Option<Sender<Vec<u8>>>,
    /// The master side of the command's terminal.
    terminal: Option<File>,
    output_threads: Vec<JoinHandle<()>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Process {
    Started(Pid),
    FailedToStart { exit_status: u8 },
}

/// Our side of a command's standard input, output and error.
struct Streams {
    input: File,
    terminal: Option<File>,
    output_threads: Vec<JoinHandle<()>>,
}

impl Command {
    /// A program that cannot be run is no error here. It is reported as a shell would report it.
    pub fn start(start: &Start, host: &HostWriter) -> Result<Self> {
        let mut command = build_command(start)?;
        let mut streams = match &start.terminal {
            Some(terminal) => attach_terminal(&mut command, terminal.window, host)?,
            None => attach_pipes(&mut command, host)?,
        };
        let has_terminal = streams.terminal.is_some();

        let process = match sys::lead_session(&mut command, has_terminal).spawn() {
            Ok(child) => Process::Started(Pid::from_child(&child)),
            Err(error) => {
                let program = command.get_program();
                let newline = if has_terminal { "\r\n" } else { "\n" };
                let text =
                    format!("snapblk: cannot run {program:?} in the guest: {error}{newline}");
                // Sending waits until the greeting has been answered, so it needs a thread.
                let thread = forward_output(io::Cursor::new(text), Frame::Errors, host);
                streams.output_threads.push(thread);

                let exit_status = match error.kind() {
                    io::ErrorKind::NotFound => NOT_FOUND,
                    _ => CANNOT_RUN,
                };
                Process::FailedToStart { exit_status }
            }
        };
        Ok(Self {
            process,
            input: Some(forward_input(streams.input, host)),
            terminal: streams.terminal,
            output_threads: streams.output_threads,
        })
    }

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
            Frame::Signal(number) => self.signal(number),
            _ => {}
        }
    }

    fn signal(&self, number: i32) {
        if let Process::Started(pid) = self.process
            && let Some(signal) = Signal::from_named_raw(number)
        {
            // The command may have exited already.
            let _ = rustix::process::kill_process_group(pid, signal);
        }
    }

    /// Waits until all of the command's output has been sent. Call it once every process has ended.
    pub fn drain(self) {
        for thread in self.output_threads {
            // A thread that has panicked has nothing more to send either.
            let _ = thread.join();
        }
    }
}

fn build_command(start: &Start) -> Result<process::Command> {
    let program = match start.command.first() {
        Some(program) => program,
        None if Path::new("/bin/bash").exists() => OsStr::new("/bin/bash"),
        None => OsStr::new("/bin/sh"),
    };
    let mut command = process::Command::new(program);
    command.args(start.command.iter().skip(1));

    command
        .env_clear()
        .env("PATH", DEFAULT_PATH)
        .env("HOME", "/root");
    for variable in &start.env {
        if let Some((name, value)) = variable.split_once('=') {
            command.env(name, value);
        }
    }
    if let Some(terminal) = &start.terminal {
        command.env("TERM", &terminal.kind);
    }

    if let Some(folder) = &start.workdir
        && !folder.is_empty()
    {
        fs::create_dir_all(folder)
            .context(|| format!("cannot make the image's WORKDIR, {folder:?}"))?;
        command.current_dir(folder);
    }
    Ok(command)
}

fn attach_pipes(command: &mut process::Command, host: &HostWriter) -> io::Result<Streams> {
    let (stdin_reader, stdin_writer) = io::pipe()?;
    let (stdout_reader, stdout_writer) = io::pipe()?;
    let (stderr_reader, stderr_writer) = io::pipe()?;
    command
        .stdin(stdin_reader)
        .stdout(stdout_writer)
        .stderr(stderr_writer);

    Ok(Streams {
        input: OwnedFd::from(stdin_writer).into(),
        terminal: None,
        output_threads: vec![
            forward_output(stdout_reader, Frame::Output, host),
            forward_output(stderr_reader, Frame::Errors, host),
        ],
    })
}

fn attach_terminal(
    command: &mut process::Command,
    size: WindowSize,
    host: &HostWriter,
) -> io::Result<Streams> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = File::from(pty::openpt(flags)?);
    pty::unlockpt(&master)?;
    resize(&master, size);

    let peer = pty::ioctl_tiocgptpeer(&master, flags)?;
    command
        .stdin(peer.try_clone()?)
        .stdout(peer.try_clone()?)
        .stderr(peer);

    Ok(Streams {
        input: master.try_clone()?,
        terminal: Some(master.try_clone()?),
        output_threads: vec![forward_output(master, Frame::Output, host)],
    })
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
fn forward_input(mut stdin: File, host: &HostWriter) -> Sender<Vec<u8>> {
    let (sender, receiver) = mpsc::channel::<Vec<u8>>();
    let host = host.clone();
    thread::spawn(move || {
        for bytes in receiver {
            if stdin.write_all(&bytes).is_err() {
                return;
            }
            host.send(&Frame::InputTaken);
        }
    });
    sender
}

/// Starts a thread that sends all of `output` to the host.
fn forward_output(
    mut output: impl Read + Send + 'static,
    to_frame: fn(Vec<u8>) -> Frame,
    host: &HostWriter,
) -> JoinHandle<()> {
    let host = host.clone();
    thread::spawn(move || {
        let mut buffer = vec![0; MAX_DATA_BYTES];
        while let Ok(length) = output.read(&mut buffer)
            && length > 0
        {
            host.send(&to_frame(buffer[..length].to_vec()));
        }
    })
}
