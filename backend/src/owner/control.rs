//! How a command reaches a disk: through its keeper if it is served, or else by taking its lock.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::{Root, RunFile};
use snapblk_cache::ipc::channel::{Channel, is_hang_up};
use snapblk_cache::ipc::socket;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::{Code, Context, Result};

use crate::metrics::Readings;

/// A killed worker keeps its lock while the kernel winds up its ring or finishes its sync.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);
const LOCK_POLL: Duration = Duration::from_millis(2);
const STATUS_PATIENCE: Duration = Duration::from_secs(10);
const CLIENT_PATIENCE: Duration = Duration::from_secs(5);

/// One request to a keeper, on a connection of its own. Each is answered with a `Result`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Answers with a [`Status`].
    Status,
    /// Answers with a [`Status`] and [`Readings`].
    Readings,
    /// Answers whether the overlay is empty.
    IsUnwritten,
    /// Serve the disk's current record. Answers once every layer below the top one is sealed.
    Reload,
    /// Fails if a VMM is attached. Otherwise lets none attach until the connection ends, and then reloads.
    KeepVacant,
}

/// Takes the request of a command that has connected.
pub(crate) fn hear(stream: UnixStream) -> Option<(Channel, Request)> {
    let _ = stream.set_read_timeout(Some(CLIENT_PATIENCE));
    let client = Channel(stream);
    match client.receive() {
        Ok(request) => request.map(|request| (client, request)),
        Err(error) => client.send(&Result::<()>::Err(error.into())).ok().and(None),
    }
}

/// What a keeper, or a mount, is doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The keeper's process.
    pub pid: u32,
    /// The worker's process, while a VMM is attached.
    pub worker_pid: Option<u32>,
    /// Where it listens, unless it inherited its socket.
    pub socket: Option<String>,
    /// The file that it is mounted on, if it is served that way.
    pub file: Option<String>,
    /// Whether it refuses writes.
    pub read_only: bool,
    /// Whether a VMM is connected, or the file is open.
    pub attached: bool,
    /// How many workers have died or been replaced under a VMM.
    pub worker_restarts: u64,
    /// Why requests are being held, if any are.
    pub stalled: Option<String>,
}

/// A disk, as a command that holds its edit lock finds it.
#[derive(Debug)]
pub enum Access {
    /// A keeper serves it.
    Served(Keeper),
    /// Nobody serves it, and nobody can while this lock is held.
    Stopped(Lock),
}

/// A connection to a keeper, good for one request. Each returns `None` if the keeper exited first.
#[derive(Debug)]
pub struct Keeper(Channel);

/// While this lives, no VMM can attach.
#[derive(Debug)]
pub struct Vacancy(#[expect(dead_code, reason = "closing it is the signal")] Channel);

impl Keeper {
    /// Connects to the disk's keeper, if it has one.
    pub fn connect(root: &Root, disk: RecordId) -> Result<Option<Self>> {
        let path = root.run_file(disk, RunFile::ControlSocket);
        let stream: Option<UnixStream> =
            socket::connect(&path).context(|| format!("cannot connect to {}", path.display()))?;
        Ok(stream.map(|stream| Self(Channel(stream))))
    }

    /// Asks what it is doing.
    pub fn status(self) -> Result<Option<Status>> {
        self.0.0.set_read_timeout(Some(STATUS_PATIENCE))?;
        self.call(&Request::Status)
            .context(|| "the disk's server does not answer")
    }

    /// Asks what it is doing, and what it has done.
    pub fn readings(self) -> Result<Option<(Status, Readings)>> {
        self.0.0.set_read_timeout(Some(STATUS_PATIENCE))?;
        self.call(&Request::Readings)
            .context(|| "the disk's server does not answer")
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
        Ok(self
            .call::<()>(&Request::KeepVacant)?
            .map(|()| Vacancy(self.0)))
    }

    fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<Option<T>> {
        match self.0.send(request) {
            Err(error) if is_hang_up(&error) => return Ok(None),
            other => other?,
        }
        self.0.receive::<Result<T>>()?.transpose()
    }
}

/// Finds the disk's keeper, or takes its writer lock.
pub fn reach(root: &Root, disk: RecordId) -> Result<Access> {
    let started = Instant::now();
    loop {
        if let Some(lock) = Lock::try_take(&root.run_file(disk, RunFile::WriterLock))? {
            return Ok(Access::Stopped(lock));
        }
        if let Some(keeper) = Keeper::connect(root, disk)? {
            return Ok(Access::Served(keeper));
        }
        if started.elapsed() > LOCK_PATIENCE {
            return Err(Code::Busy
                .error("a process that served it is still exiting; try again in a moment"));
        }
        std::thread::sleep(LOCK_POLL);
    }
}

/// Takes the disk's writer lock, or fails, naming the process that serves it.
pub fn lock_stopped(root: &Root, disk: RecordId, remedy: &str) -> Result<Lock> {
    loop {
        match reach(root, disk)? {
            Access::Stopped(lock) => return Ok(lock),
            Access::Served(keeper) => {
                if let Some(Status { pid, .. }) = keeper.status()? {
                    return Err(
                        Code::Busy.error(format!("process {pid} already serves it; {remedy}"))
                    );
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use snapblk_tests::messages::assert_released;

    use super::*;

    #[test]
    fn a_keeper_of_the_first_release_can_still_be_asked() {
        let requests = [
            r#""Status""#,
            r#""Readings""#,
            r#""IsUnwritten""#,
            r#""Reload""#,
            r#""KeepVacant""#,
        ];
        assert_released::<Request>(&requests);
        assert_released::<Result<Status>>(&[
            r#"{"Ok":{"pid":1,"worker_pid":2,"socket":"s","file":null,
            "read_only":false,"attached":true,"worker_restarts":0,"stalled":null}}"#,
        ]);
    }
}
