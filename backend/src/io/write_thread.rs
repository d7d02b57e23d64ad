//! The thread for whatever changes a layer's file or its mappings, and may take long.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use snapblk_cache::layer::overlay::Punch;
use snapblk_cache::model::block::Extent;

use super::sys::{self, Payload};
use super::waker::Waker;
use super::windows::ClosedWindows;

/// A copy of some blocks, on its way to a file.
pub struct BlockWrite {
    pub extent: Extent,
    pub bytes: Vec<u8>,
}

/// How a write has gone.
pub struct Written {
    pub result: io::Result<()>,
    pub took: Duration,
}

pub enum Job {
    Write(Arc<File>, Vec<BlockWrite>),
    Punch(Punch),
    Unmap(ClosedWindows),
}

impl Job {
    /// Returns how each of its writes has gone.
    fn run(self) -> Vec<Written> {
        match self {
            Self::Write(file, writes) => {
                return writes.iter().map(|write| write.run(&file)).collect();
            }
            Self::Punch(punch) => punch.run(),
            Self::Unmap(windows) => drop(windows),
        }
        Vec::new()
    }
}

impl BlockWrite {
    fn run(&self, file: &File) -> Written {
        let began = Instant::now();
        let result = Payload::with_bytes(&self.bytes, |from| {
            sys::write_blocks(file, from, self.extent)
        });
        Written {
            result,
            took: began.elapsed(),
        }
    }
}

/// The disk's end. The thread ends when this is dropped.
pub struct WriteThread {
    jobs: Sender<Job>,
    results: Receiver<Vec<Written>>,
}

impl WriteThread {
    /// Starts a thread that signals `waker` after each job.
    pub fn spawn(waker: &Arc<Waker>) -> io::Result<Self> {
        let (handle, runner) = Self::with_runner();
        let waker = Arc::clone(waker);
        thread::Builder::new().name("write".into()).spawn(move || {
            for job in &runner.jobs {
                runner.run(job);
                waker.wake();
            }
        })?;
        Ok(handle)
    }

    /// Leaves it to the caller to run the jobs.
    pub fn with_runner() -> (Self, JobRunner) {
        let (job_sender, job_receiver) = mpsc::channel();
        let (result_sender, result_receiver) = mpsc::channel();
        let handle = Self {
            jobs: job_sender,
            results: result_receiver,
        };
        (
            handle,
            JobRunner {
                jobs: job_receiver,
                results: result_sender,
            },
        )
    }

    pub fn start(&self, job: Job) {
        self.jobs
            .send(job)
            .expect("the thread lives as long as its disk");
    }

    /// The result of the oldest job that has ended.
    pub fn poll(&self) -> Option<Vec<Written>> {
        self.results.try_recv().ok()
    }
}

/// The thread's end.
pub struct JobRunner {
    jobs: Receiver<Job>,
    results: Sender<Vec<Written>>,
}

impl JobRunner {
    fn run(&self, job: Job) {
        // This fails only if the disk is gone, and then nobody waits for the job.
        let _ = self.results.send(job.run());
    }

    /// Runs a job if there is one, and says whether there was. The simulation has only one thread.
    #[cfg(test)]
    pub fn run_next(&self) -> bool {
        self.jobs.try_recv().map(|job| self.run(job)).is_ok()
    }
}
