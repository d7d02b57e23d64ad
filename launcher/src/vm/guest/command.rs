//! Runs the user's command in the guest, on pipes or on a terminal.

use std::ffi::OsString;
use std::fs::File;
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

use super::connection::ToHost;
use super::protocol::{Frame, MAX_DATA_BYTES, Start};
use crate::sys;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Command {
    /// Or, if it could not be started, the exit status that a shell would give it.
    pub pid: std::result::Result<Pid, u8>,
    /// Input goes through a thread of its own, so that a command that does not read still gets its signals.
    feed: Option<Sender<Vec<u8>>>,
    terminal: Option<File>,
    pumps: Vec<JoinHandle<()>>,
}

impl Command {
    pub fn start(start: &Start, to_host: &ToHost) -> Result<Self> {
        let shell = [OsString::from(if Path::new("/bin/bash").exists() {
            "/bin/bash"
        } else {
            "/bin/sh"
        })];
        let words = if start.command.is_empty() {
            &shell
        } else {
            &start.command[..]
        };
        let mut command = process::Command::new(&words[0]);
        command
            .args(&words[1..])
            .env_clear()
            .env("PATH", PATH)
            .env("HOME", "/root")
            .envs(
                start
                    .env
                    .iter()
                    .filter_map(|variable| variable.split_once('=')),
            )
            .envs(
                start
                    .terminal
                    .iter()
                    .map(|terminal| ("TERM", &terminal.kind)),
            );
        if let Some(folder) = start.workdir.as_ref().filter(|folder| !folder.is_empty()) {
            std::fs::create_dir_all(folder)
                .context(|| format!("cannot make the image's WORKDIR, {folder:?}"))?;
            command.current_dir(folder);
        }
        let (mut input, mut pumps) = match &start.terminal {
            Some(terminal) => on_terminal(&mut command, terminal.window, to_host)?,
            None => on_pipes(&mut command, to_host)?,
        };
        let terminal = start
            .terminal
            .is_some()
            .then(|| input.try_clone())
            .transpose()?;
        let pid = sys::lead_session(&mut command, terminal.is_some())
            .spawn()
            .map(|child| Pid::from_child(&child));
        let pid = pid.map_err(|error| {
            let ending = if terminal.is_some() { "\r\n" } else { "\n" };
            let text = format!(
                "snapblk: cannot run {:?} in the guest: {error}{ending}",
                words[0]
            );
            pumps.push(pump(io::Cursor::new(text), Frame::Errors, to_host));
            if error.kind() == io::ErrorKind::NotFound {
                127
            } else {
                126
            }
        });
        let ((feed, fed), to_host) = (mpsc::channel::<Vec<u8>>(), to_host.clone());
        thread::spawn(move || {
            fed.iter().try_for_each(|bytes| {
                input
                    .write_all(&bytes)
                    .map(|()| to_host.send(&Frame::InputTaken))
            })
        });
        Ok(Self {
            pid,
            feed: Some(feed),
            terminal,
            pumps,
        })
    }

    pub fn has_terminal(&self) -> bool {
        self.terminal.is_some()
    }

    pub fn obey(&mut self, frame: Frame) {
        match (frame, &self.feed, &self.terminal) {
            (Frame::Input(bytes), Some(feed), _) => _ = feed.send(bytes),
            (Frame::InputEnded, ..) => self.feed = None,
            (Frame::Resize(rows, columns), _, Some(terminal)) => resize(terminal, (rows, columns)),
            (Frame::Signal(number), ..) => {
                if let (Ok(pid), Some(signal)) = (self.pid, Signal::from_named_raw(number)) {
                    let _ = rustix::process::kill_process_group(pid, signal);
                }
            }
            _ => {}
        }
    }

    /// Waits until all its output has been sent. Every process has ended.
    pub fn drain(self) {
        self.pumps.into_iter().for_each(|pump| _ = pump.join());
    }
}

fn on_pipes(
    command: &mut process::Command,
    to_host: &ToHost,
) -> io::Result<(File, Vec<JoinHandle<()>>)> {
    let (input, output, errors) = (io::pipe()?, io::pipe()?, io::pipe()?);
    command.stdin(input.0).stdout(output.1).stderr(errors.1);
    Ok((
        OwnedFd::from(input.1).into(),
        vec![
            pump(output.0, Frame::Output, to_host),
            pump(errors.0, Frame::Errors, to_host),
        ],
    ))
}

fn on_terminal(
    command: &mut process::Command,
    window: (u16, u16),
    to_host: &ToHost,
) -> io::Result<(File, Vec<JoinHandle<()>>)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = File::from(pty::openpt(flags)?);
    pty::unlockpt(&ours)?;
    resize(&ours, window);
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    command
        .stdin(theirs.try_clone()?)
        .stdout(theirs.try_clone()?)
        .stderr(theirs);
    Ok((ours.try_clone()?, vec![pump(ours, Frame::Output, to_host)]))
}

fn resize(terminal: &File, (ws_row, ws_col): (u16, u16)) {
    let _ = termios::tcsetwinsize(
        terminal,
        Winsize {
            ws_row,
            ws_col,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    );
}

fn pump(
    mut from: impl Read + Send + 'static,
    frame: fn(Vec<u8>) -> Frame,
    to_host: &ToHost,
) -> JoinHandle<()> {
    let to_host = to_host.clone();
    thread::spawn(move || {
        let mut bytes = vec![0; MAX_DATA_BYTES];
        while let Ok(length @ 1..) = from.read(&mut bytes) {
            to_host.send(&frame(bytes[..length].to_vec()));
        }
    })
}
