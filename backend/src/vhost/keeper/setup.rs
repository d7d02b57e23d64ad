//! The messages that a new worker must hear to stand where the last one stood.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;

use vhost::vhost_user::VhostUserProtocolFeatures;
use vhost::vhost_user::message::FrontendReq::{self, *};

use super::message::Message;

/// The messages that set state, in the order of a replay. Each replaces the last of its kind.
const REPLAYED: [FrontendReq; 12] = [
    SET_OWNER,
    SET_PROTOCOL_FEATURES,
    SET_FEATURES,
    SET_MEM_TABLE,
    ADD_MEM_REG,
    SET_VRING_NUM,
    SET_VRING_ADDR,
    SET_VRING_BASE,
    SET_VRING_CALL,
    SET_VRING_ERR,
    SET_VRING_KICK,
    SET_VRING_ENABLE,
];

#[derive(Debug, Default)]
pub struct Setup {
    /// The latest of each kind of message, by its place in [`REPLAYED`] and its queue or region.
    messages: BTreeMap<(usize, u64), Message>,
    /// Whether any message has been taken, even one that sets no state.
    has_begun: bool,
}

impl Setup {
    /// Whether the worker will answer this message.
    pub fn is_answered(&self, message: &Message) -> bool {
        let agreed = match message.request() {
            Some(
                GET_FEATURES
                | GET_PROTOCOL_FEATURES
                | GET_VRING_BASE
                | GET_QUEUE_NUM
                | GET_CONFIG
                | GET_MAX_MEM_SLOTS,
            ) => {
                return true;
            }
            Some(SET_PROTOCOL_FEATURES) => Some(message),
            _ => self.messages.get(&key(SET_PROTOCOL_FEATURES, 0)),
        };
        let acks = |agreed: &Message| {
            agreed.number(0..8) & VhostUserProtocolFeatures::REPLY_ACK.bits() != 0
        };
        message.asks_for_ack() && agreed.is_some_and(acks)
    }

    /// Notes a message that the worker has taken.
    pub fn record(&mut self, message: Message) {
        self.has_begun = true;
        let (queue, region) = (message.number(0..1), message.number(8..16));
        let forget = |setup: &mut Self, kinds: &[FrontendReq], which: Option<u64>| {
            setup.messages.retain(|at, _| {
                !kinds.contains(&REPLAYED[at.0]) || which.is_some_and(|which| which != at.1)
            });
        };
        let Some(request) = message.request() else {
            return;
        };
        let which = match request {
            GET_VRING_BASE => {
                return forget(
                    self,
                    &[SET_VRING_ADDR, SET_VRING_CALL, SET_VRING_KICK],
                    Some(queue),
                );
            }
            REM_MEM_REG => return forget(self, &[ADD_MEM_REG], Some(region)),
            RESET_OWNER => return forget(self, &[SET_OWNER], None),
            SET_MEM_TABLE => (forget(self, &[ADD_MEM_REG], None), 0).1,
            SET_OWNER | SET_PROTOCOL_FEATURES | SET_FEATURES => 0,
            ADD_MEM_REG => region,
            _ if REPLAYED.contains(&request) => queue,
            _ => return,
        };
        self.messages
            .insert(key(request, which), message.unacknowledged());
    }

    /// Whether the guest's driver has started the first queue.
    pub fn has_started(&self) -> bool {
        self.messages.contains_key(&key(SET_VRING_KICK, 0))
    }

    /// The descriptor that interrupts the guest for the first queue.
    pub fn first_call(&self) -> Option<File> {
        self.messages
            .get(&key(SET_VRING_CALL, 0))?
            .descriptors
            .first()?
            .try_clone()
            .ok()
            .map(File::from)
    }

    /// Whether the worker's answer says that it could not take a message that sets state.
    pub fn is_refusal(message: &Message, answer: &Message) -> bool {
        message
            .request()
            .is_some_and(|request| REPLAYED.contains(&request))
            && answer.number(0..8) != 0
    }

    /// Gives a new worker the features and the guest's memory, and waits until it has them. It touches neither
    /// the guest nor the disk for these, so another worker may still be serving.
    pub fn replay_connection(&self, worker: &UnixStream) -> io::Result<()> {
        if !self.has_begun {
            return Ok(());
        }
        // The worker acknowledges messages only once it has offered its features.
        ask_for_features(worker)?;
        for (_, message) in self.messages.range(..key(SET_VRING_NUM, 0)) {
            message.send(worker)?;
        }
        // It answers in turn, and closes the relay at a message that fails.
        ask_for_features(worker)
    }

    /// Has that worker start the queues.
    pub fn replay_queues(&self, worker: &UnixStream) -> io::Result<()> {
        self.messages
            .range(key(SET_VRING_NUM, 0)..)
            .try_for_each(|(_, message)| message.send(worker))
    }
}

fn ask_for_features(worker: &UnixStream) -> io::Result<()> {
    Message::new(GET_FEATURES, Vec::new()).send(worker)?;
    Message::receive(worker).map(drop)
}

fn key(request: FrontendReq, which: u64) -> (usize, u64) {
    (
        REPLAYED
            .iter()
            .position(|&replayed| replayed == request)
            .unwrap_or(0),
        which,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replay_has_the_latest_state_in_a_working_order_and_no_stopped_ring() {
        let mut setup = Setup::default();
        let history = [
            (SET_VRING_CALL, 0),
            (SET_VRING_KICK, 0),
            (SET_VRING_KICK, 1),
            (SET_MEM_TABLE, 1),
            (SET_MEM_TABLE, 2),
        ];
        for (request, first_byte) in history
            .into_iter()
            .chain([(GET_CONFIG, 0), (GET_VRING_BASE, 1)])
        {
            setup.record(Message::new(request, vec![first_byte]));
        }
        let replayed: Vec<_> = setup
            .messages
            .values()
            .map(|message| (message.request().unwrap(), message.body[0]))
            .collect();
        assert_eq!(
            replayed,
            [(SET_MEM_TABLE, 2), (SET_VRING_CALL, 0), (SET_VRING_KICK, 0)]
        );
    }
}
