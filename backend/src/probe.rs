//! Tries the mechanisms that a worker would like to use, for `doctor`.

use std::io;

use crate::io::Waker;

/// Makes a ring as a worker does.
pub fn ring() -> io::Result<()> {
    crate::io::Ring::new(&Waker::new()?, false).map(drop)
}

/// Confines a thread of its own as a worker does.
pub fn landlock() -> io::Result<()> {
    std::thread::spawn(crate::vhost::worker::confine::drop_paths)
        .join()
        .expect("it does not panic")
}
