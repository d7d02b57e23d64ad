//! The life of a snapshotter process: take one order, report progress, answer, and tidy up.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::Serialize;
use snapblk_cache::Result;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::root::Root;
use snapblk_cache::ipc::channel::Channel;

use super::requests::{self, BackgroundJob, Event, Job, NameStatus, Order};
use crate::progress::{Progress, Report};
use crate::repository::names;
use crate::store::Stores;
use crate::transfer::work::Work;
use crate::transfer::{adopt, eviction, export, hints, import, pull, push, restore, verify};
use crate::transfer::{collect, hold, identity, probe, remove};

/// How long an interrupted job has to abort its upload and delete what it had made.
const TIDYING_TIME: Duration = Duration::from_secs(5);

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
    let progress = Arc::new(Progress::reported_to({
        let channel = Channel(channel.0.try_clone()?);
        move |report| {
            let event: Event<()> = match report {
                Report::Stage { name, total_bytes } => Event::Stage(name.into(), total_bytes),
                Report::Done { bytes } => Event::Progress(bytes),
            };
            // If the command has gone, `watch` finds that out.
            let _ = channel.send(&event);
        }
    }));
    let answered = Arc::new(AtomicBool::new(false));
    if !matches!(job, Job::Background(_)) {
        watch(
            Channel(channel.0.try_clone()?),
            Arc::clone(&progress),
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
        Job::Import(requests::Import {
            source,
            name,
            size_bytes,
            format,
            annotations,
        }) => to_json(import::import(
            work,
            source.as_ref(),
            stream,
            &name,
            size_bytes,
            format,
            &annotations,
        )?),
        Job::Export(requests::Export {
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
        Job::Pull(requests::Pull { reference }) => to_json(pull::pull(work, &reference)?),
        Job::Restore(requests::Restore { reference }) => {
            to_json(restore::restore(work, &reference)?)
        }
        Job::Resume(requests::Resume { record }) => to_json(restore::resume(work, &record)?),
        Job::LookUp(requests::LookUp { name }) => {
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
        Job::FetchMissing(requests::FetchMissing { layers }) => to_json(pull::mend(work, &layers)?),
        Job::Verify(requests::Verify { entry }) => to_json(verify::verify(work, entry)?),
        Job::VerifyRemote(requests::VerifyRemote { reference }) => {
            to_json(verify::verify_remote(work, &reference)?)
        }
        Job::List(requests::List { prefix }) => {
            let store = &*work.store()?;
            to_json(identity::confirm_beside(&work.catalog, store, || {
                names::describe(store, &prefix)
            })?)
        }
        Job::Remove(requests::Remove { selection, dry_run }) => {
            to_json(remove::remove(work, &selection, dry_run)?)
        }
        Job::Collect(requests::Collect {
            grace,
            drop_holds,
            dry_run,
        }) => to_json(collect::collect(work, grace, &drop_holds, dry_run)?),
        Job::Prune(requests::Prune { max_bytes }) => to_json(eviction::prune(
            &work.catalog,
            &work.stores,
            max_bytes,
            work.progress,
        )?),
        Job::MakeRoom => to_json(eviction::make_room(&work.catalog, &work.stores, 0).map(drop)?),
        Job::Adopt(requests::Adopt { dry_run }) => to_json(adopt::adopt(work, dry_run)?),
        Job::Probe => to_json(probe::probe(&work.catalog, &*work.store()?)?),
        Job::Background(_) => unreachable!("nobody waits for a chore's answer"),
    }
}

fn to_json(result: impl Serialize) -> Result<serde_json::Value> {
    Ok(serde_json::to_value(result).map_err(std::io::Error::from)?)
}

/// The command sends nothing more, so the end of the channel means that it has gone.
fn watch(channel: Channel, progress: Arc<Progress>, answered: Arc<AtomicBool>) {
    std::thread::spawn(move || {
        let _ = channel.receive::<()>();
        progress.interrupt();
        std::thread::sleep(TIDYING_TIME);
        if !answered.load(Ordering::Relaxed) {
            std::process::exit(1);
        }
    });
}
