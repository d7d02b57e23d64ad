//! What the threads of a `run` tell its supervisor.

use std::sync::mpsc::{self, Receiver, Sender};

use snapblk_cache::ipc::channel::Channel;

use super::request::Request;
use crate::vm::guest::protocol::Frame;

pub enum Event {
    /// The guest's init has been reached, and is about to be told what to run.
    GuestConnected,
    CommandRunning,
    CommandExited(u8),
    /// The guest's init has failed, for this reason.
    GuestFailed(String),
    /// The VMM or the backend has exited, or the guest has broken the protocol.
    VmLost,
    /// This process has received a signal.
    Signal(i32),
    /// The console has a frame for the guest.
    ConsoleInput(Frame),
    /// No more of the command's output is waiting to be written.
    OutputFlushed,
    /// Another command has a request, and waits for the answer on `client`.
    Request {
        request: Request,
        client: Channel,
    },
}

#[derive(Clone)]
pub struct EventSender {
    sender: Sender<Event>,
}

pub fn channel() -> (EventSender, Receiver<Event>) {
    let (sender, receiver) = mpsc::channel();
    (EventSender { sender }, receiver)
}

impl EventSender {
    pub fn send(&self, event: Event) {
        // This fails only once the supervisor has finished, and then the process is about to exit.
        let _ = self.sender.send(event);
    }
}
