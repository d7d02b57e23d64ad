//! What a process that serves others needs of itself.

use std::os::fd::AsRawFd;

use rustix::process::{Resource, Rlimit};

/// The path by which another process of this user opens what we have open.
pub fn path_for_others(open: &impl AsRawFd) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), open.as_raw_fd())
}

/// Has a panic end the process, and allows all the descriptors that it may have.
///
/// A server that has lost a thread would hang its clients, while one that has died is replaced.
pub fn prepare_to_serve() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    allow_all_descriptors();
}

/// Raises the limit on open files as far as this process may.
pub fn allow_all_descriptors() {
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(
        Resource::Nofile,
        Rlimit {
            current: most,
            maximum: most,
        },
    );
}
