//! The life of a snapshotter process: it takes an order, reports its progress, replies, and cleans up.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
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

    let process = Process {
        progress: Arc::new(progress_sent_to(duplicate(&channel)?)),
        channel,
        stores: Stores::new(order.root.clone(), order.mirror.clone()),
        has_replied: Arc::default(),
        stays: matches!(order.job, Job::Stay),
    };
    match order.job {
        Job::Background(_) | Job::RunQueue(_) | Job::Heartbeat => {
            // These outlive their commands.
            process.execute(order, descriptors.pop())
        }
        Job::Stay => {
            for order in process.listen()? {
                process.has_replied.store(false, Ordering::Relaxed);
                process.execute(order, None)?;
            }
            Ok(())
        }
        _ => {
            process.listen()?;
            process.execute(order, descriptors.pop())
        }
    }
}

struct Process {
    channel: Channel,
    progress: Arc<Progress>,
    stores: Stores,
    /// Whether the command has the result of its last order.
    has_replied: Arc<AtomicBool>,
    /// Whether more orders may come.
    stays: bool,
}

impl Process {
    fn execute(&self, order: Order, stream: Option<File>) -> Result<()> {
        let executor = Executor {
            stores: self.stores.clone(),
            root: order.root,
            store_url: order.store,
            progress: &self.progress,
            stream,
            reply: self,
        };
        executor.execute(order.job)
    }

    /// Starts a thread that passes on further orders. When the command has gone, it interrupts the job, and ends the
    /// process if the job does not stop.
    ///
    /// A job that has replied is left to finish, since it may still be syncing what it has downloaded.
    fn listen(&self) -> io::Result<Receiver<Order>> {
        let channel = duplicate(&self.channel)?;
        let progress = Arc::clone(&self.progress);
        let has_replied = Arc::clone(&self.has_replied);
        let (sender, orders) = mpsc::channel();
        thread::spawn(move || {
            while let Ok(Some(order)) = channel.receive() {
                let _ = sender.send(order);
            }
            progress.interrupt();
            drop(sender);

            thread::sleep(CLEANUP_TIMEOUT);
            if !has_replied.load(Ordering::Relaxed) {
                std::process::exit(1);
            }
        });
        Ok(orders)
    }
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
        // If the command has gone, `Process::listen` finds that out.
        let _ = channel.send(&event);
    })
}

impl Reply for &Process {
    fn send_item(&mut self, item: impl Serialize) -> Result<()> {
        // Progress shares the channel, but a job reports that from this same thread.
        Ok(self.channel.send(&Event::<(), _>::Item(item))?)
    }

    fn send<T: Serialize>(self, result: Result<T>, locks: Vec<OwnedFd>) -> Result<()> {
        self.has_replied.store(true, Ordering::Relaxed);
        if !self.stays {
            // We share the command's standard error, and may outlive it. Whoever reads that pipe would wait for us.
            rustix::stdio::dup2_stderr(File::create("/dev/null")?)?;
        }

        let locks: Vec<_> = locks.iter().map(AsFd::as_fd).collect();
        // If the command has gone, the rest of the job must still be done.
        let _ = self.channel.send_long(&Event::<T>::Done(result), &locks);
        Ok(())
    }
}
