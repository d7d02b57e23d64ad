//! Decides at which call or request the fault of a command's process strikes.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use snapblk_snapshotter::simulation::{self, Fate};

/// An object that has this mode is archived. Writing it again gives it the usual mode.
pub const ARCHIVED_MODE: u32 = 0o700;

/// What goes wrong during one command. Calls and requests are counted from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The command is killed in place of this sync, rename or deletion.
    Kill { call: u32 },
    /// The store is unreachable from this request on.
    Outage { request: u32 },
    /// This request takes effect, but its reply is lost.
    LostReply { request: u32 },
    /// Just before this request, another host collects the store's garbage with no grace period.
    Collection { request: u32 },
}

/// The surroundings of one process.
pub struct Conditions {
    pub store: PathBuf,
    pub fault: Option<Fault>,
    pub clock_offset_seconds: i64,
    /// What the other host does for [`Fault::Collection`].
    pub collect_garbage: Box<dyn Fn() + Send + Sync>,
}

/// This is set only in a forked process, so the test harness itself meets no fault.
static CONDITIONS: OnceLock<Conditions> = OnceLock::new();
static CALLS: AtomicU32 = AtomicU32::new(0);
static REQUESTS: AtomicU32 = AtomicU32::new(0);
/// While this is set, the requests are the other host's, and are not counted.
static IS_COLLECTING: AtomicBool = AtomicBool::new(false);

/// Puts this process under the given conditions for the rest of its life.
pub fn install(conditions: Conditions) {
    CONDITIONS.get_or_init(|| conditions);
    simulation::FATE.get_or_init(|| fate_of_request);
}

/// Counts a sync, a rename or a deletion. Returns whether the process must die in its place.
pub fn count_call() -> bool {
    let Some(conditions) = CONDITIONS.get() else {
        return false;
    };
    let Some(Fault::Kill { call }) = conditions.fault else {
        return false;
    };
    CALLS.fetch_add(1, Ordering::SeqCst) == call
}

fn fate_of_request(key: &str) -> Fate {
    let conditions = CONDITIONS.get().unwrap();
    if !IS_COLLECTING.load(Ordering::SeqCst) {
        let number = REQUESTS.fetch_add(1, Ordering::SeqCst);
        match conditions.fault {
            Some(Fault::Outage { request }) if number >= request => return Fate::Refused,
            Some(Fault::LostReply { request }) if number == request => return Fate::Unanswered,
            Some(Fault::Collection { request }) if number == request => {
                IS_COLLECTING.store(true, Ordering::SeqCst);
                (conditions.collect_garbage)();
                IS_COLLECTING.store(false, Ordering::SeqCst);
            }
            _ => {}
        }
    }

    if is_archived(&conditions.store.join(key)) {
        Fate::Archived
    } else {
        Fate::Answered
    }
}

pub fn is_archived(object: &Path) -> bool {
    let Ok(metadata) = fs::metadata(object) else {
        return false;
    };
    metadata.is_file() && metadata.permissions().mode() & 0o777 == ARCHIVED_MODE
}
