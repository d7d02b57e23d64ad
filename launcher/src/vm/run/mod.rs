//! `run`: starts a VM and a backend for each of its disks, runs a command there, and leaves nothing behind.
//!
//! ```text
//! attach, stop, suspend ──Request──▶ Supervisor ◀──Frame──▶ the guest's init
//!                                     │      │
//!                              Backend ◀─disk─▶ VmmProcess
//! ```
//!
//! A command that has a task for the guest, such as `exec`, gets a stream of its own to the init.
//!
//! The supervisor acts on one event at a time, on the thread that called [`run`]. Other threads
//! only wait for something, and turn it into an event.

mod console;
mod console_buffer;
pub mod control;
pub mod cp;
pub mod detach;
mod event;
pub mod exec;
pub mod freeze;
mod link;
mod options;
mod removal;
mod request;
mod resume;
mod running_vm;
mod startup;
mod stop_signal;
mod supervisor;
mod suspender;
mod task_relay;
mod terminal;
mod volumes;
mod working_set;

use snapblk_cache::catalog::{Entry, Kind};
use snapblk_cache::model::name::{Name, Reference};
use snapblk_cache::model::persistence::Policy;
use snapblk_cache::{Code, Context, Result};

use self::detach::Starter;
pub use self::options::{CommandOptions, RunOptions};
use self::startup::Startup;
use self::supervisor::Supervisor;
use self::terminal::SavedTerminal;
use crate::engine::commands::create;
use crate::engine::host::Host;
use crate::engine::images::Source;
use crate::engine::serve::HeadStart;
use crate::engine::volumes::AttachedVolume;
use crate::engine::{persist, stack};
pub use crate::vm::backend::Standby;
use crate::vm::backend::{Backend, BackendCommand, BackendTask};
use crate::vm::vmm::{Drive, Vm};

/// Returns the exit status of the guest's command, or 0 if the VM was suspended.
///
/// With a `starter`, this process runs in the background, and has no console of its own.
pub fn run(
    host: &Host,
    reference: &Reference,
    options: RunOptions,
    starter: Option<&Starter>,
) -> Result<u8> {
    if options.recipe_if_missing().is_none() {
        match host.get(reference, Kind::Disk) {
            Ok(_) => {}
            Err(error) if error.code == Code::NotFound => {
                let action = format!("cannot run \"{reference}\" without --from or --persist");
                return Err(error.within(action));
            }
            Err(error) => return Err(error.within(format!("cannot run \"{reference}\""))),
        }
    }
    // This comes before the disk is made, so that a wrong flag leaves no disk behind.
    volumes::check_requests(&options.machine.volumes)?;
    let vm = Vm::new(host, &options.machine)?;

    // The backend starts while we make the disk, and so before we know which kind the VM needs.
    let likely_resumes = is_likely_to_resume(host, reference, &options)?;
    let guess = backend_command(host, reference, &options, &vm, likely_resumes);
    let standby = Standby::start(guess)?;

    let FoundDisk { disk, is_new } = find_or_create(host, reference, &options)?;
    let status = take_up(host, disk.clone(), is_new, options.take_over)
        .and_then(|disk| run_on(host, reference, disk, &options, vm, standby, starter));
    if status.is_err() {
        undo(host, &disk, is_new, &options);
    }
    status
}

/// Makes a disk this host's to run. Afterwards it has a suspended VM only if that can be resumed.
fn take_up(host: &Host, disk: Entry, is_new: bool, take_over: bool) -> Result<Entry> {
    let disk = persist::announce(host, disk)?;
    let name = disk.name.clone();
    let disk = persist::take_lease_for_server(host, disk, take_over)
        .context(|| format!("cannot run \"{name}\""))?;
    if is_new {
        return Ok(disk);
    }
    stack::without_stale_vm(host, disk)
}

/// After a failure, releases the leases that no backend has inherited, and removes a disk that `--rm` was for.
fn undo(host: &Host, disk: &Entry, is_new: bool, options: &RunOptions) {
    persist::release_lease(host, disk);
    for request in &options.machine.volumes {
        if let Ok(volume) = host.get(&request.disk, Kind::Disk) {
            persist::release_lease(host, &volume);
        }
    }
    // A disk that was there before may never have been ours to use.
    if options.removes_disk
        && is_new
        && let Err(error) = removal::remove_disk(host, disk)
    {
        host.warn(error);
    }
}

