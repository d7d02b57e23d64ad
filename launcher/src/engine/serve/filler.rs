//! Keeps the root's fill daemon running, and attached to a server, while that lacks frames.

use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::host::root::Root;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::fill_protocol::{self, Attach, FillEnd, Filling, FrameReply, FrameRequest};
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
/// How often a server that is attached looks for layers that have lost frames.
const CHECK_PERIOD: Duration = Duration::from_secs(1);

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

/// Why a wait has ended.
enum Outcome {
    /// Other layers may be incomplete now, or this thread was cancelled.
    Changed,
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
        while !self.is_cancelled() {
            let started = Instant::now();
            let incomplete = self.incomplete(layers);
            let waited = if incomplete.is_empty() {
                self.wait_for_miss(layers)
            } else {
                self.attach_and_wait(layers, &incomplete)
            };
            match waited {
                Ok(Outcome::Changed) if incomplete.is_empty() => continue,
                Ok(Outcome::Changed) => {}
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

    fn incomplete(&self, layers: &[LayerId]) -> Vec<LayerId> {
        let mut incomplete = layers.to_vec();
        incomplete.retain(|&id| layer::state(&self.root, id) != State::Sealed);
        incomplete
    }

    /// Sleeps until a worker asks for a frame. Complete layers need no daemon until frames are evicted from them.
    fn wait_for_miss(&self, layers: &[LayerId]) -> Result<Outcome> {
        let (handle, cancellation) = UnixStream::pair()?;
        if !self.set_handle(handle) {
            return Ok(Outcome::Changed);
        }
        let events = wait_for_events(&[cancellation.as_fd(), self.daemon_end.as_fd()], None)?;

        if events.contains(PollFlags::HUP) {
            // Either this thread has been cancelled, or the server has closed its end.
            self.cancel_thread();
        } else if self.incomplete(layers).is_empty() {
            // A request that is left over from the fill would keep waking us.
            fill_protocol::receive::<FrameRequest>(&self.daemon_end).for_each(drop);
        }
        Ok(Outcome::Changed)
    }

    /// Hands the daemon its end of the workers' socket, and waits until the connection ends.
    fn attach_and_wait(&self, layers: &[LayerId], incomplete: &[LayerId]) -> Result<Outcome> {
        let stream = connect_or_start(&self.root)?;
        if !self.set_handle(stream.try_clone()?) {
            return Ok(Outcome::Changed);
        }

        let channel = Channel(stream);
        let sent = channel.send_with(&self.request, &[self.daemon_end.as_fd()]);
        let has_changed = sent.is_ok() && self.wait_for_change(&channel, layers, incomplete);
        // Dropping the channel would not end the connection, since `connection` has a handle too.
        let _ = channel.0.shutdown(Shutdown::Both);

        if has_changed || self.is_cancelled() {
            Ok(Outcome::Changed)
        } else {
            Ok(Outcome::DaemonDied)
        }
    }

    /// Returns false if the daemon has hung up without a word.
    ///
    /// A daemon of the first release fills only the layers that were incomplete when we attached. So this also
    /// returns once another has lost frames.
    fn wait_for_change(&self, channel: &Channel, layers: &[LayerId], known: &[LayerId]) -> bool {
        while let Ok(events) = wait_for_events(&[channel.as_fd()], Some(CHECK_PERIOD))
            && events.is_empty()
        {
            if self.incomplete(layers).iter().any(|id| !known.contains(id)) {
                return true;
            }
        }
        matches!(channel.receive(), Ok(Some(FillEnd::Complete)))
    }

    /// Leaves the handle by which to interrupt this thread. Returns false if it has been cancelled already.
    fn set_handle(&self, handle: UnixStream) -> bool {
        let mut connection = self.connection();
        if matches!(*connection, Connection::Cancelled) {
            return false;
        }
        *connection = Connection::Connected(handle);
        true
    }

    fn is_cancelled(&self) -> bool {
        matches!(*self.connection(), Connection::Cancelled)
    }

    fn connection(&self) -> MutexGuard<'_, Connection> {
        self.connection.lock().expect("no holder panics")
    }
}

/// Waits until any of the sockets is readable or closed, and returns the events of all of them together.
fn wait_for_events(sockets: &[BorrowedFd<'_>], timeout: Option<Duration>) -> Result<PollFlags> {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let mut polled = Vec::new();
    for &socket in sockets {
        polled.push(PollFd::from_borrowed_fd(socket, PollFlags::IN));
    }
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, timeout.as_ref()))?;
    Ok(polled.iter().map(PollFd::revents).collect())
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
