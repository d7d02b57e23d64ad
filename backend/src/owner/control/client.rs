//! How a command reaches a disk: through its owner if it is served, or else by taking its lock.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::{Root, RunFile};
use snapblk_cache::ipc::channel::{Channel, is_hang_up};
use snapblk_cache::ipc::socket;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::{Code, Context, Error, Result};

use super::protocol::{MAX_PAUSE, Request, Status};
use crate::CacheMode;
use crate::metrics::Readings;

/// How long to wait for the writer lock of a disk that nobody serves. A killed worker keeps its lock
/// while the kernel tears down its ring or finishes its sync.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
const LOCK_POLL_PERIOD: Duration = Duration::from_millis(2);
const STATUS_TIMEOUT: Duration = Duration::from_secs(10);
const NO_ANSWER: &str = "the disk's server does not answer";

/// A disk, as a command that holds its edit lock finds it.
#[derive(Debug)]
pub enum Access {
    /// A keeper or a mount serves it.
    Served(OwnerConnection),
    /// Nobody serves it, and nobody can while this lock is held.
    Stopped(Lock),
}

/// A connection to the keeper or the mount that serves a disk, good for one request.
///
/// Each request returns `None` if the server exited before it answered.
#[derive(Debug)]
pub struct OwnerConnection {
    channel: Channel,
}

/// While this lives, no VMM can attach.
#[derive(Debug)]
pub struct Vacancy {
    /// Closing this ends the vacancy.
    _channel: Channel,
}

/// A pause of a served disk's writes. They go on at the swap, or when this is dropped.
///
/// Each request is sent by one method and its answer taken by the next, so that the servers of several
/// disks can work at the same time.
#[derive(Debug)]
pub struct WritePause {
    channel: Channel,
}

impl WritePause {
    /// Returns once the disk's writes wait.
    pub fn wait_until_paused(&self) -> Result<()> {
        // A server that runs gives up first, and says why.
        self.channel.0.set_read_timeout(Some(2 * MAX_PAUSE))?;
        self.receive_answer()
    }

    /// Asks the server to swap in the disk's current record, and to let the writes go on there.
    pub fn request_swap(&self) -> Result<()> {
        self.send(&Request::Reload)
    }

    /// Returns once every layer but the top one is sealed. Fails if the pause did not last until the
    /// swap.
    pub fn wait_until_sealed(self) -> Result<()> {
        self.channel.0.set_read_timeout(None)?;
        self.receive_answer()
    }

    fn send(&self, request: &Request) -> Result<()> {
        match self.channel.send(request) {
            // A server that has ended the pause has left its reason to be read.
            Err(error) if is_hang_up(&error) => Ok(()),
            sent => Ok(sent?),
        }
    }

    fn receive_answer(&self) -> Result<()> {
        let answer = self.channel.receive().context(|| NO_ANSWER)?;
        answer.unwrap_or_else(|| Err(server_exited()))
    }
}

/// The error for a command that cannot do without the server that it has found.
pub fn server_exited() -> Error {
    Code::Busy.error("its server has just exited; try again")
}

impl OwnerConnection {
    /// Connects to the disk's server, if it has one.
    pub fn connect(root: &Root, disk: RecordId) -> Result<Option<Self>> {
        Self::connect_to(&root.run_file(disk, RunFile::ControlSocket))
    }

    /// Connects to whichever server listens on this control socket.
    pub fn connect_to(path: &Path) -> Result<Option<Self>> {
        let stream =
            socket::connect(path).context(|| format!("cannot connect to {}", path.display()))?;
        Ok(stream.map(|stream| Self {
            channel: Channel(stream),
        }))
    }

    /// Asks what it is doing.
    pub fn status(self) -> Result<Option<Status>> {
        self.call_with_timeout(&Request::Status)
    }

    /// Asks what it is doing, and what it has done.
    pub fn readings(self) -> Result<Option<(Status, Readings)>> {
        self.call_with_timeout(&Request::Readings)
    }

    /// Asks whether the overlay is empty.
    pub fn is_unwritten(self) -> Result<Option<bool>> {
        self.call(&Request::IsUnwritten)
    }

    /// Has it serve the disk's current record, and waits until every layer but the top one is sealed.
    pub fn reload(self) -> Result<Option<()>> {
        self.call(&Request::Reload)
    }

