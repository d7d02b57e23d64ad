//! Boots or resumes a VM whose backend is ready, and hands it to the supervisor.

use std::ffi::OsString;
use std::io;
use std::os::unix::net::{UnixListener, UnixStream};

use snapblk_cache::catalog::Entry;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::ipc::socket::Socket;
use snapblk_cache::{Code, Result};

use super::detach::{Detached, Starter};
use super::options::RunOptions;
use super::resume;
use super::supervisor::Supervisor;
use super::suspender::Suspender;
use super::{terminal, volumes};
use crate::engine::host::Host;
use crate::engine::layers;
use crate::engine::serve::HeadStart;
use crate::engine::volumes::AttachedVolume;
use crate::vm::guest::protocol::{DiskFacts, Frame, Start, VolumeMount};
use crate::vm::resume::SavedFiles;
use crate::vm::vmm::{Vm, VmmProcess};

pub struct Startup<'a> {
    pub host: &'a Host,
    pub vm: &'a Vm,
    pub options: &'a RunOptions,
    pub volumes: &'a [AttachedVolume],
    /// A VM that boots has none.
    pub head_start: Option<HeadStart>,
    /// The process that waits to hear that the VM runs, if this one is detached.
    pub starter: Option<&'a Starter>,
    /// The path of our log, for the starter.
    pub log: String,
}

impl Startup<'_> {
    /// Returns the command's exit status. The VMM has gone by then.
    pub fn boot(&self, supervisor: &mut Supervisor, disk: Entry) -> Result<u8> {
        let disk = self.reload(disk)?;
        let _control_sockets = self.accept_clients(supervisor, &disk, false)?;
        let start = Start {
            volumes: self.volumes_to_mount(),
            disk: DiskFacts {
                is_container: disk.record.details.image.is_some(),
                // If that cannot be told, the filesystem keeps its size.
                data_end: layers::data_end(self.host, &disk.record).ok(),
            },
            ..self.command_to_start(&disk)?
        };
        let suspender = Suspender::new(self.host, self.vm, &disk.record, self.volumes, None)?;

        let guest_socket = self.vm.listen()?;
        let _vmm = self.vm.boot(supervisor.on_child_exit())?;

        let listener = guest_socket.listener.try_clone()?;
        let connect = move || accept_guest(&listener);
        let on_running = || self.report_running(&disk, false);
        supervisor.run(self.vm, suspender, Some(start), connect, on_running)
    }

    /// Loads the disk's suspended VM into a VMM that waits for one.
    ///
    /// Returns the command's exit status. The VMM has gone by then.
    pub fn resume(&self, supervisor: &mut Supervisor, disk: Entry, vmm: VmmProcess) -> Result<u8> {
        let disk = self.reload(disk)?;
        let (Some(saved), Some(api)) = (&disk.record.vm, self.vm.api()) else {
            return Err(Code::Busy.error(format!(
                "cannot resume the VM of \"{disk}\": the disk has just been written to, so the \
                 VM's memory no longer matches it; run the command again to boot the disk"
            )));
        };
        let explain = |error| resume::explain(error, &disk);
        volumes::check_unchanged(self.host, self.volumes, &saved.volumes).map_err(explain)?;
        let _control_sockets = self.accept_clients(supervisor, &disk, true)?;
        // Without a new command, the one that was suspended goes on.
        let has_command = !self.options.command.words.is_empty();
        let start = has_command
            .then(|| self.command_to_start(&disk))
            .transpose()?;
        let suspender =
            Suspender::new(self.host, self.vm, &disk.record, self.volumes, Some(saved))?;

        // The VMM maps these files. They are declared first, so that they are dropped after it.
        let files;
        let _vmm = vmm;
        files = SavedFiles::open(
            self.host,
            self.vm.scratch(),
            &disk,
            saved,
            self.options.prefetch,
        )
        .map_err(explain)?;
        let runs_at_once = true;
        files
            .load(api, self.vm.host_devices(), &saved.platform, runs_at_once)
            .map_err(explain)?;

        let connect = self.vm.guest_connector();
        let on_running = || {
            self.report_running(&disk, true);
            if let Some(head_start) = &self.head_start {
                head_start.end();
            }
            files.speed_up_next_resume(self.host);
        };
        supervisor.run(self.vm, suspender, start, connect, on_running)
    }

    /// By now the backend has dropped a suspended VM whose disk has changed, and nobody else can
    /// change the disk any more.
    fn reload(&self, mut disk: Entry) -> Result<Entry> {
        disk.record = self.host.catalog.reload(disk.record.id)?;
        Ok(disk)
    }

    /// Lets other commands reach the supervisor, and attaches our own console if we have one.
    ///
    /// The sockets must go before the backends stop, so that a disk's next `run` never meets them.
    fn accept_clients(
        &self,
        supervisor: &mut Supervisor,
        disk: &Entry,
        resumed: bool,
    ) -> Result<Vec<Socket>> {
        let path = self.host.root().run_file(disk.record.id, RunFile::VmSocket);
        let socket = Socket::bind(&path)?;
        supervisor.listen(&socket, None)?;

        let mut sockets = vec![socket];
        for volume in self.volumes {
            let socket = Socket::bind(&self.host.root().run_file(volume.id, RunFile::VmSocket))?;
            supervisor.listen(&socket, Some(disk.name.clone()))?;
            sockets.push(socket);
        }

        let description = self.vm.description();
        let suffix = if resumed { ", resumed" } else { "" };
        self.host.note(format_args!("{description}{suffix}"));

        if self.starter.is_none() {
            supervisor.attach_own_console()?;
        }
        Ok(sockets)
    }

    fn volumes_to_mount(&self) -> Vec<VolumeMount> {
        let mut mounts = Vec::new();
        for request in &self.options.machine.volumes {
            mounts.push(VolumeMount {
                path: request.path.clone(),
                read_only: request.read_only,
            });
        }
        mounts
    }

    /// The user's command, or else that of the container image which the disk descends from.
    fn command_to_start(&self, disk: &Entry) -> Result<Start> {
        let image = disk.record.details.image.clone().unwrap_or_default();
        let mut start = self.options.command.to_start(&disk.record)?;
        if start.command.is_empty() {
            let words = image.entrypoint.into_iter().chain(image.cmd);
            start.command = words.map(OsString::from).collect();
        }
        start.terminal = match self.starter {
            Some(starter) => starter.terminal.clone(),
            None => terminal::current(),
        };
        Ok(start.inherit(Start {
            env: image.env,
            workdir: image.workdir,
            ..Start::default()
        }))
    }

    fn report_running(&self, disk: &Entry, resumed: bool) {
        if let Some(starter) = self.starter {
            let volumes = self.volumes.iter().map(|volume| volume.attachment.clone());
            starter.report(&Ok(Detached {
                entry: disk.clone(),
                pid: std::process::id(),
                resumed,
                log: self.log.clone(),
                volumes: volumes.collect(),
            }));
        }
    }
}

/// Waits for a guest that is booting to connect and say hello.
fn accept_guest(listener: &UnixListener) -> io::Result<UnixStream> {
    let (mut guest, _) = listener.accept()?;
    match Frame::read(&mut guest)? {
        Frame::Hello => Ok(guest),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}
