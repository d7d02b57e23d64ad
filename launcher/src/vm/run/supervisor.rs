//! The event loop of a `run`: acts on signals, on the guest's frames, and on other commands.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::Duration;

use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::socket::Socket;
use snapblk_cache::model::name::Name;
use snapblk_cache::{Code, Context, Result};

use super::console::{self, Role};
use super::console_buffer::ConsoleBuffer;
use super::event::{self, Event, EventSender};
use super::link::{Link, LinkContext};
use super::request::{Request, SuspendRequest};
use super::running_vm::{Next, RunningVm};
use super::suspender::Suspender;
use super::task_relay::TaskRelay;
use crate::engine::commands::snapshot::Taken;
use crate::vm::guest::protocol::{Frame, Start, Task, printable};
use crate::vm::vmm::Vm;

/// How long the last output may take to be written, if its reader is not to be waited for.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub struct Supervisor {
    hostname: String,
    events: Receiver<Event>,
    sender: EventSender,
    output: ConsoleBuffer,
    tasks: TaskRelay,
    /// What `stop` sends the command, if its image says.
    stop_signal: Option<i32>,
    console: Option<AttachedConsole>,
    /// The `stop` commands, which are answered once the backend has stopped.
    stop_clients: Vec<Channel>,
    /// The `suspend` command that has ended the VM, which is answered then too.
    suspended: Option<Suspended>,
    was_told_to_stop: bool,
}

struct AttachedConsole {
    stream: UnixStream,
    role: Role,
}

struct Suspended {
    snapshot: Taken,
    client: Channel,
}

impl Supervisor {
    /// Also starts to catch the signals that would end this process.
    pub fn new(hostname: String, stop_signal: Option<i32>) -> io::Result<Self> {
        let (sender, events) = event::channel();
        forward_signals(sender.clone())?;
        Ok(Self {
            hostname,
            events,
            sender,
            output: ConsoleBuffer::default(),
            tasks: TaskRelay::default(),
            stop_signal,
            console: None,
            stop_clients: Vec::new(),
            suspended: None,
            was_told_to_stop: false,
        })
    }

    /// What to call when the VMM or the backend has exited.
    pub fn on_child_exit(&self) -> impl FnOnce() + Send + use<> {
        let events = self.sender.clone();
        move || events.send(Event::VmLost)
    }

    /// Takes requests from the commands that connect to `socket`. If that is a volume's, `volume_of` is
    /// the VM's own disk.
    pub fn listen(&self, socket: &Socket, volume_of: Option<Name>) -> io::Result<()> {
        let listener = socket.listener.try_clone()?;
        let events = self.sender.clone();
        let tasks = self.tasks.clone();
        thread::spawn(move || {
            for accepted in listener.incoming() {
                let Ok(stream) = accepted else {
                    // Many clients at once can use up our descriptors, until some have gone.
                    thread::sleep(ACCEPT_RETRY_INTERVAL);
                    continue;
                };
                // Each client gets a thread, so that one that says nothing holds up no other.
                let events = events.clone();
                let volume_of = volume_of.clone();
                let tasks = tasks.clone();
                thread::spawn(move || read_request(Channel(stream), &events, &tasks, volume_of));
            }
        });
        Ok(())
    }

    /// Makes this process's own input and output the console.
    pub fn attach_own_console(&mut self) -> io::Result<()> {
        let (supervisor_end, console_end) = UnixStream::pair()?;
        let events = self.sender.clone();
        thread::spawn(move || {
            // The supervisor knows how the command has ended, and needs only to hear that we have.
            let _ = console::relay(console_end, Role::Owner);
            events.send(Event::OutputFlushed);
        });
        self.attach_console(supervisor_end, Role::Owner)
    }

    /// Runs until the VM is to end. Returns the command's exit status, or 0 after a suspend.
    ///
    /// `connect` reaches the guest's init, which is then told to run `start`. Once it has answered,
    /// `on_running` is called.
    pub fn run(
        &mut self,
        vm: &Vm,
        suspender: Option<Suspender<'_>>,
        start: Option<Start>,
        connect: impl FnOnce() -> io::Result<UnixStream> + Send + 'static,
        on_running: impl Fn(),
    ) -> Result<u8> {
        let context = LinkContext::new(
            self.hostname.clone(),
            self.output.clone(),
            self.sender.clone(),
            self.tasks.clone(),
        );
        let link = Link::open(context, start, connect);
        let mut vm = RunningVm::new(vm, link, suspender);

        loop {
            let next = match self.events.recv_timeout(vm.time_to_deadline()) {
                Ok(event) => self.handle(event, &mut vm, &on_running)?,
                Err(_) => vm.deadline_passed()?,
            };
            if let Next::Exit(status) = next {
                return Ok(status);
            }
        }
    }

    fn handle(
        &mut self,
        event: Event,
        vm: &mut RunningVm<'_>,
        on_running: impl Fn(),
    ) -> Result<Next> {
        match event {
            Event::GuestConnected => vm.guest_connected(),
            Event::CommandRunning => vm.command_running(on_running),
            Event::ConsoleInput(frame) => vm.send(frame),
            Event::OutputFlushed => self.console = None,
            Event::CommandExited(status) => return Ok(Next::Exit(status)),
            Event::GuestFailed(why) => {
                return Err(Code::Failed.error(format!("in the guest: {}", printable(&why))));
            }
            Event::VmLost => return Err(vm.lost_error()),
            Event::Signal(signal) => {
                self.was_told_to_stop = true;
                return Ok(vm.stop(signal));
            }
            Event::Request { request, client } => {
                return Ok(self.handle_request(request, client, vm));
            }
        }
        Ok(Next::Continue)
    }