/// `standby` is the backend that has been started on a guess.
fn run_on(
    host: &Host,
    reference: &Reference,
    disk: Entry,
    options: &RunOptions,
    mut vm: Vm,
    mut standby: Standby,
    starter: Option<&Starter>,
) -> Result<u8> {
    let resumes = prepare_vm(host, &mut vm, &disk, options)?;
    let needed = backend_command(host, reference, options, &vm, resumes);
    if *standby.command() != needed {
        standby = Standby::start(needed)?;
    }

    let head_start = if resumes {
        Some(HeadStart::begin(host, &disk.record, options.prefetch)?)
    } else {
        None
    };

    let volumes = find_volumes(host, &disk, options, resumes)?;
    let mut standbys = vec![standby];
    for (index, volume) in volumes.iter().enumerate() {
        let task = BackendTask::ServeDisk {
            disk: Reference::Id(volume.id),
            endpoint: vm.endpoint(Drive::Volume(index), resumes),
            read_only: volume.attachment.read_only,
            policy: Policy::default(),
        };
        standbys.push(Standby::start(BackendCommand::new(
            host,
            task,
            options.prefetch,
        ))?);
    }

    let log = match starter {
        Some(_) => detach::start_log(host.root(), &disk)?,
        None => String::new(),
    };
    let startup = Startup {
        host,
        vm: &vm,
        options,
        volumes: &volumes,
        head_start,
        starter,
        log,
    };
    supervise(&startup, standbys, disk, resumes)
}

/// Runs the backends and the VM, and stops them in order however the VM ends.
fn supervise(
    startup: &Startup<'_>,
    standbys: Vec<Standby>,
    disk: Entry,
    resumes: bool,
) -> Result<u8> {
    let is_detached = startup.starter.is_some();
    // From here on, a signal is an event like any other.
    let mut supervisor =
        Supervisor::new(hostname(&disk.name), stop_signal_of(startup.host, &disk))?;

    let backends = standbys
        .into_iter()
        .map(|standby| standby.release(supervisor.on_child_exit()))
        .collect();
    // A VMM that waits for a saved VM needs no disk yet, so it starts while the backend does.
    // If it fails, that is reported only after the backend has been stopped.
    let empty_vmm = resumes.then(|| startup.vm.start_empty(supervisor.on_child_exit()));
    let backends = Backend::wait_until_all_ready(backends)?;

    let saved_terminal = (!is_detached).then(SavedTerminal::save);
    let mut status = match empty_vmm {
        None => startup.boot(&mut supervisor, disk.clone()),
        Some(Ok(vmm)) => startup.resume(&mut supervisor, disk.clone(), vmm),
        Some(Err(error)) => Err(error),
    };
    if let Err(error) = Backend::stop_all(backends) {
        // This matters more than the command's status, since the disk may not be safe.
        status = Err(error);
    }
    // This comes before `stop` is answered, so that its caller can use the name again at once.
    if status.is_ok()
        && startup.options.removes_disk
        && let Err(error) = removal::remove_disk(startup.host, &disk)
    {
        status = Err(error);
    }
    let suspended_as = supervisor.finish(&status);
    drop(saved_terminal);

    if let Some(name) = suspended_as {
        startup.host.note(format_args!("suspended as {name}"));
    } else if is_detached && let Ok(status) = status {
        startup
            .host
            .note(format_args!("the command exited with {status}"));
    }
    status
}

/// Guesses from the catalog alone. A wrong guess costs the start of one process.
fn is_likely_to_resume(host: &Host, reference: &Reference, options: &RunOptions) -> Result<bool> {
    let mut origin = host.catalog.find(reference, &host.store)?;
    if origin.is_none()
        && let Some(Source::Snapshot(snapshot)) = &options.recipe.from
    {
        origin = host.find(snapshot)?;
    }
    let has_vm = origin.is_some_and(|origin| origin.record.vm.is_some());
    Ok(has_vm && !options.always_boots)
}

