//! Plays the steps of one seed, and checks the promises after each.

use std::collections::BTreeMap;

use snapblk_cache::Code;

use super::commands::{Command, PERSISTENT_DISK, PLAIN_DISK};
use super::damage;
use super::faults::Fault;
use super::generator::{Generator, SHARED_NAME};
use super::promises::{Excuse, Promises};
use super::report::Report;
use super::serving::Serving;
use super::world::{HOSTS, World};

const STEPS: usize = 50;
/// `recover` is killed at one of this many first calls.
const RECOVER_CALLS: u32 = 30;

/// How often each kind of event has happened.
pub type Tally = BTreeMap<&'static str, u64>;

pub struct Schedule {
    generator: Generator,
    world: World,
    promises: Promises,
    /// One line for each step so far.
    pub trace: Vec<String>,
    pub tally: Tally,
    /// The hosts that still know the ID of a store that has been lost.
    must_adopt: [bool; HOSTS],
    has_copied_root: bool,
    /// The hosts that may have come to need a partial copy of the persistent disk, and have no hold on the rest.
    may_lack_hold: [bool; HOSTS],
    /// Whether any copy has been destroyed or removed, which explains a command that finds damage.
    has_losses: bool,
    /// Whether the hosts import container images too, which makes each step slower.
    has_images: bool,
}

impl Schedule {
    pub fn new(seed: u64) -> Self {
        Self {
            generator: Generator::new(seed),
            world: World::new(),
            promises: Promises::default(),
            trace: Vec::new(),
            tally: Tally::new(),
            must_adopt: [false; HOSTS],
            has_copied_root: false,
            may_lack_hold: [false; HOSTS],
            has_losses: false,
            has_images: seed % 4 == 1,
        }
    }

    pub fn play(&mut self) {
        let keep_choices = [None, None, Some(1), Some(2)];
        self.promises.keep = self.generator.random.choice(keep_choices).unwrap();
        self.introduce_store();
        if self.has_images {
            self.introduce_images();
        }

        // Some schedules do no damage, so that long histories come about too.
        let damage_percent = self.generator.random.choice([0, 10, 10, 25]).unwrap();
        for _ in 0..STEPS {
            self.step(damage_percent);
        }
        self.export_everything();
    }

    /// Makes a first push, and shows the store to every host. A host that has never seen the store
    /// cannot tell it from an empty mount point.
    fn introduce_store(&mut self) {
        self.run(0, &Command::CreatePlain { from: None }, None);

        let tag = self.generator.next_tag();
        let serving = Serving {
            write: Some(tag),
            is_killed: false,
            ..self.generator.serving(PLAIN_DISK)
        };
        self.run(0, &Command::Serve(serving), None);

        let push = Command::Push {
            name: PLAIN_DISK.into(),
            under: Some(SHARED_NAME.into()),
        };
        self.run(0, &push, None);

        for host in 0..HOSTS {
            self.world.run(host, &Command::ListRemote, None);
            self.world.back_up_catalog(host);
        }
    }

    /// Starts with an image that has references, so that most of the steps can meet one.
    fn introduce_images(&mut self) {
        self.world.add_images();
        for tag in ["a", "rebuilt"] {
            self.run(
                0,
                &Command::Import {
                    tag,
                    name: tag.into(),
                },
                None,
            );
        }
        self.run(
            0,
            &Command::Push {
                name: "rebuilt".into(),
                under: None,
            },
            None,
        );
    }

    fn step(&mut self, damage_percent: u8) {
        let host = self.generator.random.usize(..HOSTS);
        let is_mounted = self.world.is_store_mounted();
        if !is_mounted && self.generator.chance(1, 4) {
            self.remount_store();
        } else if is_mounted && self.must_adopt[host] && self.generator.random.bool() {
            self.adopt_store(host);
        } else if self.generator.chance(damage_percent, 100) {
            self.do_damage(host);
        } else {
            let step = self.trace.len();
            let command = if self.has_images && self.generator.chance(1, 5) {
                self.generator.import(step)
            } else {
                self.generator.command(&self.promises, host, step)
            };
            let fault = self.generator.fault();
            self.run(host, &command, fault);
        }
    }

