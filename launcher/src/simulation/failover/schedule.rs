//! Draws what each host does next, and checks that no two of them may write at once.

use std::collections::VecDeque;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use fastrand::Rng;
use snapblk_cache::model::id::HeartbeatId;
use snapblk_cache::model::lease::{Member, Renewal, Uptime};
use snapblk_cache::{Code, Result};
use tempfile::TempDir;

use super::actor::{Actor, Weather};
use super::promises::Promises;
use super::server::{LENGTH, Outcome, Step};
use crate::simulation::commands::PERSISTENT_DISK;
use crate::simulation::schedule::Tally;

const STEPS: usize = 400;
const HOUR_SECONDS: i64 = 60 * 60;
/// For each host, how many hours its clocks are ahead, and their rate.
const CLOCKS: [(u8, f64); 3] = [(0, 0.995), (5, 1.005), (30, 1.0)];

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Stopped,
    /// Its disk has diverged, and all of it has been saved.
    Saved,
    WaitingUntil(Uptime),
    MayTake,
    /// Its worker may write until then.
    Serving(Uptime),
    Lost,
}

struct Host {
    server: Actor,
    state: State,
    /// The epoch that its server has last tried to follow.
    epoch: u64,
    /// Whether a host with a later epoch has been free to write.
    is_superseded: bool,
    is_cut_off: bool,
    heartbeat: Heartbeat,
    /// The beats that its server has yet to act on.
    renewals: VecDeque<Renewal>,
}

/// What the heartbeat's process knows.
struct Heartbeat {
    actor: Actor,
    id: HeartbeatId,
    last_beat: u64,
    last_member: u64,
    /// The server's number, while it is a member.
    member: Option<u64>,
    /// When the server has last answered a call.
    called: Uptime,
}

pub struct Schedule {
    random: Rng,
    hosts: Vec<Host>,
    /// It reads the store and collects its garbage.
    outsider: Actor,
    now: Duration,
    /// Whether hosts may use `--take-over`, and so write at once.
    allows_force: bool,
    promises: Promises,
    events: Vec<&'static str>,
    pub trace: Vec<String>,
    /// It is deleted after the processes have been killed.
    folder: TempDir,
}

impl Schedule {
    pub fn new(seed: u64) -> Self {
        let mut folder = tempfile::Builder::new();
        let folder = folder
            .prefix("snapblk-hosts-")
            .tempdir_in("/dev/shm")
            .unwrap();
        let store = folder.path().join("store");
        fs::create_dir(&store).unwrap();
        let mut schedule = Self {
            random: Rng::with_seed(seed),
            hosts: Vec::new(),
            outsider: Actor::start(&folder.path().join("outsider"), &store, 0),
            now: Duration::ZERO,
            allows_force: seed % 4 == 3,
            promises: Promises::default(),
            events: Vec::new(),
            trace: Vec::new(),
            folder,
        };
        for host in 0..CLOCKS.len() {
            schedule.hosts.push(Host {
                server: schedule.new_actor(host),
                state: State::Stopped,
                epoch: 0,
                is_superseded: false,
                is_cut_off: false,
                heartbeat: schedule.new_heartbeat(host),
                renewals: VecDeque::new(),
            });
        }
        schedule
    }

    pub fn play(&mut self, tally: &mut Tally) {
        let keep = self.random.choice([None, Some(1), Some(2)]).unwrap();
        for host in 0..CLOCKS.len() {
            self.run_calmly(host, Step::Create { keep });
        }
        for _ in 0..STEPS {
            self.now += Duration::from_millis(self.random.u64(..500));
            self.step();
        }
        self.push_everything();
        self.promises.check_all_is_kept();

        for event in self.events.drain(..) {
            *tally.entry(event).or_default() += 1;
        }
    }

    fn step(&mut self) {
        let host = self.random.usize(..CLOCKS.len());
        match self.random.u16(..200) {
            0..2 => self.kill_server(host),
            2 => self.kill_heartbeat(host),
            3..5 => self.hosts[host].is_cut_off = true,
            5..13 => self.hosts[host].is_cut_off = false,
            13..17 => self.now += LENGTH.mul_f64(self.random.f64()),
            17..23 => {
                self.trace.push("gc".into());
                self.outsider
                    .run(Step::Collect, Weather::default())
                    .unwrap()
                    .unwrap();
                self.observe();
            }
            23..70 => self.beat(host),
            _ => {
                if let Some(step) = self.next_step(host) {
                    let weather = self.draw_weather(host);
                    self.run(host, step, weather);
                }
            }
        }
    }

