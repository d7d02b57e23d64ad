//! Plays a VMM, or another process of ours, that sends anything at all.

use std::io::Write;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use snapblk_cache::ipc::channel::Channel;
use snapblk_cache::ipc::fill_protocol::{Attach, FrameReply, FrameRequest};
use vhost::vhost_user::message::FrontendReq;

use crate::owner::control::{Request, Status};
use crate::vhost::keeper::message::Message;
use crate::vhost::keeper::session::{Next, Session};
use crate::vhost::virtio::inflight;
use crate::worker::protocol::{Command, Notice};

const MIB: u64 = 1 << 20;
/// Nobody reads the sockets, so this is no more than they can hold.
const MAX_MESSAGES: usize = 40;

/// A message's mode is a byte of input. With this one, the rest of the input is sent as it is.
const RAW: u8 = 0xff;
/// The low bits of any other mode. Its high four bits are the disk's next size, in MiB.
const WITH_DESCRIPTOR: u8 = 1;
const DESCRIPTOR_IS_SOCKET: u8 = 2;
const REPLACE_WORKER: u8 = 4;

/// Receives one message of the keeper's, the worker's, the control or the fill protocol, as `kind`
/// chooses.
pub fn receive(kind: u8, channel: &Channel) {
    // Any result will do.
    let _ = match kind % 7 {
        0 => channel.receive_with::<Command>().map(drop),
        1 => channel.receive::<Notice>().map(drop),
        2 => channel.receive::<Request>().map(drop),
        3 => channel.receive_with::<Attach>().map(drop),
        4 => channel.receive::<FrameRequest>().map(drop),
        5 => channel.receive::<FrameReply>().map(drop),
        _ => channel.receive::<snapblk_cache::Result<Status>>().map(drop),
    };
}

/// Plays a VMM that sends well-framed vhost-user messages and then raw bytes, while workers come and go.
pub fn session(mut input: &[u8]) {
    let (vmm, ours) = UnixStream::pair().unwrap();
    let mut session = Session::new(ours, inflight::create().unwrap(), MIB, None).unwrap();
    let mut worker = new_worker(&mut session);

    for _ in 0..MAX_MESSAGES {
        let Some((&[mode, code, flags, length], rest)) = input.split_first_chunk() else {
            return;
        };
        if mode == RAW {
            (&vmm).write_all(rest).unwrap();
            vmm.shutdown(Shutdown::Write).unwrap();
            // Any result will do.
            let _ = session.relay_request();
            return;
        }

        let (body, rest) = rest.split_at(usize::from(length).min(rest.len()));
        input = rest;
        let mut message = Message::new(code, body.into());
        message.flags = flags.into();
        // A call descriptor would make each GET_CONFIG start a thread that sleeps for a second.
        if mode & WITH_DESCRIPTOR != 0 && message.request() != Some(FrontendReq::SET_VRING_CALL) {
            message.descriptors.push(new_descriptor(mode));
        }

        message.send(&vmm).unwrap();
        let Ok(next) = session.relay_request() else {
            return;
        };
        if !matches!(next, Next::Continue) || mode & REPLACE_WORKER != 0 {
            worker = new_worker(&mut session);
        }

        if session.is_waiting() {
            message.acknowledgement().send(&worker).unwrap();
            session.relay_answer().unwrap();
            assert!(!session.is_waiting(), "the answer was not passed on");
        }
        session.set_size(u64::from(mode >> 4) * MIB);
    }
}

fn new_descriptor(mode: u8) -> OwnedFd {
    if mode & DESCRIPTOR_IS_SOCKET == 0 {
        return inflight::create().unwrap().into();
    }
    let (socket, _) = UnixStream::pair().unwrap();
    socket.into()
}

/// Returns the worker's end of a new relay.
fn new_worker(session: &mut Session) -> UnixStream {
    let (worker, relay) = UnixStream::pair().unwrap();
    // A replay asks two questions, and there is no thread to answer them later.
    for _ in 0..2 {
        let answer = Message::new(FrontendReq::GET_FEATURES, vec![0; 8]);
        answer.send(&worker).unwrap();
    }
    session.replay_connection(&relay).unwrap();
    session.switch_to(relay).unwrap();
    worker
}
