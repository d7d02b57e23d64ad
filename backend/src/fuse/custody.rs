//! What a mount does as the one writer of a disk: it holds the lock, and answers commands as a keeper would.

use std::os::unix::net::UnixStream;
use std::sync::mpsc::Sender;

use snapblk_cache::catalog::{Catalog, Limits};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::socket::Socket;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::space::sweep;
use snapblk_cache::{Code, Context, Result};

use super::{Event, Mount};
use crate::disk::Outcome;
use crate::owner::control::{self, Request};
use crate::owner::layers::Layers;
use crate::owner::seizure::Seizure;

pub struct Custody {
    catalog: Catalog,
    disk: RecordId,
    /// The command that waits for the current load. Only one has the edit lock.
    reloading: Option<Channel>,
    control: Socket,
    /// Last, so that it is released after the socket is gone.
    _writer_lock: Lock,
}

impl Custody {
    /// Locks and recovers a disk. The commands that connect are sent to `events`.
    pub(super) fn take(
        catalog: Catalog,
        disk: RecordId,
        events: Sender<Event>,
    ) -> Result<(Layers, Self)> {
        let Seizure {
            edit_lock: _editing,
            writer_lock: _writer_lock,
            layers,
            control,
        } = Seizure::of(&catalog, disk)?;
        let listener = control.listener.try_clone()?;
        std::thread::spawn(move || {
            listener
                .incoming()
                .map_while(std::io::Result::ok)
                .try_for_each(|client| events.send(Event::Client(client)).ok())
        });
        let custody = Self {
            catalog,
            disk,
            reloading: None,
            control,
            _writer_lock,
        };
        custody.forget_stale_vm(&layers).map(|()| (layers, custody))
    }

    pub fn limits(&self) -> Result<Limits> {
        self.catalog.limits(self.disk)
    }

    /// Makes everything durable. The device is closed.
    pub fn give_up(mut self, layers: &mut Layers) -> Result<()> {
        // A command that has connected then hears the end, and goes on by itself once it has the lock.
        let _ = rustix::net::shutdown(&self.control.listener, rustix::net::Shutdown::Both);
        self.reloading = None;
        layers.flush()?;
        layers.seal_if_possible();
        // A command that holds the edit lock may be waiting for us. Then the next mount sees to this.
        let editing = Lock::try_take(&self.catalog.root().run_file(self.disk, RunFile::EditLock))?;
        editing.map_or(Ok(()), |_editing| self.forget_stale_vm(layers))
    }

    /// So while a mount is ready and nobody has written, a VM in the disk's record can be resumed.
    fn forget_stale_vm(&self, layers: &Layers) -> Result<()> {
        let record = self.catalog.reload(self.disk)?;
        let is_stale =
            record.vm.is_some() && !(record.current_vm().is_some() && layers.is_unwritten()?);
        if is_stale {
            sweep::drop_vm(&self.catalog, record)
        } else {
            Ok(())
        }
    }
}

impl Mount {
    pub(super) fn answer_client(&mut self, stream: UnixStream) {
        let Some((client, request)) = control::hear(stream) else {
            return;
        };
        match request {
            Request::Status => _ = client.send(&Result::Ok(self.status())),
            Request::Readings => {
                _ = client.send(&Result::Ok((
                    self.status(),
                    self.meters.read(self.started.elapsed()),
                )))
            }
            Request::IsUnwritten => _ = client.send(&self.layers.is_unwritten()),
            Request::Reload => match self.begin_reload() {
                Ok(()) => {
                    self.custody
                        .as_mut()
                        .expect("only a disk has clients")
                        .reloading = Some(client)
                }
                failed => _ = client.send(&failed),
            },
            Request::KeepVacant => {
                let message = format!(
                    "it is mounted on {}; stop that first",
                    self.path().display()
                );
                let _ = client.send(&Result::<()>::Err(Code::Busy.error(message)));
            }
        }
    }

    fn begin_reload(&mut self) -> Result<()> {
        let custody = self.custody.as_mut().expect("only a disk has clients");
        custody.reloading = None;
        let limits = custody.limits()?;
        self.layers.reload(&custody.catalog, custody.disk)?;
        self.load_and_seal()?;
        self.device.set_limits(limits);
        Ok(())
    }

    /// Has the device turn to the stack. The seal follows once it has synced the overlays below the top one.
    pub(super) fn load_and_seal(&mut self) -> Result<()> {
        let number = self.layers.begin_load();
        match self.loader.prepare_own(&self.layers) {
            Ok(blueprint) => self.device.swap(blueprint),
            Err(error) => {
                self.layers.postpone_seal();
                return Err(error);
            }
        }
        let events = self.events.0.clone();
        self.device
            .settle(move |outcome| _ = events.send(Event::Settled(number, outcome)));
        Ok(())
    }

    pub(super) fn finish_load(&mut self, number: u64, synced: Outcome) {
        if !self.layers.is_current_load(number) {
            return;
        }
        let sealed = self.seal(synced);
        let client = self
            .custody
            .as_mut()
            .and_then(|custody| custody.reloading.take());
        match (client, sealed) {
            // A command that has gone needs no answer.
            (Some(client), sealed) => _ = client.send(&sealed),
            (None, Err(error)) => tracing::error!("{error}"),
            (None, Ok(())) => {}
        }
    }

    fn seal(&mut self, synced: Outcome) -> Result<()> {
        if let Err(error) = synced {
            self.layers.postpone_seal();
            return Err(std::io::Error::new(error.kind(), error))
                .context(|| "cannot sync the disk");
        }
        if self.layers.seal_confirmed()? {
            self.device.swap(self.loader.prepare_own(&self.layers)?);
        }
        Ok(())
    }
}
