//! What a mount does as the one writer of a disk: it holds the lock, and answers commands as a keeper would.

use std::os::unix::net::UnixStream;
use std::sync::mpsc::Sender;

use snapblk_cache::catalog::{Catalog, Limits};
use snapblk_cache::channel::Channel;
use snapblk_cache::id::RecordId;
use snapblk_cache::lock::Lock;
use snapblk_cache::root::RunFile;
use snapblk_cache::socket::Socket;
use snapblk_cache::{Code, Context, Result, sweep};

use super::{Event, Mount};
use crate::control::{self, Request};
use crate::disk::Outcome;
use crate::keeper::layers::Layers;
use crate::keeper::seizure::Seizure;

pub struct Custody {
    catalog: Catalog,
    disk: RecordId,
    /// How many reloads have begun, and the command that waits for the latest. Only one has the edit lock.
    loads: u64,
    reloading: Option<Channel>,
    control: Socket,
    /// Last, so that it is released after the socket is gone.
    _writer_lock: Lock,
}

impl Custody {
    /// Locks and recovers a disk. The commands that connect are sent to `events`.
    pub(super) fn take(catalog: Catalog, disk: RecordId, events: Sender<Event>) -> Result<(Layers, Self)> {
        let Seizure { edit_lock: _editing, writer_lock: _writer_lock, layers, control } =
            Seizure::of(&catalog, disk)?;
        let listener = control.listener.try_clone()?;
        std::thread::spawn(move || {
            listener
                .incoming()
                .map_while(std::io::Result::ok)
                .try_for_each(|client| events.send(Event::Client(client)).ok())
        });
        let custody = Self { catalog, disk, loads: 0, reloading: None, control, _writer_lock };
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
        // A command that holds the edit lock may be waiting for us. Then the next mount sees to this.
        let editing = Lock::try_take(&self.catalog.root().run_file(self.disk, RunFile::EditLock))?;
        editing.map_or(Ok(()), |_editing| self.forget_stale_vm(layers))
    }

    /// So while a mount is ready and nobody has written, a VM in the disk's record can be resumed.
    fn forget_stale_vm(&self, layers: &Layers) -> Result<()> {
        let record = self.catalog.reload(self.disk)?;
        let is_stale = record.vm.is_some() && !(record.current_vm().is_some() && layers.is_unwritten()?);
        if is_stale { sweep::drop_vm(&self.catalog, record) } else { Ok(()) }
    }
}

impl Mount {
    pub(super) fn answer_client(&mut self, stream: UnixStream) {
        let Some((client, request)) = control::hear(stream) else { return };
        match request {
            Request::Status => _ = client.send(&Result::Ok(self.status())),
            Request::Readings => {
                _ = client.send(&Result::Ok((self.status(), self.meters.read(self.started.elapsed()))))
            }
            Request::IsUnwritten => _ = client.send(&self.layers.is_unwritten()),
            Request::Reload => match self.begin_reload() {
                Ok(()) => self.custody.as_mut().expect("only a disk has clients").reloading = Some(client),
                failed => _ = client.send(&failed),
            },
            Request::KeepVacant => {
                let message = format!("it is mounted on {}; stop that first", self.path().display());
                let _ = client.send(&Result::<()>::Err(Code::Busy.error(message)));
            }
        }
    }

    fn begin_reload(&mut self) -> Result<()> {
        let custody = self.custody.as_mut().expect("only a disk has clients");
        // Whatever comes of this one, an earlier reload must not seal an overlay that is still in use.
        custody.loads += 1;
        custody.reloading = None;
        self.layers.reload(&custody.catalog, custody.disk)?;
        self.device.swap(self.loader.prepare_own(&self.layers)?);
        self.device.set_limits(custody.limits()?);
        let (number, events) = (custody.loads, self.events.0.clone());
        self.device.settle(move |outcome| _ = events.send(Event::Settled(number, outcome)));
        Ok(())
    }

    pub(super) fn finish_reload(&mut self, number: u64, outcome: Outcome) {
        let Some(custody) = self.custody.as_mut().filter(|custody| custody.loads == number) else { return };
        let seal = || {
            outcome
                .map_err(|error| std::io::Error::new(error.kind(), error))
                .context(|| "cannot sync the disk")?;
            if self.layers.seal_swapped_out(true)? {
                self.device.swap(self.loader.prepare_own(&self.layers)?);
            }
            Result::Ok(())
        };
        let sealed = seal();
        custody.reloading.take().inspect(|client| _ = client.send(&sealed));
    }
}
