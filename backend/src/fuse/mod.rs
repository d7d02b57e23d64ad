//! The second front end: a disk, or a part of a snapshot, as one FUSE file.
//!
//! One process holds the locks and does the I/O. No guest talks to it: the kernel does, and only of offsets and
//! lengths. So there is no worker to confine or to replace.

mod catcher;
mod custody;
mod device;
mod file;
mod point;
mod sys;

use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use snapblk_cache::Result;
use snapblk_cache::catalog::{Catalog, Layered};
use snapblk_cache::model::id::RecordId;

pub use self::catcher::Catcher;
use self::custody::Custody;
use self::device::Device;
use self::file::{Contents, OneFile, Users};
use self::point::Point;
pub use self::point::{detach_dead_mounts, detach_if_dead};
use crate::Options;
use crate::disk::Outcome;
use crate::metrics::Meters;
use crate::owner::control::Status;
use crate::owner::layers::Layers;
use crate::vhost::keeper::Happening;
use crate::vhost::worker::blueprint::Loader;

/// How often a mount that waits for its end looks for users, and for how many looks it waits for its first.
const LOOK_PERIOD: Duration = Duration::from_millis(500);
const FIRST_LOOKS: u32 = 60;

/// What the file holds.
#[derive(Debug)]
pub enum Subject {
    /// A disk.
    Disk(RecordId),
    /// Layers that nobody writes.
    Frozen(Layered),
}

/// What to mount, and how.
#[derive(Debug)]
pub struct Plan {
    /// What.
    pub subject: Subject,
    /// The file to cover, or to make.
    pub path: PathBuf,
    /// The user and group that it is for, if not us.
    pub owner: Option<(u32, u32)>,
    /// Whether to end once nobody has it open.
    pub ends_unused: bool,
    /// How it is served.
    pub options: Options,
    /// The socket on which to ask for frames.
    pub daemon: UnixDatagram,
}

enum Event {
    Stop,
    Client(UnixStream),
    /// The overlays that the load with this number swapped out have been synced.
    Settled(u64, Outcome),
    Unmounted,
}

/// A file that is mounted.
pub struct Mount {
    point: Point,
    device: Arc<Device>,
    users: Arc<Users>,
    meters: Meters,
    started: Instant,
    is_read_only: bool,
    ends_unused: bool,
    events: (Sender<Event>, Receiver<Event>),
    loader: Loader,
    layers: Layers,
    custody: Option<Custody>,
}

impl Mount {
    /// Locks and recovers what is to be mounted, and mounts it.
    pub fn open(catalog: Catalog, plan: Plan) -> Result<Self> {
        let Plan {
            subject,
            path,
            owner,
            ends_unused,
            mut options,
            daemon,
        } = plan;
        snapblk_cache::host::process::prepare_to_serve();
        let (events, mut signals) = (mpsc::channel(), Signals::new([SIGTERM, SIGINT, SIGHUP])?);
        let (layers, mut loader, custody) = match subject {
            Subject::Disk(disk) => {
                let (layers, custody) = Custody::take(catalog, disk, events.0.clone())?;
                (layers, Loader::default(), Some(custody))
            }
            Subject::Frozen(part) => (
                Layers::frozen(catalog.root(), &part)?,
                Loader::frozen(),
                None,
            ),
        };
        options.read_only |= custody.is_none();
        let (mut point, meters) = (Point::claim(&path)?, Meters::map(&Meters::create()?)?);
        let device = Device::start(
            loader.prepare_own(&layers)?,
            &options,
            meters.clone(),
            daemon,
        )?;
        custody
            .iter()
            .try_for_each(|custody| custody.limits().map(|limits| device.set_limits(limits)))?;
        let file = OneFile::new(Arc::clone(&device), owner, custody.is_none());
        let (users, for_end, for_signals) =
            (Arc::clone(&file.users), events.0.clone(), events.0.clone());
        point.mount(file, options.read_only, owner.is_some(), move || {
            _ = for_end.send(Event::Unmounted)
        })?;
        std::thread::spawn(move || {
            signals
                .forever()
                .try_for_each(|_| for_signals.send(Event::Stop).ok())
        });
        let (started, is_read_only) = (Instant::now(), options.read_only);
        Ok(Self {
            point,
            device,
            users,
            meters,
            started,
            is_read_only,
            ends_unused,
            events,
            loader,
            layers,
            custody,
        })
    }

    /// The file.
    pub fn path(&self) -> &Path {
        self.point.path()
    }

    /// Its length.
    pub fn size_bytes(&self) -> u64 {
        self.device.size_bytes()
    }

    /// What it counts in.
    pub fn meters(&self) -> &Meters {
        &self.meters
    }

    /// Serves until it is unmounted or told to stop, and nobody has the file open. Everything is durable when this
    /// succeeds. `tell` must not wait for anything that needs the mount.
    pub fn run(mut self, mut tell: impl FnMut(Happening)) -> Result<()> {
        let (mut told, mut is_ending, mut looks_left) = (Vec::new(), false, FIRST_LOOKS);
        tell(Happening::Attached);
        loop {
            if self.layers.filling() != told {
                told = self.layers.filling();
                tell(Happening::Filling(told.clone()));
            }
            // A bind mount, or another namespace's copy, can keep the filesystem alive with nobody using it.
            if is_ending && !self.is_in_use() {
                break;
            }
            if self.layers.take_due_seal()
                && let Err(error) = self.load_and_seal()
            {
                tracing::error!("{error}");
            }
            let looks_for_users = self.ends_unused || is_ending;
            let patience = match self.layers.seal_due() {
                _ if looks_for_users => LOOK_PERIOD,
                Some(due) => due.saturating_duration_since(Instant::now()),
                None => Duration::MAX,
            };
            match self.events.1.recv_timeout(patience) {
                Ok(Event::Stop) if is_ending => break,
                Ok(Event::Stop) => {
                    if self.is_in_use() {
                        tracing::info!(
                            "waiting for the file to be closed; signal again to fail its I/O at once"
                        );
                    }
                    is_ending = true;
                    self.point.detach();
                }
                Ok(Event::Unmounted) => {
                    self.point.note_unmounted();
                    break;
                }
                Ok(Event::Client(stream)) => self.answer_client(stream),
                Ok(Event::Settled(number, outcome)) => self.finish_load(number, outcome),
                Err(_) if !looks_for_users => {}
                Err(_)
                    if self.users.has_had_any.swap(false, Ordering::Relaxed)
                        || self.is_in_use() =>
                {
                    looks_left = 1
                }
                Err(_) if looks_left > 0 => looks_left -= 1,
                // Whoever has just found the file gets one more look's time to open it.
                Err(_) => is_ending |= !self.point.detach(),
            }
            if self.layers.take_sealed_any() {
                tell(Happening::Deepened(self.layers.count()));
            }
        }
        self.device.close();
        tell(Happening::Left);
        self.custody
            .take()
            .map_or(Ok(()), |custody| custody.give_up(&mut self.layers))
    }

    fn is_in_use(&self) -> bool {
        self.users.open.load(Ordering::Relaxed) > 0
    }

    /// What it is doing.
    pub fn status(&self) -> Status {
        Status {
            pid: std::process::id(),
            worker_pid: None,
            socket: None,
            file: Some(self.path().display().to_string()),
            read_only: self.is_read_only,
            attached: self.is_in_use(),
            worker_restarts: 0,
            stalled: self.device.stall(),
        }
    }
}
