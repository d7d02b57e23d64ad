//! How a worker tells its keeper of its progress, and of its end.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Error, Result};

use super::protocol::{Notice, REVISION, REVISION_VARIABLE};

/// A keeper of the first release starts the next worker at once, so one that has failed waits before it exits.
const EXIT_DELAY: Duration = Duration::from_millis(50);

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
        channel.send(&if keeper_is_revision_0 {
            Notice::Hello
        } else {
            Notice::Revision(REVISION)
        })?;
        Ok(Self {
            channel: Arc::new(Mutex::new(channel)),
            keeper_is_revision_0,
        })
    }

    /// Whether the keeper is of the first release.
    pub fn keeper_is_revision_0(&self) -> bool {
        self.keeper_is_revision_0
    }

    /// Exits if it cannot. A keeper that is still there would wait for the notice, and gets it from the next worker.
    pub fn send(&self, notice: &Notice) {
        if self
            .channel
            .lock()
            .expect("a panic ends the process")
            .send(notice)
            .is_err()
        {
            std::process::exit(1);
        }
    }

    /// Reports a means of confinement that the kernel lacks. One that it has, and could not apply just now, is an
    /// error, so that no worker runs unconfined by accident.
    pub fn check_confined(&self, mechanism: &str, result: io::Result<()>) -> Result<()> {
        let Err(error) = result else { return Ok(()) };
        if is_shortage(&error) {
            return Err(Code::Failed.error(format!("cannot turn on {mechanism}: {error}")));
        }
        self.send(&Notice::Unconfined(format!(
            "workers run without {mechanism}: {error}"
        )));
        Ok(())
    }

    /// Exits, and has the keeper close the connection, since the VMM has asked for what no worker can do.
    pub fn give_up(&self, error: Error) -> ! {
        self.send(&Notice::GaveUp(error));
        std::process::exit(1)
    }

    /// Exits, so that the keeper starts another worker.
    pub fn fail(&self, error: Error) -> ! {
        if !self.keeper_is_revision_0 {
            self.send(&Notice::Failed(error));
        } else if is_lasting(&error) {
            self.give_up(error);
        } else {
            // The only failure that such a keeper can be told of makes it close the connection.
            tracing::error!("the worker cannot go on: {error}");
            std::thread::sleep(EXIT_DELAY);
        }
        std::process::exit(1)
    }
}

/// Whether every worker will meet this error, until somebody repairs the disk or upgrades snapblk.
pub fn is_lasting(error: &Error) -> bool {
    matches!(error.code, Code::Corrupt | Code::Unsupported)
}

/// Whether the host was short of memory, descriptors or threads.
///
/// The libraries wrap the kernel's error in types that do not lead back to it, so only its text is left to go by.
pub fn is_shortage(error: &io::Error) -> bool {
    let text = error.to_string();
    let shortages = [
        libc::ENOMEM,
        libc::ENOBUFS,
        libc::ENOSPC,
        libc::EAGAIN,
        libc::EMFILE,
        libc::ENFILE,
    ];
    shortages
        .into_iter()
        .any(|errno| text.contains(&io::Error::from_raw_os_error(errno).to_string()))
}
