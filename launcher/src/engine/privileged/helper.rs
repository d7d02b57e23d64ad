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
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Context, Error, Result};

use crate::engine::host;
use crate::sys;

/// What a helper is for.
#[derive(Clone, Copy, Debug)]
pub enum Task {
    NewFile,
}

impl Task {
    const ALL: [Self; 1] = [Self::NewFile];

    /// Its argument on the helper's command line.
    fn name(self) -> &'static str {
        match self {
            Self::NewFile => "new-file",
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
    /// This starts no thread, since a thread would stay the superuser too.
    pub fn start(task: Task) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(host::sibling_binary("snapblk")?);
        command
            .args(["helper", task.name()])
            .env_clear()
            .current_dir("/")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        // A signal to the command's process group must not keep the helper from cleaning up.
        sys::lead_session(&mut command, false);
        // It exits only as we do, so nobody needs to reap it before that.
        command.spawn().context(|| "cannot start a helper")?;
        Ok(Self {
            channel: Channel(ours),
        })
    }

    /// Sends a request, and waits for the answer and its descriptors.
    pub fn call<T: DeserializeOwned>(
        &self,
        request: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(T, Vec<File>)> {
        self.channel
            .send_with(request, descriptors)
            .map_err(|_| has_died())?;
        let (answer, files) = self
            .channel
            .receive_with::<Result<T>>()?
            .ok_or_else(has_died)?;
        Ok((answer?, files))
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        // The helper's end closes when it exits. Either call fails only if it has exited already.
        let _ = self.channel.0.shutdown(Shutdown::Write);
        let _ = io::copy(&mut self.channel.0, &mut io::sink());
    }
}

fn has_died() -> Error {
    Code::Failed.error("the helper that works as root for this command has died; try again")
}

/// A service manager signals all of a service's processes at once. The helper must outlast that.
pub fn outlast_signals() -> io::Result<()> {
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    Ok(())
}

/// The helper's side of [`Helper::call`].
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
