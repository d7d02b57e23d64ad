//! Freezes the filesystems of a `run`'s guest, for a snapshot or a push.

use std::io;
use std::time::{Duration, Instant};

use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::{Code, Error, Result};

use super::control;
use super::request::Request;
use crate::engine::freeze::FreezingGuest;
use crate::engine::host::Host;
use crate::vm::guest::protocol::{Frame, Task, printable};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// An answer that has arrived while we waited for another guest can still be read in this time.
const MIN_READ_TIMEOUT: Duration = Duration::from_millis(10);

/// A [`crate::engine::freeze::Freezer`] for any disk or volume of a `run`.
pub fn ask_guest(host: &Host, disk: RecordId) -> Result<Option<Box<dyn FreezingGuest>>> {
    let Some(channel) = control::connect(host, disk)? else {
        return Ok(None);
    };
    channel.send(&Request::Task(Task::Freeze))?;
    Ok(Some(Box::new(Guest {
        channel,
        deadline: Instant::now() + ANSWER_TIMEOUT,
    })))
}

struct Guest {
    channel: Channel,
    deadline: Instant,
}

impl FreezingGuest for Guest {
    fn wait_until_frozen(&mut self) -> Result<()> {
        self.set_read_timeout()?;
        match self.channel.receive::<Result<()>>().map_err(explain)? {
            Some(answer) => answer.map_err(control::explain_refused_task)?,
            None => return Err(explain(io::ErrorKind::UnexpectedEof.into())),
        }
        match Frame::read(self).map_err(explain)? {
            Frame::Frozen => Ok(()),
            Frame::Failed(why) => Err(Code::Failed.error(printable(&why))),
            _ => Err(explain(io::ErrorKind::InvalidData.into())),
        }
    }

    fn thaw(&mut self) -> Result<()> {
        self.deadline = Instant::now() + ANSWER_TIMEOUT;
        let sent = Frame::Thaw.write(&mut &self.channel.0);
        if sent.is_ok() && matches!(Frame::read(self), Ok(Frame::Thawed)) {
            return Ok(());
        }
        Err(Code::Failed.error("the guest froze, but may have thawed before its disk was sealed"))
    }
}

impl Guest {
    fn set_read_timeout(&self) -> io::Result<()> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        self.channel
            .0
            .set_read_timeout(Some(left.max(MIN_READ_TIMEOUT)))
    }
}

/// Reads until the deadline, however slowly the guest sends.
impl io::Read for Guest {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.set_read_timeout()?;
        let length = self.channel.0.read(buffer)?;
        if length < buffer.len() && Instant::now() > self.deadline {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(length)
    }
}

fn explain(error: io::Error) -> Error {
    let seconds = ANSWER_TIMEOUT.as_secs();
    Code::Failed.error(match error.kind() {
        io::ErrorKind::WouldBlock => format!("the guest did not answer within {seconds}s"),
        io::ErrorKind::InvalidData => "the guest's answer made no sense".into(),
        _ => "the VM was stopping".into(),
    })
}
