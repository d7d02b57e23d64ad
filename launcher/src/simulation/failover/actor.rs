//! A forked process that does what the simulation says, by the simulation's clock, and can be frozen half way.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use snapblk_cache::Result;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::model::lease::Uptime;
use snapblk_snapshotter::simulation::{FATE, Fate};

use super::server::{Outcome, Server, Step};
use crate::simulation::process::{self, Child};

/// A step that takes this long is waiting for something that will never come.
const TIMEOUT: Duration = Duration::from_secs(120);

/// What an actor meets until it next answers. Its requests and its looks at the clock are counted from zero.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Weather {
    pub now: Uptime,
    pub is_cut_off: bool,
    pub freeze_at: Option<u32>,
    pub lose_reply_at: Option<u32>,
}

/// Without a step, a frozen actor goes on with its last.
type Order = (Option<Step>, Weather);
/// There is no result if the actor is frozen.
type Answer = Option<Result<Outcome>>;

/// Dropping it kills the process.
pub struct Actor {
    _process: Child,
    channel: Channel,
    /// The step in the middle of which it is frozen.
    pub unfinished: Option<Step>,
}

impl Actor {
    pub fn start(root: &Path, store: &Path, clock_offset_seconds: i64) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(TIMEOUT)).unwrap();
        let process = process::spawn(theirs, clock_offset_seconds, |socket| {
            obey(Channel(socket), Server::new(root, store));
        });
        Self {
            _process: process,
            channel: Channel(ours),
            unfinished: None,
        }
    }

    /// Begins a step, or goes on with the unfinished one.
    pub fn run(&mut self, step: Step, weather: Weather) -> Answer {
        let order: Order = (self.unfinished.is_none().then(|| step.clone()), weather);
        self.channel.send(&order).unwrap();
        let answer: Answer = self.channel.receive().unwrap().expect("it has crashed");
        self.unfinished = answer.is_none().then_some(step);
        answer
    }
}

/// The forked process's side. Its lock stops all of the process's threads while one is frozen.
struct Gate {
    channel: Channel,
    weather: Weather,
    passed: u32,
}

static GATE: Mutex<Option<Gate>> = Mutex::new(None);

fn gate() -> MutexGuard<'static, Option<Gate>> {
    GATE.lock().unwrap()
}

impl Gate {
    fn await_order(&mut self) -> Option<Step> {
        let Ok(Some::<Order>((step, weather))) = self.channel.receive() else {
            process::die();
        };
        self.weather = weather;
        self.passed = 0;
        step
    }

    /// Returns the number of this request, or look at the clock.
    fn pass(&mut self) -> u32 {
        while self.weather.freeze_at == Some(self.passed) {
            self.channel.send(&Answer::None).unwrap();
            self.await_order();
        }
        self.passed += 1;
        self.passed - 1
    }
}

fn obey(channel: Channel, mut server: Server) {
    *gate() = Some(Gate {
        channel,
        weather: Weather::default(),
        passed: 0,
    });
    FATE.get_or_init(|| fate_of_request);
    loop {
        let step = gate().as_mut().unwrap().await_order().unwrap();
        let answer: Answer = Some(server.take(step));
        gate().as_ref().unwrap().channel.send(&answer).unwrap();
    }
}

fn fate_of_request(_key: &str) -> Fate {
    let mut gate = gate();
    let gate = gate.as_mut().unwrap();
    let number = gate.pass();
    if gate.weather.is_cut_off {
        Fate::Refused
    } else if gate.weather.lose_reply_at == Some(number) {
        Fate::Unanswered
    } else {
        Fate::Answered
    }
}

/// The clock of this actor's host.
pub fn clock() -> Uptime {
    let mut gate = gate();
    let gate = gate.as_mut().unwrap();
    gate.pass();
    gate.weather.now
}