fn backend_command(
    host: &Host,
    disk: &Reference,
    options: &RunOptions,
    vm: &Vm,
    resumes: bool,
) -> BackendCommand {
    let task = BackendTask::ServeDisk {
        disk: disk.clone(),
        endpoint: vm.endpoint(Drive::Disk, resumes),
        read_only: false,
        policy: options.policy,
    };
    BackendCommand::new(host, task, options.prefetch)
}

struct FoundDisk {
    disk: Entry,
    /// Whether this `run` has created it.
    is_new: bool,
}

fn find_or_create(host: &Host, reference: &Reference, options: &RunOptions) -> Result<FoundDisk> {
    let recipe = options.recipe_if_missing();
    if let Reference::Name(name) = reference
        && let Some(recipe) = recipe
    {
        match create::create(host, name, recipe) {
            Ok(created) => {
                return Ok(FoundDisk {
                    disk: created.entry,
                    is_new: true,
                });
            }
            // The name that exists may be another, such as that of an image to import.
            Err(error) if error.code == Code::Exists && host.catalog.check_free(name).is_err() => {}
            Err(error) => return Err(error),
        }
    }

    let disk = host.get(reference, Kind::Disk)?;
    let wants_persistent = recipe.is_some_and(|recipe| recipe.persist.is_some());
    let is_persistent = host.catalog.persistence(disk.record.id)?.is_some();
    if wants_persistent && !is_persistent {
        return Err(Code::Usage.error(format!(
            "\"{disk}\" exists and is not persistent; leave --persist out, \
             or run \"snapblk push {disk}\" and remove the disk first"
        )));
    }
    if recipe.is_some_and(|recipe| recipe.from.is_some()) {
        // The user expects a new disk to throw away, and this one may be the only copy of their work.
        if options.removes_disk && !is_persistent {
            return Err(Code::Exists.error(format!(
                "\"{disk}\" exists, and --rm would remove it; choose another name, or leave --from out \
                 to run and remove this disk"
            )));
        }
        host.note(format_args!(
            "\"{disk}\" exists, so --from is ignored; to start afresh, remove the disk first"
        ));
    }
    if let Some(length) = recipe.and_then(|recipe| recipe.lease) {
        persist::declare_lease(host, &disk, length)?;
    }
    Ok(FoundDisk {
        disk,
        is_new: false,
    })
}

/// Returns true if the VM is to be resumed, and false if it is to boot.
fn prepare_vm(host: &Host, vm: &mut Vm, disk: &Entry, options: &RunOptions) -> Result<bool> {
    if let Some(saved) = &disk.record.vm
        && !options.always_boots
    {
        resume::prepare(vm, &saved.platform).map_err(|error| resume::explain(error, disk))?;
        if options.command.words.is_empty() && options.command.has_settings() {
            return Err(Code::Usage.error(format!(
                "\"{disk}\" has a suspended VM, whose command goes on as it was; to use --env, \
                 --workdir, --user or --timeout, give a new command after --"
            )));
        }
        return Ok(true);
    }
    vm.prepare_boot(host, &options.machine)?;
    Ok(false)
}

fn find_volumes(
    host: &Host,
    disk: &Entry,
    options: &RunOptions,
    resumes: bool,
) -> Result<Vec<AttachedVolume>> {
    let requests = &options.machine.volumes;
    if resumes {
        volumes::for_resume(host, disk, requests, options.take_over)
            .map_err(|error| resume::explain(error, disk))
    } else {
        volumes::for_boot(host, disk, requests, options.take_over)
    }
}

fn stop_signal_of(host: &Host, disk: &Entry) -> Option<i32> {
    let name = disk.record.details.image.as_ref()?.stop_signal.as_ref()?;
    let signal = stop_signal::parse(name);
    if signal.is_none() {
        host.warn(format_args!(
            "the image's STOPSIGNAL, {name:?}, is no signal, so \"stop\" will send SIGTERM"
        ));
    }
    signal
}

fn hostname(disk: &Name) -> String {
    disk.as_str().replace(['/', '_'], "-")
}
