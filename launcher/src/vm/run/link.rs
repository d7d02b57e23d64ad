//! One connection to the guest's init. A suspend ends it, and the next goes on where it left off.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use snapblk_cache::{Code, Result};

use super::console_buffer::ConsoleBuffer;
use super::event::{Event, EventSender};
use crate::vm::guest::protocol::{Frame, Greeting, Start};

/// A guest that takes longer to end its connection is suspended all the same, and may lose a frame.
const PARK_TIMEOUT: Duration = Duration::from_secs(10);

/// What all the connections to one guest have in common.
#[derive(Clone)]
pub struct LinkContext {
    hostname: String,
    output: ConsoleBuffer,
    events: EventSender,
    /// How many frames of input the guest has been sent, and has not yet said that it took.
    input_in_flight: Arc<AtomicUsize>,
}

impl LinkContext {
    pub fn new(hostname: String, output: ConsoleBuffer, events: EventSender) -> Self {
        Self {
            hostname,
            output,
            events,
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
    let writer = guest.try_clone()?;
    shared
        .stream
        .set(guest.try_clone()?)
        .expect("a link connects only once");

    // The supervisor hears of this first, so that it never takes a running command for none.
    context.events.send(Event::GuestConnected);
    let greeting = Greeting::new(context.hostname.clone(), start);
    Frame::Greet(Box::new(greeting)).write(&mut guest)?;

    let input_in_flight = Arc::clone(&context.input_in_flight);
    thread::spawn(move || write_frames(writer, outgoing, &input_in_flight));
    read_frames(guest, context)
}

fn write_frames(mut guest: UnixStream, outgoing: Receiver<Frame>, input_in_flight: &AtomicUsize) {
    for frame in outgoing {
        if matches!(frame, Frame::Input(_)) {
            input_in_flight.fetch_add(1, Ordering::Relaxed);
        }
        if frame.write(&mut guest).is_err() {
            return;
        }
    }
}

/// Returns the frame that ends the connection.
///
/// Output goes to the console from this thread, so a slow reader holds up the guest and nothing else.
fn read_frames(mut guest: UnixStream, context: &LinkContext) -> io::Result<Frame> {
    let mut is_running = false;
    loop {
        let frame = Frame::read(&mut guest)?;
        match frame {
            Frame::Running { has_terminal } if !is_running => {
                is_running = true;
                context.output.announce_running(has_terminal);
                context.events.send(Event::CommandRunning);
            }
            // Each of these lets the console send more input. If a guest could send them without
            // reading any, we would have to queue all the input that there is.
            Frame::InputTaken => {
                let was_in_flight = decrement(&context.input_in_flight);
                if was_in_flight {
                    context.output.send(frame);
                }
            }
            Frame::Output(_) | Frame::Errors(_) => context.output.send(frame),
            Frame::Exit(_) | Frame::Failed(_) | Frame::Parked => return Ok(frame),
            _ => {}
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
        let context = LinkContext::new(String::new(), ConsoleBuffer::default(), events);
        context.output.attach(to_console);
        context.input_in_flight.store(2, Ordering::Relaxed);

        for _ in 0..9 {
            Frame::InputTaken.write(&mut guest).unwrap();
        }
        Frame::Exit(0).write(&mut guest).unwrap();
        read_frames(from_guest, &context).unwrap();
        drop(context);

        let credits = std::iter::from_fn(|| Frame::read(&mut console).ok());
        assert_eq!(credits.count(), 2);
    }
}
