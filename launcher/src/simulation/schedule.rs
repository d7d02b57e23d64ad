//! Draws the steps of one seed, and checks the promises after each.

use std::time::Duration;

use fastrand::Rng;
use snapblk_cache::Code;

use super::Tally;
use super::commands::{BOX, Command, DISK, Life, Report};
use super::observe::Seen;
use super::process::Trouble;
use super::promises::{Excuse, Promises, local};
use super::world::{self, HOSTS, World};

const STEPS: usize = 50;
/// What a hundred schedules must have seen, or they would prove little.
pub const EXPECTED: [&str; 17] = [
    "adopted",
    "altered",
    "archived",
    "catalog deleted",
    "catalog rolled back",
    "copied",
    "diverged",
    "emptied",
    "evicted",
    "exported",
    "killed",
    "pushed",
    "swapped",
    "took",
    "unavailable",
    "unmounted",
    "wrote",
];

pub struct Schedule {
    random: Rng,
    world: World,
    promises: Promises,
    pub trace: Vec<String>,
    tally: Tally,
    last_tag: u8,
    /// The hosts that still know the ID of a store that has been lost.
    must_adopt: [bool; HOSTS],
    has_copied_root: bool,
    /// Whether any copy has been destroyed or removed, which can explain a command that finds damage.
    has_losses: bool,
}

