//! A VMM as a child process that cannot outlive us.

use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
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
