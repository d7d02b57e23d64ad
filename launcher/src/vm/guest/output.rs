//! Forwards what a command writes, and tells when all of that has been sent.
//!
//! The end of a pipe cannot tell that, since the command may leave a process behind that holds it.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{ioctl_fionread, retry_on_intr};

use super::protocol::{Frame, MAX_DATA_BYTES};

/// More than a terminal holds beyond what it reports as readable.
const TERMINAL_BUFFER_BYTES: u64 = 128 << 10;

/// Sends a frame to whoever has started a command, or drops it if they have gone.
pub type Sink = Arc<dyn Fn(&Frame) + Send + Sync>;

/// The threads that forward one command's output.
pub struct Output {
    sink: Sink,
    /// The pipe is closed once the command has exited.
    exit_reader: Arc<PipeReader>,
    exit_writer: PipeWriter,
    /// Each thread holds a clone until it has sent its part.
    busy: Sender<()>,
    all_sent: Receiver<()>,
}

impl Output {
    pub fn new(sink: Sink) -> io::Result<Self> {
        let (exit_reader, exit_writer) = io::pipe()?;
        let (busy, all_sent) = mpsc::channel();
        Ok(Self {
            sink,
            exit_reader: Arc::new(exit_reader),
            exit_writer,
            busy,
            all_sent,
        })
    }

    pub fn forward(&self, source: File, to_frame: fn(Vec<u8>) -> Frame) -> io::Result<()> {
        let sink = Arc::clone(&self.sink);
        let exit = Arc::clone(&self.exit_reader);
        let busy = self.busy.clone();
        thread::Builder::new().spawn(move || {
            // A terminal reports its end as an error.
            let _ = send_until_exit(&source, &exit, |bytes| sink(&to_frame(bytes.to_vec())));
            drop(busy);
            drop(sink);
            // A process that the command has left behind must neither block nor get SIGPIPE.
            let _ = io::copy(&mut &source, &mut io::sink());
        })?;
        Ok(())
    }

    /// Sends text as if the command had written it to its standard error.
    pub fn report(&self, text: String) -> io::Result<()> {
        let sink = Arc::clone(&self.sink);
        let busy = self.busy.clone();
        // Sending may wait until a greeting has been answered, so it needs a thread.
        thread::Builder::new().spawn(move || {
            for bytes in text.as_bytes().chunks(MAX_DATA_BYTES) {
                sink(&Frame::Errors(bytes.to_vec()));
            }
            drop(busy);
        })?;
        Ok(())
    }

    /// Waits until all that the command wrote has been sent. Call it once the command has exited.
    pub fn drain(self) {
        drop(self.exit_writer);
        drop(self.busy);
        // No thread sends anything: this returns when the last of them lets go.
        let _ = self.all_sent.recv();
    }
}

fn send_until_exit(source: &File, exit: &PipeReader, send: impl Fn(&[u8])) -> io::Result<()> {
    let mut buffer = vec![0; MAX_DATA_BYTES];
    let mut send_some = || -> io::Result<u64> {
        let length = rustix::io::read(source, &mut buffer[..])?;
        if length == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        send(&buffer[..length]);
        Ok(length as u64)
    };

    while !wait_for_output_or_exit(source, exit)? {
        send_some()?;
    }
    // The limit is for a process that the command has left behind, which may write for ever.
    let mut left_bytes = ioctl_fionread(source)? + TERMINAL_BUFFER_BYTES;
    while left_bytes > 0 && is_readable(source)? {
        left_bytes = left_bytes.saturating_sub(send_some()?);
    }
    Ok(())
}

/// Returns whether the command has exited.
fn wait_for_output_or_exit(source: &File, exit: &PipeReader) -> io::Result<bool> {
    let mut waited = [
        PollFd::new(source, PollFlags::IN),
        PollFd::new(exit, PollFlags::IN),
    ];
    retry_on_intr(|| poll(&mut waited, None))?;
    Ok(!waited[1].revents().is_empty())
}

fn is_readable(source: &File) -> io::Result<bool> {
    let mut waited = [PollFd::new(source, PollFlags::IN)];
    let ready = retry_on_intr(|| poll(&mut waited, Some(&Timespec::default())))?;
    Ok(ready > 0)
}