    fn next_step(&mut self, host: usize) -> Option<Step> {
        let now = self.clock(host);
        let Host {
            server,
            state,
            renewals,
            ..
        } = &mut self.hosts[host];
        if server.unfinished.is_some() {
            return server
                .unfinished
                .clone()
                .filter(|_| self.random.u8(..4) == 0);
        }

        let member = renewals.back().map(|renewal| renewal.member);
        match (*state, self.random.u8(..20)) {
            (State::Saved, _) => Some(Step::Revert),
            (State::Stopped, 0..3) => Some(Step::PushOwed),
            (State::WaitingUntil(_), 0..4) if self.allows_force && member.is_some() => {
                self.events.push("forced");
                Some(Step::Take(member))
            }
            (State::Stopped | State::WaitingUntil(_), _) => Some(Step::Look),
            (State::MayTake, _) => member.map(|member| Step::Take(Some(member))),
            (State::Serving(_), _) if member.is_some() => renewals.pop_front().map(Step::Renew),
            (State::Serving(_), 0) | (State::Lost, 0..10) => Some(Step::Stop),
            (State::Serving(deadline), 9..) if now < deadline => {
                self.promises.next_tag().map(|tag| Step::Write { tag })
            }
            (State::Serving(_) | State::Lost, _) => Some(Step::Push),
        }
    }

    fn draw_weather(&mut self, host: usize) -> Weather {
        // Most steps make few requests, but a full push makes many.
        let requests = self.random.choice([4, 10, 30]).unwrap();
        let mut sometimes =
            |odds| (self.random.u8(..odds) == 0).then(|| self.random.u32(..requests));
        let (freeze_at, lose_reply_at) = (sometimes(6), sometimes(12));
        Weather {
            now: self.clock(host),
            is_cut_off: self.hosts[host].is_cut_off,
            freeze_at,
            lose_reply_at,
        }
    }

    fn run_calmly(&mut self, host: usize, step: Step) {
        let weather = Weather {
            now: self.clock(host),
            ..Weather::default()
        };
        self.run(host, step, weather);
    }

    fn run(&mut self, host: usize, step: Step, weather: Weather) {
        if matches!(step, Step::Take(_)) && self.hosts[host].server.unfinished.is_none() {
            self.hosts[host].epoch = self.highest_epoch();
            self.hosts[host].is_superseded = false;
        }
        let answer = self.hosts[host].server.run(step.clone(), weather);
        let time = self.now;
        self.trace.push(format!(
            "{time:?} host {host}: {step:?} in {weather:?}: {answer:?}"
        ));

        if matches!(
            step,
            Step::Take(_) | Step::Push | Step::Stop | Step::PushOwed
        ) {
            self.observe();
        }
        match answer {
            Some(result) => self.follow(host, &step, result),
            None => self.events.push("frozen"),
        }
        self.check_one_writer(host);
    }

    /// Notes what a step that has ended means for its host.
    fn follow(&mut self, host: usize, step: &Step, result: Result<Outcome>) {
        let Host { state, epoch, .. } = self.hosts[host];
        let outcome = result.map_err(|error| {
            let expected = [Code::Unavailable, Code::Busy, Code::Diverged];
            let lacks_name = matches!(step, Step::Revert) && error.code == Code::NotFound;
            assert!(expected.contains(&error.code) || lacks_name, "{error}");
            error.code
        });
        let (next, event) = match (step, outcome) {
            (Step::Take(_) | Step::Stop | Step::PushOwed, Err(Code::Diverged)) => {
                (State::Saved, "diverged")
            }
            (Step::Stop, Ok(_)) => (State::Stopped, "released"),
            (Step::Write { tag }, Ok(_)) => {
                self.promises.record_write(*tag, host, epoch);
                (state, "wrote")
            }
            (Step::Take(_), Ok(Outcome::Holds(deadline))) => {
                let is_serving = |other: &Host| matches!(other.state, State::Serving(_));
                let has_rival = self.hosts.iter().any(is_serving);
                self.promises.record_taker(host, epoch);
                let event = if has_rival { "took over" } else { "took" };
                (State::Serving(deadline), event)
            }
            (_, Ok(Outcome::Holds(deadline))) => {
                let is_regained = !self.may_write(host) && self.clock(host) < deadline;
                let event = if is_regained { "regained" } else { "renewed" };
                (State::Serving(deadline), event)
            }
            (_, Ok(Outcome::Lost)) => (State::Lost, "lost"),
            (_, Ok(Outcome::IsFree)) => (State::MayTake, "looked"),
            (_, Ok(Outcome::WaitUntil(end))) => (State::WaitingUntil(end), "looked"),
            (_, Ok(Outcome::IsRenewed)) => (State::Stopped, "busy"),
            (Step::Renew(_) | Step::Write { .. } | Step::Push, _) => (state, "other"),
            _ => (State::Stopped, "other"),
        };
        self.events.push(event);
        self.enter(host, next);
    }

    fn enter(&mut self, host: usize, state: State) {
        let host = &mut self.hosts[host];
        host.state = state;
        if matches!(state, State::Stopped | State::Saved | State::Lost) {
            host.heartbeat.member = None;
            host.renewals.clear();
        }
    }

    fn may_write(&self, host: usize) -> bool {
        matches!(self.hosts[host].state, State::Serving(deadline) if self.clock(host) < deadline)
    }

