//! Finds out what a disk's owner has yet to hear of.

use std::time::{Duration, Instant};

use snapblk_cache::model::id::LayerId;

use crate::disk::Disk;
use crate::metrics::Count;

/// A guest can make any number of requests fail, so failures are reported at most this often.
const FAILURE_PERIOD: Duration = Duration::from_secs(10);

/// A piece of news for the disk's owner.
#[derive(Debug)]
pub enum Report {
    /// A stall has begun, changed its reason or ended.
    Stalled(Option<String>),
    /// This overlay has had its first write from this device.
    Written(LayerId),
    /// This many requests have failed since the last such report, and the last one for this reason.
    Failed { requests: u64, reason: String },
}

/// What has been reported so far.
pub struct Reports {
    stall: Option<String>,
    written_overlay: Option<LayerId>,
    errors: u64,
    last_failure_report: Option<Instant>,
}

impl Reports {
    pub fn new(disk: &Disk) -> Self {
        Self {
            stall: None,
            written_overlay: None,
            // An earlier worker has reported its own.
            errors: disk.meters().read_count(Count::Errors),
            last_failure_report: None,
        }
    }

    /// Whether [`Self::take`] has anything to report.
    #[inline]
    pub fn has_news(&self, disk: &Disk) -> bool {
        disk.stall() != self.stall.as_deref()
            || disk.written_overlay() != self.written_overlay
            || self.are_failures_due(disk)
    }

    /// Calls `report` with each piece of news.
    #[inline]
    pub fn take(&mut self, disk: &mut Disk, mut report: impl FnMut(Report)) {
        if disk.stall() != self.stall.as_deref() {
            if self.stall.is_none() {
                disk.meters().count(Count::Stalls);
            }
            self.stall = disk.stall().map(String::from);
            report(Report::Stalled(self.stall.clone()));
        }

        if disk.written_overlay() != self.written_overlay {
            self.written_overlay = disk.written_overlay();
            if let Some(overlay) = self.written_overlay {
                report(Report::Written(overlay));
            }
        }

        if self.are_failures_due(disk) {
            report(self.take_failures(disk));
        }
    }

    #[inline]
    fn are_failures_due(&self, disk: &Disk) -> bool {
        let is_over = |last: Instant| last.elapsed() >= FAILURE_PERIOD;
        disk.meters().read_count(Count::Errors) != self.errors
            && self.last_failure_report.is_none_or(is_over)
    }

    #[cold]
    fn take_failures(&mut self, disk: &mut Disk) -> Report {
        let errors = disk.meters().read_count(Count::Errors);
        let requests = errors.wrapping_sub(self.errors);
        self.errors = errors;
        self.last_failure_report = Some(Instant::now());

        let reason = match disk.take_last_failure() {
            Some(error) => error.to_string(),
            None => "the server's log says why".into(),
        };
        Report::Failed { requests, reason }
    }
}
