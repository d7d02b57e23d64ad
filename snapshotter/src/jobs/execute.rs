//! Runs one job: does its work, gives the command its result, and then finishes what the command need not wait for.

use std::fs::File;
use std::os::fd::OwnedFd;

use serde::Serialize;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::root::Root;
use snapblk_cache::layer::{self, State};
use snapblk_cache::{Code, Result};

use super::handlers::{Handler, StreamingHandler};
use super::queue::Queue;
use super::requests::{BackgroundJob, Job, Lane, MakeRoom, Probe};
use crate::progress::Progress;
use crate::store::Stores;
use crate::transfer::work::Work;
use crate::transfer::{eviction, heartbeat, hints, hold, verify};

/// Hashing in the background must not take the CPUs from guests.
const BACKGROUND_HASH_THREADS: usize = 1;

/// The way back to the command that waits for a job.
pub trait Reply {
    /// Gives the command one item of a long result. Fails if the command has gone.
    fn send_item(&mut self, item: impl Serialize) -> Result<()>;

    /// Gives the command the job's result, and the locks that it is to keep.
    fn send<T: Serialize>(self, result: Result<T>, locks: Vec<OwnedFd>) -> Result<()>;
}

/// All that is needed to run one job.
pub struct Executor<'a, R> {
    pub root: Root,
    /// The store that the command named.
    pub store_url: String,
    pub stores: Stores,
    pub progress: &'a Progress,
    /// The command's own input or output, if it has sent one.
    pub stream: Option<File>,
    /// It is not used for a background job, since nobody waits for one.
    pub reply: R,
}

impl<R: Reply> Executor<'_, R> {
    /// Runs a job. The job's own error goes to the command, so an error from here is one that no command hears of.
    pub fn execute(self, job: Job) -> Result<()> {
        match job {
            Job::Import(request) => self.run(request),
            Job::Export(request) => self.run(request),
            Job::ExportFiles(request) => self.run(request),
            Job::ListFiles(request) => self.run_streaming(request),
            Job::ReadFile(request) => self.run(request),
            Job::DiffFiles(request) => self.run_streaming(request),
            Job::Push(request) => self.run(request),
            Job::StartStreak(request) => self.run(request),
            Job::FollowUp(request) => self.run(*request),
            Job::UploadAhead(request) => self.run(request),
            Job::Pull(request) => self.run(request),
            Job::Restore(request) => self.run(request),
            Job::RestoreNewest(request) => self.run(request),
            Job::Resume(request) => self.run(request),
            Job::LookUp(request) => self.run(request),
            Job::FetchMissing(request) => self.run(request),
            Job::FetchShown(request) => self.run(request),
            Job::FindLostFrames(request) => self.run(request),
            Job::FetchDiffering(request) => self.run(request),
            Job::Measure(request) => self.run(request),
            Job::Trim(request) => self.run(request),
            Job::Verify(request) => self.run(request),
            Job::VerifyRemote(request) => self.run(request),
            Job::List(request) => self.run_streaming(request),
            Job::Remove(request) => self.run_streaming(request),
            Job::Collect(request) => self.run_streaming(request),
            Job::Prune(request) => self.run(request),
            Job::MakeRoom => self.run(MakeRoom),
            Job::Adopt(request) => self.run(request),
            Job::Probe => self.run(Probe),
            Job::Arrive(request) => self.run(request),
            Job::DeclareLease(request) => self.run(request),
            Job::LookAtLease(request) => self.run(request),
            Job::TakeLease(request) => self.run(request),
            Job::ReleaseLease(request) => self.run(request),
            Job::Stay => Err(Code::Failed.error("only a first order can say to stay")),
            Job::Heartbeat => self.run_heartbeat(),
            Job::Background(job) => self.run_background(job),
            Job::RunQueue(lane) => self.run_queue(lane),
        }
    }

    fn run<H: Handler>(self, request: H) -> Result<()> {
        self.run_with(H::EVICTS_AFTERWARDS, |work, _| request.handle(work))
    }

    fn run_streaming(self, request: impl StreamingHandler) -> Result<()> {
        let evicts_afterwards = false;
        self.run_with(evicts_afterwards, |work, reply| {
            request.handle(work, &mut |item| reply.send_item(item))
        })
    }

    fn run_with<T: Serialize>(
        mut self,
        evicts_afterwards: bool,
        handle: impl FnOnce(&mut Work<'_>, &mut R) -> Result<T>,
    ) -> Result<()> {
        let catalog = match Catalog::open(&self.root) {
            Ok(catalog) => catalog,
            Err(error) => return self.reply.send::<T>(Err(error), Vec::new()),
        };
        let mut work = Work::new(
            catalog,
            self.store_url,
            self.stores,
            self.progress,
            self.stream,
        );

        let result = handle(&mut work, &mut self.reply);

        work.locked_layers.clear();
        if result.is_err() {
            // The command gets no locks with an error. What has arrived is sealed before the sweep, which cannot
            // delete a layer that is still open for filling.
            work.locks_for_command.clear();
            work.seal_fills();
        }
        work.sweep();

        let locks = std::mem::take(&mut work.locks_for_command);
        self.reply.send(result, locks)?;

        seal_after_reply(&mut work);
        if evicts_afterwards {
            eviction::make_room(&work.catalog, &work.stores, 0)?;
        }
        Ok(())
    }

    fn run_heartbeat(self) -> Result<()> {
        let socket = self.stream;
        let socket =
            socket.ok_or_else(|| Code::Failed.error("the order came without its socket"))?;
        let catalog = Catalog::open(&self.root)?;
        let work = Work::new(catalog, self.store_url, self.stores, self.progress, None);
        heartbeat::run(&work, OwnedFd::from(socket).into())
    }

    fn run_queue(mut self, lane: Lane) -> Result<()> {
        let lock = self.stream.take();
        let lock = lock.ok_or_else(|| Code::Failed.error("the order came without its lock"))?;
        Queue::new(&self.root, lane).run(lock, |job| {
            // The credentials and the settings may have changed since the last job.
            self.stores.forget_all();
            self.run_background(job)
        })
    }

    fn run_background(&self, job: BackgroundJob) -> Result<()> {
        match job {
            // The layer may have been deleted while the job waited, and opening it would make its folder again.
            BackgroundJob::Hash(id) if layer::state(&self.root, id) != State::Sealed => Ok(()),
            BackgroundJob::Hash(layer) => {
                verify::hash(&self.root, layer, BACKGROUND_HASH_THREADS, self.progress)?;
                Ok(())
            }
            BackgroundJob::CopyMemory(memory) => {
                let catalog = Catalog::open(&self.root)?;
                eviction::copy_memory(&catalog, &self.stores, &memory)
            }
            BackgroundJob::ShareHints(snapshot) => {
                let catalog = Catalog::open(&self.root)?;
                hints::share(&catalog, &self.stores, snapshot)
            }
            BackgroundJob::ReleaseHolds => {
                let catalog = Catalog::open(&self.root)?;
                hold::tend(&catalog, &self.stores)
            }
            BackgroundJob::MakeRoom => {
                eviction::make_room(&Catalog::open(&self.root)?, &self.stores, 0)?;
                Ok(())
            }
        }
    }
}

/// Seals the layers that the job has downloaded, and releases the holds that they no longer need.
fn seal_after_reply(work: &mut Work<'_>) {
    if work.unsealed_fills.is_empty() {
        return;
    }
    work.seal_fills();
    work.sweep();
    // A hold that stays is released by a later command.
    let _ = hold::release(&work.catalog, &work.stores);
}
