//! Decides whether `run` can resume a suspended VM, and explains if it cannot.

use snapblk_cache::catalog::{Entry, Platform};
use snapblk_cache::{Code, Error, Result};

use crate::vm::guest::protocol;
use crate::vm::resume;
use crate::vm::vmm::Vm;

/// Adds to an error that the disk has a suspended VM, and how to do without that.
pub fn explain(error: Error, disk: &Entry) -> Error {
    let message = format!(
        "cannot resume the VM of \"{disk}\": {error}. \
         To drop its memory and boot the disk alone, add --boot"
    );
    Error { message, ..error }
}

/// Readies `vm` for a resume, or refuses a VM that `run` cannot resume on this host.
pub fn prepare(vm: &mut Vm, suspended_on: &Platform) -> Result<()> {
    vm.prepare_resume()?;
    for warning in resume::check_host(suspended_on)? {
        tracing::warn!("{warning}");
    }

    match suspended_on.guest_protocol {
        Some(protocol::VERSION) => Ok(()),
        Some(_) => Err(Code::Unsupported
            .error("a later release of snapblk suspended it; upgrade snapblk on this host")),
        None => Err(Code::Unsupported
            .error("it was not started by \"snapblk run\", so load it into your own Firecracker with \"snapblk resume\"")),
    }
}
