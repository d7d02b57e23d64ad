//! The life of a snapshotter process: take one order, report progress, answer, and tidy up.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::Serialize;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::root::Root;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::layer::{Fill, Layer};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::space::sweep;
use snapblk_cache::{Code, Result};

use super::protocol::{self, BackgroundJob, Event, Job, NameStatus, Order};
use crate::image;
use crate::repository::{collect, hold, identity, names, probe, remove};
use crate::store::{Store, Stores};
use crate::transfer::{adopt, eviction, export, hints, pull, push, restore, verify};

const REPORT_PERIOD: Duration = Duration::from_millis(50);
/// How long an interrupted job has to abort its upload and delete what it had made.
const TIDYING_TIME: Duration = Duration::from_secs(5);

/// Tells the command how far a job has come, and the job whether the command is still there.
pub struct Progress {
    /// The channel to the command, how many bytes are done, and when it was last told.
    state: Mutex<(Option<Channel>, u64, Instant)>,
    abandoned: Arc<AtomicBool>,
}

impl Progress {
    /// One that nobody listens to.
    pub fn silent() -> Self {
        Self::to(None)
    }

    fn to(channel: Option<Channel>) -> Self {
        Self {
            state: Mutex::new((channel, 0, Instant::now())),
            abandoned: Arc::default(),
        }
    }

    pub fn stage(&self, name: &str, total_bytes: u64) {
        let (channel, done, _) = &mut *self.state.lock().expect("no reporter panics");
        *done = 0;
        if let Some(channel) = channel {
            let _ = channel.send(&Event::<()>::Stage(name.into(), total_bytes));
        }
    }

    /// Fails once the command has gone, so that the job unwinds.
    pub fn advance(&self, bytes: u64) -> Result<()> {
        let (channel, done, reported) = &mut *self.state.lock().expect("no reporter panics");
        *done += bytes;
        if let Some(channel) = channel
            .as_ref()
            .filter(|_| reported.elapsed() >= REPORT_PERIOD)
        {
            *reported = Instant::now();
            let _ = channel.send(&Event::<()>::Progress(*done));
        }
        if self.abandoned.load(Ordering::Relaxed) {
            Err(Code::Failed.error("interrupted"))
        } else {
            Ok(())
        }
    }
}

/// What a job works with, and what it leaves to be done after its answer.
pub struct Work<'a> {
    pub catalog: Catalog,
    pub store_url: String,
    pub stores: Stores,
    pub progress: &'a Progress,
    /// Layers that are readable, and still to be synced and sealed.
    pub unsynced: Vec<Fill>,
    /// Layers that nobody may evict until the job has answered.
    pub locked: Vec<Layer>,
    /// Layers to delete at the end, unless a record names them.
    pub litter: Vec<LayerId>,
    /// Locks that go to the command with the answer.
    handed: Vec<OwnedFd>,
}

/// Runs the order that arrives on standard input, which is a channel to the command.
pub fn run() -> Result<()> {
    let channel = Channel::from_stdin()?;
    let Some((
        Order {
            root,
            store,
            mirror,
            job,
        },
        mut files,
    )) = channel.receive_with()?
    else {
        return Ok(());
    };
    let progress = Progress::to(Some(Channel(channel.0.try_clone()?)));
    let answered = Arc::new(AtomicBool::new(false));
    if !matches!(job, Job::Background(_)) {
        watch(
            Channel(channel.0.try_clone()?),
            Arc::clone(&progress.abandoned),
            Arc::clone(&answered),
        );
    }
    let answer = |result, handed: Vec<OwnedFd>| {
        answered.store(true, Ordering::Relaxed);
        // Whoever reads the command's output waits until every holder of it has let go.
        rustix::stdio::dup2_stderr(File::create("/dev/null")?)?;
        let _ = channel.send_with(
            &Event::Done(result),
            &Vec::from_iter(handed.iter().map(AsFd::as_fd)),
        );
        Ok(())
    };
    perform(
        &root,
        store,
        Stores::new(root.clone(), mirror),
        job,
        files.pop(),
        &progress,
        answer,
    )
}

/// Does a job, gives `answer` its result and the locks for the command to keep, and then tidies up.
pub fn perform(
    root: &Root,
    store_url: String,
    stores: Stores,
    job: Job,
    stream: Option<File>,
    progress: &Progress,
    answer: impl FnOnce(Result<serde_json::Value>, Vec<OwnedFd>) -> Result<()>,
) -> Result<()> {
    if let Job::Background(chore) = job {
        return do_chore(root, &stores, progress, chore);
    }
    let catalog = match Catalog::open(root) {
        Ok(catalog) => catalog,
        Err(error) => return answer(Err(error), Vec::new()),
    };
    let (unsynced, locked, litter, handed) = Default::default();
    let mut work = Work {
        catalog,
        store_url,
        stores,
        progress,
        unsynced,
        locked,
        litter,
        handed,
    };
    let grows_cache = matches!(job, Job::Import(_) | Job::Push(_));
    let result = dispatch(&mut work, job, stream);
    work.locked.clear();
    if result.is_err() {
        work.handed.clear();
        work.seal();
    }
    work.sweep();
    answer(result, std::mem::take(&mut work.handed))?;
    if work.seal() {
        work.sweep();
        let _ = hold::release(&work.catalog, &work.stores);
    }
    if grows_cache {
        eviction::make_room(&work.catalog, &work.stores, 0)?;
    }
    Ok(())
}

