//! A process that does for a Firecracker what a command cannot, because it must happen after the
//! command has gone. It runs as the root's owner, and works only with the descriptors that it is sent.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use rustix::event::{PollFd, PollFlags};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Context, Result};

use super::firecracker::OwnFirecracker;
use crate::engine::host;
use crate::sys;
use crate::vm::vmm::Api;

/// Each comes with two descriptors. The second is a lock, which the guard holds until it exits.
#[derive(Serialize, Deserialize)]
enum Order {
    /// Let the VM run if the command dies. The first descriptor is a connection to Firecracker.
    Unpause,
    /// Wait until Firecracker has exited. The first descriptor is its pidfd.
    Outlive,
}

/// The guard's answer to its order.
#[derive(Serialize, Deserialize)]
struct Ready;

/// The command's word that it has not died.
#[derive(Serialize, Deserialize)]
struct Dismiss;

/// Lets a VM run again if this process dies before it has dropped this.
pub struct PauseGuard {
    child: Child,
    channel: Channel,
}

impl PauseGuard {
    /// `lock` keeps the next suspend from pausing the VM just before the guard lets it run.
    pub(super) fn start(firecracker: &OwnFirecracker, lock: BorrowedFd<'_>) -> Result<Self> {
        let connection = firecracker.spare_connection.as_fd();
        let (child, channel) = start(&Order::Unpause, [connection, lock])?;
        let guard = Self { child, channel };

        // Until it has answered, a signal to all of our processes could still end it.
        if guard.channel.receive::<Ready>()?.is_none() {
            return Err(Code::Failed.error("the process that guards the pause has died; try again"));
        }
        Ok(guard)
    }
}

impl Drop for PauseGuard {
    fn drop(&mut self) {
        // Neither call can fail unless the guard has exited already.
        let _ = self.channel.send(&Dismiss);
        let _ = self.child.wait();
    }
}

/// Has a lock held for as long as Firecracker lives.
pub(super) fn hold_for_life(firecracker: &OwnFirecracker, lock: BorrowedFd<'_>) -> Result<()> {
    start(&Order::Outlive, [firecracker.pidfd.as_fd(), lock])?;
    Ok(())
}

fn start(order: &Order, descriptors: [BorrowedFd<'_>; 2]) -> Result<(Child, Channel)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(host::sibling_binary("snapblk")?);
    command
        .arg("guard")
        .env_clear()
        .current_dir("/")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    sys::lead_session(&mut command, false);
    let child = command.spawn().context(|| "cannot start a guard")?;

    let channel = Channel(ours);
    channel.send_with(order, &descriptors)?;
    Ok((child, channel))
}

/// The whole life of a guard.
pub fn run() -> Result<()> {
    let command = Channel::from_stdin()?;
    let Some((order, files)) = command.receive_with()? else {
        return Ok(());
    };
    let Ok([firecracker, _lock]) = <[File; 2]>::try_from(files) else {
        return Err(Code::Failed.error("a guard's order has the wrong number of files"));
    };

    sys::outlast_stop_signals()?;
    match order {
        Order::Unpause => {
            command.send(&Ready)?;
            if !matches!(command.receive(), Ok(Some(Dismiss))) {
                Api::connected(OwnedFd::from(firecracker).into()).unpause()?;
            }
        }
        Order::Outlive => {
            let mut exit = [PollFd::new(&firecracker, PollFlags::IN)];
            retry_on_intr(|| rustix::event::poll(&mut exit, None))?;
        }
    }
    Ok(())
}
