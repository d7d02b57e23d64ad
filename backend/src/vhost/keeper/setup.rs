//! Remembers the vhost-user messages that bring a new worker to where the last one was.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;

use vhost::vhost_user::VhostUserProtocolFeatures;
use vhost::vhost_user::message::FrontendReq::{self, *};

use super::cache_mode;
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

/// The messages that are answered whether or not they ask for an acknowledgement.
const QUESTIONS: [FrontendReq; 6] = [
    GET_FEATURES,
    GET_PROTOCOL_FEATURES,
    GET_VRING_BASE,
    GET_QUEUE_NUM,
    GET_CONFIG,
    GET_MAX_MEM_SLOTS,
];

/// The piece of state that a message sets. Keys sort in the order of a replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// The place of the message's kind in [`REPLAYED`].
    rank: usize,
    /// The queue's index, the region's address, or zero for the connection as a whole.
    target: u64,
}

impl Key {
    fn new(request: FrontendReq, target: u64) -> Self {
        let rank = REPLAYED
            .iter()
            .position(|&replayed| replayed == request)
            .expect("only a message that is replayed has a key");
        Self { rank, target }
    }

    /// The keys below this one belong to the connection, and the others to its queues.
    fn first_of_queues() -> Self {
        Self::new(SET_VRING_NUM, 0)
    }
}

#[derive(Debug, Default)]
pub struct Setup {
    /// The latest message for each piece of state.
    messages: BTreeMap<Key, Message>,
    /// Whether any message has been taken, even one that sets no state.
    has_begun: bool,
}

impl Setup {
    /// Whether the worker will answer this message.
    pub fn expects_answer(&self, message: &Message) -> bool {
        let agreed = match message.request() {
            Some(request) if QUESTIONS.contains(&request) => return true,
            // The features that a message sets apply to that message itself.
            Some(SET_PROTOCOL_FEATURES) => message.value(),
            _ => self.protocol_features(),
        };
        message.asks_for_ack() && agreed & VhostUserProtocolFeatures::REPLY_ACK.bits() != 0
    }

    /// Sends one of the VMM's messages to a worker. With the later of the two sets of features goes the cache mode that
    /// they imply.
    pub fn send(&self, message: &Message, worker: &UnixStream) -> io::Result<()> {
        if message.request() == Some(SET_FEATURES)
            && let Some(mode) = cache_mode::message(self.protocol_features(), message.value())
        {
            mode.send(worker)?;
        }
        message.send(worker)?;

        if message.request() == Some(SET_PROTOCOL_FEATURES)
            && let Some(features) = self.messages.get(&Key::new(SET_FEATURES, 0))
            && let Some(mode) = cache_mode::message(message.value(), features.value())
        {
            mode.send(worker)?;
        }
        Ok(())
    }

    /// Notes a message that the worker has taken.
    pub fn record(&mut self, message: Message) {
        self.has_begun = true;
        let Some(request) = message.request() else {
            return;
        };
        let queue = u64::from(message.queue_index());
        let region = message.region_address();

        match request {
            // This stops the queue.
            GET_VRING_BASE => {
                self.forget(SET_VRING_ADDR, queue);
                self.forget(SET_VRING_CALL, queue);
                self.forget(SET_VRING_KICK, queue);
            }
            REM_MEM_REG => self.forget(ADD_MEM_REG, region),
            RESET_OWNER => self.forget(SET_OWNER, 0),
            SET_MEM_TABLE => {
                // A table replaces all the regions that were added one by one.
                self.messages
                    .retain(|key, _| REPLAYED[key.rank] != ADD_MEM_REG);
                self.remember(request, 0, message);
            }
            SET_OWNER | SET_PROTOCOL_FEATURES | SET_FEATURES => self.remember(request, 0, message),
            ADD_MEM_REG => self.remember(request, region, message),
            _ if REPLAYED.contains(&request) => self.remember(request, queue, message),
            _ => {}
        }
    }

    /// Whether the guest's driver has started the first queue.
    pub fn has_started(&self) -> bool {
        self.messages.contains_key(&Key::new(SET_VRING_KICK, 0))
    }

    /// A copy of the descriptor that interrupts the guest for the first queue.
    pub fn first_call_descriptor(&self) -> Option<File> {
        let message = self.messages.get(&Key::new(SET_VRING_CALL, 0))?;
        let descriptor = message.descriptors.first()?;
        descriptor.try_clone().ok().map(File::from)
    }

    /// Gives a new worker the features and the guest's memory, and waits until it has them. It touches
    /// neither the guest nor the disk for these, so another worker may still be serving.
    pub fn replay_connection(&self, worker: &UnixStream) -> io::Result<()> {
        if !self.has_begun {
            return Ok(());
        }

        // The worker acknowledges messages only once it has offered its features.
        ask_for_features(worker)?;
        for (_, message) in self.messages.range(..Key::first_of_queues()) {
            self.send(message, worker)?;
        }
        // It takes messages in order, and closes the relay at one that fails. So an answer proves that
        // all of them have succeeded.
        ask_for_features(worker)
    }

    /// Has that worker start the queues.
    pub fn replay_queues(&self, worker: &UnixStream) -> io::Result<()> {
        for (_, message) in self.messages.range(Key::first_of_queues()..) {
            message.send(worker)?;
        }
        Ok(())
    }

    fn protocol_features(&self) -> u64 {
        let message = self.messages.get(&Key::new(SET_PROTOCOL_FEATURES, 0));
        message.map_or(0, Message::value)
    }

    fn remember(&mut self, request: FrontendReq, target: u64, message: Message) {
        // Nobody reads the answers to a replay.
        self.messages
            .insert(Key::new(request, target), message.without_ack());
    }

    fn forget(&mut self, request: FrontendReq, target: u64) {
        self.messages.remove(&Key::new(request, target));
    }
}

/// Whether the worker's answer says that it could not take a message that sets state.
pub fn is_refusal(message: &Message, answer: &Message) -> bool {
    let sets_state = message
        .request()
        .is_some_and(|request| REPLAYED.contains(&request));
    sets_state && answer.value() != 0
}

fn ask_for_features(worker: &UnixStream) -> io::Result<()> {
    Message::new(GET_FEATURES, Vec::new()).send(worker)?;
    Message::receive(worker)?;
    Ok(())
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
