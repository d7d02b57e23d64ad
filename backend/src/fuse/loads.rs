//! The thread that carries out the owner's loads on a mounted file, as a worker's main thread does.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use super::device::Device;
use super::notices::{Notice, NoticeSender};
use crate::disk::driver::{Confirmation, Load, Loader};

pub struct LoadThread {
    loads: Sender<(Load, Vec<File>)>,
    thread: JoinHandle<()>,
}

impl LoadThread {
    /// Confirms the load that the device was started with, and then takes one load after another.
    pub fn spawn(
        device: Arc<Device>,
        mut loader: Loader,
        first_load: u64,
        notices: NoticeSender,
    ) -> io::Result<Self> {
        let (loads, receiver) = mpsc::channel::<(Load, Vec<File>)>();
        let thread = thread::Builder::new().name("load".into()).spawn(move || {
            let loaded = Confirmation::start(first_load, &*device).wait();
            notices.send(Notice::Loaded(loaded));

            for (load, files) in receiver {
                if device.is_closed() {
                    return;
                }
                let loaded = loader.load(&*device, &load, files).wait();
                notices.send(Notice::Loaded(loaded));
            }
        })?;
        Ok(Self { loads, thread })
    }

    pub fn send(&self, load: Load, files: Vec<File>) {
        self.loads
            .send((load, files))
            .expect("the thread runs until the device is closed");
    }

    /// Returns once the thread touches no layer any more. The device must be closed.
    pub fn join(self) {
        drop(self.loads);
        self.thread.join().expect("a panic ends the process");
    }
}
