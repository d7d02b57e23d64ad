//! The root: the folder with this host's catalog and layers, and where each thing lies in it.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::host::medium;
use crate::model::id::{HoldId, LayerId, RecordId};
use crate::model::part::Subject;
use crate::{Context, Result};

/// A root whose folders exist. Paths in it use IDs, never names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Root(#[serde(with = "crate::model::serde_path")] PathBuf);

impl Root {
    /// Opens a root, creating it if need be. Only its owner can enter a new one.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let root = Self(std::path::absolute(path)?);
            let folders = [root.layers(), root.trash(), root.run()];
            if !folders.iter().all(|folder| folder.is_dir()) {
                for folder in folders {
                    DirBuilder::new()
                        .recursive(true)
                        .mode(0o700)
                        .create(folder)?;
                }
                // Any of the folders above may be new too. One that we cannot read is not.
                medium::sync_folder(&root.0)?;
                root.0
                    .ancestors()
                    .skip(1)
                    .for_each(|folder| _ = medium::sync_folder(folder));
            }
            std::io::Result::Ok(root)
        };
        open().context(|| {
            format!(
                "cannot use {} as the root (choose another with --root)",
                path.display()
            )
        })
    }

    /// The folder itself.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Whether a path leads into the root.
    pub fn contains(&self, path: &Path) -> bool {
        let resolved = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
        path.is_absolute() && resolved(path).starts_with(resolved(&self.0))
    }

    /// The SQLite catalog.
    pub fn catalog(&self) -> PathBuf {
        self.0.join("catalog.db")
    }

    /// The second copy of the catalog.
    pub fn journal(&self) -> PathBuf {
        self.0.join("journal")
    }

    /// Held while the journal is written.
    pub fn journal_lock(&self) -> PathBuf {
        self.0.join("journal.lock")
    }

    /// Where `recover` puts the files that it cannot use.
    pub fn lost_and_found(&self) -> PathBuf {
        self.0.join("lost+found")
    }

    /// The settings.
    pub fn config(&self) -> PathBuf {
        self.0.join("snapblk.toml")
    }

    /// The totals of hits and of traffic.
    pub fn counters(&self) -> PathBuf {
        self.0.join("counters")
    }

    /// The folder of all hints.
    pub fn hints(&self) -> PathBuf {
        self.0.join("hints")
    }

    /// The hints of one disk or snapshot.
    pub fn hints_of(&self, of: impl Into<Subject>) -> PathBuf {
        self.hints().join(of.into().to_string())
    }

    /// Space that is set aside so that removing things works on a full disk.
    pub fn reserve(&self) -> PathBuf {
        self.0.join("reserve")
    }

    /// The store that is used when none is named.
    pub fn default_store(&self) -> PathBuf {
        self.0.join("store")
    }

    /// The kernel and busybox that `run` boots.
    pub fn guest(&self) -> PathBuf {
        self.0.join("guest")
    }

    /// The folder of all layers.
    pub fn layers(&self) -> PathBuf {
        self.0.join("layers")
    }

    /// The folder of one layer.
    pub fn layer(&self, id: LayerId) -> PathBuf {
        self.layers().join(id.to_string())
    }

    /// Layers on their way out.
    pub fn trash(&self) -> PathBuf {
        self.0.join("trash")
    }

    /// Locks and sockets, none of which matters after a reboot.
    pub fn run(&self) -> PathBuf {
        self.0.join("run")
    }

    /// Where the fill daemon listens.
    pub fn daemon_socket(&self) -> PathBuf {
        self.run().join("snapshotter.sock")
    }

    /// The lock that whoever relies on a hold shares, until a record needs the hold.
    pub fn hold_lock(&self, id: HoldId) -> PathBuf {
        self.run().join(format!("hold-{id}"))
    }

    /// One of a disk's locks or sockets.
    pub fn run_file(&self, disk: RecordId, file: RunFile) -> PathBuf {
        let ending = match file {
            RunFile::WriterLock => "writer",
            RunFile::EditLock => "edit",
            RunFile::PushLock => "push",
            RunFile::ControlSocket => "control",
            RunFile::WorkerSocket => "worker",
            RunFile::VhostSocket => "sock",
            RunFile::VmSocket => "vm",
            RunFile::VmLog => "log",
            RunFile::ServedMark => "served",
        };
        self.run().join(format!("{disk}.{ending}"))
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
    /// Where the keeper takes commands.
    ControlSocket,
    /// Exists for a moment, while the keeper connects to a new worker.
    WorkerSocket,
    /// Where `serve` listens when it is given no socket.
    VhostSocket,
    /// Where `run` takes commands for its VM.
    VmSocket,
    /// What a detached `run` has to say.
    VmLog,
    /// Exists from just before a server starts until it has ended in order.
    ServedMark,
}

impl RunFile {
    /// All of them.
    pub const ALL: [Self; 9] = [
        Self::ServedMark,
        Self::VmSocket,
        Self::VmLog,
        Self::ControlSocket,
        Self::WorkerSocket,
        Self::VhostSocket,
        Self::WriterLock,
        Self::PushLock,
        Self::EditLock,
    ];
}
