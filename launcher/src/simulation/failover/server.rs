//! The steps that an actor can take, each through the functions that `serve` and the heartbeat call.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use snapblk_cache::Result;
use snapblk_cache::catalog::{Entry, Kind};
use snapblk_cache::model::id::HeartbeatId;
use snapblk_cache::model::lease::{Length, Member, Renewal, Uptime, Verdict};
use snapblk_cache::model::persistence::Policy;
use snapblk_snapshotter::jobs::Collect;
use snapblk_snapshotter::simulation;

use super::actor::clock;
use crate::engine::commands::create::{self, Recipe};
use crate::engine::commands::{gc, revert};
use crate::engine::host::{Host, HostConfig};
use crate::engine::lease::{Claim, Lease, Standing};
use crate::engine::persist::{self, LeasedDisk, Streaks};
use crate::engine::serve;
use crate::simulation::commands::PERSISTENT_DISK;
use crate::simulation::observe::{Observer, Seen};
use crate::simulation::serving;

pub const LENGTH: Duration = Duration::from_secs(10);
/// This leaves a block of its own for each write of a schedule.
const DISK_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    Create {
        keep: Option<u64>,
    },
    /// Takes a first look at the lease, or another.
    Look,
    /// Takes the lease, whatever the last look has shown, and catches up.
    Take(Option<Member>),
    Renew(Renewal),
    Write {
        tag: u8,
    },
    Push,
    /// Pushes one last time, and releases the lease.
    Stop,
    PushOwed,
    Revert,
    Beat {
        heartbeat: HeartbeatId,
        number: u64,
        members: Vec<u64>,
    },
    Collect,
    Observe,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    IsFree,
    IsRenewed,
    WaitUntil(Uptime),
    /// The server holds the lease, and may write until then.
    Holds(Uptime),
    /// Another host has the lease.
    Lost,
    /// These members have a notice.
    Beaten {
        contested: Vec<u64>,
    },
    Observed(Vec<Seen>),
}

pub struct Server {
    config: HostConfig,
    store: PathBuf,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    Stopped,
    Watching(LeasedDisk, Box<Claim>),
    Serving(LeasedDisk, Box<Lease>, Box<Streaks>),
}

impl Server {
    pub fn new(root: &Path, store: &Path) -> Self {
        Self {
            config: HostConfig::new(Some(root), store.to_str(), None).unwrap(),
            store: store.into(),
            state: State::Stopped,
        }
    }

    pub fn take(&mut self, step: Step) -> Result<Outcome> {
        match step {
            Step::Beat {
                heartbeat,
                number,
                members,
            } => {
                let url = self.store.to_str().unwrap();
                let contested =
                    simulation::beat(self.config.root(), url, heartbeat, number, members)?;
                Ok(Outcome::Beaten { contested })
            }
            Step::Observe => {
                let mut observer = Observer::of_store(self.config.root().path(), &self.store);
                Ok(Outcome::Observed(observer.observe_store()))
            }
            Step::Collect => {
                let request = Collect {
                    prune_tombstones: true,
                    ..Collect::default()
                };
                gc::gc_remote(&self.config.open()?, request, |_| Ok(()))?;
                Ok(Outcome::Done)
            }
            Step::Create { keep } => create_disk(&self.config.open()?, keep),
            step => {
                let host = &self.config.open()?;
                let disk = host.get(&PERSISTENT_DISK.parse()?, Kind::Disk)?;
                self.take_with_disk(host, disk, step)
            }
        }
    }

    /// A failure to look at the lease, or to take it, ends the server.
    fn take_with_disk(&mut self, host: &Host, disk: Entry, step: Step) -> Result<Outcome> {
        let policy = Policy::default();
        if let State::Serving(_, lease, streaks) = &mut self.state {
            match step {
                Step::Renew(renewal) if lease.renew(host, renewal)? == Standing::NotLost => {
                    return Ok(Outcome::Holds(lease.deadline()));
                }
                Step::Renew(_) => return Ok(Outcome::Lost),
                Step::Write { tag } => {
                    let (disk, _) = serve::prepare(host, disk, &serving::options(), true)?;
                    serving::write(host, &disk.record, tag, || ())?;
                    return Ok(Outcome::Done);
                }
                Step::Push => {
                    persist::push_continuously(host, &disk, policy, streaks)?;
                    return Ok(Outcome::Done);
                }
                _ => {}
            }
        }

        match (std::mem::take(&mut self.state), step) {
            (State::Stopped, Step::Look) => {
                let leased = LeasedDisk::lock(host, &disk)?.expect("it is leased");
                let claim = leased.claim(&disk, clock)?;
                Ok(self.watch(leased, claim))
            }
            (State::Watching(leased, mut claim), Step::Look) => {
                claim.look_again(host)?;
                Ok(self.watch(leased, *claim))
            }
            (State::Watching(leased, mut claim), Step::Take(member)) => {
                let Some(lease) = claim.take(host, member)? else {
                    return Ok(self.watch(leased, *claim));
                };
                persist::catch_up_as_holder(host, disk)?;
                let outcome = Outcome::Holds(lease.deadline());
                let streaks = Streaks::new(self.config.clone());
                self.state = State::Serving(leased, Box::new(lease), Box::new(streaks));
                Ok(outcome)
            }
            (State::Serving(leased, _, streaks), Step::Stop) => {
                drop(streaks);
                let pushed = persist::push_changes(host, &disk, policy);
                drop(leased);
                persist::release_lease(host, &disk);
                pushed.map(|_| Outcome::Done)
            }
            (State::Stopped, Step::PushOwed) => {
                let pushed = persist::push_owed(host, &disk);
                persist::release_lease(host, &disk);
                pushed.map(|_| Outcome::Done)
            }
            (State::Stopped, Step::Revert) => {
                let latest = format!("{PERSISTENT_DISK}@latest").parse()?;
                revert::revert(host, &PERSISTENT_DISK.parse()?, &latest)?;
                Ok(Outcome::Done)
            }
            (_, step) => panic!("{step:?} is out of place"),
        }
    }

    fn watch(&mut self, leased: LeasedDisk, claim: Claim) -> Outcome {
        let outcome = match claim.verdict() {
            Verdict::Free => Outcome::IsFree,
            Verdict::WaitUntil(end) => Outcome::WaitUntil(end),
            Verdict::Renewed => return Outcome::IsRenewed,
        };
        self.state = State::Watching(leased, Box::new(claim));
        outcome
    }
}

fn create_disk(host: &Host, keep: Option<u64>) -> Result<Outcome> {
    let recipe = Recipe {
        size_bytes: Some(DISK_BYTES),
        persist: Some(Policy {
            keep,
            ..Policy::default()
        }),
        lease: Some(Length::new(LENGTH)?),
        ..Recipe::default()
    };
    create::create(host, &PERSISTENT_DISK.parse()?, &recipe)?;
    Ok(Outcome::Done)
}
