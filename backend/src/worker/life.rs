//! The life of a worker's main thread: it greets the keeper, starts a device, and gives that its loads.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustix::process::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use snapblk_cache::catalog::Limits;
use snapblk_cache::ipc::channel::Channel;

use snapblk_cache::{Code, Error, Result};

use super::confine;
use super::notices::Notices;
use super::protocol::{Command, Notice};
use crate::Options;
use crate::disk::driver::{Confirmation, LoadTarget, Loader};
use crate::disk::{Blueprint, Scope};
use crate::metrics::Meters;

const GREETING_RETRIES: u32 = 5;
const GREETING_RETRY_DELAY: Duration = Duration::from_millis(10);
/// How many of the first command's descriptors follow the writer lock.
const DESCRIPTORS_AFTER_LOCK: usize = 4;

/// A front end in a worker, before it has a stack.
pub trait FrontEnd {
    type Device: LoadTarget;

    /// Starts the device's threads. Another worker may still be serving, so it takes no request yet.
    fn start(self, startup: Startup, stack: Blueprint, limits: Limits)
    -> Result<Arc<Self::Device>>;

    /// Lets the device take requests, now that it has its stack and is the only one.
    fn begin(device: &Arc<Self::Device>) -> Result<()>;
}

/// What every worker gets with its first command.
pub struct Startup {
    pub options: Options,
    pub meters: Meters,
    pub daemon: UnixDatagram,
    pub notices: Notices,
}

/// Takes every system call that serving does not need. A front end calls this once its device is set
/// up, and before that reads anything from a guest.
pub fn confine_calls(options: &Options, notices: &Notices) -> Result<()> {
    if !options.confined {
        return Ok(());
    }
    notices.check_confined("seccomp", confine::drop_calls())
}

/// Both directions of the channel to the keeper.
pub struct KeeperChannel {
    commands: Channel,
    pub notices: Notices,
}

impl KeeperChannel {
    /// Greets the keeper on our standard input.
    ///
    /// This tries several times, since a keeper of the first release closes a new connection if its
    /// worker exits without a greeting.
    pub fn greet() -> io::Result<Self> {
        for _ in 0..GREETING_RETRIES {
            if let Ok(keeper) = Self::try_to_greet() {
                return Ok(keeper);
            }
            std::thread::sleep(GREETING_RETRY_DELAY);
        }
        Self::try_to_greet()
    }

    /// Returns the next command and its descriptors, or `None` once the keeper has gone.
    pub fn receive(&self) -> io::Result<Option<(Command, Vec<File>)>> {
        self.commands.receive_with()
    }

    /// Takes the descriptors of the first command, and gives up every path. Returns the two
    /// descriptors that are the front end's own.
    pub fn start_up(&self, options: Options, mut files: Vec<File>) -> Result<(Startup, [File; 2])> {
        let after_lock = files.split_off(files.len().saturating_sub(DESCRIPTORS_AFTER_LOCK));
        // The other threads may still be in a write or a sync when this one has ended. So the writer
        // lock is left for the kernel to close, which it does once the last of them is gone.
        std::mem::forget(files);
        let Ok([connection, inflight, meters, daemon]) = <[File; _]>::try_from(after_lock) else {
            return Err(out_of_turn());
        };

        if options.confined {
            let result = confine::drop_paths();
            self.notices.check_confined("Landlock", result)?;
        }
        let startup = Startup {
            options,
            meters: Meters::map(&meters)?,
            daemon: OwnedFd::from(daemon).into(),
            notices: self.notices.clone(),
        };
        Ok((startup, [connection, inflight]))
    }

