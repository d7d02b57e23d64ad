//! The life of a snapshotter process: it takes one order, reports its progress, replies, and cleans up.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use serde::Serialize;
use snapblk_cache::Result;
use snapblk_cache::ipc::channel::Channel;

use super::execute::{Executor, Reply};
use super::protocol::{Event, Order};
use super::requests::Job;
use crate::progress::{Progress, Report};
use crate::store::Stores;

/// How long an interrupted job has to abort its upload and delete what it has made.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs the order that arrives on standard input, which is a channel to the command.
pub fn run() -> Result<()> {
    let channel = Channel::from_stdin()?;
    let Some((order, mut descriptors)) = channel.receive_with::<Order>()? else {
        return Ok(());
    };

    let progress = Arc::new(progress_sent_to(duplicate(&channel)?));
    let has_replied = Arc::new(AtomicBool::new(false));
    let outlives_command = matches!(
        order.job,
        Job::Background(_) | Job::RunQueue(_) | Job::Heartbeat
    );
    if !outlives_command {
        interrupt_on_hang_up(
            duplicate(&channel)?,
            Arc::clone(&progress),
            Arc::clone(&has_replied),
        );
    }

    let executor = Executor {
        stores: Stores::new(order.root.clone(), order.mirror),
        root: order.root,
        store_url: order.store,
        progress: &progress,
        stream: descriptors.pop(),
        reply: ChannelReply {
            channel: &channel,
            has_replied: &has_replied,
        },
    };
    executor.execute(order.job)
}

fn duplicate(channel: &Channel) -> io::Result<Channel> {
    Ok(Channel(channel.0.try_clone()?))
}

fn progress_sent_to(channel: Channel) -> Progress {
    Progress::reported_to(move |report| {
        let event: Event<()> = match report {
            Report::Stage { name, total_bytes } => Event::Stage(name.into(), total_bytes),
            Report::Count { name, total } => Event::Count(name.into(), total),
            Report::Done { amount } => Event::Progress(amount),
        };
        // If the command has gone, `interrupt_on_hang_up` finds that out.
        let _ = channel.send(&event);
    })
}

/// Starts a thread that interrupts the job when the command has gone, and ends the process if the job does not stop.
///
/// A job that has replied is left to finish, since it may still be syncing what it has downloaded.
fn interrupt_on_hang_up(channel: Channel, progress: Arc<Progress>, has_replied: Arc<AtomicBool>) {
    thread::spawn(move || {
        // The command sends nothing more, so whatever ends this wait means that it has gone.
        let _ = channel.receive::<()>();
        progress.interrupt();

        thread::sleep(CLEANUP_TIMEOUT);
        if !has_replied.load(Ordering::Relaxed) {
            std::process::exit(1);
        }
    });
}

/// Replies to the command that started this process.
struct ChannelReply<'a> {
    channel: &'a Channel,
    has_replied: &'a AtomicBool,
}

impl Reply for ChannelReply<'_> {
    fn send_item(&mut self, item: impl Serialize) -> Result<()> {
        // Progress shares the channel, but a job reports that from this same thread.
        Ok(self.channel.send(&Event::<(), _>::Item(item))?)
    }

    fn send<T: Serialize>(self, result: Result<T>, locks: Vec<OwnedFd>) -> Result<()> {
        self.has_replied.store(true, Ordering::Relaxed);
        // We share the command's standard error, and may outlive the command. Whoever reads that pipe would wait for us.
        rustix::stdio::dup2_stderr(File::create("/dev/null")?)?;

        let locks: Vec<_> = locks.iter().map(AsFd::as_fd).collect();
        // If the command has gone, the rest of the job must still be done.
        let _ = self.channel.send_long(&Event::<T>::Done(result), &locks);
        Ok(())
    }
}
