//! The root: the folder with this host's catalog and layers, and where each thing lies in it.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::host::medium;
use crate::model::id::{HoldId, LayerId, RecordId};
use crate::model::part::RecordPart;
use crate::{Code, Context, Result};

/// SQLite takes paths of up to 512 bytes, and adds "/catalog.db-journal" to the root's.
const MAX_PATH_BYTES: usize = 493;

const FIRECRACKER_HISTORY_PREFIX: &str = "firecracker-";

/// A root whose folders exist. Paths in it use IDs, never names.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Root {
    #[serde(with = "crate::model::serde_path")]
    path: PathBuf,
}

impl Root {
    /// Opens a root, and creates it if it does not exist. Only its owner can enter a new one.
    pub fn open(path: &Path) -> Result<Self> {
        let failed = || {
            let path = path.display();
            format!("cannot use {path} as the root (choose another with --root)")
        };
        let root = Self {
            path: std::path::absolute(path).context(failed)?,
        };
        if root.path.as_os_str().len() > MAX_PATH_BYTES {
            let message = format!("its path is longer than {MAX_PATH_BYTES} bytes");
            return Err(Code::Usage.error(message).within(failed()));
        }
        root.create_folders().context(failed)?;
        Ok(root)
    }

    /// Durably creates the folders that every root has, if any is missing.
    fn create_folders(&self) -> io::Result<()> {
        let folders = [self.layers(), self.trash(), self.run()];
        if folders.iter().all(|folder| folder.is_dir()) {
            return Ok(());
        }
        for folder in folders {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(folder)?;
        }

        medium::sync_folder(&self.path)?;
        for ancestor in self.path.ancestors().skip(1) {
            // Any folder above the root may be new too. One that we cannot open is not ours, and so
            // needs no sync.
            let _ = medium::sync_folder(ancestor);
        }
        Ok(())
    }

    /// The folder itself.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether a path leads into the root.
    pub fn contains(&self, path: &Path) -> bool {
        let resolved = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
        path.is_absolute() && resolved(path).starts_with(resolved(&self.path))
    }

    /// The SQLite catalog.
    pub fn catalog(&self) -> PathBuf {
        self.path.join("catalog.db")
    }

    /// The journal, which is the second copy of the catalog.
    pub fn journal(&self) -> PathBuf {
        self.path.join("journal")
    }

    /// The lock that is held while the journal is written.
    pub fn journal_lock(&self) -> PathBuf {
        self.path.join("journal.lock")
    }

    /// Where `recover` puts the files that it cannot use.
    pub fn lost_and_found(&self) -> PathBuf {
        self.path.join("lost+found")
    }

    /// The file of settings.
    pub fn config(&self) -> PathBuf {
        self.path.join("snapblk.toml")
    }

    /// The totals of hits and of traffic.
    pub fn counters(&self) -> PathBuf {
        self.path.join("counters")
    }

    /// The folder with the history of events.
    pub fn events(&self) -> PathBuf {
        self.path.join("events")
    }

    /// The folder of all hints.
    pub fn hints(&self) -> PathBuf {
        self.path.join("hints")
    }

    /// The hints of one disk or snapshot.
    pub fn hints_of(&self, record_part: impl Into<RecordPart>) -> PathBuf {
        self.hints().join(record_part.into().to_string())
    }

    /// Space that is set aside so that removing things works on a full disk.
    pub fn reserve(&self) -> PathBuf {
        self.path.join("reserve")
    }

    /// The store that is used when none is named.
    pub fn default_store(&self) -> PathBuf {
        self.path.join("store")
    }

    /// The kernel and busybox that `run` boots.
    pub fn guest(&self) -> PathBuf {
        self.path.join("guest")
    }

    /// The folder of all layers.
    pub fn layers(&self) -> PathBuf {
        self.path.join("layers")
    }

    /// The folder of one layer.
    pub fn layer(&self, id: LayerId) -> PathBuf {
        self.layers().join(id.to_string())
    }

    /// The folder that a layer is moved to just before it is deleted.
    pub fn trash(&self) -> PathBuf {
        self.path.join("trash")
    }

    /// The folder of locks and sockets, none of which matters after a reboot.
    pub fn run(&self) -> PathBuf {
        self.path.join("run")
    }

    /// Where the fill daemon listens.
    pub fn daemon_socket(&self) -> PathBuf {
        self.run().join("snapshotter.sock")
    }

    /// Where the heartbeat for the store at this URL listens.
    pub fn heartbeat_socket(&self, store: &str) -> PathBuf {
        let hash = blake3::hash(store.as_bytes()).to_hex();
        self.run().join(format!("heartbeat-{}.sock", &hash[..16]))
    }

    /// The lock on a hold. Each process that relies on the hold shares it, until a record needs the
    /// hold.
    pub fn hold_lock(&self, id: HoldId) -> PathBuf {
        self.run().join(format!("hold-{id}"))
    }

    /// What is known of the VM of a Firecracker that the user has started.
    pub fn firecracker_history(&self, pid: u32) -> PathBuf {
        self.run()
            .join(format!("{FIRECRACKER_HISTORY_PREFIX}{pid}"))
    }

    /// The process that a file in [`Self::run`] is about, if it is a [`Self::firecracker_history`].
    pub fn pid_of_firecracker_history(file_name: &str) -> Option<Pid> {
        let pid: u32 = file_name
            .strip_prefix(FIRECRACKER_HISTORY_PREFIX)?
            .parse()
            .ok()?;
        Pid::from_raw(pid.try_into().ok()?)
    }

    /// One of a disk's locks or sockets.
    pub fn run_file(&self, disk: RecordId, file: RunFile) -> PathBuf {
        let extension = match file {
            RunFile::WriterLock => "writer",
            RunFile::EditLock => "edit",
            RunFile::PushLock => "push",
            RunFile::LeaseLock => "lease",
            RunFile::ControlSocket => "control",
            RunFile::WorkerSocket => "worker",
            RunFile::VhostSocket => "sock",
            RunFile::VmSocket => "vm",
            RunFile::VmLog => "log",
            RunFile::ServedMark => "served",
        };
        self.run().join(format!("{disk}.{extension}"))
    }
}

/// The locks and sockets that a disk can have.
#[derive(Clone, Copy, Debug)]
pub enum RunFile {
    /// Held by the one process that may write the overlay.
    WriterLock,
    /// Held while the disk's record is being changed.
    EditLock,
    /// Held while the disk is being pushed.
    PushLock,
    /// Held by the one process that may take or release a lease for the disk.
    LeaseLock,
    /// Where the keeper takes commands.
    ControlSocket,
    /// Exists for a moment, while the keeper connects to a new worker.
    WorkerSocket,
    /// Where `serve` listens when it is given no socket.
    VhostSocket,
    /// Where `run` takes commands for its VM.
    VmSocket,
    /// The log of a detached `run`.
    VmLog,
    /// Exists from just before a server starts until it has shut down cleanly.
    ServedMark,
}

impl RunFile {
    /// Every kind of file.
    pub const ALL: [Self; 10] = [
        Self::ServedMark,
        Self::VmSocket,
        Self::VmLog,
        Self::ControlSocket,
        Self::WorkerSocket,
        Self::VhostSocket,
        Self::WriterLock,
        Self::PushLock,
        Self::LeaseLock,
        Self::EditLock,
    ];
}
