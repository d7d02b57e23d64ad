//! Wakes a mount's second FUSE thread, but only for a request that arrives while the first runs a sync.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::fuse::connection::KernelConnection;

pub struct Standby {
    /// It has the connection only while that is being watched, so other requests pay nothing for it.
    epoll: OwnedFd,
    connection: OwnedFd,
}

impl Standby {
    pub fn new(connection: &KernelConnection) -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            connection: connection.as_fd().try_clone_to_owned()?,
        })
    }

    /// Runs `sync`. If a request arrives meanwhile, the thread in [`Self::wait`] wakes up.
    ///
    /// The caller must try to take the intake afterwards, since this may also have ended the watch of a
    /// sync that the other thread has just begun.
    pub fn watch_during(&self, sync: impl FnOnce()) {
        // EEXIST means that the other thread has yet to end its watch. After any other error, requests
        // wait for the sync.
        let key = EventData::new_u64(0);
        let _ = epoll::add(&self.epoll, &self.connection, key, EventFlags::IN);
        sync();
        // This fails with ENOENT if the other thread has ended the watch.
        let _ = epoll::delete(&self.epoll, &self.connection);
    }

    pub fn wait(&self) {
        // A wait that fails only wakes us early.
        let _ = epoll::wait(&self.epoll, &mut [MaybeUninit::uninit()], None);
    }
}