    /// Runs a command, and then checks its outcome and every promise.
    fn run(&mut self, host: usize, command: &Command, fault: Option<Fault>) {
        let collects_garbage = matches!(command, Command::GcRemote { .. })
            || matches!(fault, Some(Fault::Collection { .. }));
        if collects_garbage {
            if self.has_copied_root {
                self.rewrite_shared_holds();
            }
            self.write_missing_holds();
        }
        if command.disk() == Some(PERSISTENT_DISK) && self.does_store_fail(host, fault) {
            let disk = self.promises.last.find_local(host, PERSISTENT_DISK);
            self.may_lack_hold[host] |= disk.is_some_and(|disk| !disk.is_all_here);
        }
        // An eviction that finds one object lost makes a disk owe a push, and may have taken its other layers.
        self.may_lack_hold[host] |= self.has_losses && matches!(command, Command::Prune);

        let reports = self.run_unchecked(host, command, fault);
        self.check_failure_has_reason(host, command, fault, &reports);

        let excuse = match command {
            Command::Remove(_) => Excuse::RemovedHere,
            Command::RemoveRemote(_) => Excuse::RemovedRemote,
            _ => Excuse::None,
        };
        if excuse == Excuse::RemovedRemote {
            self.has_losses = true;
        }
        let after = self.world.observe();
        self.promises.record(host, command, &reports, &after);
        self.promises.check(after, excuse);
    }

    /// Copies of a root share their holds. In production, each copy's hourly `gc` writes again what
    /// the other has dropped, well within the grace period that these schedules leave out.
    fn rewrite_shared_holds(&self) {
        for _round in 0..2 {
            for host in 0..HOSTS {
                self.world.run(host, &Command::Gc, None);
            }
        }
    }

    /// In production, the fill daemon or the hourly `gc` does this within the grace period.
    fn write_missing_holds(&mut self) {
        for host in 0..HOSTS {
            if self.may_lack_hold[host] && !self.does_store_fail(host, None) {
                self.world.run(host, &Command::Gc, None);
                self.may_lack_hold[host] = false;
            }
        }
    }

    fn does_store_fail(&self, host: usize, fault: Option<Fault>) -> bool {
        let loses_request = matches!(fault, Some(Fault::Outage { .. } | Fault::LostReply { .. }));
        loses_request || !self.world.is_store_mounted() || self.must_adopt[host]
    }

    /// Runs a command, and only adds what happened to the trace.
    fn run_unchecked(
        &mut self,
        host: usize,
        command: &Command,
        fault: Option<Fault>,
    ) -> Vec<Report> {
        self.trace
            .push(format!("host {host}: {command:?}, with {fault:?}"));
        let reports = self.world.run(host, command, fault);

        for report in &reports {
            self.note_report(report);
        }
        if !matches!(reports.last(), Some(Report::Ended(_))) {
            self.note("killed", "");
        }
        reports
    }

    fn note_report(&mut self, report: &Report) {
        match report {
            Report::Wrote { .. } => self.note("wrote", ""),
            Report::Took(entry) => self.note("took", &entry.record.id.to_string()),
            Report::Pushed(entry) => self.note("pushed", &format!("{entry} {}", entry.record.id)),
            Report::Imported { entry, .. } if entry.record.has_references() => {
                self.note("imported with references", "")
            }
            Report::Imported { .. } => self.note("imported", ""),
            Report::Exported { .. } => self.note("exported", ""),
            Report::Evicted { frames, .. } if *frames > 0 => {
                self.note("evicted frames", &frames.to_string());
            }
            Report::Evicted { layers, .. } if *layers > 0 => {
                self.note("evicted", &layers.to_string());
            }
            Report::Ended(Err(error)) => match error.code {
                Code::Diverged => self.note("diverged", ""),
                Code::Unavailable => self.note("unavailable", &error.to_string()),
                _ => self.note("failed", &error.to_string()),
            },
            Report::DiskReady(_) | Report::Evicted { .. } | Report::Ended(Ok(())) => {}
        }
    }

    /// Counts an event, and adds it to the last line of the trace.
    fn note(&mut self, event: &'static str, detail: &str) {
        *self.tally.entry(event).or_default() += 1;
        let line = self.trace.last_mut().unwrap();
        line.push_str(&format!("; {event} {detail}"));
    }

    /// An engine that refused every command would lose nothing either, so a failure needs a reason.
    fn check_failure_has_reason(
        &self,
        host: usize,
        command: &Command,
        fault: Option<Fault>,
        reports: &[Report],
    ) {
        let Some(Report::Ended(Err(error))) = reports.last() else {
            return;
        };

        let has_store = self.world.is_store_mounted() && !self.must_adopt[host];
        let is_undisturbed = has_store && fault.is_none();
        let has_reason = match error.code {
            Code::NotFound | Code::Exists | Code::Diverged | Code::Usage => true,
            Code::Corrupt => self.has_losses || !has_store || self.promises.keep.is_some(),
            Code::Unavailable => self.has_losses || !is_undisturbed,
            _ => !is_undisturbed,
        };
        assert!(has_reason, "nothing explains the failure");

        if let Command::Export(name) = command {
            let is_promised = self.promises.hosts[host].snapshots.contains_key(name);
            assert!(
                !(is_undisturbed && is_promised),
                "a snapshot that can be read is not exported"
            );
        }
    }

