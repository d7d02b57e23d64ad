//! Gives a VM that is being resumed the link to itself, until its guest runs.
//!
//! A resume needs a small part of its memory and its disk. If the rest were fetched from the start, it
//! would compete with that part for the link and the CPU.

use std::os::unix::net::UnixDatagram;

use snapblk_cache::Result;
use snapblk_cache::catalog::{Part, Record};
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::ipc::fill_protocol::Filling;
use snapblk_cache::layer::hints::RecordPart;
use snapblk_cache::layer::{self, State};

use super::filler::Filler;
use crate::engine::host::Host;

/// While this lasts, the fill daemon fetches only what is hinted or asked for of a VM's layers.
pub struct HeadStart {
    /// Each comes with the socket that a worker would have, which must stay open.
    fillers: Vec<(Filler, UnixDatagram)>,
}

impl HeadStart {
    /// Also starts on the hints, before any server has the disk or its memory.
    pub fn begin(host: &Host, disk: &Record, prefetch: Option<Prefetch>) -> Result<Self> {
        let mut head_start = Self {
            fillers: Vec::new(),
        };
        if prefetch.unwrap_or(host.config.cache.prefetch) == Prefetch::None {
            return Ok(head_start);
        }
        let Some(vm) = &disk.vm else {
            return Ok(head_start);
        };

        let parts = [
            (Part::Memory, &vm.memory.layers[..]),
            (Part::Disk, disk.fixed_layers()),
        ];
        for (part, layers) in parts {
            let is_incomplete = |&id| layer::state(host.root(), id) == State::Incomplete;
            if !layers.iter().any(is_incomplete) {
                continue;
            }
            let hinted = disk.parent.map(|snapshot| RecordPart(snapshot, part));
            let filling = Filling::Frozen(layers.to_vec(), hinted);
            let (mut filler, worker_end) = Filler::for_resume(host, filling)?;
            filler.fill(layers.to_vec());
            head_start.fillers.push((filler, worker_end));
        }
        Ok(head_start)
    }

    /// Lets the daemon fetch the rest.
    pub fn end(&self) {
        for (filler, _) in &self.fillers {
            filler.cancel_thread();
        }
    }
}

impl Drop for HeadStart {
    fn drop(&mut self) {
        self.end();
    }
}
