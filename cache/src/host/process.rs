//! Sets up this process to serve others.

use std::os::fd::AsRawFd;
use std::path::PathBuf;

use rustix::process::{Resource, Rlimit};

/// The path by which another process of this user can open a file that we have open.
pub fn path_for_others(file: &impl AsRawFd) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

/// The path by which this process can open a file again, even if it has only a path descriptor.
pub fn path_for_us(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Makes a panic in any thread end the process, and raises the limit on open files.
///
/// A server that has lost a thread would hang its clients, while one that has died is replaced.
pub fn prepare_to_serve() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    raise_open_file_limit();
}

/// Raises the limit on open files as far as this process may.
pub fn raise_open_file_limit() {
    let hard_limit = rustix::process::getrlimit(Resource::Nofile).maximum;
    let raised = Rlimit {
        current: hard_limit,
        maximum: hard_limit,
    };
    // The old limit is enough for most work, and an open that exceeds it reports that itself.
    let _ = rustix::process::setrlimit(Resource::Nofile, raised);
}
