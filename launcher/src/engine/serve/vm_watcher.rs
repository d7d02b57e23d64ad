//! The thread beside a disk's server that acts when a VM attaches or leaves.
//!
//! It saves what a boot has read as hints, and pushes a persistent disk. Both can be slow, and so
//! must not run on the server's own thread.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::FileType;
use snapblk_backend::metrics::Meters;
use snapblk_cache::catalog::Entry;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::layer::hints::Hints;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::persistence::Policy;
use snapblk_cache::space::sweep;
use snapblk_cache::{Code, Result};

use super::event::Event;
use super::hints;
use super::push_scheduler::PushScheduler;
use crate::engine::host::HostConfig;
use crate::engine::persist::{self, Streaks};

/// What a VM reads for this long counts as its boot.
const BOOT_TIME: Duration = Duration::from_secs(60);
/// A pipe takes 64 KiB, and must keep room for what the server says as it stops.
const MAX_UNREAD_BYTES: u64 = 32 << 10;

pub enum VmEvent {
    Attached,
    Left {
        reads: Hints,
    },
    /// Another host has taken the disk's lease, so the VM can write no more.
    LeaseLost,
    ServerEnded,
}

pub struct VmWatcher<'a> {
    pub host_config: &'a HostConfig,
    /// The disk, as it was when the server started.
    pub disk: &'a Entry,
    pub meters: Meters,
    /// The push policy, if the disk is persistent.
    pub policy: Option<Policy>,
    pub streaks: Streaks,
    pub is_read_only: bool,
    /// Whether every VM that attaches boots the disk and may write it, so that a VM that was
    /// suspended on the disk can never be resumed.
    pub drops_suspended_vm: bool,
    pub announce: &'a (dyn Fn(&Event<'_>) + Sync),
    pub events: Receiver<VmEvent>,
    pub pushes: PushScheduler,
}

impl VmWatcher<'_> {
    /// Runs until the server has ended.
    pub fn run(mut self) {
        // This is set while a VM boots.
        let mut boot_ends = None;
        // Only the first boot says anything about the snapshot that the disk started from.
        let mut started_from = self.disk.record.parent;

        loop {
            let timeout = time_until_first([boot_ends, self.pushes.next_push()]);
            let event = self.events.recv_timeout(timeout);
            let now = Instant::now();
            match event {
                Ok(VmEvent::Attached) => {
                    if let Err(error) = self.drop_suspended_vm() {
                        tracing::warn!("{error}");
                    }
                    boot_ends = Some(now + BOOT_TIME);
                    self.pushes.vm_attached(now);
                }
                Ok(VmEvent::Left { reads }) => {
                    if boot_ends.is_some() {
                        boot_ends = None;
                        self.save_hints(&reads, started_from.take());
                    }
                    self.streaks.end();
                    self.pushes.vm_left(now);
                }
                Ok(VmEvent::LeaseLost) => self.push_and_reschedule(),
                Err(RecvTimeoutError::Timeout) => {
                    if boot_ends.is_some_and(|end| end <= now) {
                        boot_ends = None;
                        self.save_hints(&self.meters.trail(), started_from.take());
                    } else {
                        self.push_and_reschedule();
                    }
                }
                Ok(VmEvent::ServerEnded) | Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn push_and_reschedule(&mut self) {
        let began = Instant::now();
        let Err(error) = self.push() else {
            self.pushes.push_finished(began, Instant::now());
            return;
        };
        let has_diverged = error.code == Code::Diverged;
        if has_diverged || self.pushes.should_log_failure(began) {
            tracing::error!("{error}");
        }
        if has_diverged {
            // The store has this host's version under another name, so a retry would add nothing.
            self.pushes.push_finished(began, Instant::now());
        } else {
            self.pushes.push_failed(Instant::now());
        }
    }

    fn push(&self) -> Result<()> {
        let policy = self.policy.unwrap_or_default();
        let host = &self.host_config.open()?;
        let pushed = if self.is_read_only {
            persist::push_as_reader(host, self.disk, policy)?
        } else if policy.is_continuous() && self.pushes.is_vm_attached() {
            persist::push_continuously(host, self.disk, policy, &self.streaks)?
        } else {
            persist::push_changes(host, self.disk, policy)?
        };
        if let Some(pushed) = pushed
            && !is_output_piling_up()
        {
            (self.announce)(&Event::Pushed(&pushed));
        }
        Ok(())
    }

    /// Frees the layers of a VM that can no longer be resumed.
    ///
    /// Safety does not depend on this: the disk's own contents keep a stale VM from being resumed.
    fn drop_suspended_vm(&self) -> Result<()> {
        if !self.drops_suspended_vm || self.disk.record.vm.is_none() {
            return Ok(());
        }
        let host = self.host_config.open()?;
        let id = self.disk.record.id;
        let _editing = Lock::edit(host.root(), id)?;
        sweep::drop_vm(&host.catalog, host.catalog.reload(id)?)
    }

    /// Gives the reads of a boot or a resume to the disk, to the snapshot that it started from, and
    /// to any snapshot that was taken meanwhile. Hints only add speed, so failures are ignored.
    fn save_hints(&self, reads: &Hints, started_from: Option<RecordId>) {
        if !hints::is_worth_keeping(reads) {
            return;
        }
        let Ok(host) = self.host_config.open() else {
            return;
        };
        let id = self.disk.record.id;

        // A resume reads other blocks than a boot. So the disk keeps only the hints of a boot, and
        // a snapshot gets those of a resume exactly if it has a suspended VM.
        let was_resumed = !self.drops_suspended_vm && self.disk.record.current_vm().is_some();
        if !was_resumed {
            reads.save(host.root(), id);
        }

        let latest_snapshot = host.catalog.reload(id).ok().and_then(|disk| disk.parent);
        for snapshot in [started_from, latest_snapshot].into_iter().flatten() {
            if let Ok(record) = host.catalog.reload(snapshot)
                && record.vm.is_some() == was_resumed
            {
                hints::offer(&host, reads, snapshot.into());
            }
        }
    }
}

/// Whether nobody seems to read our output. One more line might then block, and hold up every later push.
fn is_output_piling_up() -> bool {
    let output = std::io::stdout();
    let kind = rustix::fs::fstat(&output).map(|stat| FileType::from_raw_mode(stat.st_mode));
    if kind == Ok(FileType::Fifo) {
        return rustix::io::ioctl_fionread(&output).is_ok_and(|unread| unread > MAX_UNREAD_BYTES);
    }
    // A socket stops being writable while most of its buffer is still free.
    let mut writable = [PollFd::new(&output, PollFlags::OUT)];
    rustix::event::poll(&mut writable, Some(&Timespec::default())) == Ok(0)
}

fn time_until_first(deadlines: [Option<Instant>; 2]) -> Duration {
    match deadlines.into_iter().flatten().min() {
        Some(first) => first.saturating_duration_since(Instant::now()),
        None => Duration::MAX,
    }
}