    /// Starts a front end, and follows the keeper's commands until it has gone.
    pub fn serve<F: FrontEnd>(
        &self,
        front_end: F,
        startup: Startup,
        mut loader: Loader,
    ) -> Result<()> {
        let (device, first_load) = self.start_device(front_end, startup, &mut loader)?;
        F::begin(&device)?;
        let loaded = Confirmation::start(first_load, &*device).wait();
        self.notices.send(&Notice::Loaded(loaded));

        while let Some((command, files)) = self.receive()? {
            match command {
                Command::Load(load) => {
                    let loaded = loader.load(&*device, &load, files).wait();
                    self.notices.send(&Notice::Loaded(loaded));
                }
                Command::Flush => sync_everything(&*device),
                _ => return Err(out_of_turn()),
            }
        }
        Ok(())
    }

    fn try_to_greet() -> io::Result<Self> {
        let commands = Channel::from_stdin()?;
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;

        // A terminal or a service manager signals the whole group, and only the keeper may act on that.
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            let ignored = Arc::new(AtomicBool::new(false));
            signal_hook::flag::register(signal, ignored)?;
        }

        let notices = Notices::greet(Channel(commands.0.try_clone()?))?;
        Ok(Self { commands, notices })
    }

    /// Returns a device that has the keeper's first load, and the number of that load.
    fn start_device<F: FrontEnd>(
        &self,
        front_end: F,
        startup: Startup,
        loader: &mut Loader,
    ) -> Result<(Arc<F::Device>, u64)> {
        match self.receive()? {
            Some((Command::Load(load), files)) => {
                let stack = loader.prepare(&load, files)?;
                let device = front_end.start(startup, stack, load.limits)?;
                Ok((device, load.number))
            }
            Some((Command::Prepare { size_bytes, layers }, files)) => {
                loader.preload(&layers, files)?;
                let empty_stack = Blueprint {
                    size_bytes,
                    map: Arc::default(),
                    members: Vec::new(),
                    pauses_writes: false,
                };
                let device = front_end.start(startup, empty_stack, Limits::default())?;
                self.notices.send(&Notice::Prepared);

                let first_load = self.take_over(loader, &*device)?;
                Ok((device, first_load))
            }
            _ => Err(out_of_turn()),
        }
    }

    /// Waits for the load that says that the other worker is dead, and swaps it in. Returns its number.
    fn take_over(&self, loader: &mut Loader, device: &impl LoadTarget) -> Result<u64> {
        let Some((Command::Load(load), files)) = self.receive()? else {
            return Err(out_of_turn());
        };
        let stack = loader.prepare(&load, files)?;
        device.swap(stack, load.limits);
        self.notices.send(&Notice::TookOver);
        Ok(load.number)
    }
}

/// Returns once every completed write is durable, or the sync has failed.
fn sync_everything(device: &impl LoadTarget) {
    let (reply, outcome) = mpsc::channel();
    device.request_flush(Scope::Everything, reply);
    // A failure is logged and latched where it happens.
    let _ = outcome.recv();
}

pub fn out_of_turn() -> Error {
    Code::Failed.error("the keeper sent a command out of turn")
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use snapblk_cache::host::lock::Lock;

    use super::*;

    #[test]
    fn the_writer_lock_is_still_held_when_the_main_thread_has_dropped_everything() {
        let folder = tempfile::tempdir().unwrap();
        let lock_path = folder.path().join("lock");
        let writer_lock = Lock::wait(&lock_path).unwrap();
        let mut files = vec![File::from(
            writer_lock.as_fd().try_clone_to_owned().unwrap(),
        )];
        files.extend([(); DESCRIPTORS_AFTER_LOCK].map(|()| Meters::create().unwrap()));
        drop(writer_lock);

        let (_keepers_end, workers_end) = UnixStream::pair().unwrap();
        let keeper = KeeperChannel {
            notices: Notices::greet(Channel(workers_end.try_clone().unwrap())).unwrap(),
            commands: Channel(workers_end),
        };
        let options = Options {
            confined: false,
            ..Options::default()
        };
        drop(keeper.start_up(options, files).unwrap());
        assert!(Lock::try_take(&lock_path).unwrap().is_none());
    }
}