    /// Keeps VMMs away, or fails if one is attached. The keeper reloads when the vacancy is dropped.
    pub fn keep_vacant(self) -> Result<Option<Vacancy>> {
        let Some(()) = self.call(&Request::KeepVacant)? else {
            return Ok(None);
        };
        Ok(Some(Vacancy {
            _channel: self.channel,
        }))
    }

    /// Asks whether it can pause writes. No keeper, mount or worker of the first release can.
    pub fn can_pause(self) -> Result<Option<bool>> {
        self.channel.0.set_read_timeout(Some(STATUS_TIMEOUT))?;
        let answer = self.exchange(&Request::CanPause).context(|| NO_ANSWER)?;
        // Only a server that does not know the request answers it with an error.
        Ok(answer.map(|answer| answer.unwrap_or(false)))
    }

    /// Has it replace its worker. Check [`Status::can_replace_worker`] first.
    pub fn replace_worker(self) -> Result<Option<()>> {
        self.call(&Request::ReplaceWorker)
    }

    /// Asks it to make writes wait, and does not wait for the answer.
    pub fn request_pause(self) -> Result<WritePause> {
        let pause = WritePause {
            channel: self.channel,
        };
        pause.send(&Request::Pause)?;
        Ok(pause)
    }

    fn call_with_timeout<T: DeserializeOwned>(&self, request: &Request) -> Result<Option<T>> {
        self.channel.0.set_read_timeout(Some(STATUS_TIMEOUT))?;
        self.call(request).context(|| NO_ANSWER)
    }

    fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<Option<T>> {
        self.exchange(request)?.transpose()
    }

    fn exchange<T: DeserializeOwned>(&self, request: &Request) -> io::Result<Option<Result<T>>> {
        match self.channel.send(request) {
            Ok(()) => {}
            Err(error) if is_hang_up(&error) => return Ok(None),
            Err(error) => return Err(error),
        }
        self.channel.receive()
    }
}

/// Returns once the disk's server, if it has one, has every write that has completed, and its users see
/// the disk's size. Only a mount with a writeback cache needs any time for that.
pub fn write_back(root: &Root, disk: RecordId) -> Result<()> {
    let Some(server) = OwnerConnection::connect(root, disk)? else {
        return Ok(());
    };
    let status: Option<Status> = server.call(&Request::Status)?;
    let cache = status.and_then(|status| status.cache);
    if cache == Some(CacheMode::Writeback)
        && let Some(server) = OwnerConnection::connect(root, disk)?
    {
        // A mount that exits meanwhile has lost those writes, or has synced them.
        server.call::<()>(&Request::WriteBack)?;
    }
    Ok(())
}

/// What the disk's server is doing, if it has one.
pub fn status(root: &Root, disk: RecordId) -> Result<Option<Status>> {
    match OwnerConnection::connect(root, disk)? {
        Some(owner) => owner.status(),
        None => Ok(None),
    }
}

/// Finds the disk's server, or takes its writer lock.
pub fn reach(root: &Root, disk: RecordId) -> Result<Access> {
    let started = Instant::now();
    loop {
        if let Some(lock) = Lock::try_take(&root.run_file(disk, RunFile::WriterLock))? {
            return Ok(Access::Stopped(lock));
        }
        if let Some(owner) = OwnerConnection::connect(root, disk)? {
            return Ok(Access::Served(owner));
        }

        if started.elapsed() > LOCK_TIMEOUT {
            let message = "a process that served it is still exiting; try again in a moment";
            return Err(Code::Busy.error(message));
        }
        std::thread::sleep(LOCK_POLL_PERIOD);
    }
}

/// Takes the disk's writer lock, or fails, naming the process that serves it.
pub fn lock_stopped(root: &Root, disk: RecordId, remedy: &str) -> Result<Lock> {
    loop {
        let owner = match reach(root, disk)? {
            Access::Stopped(lock) => return Ok(lock),
            Access::Served(owner) => owner,
        };
        // A server that exits before it answers has left the lock free for the next round.
        if let Some(status) = owner.status()? {
            let message = format!("process {} already serves it; {remedy}", status.pid);
            return Err(Code::Busy.error(message));
        }
    }
}
