//! Gives a VMM the memory and the state of a suspended VM.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

use snapblk_cache::catalog::{self, Entry, Layered, Platform};
use snapblk_cache::host::process;
use snapblk_cache::layer::Layer;
use snapblk_cache::space::memory_image;
use snapblk_cache::{Code, Context, Error, Result};
use snapblk_snapshotter::jobs::BackgroundJob;

use super::backend::{self, Backend};
use crate::engine::host::Host;
use crate::engine::{snapshotter, transfer};
use crate::sys;
use crate::vm::guest::protocol;
use crate::vm::vmm::{Api, Vm};

/// How often a shared mount may end just as we come to open it.
const TRIES: usize = 3;

/// Says of an error that the disk has a suspended VM, and how to do without that.
pub fn or_boot<T>(result: Result<T>, disk: &Entry) -> Result<T> {
    result.map_err(|error| Error {
        message: format!(
            "cannot resume the VM of \"{disk}\": {error}. To drop its memory and boot the disk alone, add --boot"
        ),
        ..error
    })
}

/// Refuses a VM that `run` cannot resume on this host.
pub fn check(platform: &Platform) -> Result<()> {
    for warning in
        crate::engine::platform::compare(platform, &crate::engine::platform::of_this_host()?)?
    {
        tracing::warn!("{warning}");
    }
    let cause = match platform.guest_protocol {
        Some(protocol::VERSION) => return Ok(()),
        Some(_) => "a later release of snapblk suspended it",
        None => "it was not started by \"snapblk run\", so load it into your own Firecracker",
    };
    Err(Code::Unsupported.error(cause))
}

/// The files that a VM is loaded from. They must be kept until it has ended.
pub struct Files {
    memory: File,
    _layer: Option<Layer>,
    /// Memory that is worth a plain copy: it has been mounted before, so it is likely a template's.
    to_copy: Option<Layered>,
}

impl Files {
    /// `flags` are the user's, for a mount.
    pub fn present(
        host: &Host,
        vm: &Vm,
        disk: &Entry,
        saved: &catalog::Vm,
        flags: &[String],
    ) -> Result<Self> {
        let (
            root,
            catalog::Vm {
                memory, vm_state, ..
            },
        ) = (host.root(), saved);
        let state = File::create(vm.path("state"))?;
        transfer::open(host, &vm_state.layers)?.copy_to(&state, |_| Ok(()))?;
        state.set_len(vm_state.size_bytes)?;
        if let Some((memory, layer)) = memory_image::open(&host.catalog, memory)? {
            return Ok(Self {
                memory,
                _layer: Some(layer),
                to_copy: None,
            });
        }
        let top = memory
            .layers
            .last()
            .map(ToString::to_string)
            .unwrap_or_default();
        let folder = root.run().join(format!("memory-{top}"));
        let to_copy =
            (folder.exists() && memory_image::can_copy(root, memory)).then(|| memory.clone());
        Ok(Self {
            memory: open_shared(host, disk, memory, &folder, flags)?,
            _layer: None,
            to_copy,
        })
    }

    pub fn load(&self, vm: &Vm, api: &Api, platform: &Platform) -> Result<()> {
        // Asked first, since Firecracker exits when a load fails.
        let ours = api.version()?;
        let loaded = api.load(&vm.path("state"), &process::path_for_others(&self.memory));
        match &platform.vmm {
            Some(theirs) if *theirs != ours => loaded
                .context(|| format!("{} suspended it, and this is {ours}", theirs.escape_debug())),
            _ => loaded,
        }
    }

    /// Makes the next resume quicker. Call it once this one runs.
    pub fn prepare_next(&self, host: &Host) {
        self.to_copy.iter().for_each(|memory| {
            snapshotter::run_in_background(host, BackgroundJob::CopyMemory(memory.clone()))
        });
    }
}

/// Opens the one mount of this memory in the root, so that all its forks share each page, and starts that if need be.
fn open_shared(
    host: &Host,
    disk: &Entry,
    memory: &Layered,
    folder: &Path,
    flags: &[String],
) -> Result<File> {
    let path = folder.join("memory");
    for _ in 0..TRIES {
        fs::create_dir_all(folder)?;
        let Some(turn) = snapblk_cache::model::error::if_present(File::open(folder))? else {
            continue;
        };
        turn.lock()?;
        let open = || {
            File::open(&path).ok().filter(|file| {
                file.metadata()
                    .is_ok_and(|file| file.len() == memory.size_bytes)
            })
        };
        if !snapblk_cache::host::lock::is_still_at(&turn, folder)? {
            continue;
        } else if let Some(file) = open() {
            return Ok(file);
        }
        // Made by us, so that a mount which is on its way out does not delete it under the next.
        let _ = File::create_new(&path);
        let mut command: Command = backend::command(host)?;
        command
            .args(["mount", "--read-only", "--part=memory", "--until-unused"])
            .args(flags);
        // It may outlive us, so it must hold neither our folder nor our output, for whose end someone may wait.
        command
            .arg(disk.record.id.to_string())
            .arg(&path)
            .current_dir("/")
            .stderr(Stdio::null());
        let mut mount = Backend::watch(
            backend::spawn(sys::lead_session(&mut command, false))?,
            || {},
        )
        .ready()?;
        std::thread::spawn(move || mount.wait());
        if let Some(file) = open() {
            return Ok(file);
        }
    }
    Err(Code::Failed.error(format!("{} does not stay mounted", path.display())))
}
