//! Runs `cp`, which reads and writes the host's files with its caller's rights.
//!
//! The superuser becomes the owner of a root by opening it. So if that is another user, a child with
//! the same command line opens the root, and hands back its connection to the guest.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, ExitCode};

use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Context, Result};

use crate::cli::args::Global;
use crate::cli::global::{next_user, open_host};
use crate::cli::output::Output;
use crate::cli::parse::arguments;
use crate::cli::{human, json};
use crate::vm::run::cp::Copy;

/// This variable is set in the child, whose standard input is a channel to its parent.
const IS_CONNECTOR: &str = "SNAPBLK_CP_CONNECTOR";

pub fn run_cp(global: &Global, copy: &Copy, output: Output) -> Result<ExitCode> {
    let connect = || copy.connect(&open_host(global)?);
    if std::env::var_os(IS_CONNECTOR).is_some() {
        hand_to_parent(connect())?;
        return Ok(ExitCode::SUCCESS);
    }

    let guest = match next_user(global)? {
        None => connect(),
        Some(_) => connect_through_child(),
    };
    let guest = guest.context(|| copy.doing())?;
    let totals = copy.transfer(&guest).context(|| copy.doing())?;
    output.confirm(&totals, json::CopiedFiles::from, human::copied_files);
    Ok(ExitCode::SUCCESS)
}

fn connect_through_child() -> Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut child = Command::new(std::env::current_exe()?)
        .args(arguments())
        .env(IS_CONNECTOR, "1")
        .stdin(OwnedFd::from(theirs))
        .spawn()?;
    let answer = Channel(ours).receive_with::<Result<()>>()?;
    let status = child.wait()?;

    if let Some((result, mut files)) = answer {
        result?;
        if let Some(guest) = files.pop() {
            return Ok(OwnedFd::from(guest).into());
        }
    }
    Err(Code::Failed.error(format!("the process that opens the root died ({status})")))
}

fn hand_to_parent(guest: Result<UnixStream>) -> Result<()> {
    let parent = Channel::from_stdin()?;
    match guest {
        Ok(guest) => parent.send_with(&Result::Ok(()), &[guest.as_fd()])?,
        Err(error) => parent.send(&Result::<()>::Err(error))?,
    }
    Ok(())
}