    fn handle_request(
        &mut self,
        request: Request,
        client: Channel,
        vm: &mut RunningVm<'_>,
    ) -> Next {
        match request {
            Request::Attach => {
                self.attach_client(client);
                Next::Continue
            }
            Request::Grown => {
                answer(&client, &vm.disk_grown());
                Next::Continue
            }
            Request::Stop => {
                self.stop_clients.push(client);
                self.was_told_to_stop = true;
                vm.stop_on_request(self.stop_signal)
            }
            Request::Suspend(request) | Request::SuspendWith(request) => {
                self.suspend(&request, client, vm)
            }
            Request::Task(_) => unreachable!("a client's own thread relays its task"),
        }
    }

    fn suspend(
        &mut self,
        request: &SuspendRequest,
        client: Channel,
        vm: &mut RunningVm<'_>,
    ) -> Next {
        match vm.suspend(request) {
            Ok(snapshot) if !request.keep_running => {
                self.suspended = Some(Suspended { snapshot, client });
                Next::Exit(0)
            }
            result => {
                answer(&client, &result);
                Next::Continue
            }
        }
    }

    fn attach_client(&mut self, client: Channel) {
        if self.has_own_console() {
            let refusal = Code::Busy.error(format!(
                "its console belongs to process {}, which was started without --detach",
                std::process::id()
            ));
            answer::<()>(&client, &Err(refusal));
            return;
        }
        if client.send(&Result::Ok(())).is_ok() {
            // If this fails, the client finds its connection closed, and the VM runs on.
            let _ = self.attach_console(client.0, Role::Visitor);
        }
    }

    fn attach_console(&mut self, mut reader: UnixStream, role: Role) -> io::Result<()> {
        let writer = reader.try_clone()?;
        let stream = reader.try_clone()?;
        if let Some(previous) = self.console.replace(AttachedConsole { stream, role }) {
            // This also frees a thread that is stuck in a write to it. It may have left already.
            let _ = previous.stream.shutdown(Shutdown::Both);
        }

        let output = self.output.clone();
        let events = self.sender.clone();
        thread::spawn(move || {
            output.attach(writer);
            while let Ok(frame) = Frame::read(&mut reader) {
                events.send(Event::ConsoleInput(frame));
            }
        });
        Ok(())
    }

    fn has_own_console(&self) -> bool {
        self.console
            .as_ref()
            .is_some_and(|console| console.role == Role::Owner)
    }

    /// Tells everyone who waits how the run has ended. Call it once the backend has stopped.
    ///
    /// Returns the snapshot's name if the VM was suspended.
    pub fn finish(mut self, status: &Result<u8>) -> Option<Name> {
        for client in &self.stop_clients {
            answer(client, status);
        }
        let suspended_as = self.answer_suspend(status);
        self.flush_output(status);
        suspended_as
    }

    fn answer_suspend(&mut self, status: &Result<u8>) -> Option<Name> {
        let Suspended { snapshot, client } = self.suspended.take()?;
        let name = snapshot.entry.name.clone();
        let result = match status {
            Ok(_) => Ok(snapshot),
            Err(error) => Err(error.clone()).context(|| {
                format!("the VM is saved as \"{name}\", but its run did not end cleanly")
            }),
        };
        answer(&client, &result);
        Some(name)
    }

    /// Gives the console the command's status, and waits until all output has been written.
    fn flush_output(&self, status: &Result<u8>) {
        let last_frame = match status {
            Ok(status) => Frame::Exit(*status),
            Err(error) => Frame::Failed(error.message.clone()),
        };
        let has_own_console = self.has_own_console();
        let output = self.output.clone();
        let events = self.sender.clone();
        thread::spawn(move || {
            output.send(last_frame);
            output.drain_into(io::stderr());
            // Our own console sends this event itself, once it has written all of the output.
            if !has_own_console {
                events.send(Event::OutputFlushed);
            }
        });

        // This takes long only if a reader is stuck. We wait for the reader of our own output for
        // as long as it takes, unless we have been told to stop.
        let timeout = if has_own_console && !self.was_told_to_stop {
            Duration::MAX
        } else {
            FLUSH_TIMEOUT
        };
        while let Ok(event) = self.events.recv_timeout(timeout) {
            if matches!(event, Event::OutputFlushed | Event::Signal(_)) {
                return;
            }
        }
    }
}

fn forward_signals(events: EventSender) -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT])?;
    thread::spawn(move || {
        for signal in signals.forever() {
            events.send(Event::Signal(signal));
        }
    });
    Ok(())
}

fn read_request(client: Channel, events: &EventSender, tasks: &TaskRelay, volume_of: Option<Name>) {
    match client.receive() {
        Ok(Some(request)) => match (request, volume_of) {
            (Request::Task(task @ Task::Freeze), _) | (Request::Task(task), None) => {
                tasks.serve(&client, task)
            }
            (request @ Request::Grown, _) | (request, None) => {
                events.send(Event::Request { request, client });
            }
            (_, Some(disk)) => {
                let message = format!("it is a volume of the VM on \"{disk}\"; name that disk");
                answer::<()>(&client, &Err(Code::Usage.error(message)));
            }
        },
        // The client has hung up.
        Ok(None) => {}
        Err(error) => answer::<()>(&client, &Err(error.into())),
    }
}

fn answer<T: Serialize>(client: &Channel, result: &Result<T>) {
    // A client that has gone needs no answer, and changes nothing about the VM.
    let _ = client.send(result);
}
