//! One connection to the guest's init. A suspend ends it, and the next goes on where it left off.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, recv};
use snapblk_cache::{Code, Result};

use super::console_buffer::ConsoleBuffer;
use super::event::{Event, EventSender};
use super::task_relay::TaskRelay;
use crate::vm::guest::protocol::{Frame, Greeting, INPUT_WINDOW, OUTPUT_WINDOW, Start};
use crate::vm::guest::sender::FrameSender;

/// A guest that takes longer to end its connection is suspended all the same, and may lose a frame.
const PARK_TIMEOUT: Duration = Duration::from_secs(10);

/// All that a guest which keeps to its windows can send the console: those, and the answer to the greeting.
const CONSOLE_QUEUE_FRAMES: usize = OUTPUT_WINDOW + INPUT_WINDOW + 1;
const LIMITS_REFUSED: &str = "the first release of snapblk booted this VM, whose init knows neither \
                              --user nor --timeout; leave them out, or add --boot, which drops \
                              the VM's memory";

/// What all the connections to one guest have in common.
#[derive(Clone)]
pub struct LinkContext {
    hostname: String,
    output: ConsoleBuffer,
    events: EventSender,
    tasks: TaskRelay,
    /// How many frames of input the guest has been sent, and has not yet said that it took.
    input_in_flight: Arc<AtomicUsize>,
}

impl LinkContext {
    pub fn new(
        hostname: String,
        output: ConsoleBuffer,
        events: EventSender,
        tasks: TaskRelay,
    ) -> Self {
        Self {
            hostname,
            output,
            events,
            tasks,
            input_in_flight: Arc::default(),
        }
    }
}

/// The supervisor's handle of a connection.
///
/// One thread reads from the guest and another writes to it, so that a guest that has stopped
/// reading cannot keep the supervisor from acting on a signal.
pub struct Link {
    shared: Arc<Shared>,
    /// Leads to the writing thread.
    outgoing: Sender<Frame>,
    /// Gets a message if the guest has ended. Disconnects when the reading thread has.
    guest_ended: Receiver<()>,
}

/// The reading thread's half of a [`Link`].
struct Reader {
    shared: Arc<Shared>,
    outgoing: Receiver<Frame>,
    guest_ended: Sender<()>,
}

struct Shared {
    context: LinkContext,
    /// Set once the guest has been reached.
    stream: OnceLock<UnixStream>,
    /// Whether the end of the stream is our own doing.
    is_parked: AtomicBool,
}

impl Link {
    /// Greets the guest as soon as `connect` has reached it, and tells it to run `start`.
    pub fn open(
        context: LinkContext,
        start: Option<Start>,
        connect: impl FnOnce() -> io::Result<UnixStream> + Send + 'static,
    ) -> Self {
        let (link, reader) = Self::with_reader(context);
        thread::spawn(move || reader.run(start, connect));
        link
    }

    /// Connects again after [`Self::park`]. The guest's command goes on.
    pub fn reopen(&mut self, connect: impl FnOnce() -> io::Result<UnixStream> + Send + 'static) {
        let (link, reader) = Self::with_reader(self.shared.context.clone());
        let previous = std::mem::replace(self, link);
        thread::spawn(move || {
            previous.wait_for_reader();
            reader.run(None, connect);
        });
    }

    fn with_reader(context: LinkContext) -> (Self, Reader) {
        let shared = Arc::new(Shared {
            context,
            stream: OnceLock::new(),
            is_parked: AtomicBool::new(false),
        });
        let (frame_sender, frame_receiver) = mpsc::channel();
        let (end_sender, end_receiver) = mpsc::channel();
        let link = Self {
            shared: Arc::clone(&shared),
            outgoing: frame_sender,
            guest_ended: end_receiver,
        };
        let reader = Reader {
            shared,
            outgoing: frame_receiver,
            guest_ended: end_sender,
        };
        (link, reader)
    }

    /// Waits until all output from this connection has been passed on, which keeps it in order.
    fn wait_for_reader(self) {
        // A message and a disconnect both mean that the reader has finished.
        let _ = self.guest_ended.recv();
    }

    pub fn send(&self, frame: Frame) {
        // If the connection has broken, the reading thread reports that.
        let _ = self.outgoing.send(frame);
    }

    pub fn is_connected(&self) -> bool {
        self.shared.stream.get().is_some()
    }

    /// Ends the connection between two frames. Fails if the guest's command has ended first.
    pub fn park(&self) -> Result<()> {
        self.shared.is_parked.store(true, Ordering::SeqCst);
        self.send(Frame::Park);

        let result = match self.guest_ended.recv_timeout(PARK_TIMEOUT) {
            Ok(()) => Err(Code::NotFound.error("its command has just ended")),
            Err(RecvTimeoutError::Disconnected) => Ok(()),
            Err(RecvTimeoutError::Timeout) => {
                tracing::warn!("the guest does not answer, so some of its output may be lost");
                // A stream that has lost a frame must not go on as if it were whole.
                self.shared.context.tasks.streams.abandon_all_but(&[]);
                Ok(())
            }
        };
        if let Some(stream) = self.shared.stream.get() {
            // The guest may have hung up already.
            let _ = stream.shutdown(Shutdown::Both);
        }
        result
    }
}

impl Reader {
    fn run(self, start: Option<Start>, connect: impl FnOnce() -> io::Result<UnixStream>) {
        let event = match converse(&self.shared, self.outgoing, start, connect) {
            Ok(Frame::Exit(status)) => Event::CommandExited(status),
            Ok(Frame::Failed(why)) => Event::GuestFailed(why),
            _ if self.shared.is_parked.load(Ordering::SeqCst) => return,
            _ => Event::VmLost,
        };
        self.shared.context.events.send(event);
        // If the link has been dropped, nobody is waiting to hear this.
        let _ = self.guest_ended.send(());
    }
}