impl Schedule {
    pub fn new(seed: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            world: World::new(),
            promises: Promises::default(),
            trace: Vec::new(),
            tally: Tally::new(),
            last_tag: 0,
            must_adopt: [false; HOSTS],
            has_copied_root: false,
            has_losses: false,
        }
    }

    pub fn play(&mut self, tally: &mut Tally) {
        self.promises.keep = self.random.choice([None, None, Some(1), Some(2)]).unwrap();
        self.introduce_store();
        // Some schedules are calm, so that long histories come about too.
        let harm_percent = self.random.choice([0, 10, 10, 25]).unwrap();
        for _ in 0..STEPS {
            let host = self.random.usize(..HOSTS);
            if !self.world.is_mounted() && self.random.u8(..4) == 0 {
                self.remount();
            } else if self.must_adopt[host] && self.world.is_mounted() && self.random.bool() {
                self.adopt(host);
            } else if self.random.u8(..100) < harm_percent {
                self.harm(host);
            } else {
                let (command, trouble) = (self.draw_command(host), self.draw_trouble());
                self.run(host, &command, trouble);
            }
        }
        self.export_everything();
        self.tally
            .iter()
            .for_each(|(kind, count)| *tally.entry(kind).or_default() += count);
    }

    /// A host that has never seen the store cannot tell it from an empty mount point.
    fn introduce_store(&mut self) {
        self.run(0, &Command::CreateDisk { from: None }, None);
        let life = Life {
            is_killed: false,
            write: Some(self.next_tag()),
            ..self.draw_life(DISK)
        };
        self.run(0, &Command::Live(life), None);
        self.run(
            0,
            &Command::Push {
                name: DISK.into(),
                under: Some("line".into()),
            },
            None,
        );
        for host in 0..HOSTS {
            self.world.run(host, &Command::ListRemote, None);
            self.world.back_up_catalog(host);
        }
    }

    fn draw_command(&mut self, host: usize) -> Command {
        let disk = if self.random.u8(..5) < 3 { BOX } else { DISK };
        let has_disk = local(&self.promises.last.hosts[host], disk).is_some();
        let (own, stored) = (self.draw_local_snapshot(host), self.draw_generation());
        let any = if self.random.bool() {
            own.clone().unwrap_or(stored.clone())
        } else {
            stored.clone()
        };
        match (self.random.u8(..100), own) {
            (0..52, _) if !has_disk && disk == BOX => Command::CreateBox {
                keep: self.promises.keep,
            },
            (0..52, _) if !has_disk => Command::CreateDisk {
                from: (self.random.u8(..5) > 0).then_some(any),
            },
            (0..30, _) => Command::Live(self.draw_life(disk)),
            (30..40, _) => Command::Snapshot {
                disk,
                name: format!("s{}", self.trace.len()),
            },
            (40..44, _) if disk == BOX => Command::Revert {
                disk,
                to: format!("{BOX}@latest"),
            },
            (40..44, _) => Command::Revert { disk, to: any },
            (44..49, _) => {
                let under = (disk == BOX || self.random.bool()).then(|| "line".into());
                Command::Push {
                    name: disk.into(),
                    under,
                }
            }
            (49..52, _) => Command::Remove(disk.into()),
            (52..60, Some(name)) => Command::Push { name, under: None },
            (60..62, Some(name)) => Command::Remove(name),
            (62..63, Some(name)) => Command::Verify {
                name,
                remote: false,
            },
            (52..69, _) => Command::PushOwed,
            (69..72, _) => Command::Pull(stored),
            (72..77, _) => Command::Export(any),
            (77..79, _) => Command::Verify {
                name: stored,
                remote: true,
            },
            (79..83, _) => Command::RemoveRemote(stored),
            (83..86, _) => Command::Gc,
            (86..91, _) => Command::GcRemote {
                grace: Duration::from_secs(3600 * self.random.u64(..2)),
            },
            _ => Command::Prune,
        }
    }

    fn draw_life(&mut self, disk: &'static str) -> Life {
        let write = (self.random.u8(..5) > 0).then(|| self.next_tag());
        Life {
            disk,
            fills: self.random.bool(),
            copy_to: None,
            write,
            is_killed: self.random.u8(..6) == 0,
        }
    }

    fn next_tag(&mut self) -> u8 {
        self.last_tag += 1;
        self.last_tag
    }

    fn draw_local_snapshot(&mut self, host: usize) -> Option<String> {
        let names = Vec::from_iter(self.promises.hosts[host].snapshots.keys());
        names
            .get(self.random.usize(..).checked_rem(names.len())?)
            .map(|name| name.to_string())
    }

    fn draw_generation(&mut self) -> String {
        let stored = &self.promises.last.store;
        match (
            self.random.bool(),
            self.random.usize(..).checked_rem(stored.len()),
        ) {
            (_, None) => "line@latest".into(),
            (true, Some(at)) => format!("{}@latest", stored[at].name),
            (false, Some(at)) => format!("{}@{}", stored[at].name, stored[at].generation.unwrap()),
        }
    }

    fn draw_trouble(&mut self) -> Option<Trouble> {
        // Most commands are short, and a push is long.
        let length = self.random.choice([8, 24, 80]).unwrap();
        match self.random.u8(..20) {
            0..3 => Some(Trouble::Kill(self.random.u32(..length))),
            3 => Some(Trouble::Outage(self.random.u32(..length / 4))),
            4..6 => Some(Trouble::LostReply(self.random.u32(..length / 4))),
            6..8 => Some(Trouble::Collection(self.random.u32(..length / 4))),
            _ => None,
        }
    }

    fn run(&mut self, host: usize, command: &Command, trouble: Option<Trouble>) {
        let collects = matches!(command, Command::GcRemote { .. })
            || matches!(trouble, Some(Trouble::Collection(_)));
        if collects && self.has_copied_root {
            // Copies share their holds. Each one's hourly gc writes again what the other has dropped, well within
            // the grace period that these schedules leave out.
            (0..2 * HOSTS).for_each(|host| drop(self.world.run(host % HOSTS, &Command::Gc, None)));
        }
        let reports = self.attempt(host, command, trouble);
        self.check_outcome(host, command, trouble, &reports);
        let excuse = match command {
            Command::Remove(_) => Excuse::RemovedHere,
            Command::RemoveRemote(_) => Excuse::RemovedRemote,
            _ => Excuse::None,
        };
        self.has_losses |= excuse == Excuse::RemovedRemote;
        let after = self.world.observe();
        self.promises.hear(host, command, &reports, &after);
        self.promises.check(after, excuse);
    }

    fn attempt(&mut self, host: usize, command: &Command, trouble: Option<Trouble>) -> Vec<Report> {
        self.trace
            .push(format!("host {host}: {command:?}, with {trouble:?}"));
        let reports = self.world.run(host, command, trouble);
        for report in &reports {
            let (kind, detail) = match report {
                Report::Wrote(_) => ("wrote", String::new()),
                Report::Took(entry) => ("took", entry.record.id.to_string()),
                Report::Pushed(entry) => ("pushed", format!("{entry} {}", entry.record.id)),
                Report::Exported(..) => ("exported", String::new()),
                Report::Evicted(layers @ 1..) => ("evicted", layers.to_string()),
                Report::Ended(Err(error)) if error.code == Code::Diverged => {
                    ("diverged", String::new())
                }
                Report::Ended(Err(error)) if error.code == Code::Unavailable => {
                    ("unavailable", error.to_string())
                }
                Report::Ended(Err(error)) => ("failed", error.to_string()),
                _ => continue,
            };
            self.note(kind, &detail);
        }
        if !matches!(reports.last(), Some(Report::Ended(_))) {
            self.note("killed", "");
        }
        reports
    }

    fn note(&mut self, kind: &'static str, detail: &str) {
        *self.tally.entry(kind).or_default() += 1;
        self.trace
            .last_mut()
            .unwrap()
            .push_str(&format!("; {kind} {detail}"));
    }

    /// Refusing everything would lose nothing either, so a failure needs a reason.
    fn check_outcome(
        &self,
        host: usize,
        command: &Command,
        trouble: Option<Trouble>,
        reports: &[Report],
    ) {
        let Some(Report::Ended(Err(error))) = reports.last() else {
            return;
        };
        let has_store = self.world.is_mounted() && !self.must_adopt[host];
        let is_calm = has_store && trouble.is_none();
        let has_reason = match error.code {
            Code::NotFound | Code::Exists | Code::Diverged | Code::Usage => true,
            Code::Corrupt => self.has_losses || !has_store || self.promises.keep.is_some(),
            Code::Unavailable => self.has_losses || !is_calm,
            _ => !is_calm,
        };
        assert!(has_reason, "nothing explains the failure");
        if let Command::Export(name) = command {
            let is_promised = self.promises.hosts[host].snapshots.contains_key(name);
            assert!(
                !(is_calm && is_promised),
                "a snapshot that can be read is not exported"
            );
        }
    }

    fn harm(&mut self, host: usize) {
        let kind = self.random.u8(..20);
        self.trace.push(format!("host {host}: harm"));
        match kind {
            0..6 => {
                let Some(harm) = self.world.harm_an_object(&mut self.random) else {
                    return;
                };
                self.note(harm, "an object");
                self.destroyed();
            }
            6..10 if self.world.is_mounted() && !self.must_adopt.contains(&true) => {
                let is_swapped = self.random.bool();
                self.world.unmount(is_swapped);
                self.note(
                    if is_swapped { "swapped" } else { "unmounted" },
                    "the store",
                );
            }
            10 if self.world.is_mounted() => {
                self.world.empty_store();
                self.must_adopt = [true; HOSTS];
                self.note("emptied", "the store");
                self.destroyed();
            }
            11..15 => self.lose_catalog(host),
            15..19 => self.copy_root(host, (host + 1) % HOSTS),
            _ => self.world.back_up_catalog(host),
        }
    }

    fn destroyed(&mut self) {
        self.has_losses = true;
        self.promises.check(self.world.observe(), Excuse::Destroyed);
    }

    fn remount(&mut self) {
        self.trace.push("the store is mounted again".into());
        self.world.remount();
    }

    fn adopt(&mut self, host: usize) {
        self.must_adopt[host] = false;
        self.run(host, &Command::Recover { adopt_store: true }, None);
        self.note("adopted", "");
    }

    /// The timers run before anyone notices, and the first recovery may be killed.
    fn lose_catalog(&mut self, host: usize) {
        let harm = self.world.harm_catalog(host, &mut self.random);
        self.note(harm, "");
        for command in [Command::Gc, Command::Prune] {
            self.attempt(host, &command, None);
        }
        let recover = Command::Recover { adopt_store: false };
        let kill = Trouble::Kill(self.random.u32(..30));
        self.attempt(host, &recover, Some(kill));
        self.run(host, &recover, None);
        self.world.back_up_catalog(host);
    }

    fn copy_root(&mut self, from: usize, to: usize) {
        let disk = if self.random.bool() { BOX } else { DISK };
        let life = Life {
            copy_to: Some(self.world.root(to)),
            is_killed: true,
            ..self.draw_life(disk)
        };
        let command = Command::Live(life);
        let reports = if self.random.bool() {
            self.attempt(from, &command, None)
        } else {
            Vec::new()
        };
        let is_served = matches!(reports.first(), Some(Report::Holds(_)));
        if !is_served {
            world::copy_root(&self.world.root(from), &self.world.root(to));
        }
        self.note("copied", &format!("to host {to}"));

        let after = self.world.observe();
        let (before_copy, after_copy) = reports.split_at(usize::from(is_served));
        self.promises.hear(from, &command, before_copy, &after);
        self.promises.hosts[to] = self.promises.hosts[from].clone();
        self.promises.hear(from, &command, after_copy, &after);
        self.promises.check(after, Excuse::RemovedHere);
        self.must_adopt[to] = self.must_adopt[from];
        self.has_copied_root = true;
        self.world.back_up_catalog(to);
    }

    /// What the observer can read, the product can read too.
    fn export_everything(&mut self) {
        if !self.world.is_mounted() {
            self.remount();
        }
        for host in 0..HOSTS {
            if self.must_adopt[host] {
                self.adopt(host);
            }
            for name in self.promises.hosts[host].snapshots.clone().into_keys() {
                self.run(host, &Command::Export(name), None);
            }
        }
        let is_readable = |seen: &&Seen| seen.contents.is_some();
        if let Some(seen) = self.promises.last.store.iter().rfind(is_readable).cloned() {
            let command = Command::Export(format!("{}@{}", seen.name, seen.generation.unwrap()));
            let reports = self.attempt(0, &command, None);
            assert!(
                matches!(&reports[0], Report::Exported(_, read) if seen.contents.as_ref() == Some(read))
            );
        }
    }
}
