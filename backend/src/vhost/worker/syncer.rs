//! The thread that syncs, so that a slow flush holds up no other request.
//!
//! Waking a thread can cost a tenth of a fast sync, and handing a flush over and back would cost that
//! twice. So when the sync ends and the queue thread is asleep, this thread takes the device itself: it
//! completes the flush, serves what the guest sends next, and runs the next flush without a handover.
//! Any kick meanwhile wakes the queue thread as usual.

use std::io;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};

use super::device::{Device, Thread};
use super::errand::{Errand, Errands};
use crate::disk::Flush;

pub fn spawn(
    flushes: Receiver<Flush>,
    device: Arc<Mutex<Device>>,
    errands: Errands,
) -> io::Result<()> {
    let work = move || {
        let mut next = None;
        while let Some(flush) = next.take().or_else(|| flushes.recv().ok()) {
            let flushed = flush.run();
            match device.try_lock() {
                Ok(mut device) => {
                    device.finish_flush(flushed);
                    next = device.run(Thread::Syncer);
                }
                Err(_) => errands.send(Errand::Flushed(flushed)),
            }
        }
    };
    std::thread::Builder::new()
        .name("sync".into())
        .spawn(work)
        .map(drop)
}