/// Connects, greets the guest, and starts the writing thread. Returns the guest's last frame.
fn converse(
    shared: &Shared,
    outgoing: Receiver<Frame>,
    start: Option<Start>,
    connect: impl FnOnce() -> io::Result<UnixStream>,
) -> io::Result<Frame> {
    let context = &shared.context;
    let mut guest = connect()?;
    let sender = FrameSender::new(guest.try_clone()?);
    shared
        .stream
        .set(guest.try_clone()?)
        .expect("a link connects only once");

    // The supervisor hears of this first, so that it never takes a running command for none.
    context.events.send(Event::GuestConnected);
    let has_limits = start.as_ref().is_some_and(Start::has_limits);
    let greeting = Box::new(Greeting {
        open_streams: Some(context.tasks.streams.open_ids()),
        ..Greeting::new(context.hostname.clone(), start)
    });
    if has_limits {
        Frame::GreetWithLimits(greeting).write(&mut guest)?;
        if hangs_up(&guest)? {
            return Ok(Frame::Failed(LIMITS_REFUSED.into()));
        }
    } else {
        Frame::Greet(greeting).write(&mut guest)?;
    }

    let input_in_flight = Arc::clone(&context.input_in_flight);
    let writer = sender.clone();
    thread::spawn(move || write_frames(&writer, outgoing, &input_in_flight));
    read_frames(guest, &sender, context)
}

/// Waits until the guest says something, or ends the connection without a word.
fn hangs_up(guest: &UnixStream) -> io::Result<bool> {
    let (length, _) = retry_on_intr(|| recv(guest, &mut [0], RecvFlags::PEEK))?;
    Ok(length == 0)
}

fn write_frames(guest: &FrameSender, outgoing: Receiver<Frame>, input_in_flight: &AtomicUsize) {
    for frame in outgoing {
        match frame {
            // The guest reads nothing after this, so the streams must wait for the next connection.
            Frame::Park => return guest.end_with(&frame),
            Frame::Input(_) => {
                input_in_flight.fetch_add(1, Ordering::Relaxed);
            }
            _ => {}
        }
        if !guest.send(&frame) {
            return;
        }
    }
}

/// Returns the frame that ends the connection, once the console has had all output before it.
///
/// The console has a thread of its own, so a slow reader holds up the guest's command and no stream.
fn read_frames(
    guest: UnixStream,
    sender: &FrameSender,
    context: &LinkContext,
) -> io::Result<Frame> {
    let (console, queue) = mpsc::sync_channel(CONSOLE_QUEUE_FRAMES);
    thread::scope(|scope| {
        scope.spawn(|| feed_console(queue, sender, context));
        route_frames(guest, sender, console, context)
    })
}

fn route_frames(
    mut guest: UnixStream,
    sender: &FrameSender,
    console: SyncSender<Frame>,
    context: &LinkContext,
) -> io::Result<Frame> {
    let mut has_streams = false;
    let mut is_running = false;
    loop {
        let frame = Frame::read(&mut guest)?;
        let is_for_console = match frame {
            Frame::HasStreams => {
                has_streams = true;
                context.tasks.streams.connect(sender.clone());
                false
            }
            Frame::Running { .. } if !is_running => {
                is_running = true;
                context.tasks.guest_is_running(has_streams);
                true
            }
            // Each of these lets the console send more input. If a guest could send them without
            // reading any, we would have to queue all the input that there is.
            Frame::InputTaken => decrement(&context.input_in_flight),
            Frame::Output(_) | Frame::Errors(_) => true,
            Frame::Exit(_) | Frame::Failed(_) | Frame::Parked => return Ok(frame),
            _ => false,
        };
        if is_for_console {
            console.send(frame).map_err(io::Error::other)?;
        } else {
            context.tasks.streams.receive(frame);
        }
    }
}

fn feed_console(queue: Receiver<Frame>, guest: &FrameSender, context: &LinkContext) {
    for frame in queue {
        match frame {
            Frame::Running { has_terminal } => {
                context.output.announce_running(has_terminal);
                context.events.send(Event::CommandRunning);
            }
            Frame::InputTaken => context.output.send(frame),
            _ => {
                context.output.send(frame);
                if context.tasks.has_streams() {
                    guest.send(&Frame::OutputTaken);
                }
            }
        }
    }
}

/// Returns false, and changes nothing, if the count is zero.
fn decrement(count: &AtomicUsize) -> bool {
    let one_less = |count: usize| count.checked_sub(1);
    count
        .try_update(Ordering::Relaxed, Ordering::Relaxed, one_less)
        .is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vm::run::event;

    #[test]
    fn a_guest_gets_no_more_credit_than_it_was_given_input() {
        let (mut guest, from_guest) = UnixStream::pair().unwrap();
        let (mut console, to_console) = UnixStream::pair().unwrap();
        let (events, _) = event::channel();
        let context = LinkContext::new(
            String::new(),
            ConsoleBuffer::default(),
            events,
            TaskRelay::default(),
        );
        context.output.attach(to_console);
        context.input_in_flight.store(2, Ordering::Relaxed);

        for _ in 0..9 {
            Frame::InputTaken.write(&mut guest).unwrap();
        }
        Frame::Exit(0).write(&mut guest).unwrap();
        read_frames(from_guest, &FrameSender::new(io::sink()), &context).unwrap();
        drop(context);

        let credits = std::iter::from_fn(|| Frame::read(&mut console).ok());
        assert_eq!(credits.count(), 2);
    }
}
