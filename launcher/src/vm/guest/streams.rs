//! Carries many byte streams over the one connection between `run` and the guest's init.
//!
//! Both sides use this code. Each may send [`WINDOW`] chunks of a stream before the other has read
//! any, so the thread that reads the connection never waits for a stream's reader, and holds a
//! bounded amount for it. Streams outlast a connection: while there is none, their senders wait.

use std::collections::HashMap;
use std::io::{self, Cursor, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use snapblk_cache::model::id::random_bits;

use super::protocol::{Frame, MAX_CHUNK_BYTES, StreamId, Task};
use super::sender::FrameSender;

const WINDOW: usize = 8;
/// How many chunks each [`Frame::StreamTaken`] stands for.
const CHUNKS_PER_CREDIT: usize = 4;

#[derive(Clone, Default)]
pub struct Streams {
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    /// Wakes the senders that wait for a connection.
    changed: Condvar,
}

#[derive(Default)]
struct State {
    open: HashMap<StreamId, Inlet>,
    connection: Option<FrameSender>,
    /// Counts the connections, so that a sender can wait for the next.
    generation: u64,
}

/// Where the frames of one stream go. Dropping this ends the stream for its reader and its writer.
struct Inlet {
    chunks: SyncSender<Vec<u8>>,
    credits: SyncSender<()>,
    is_abandoned: Arc<AtomicBool>,
}

pub struct Stream {
    pub reader: StreamReader,
    pub writer: StreamWriter,
}

impl Streams {
    /// Sends all further frames on this connection.
    pub fn connect(&self, connection: FrameSender) {
        let mut state = self.state();
        state.connection = Some(connection);
        state.generation += 1;
        self.shared.changed.notify_all();
    }

    /// Asks the guest to do a task on a new stream.
    pub fn open(&self, task: Task) -> io::Result<Stream> {
        // A resumed guest may remember the streams of any earlier `run`.
        let id = StreamId::from_le_bytes(random_bits().to_le_bytes());
        let stream = self.accept(id);
        self.send(id, &Frame::StreamOpened(id, Box::new(task)))?;
        Ok(stream)
    }

    /// Our side of a stream that the host has opened.
    pub fn accept(&self, id: StreamId) -> Stream {
        let (chunk_sender, chunks) = mpsc::sync_channel(WINDOW);
        let (credit_sender, credits) = mpsc::sync_channel(WINDOW);
        let inlet = Inlet {
            chunks: chunk_sender,
            credits: credit_sender,
            is_abandoned: Arc::default(),
        };
        inlet.grant(WINDOW);

        let reader = StreamReader {
            streams: self.clone(),
            id,
            chunks,
            chunk: Cursor::default(),
            uncredited: 0,
            is_abandoned: Arc::clone(&inlet.is_abandoned),
        };
        let writer = StreamWriter {
            streams: self.clone(),
            id,
            credits,
        };
        self.state().open.insert(id, inlet);
        Stream { reader, writer }
    }

    /// Passes a frame to its stream, without waiting. A frame of no open stream is dropped.
    pub fn receive(&self, frame: Frame) {
        let mut state = self.state();
        match frame {
            Frame::StreamData(id, chunk) => {
                let sent = state
                    .open
                    .get(&id)
                    .map(|inlet| inlet.chunks.try_send(chunk));
                // The other side has overrun the window. If only our reader has gone, our writer goes on.
                if let Some(Err(TrySendError::Full(_))) = sent {
                    state.open.remove(&id);
                }
            }
            Frame::StreamTaken(id) => {
                if let Some(inlet) = state.open.get(&id) {
                    inlet.grant(CHUNKS_PER_CREDIT);
                }
            }
            Frame::StreamClosed(id) => {
                state.open.remove(&id);
            }
            _ => {}
        }
    }

    pub fn open_ids(&self) -> Vec<StreamId> {
        self.state().open.keys().copied().collect()
    }

    /// Ends the other streams without a word to the other side. Their readers get `ConnectionAborted`.
    pub fn abandon_all_but(&self, kept: &[StreamId]) {
        let mut state = self.state();
        for (_, inlet) in state.open.extract_if(|id, _| !kept.contains(id)) {
            inlet.is_abandoned.store(true, Ordering::SeqCst);
        }
        self.shared.changed.notify_all();
    }

    /// Waits while there is no connection. Fails once the stream has ended.
    fn send(&self, id: StreamId, frame: &Frame) -> io::Result<()> {
        let mut failed_generation = None;
        loop {
            let state = self.state();
            if !state.open.contains_key(&id) {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            let generation = Some(state.generation);
            match state.connection.clone() {
                Some(connection) if generation != failed_generation => {
                    drop(state);
                    if connection.send(frame) {
                        return Ok(());
                    }
                    failed_generation = generation;
                }
                _ => drop(self.shared.changed.wait(state)),
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.shared.state.lock().expect("no thread panics")
    }
}

impl Inlet {
    fn grant(&self, chunks: usize) {
        for _ in 0..chunks {
            // Credit beyond the window is dropped.
            let _ = self.credits.try_send(());
        }
    }
}

pub struct StreamReader {
    streams: Streams,
    id: StreamId,
    chunks: Receiver<Vec<u8>>,
    chunk: Cursor<Vec<u8>>,
    /// The chunks that we have taken, and not yet told the other side of.
    uncredited: usize,
    is_abandoned: Arc<AtomicBool>,
}

impl Read for StreamReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.chunk.read(buffer)?;
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            }
            match self.chunks.recv() {
                Ok(chunk) => self.chunk = Cursor::new(chunk),
                Err(_) if self.is_abandoned.load(Ordering::SeqCst) => {
                    return Err(io::ErrorKind::ConnectionAborted.into());
                }
                Err(_) => return Ok(0),
            }

            self.uncredited += 1;
            if self.uncredited == CHUNKS_PER_CREDIT {
                self.uncredited = 0;
                // A stream that has ended needs no credit, and its last chunks can still be read.
                let _ = self.streams.send(self.id, &Frame::StreamTaken(self.id));
            }
        }
    }
}

/// Dropping this closes the stream in both directions.
pub struct StreamWriter {
    streams: Streams,
    id: StreamId,
    credits: Receiver<()>,
}

impl Write for StreamWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.credits.recv().is_err() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let chunk = &bytes[..bytes.len().min(MAX_CHUNK_BYTES)];
        let frame = Frame::StreamData(self.id, chunk.to_vec());
        self.streams.send(self.id, &frame)?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for StreamWriter {
    fn drop(&mut self) {
        // The other side may have closed it first.
        let _ = self.streams.send(self.id, &Frame::StreamClosed(self.id));
        self.streams.state().open.remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_that_overruns_the_window_loses_that_stream_and_no_other() {
        let streams = Streams::default();
        streams.connect(FrameSender::new(io::sink()));
        let mut flooded = streams.accept(1);
        let _other = streams.accept(2);
        for _ in 0..1000 {
            streams.receive(Frame::StreamData(1, vec![7]));
        }

        let mut kept = Vec::new();
        flooded.reader.read_to_end(&mut kept).unwrap();
        assert_eq!(kept, [7; WINDOW]);
        assert_eq!(streams.open_ids(), [2]);
    }

    #[test]
    fn a_stream_that_nobody_reads_can_still_be_written() {
        let streams = Streams::default();
        streams.connect(FrameSender::new(io::sink()));
        let Stream { reader, mut writer } = streams.accept(1);
        drop(reader);
        streams.receive(Frame::StreamData(1, vec![7]));
        writer.write_all(b"answer").unwrap();
    }
}
