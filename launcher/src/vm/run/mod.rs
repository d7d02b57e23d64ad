//! `run`: pairs a backend with a VM, which it boots or resumes, runs one command in it, and leaves nothing behind.

mod backend;
mod console;
mod console_buffer;
pub mod control;
pub mod detach;
mod link;
mod resume;
mod supervisor;
mod suspend;

use std::ffi::OsString;
use std::io;

use snapblk_cache::catalog::{Entry, Image, Kind};
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::ipc::socket::Socket;
use snapblk_cache::model::name::Reference;
use snapblk_cache::model::persistence::Policy;
use snapblk_cache::{Code, Context, Result};

pub use self::backend::Standby;
use self::console::SavedTerminal;
use self::detach::{Detached, Starter};
use self::supervisor::Supervisor;
use self::suspend::Suspender;
use crate::engine::create::{self, Recipe};
use crate::engine::host::Host;
use crate::engine::images::Source;
use crate::engine::{persist, stack};
use crate::vm::guest::protocol::{Frame, Start};
use crate::vm::vmm::{Machine, Running, Vm};

/// What to run, and how.
pub struct RunOptions {
    pub recipe: Recipe,
    pub machine: Machine,
    /// Whether to boot even a disk that has a suspended VM.
    pub boots: bool,
    pub prefetch: Option<Prefetch>,
    pub policy: Policy,
    pub command: Vec<OsString>,
}

/// Returns the command's exit status. With a `starter`, this process has no console of its own.
pub fn run(
    host: &Host,
    disk: &Reference,
    order: RunOptions,
    starter: Option<&Starter>,
) -> Result<u8> {
    let recipe =
        Some(&order.recipe).filter(|recipe| recipe.from.is_some() || recipe.persist.is_some());
    if recipe.is_none() {
        host.get(disk, Kind::Disk)
            .context(|| format!("cannot run \"{disk}\" without --from or --persist"))?;
    }
    // Before the disk is made, so that a wrong flag leaves none behind.
    let mut vm = Vm::new(host, &order.machine)?;
    let reference = disk.to_string();
    let arguments = |vm: &Vm, resumes| {
        [
            vm.backend_arguments(&reference, resumes),
            order.prefetch_flags(),
            order.policy_flags(),
        ]
        .concat()
    };
    let mut standby = Standby::start(host, arguments(&vm, order.is_likely_to_resume(host, disk)?))?;
    let disk = find_or_create(host, disk, recipe)?;
    let saved = disk.record.vm.as_ref().filter(|_| !order.boots);
    match saved {
        Some(saved) => resume::or_boot(
            vm.prepare_resume()
                .and_then(|()| resume::check(&saved.platform)),
            &disk,
        )?,
        None => vm.prepare_boot(host, &order.machine)?,
    }
    if standby.arguments != arguments(&vm, saved.is_some()) {
        standby = Standby::start(host, arguments(&vm, saved.is_some()))?;
    }
    let log = starter
        .map(|_| detach::start_log(host.root(), &disk))
        .transpose()?
        .unwrap_or_default();

    // From here on, a signal is an event like any other, and what was started gets stopped in order.
    let mut supervisor = Supervisor::new(disk.name.as_str().replace(['/', '_'], "-"))?;
    let backend = standby.release(supervisor.on_exit());
    // A VMM that waits for its load needs no disk yet.
    let waiting = saved
        .map(|_| vm.start(false, supervisor.on_exit()))
        .transpose();
    let backend = backend.ready()?;
    let cooked = starter.is_none().then(SavedTerminal::remember);
    let pair = Pair {
        host,
        vm: &vm,
        order: &order,
        starter,
        log: &log,
    };
    let status = waiting.and_then(|waiting| pair.run(&mut supervisor, disk.clone(), waiting));
    let status = backend.stop().and(status);
    let suspended = supervisor.finish(&status);
    drop(cooked);
    match (suspended, &status) {
        (Some(name), _) => host.note(format_args!("suspended as {name}")),
        (None, Ok(status)) if starter.is_some() => {
            host.note(format_args!("the command exited with {status}"))
        }
        _ => {}
    }
    status
}

/// A VM whose backend is ready.
struct Pair<'a> {
    host: &'a Host,
    vm: &'a Vm,
    order: &'a RunOptions,
    starter: Option<&'a Starter>,
    log: &'a str,
}

