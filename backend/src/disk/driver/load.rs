//! The load, by which an owner gives its device a stack to serve, and the device's answer.
//!
//! These are the only messages that the reload protocol needs. They are plain data with descriptors
//! beside them, so the device may be a thread or a process. Released keepers send them to the
//! installed worker, so their serialized form can only gain optional fields.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender};

use serde::{Deserialize, Serialize};
use snapblk_cache::catalog::Limits;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::{Code, Context, Result};

use crate::disk::{Blueprint, Outcome, Scope};

/// Tells a device to serve this stack. Each layer's descriptors come with it, in order.
#[derive(Debug, Serialize, Deserialize)]
pub struct Load {
    /// The answer repeats this.
    pub number: u64,
    pub size_bytes: u64,
    /// Bottom first.
    pub layers: Vec<(LayerId, LayerKind)>,
    pub limits: Limits,
    #[serde(default)]
    pub writes: Writes,
}

/// What a load means for the guest's writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Writes {
    /// They go on, even if the stack cannot be swapped in.
    #[default]
    Proceed,
    /// They wait. A running device keeps the stack that it has and syncs nothing, so that it answers
    /// at once. The answer then says only that writes wait.
    Wait,
    /// They go on in this stack. If it cannot be swapped in, those that are waiting stay so.
    ProceedOnceSwapped,
}

/// The state of a layer, which decides the descriptors that come with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LayerKind {
    /// Comes with its data and its extent list.
    Sealed,
    /// Comes with its data, its extent list and the map of the frames that have arrived. A sealed layer whose frames may
    /// be evicted is of this kind too.
    Filling,
    /// Comes with its data, its live map and its durable map.
    Overlay {
        /// Whether the owner has seen a sync of it fail.
        failed: bool,
    },
}

/// A device's answer to a [`Load`].
///
/// Success *confirms* the load: its stack is in use, and every overlay below the top one is durable.
#[derive(Debug, Serialize, Deserialize)]
pub struct Loaded {
    pub number: u64,
    pub result: Result<()>,
}

/// A running device, as the thread that takes its loads sees it.
pub trait LoadTarget {
    /// Swaps the stack between two requests, and returns once the new one is in use.
    fn swap(&self, stack: Blueprint, limits: Limits);

    /// Makes writes wait or lets them go on, and returns once that is so.
    fn set_writes_paused(&self, is_paused: bool);

    /// Requests a flush, whose outcome goes to `reply`. Only one may be under way at a time.
    fn request_flush(&self, scope: Scope, reply: Sender<Outcome>);
}

/// The answer to a load, which may still be waiting for a flush.
#[must_use]
pub struct Confirmation {
    number: u64,
    answer: Answer,
}

enum Answer {
    Known(Result<()>),
    /// It is the outcome of this flush of the overlays below the top one.
    AfterFlush(Receiver<Outcome>),
}

impl Confirmation {
    /// Starts to confirm a load whose stack is in use.
    pub fn start(number: u64, device: &impl LoadTarget) -> Self {
        let (reply, flush) = mpsc::channel();
        device.request_flush(Scope::SwappedOut, reply);
        Self {
            number,
            answer: Answer::AfterFlush(flush),
        }
    }

    /// The answer to a load that has swapped no stack in, and so needs no flush.
    pub fn at_once(number: u64, result: Result<()>) -> Self {
        Self {
            number,
            answer: Answer::Known(result),
        }
    }

    /// Waits for the answer.
    pub fn wait(self) -> Loaded {
        let result = match self.answer {
            Answer::AfterFlush(flush) => match flush.recv() {
                Ok(outcome) => flush_result(outcome),
                Err(_) => Err(Code::Failed.error("the disk was closed before it was synced")),
            },
            Answer::Known(result) => result,
        };
        Loaded {
            number: self.number,
            result,
        }
    }

    /// Returns the answer if it is ready. The simulation has only one thread, so it cannot wait.
    #[cfg(test)]
    pub fn poll(&self) -> Option<Loaded> {
        let result = match &self.answer {
            Answer::AfterFlush(flush) => flush_result(flush.try_recv().ok()?),
            Answer::Known(result) => result.clone(),
        };
        Some(Loaded {
            number: self.number,
            result,
        })
    }
}

fn flush_result(outcome: Outcome) -> Result<()> {
    outcome
        .map_err(|error| io::Error::new(error.kind(), error))
        .context(|| "cannot sync the disk")
}
