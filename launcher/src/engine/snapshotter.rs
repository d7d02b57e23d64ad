//! Runs jobs in snapshotter processes, which do all the work that needs the network.

use std::fs::File;
use std::net::Shutdown;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde::de::DeserializeOwned;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::{Event, Job, Order, Request, Streaming};

use super::host::{self, Host};
use crate::sys;

const STOP_POLL_PERIOD: Duration = Duration::from_millis(50);

/// Runs a job, and waits for its result.
pub fn run<R: Request>(host: &Host, request: R) -> Result<R::Output> {
    run_with_stream(host, request, None)
}

/// Like [`run`]. If there is a `stream`, the job reads or writes that in place of a file.
pub fn run_with_stream<R: Request>(
    host: &Host,
    request: R,
    stream: Option<BorrowedFd<'_>>,
) -> Result<R::Output> {
    let (output, _locks) = call(host, request.into_job(), stream, |()| Ok(()))?;
    Ok(output)
}

/// Like [`run`], but also returns the locks that the job has taken for us.
pub fn run_locking<R: Request>(host: &Host, request: R) -> Result<(R::Output, Vec<File>)> {
    call(host, request.into_job(), None, |()| Ok(()))
}

/// Like [`run`], and visits each item of the result as it comes. A visit that fails interrupts the job.
pub fn run_streaming<R: Streaming>(
    host: &Host,
    request: R,
    visit: impl FnMut(R::Item) -> Result<()>,
) -> Result<R::Output> {
    let (output, _locks) = call(host, request.into_job(), None, visit)?;
    Ok(output)
}

fn call<T: DeserializeOwned, I: DeserializeOwned>(
    host: &Host,
    job: Job,
    stream: Option<BorrowedFd<'_>>,
    visit: impl FnMut(I) -> Result<()>,
) -> Result<(T, Vec<File>)> {
    #[cfg(test)]
    if in_process::is_enabled() {
        return in_process::perform(host, job, visit);
    }

    Process::start(host, job, stream)?.await_result(host, visit)
}

/// Like [`run`], but interrupts the job, and fails, soon after `stop` is set.
pub fn run_until<R: Request>(host: &Host, request: R, stop: &AtomicBool) -> Result<R::Output> {
    let mut process = Process::start(host, request.into_job(), None)?;
    let connection = process.channel.0.try_clone()?;
    thread::scope(|scope| {
        // Nothing is ever sent. The receiver wakes when the sender is dropped, after the job.
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(STOP_POLL_PERIOD) == Err(RecvTimeoutError::Timeout) {
                if stop.load(Ordering::Relaxed) {
                    let _ = connection.shutdown(Shutdown::Both);
                }
            }
        });
        let (output, _locks) = process.await_result(host, |()| Ok(()))?;
        Ok(output)
    })
}

/// Runs one job after another in the same process, which keeps its connections to the store.
#[derive(Default)]
pub struct Resident {
    process: Option<Process>,
}

impl Resident {
    /// Like [`run_locking`]. After a failure the next job gets a new process, which reads the credentials again.
    pub fn run<R: Request>(&mut self, host: &Host, request: R) -> Result<(R::Output, Vec<File>)> {
        #[cfg(test)]
        if in_process::is_enabled() {
            return run_locking(host, request);
        }

        let mut process = match self.process.take() {
            Some(process) => process,
            None => Process::start(host, Job::Stay, None)?,
        };
        let order = order(host, request.into_job());
        process
            .channel
            .send(&order)
            .context(|| "the snapshotter has died")?;
        let result = process.await_result(host, |()| Ok(()))?;
        self.process = Some(process);
        Ok(result)
    }
}

/// A snapshotter whose results we wait for. Dropping this interrupts its job.
struct Process {
    child: Option<Child>,
    channel: Channel,
}

impl Process {
    fn start(host: &Host, job: Job, stream: Option<BorrowedFd<'_>>) -> Result<Self> {
        let (child, channel) = start(host, job, stream, Stdio::inherit())?;
        Ok(Self {
            child: Some(child),
            channel,
        })
    }

