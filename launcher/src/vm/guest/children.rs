//! Starts the guest's processes, and reaps them and every orphan that init inherits.

use std::collections::HashMap;
use std::io;
use std::process::Command;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus};

use super::protocol::{TIMED_OUT, status_of_signal};

#[derive(Clone)]
pub struct Children {
    state: Arc<Mutex<State>>,
    /// Wakes the reaper, which sleeps while there is no child at all.
    spawned: SyncSender<()>,
}

#[derive(Default)]
struct State {
    /// Where to send the exit status of each process that we started.
    waiters: HashMap<Pid, Sender<u8>>,
    is_ending: bool,
}

/// A process that leads its own group.
pub struct Child {
    pub pid: Pid,
    exit_status: Receiver<u8>,
}

impl Children {
    pub fn start_reaper() -> Self {
        let (spawned, wake_ups) = mpsc::sync_channel(1);
        let children = Self {
            state: Arc::default(),
            spawned,
        };
        let reaper = children.clone();
        thread::spawn(move || {
            let peek = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            for () in wake_ups {
                while retry_on_intr(|| rustix::process::waitid(WaitId::All, peek)).is_ok() {
                    reaper.state().reap();
                }
            }
        });
        children
    }

    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        // Children are reaped only under this lock. If this one fails to start, the spawning thread
        // must be the one to reap it.
        let mut state = self.state();
        if state.is_ending {
            return Err(io::Error::other("the VM is stopping"));
        }
        let pid = Pid::from_child(&command.spawn()?);
        let (waiter, exit_status) = mpsc::channel();
        state.waiters.insert(pid, waiter);

        // If the channel is full, the reaper has a wake-up waiting already.
        let _ = self.spawned.try_send(());
        Ok(Child { pid, exit_status })
    }

    /// Kills every process but init, and waits until they have gone. No other can start afterwards.
    pub fn kill_all(&self) {
        let mut state = self.state();
        state.is_ending = true;
        state.reap();
        state.waiters.clear();

        // This is `kill(-1)`, which reaches every process but our own. It fails if there is none.
        let _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
        while retry_on_intr(|| rustix::process::wait(WaitOptions::empty())).is_ok() {}
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no thread panics")
    }
}

impl State {
    /// Reaps the processes that have exited.
    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            if let Some(waiter) = self.waiters.remove(&pid) {
                // Nobody may be waiting any more.
                let _ = waiter.send(exit_status(status));
            }
        }
    }
}

impl Child {
    /// Returns the exit status, or `None` if the guest has shut down first. After the timeout, the
    /// child's whole group is killed.
    pub fn wait(self, timeout: Option<Duration>) -> Option<u8> {
        let timeout = timeout.unwrap_or(Duration::MAX);
        match self.exit_status.recv_timeout(timeout) {
            Ok(status) => Some(status),
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => {
                // The group may have exited just now.
                let _ = rustix::process::kill_process_group(self.pid, Signal::KILL);
                self.exit_status.recv().ok()?;
                Some(TIMED_OUT)
            }
        }
    }
}

fn exit_status(status: WaitStatus) -> u8 {
    if let Some(code) = status.exit_status() {
        return u8::try_from(code).unwrap_or(u8::MAX);
    }
    status.terminating_signal().map_or(0, status_of_signal)
}
