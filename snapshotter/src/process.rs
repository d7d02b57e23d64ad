//! The life of a snapshotter process: take one order, report progress, answer, and tidy up.

use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::Serialize;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::channel::Channel;
use snapblk_cache::id::LayerId;
use snapblk_cache::layer::Fill;
use snapblk_cache::{Code, Result, sweep};

use crate::job::{Event, Job, Order};
use crate::{export, import, manifest, pull, push, store, verify};

const REPORT_PERIOD: Duration = Duration::from_millis(50);
/// How long an interrupted job has to abort its upload and delete what it had made.
const TIDYING_TIME: Duration = Duration::from_secs(5);

/// Tells the command how far a job has come, and the job whether the command is still there.
pub struct Progress {
    state: Mutex<(Channel, u64, Instant)>,
    abandoned: Arc<AtomicBool>,
}

impl Progress {
    pub fn stage(&self, name: &str, total_bytes: u64) {
        let (channel, done, _) = &mut *self.state.lock().expect("no reporter panics");
        *done = 0;
        let _ = channel.send(&Event::Stage(name.into(), total_bytes));
    }

    /// Fails once the command has gone, so that the job unwinds.
    pub fn advance(&self, bytes: u64) -> Result<()> {
        let (channel, done, reported) = &mut *self.state.lock().expect("no reporter panics");
        *done += bytes;
        if reported.elapsed() >= REPORT_PERIOD {
            *reported = Instant::now();
            let _ = channel.send(&Event::Progress(*done));
        }
        if self.abandoned.load(Ordering::Relaxed) { Err(Code::Failed.error("interrupted")) } else { Ok(()) }
    }
}

/// What a job works with, and what it leaves to be done after its answer.
pub struct Work<'a> {
    pub catalog: Catalog,
    pub store_url: String,
    pub progress: &'a Progress,
    /// Layers that are readable, and still to be synced and sealed.
    pub unsynced: Vec<Fill>,
    /// Layers to delete at the end, unless a record names them.
    pub litter: Vec<LayerId>,
}

/// Runs the order that arrives on standard input, which is a channel to the command.
pub fn run() -> Result<()> {
    let channel = Channel::from_stdin()?;
    let Some((Order { root, store, job }, mut files)) = channel.receive_with()? else { return Ok(()) };
    let (abandoned, answered) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
    if !matches!(job, Job::Hash { .. }) {
        watch(Channel(channel.0.try_clone()?), Arc::clone(&abandoned), Arc::clone(&answered));
    }
    let progress =
        Progress { state: Mutex::new((Channel(channel.0.try_clone()?), 0, Instant::now())), abandoned };
    if let Job::Hash { layer } = job {
        return verify::hash(&root, layer, 1, &progress).map(drop);
    }
    let catalog = match Catalog::open(&root) {
        Ok(catalog) => catalog,
        Err(error) => return Ok(channel.send(&Event::Done(Err(error)))?),
    };
    let mut work =
        Work { catalog, store_url: store, progress: &progress, unsynced: Vec::new(), litter: Vec::new() };
    let result = dispatch(&mut work, job, files.pop());
    if result.is_err() {
        work.tidy();
    }
    answered.store(true, Ordering::Relaxed);
    // Whoever reads the command's output waits until every holder of it has let go.
    rustix::stdio::dup2_stderr(File::create("/dev/null")?)?;
    let _ = channel.send(&Event::Done(result));
    work.tidy();
    Ok(())
}

impl Work<'_> {
    /// A layer that fails to sync is marked incomplete, and the next command that needs it fetches it again.
    fn tidy(&mut self) {
        for fill in self.unsynced.drain(..) {
            self.litter.extend(fill.finish().map(|layer| layer.id()));
        }
        let _ = sweep::sweep(self.catalog.root(), &self.catalog, &std::mem::take(&mut self.litter));
    }
}

fn dispatch(work: &mut Work<'_>, job: Job, stream: Option<File>) -> Result<serde_json::Value> {
    match job {
        Job::Import { source, name, size_bytes, format } => {
            to_json(import::import(work, source.as_ref(), stream, &name, size_bytes, format)?)
        }
        Job::Export { snapshot, target, format } => {
            to_json(export::export(work, snapshot, target.as_ref(), stream, format)?)
        }
        Job::Push { snapshot, name } => to_json(push::push(work, &snapshot, name)?),
        Job::Pull { reference } => to_json(pull::pull(work, &reference)?),
        Job::Mend { layers } => to_json(pull::mend(work, &layers)?),
        Job::Verify { entry } => to_json(verify::verify(work, entry)?),
        Job::Hash { .. } => unreachable!("it needs no catalog, and was done without one"),
        Job::List { prefix } => to_json(manifest::list(&*store::open_current(work)?, &prefix)?),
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
