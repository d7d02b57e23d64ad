//! Reports how far a job has come, and tells the job when nobody waits for it any more.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use snapblk_cache::{Code, Result};

/// The shortest time between two reports of how much is done.
const REPORT_PERIOD: Duration = Duration::from_millis(50);

/// What a job says of its progress.
pub enum Report<'a> {
    /// A stage has begun. Its total is zero where it is not known.
    Stage { name: &'a str, total_bytes: u64 },
    /// A stage has begun that counts objects, and not bytes.
    Count { name: &'a str, total: u64 },
    /// This much of the current stage is done.
    Done { amount: u64 },
}

/// The progress of one job, shared by its threads.
pub struct Progress {
    listener: Box<dyn Fn(Report<'_>) + Send + Sync>,
    /// Locked while the listener is called, so that its calls come one at a time and in order.
    stage: Mutex<Stage>,
    is_interrupted: AtomicBool,
}

struct Stage {
    done: u64,
    last_report: Instant,
}

impl Progress {
    /// Progress that nobody listens to.
    pub fn silent() -> Self {
        Self::reported_to(|_| {})
    }

    /// Progress that calls `listener` with each report.
    pub fn reported_to(listener: impl Fn(Report<'_>) + Send + Sync + 'static) -> Self {
        Self {
            listener: Box::new(listener),
            stage: Mutex::new(Stage {
                done: 0,
                last_report: Instant::now(),
            }),
            is_interrupted: AtomicBool::new(false),
        }
    }

    /// Begins a stage. `total_bytes` is zero where the total is not known.
    pub fn stage(&self, name: &str, total_bytes: u64) {
        let mut stage = self.stage.lock().expect("no listener panics");
        stage.done = 0;
        (self.listener)(Report::Stage { name, total_bytes });
    }

    /// Begins a stage that counts objects. A server of the first release does not understand that, so no job that a
    /// server starts may have one.
    pub fn count(&self, name: &str, total: u64) {
        let mut stage = self.stage.lock().expect("no listener panics");
        stage.done = 0;
        (self.listener)(Report::Count { name, total });
    }

    /// Counts bytes or objects as done. Fails once the job has been interrupted, so that it unwinds.
    pub fn advance(&self, amount: u64) -> Result<()> {
        let mut stage = self.stage.lock().expect("no listener panics");
        stage.done += amount;
        if stage.last_report.elapsed() >= REPORT_PERIOD {
            stage.last_report = Instant::now();
            (self.listener)(Report::Done { amount: stage.done });
        }
        if self.is_interrupted.load(Ordering::Relaxed) {
            return Err(Code::Failed.error("interrupted"));
        }
        Ok(())
    }

    /// Fails if the job has been interrupted. A job calls this before a step that it cannot undo.
    pub fn check_not_interrupted(&self) -> Result<()> {
        self.advance(0)
    }

    /// Makes every later [`Self::advance`] fail.
    pub fn interrupt(&self) {
        self.is_interrupted.store(true, Ordering::Relaxed);
    }
}
