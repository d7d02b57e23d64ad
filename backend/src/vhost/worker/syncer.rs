//! The thread that syncs, so that a slow flush holds up no other request.
//!
//! Waking a thread can cost a tenth of a fast sync, and handing a flush over and back would cost that
//! twice. So when the sync ends and the queue thread is asleep, this thread takes the device itself: it
//! completes the flush, serves what the guest sends next, and runs the next flush without a handover.
//! Any kick meanwhile wakes the queue thread as usual.

use std::io;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::thread;

use super::commands::{CommandSender, DeviceCommand};
use super::device::{Device, Thread};
use crate::disk::Flush;

pub fn spawn(
    flushes: Receiver<Flush>,
    device: Arc<Mutex<Device>>,
    commands: CommandSender,
) -> io::Result<()> {
    thread::Builder::new().name("sync".into()).spawn(move || {
        for flush in flushes {
            let mut next = Some(flush);
            while let Some(flush) = next {
                next = run_flush(flush, &device, &commands);
            }
        }
    })?;
    Ok(())
}

/// Runs a flush and has it completed. Returns the next one, if this thread has started it itself.
fn run_flush(flush: Flush, device: &Mutex<Device>, commands: &CommandSender) -> Option<Flush> {
    let flushed = flush.run();

    let Ok(mut device) = device.try_lock() else {
        commands.send(DeviceCommand::FinishFlush(flushed));
        return None;
    };
    device.finish_flush(flushed);
    device.run(Thread::Syncer)
}
