//! Does what the host asks beside the guest's own command, each task on a thread of its own.

use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use super::children::Children;
use super::copy::{self, Sender};
use super::exec;
use super::freeze::Freezer;
use super::protocol::{Frame, Start, StreamId, Task};
use super::streams::{Stream, Streams};

/// How long a shutdown waits for the tasks to finish, and then for them to notice that they cannot.
const FINISH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Tasks {
    streams: Streams,
    children: Children,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    task_ended: Condvar,
    freezer: Freezer,
}

#[derive(Default)]
struct State {
    /// The guest's own command, whose settings an `exec` inherits. Tasks are refused without one.
    main_command: Option<Start>,
    running: usize,
}

impl Tasks {
    pub fn new(streams: Streams, children: Children) -> Self {
        Self {
            streams,
            children,
            shared: Arc::default(),
        }
    }

    /// Call this once the disk is the root, with each command that the guest is given.
    pub fn allow(&self, main_command: &Start) {
        self.state().main_command = Some(main_command.clone());
    }

    pub fn start(&self, id: StreamId, task: Task) {
        let stream = self.streams.accept(id);
        let tasks = self.clone();
        // If the guest has no room for a thread, the stream is closed, and the host reports that.
        let _ = thread::Builder::new().spawn(move || tasks.run(task, stream));
    }

    fn run(&self, task: Task, mut stream: Stream) {
        let mut state = self.state();
        let Some(main_command) = state.main_command.clone() else {
            return;
        };
        state.running += 1;
        drop(state);

        match task {
            Task::Exec(start) => exec::serve(&start.inherit(main_command), &self.children, stream),
            Task::Freeze => self.shared.freezer.serve(stream),
            Task::Send(source) => {
                // The host is sent any failure, unless it has gone.
                let _ = copy::send(Path::new(&source), stream.writer);
            }
            Task::Receive(target) => {
                let result = copy::receive(&target, Sender::Host, &mut stream.reader);
                // The host may have gone.
                let _ = Frame::Copied(result).write(&mut stream.writer);
            }
        }
        self.state().running -= 1;
        self.shared.task_ended.notify_all();
    }

    /// Ends all tasks, so that none keeps a filesystem from being left clean.
    pub fn end_all(&self) {
        self.state().main_command = None;
        self.wait_until_idle();
        self.streams.abandon_all_but(&[]);
        self.wait_until_idle();
    }

    fn wait_until_idle(&self) {
        let is_busy = |state: &mut State| state.running > 0;
        let task_ended = &self.shared.task_ended;
        drop(task_ended.wait_timeout_while(self.state(), FINISH_TIMEOUT, is_busy));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.shared.state.lock().expect("no thread panics")
    }
}
