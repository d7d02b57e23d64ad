//! Uploads what was captured of a disk, and gives it a name in the store.

use snapblk_cache::catalog::{Entry, Limits, Record};
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::limits::MAX_NAME_BYTES;
use snapblk_cache::model::name::Name;
use snapblk_cache::model::persistence::Persistence;
use snapblk_cache::{Code, Result};
use snapblk_snapshotter::jobs::{self, Pushed, Succession, Trimmed};

use super::streaks::Streaks;
use crate::engine::host::Host;
use crate::engine::{hints, lease, snapshotter};

/// How much of an ID goes into the name of a disk that has diverged.
const BRANCH_ID_DIGITS: usize = 12;

/// The name that a plain push publishes, and which generations of that name it may follow.
///
/// A name that the user has requested gets one more generation. A record's own name must be new to
/// the store, so that it never follows a stranger's snapshot by accident.
pub fn name_and_succession(own_name: &Name, requested: Option<Name>) -> (Name, Succession) {
    match requested {
        Some(name) => (name, Succession::Next),
        None => (own_name.clone(), Succession::First),
    }
}

/// Runs a push. If the user has asked for a name whose lease a dead host has left, this first waits that out.
pub fn run_push(host: &Host, job: jobs::Push) -> Result<Pushed> {
    let may_wait = job.succession == Succession::Next;
    match snapshotter::run(host, job.clone()) {
        Err(error) if error.code == Code::Busy && may_wait && lease::outwait(host, &job.name)? => {
            snapshotter::run(host, job)
        }
        result => result,
    }
}

/// A captured disk on its way to the store.
pub struct Publisher<'a> {
    pub host: &'a Host,
    pub disk: &'a Entry,
    /// What was captured of the disk.
    pub snapshot: &'a Record,
    pub trimmed: Option<Trimmed>,
    /// How many generations of the name to keep, if not all.
    pub keep: Option<u64>,
    /// The limits that go with it, if it is persistent.
    pub limits: Option<Limits>,
    /// Whether the disk has diverged if another host has resumed its name.
    pub yields_to_resume: bool,
    /// What runs the job, if the disk is pushed continuously.
    pub streaks: Option<&'a Streaks>,
}

impl Publisher<'_> {
    pub fn publish(&self, name: Name, succession: Succession) -> Result<Pushed> {
        let disk_id = self.disk.record.id;
        hints::inherit(self.host, self.snapshot, disk_id);

        let snapshot = Entry::local(self.disk.name.clone(), self.snapshot.clone());
        let job = jobs::Push {
            writer: Some(disk_id),
            keep: self.keep,
            limits: self.limits,
            are_limits_new: self.limits.is_some()
                && self.host.catalog.has_unpushed_limits(disk_id)?,
            yields_to_resume: self.yields_to_resume && matches!(succession, Succession::After(_)),
            ..jobs::Push::new(snapshot, name, succession)
        };
        let pushed = match self.streaks {
            Some(streaks) => streaks.push(self.host, job)?,
            None => run_push(self.host, job)?,
        };
        Ok(Pushed {
            trim: self.trimmed.clone(),
            ..pushed
        })
    }

    /// Publishes a disk that has diverged, under a name that no other host's version has.
    pub fn publish_diverged(&self, persistence: &Persistence) -> Result<Pushed> {
        let name = match &persistence.saved_as {
            Some(name) => name.clone(),
            None => self.diverged_name(persistence.generation, self.disk.record.id)?,
        };
        match self.publish(name, Succession::First) {
            // A copy of this root has a disk with the same ID, and has taken the name. The
            // snapshot's ID is new, so no copy has that.
            Err(error) if error.code == Code::Exists => {
                let name = self.diverged_name(persistence.generation, self.snapshot.id)?;
                self.publish(name, Succession::First)
            }
            result => result,
        }
    }

    /// Returns `DISK.diverged-GENERATION-BRANCH`, with the disk's name shortened to fit.
    fn diverged_name(&self, generation: u64, branch: RecordId) -> Result<Name> {
        let branch = branch.to_string();
        let suffix = format!(".diverged-{generation}-{}", &branch[..BRANCH_ID_DIGITS]);

        let name = self.disk.name.as_str();
        let prefix_bytes = name.len().min(MAX_NAME_BYTES - suffix.len());
        let prefix = name[..prefix_bytes].trim_end_matches('/');
        Name::try_from(format!("{prefix}{suffix}"))
    }
}
