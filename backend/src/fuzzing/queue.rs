//! Plays a guest that builds, offers and scribbles over requests, while its workers come and go.

use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

use rustix::fs::{MemfdFlags, memfd_create};
use snapblk_cache::catalog::Limits;
use snapblk_cache::layer::overlay::OverlayFiles;
use snapblk_cache::model::block::Block;
use snapblk_cache::model::id::LayerId;

use super::guest::{Guest, SECTOR_BYTES, Step};
use crate::disk::driver::{Driver, LayerKind, Load, Loader, ParkedRequests, Writes};
use crate::disk::{Disk, Wakeup};
use crate::io::{Waker, WriteThread};
use crate::metrics::Tally;
use crate::throttle::Throttle;
use crate::vhost::virtio::inflight::{self, Record};
use crate::vhost::virtio::{Context, Queue};
use crate::{Optimization, Options};

const DISK_END: Block = Block(16);
/// The disk ends in the middle of its last block.
const DISK_BYTES: u64 = DISK_END.offset() - SECTOR_BYTES as u64;
/// A step that starts with this byte replaces the worker.
const REPLACE_WORKER: u8 = 0xff;
const MAX_WORKERS: usize = 4;
/// A step that serves whatever is on offer.
const SERVE: Step = [0; 8];

/// Runs the steps in `input`, after a first byte that shapes the queue. Every request that was taken
/// must end.
pub fn queue(input: &[u8]) {
    let Some((&shape, input)) = input.split_first() else {
        return;
    };
    let (steps, _) = input.as_chunks();

    let files = [(); 3].map(|()| File::from(memfd_create("layer", MemfdFlags::CLOEXEC).unwrap()));
    OverlayFiles::new(duplicate(&files))
        .format(DISK_END)
        .unwrap();
    let guest = Guest::new(shape);
    let record = Record::map(&inflight::create().unwrap()).unwrap();

    let lives = steps.split(|step: &Step| step[0] == REPLACE_WORKER);
    for life in lives.take(MAX_WORKERS) {
        let mut driver = Driver::new(disk_on(duplicate(&files)), Limits::default());
        let mut worker = Worker::start(&guest, &record, &mut driver);
        for &step in life.iter().chain(&[SERVE]) {
            worker.take_step(step, &mut driver);
        }
    }

    let [data, ..] = files;
    let data_bytes = data.metadata().unwrap().len();
    assert_eq!(data_bytes, DISK_END.offset(), "a write went past the disk");
}

/// What a worker has for one queue, besides its driver.
struct Worker<'a> {
    guest: &'a Guest,
    record: &'a Record,
    queue: Queue,
    log: Throttle,
}

impl<'a> Worker<'a> {
    fn start(guest: &'a Guest, record: &'a Record, driver: &mut Driver) -> Self {
        let mut log = Throttle::default();
        let mut unfinished = Vec::new();
        let mut context = context_of(guest, record, driver.disk(), &mut log);
        let mut queue = Queue::start(0, guest.layout, &mut context, &mut unfinished);
        queue.enabled = true;
        driver.replay(unfinished);

        Self {
            guest,
            record,
            queue,
            log,
        }
    }

    fn take_step(&mut self, step: Step, driver: &mut Driver) {
        match step[0] % 8 {
            0 => self.serve(driver.disk()),
            1 => self.drain(driver),
            2 | 3 => self.guest.write_descriptor(step),
            4 => self.guest.write_header(step),
            5 => self.guest.offer(step[1]),
            6 => self.guest.offer_valid_request(step),
            _ => self.guest.scribble(step),
        }
    }

    fn serve(&mut self, disk: &mut Disk) {
        if !self.queue.has_available(&self.guest.memory) {
            self.queue.ask_for_kick(&self.guest.memory);
            return;
        }
        let mut context = context_of(self.guest, self.record, disk, &mut self.log);
        let mut tally = Tally::default();
        self.queue
            .serve(&mut context, usize::MAX, Instant::now(), &mut tally);
    }

    /// Returns once every request that was taken has ended.
    fn drain(&mut self, driver: &mut Driver) {
        while !self.queue.is_drained() {
            driver.poll(Instant::now());
            if let Some(flush) = driver.advance(self).slow_flush {
                driver.finish_flush(flush.run());
            }
            std::thread::yield_now();
        }
    }
}

impl ParkedRequests for Worker<'_> {
    fn resume(&mut self, disk: &mut Disk, wakeup: Wakeup) {
        let mut context = context_of(self.guest, self.record, disk, &mut self.log);
        self.queue.resume(&mut context, wakeup);
    }

    fn end_batch(&mut self, disk: &mut Disk) {
        let mut context = context_of(self.guest, self.record, disk, &mut self.log);
        self.queue.publish(&mut context);
    }
}

fn context_of<'a>(
    guest: &'a Guest,
    record: &'a Record,
    disk: &'a mut Disk,
    log: &'a mut Throttle,
) -> Context<'a> {
    Context {
        memory: &guest.memory,
        marks: record.queue(0),
        disk,
        serial: [1; _],
        is_write_through: false,
        log,
    }
}

fn duplicate(files: &[File; 3]) -> [File; 3] {
    files.each_ref().map(|file| file.try_clone().unwrap())
}

fn disk_on(overlay: [File; 3]) -> Disk {
    let load = Load {
        number: 0,
        size_bytes: DISK_BYTES,
        layers: vec![(LayerId::random(), LayerKind::Overlay { failed: false })],
        limits: Limits::default(),
        writes: Writes::Proceed,
    };
    let stack = Loader::default().prepare(&load, overlay.into());
    let options = Options {
        without: vec![Optimization::Ring],
        ..Options::default()
    };
    let waker = Arc::new(Waker::new().unwrap());
    Disk::new(
        stack.unwrap(),
        &options,
        &waker,
        WriteThread::spawn(&waker).unwrap(),
    )
}