impl Pair<'_> {
    /// Resumes the VM in a VMM that is `waiting`, or else boots. The VMM is gone when this returns.
    fn run(
        &self,
        supervisor: &mut Supervisor,
        disk: Entry,
        waiting: Option<Running>,
    ) -> Result<u8> {
        let Self {
            host,
            vm,
            order,
            starter,
            log,
        } = *self;
        // The backend has dropped a VM whose disk has changed, and from now on nobody else can change it.
        let disk = Entry {
            record: host.catalog.reload(disk.record.id)?,
            ..disk
        };
        let saved = disk
            .record
            .vm
            .as_ref()
            .filter(|_| waiting.is_some())
            .zip(vm.api());
        if waiting.is_some() && saved.is_none() {
            return Err(Code::Busy.error(format!(
                "\"{disk}\" was written just as its VM was to be resumed"
            )));
        }
        // Bound only while our backend has the disk, so that the next `run` never meets it.
        let socket = Socket::bind(&host.root().run_file(disk.record.id, RunFile::VmSocket))?;
        supervisor.listen(&socket)?;
        host.note(format_args!(
            "{}{}",
            vm.description(),
            if saved.is_some() { ", resumed" } else { "" }
        ));
        let Image {
            env,
            workdir,
            entrypoint,
            cmd,
            ..
        } = disk.record.details.image.clone().unwrap_or_default();
        let start = (saved.is_none() || !order.command.is_empty()).then(|| Start {
            command: match order.command.is_empty() {
                true => entrypoint.into_iter().chain(cmd).map(Into::into).collect(),
                false => order.command.clone(),
            },
            env,
            workdir,
            terminal: starter.map_or_else(console::terminal, |starter| starter.terminal.clone()),
        });
        if starter.is_none() {
            supervisor.attach_own()?;
        }
        let suspender = Suspender::new(host, vm, &disk.record, saved.map(|(saved, _)| saved));
        let running = || {
            let (entry, pid, resumed) = (disk.clone(), std::process::id(), saved.is_some());
            starter.map(|starter| {
                starter.report(&Ok(Detached {
                    entry,
                    pid,
                    resumed,
                    log: log.into(),
                }))
            });
        };
        let Some((saved, api)) = saved else {
            let listener = vm.listen()?;
            let (_vmm, accepting) = (
                vm.start(true, supervisor.on_exit())?,
                listener.listener.try_clone()?,
            );
            let connect = move || {
                let (mut guest, _) = accepting.accept()?;
                matches!(Frame::read(&mut guest)?, Frame::Hello)
                    .then_some(guest)
                    .ok_or(io::ErrorKind::InvalidData.into())
            };
            return supervisor.run(vm, suspender, start, connect, running);
        };
        // Declared first, so that it is dropped after the VMM.
        let files;
        let _vmm = waiting;
        files = resume::or_boot(
            resume::Files::present(host, vm, &disk, saved, &order.prefetch_flags()),
            &disk,
        )?;
        resume::or_boot(files.load(vm, api, &saved.platform), &disk)?;
        let api = api.clone();
        let running = || {
            running();
            files.prepare_next(host);
        };
        supervisor.run(vm, suspender, start, move || api.dial(), running)
    }
}

impl RunOptions {
    /// A guess from the catalog alone. A wrong one costs the start of a process.
    fn is_likely_to_resume(&self, host: &Host, disk: &Reference) -> Result<bool> {
        let mut known = host.catalog.find(disk, &host.store)?;
        if let (None, Some(Source::Snapshot(from))) = (&known, &self.recipe.from) {
            known = host.find(from)?;
        }
        Ok(!self.boots && known.is_some_and(|known| known.record.vm.is_some()))
    }

    fn prefetch_flags(&self) -> Vec<String> {
        Vec::from_iter(
            self.prefetch
                .map(|prefetch| format!("--prefetch={prefetch:?}").to_lowercase()),
        )
    }

    fn policy_flags(&self) -> Vec<String> {
        let Policy { keep, every_ms, .. } = self.policy;
        let flags = [
            keep.map(|keep| format!("--keep={keep}")),
            every_ms.map(|ms| format!("--persist-every={ms}ms")),
        ];
        flags.into_iter().flatten().collect()
    }
}

/// A disk that exists is caught up with its store, if it is persistent, and has a VM only if that can be resumed.
fn find_or_create(host: &Host, disk: &Reference, recipe: Option<&Recipe>) -> Result<Entry> {
    if let (Reference::Name(name), Some(recipe)) = (disk, recipe) {
        match create::create(host, name, recipe) {
            Err(error) if error.code == Code::Exists && host.catalog.check_free(name).is_err() => {}
            created => return created,
        }
    }
    let disk = host.get(disk, Kind::Disk)?;
    if recipe.is_some_and(|recipe| recipe.persist.is_some())
        && host.catalog.persistence(disk.record.id)?.is_none()
    {
        let remedy = format!(
            "leave --persist out, or run \"snapblk push {disk}\" and remove the disk first"
        );
        return Err(Code::Usage.error(format!("\"{disk}\" exists and is not persistent; {remedy}")));
    }
    stack::without_stale_vm(host, persist::catch_up(host, disk)?)
}
