//! A child process that stays the superuser after its command has become the root's owner.
//!
//! The command sends the first message while it is still the superuser, and that message says what
//! the helper may touch. The later ones come from a less trusted process. When the command has
//! gone, for whatever reason, the helper cleans up and exits.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use rustix::process::{getegid, geteuid};
use serde::Serialize;
use serde::de::DeserializeOwned;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Context, Error, Result};

use super::place::SUDO_USER_VARIABLE;
use crate::engine::host;
use crate::sys;

/// What a helper is for.
#[derive(Clone, Copy, Debug)]
pub enum Task {
    NewFile,
    Mount,
    Jail,
    DriveUpdate,
}

impl Task {
    const ALL: [Self; 4] = [Self::NewFile, Self::Mount, Self::Jail, Self::DriveUpdate];

    /// Its argument on the helper's command line.
    fn name(self) -> &'static str {
        match self {
            Self::NewFile => "new-file",
            Self::Mount => "mount",
            Self::Jail => "jail",
            Self::DriveUpdate => "drive-update",
        }
    }

    pub fn parse(name: &str) -> Result<Self> {
        let task = Self::ALL.into_iter().find(|task| task.name() == name);
        task.ok_or_else(|| Code::Usage.error("a helper has no such task"))
    }
}

/// The command's side. Dropping it waits until the helper has cleaned up.
#[derive(Debug)]
pub struct Helper {
    channel: Channel,
}

impl Helper {
    pub fn start(task: Task) -> Result<Self> {
        let channel = spawn(task)?;
        Ok(Self { channel })
    }

    /// Takes over a helper whose channel is our standard input.
    pub fn from_stdin() -> Result<Self> {
        let channel = Channel::from_stdin()?;
        // A child that inherited the channel would keep the helper from noticing our death.
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        Ok(Self { channel })
    }

    /// See [`call`].
    pub fn call<T: DeserializeOwned>(
        &self,
        request: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(T, Vec<File>)> {
        call(&self.channel, request, descriptors)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        // The helper's end closes when it exits. Either call fails only if it has exited already.
        let _ = self.channel.0.shutdown(Shutdown::Write);
        let _ = io::copy(&mut self.channel.0, &mut io::sink());
    }
}

/// Starts a helper. This starts no thread, since a thread would stay the superuser too.
pub fn spawn(task: Task) -> Result<Channel> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(host::sibling_binary("snapblk")?);
    command
        .args(["helper", task.name()])
        .env_clear()
        .current_dir("/")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    if let Some(caller) = std::env::var_os(SUDO_USER_VARIABLE) {
        command.env(SUDO_USER_VARIABLE, caller);
    }
    // A signal to the command's process group must not keep the helper from cleaning up.
    sys::lead_session(&mut command, false);
    // It exits only shortly before we do, so nobody needs to reap it.
    command.spawn().context(|| "cannot start a helper")?;
    Ok(Channel(ours))
}

/// Sends a request to a helper, and waits for the answer and its descriptors.
pub fn call<T: DeserializeOwned>(
    helper: &Channel,
    request: &impl Serialize,
    descriptors: &[BorrowedFd<'_>],
) -> Result<(T, Vec<File>)> {
    helper
        .send_with(request, descriptors)
        .map_err(|_| has_died())?;
    let (answer, files) = helper.receive_with::<Result<T>>()?.ok_or_else(has_died)?;
    Ok((answer?, files))
}

/// The user and the group that this process is now.
pub fn our_user() -> (u32, u32) {
    (geteuid().as_raw(), getegid().as_raw())
}

fn has_died() -> Error {
    Code::Failed.error("the helper that works as root for this command has died; try again")
}

/// The helper's side of [`call`].
pub fn answer<T: Serialize>(command: &Channel, result: Result<(T, Option<File>)>) -> Result<()> {
    match result {
        Ok((value, file)) => {
            let descriptor = file.as_ref().map(File::as_fd);
            command.send_with(&Result::Ok(value), descriptor.as_slice())?;
        }
        Err(error) => command.send(&Result::<T>::Err(error))?,
    }
    Ok(())
}

/// Takes the one descriptor that a message should have.
pub fn only_file(files: Vec<File>) -> Result<File> {
    match <[File; 1]>::try_from(files) {
        Ok([file]) => Ok(file),
        Err(_) => Err(Code::Failed.error("a helper's message has the wrong number of files")),
    }
}
