//! Runs one job in a snapshotter process, and shows its progress on a terminal.

use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::thread::JoinHandle;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::de::DeserializeOwned;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::{BackgroundJob, Event, Job, Order, Request};

use crate::engine::host::{self, Host};
use crate::sys;

const BAR: &str =
    "{msg} {bar:30} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}, {eta} left";
const SPINNER: &str = "{msg} {spinner} {elapsed}";

static CHORES: Mutex<Vec<JoinHandle<()>>> = Mutex::new(Vec::new());

/// Runs a job, and waits for its result.
pub fn run<R: Request>(host: &Host, request: R) -> Result<R::Output> {
    run_with_stream(host, request, None)
}

/// Like [`run`]. `stream` is the job's input or output, where that is our own and not a file.
pub fn run_with_stream<R: Request>(
    host: &Host,
    request: R,
    stream: Option<BorrowedFd<'_>>,
) -> Result<R::Output> {
    let (output, _locks) = call(host, request.into_job(), stream)?;
    Ok(output)
}

/// Like [`run`], but also returns the locks that the job has taken for us.
pub fn run_locking<R: Request>(host: &Host, request: R) -> Result<(R::Output, Vec<File>)> {
    call(host, request.into_job(), None)
}

fn call<T: DeserializeOwned>(
    host: &Host,
    job: Job,
    stream: Option<BorrowedFd<'_>>,
) -> Result<(T, Vec<File>)> {
    #[cfg(test)]
    if crate::simulation::is_running() {
        return crate::simulation::perform(order(host, job));
    }
    let (mut child, channel) = start(host, job, stream, Stdio::inherit())?;
    let mut bar = ProgressBar::hidden();
    while let Some((event, locks)) = channel.receive_with()? {
        match event {
            Event::Stage(name, total_bytes) => {
                bar.finish_and_clear();
                bar = start_bar(host, name, total_bytes);
            }
            Event::Progress(bytes) => bar.set_position(bytes),
            Event::Done(result) => {
                // It may go on to sync what it has fetched.
                std::thread::spawn(move || child.wait());
                return Ok((result?, locks));
            }
        }
    }
    Err(Code::Failed.error(format!("the snapshotter died ({})", child.wait()?)))
}

/// Has a chore done in the background. Hashing and copying run only when the host has nothing better to do.
pub fn run_in_background(host: &Host, chore: BackgroundJob) {
    #[cfg(test)]
    if crate::simulation::is_running() {
        return drop(crate::simulation::perform::<()>(order(
            host,
            Job::Background(chore),
        )));
    }
    let is_heavy = matches!(chore, BackgroundJob::Hash(_) | BackgroundJob::CopyMemory(_));
    if let Ok((mut child, _)) = start(host, Job::Background(chore), None, Stdio::null()) {
        if is_heavy {
            sys::make_idle(&child);
        }
        let (waiting, mut chores) = (
            std::thread::spawn(move || drop(child.wait())),
            CHORES.lock().expect("no holder panics"),
        );
        chores.retain(|chore| !chore.is_finished());
        chores.extend((!is_heavy).then_some(waiting));
    }
}

/// Waits for the chores that this process has started, but for the heavy ones, which a later command makes up for.
pub fn finish_background_jobs() {
    CHORES
        .lock()
        .expect("no holder panics")
        .drain(..)
        .for_each(|chore| _ = chore.join());
}

/// Has the holds dropped that nothing needs any more, if this host has any.
pub fn release_holds_later(host: &Host) {
    if host.catalog.holds().is_ok_and(|holds| !holds.is_empty()) {
        run_in_background(host, BackgroundJob::ReleaseHolds);
    }
}

fn start(
    host: &Host,
    job: Job,
    stream: Option<BorrowedFd<'_>>,
    errors: Stdio,
) -> Result<(Child, Channel)> {
    let (near, far) = UnixStream::pair()?;
    let mut command = Command::new(host::sibling("snapblk-snapshotter")?);
    // In a group of its own it outlives a Ctrl-C, sees the channel close, and tidies up.
    command
        .stdin(OwnedFd::from(far))
        .stdout(Stdio::null())
        .stderr(errors)
        .process_group(0);
    let (child, channel) = (
        command.spawn().context(|| "cannot start the snapshotter")?,
        Channel(near),
    );
    channel.send_with(&order(host, job), stream.as_slice())?;
    Ok((child, channel))
}

fn order(host: &Host, job: Job) -> Order {
    Order {
        root: host.root().clone(),
        store: host.store.clone(),
        mirror: host.mirror.clone(),
        job,
    }
}

/// A bar that shows only on a terminal, and clears itself when dropped. A total of zero gives a spinner.
pub fn start_bar(host: &Host, name: String, total_bytes: u64) -> ProgressBar {
    let bar = if host.quiet {
        ProgressBar::hidden()
    } else {
        ProgressBar::new(total_bytes)
    };
    if bar.is_hidden() {
        return bar;
    }
    let style = ProgressStyle::with_template(if total_bytes > 0 { BAR } else { SPINNER })
        .expect("the templates are valid");
    let bar = bar
        .with_style(style)
        .with_message(name)
        .with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}
