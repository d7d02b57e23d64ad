//! A server's connection to its root's heartbeat, which it starts if there is none.

use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Sender;
use std::time::Duration;
use std::{fs, io, thread};

use snapblk_cache::host::identity::uptime;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::heartbeat_protocol::{FromHeartbeat, Join, Present};
use snapblk_cache::ipc::socket::{self, Socket};
use snapblk_cache::model::lease::{Length, Renewal, Uptime};
use snapblk_cache::{Code, Context, Result};

use crate::engine::host::Host;
use crate::engine::snapshotter;

/// A heartbeat that is silent for this much longer than a roll call and a beat may take is frozen.
const MAX_DELAY: Duration = Duration::from_secs(5);

/// What the thread that renews a lease hears.
pub enum News {
    Beat(Result<Renewal>),
    /// The heartbeat has died, or has taken this server for frozen.
    Dropped,
    /// The server needs its lease no more.
    Stop,
}

/// While this lasts, and this process runs, each beat lists it.
pub struct Membership {
    connection: UnixStream,
    socket: SocketFile,
}

/// The file by which servers find one heartbeat.
#[derive(Clone)]
struct SocketFile {
    path: PathBuf,
    inode: Option<u64>,
}

impl Membership {
    /// A thread of its own answers the heartbeat, so that no request to the store can delay an answer.
    pub fn join(host: &Host, length: Length, news: Sender<News>) -> Result<Self> {
        let path = host.root().heartbeat_socket(&host.store);
        let connection = connect_or_start(host, &path).context(|| "cannot reach the heartbeat")?;
        connection.set_read_timeout(Some(length.renewal_period() * 3 / 2 + MAX_DELAY))?;
        let socket = SocketFile {
            inode: inode_of(&path),
            path,
        };

        let channel = Channel(connection.try_clone()?);
        let socket_of_thread = socket.clone();
        thread::Builder::new()
            .name("heartbeat".into())
            .spawn(move || {
                if answer_calls(&channel, &socket_of_thread, length, &news)
                    .is_err_and(|error| is_timeout(&error))
                {
                    socket_of_thread.remove();
                }
                // Whatever has ended the connection, the remedy is a new one.
                let _ = news.send(News::Dropped);
            })?;
        Ok(Self { connection, socket })
    }

    /// Leaves a heartbeat that is of no use, and has the next server that joins start another.
    pub fn retire_heartbeat(&self) {
        self.socket.remove();
        self.leave();
    }

    fn leave(&self) {
        // This fails only if the connection has ended already.
        let _ = self.connection.shutdown(Shutdown::Both);
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.leave();
    }
}

impl SocketFile {
    fn is_replaced(&self) -> bool {
        inode_of(&self.path) != self.inode
    }

    /// If this hits a newer heartbeat after all, its servers only move to yet another.
    fn remove(&self) {
        if !self.is_replaced() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn inode_of(path: &Path) -> Option<u64> {
    Some(fs::metadata(path).ok()?.ino())
}

fn is_timeout(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}

fn answer_calls(
    channel: &Channel,
    socket: &SocketFile,
    length: Length,
    news: &Sender<News>,
) -> io::Result<()> {
    channel.send(&Join { length })?;
    let mut called = Uptime::ZERO;
    let mut has_warned = false;
    while let Some(message) = channel.receive()? {
        let FromHeartbeat::Beat(written) = message else {
            if socket.is_replaced() {
                // Another server has retired this heartbeat, and a root needs only one.
                break;
            }
            called = uptime();
            channel.send(&Present)?;
            continue;
        };
        let renewal = written.map(|written| {
            if !has_warned && let Some(warning) = written.warning {
                tracing::warn!("old beats are piling up in the store: {warning}");
                has_warned = true;
            }
            Renewal {
                member: written.member,
                began: called,
                ended: uptime(),
                is_contested: written.is_contested,
            }
        });
        if news.send(News::Beat(renewal)).is_err() {
            break;
        }
    }
    Ok(())
}

fn connect_or_start(host: &Host, path: &Path) -> Result<UnixStream> {
    if let Some(connection) = socket::connect(path)? {
        return Ok(connection);
    }

    // When a heartbeat dies, all of its servers come here at once.
    let _starting = Lock::wait(&path.with_extension("lock"))?;
    if let Some(connection) = socket::connect(path)? {
        return Ok(connection);
    }
    let listener = Socket::bind(path)?.into_listener()?;
    // A heartbeat ends once it has no server, so it must find us waiting.
    let connection = socket::connect(path)?;
    snapshotter::start_heartbeat(host, listener.as_fd())?;
    connection.ok_or_else(|| Code::Failed.error("its socket has been deleted"))
}
