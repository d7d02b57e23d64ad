//! The thread beside a disk's server that writes down what the server reports.
//!
//! That may wait for the host's disk or for another process, which the server must never do.

use std::sync::mpsc::Receiver;
use std::time::SystemTime;

use snapblk_backend::owner::ServerEvent;
use snapblk_cache::host::events;
use snapblk_cache::host::root::Root;
use snapblk_cache::layer;
use snapblk_cache::model::event::EventCode;
use snapblk_cache::model::name::Name;

/// Runs until the sender of `reports` is dropped.
pub fn run(root: &Root, disk: &Name, reports: Receiver<ServerEvent>) {
    let record = |code: EventCode, message: &str| events::record(root, code.about(disk, message));
    for report in reports {
        match report {
            ServerEvent::Attached => record(EventCode::Attached, "the disk is in use"),
            ServerEvent::Left => record(EventCode::Detached, "the disk is no longer in use"),
            ServerEvent::Stalled(reason) => record(EventCode::Stalled, &reason),
            ServerEvent::Recovered => record(EventCode::Recovered, "no request is held any more"),
            ServerEvent::WorkerReplaced => {
                record(EventCode::WorkerReplaced, "a new worker serves the disk");
            }
            ServerEvent::RequestsFailed { requests, reason } => {
                let message = format!("{requests} failed: {reason}");
                record(EventCode::RequestFailed, &message);
            }
            ServerEvent::Written(overlay) => {
                layer::note_first_write(root, overlay, SystemTime::now());
            }
            ServerEvent::Filling(_) | ServerEvent::LayerSealed(_) => {}
        }
    }
}
