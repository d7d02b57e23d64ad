//! The sending half of a connection, which several threads share.

use std::io::Write;
use std::sync::{Arc, Mutex, MutexGuard};

use super::protocol::Frame;

type Writer = Box<dyn Write + Send>;

#[derive(Clone)]
pub struct FrameSender {
    /// `None` once the connection has ended.
    writer: Arc<Mutex<Option<Writer>>>,
}

impl FrameSender {
    pub fn new(writer: impl Write + Send + 'static) -> Self {
        Self {
            writer: Arc::new(Mutex::new(Some(Box::new(writer)))),
        }
    }

    /// Waits while the other side does not read. Returns false if the connection has ended.
    pub fn send(&self, frame: &Frame) -> bool {
        let mut writer = self.writer();
        let is_sent = writer
            .as_mut()
            .is_some_and(|writer| frame.write(writer).is_ok());
        if !is_sent {
            *writer = None;
        }
        is_sent
    }

    /// Sends a frame that no other can follow, and drops the writer.
    pub fn end_with(&self, last: &Frame) {
        if let Some(mut writer) = self.writer().take() {
            // If this fails, the other side has hung up already.
            let _ = last.write(&mut writer);
        }
    }

    fn writer(&self) -> MutexGuard<'_, Option<Writer>> {
        self.writer.lock().expect("no sender panics")
    }
}
