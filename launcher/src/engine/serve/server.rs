//! Opens and runs whichever front end a disk is served through.

use std::fs::File;
use std::os::unix::net::UnixDatagram;

use snapblk_backend::fuse::{self, Mount};
use snapblk_backend::metrics::Meters;
use snapblk_backend::owner::ServerEvent;
use snapblk_backend::owner::control::Status;
use snapblk_backend::vhost::keeper::{self, Keeper};
use snapblk_cache::Result;
use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::model::id::RecordId;

use super::options::{FrontEnd, ServeOptions};

/// Either of the two front ends, once it has the disk.
pub enum Server {
    Keeper(Box<Keeper>),
    Mount(Box<Mount>),
}

impl Server {
    /// `daemon` is the socket on which the server asks the fill daemon for missing frames. `meters` is the
    /// memory from [`Meters::create`].
    pub fn open(
        catalog: Catalog,
        disk: RecordId,
        front_end: FrontEnd,
        serve_options: ServeOptions,
        daemon: UnixDatagram,
        meters: File,
    ) -> Result<Self> {
        let ServeOptions {
            options,
            worker_command,
            ..
        } = serve_options;
        match front_end {
            FrontEnd::Socket {
                listen,
                once,
                drive,
            } => {
                let default_path = catalog.root().run_file(disk, RunFile::VhostSocket);
                let plan = keeper::Plan {
                    disk,
                    once,
                    worker: worker_command,
                    drive,
                    options,
                    daemon,
                    meters,
                };
                let keeper = Keeper::open(catalog, plan, || listen.into_socket(default_path))?;
                Ok(Self::Keeper(Box::new(keeper)))
            }
            FrontEnd::File(target) => {
                let plan = fuse::Plan {
                    backing: fuse::Backing::Disk(disk),
                    site: target.site,
                    is_shared: target.is_shared,
                    for_user: target.owner,
                    cache: target.cache,
                    exit_when_unused: target.exit_when_unused,
                    worker: worker_command,
                    options,
                    daemon,
                    meters,
                };
                let mount = Mount::open(catalog, plan)?;
                Ok(Self::Mount(Box::new(mount)))
            }
        }
    }

    pub fn status(&self) -> Status {
        match self {
            Self::Keeper(keeper) => keeper.status(),
            Self::Mount(mount) => mount.status(),
        }
    }

    pub fn meters(&self) -> &Meters {
        match self {
            Self::Keeper(keeper) => keeper.meters(),
            Self::Mount(mount) => mount.meters(),
        }
    }

    pub fn run(self, report: impl FnMut(ServerEvent)) -> Result<()> {
        match self {
            Self::Keeper(keeper) => keeper.run(report),
            Self::Mount(mount) => mount.run(report),
        }
    }
}
