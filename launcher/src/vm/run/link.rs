//! One connection to the guest's init. A suspend ends it, and the next one goes on where it left off.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, SystemTime};

use super::console_buffer::ConsoleBuffer;
use super::supervisor::Event;
use crate::vm::guest::protocol::{Frame, Greeting, Start};

/// A guest that takes longer to end its connection is suspended all the same, and may lose a frame.
const PARK_TIMEOUT: Duration = Duration::from_secs(10);

/// What all the connections to one guest have in common.
#[derive(Clone)]
pub struct LinkContext {
    pub hostname: String,
    pub outlet: ConsoleBuffer,
    pub events: Sender<Event>,
    /// How many frames of input the guest has been given, and has not yet said that it took.
    pub untaken: Arc<AtomicUsize>,
}

pub struct Link {
    /// A guest that has stopped reading must not keep us from acting on a signal, so a thread does the writing.
    outbox: Sender<Frame>,
    stream: Arc<OnceLock<UnixStream>>,
    /// Hangs up when the reading thread has ended. It says so first if the guest has too.
    finished: Receiver<()>,
    /// Set when the end of the stream is our own doing.
    is_parked: Arc<OnceLock<()>>,
}

impl Link {
    /// Greets the guest as soon as `connect` has found it, and all that came on `previous` has been passed on.
    pub fn open(
        ends: &LinkContext,
        previous: Option<Self>,
        start: Option<Start>,
        connect: impl FnOnce() -> io::Result<UnixStream> + Send + 'static,
    ) -> Self {
        let ((outbox, outgoing), (finishing, finished), ends) =
            (mpsc::channel::<Frame>(), mpsc::channel(), ends.clone());
        let link = Self {
            outbox,
            stream: Arc::default(),
            finished,
            is_parked: Arc::default(),
        };
        let (stream, is_parked) = (Arc::clone(&link.stream), Arc::clone(&link.is_parked));
        thread::spawn(move || {
            previous.map(|previous| previous.finished.recv());
            let converse = || {
                let mut guest = connect()?;
                let (mut writer, _) = (guest.try_clone()?, stream.set(guest.try_clone()?));
                let _ = ends.events.send(Event::Greeted);
                let (hostname, seed) = (
                    ends.hostname.clone(),
                    snapblk_cache::model::id::random_bits().to_le_bytes(),
                );
                Frame::Greet(Box::new(Greeting {
                    hostname,
                    now: SystemTime::now(),
                    seed,
                    start,
                }))
                .write(&mut guest)?;
                let untaken = Arc::clone(&ends.untaken);
                let count = move |frame: &Frame| {
                    _ = untaken.fetch_add(matches!(frame, Frame::Input(_)).into(), Relaxed)
                };
                thread::spawn(move || {
                    outgoing
                        .iter()
                        .inspect(count)
                        .try_for_each(|frame| frame.write(&mut writer))
                });
                hear(guest, &ends)
            };
            let event = match converse() {
                Ok(Frame::Exit(status)) => Event::Exit(status),
                Ok(Frame::Failed(why)) => Event::Failed(why),
                _ if is_parked.get().is_some() => return,
                _ => Event::Gone,
            };
            let _ = (ends.events.send(event), finishing.send(()));
        });
        link
    }

    pub fn send(&self, frame: Frame) {
        let _ = self.outbox.send(frame);
    }

    /// Whether it has found the guest.
    pub fn is_open(&self) -> bool {
        self.stream.get().is_some()
    }

    /// Ends the connection. Returns false if the guest's command has ended first.
    pub fn park(&self) -> bool {
        let _ = self.is_parked.set(());
        self.send(Frame::Park);
        let finished = self.finished.recv_timeout(PARK_TIMEOUT);
        if finished == Err(RecvTimeoutError::Timeout) {
            tracing::warn!("the guest does not answer, so some of its output may be lost");
        }
        self.stream
            .get()
            .inspect(|stream| _ = stream.shutdown(Shutdown::Both));
        finished.is_err()
    }
}

/// Returns the frame that ends the connection. Output is passed on from here, so that a slow reader holds up the
/// guest and nothing else.
fn hear(mut guest: UnixStream, ends: &LinkContext) -> io::Result<Frame> {
    let mut is_first = true;
    loop {
        match Frame::read(&mut guest)? {
            Frame::Running { has_terminal } if std::mem::take(&mut is_first) => {
                ends.outlet.announce(has_terminal);
                let _ = ends.events.send(Event::Running);
            }
            // A guest that asked for input and never read it would have us queue it all.
            Frame::InputTaken
                if ends
                    .untaken
                    .try_update(Relaxed, Relaxed, |count| count.checked_sub(1))
                    .is_err() => {}
            frame @ (Frame::Output(_) | Frame::Errors(_) | Frame::InputTaken) => {
                ends.outlet.pass(frame)
            }
            frame @ (Frame::Exit(_) | Frame::Failed(_) | Frame::Parked) => return Ok(frame),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_gets_no_more_credit_than_it_was_given_input() {
        let ((mut guest, ours), (mut console, theirs)) =
            (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
        let (outlet, untaken) = (ConsoleBuffer::default(), Arc::new(2.into()));
        outlet.attach(theirs);
        (0..9).for_each(|_| Frame::InputTaken.write(&mut guest).unwrap());
        Frame::Exit(0).write(&mut guest).unwrap();
        hear(
            ours,
            &LinkContext {
                hostname: String::new(),
                outlet,
                events: mpsc::channel().0,
                untaken,
            },
        )
        .unwrap();
        assert_eq!(
            std::iter::from_fn(|| Frame::read(&mut console).ok()).count(),
            2
        );
    }
}
