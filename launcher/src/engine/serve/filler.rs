//! Keeps the root's fill daemon running, and attached to a server, while that lacks frames.

use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::host::root::Root;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::fill_protocol::{self, Attach, FillEnd, Filling, FrameReply};
use snapblk_cache::ipc::socket;
use snapblk_cache::layer::{self, State};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::part::RecordPart;
use snapblk_cache::{Code, Context, Result};

use crate::engine::host::{self, Host};
use crate::sys;

/// How long a new daemon has to start listening before another is started.
const START_TIMEOUT: Duration = Duration::from_secs(1);
const START_POLL_INTERVAL: Duration = Duration::from_micros(500);
/// A daemon that dies as soon as it starts is tried no more often than this.
const MIN_RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// Each call of [`Filler::fill`] starts a thread with a clone of this, and cancels the one before.
#[derive(Clone)]
pub struct Filler {
    root: Root,
    request: Attach,
    /// The daemon's end of the socket on which workers ask for frames.
    daemon_end: Arc<UnixDatagram>,
    /// The latest thread's connection to the daemon.
    connection: Arc<Mutex<Connection>>,
}

#[derive(Default)]
enum Connection {
    #[default]
    Connecting,
    /// A handle by which to interrupt the thread.
    Connected(UnixStream),
    /// The thread is to end.
    Cancelled,
}

/// Why one connection to the daemon has ended.
enum Outcome {
    /// The layers are complete, or this thread was cancelled.
    Done,
    DaemonDied,
}

impl Filler {
    /// Also returns the workers' end of the socket on which they ask for frames.
    pub fn new(host: &Host, filling: Filling, prefetch: Prefetch) -> Result<(Self, UnixDatagram)> {
        // A plain datagram socket would let a worker send to any address.
        let (daemon_end, worker_end) = rustix::net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        // A VM maps its memory as one file, which is made from complete layers.
        let skips_hidden = matches!(filling, Filling::Disk(_));
        let filler = Self {
            root: host.root().clone(),
            request: Attach {
                filling,
                prefetch,
                store: host.store.clone(),
                mirror: host.mirror.clone(),
                is_resuming: false,
                skips_hidden,
            },
            daemon_end: Arc::new(daemon_end.into()),
            connection: Arc::default(),
        };
        Ok((filler, worker_end.into()))
    }

    /// A filler that fetches only hints, and keeps the daemon from starting to fetch its layers whole.
    pub(super) fn for_resume(host: &Host, filling: Filling) -> Result<(Self, UnixDatagram)> {
        let (mut filler, worker_end) = Self::new(host, filling, Prefetch::Hints)?;
        filler.request.is_resuming = true;
        Ok((filler, worker_end))
    }

    /// Has these layers filled, in place of those of any earlier call.
    pub fn fill(&mut self, layers: Vec<LayerId>) {
        self.cancel_thread();
        self.connection = Arc::default();
        if !layers.is_empty() {
            let filler = self.clone();
            thread::spawn(move || filler.keep_attached(&layers));
        }
    }

    pub(super) fn cancel_thread(&self) {
        let previous = std::mem::replace(&mut *self.connection(), Connection::Cancelled);
        if let Connection::Connected(stream) = previous {
            // This fails only if the connection has ended already.
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    fn keep_attached(mut self, layers: &[LayerId]) {
        while !self.are_complete(layers) {
            let started = Instant::now();
            match self.attach_and_wait() {
                Ok(Outcome::Done) => return,
                Ok(Outcome::DaemonDied) => self.spare_daemon_the_record(),
                Err(error) => {
                    // A worker that has to wait for a frame gives this reason in its log and to
                    // `inspect`. If the message is lost, the next attempt sends another.
                    let _ =
                        fill_protocol::send(&self.daemon_end, &FrameReply::Stuck(error.message));
                }
            }
            thread::sleep(MIN_RETRY_INTERVAL.saturating_sub(started.elapsed()));
        }
    }

    /// A daemon of the first release hangs up if the disk's record requires a feature, since it cannot
    /// read that. So such a disk's layers are named to the daemon.
    fn spare_daemon_the_record(&mut self) {
        let Filling::Disk(id) = self.request.filling else {
            return;
        };
        let record = Catalog::open(&self.root).and_then(|catalog| catalog.reload(id));
        if let Ok(disk) = record
            && disk.required_feature().is_some()
        {
            let hinted = disk.parent.map(RecordPart::from);
            self.request.filling = Filling::Frozen(disk.fixed_layers().to_vec(), hinted);
        }
    }

    fn are_complete(&self, layers: &[LayerId]) -> bool {
        layers
            .iter()
            .all(|&id| layer::state(&self.root, id) == State::Sealed)
    }

    /// Hands the daemon its end of the workers' socket, and waits until the connection ends.
    fn attach_and_wait(&self) -> Result<Outcome> {
        let stream = connect_or_start(&self.root)?;
        {
            let mut connection = self.connection();
            if matches!(*connection, Connection::Cancelled) {
                return Ok(Outcome::Done);
            }
            *connection = Connection::Connected(stream.try_clone()?);
        }

        let channel = Channel(stream);
        let sent = channel.send_with(&self.request, &[self.daemon_end.as_fd()]);
        let is_complete = sent.is_ok() && matches!(channel.receive(), Ok(Some(FillEnd::Complete)));
        // Dropping the channel would not end the connection, since `connection` has a handle too.
        let _ = channel.0.shutdown(Shutdown::Both);

        if is_complete || matches!(*self.connection(), Connection::Cancelled) {
            Ok(Outcome::Done)
        } else {
            Ok(Outcome::DaemonDied)
        }
    }

    fn connection(&self) -> MutexGuard<'_, Connection> {
        self.connection.lock().expect("no holder panics")
    }
}

fn connect_or_start(root: &Root) -> Result<UnixStream> {
    let path = root.daemon_socket();
    let connect =
        || socket::connect(&path).context(|| format!("cannot connect to {}", path.display()));
    if let Some(stream) = connect()? {
        return Ok(stream);
    }

    start_daemon(root)?;
    let started = Instant::now();
    while started.elapsed() < START_TIMEOUT {
        thread::sleep(START_POLL_INTERVAL);
        if let Some(stream) = connect()? {
            return Ok(stream);
        }
    }
    Err(Code::Failed.error(format!(
        "the fill daemon does not start; run \"snapblk-snapshotter daemon --root {}\" to see why",
        root.path().display()
    )))
}

fn start_daemon(root: &Root) -> Result<()> {
    let mut command = Command::new(host::sibling_binary("snapblk-snapshotter")?);
    command.arg("daemon").arg("--root").arg(root.path());
    // The daemon outlives us. It must not keep our working folder busy, speak to our service
    // manager, or hold our output open while someone waits for that to end.
    command
        .current_dir("/")
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    sys::lead_session(&mut command, false);

    let mut child = command.spawn().context(|| "cannot start the fill daemon")?;
    // If the daemon exits before we do, this keeps it from staying a zombie.
    thread::spawn(move || child.wait());
    Ok(())
}
