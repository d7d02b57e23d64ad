//! Runs the user's command in the guest, on pipes or on a terminal.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, Signal, WaitOptions};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};
use snapblk_cache::{Context, Result};

use super::ToHost;
use super::protocol::{Frame, MAX_DATA_BYTES, Start};
use crate::sys;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Returns its exit status as a shell would, once every process in the guest has ended.
pub fn run(start: &Start, window: (u16, u16), from_host: File, to_host: &ToHost) -> Result<u8> {
    let shell = [OsString::from(if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" })];
    let words = if start.command.is_empty() { &shell } else { &start.command[..] };
    let mut command = Command::new(&words[0]);
    command
        .args(&words[1..])
        .env_clear()
        .env("PATH", PATH)
        .env("HOME", "/root")
        .envs(start.env.iter().filter_map(|variable| variable.split_once('=')))
        .envs(start.terminal.iter().map(|kind| ("TERM", kind)));
    if let Some(folder) = start.workdir.as_ref().filter(|folder| !folder.is_empty()) {
        std::fs::create_dir_all(folder).context(|| format!("cannot make the image's WORKDIR, {folder:?}"))?;
        command.current_dir(folder);
    }
    let (input, pumps) = match start.terminal {
        Some(_) => on_terminal(&mut command, window, to_host)?,
        None => on_pipes(&mut command, to_host)?,
    };
    let spawned = sys::lead_session(&mut command, start.terminal.is_some()).spawn();
    // Our copies of its output would keep the pumps from ever seeing the end.
    drop(command);
    let status = match spawned {
        Ok(child) => {
            let (child, to_host) = (Pid::from_child(&child), to_host.clone());
            thread::spawn(move || obey_host(from_host, &to_host, child, input));
            reap_all(child)
        }
        Err(error) => {
            let ending = if start.terminal.is_some() { "\r\n" } else { "\n" };
            to_host.send(&Frame::Errors(
                format!("snapblk: cannot run {:?} in the guest: {error}{ending}", words[0]).into(),
            ));
            if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
        }
    };
    pumps.into_iter().for_each(|pump| _ = pump.join());
    Ok(status)
}

fn on_pipes(command: &mut Command, to_host: &ToHost) -> io::Result<(File, Vec<JoinHandle<()>>)> {
    let (input, output, errors) = (io::pipe()?, io::pipe()?, io::pipe()?);
    command.stdin(input.0).stdout(output.1).stderr(errors.1);
    Ok((
        OwnedFd::from(input.1).into(),
        vec![pump(output.0, Frame::Output, to_host), pump(errors.0, Frame::Errors, to_host)],
    ))
}

fn on_terminal(
    command: &mut Command,
    window: (u16, u16),
    to_host: &ToHost,
) -> io::Result<(File, Vec<JoinHandle<()>>)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = File::from(pty::openpt(flags)?);
    pty::unlockpt(&ours)?;
    resize(&ours, window);
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
    Ok((ours.try_clone()?, vec![pump(ours, Frame::Output, to_host)]))
}

fn resize(terminal: &File, (ws_row, ws_col): (u16, u16)) {
    let _ = termios::tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 });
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

/// Input goes through a thread of its own, so that a command that does not read still gets its signals.
fn obey_host(mut from_host: File, to_host: &ToHost, child: Pid, mut input: File) {
    let terminal = termios::isatty(&input).then(|| input.try_clone().ok()).flatten();
    let ((feed, fed), to_host) = (mpsc::channel::<Vec<u8>>(), to_host.clone());
    thread::spawn(move || {
        fed.iter().try_for_each(|bytes| input.write_all(&bytes).map(|()| to_host.send(&Frame::InputTaken)))
    });
    let mut feed = Some(feed);
    while let Ok(frame) = Frame::read(&mut from_host) {
        match frame {
            Frame::Input(bytes) => feed.iter().for_each(|feed| _ = feed.send(bytes.clone())),
            Frame::InputEnded => feed = None,
            Frame::Resize(rows, columns) => {
                terminal.iter().for_each(|terminal| resize(terminal, (rows, columns)))
            }
            Frame::Signal(number) => {
                _ = Signal::from_named_raw(number)
                    .map(|signal| rustix::process::kill_process_group(child, signal))
            }
            _ => {}
        }
    }
}

/// Init inherits every orphan. When the command ends, whatever it left running is killed.
fn reap_all(command: Pid) -> u8 {
    let mut code = 0;
    while let Ok(Some((pid, status))) =
        rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty()))
    {
        if pid == command {
            code =
                status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).unwrap_or(0);
            // To the kernel, the group of process 1 means every other process. This is the guest's init.
            let _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
        }
    }
    code.try_into().unwrap_or(u8::MAX)
}