    /// Only a step of its own can make a host a writer, so this need only follow each step.
    fn check_one_writer(&mut self, host: usize) {
        if self.allows_force || !self.may_write(host) {
            return;
        }
        assert!(!self.hosts[host].is_superseded, "a stale host may write");
        for other in (0..CLOCKS.len()).filter(|&other| other != host) {
            assert!(!self.may_write(other), "two hosts may write");
            self.hosts[other].is_superseded |= self.hosts[other].epoch <= self.hosts[host].epoch;
        }
    }

    /// Calls the server and writes a beat, or goes on with one that is frozen.
    fn beat(&mut self, host: usize) {
        let step = match self.hosts[host].heartbeat.actor.unfinished.clone() {
            Some(step) => Some(step).filter(|_| self.random.bool()),
            None => Some(self.call_roll(host)),
        };
        let Some(step) = step else {
            return;
        };
        let weather = self.draw_weather(host);
        let Host {
            heartbeat,
            renewals,
            ..
        } = &mut self.hosts[host];
        let answer = heartbeat.actor.run(step.clone(), weather);
        let time = self.now;
        self.trace.push(format!(
            "{time:?} host {host}: {step:?} in {weather:?}: {answer:?}"
        ));

        if let (Some(Ok(Outcome::Beaten { contested })), Some(number)) = (answer, heartbeat.member)
        {
            renewals.push_back(Renewal {
                member: Member {
                    heartbeat: heartbeat.id,
                    number,
                },
                began: heartbeat.called,
                ended: weather.now,
                is_contested: contested.contains(&number),
            });
        }
    }

    fn call_roll(&mut self, host: usize) -> Step {
        let now = self.clock(host);
        let Host {
            server,
            state,
            heartbeat,
            ..
        } = &mut self.hosts[host];
        // A server that only waits for the store still answers.
        let is_frozen = server.unfinished.is_some() && self.random.bool();
        if is_frozen || matches!(state, State::Stopped | State::Saved | State::Lost) {
            heartbeat.member = None;
        } else if heartbeat.member.is_none() {
            heartbeat.last_member += 1;
            heartbeat.member = Some(heartbeat.last_member);
        }
        heartbeat.called = now;
        heartbeat.last_beat += 1;
        Step::Beat {
            heartbeat: heartbeat.id,
            number: heartbeat.last_beat,
            members: heartbeat.member.into_iter().collect(),
        }
    }

    fn kill_server(&mut self, host: usize) {
        self.trace
            .push(format!("host {host}: its server is killed"));
        self.events.push("killed");
        self.hosts[host].server = self.new_actor(host);
        self.enter(host, State::Stopped);
        self.observe();
    }

    fn kill_heartbeat(&mut self, host: usize) {
        self.trace
            .push(format!("host {host}: its heartbeat is killed"));
        self.hosts[host].heartbeat = self.new_heartbeat(host);
    }

    /// Every server dies, and each host then runs the sandbox once more, without faults.
    fn push_everything(&mut self) {
        for host in 0..CLOCKS.len() {
            self.kill_server(host);
            self.kill_heartbeat(host);
        }
        for host in 0..CLOCKS.len() {
            self.run_calmly(host, Step::Look);
            self.now += LENGTH * 102 / 100;
            self.run_calmly(host, Step::Look);
            assert_eq!(self.hosts[host].state, State::MayTake);
            self.run_calmly(host, Step::Take(None));
            if self.hosts[host].state != State::Saved {
                assert!(self.may_write(host));
                self.run_calmly(host, Step::Stop);
            }
        }
    }

    fn observe(&mut self) {
        let answer = self.outsider.run(Step::Observe, Weather::default());
        let Some(Ok(Outcome::Observed(store))) = answer else {
            panic!("the store cannot be read: {answer:?}");
        };
        if self.promises.check(store) {
            self.events.push("pushed");
        }
    }

    fn highest_epoch(&self) -> u64 {
        let folder = self
            .store()
            .join(format!("leases/names/{PERSISTENT_DISK}@"));
        let files = fs::read_dir(folder).into_iter().flatten().flatten();
        let epoch = |file: fs::DirEntry| file.path().file_stem()?.to_str()?.parse().ok();
        files.filter_map(epoch).max().unwrap_or(0)
    }

    fn clock(&self, host: usize) -> Uptime {
        let (hours, rate) = CLOCKS[host];
        Duration::from_hours(hours.into()) + self.now.mul_f64(rate)
    }

    fn store(&self) -> PathBuf {
        self.folder.path().join("store")
    }

    fn root(&self, host: usize) -> PathBuf {
        self.folder.path().join(format!("host-{host}"))
    }

    fn new_actor(&self, host: usize) -> Actor {
        let offset_seconds = i64::from(CLOCKS[host].0) * HOUR_SECONDS;
        Actor::start(&self.root(host), &self.store(), offset_seconds)
    }

    fn new_heartbeat(&self, host: usize) -> Heartbeat {
        Heartbeat {
            actor: self.new_actor(host),
            id: HeartbeatId::random(),
            last_beat: 0,
            last_member: 0,
            member: None,
            called: Uptime::ZERO,
        }
    }
}