    fn await_result<T: DeserializeOwned, I: DeserializeOwned>(
        &mut self,
        host: &Host,
        mut visit: impl FnMut(I) -> Result<()>,
    ) -> Result<(T, Vec<File>)> {
        let mut stage = None;
        while let Some((event, locks)) = self.channel.receive_long::<Event<T, I>>()? {
            match event {
                Event::Stage(name, total_bytes) => {
                    // A stage must end before the next one begins.
                    drop(stage);
                    stage = Some(host.start_stage(name, total_bytes));
                }
                Event::Count(name, total) => {
                    drop(stage);
                    stage = Some(host.start_count(name, total));
                }
                Event::Progress(done) => {
                    if let Some(stage) = &stage {
                        stage.set_done(done);
                    }
                }
                Event::Item(item) => visit(item)?,
                Event::Done(result) => return Ok((result?, locks)),
            }
        }

        let mut child = self.child.take().expect("a process dies only once");
        let status = child.wait()?;
        Err(Code::Failed.error(format!("the snapshotter died ({status}); try again")))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It may go on to sync what it has fetched, and we need not wait for that.
        if let Some(mut child) = self.child.take() {
            thread::spawn(move || child.wait());
        }
    }
}

/// Starts a job, and does not wait for it.
pub(super) fn start(
    host: &Host,
    job: Job,
    stream: Option<BorrowedFd<'_>>,
    stderr: Stdio,
) -> Result<(Child, Channel)> {
    let mut command = new_command()?;
    // In a process group of its own, the child outlives a Ctrl-C. It then sees the channel close,
    // and cleans up.
    command.stderr(stderr).process_group(0);
    spawn(command, host, job, stream)
}

/// Starts the heartbeat, which serves the whole root on `socket`, and outlives this process.
pub(super) fn start_heartbeat(host: &Host, socket: BorrowedFd<'_>) -> Result<()> {
    let mut command = new_command()?;
    command.arg0("snapblk-heartbeat");
    // It must not keep our working folder busy, or hold our output open while someone waits for that to end.
    command.current_dir("/").stderr(Stdio::null());
    sys::lead_session(&mut command, false);
    let (mut child, _channel) = spawn(command, host, Job::Heartbeat, Some(socket))?;
    // If it exits before we do, this keeps it from staying a zombie.
    thread::spawn(move || child.wait());
    Ok(())
}

fn new_command() -> Result<Command> {
    Ok(Command::new(host::sibling_binary("snapblk-snapshotter")?))
}

fn spawn(
    mut command: Command,
    host: &Host,
    job: Job,
    stream: Option<BorrowedFd<'_>>,
) -> Result<(Child, Channel)> {
    let (our_end, child_end) = UnixStream::pair()?;
    command
        .stdin(OwnedFd::from(child_end))
        .stdout(Stdio::null());
    let child = command.spawn().context(|| "cannot start the snapshotter")?;

    let channel = Channel(our_end);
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

/// Lets the simulation run jobs in the command's own process, where it can inject faults.
#[cfg(test)]
pub mod in_process {
    use std::fs::File;
    use std::sync::atomic::{AtomicBool, Ordering};

    use serde::de::DeserializeOwned;
    use snapblk_cache::Result;
    use snapblk_snapshotter::jobs::Job;

    use crate::engine::host::Host;

    static IS_ENABLED: AtomicBool = AtomicBool::new(false);

    /// Makes this process run all its jobs itself from now on.
    pub fn enable() {
        IS_ENABLED.store(true, Ordering::SeqCst);
    }

    pub fn is_enabled() -> bool {
        IS_ENABLED.load(Ordering::SeqCst)
    }

    pub fn perform<T: DeserializeOwned, I: DeserializeOwned>(
        host: &Host,
        job: Job,
        visit: impl FnMut(I) -> Result<()>,
    ) -> Result<(T, Vec<File>)> {
        snapblk_snapshotter::simulation::perform(super::order(host, job), visit)
    }
}
