//! What the threads that serve a mounted file tell the mount's main loop.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use crate::disk::driver::Loaded;
use crate::io::Waker;

#[derive(Debug)]
pub enum Notice {
    /// The answer to a load.
    Loaded(Loaded),
    /// Requests are being held for this reason, or no longer.
    Stalled(Option<String>),
    /// The mount is gone, and nobody has the file open.
    Unmounted,
}

/// Returns the two ends of a new channel of notices.
pub fn channel() -> io::Result<(NoticeSender, NoticeReceiver)> {
    let (sender, receiver) = mpsc::channel();
    let waker = Arc::new(Waker::new()?);
    let sender = NoticeSender {
        notices: sender,
        waker: Arc::clone(&waker),
    };
    let receiver = NoticeReceiver {
        notices: receiver,
        waker,
    };
    Ok((sender, receiver))
}

#[derive(Clone)]
pub struct NoticeSender {
    notices: Sender<Notice>,
    waker: Arc<Waker>,
}

impl NoticeSender {
    pub fn send(&self, notice: Notice) {
        // A mount that has ended needs no notices.
        let _ = self.notices.send(notice);
        self.waker.wake();
    }
}

/// Its descriptor becomes readable when there are notices.
pub struct NoticeReceiver {
    notices: Receiver<Notice>,
    waker: Arc<Waker>,
}

impl NoticeReceiver {
    /// Takes the notices that have arrived, without waiting.
    pub fn take_all(&self) -> Vec<Notice> {
        // This goes first, so that a notice which comes too late for this call wakes the loop again.
        self.waker.acknowledge();
        self.notices.try_iter().collect()
    }
}

impl AsFd for NoticeReceiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.waker.as_fd()
    }
}
