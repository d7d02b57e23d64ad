//! Tries the kernel features that a worker would like to use, for `doctor`.

use std::{io, thread};

use crate::io::{Ring, Waker};
use crate::worker::confine;

/// Sets up io_uring as a worker does.
pub fn ring() -> io::Result<()> {
    let waker = Waker::new()?;
    Ring::new(&waker, false)?;
    Ok(())
}

/// Applies Landlock as a worker does. That cannot be undone, so it uses a thread of its own.
pub fn landlock() -> io::Result<()> {
    let confined = thread::spawn(confine::drop_paths);
    confined.join().expect("confining a thread does not panic")
}
