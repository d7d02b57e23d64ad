//! `cp`: copies a file or a folder to or from the VM of a `run`.

use std::ffi::OsString;
use std::io::BufReader;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use snapblk_cache::catalog::Kind;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Code, Result};

use super::control;
use crate::engine::host::Host;
use crate::vm::guest::copy::{self, Sender};
use crate::vm::guest::protocol::{CopyTarget, Task, Totals};

/// One of the two arguments of `cp`.
#[derive(Clone, Debug)]
pub enum Place {
    Host(PathBuf),
    Guest { disk: Reference, path: PathBuf },
}

pub struct Copy {
    disk: Reference,
    source: PathBuf,
    target: PathBuf,
    is_into_guest: bool,
}

impl Copy {
    pub fn new(source: Place, target: Place) -> Result<Self> {
        let (disk, source, target, is_into_guest) = match (source, target) {
            (Place::Host(source), Place::Guest { disk, path }) => (disk, source, path, true),
            (Place::Guest { disk, path }, Place::Host(target)) => (disk, path, target, false),
            _ => {
                return Err(Code::Usage.error(
                    "exactly one of the source and the target must be in a VM, as DISK:PATH",
                ));
            }
        };
        Ok(Self {
            disk,
            source,
            target,
            is_into_guest,
        })
    }

    /// What is being done, for an error.
    pub fn doing(&self) -> String {
        let direction = if self.is_into_guest { "to" } else { "from" };
        format!("cannot copy {direction} \"{}\"", self.disk)
    }

    /// Has the guest begin its side. This is the only step that needs the root.
    pub fn connect(&self, host: &Host) -> Result<UnixStream> {
        let disk = host.get(&self.disk, Kind::Disk)?;
        let task = if self.is_into_guest {
            Task::Receive(self.target())
        } else {
            Task::Send(self.source.clone().into())
        };
        control::open_task(host, disk.record.id, task)
    }

    pub fn transfer(&self, guest: &UnixStream) -> Result<Totals> {
        if !self.is_into_guest {
            return copy::receive(&self.target(), Sender::Guest, BufReader::new(guest));
        }
        let sent = copy::send(&self.source, guest);
        if sent.is_err() {
            // The guest may have hung up already.
            let _ = guest.shutdown(Shutdown::Write);
        }
        // A guest that fails hangs up, which fails our side too. Its answer has the cause.
        match copy::read_answer(guest) {
            Some(answer) => answer.and(sent),
            None => sent.and(Err(Code::Failed
                .error("the VM stopped, or was suspended, before the copy was complete"))),
        }
    }

    fn target(&self) -> CopyTarget {
        CopyTarget {
            path: self.target.clone().into(),
            name: name_of(&self.source),
        }
    }
}

/// A source such as `folder/.` has no name, and stands for what the folder holds.
fn name_of(source: &Path) -> Option<OsString> {
    if source.as_os_str().as_encoded_bytes().ends_with(b"/.") {
        return None;
    }
    source.file_name().map(OsString::from)
}