impl Work<'_> {
    /// The store that the command named.
    pub fn store(&self) -> Result<Arc<dyn Store>> {
        self.stores.at_url(&self.store_url)
    }

    /// Has the command keep a lock, if the job succeeds.
    pub fn hand_over(&mut self, lock: BorrowedFd<'_>) -> Result<()> {
        self.handed.push(lock.try_clone_to_owned()?);
        Ok(())
    }

    /// Says whether there was anything to seal. A layer that fails to sync is fetched again when it is next needed.
    fn seal(&mut self) -> bool {
        let fills = std::mem::take(&mut self.unsynced);
        self.litter.extend(
            fills
                .iter()
                .filter(|fill| fill.seal().is_ok())
                .map(|fill| fill.layer().id()),
        );
        !fills.is_empty()
    }

    fn sweep(&mut self) {
        let _ = sweep::sweep(
            self.catalog.root(),
            &self.catalog,
            &std::mem::take(&mut self.litter),
        );
    }
}

fn do_chore(root: &Root, stores: &Stores, progress: &Progress, chore: BackgroundJob) -> Result<()> {
    match chore {
        BackgroundJob::Hash(layer) => verify::hash(root, layer, 1, progress).map(drop),
        BackgroundJob::CopyMemory(memory) => {
            eviction::copy_memory(&Catalog::open(root)?, stores, &memory)
        }
        BackgroundJob::ShareHints(snapshot) => {
            hints::share(&Catalog::open(root)?, stores, snapshot)
        }
        BackgroundJob::ReleaseHolds => {
            let catalog = Catalog::open(root)?;
            let released = hold::release(&catalog, stores);
            hold::renew(&catalog, stores).and(released)
        }
    }
}

fn dispatch(work: &mut Work<'_>, job: Job, stream: Option<File>) -> Result<serde_json::Value> {
    match job {
        Job::Import(protocol::Import {
            source,
            name,
            size_bytes,
            format,
            annotations,
        }) => to_json(image::import(
            work,
            source.as_ref(),
            stream,
            &name,
            size_bytes,
            format,
            &annotations,
        )?),
        Job::Export(protocol::Export {
            snapshot,
            part,
            target,
            format,
        }) => to_json(export::export(
            work,
            snapshot,
            &part,
            target.as_ref(),
            stream,
            format,
        )?),
        Job::Push(publication) => to_json(push::push(work, &publication)?),
        Job::Pull(protocol::Pull { reference }) => to_json(pull::pull(work, &reference)?),
        Job::Restore(protocol::Restore { reference }) => {
            to_json(restore::restore(work, &reference)?)
        }
        Job::Resume(protocol::Resume { record }) => to_json(restore::resume(work, &record)?),
        Job::LookUp(protocol::LookUp { name }) => {
            let store = &*work.store()?;
            let names::Newest {
                manifest,
                last_generation,
            } = identity::confirm_beside(&work.catalog, store, || names::newest(store, &name))?;
            to_json(NameStatus {
                newest: manifest.map(|manifest| manifest.entry()),
                last_generation,
            })
        }
        Job::FetchMissing(protocol::FetchMissing { layers }) => to_json(pull::mend(work, &layers)?),
        Job::Verify(protocol::Verify { entry }) => to_json(verify::verify(work, entry)?),
        Job::VerifyRemote(protocol::VerifyRemote { reference }) => {
            to_json(verify::verify_remote(work, &reference)?)
        }
        Job::List(protocol::List { prefix }) => {
            let store = &*work.store()?;
            to_json(identity::confirm_beside(&work.catalog, store, || {
                names::describe(store, &prefix)
            })?)
        }
        Job::Remove(protocol::Remove { selection, dry_run }) => {
            to_json(remove::remove(work, &selection, dry_run)?)
        }
        Job::Collect(protocol::Collect {
            grace,
            drop_holds,
            dry_run,
        }) => to_json(collect::collect(work, grace, &drop_holds, dry_run)?),
        Job::Prune(protocol::Prune { max_bytes }) => to_json(eviction::prune(
            &work.catalog,
            &work.stores,
            max_bytes,
            work.progress,
        )?),
        Job::MakeRoom => to_json(eviction::make_room(&work.catalog, &work.stores, 0).map(drop)?),
        Job::Adopt(protocol::Adopt { dry_run }) => to_json(adopt::adopt(work, dry_run)?),
        Job::Probe => to_json(probe::probe(&work.catalog, &*work.store()?)?),
        Job::Background(_) => unreachable!("nobody waits for a chore's answer"),
    }
}

fn to_json(result: impl Serialize) -> Result<serde_json::Value> {
    Ok(serde_json::to_value(result).map_err(std::io::Error::from)?)
}

/// The command sends nothing more, so the end of the channel means that it has gone.
fn watch(channel: Channel, abandoned: Arc<AtomicBool>, answered: Arc<AtomicBool>) {
    std::thread::spawn(move || {
        let _ = channel.receive::<()>();
        abandoned.store(true, Ordering::Relaxed);
        std::thread::sleep(TIDYING_TIME);
        if !answered.load(Ordering::Relaxed) {
            std::process::exit(1);
        }
    });
}
