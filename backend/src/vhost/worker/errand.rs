//! How other threads get the device's loop to do something, without taking its lock.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use snapblk_cache::catalog::Limits;

use crate::disk::{Blueprint, Flushed, Outcome, Scope, Stack};
use crate::io::Waker;

/// What the loop is asked by threads that do not run it.
pub enum Errand {
    Swap(Box<Blueprint>, Limits, Sender<Stack>),
    /// One at a time.
    Flush(Scope, Sender<Outcome>),
    /// Finish a queue's requests, and tell the front end's ring how far it was read.
    StopQueue(u16, Sender<()>),
    GuestFlushes(bool),
    Flushed(Flushed),
}

/// The way to send errands.
#[derive(Clone)]
pub struct Errands(pub Sender<Errand>, pub Arc<Waker>);

impl Errands {
    pub fn send(&self, errand: Errand) {
        self.0
            .send(errand)
            .expect("the device lives as long as the process");
        self.1.wake();
    }

    /// Sends an errand, and waits for its answer.
    pub fn ask<T>(&self, errand: impl FnOnce(Sender<T>) -> Errand) -> T {
        let (reply, answer) = std::sync::mpsc::channel();
        self.send(errand(reply));
        answer.recv().expect("the device answers every errand")
    }
}
