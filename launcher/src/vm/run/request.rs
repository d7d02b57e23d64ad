//! What other commands may ask of the `run` that has a disk's VM.
//!
//! That `run` may be of an earlier release, so no name that is serialized here may change.

use serde::{Deserialize, Serialize};
use snapblk_cache::model::name::Name;
use snapblk_cache::{Code, Error};
use snapblk_snapshotter::jobs::Annotations;

use crate::engine::commands::snapshot::With;
use crate::vm::guest::protocol::Task;

/// One request, on a connection of its own. Each is answered with a `Result`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// After the answer, the connection carries the console's frames.
    Attach,
    /// The answer is the command's exit status, and comes once the backend has stopped.
    Stop,
    /// The answer is the snapshot that was taken. Unless the VM keeps running, it comes once the
    /// backend has stopped.
    Suspend(SuspendRequest),
    /// The same for a request that has `with`, which the first release would ignore in a `Suspend`.
    SuspendWith(SuspendRequest),
    /// The disk or a volume has grown, and the guest should be told.
    Grown,
    /// After the answer, the connection carries the bytes of the task's stream.
    Task(Task),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SuspendRequest {
    /// The new snapshot's name.
    pub name: Name,
    #[serde(rename = "marks")]
    pub annotations: Annotations,
    #[serde(rename = "keeps_running")]
    pub keep_running: bool,
    #[serde(default)]
    pub with: Vec<With>,
}

/// The answer to a suspend when the VM's disk is served over vhost-user.
pub fn not_suspendable() -> Error {
    Code::Usage.error(
        "its disk is a vhost-user drive, and stock Firecracker refuses to snapshot a VM that has \
         one. Next time, start the VM with \"snapblk run --suspendable\", or on a file from \
         \"snapblk mount\". To save only the disk now, use \"snapblk snapshot\"",
    )
}

#[cfg(test)]
mod tests {
    use snapblk_tests::messages::assert_released;

    use super::*;

    #[test]
    fn a_vm_that_the_first_release_runs_can_still_be_asked() {
        let suspend = r#"{"Suspend":{"name":"a","keeps_running":false,"marks":{"labels":{"k":"v"},"ttl":null}}}"#;
        assert_released::<Request>(&[r#""Attach""#, r#""Stop""#, r#""Grown""#, suspend]);
    }
}
