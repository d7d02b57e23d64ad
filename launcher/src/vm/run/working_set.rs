//! Records which pages a resume of a new snapshot reads, so that its first cold resume can fetch them early.
//!
//! Nothing tells which pages a guest will need but a guest that needs them. So a [`TrialVm`] is resumed
//! on a mount of the memory, and that mount saves what it was asked for as the snapshot's hints.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;

use snapblk_cache::Result;
use snapblk_cache::catalog::{self, Part, Record};
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::layer::hints::{Hints, RecordPart};
use snapblk_cache::layer::{self, State};

use crate::engine::host::Host;
use crate::vm::backend::{Backend, BackendCommand, BackendTask};
use crate::vm::guest::protocol::{Frame, Greeting, Start};
use crate::vm::resume;
use crate::vm::vmm::{Api, Scratch, TrialVm, VmFile};

/// Gives a snapshot hints for its memory, unless it has inherited some. `api` is that of the VM
/// that was suspended.
pub fn record_if_missing(host: &Host, snapshot: &Record, api: &Api) -> Result<()> {
    let Some(vm) = &snapshot.vm else {
        return Ok(());
    };
    if Hints::load(host.root(), RecordPart(snapshot.id, Part::Memory)).is_some() {
        return Ok(());
    }

    // A VM that waits for the store cannot be killed. The mount that fetches this memory records hints itself.
    let is_incomplete = |&id| layer::state(host.root(), id) == State::Incomplete;
    if vm.memory.layers.iter().any(is_incomplete) {
        return Ok(());
    }

    let has_network = api.has_network()?;
    let scratch = Scratch::new(host.root())?;
    resume::write_state(host, vm, &File::create_new(scratch.path(VmFile::State))?)?;

    let task = BackendTask::MountMemory {
        record: snapshot.id,
        file: scratch.path(VmFile::Memory).into(),
        is_for_jails: false,
    };
    let mount = Backend::start(&BackendCommand::new(host, task, Some(Prefetch::None)))?;
    let tried = try_out(&scratch, vm, has_network);
    // The mount saves the hints as it stops.
    Backend::stop_all(vec![mount])?;
    tried
}

fn try_out(scratch: &Scratch, vm: &catalog::Vm, has_network: bool) -> Result<()> {
    let mut drive_sizes = vec![vm.platform.disk_size_bytes];
    for volume in &vm.volumes {
        drive_sizes.push(volume.contents.size_bytes);
    }
    let trial = TrialVm::resume(scratch, &drive_sizes, has_network)?;

    // However far the guest gets, what it has read is worth keeping.
    let _ = trial.connect_to_guest().and_then(exercise);
    Ok(())
}

/// Takes the guest through both ways of resuming: its command gets input, and a new command starts.
fn exercise(mut guest: UnixStream) -> io::Result<()> {
    greet(&mut guest, None)?;
    Frame::Input(b"\n".into()).write(&mut guest)?;

    let shell = Start::default();
    greet(&mut guest, Some(shell))?;
    Frame::Input(b"echo\n".into()).write(&mut guest)?;
    loop {
        if let Frame::Output(_) | Frame::Errors(_) | Frame::Exit(_) | Frame::Failed(_) =
            Frame::read(&mut guest)?
        {
            return Ok(());
        }
    }
}

/// Returns once the guest has answered.
fn greet(guest: &mut UnixStream, start: Option<Start>) -> io::Result<()> {
    Frame::Greet(Box::new(Greeting::new("trial".into(), start))).write(guest)?;
    loop {
        match Frame::read(guest)? {
            Frame::Running { .. } => return Ok(()),
            Frame::Exit(_) | Frame::Failed(_) => return Err(io::ErrorKind::BrokenPipe.into()),
            _ => {}
        }
    }
}
