//! A VMM as a child process that cannot outlive us.

use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use snapblk_cache::{Context, Result};

use crate::sys;

const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
const EXIT_POLL_INTERVAL: Duration = Duration::from_micros(500);

/// Dropping this kills the VMM.
pub struct VmmProcess {
    child: Child,
}

impl VmmProcess {
    /// Another thread calls `on_exit` when the VMM exits.
    pub(super) fn spawn(
        mut command: Command,
        on_exit: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        sys::die_with_parent(&mut command, Signal::KILL);
        let child = command
            .spawn()
            .context(|| format!("cannot start {}", command.get_program().display()))?;

        let pid = Pid::from_child(&child);
        thread::spawn(move || {
            // Only `drop` reaps the child, so the ID that it kills is never another process's.
            let peek = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            // This fails if `drop` has reaped the child first, which means that it has exited too.
            let _ = retry_on_intr(|| rustix::process::waitid(WaitId::Pid(pid), peek));
            on_exit();
        });
        Ok(Self { child })
    }

    /// Makes this the first process that a host without memory kills, and kills it after `lifetime`.
    pub(super) fn make_expendable(&self, lifetime: Duration) -> io::Result<()> {
        fs::write(format!("/proc/{}/oom_score_adj", self.child.id()), "1000")?;

        let pidfd = rustix::process::pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())?;
        thread::spawn(move || {
            thread::sleep(lifetime);
            // It may have exited already.
            let _ = rustix::process::pidfd_send_signal(pidfd, Signal::KILL);
        });
        Ok(())
    }
}

impl Drop for VmmProcess {
    fn drop(&mut self) {
        // It may have exited already.
        let _ = self.child.kill();

        // A VMM cannot die while our mount holds one of its requests. So this wait has a limit,
        // after which the caller stops the mount, and that ends the request.
        let killed = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && killed.elapsed() < EXIT_TIMEOUT {
            thread::sleep(EXIT_POLL_INTERVAL);
        }
    }
}
