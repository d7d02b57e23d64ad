//! Keeps the root's fill daemon running, and attached to a disk, for as long as that lacks frames.

use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::host::root::Root;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::fill_protocol::{self, Attach, Farewell, Filling, News};
use snapblk_cache::ipc::socket;
use snapblk_cache::layer::{self, State};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::{Code, Context, Result};

use crate::engine::host::{self, Host};
use crate::sys;

/// How long a daemon has to listen before another is started.
const START_TIMEOUT: Duration = Duration::from_secs(1);
const START_POLL: Duration = Duration::from_micros(500);
/// A daemon that dies as soon as it starts is tried no more often than this.
const LEAST_LIFE: Duration = Duration::from_millis(250);

/// The connection of one thread.
#[derive(Default)]
enum Line {
    #[default]
    Connecting,
    Connected(UnixStream),
    /// The thread is to end.
    Cut,
}

#[derive(Clone)]
pub struct Filler {
    root: Root,
    attach: Attach,
    /// The daemon's end of the workers' socket.
    socket: Arc<UnixDatagram>,
    line: Arc<Mutex<Line>>,
}

impl Filler {
    /// Also returns the workers' end of the socket.
    pub fn new(host: &Host, filling: Filling, prefetch: Prefetch) -> Result<(Self, UnixDatagram)> {
        let (root, attach) = (
            host.root().clone(),
            Attach {
                filling,
                prefetch,
                store: host.store.clone(),
                mirror: host.mirror.clone(),
            },
        );
        // A plain datagram socket would let a worker send to any address.
        let pair = rustix::net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        let [daemons, workers] = <[_; 2]>::from(pair).map(UnixDatagram::from);
        Ok((
            Self {
                root,
                attach,
                socket: daemons.into(),
                line: Arc::default(),
            },
            workers,
        ))
    }

    /// Has these layers filled, in place of any before them.
    pub fn fill(&mut self, layers: Vec<LayerId>) {
        let old = std::mem::take(&mut self.line);
        if let Ok(Line::Connected(stream)) = old
            .lock()
            .map(|mut line| std::mem::replace(&mut *line, Line::Cut))
        {
            let _ = stream.shutdown(Shutdown::Both);
        }
        let filler = self.clone();
        if !layers.is_empty() {
            thread::spawn(move || filler.keep_attached(&layers));
        }
    }

    fn keep_attached(&self, layers: &[LayerId]) {
        while layers
            .iter()
            .any(|&id| layer::state(&self.root, id) != State::Sealed)
        {
            let started = Instant::now();
            match self.attach_once() {
                Ok(true) => return,
                Ok(false) => {}
                // Its workers say so, in the log and to `inspect`, if they come to wait.
                Err(error) => _ = fill_protocol::send(&self.socket, &News::Stuck(error.message)),
            }
            thread::sleep(LEAST_LIFE.saturating_sub(started.elapsed()));
        }
    }

    /// Returns false if the daemon has died, and true if there is no more need of it.
    fn attach_once(&self) -> Result<bool> {
        let channel = Channel(connect_or_start(&self.root)?);
        match self.line.lock().as_deref_mut() {
            Ok(Line::Cut) | Err(_) => return Ok(true),
            Ok(line) => *line = Line::Connected(channel.0.try_clone()?),
        }
        let farewell = channel
            .send_with(&self.attach, &[self.socket.as_fd()])
            .and_then(|()| channel.receive::<Farewell>());
        let _ = channel.0.shutdown(Shutdown::Both);
        Ok(matches!(farewell, Ok(Some(Farewell::Complete)))
            || self
                .line
                .lock()
                .is_ok_and(|line| matches!(*line, Line::Cut)))
    }
}

fn connect_or_start(root: &Root) -> Result<UnixStream> {
    let path = root.daemon_socket();
    let connect =
        || socket::connect(&path).context(|| format!("cannot connect to {}", path.display()));
    if let Some(stream) = connect()? {
        return Ok(stream);
    }
    let mut command = Command::new(host::sibling("snapblk-snapshotter")?);
    // It outlives us, so it must hold neither our folder nor our output, for whose end someone may wait.
    command
        .arg("daemon")
        .arg("--root")
        .arg(root.path())
        .current_dir("/")
        .env_remove("NOTIFY_SOCKET");
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut child = sys::lead_session(&mut command, false)
        .spawn()
        .context(|| "cannot start the fill daemon")?;
    thread::spawn(move || child.wait());
    let started = Instant::now();
    while started.elapsed() < START_TIMEOUT {
        thread::sleep(START_POLL);
        if let Some(stream) = connect()? {
            return Ok(stream);
        }
    }
    let remedy = format!(
        "run \"snapblk-snapshotter daemon --root {}\" to see why",
        root.path().display()
    );
    Err(Code::Failed.error(format!("the fill daemon does not start; {remedy}")))
}
