//! How a worker tells its keeper of its progress, and of its end.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Error, Result};

use super::protocol::{Notice, REVISION, REVISION_VARIABLE, is_permanent};
use crate::disk::driver::Report;

/// A keeper of the first release starts the next worker at once, so one that has failed waits this
/// long before it exits.
const EXIT_DELAY: Duration = Duration::from_millis(50);

/// The errors that mean that the host is short of memory, descriptors or threads.
const SHORTAGES: [i32; 6] = [
    libc::ENOMEM,
    libc::ENOBUFS,
    libc::ENOSPC,
    libc::EAGAIN,
    libc::EMFILE,
    libc::ENFILE,
];

/// The sending half of the channel to the keeper, which several threads share.
#[derive(Clone)]
pub struct Notices {
    channel: Arc<Mutex<Channel>>,
    keeper_is_revision_0: bool,
}

impl Notices {
    /// Sends the first notice.
    pub fn greet(channel: Channel) -> io::Result<Self> {
        let keeper_is_revision_0 = std::env::var_os(REVISION_VARIABLE).is_none();
        let greeting = if keeper_is_revision_0 {
            Notice::Hello
        } else {
            Notice::Revision(REVISION)
        };
        channel.send(&greeting)?;

        Ok(Self {
            channel: Arc::new(Mutex::new(channel)),
            keeper_is_revision_0,
        })
    }

    /// Whether the keeper is of the first release.
    pub fn keeper_is_revision_0(&self) -> bool {
        self.keeper_is_revision_0
    }

    /// Sends a notice, or else exits. A keeper that is still there would wait for the notice for ever,
    /// and this way gets it from the next worker.
    pub fn send(&self, notice: &Notice) {
        let channel = self.channel.lock().expect("a panic ends the process");
        if channel.send(notice).is_err() {
            std::process::exit(1);
        }
    }

    /// Passes on a report of the disk's, if the keeper would understand it.
    pub fn report(&self, report: Report) {
        match report {
            Report::Stalled(reason) => self.send(&Notice::Stalled(reason)),
            _ if self.keeper_is_revision_0 => {}
            Report::Written(overlay) => self.send(&Notice::Written(overlay)),
            Report::Failed { requests, reason } => {
                self.send(&Notice::RequestsFailed { requests, reason });
            }
        }
    }

    /// Takes the result of turning on a means of confinement.
    ///
    /// If the kernel lacks it, the keeper is told, and the worker goes on. If it only failed for now,
    /// that is an error, so that no worker runs unconfined by accident.
    pub fn check_confined(&self, mechanism: &str, result: io::Result<()>) -> Result<()> {
        let Err(error) = result else {
            return Ok(());
        };
        if is_shortage(&error) {
            return Err(Code::Failed.error(format!("cannot turn on {mechanism}: {error}")));
        }

        let warning = format!("workers run without {mechanism}: {error}");
        self.send(&Notice::Unconfined(warning));
        Ok(())
    }

    /// Exits, and has the keeper close the connection, since no worker could serve it.
    pub fn give_up(&self, error: Error) -> ! {
        self.send(&Notice::GaveUp(error));
        std::process::exit(1)
    }

    /// Exits, so that the keeper starts another worker.
    pub fn fail(&self, error: Error) -> ! {
        if !self.keeper_is_revision_0 {
            self.send(&Notice::Failed(error));
        } else if is_permanent(&error) {
            self.give_up(error);
        } else {
            // The only failure that such a keeper can be told of makes it close the connection.
            tracing::error!("the worker cannot go on: {error}");
            std::thread::sleep(EXIT_DELAY);
        }
        std::process::exit(1)
    }
}

/// Whether the host was short of memory, descriptors or threads.
///
/// The libraries wrap the kernel's error in types that do not lead back to it, so only its text is
/// left to go by.
pub fn is_shortage(error: &io::Error) -> bool {
    let text = error.to_string();
    SHORTAGES.into_iter().any(|errno| {
        let shortage = io::Error::from_raw_os_error(errno).to_string();
        text.contains(&shortage)
    })
}