    fn do_damage(&mut self, host: usize) {
        self.trace.push(format!("host {host}: damage"));
        let is_mounted = self.world.is_store_mounted();
        let have_all_adopted = !self.must_adopt.contains(&true);

        match self.generator.random.u8(..20) {
            0..6 => self.damage_object(),
            6..10 if is_mounted && have_all_adopted => self.take_store_away(),
            10 if is_mounted => self.empty_store(),
            11..15 => self.damage_catalog(host),
            15..19 => self.copy_root(host, (host + 1) % HOSTS),
            _ => self.world.back_up_catalog(host),
        }
    }

    fn damage_object(&mut self) {
        if let Some(event) = self.world.damage_object(&mut self.generator.random) {
            self.note(event, "an object");
            self.accept_losses();
        }
    }

    fn take_store_away(&mut self) {
        if self.generator.random.bool() {
            self.world.swap_store();
            self.note("swapped", "the store");
        } else {
            self.world.unmount_store();
            self.note("unmounted", "the store");
        }
    }

    fn empty_store(&mut self) {
        self.world.empty_store();
        self.must_adopt = [true; HOSTS];
        self.note("emptied", "the store");
        self.accept_losses();
    }

    /// Drops the promises about whatever the schedule itself has just destroyed.
    fn accept_losses(&mut self) {
        self.has_losses = true;
        self.promises.check(self.world.observe(), Excuse::Destroyed);
    }

    fn remount_store(&mut self) {
        self.trace.push("the store is mounted again".into());
        self.world.remount_store();
    }

    fn adopt_store(&mut self, host: usize) {
        self.must_adopt[host] = false;
        self.run(host, &Command::Recover { adopt_store: true }, None);
        self.note("adopted", "");
    }

    fn damage_catalog(&mut self, host: usize) {
        let event = self.world.damage_catalog(host, &mut self.generator.random);
        self.note(event, "");

        // The host's timers run before anyone notices the damage.
        self.run_unchecked(host, &Command::Gc, None);
        self.run_unchecked(host, &Command::Prune, None);

        // The first attempt to recover may be killed.
        let recover = Command::Recover { adopt_store: false };
        let call = self.generator.random.u32(..RECOVER_CALLS);
        self.run_unchecked(host, &recover, Some(Fault::Kill { call }));
        self.run(host, &recover, None);
        self.world.back_up_catalog(host);
    }

    /// Replaces one host's root with a copy of another's, perhaps while that serves a disk.
    fn copy_root(&mut self, from: usize, to: usize) {
        let disk = if self.generator.random.bool() {
            PERSISTENT_DISK
        } else {
            PLAIN_DISK
        };
        let serve = Command::Serve(Serving {
            copy_to: Some(self.world.root(to)),
            is_killed: true,
            ..self.generator.serving(disk)
        });
        let reports = if self.generator.random.bool() {
            self.run_unchecked(from, &serve, None)
        } else {
            Vec::new()
        };

        // A server makes the copy right after its first report. If none got that far, we make it.
        let was_served = matches!(reports.first(), Some(Report::DiskReady(_)));
        if !was_served {
            damage::copy_root(&self.world.root(from), &self.world.root(to));
        }
        self.note("copied", &format!("to host {to}"));

        // The copy inherits only the promises that were made before it was taken.
        let (before_copy, after_copy) = reports.split_at(usize::from(was_served));
        let after = self.world.observe();
        self.promises.record(from, &serve, before_copy, &after);
        self.promises.hosts[to] = self.promises.hosts[from].clone();
        self.promises.record(from, &serve, after_copy, &after);
        self.promises.check(after, Excuse::RemovedHere);

        self.must_adopt[to] = self.must_adopt[from];
        self.has_copied_root = true;
        self.world.back_up_catalog(to);
    }

    /// Checks that the engine, too, can read what the observer can.
    fn export_everything(&mut self) {
        if !self.world.is_store_mounted() {
            self.remount_store();
        }
        for host in 0..HOSTS {
            if self.must_adopt[host] {
                self.adopt_store(host);
            }
            let snapshots = self.promises.hosts[host].snapshots.clone();
            for name in snapshots.into_keys() {
                self.run(host, &Command::Export(name), None);
            }
        }
        self.export_last_readable_generation();
    }

    fn export_last_readable_generation(&mut self) {
        let generations = &self.promises.last.store;
        let Some(seen) = generations.iter().rfind(|seen| seen.is_readable()).cloned() else {
            return;
        };

        let reports = self.run_unchecked(0, &Command::Export(seen.reference()), None);
        let Report::Exported { contents, .. } = &reports[0] else {
            panic!("{seen:?} is not exported");
        };
        assert_eq!(Some(contents), seen.contents.as_ref());
    }
}
