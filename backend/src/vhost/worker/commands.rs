//! How other threads get the device's loop to do something, without taking its lock.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use snapblk_cache::catalog::Limits;

use crate::disk::{Blueprint, Flushed, Outcome, Scope, Stack};
use crate::io::Waker;

/// What the loop is asked by threads that do not run it.
pub enum DeviceCommand {
    /// Serve this stack, and reply with the old one.
    Swap {
        stack: Box<Blueprint>,
        limits: Limits,
        reply: Sender<Stack>,
    },
    /// Make writes wait, or let them go on.
    SetWritesPaused { is_paused: bool, reply: Sender<()> },
    /// Flush for the keeper. Only one such flush may be under way at a time.
    Flush {
        scope: Scope,
        reply: Sender<Outcome>,
    },
    /// Finish a queue's requests, and tell the library's ring how far the queue was read.
    StopQueue { index: u16, reply: Sender<()> },
    /// Says whether the guest can ask for flushes.
    SetGuestCanFlush(bool),
    /// Says whether each write must be durable before it completes.
    SetWriteThrough(bool),
    /// The syncer has run a flush, and found the device busy.
    FinishFlush(Flushed),
}

/// Sends commands to the loop, and wakes it.
#[derive(Clone)]
pub struct CommandSender {
    commands: Sender<DeviceCommand>,
    waker: Arc<Waker>,
}

/// Returns the two ends of a new channel of commands.
pub fn channel(waker: Arc<Waker>) -> (CommandSender, Receiver<DeviceCommand>) {
    let (commands, receiver) = mpsc::channel();
    (CommandSender { commands, waker }, receiver)
}

impl CommandSender {
    pub fn send(&self, command: DeviceCommand) {
        self.commands
            .send(command)
            .expect("the device lives as long as the process");
        self.waker.wake();
    }

    /// Sends a command, and waits for its reply.
    pub fn call<T>(&self, command: impl FnOnce(Sender<T>) -> DeviceCommand) -> T {
        let (reply, answer) = mpsc::channel();
        self.send(command(reply));
        answer.recv().expect("the device answers every command")
    }
}
