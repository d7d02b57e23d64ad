//! The guest's side of `exec`: runs one more command, with a stream as its console.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use snapblk_cache::{Code, Result};

use super::children::Children;
use super::command::{Command, Controls};
use super::protocol::{Frame, Start};
use super::sender::FrameSender;
use super::streams::{Stream, StreamReader};

pub fn serve(start: &Start, children: &Children, stream: Stream) {
    let client = FrameSender::new(stream.writer);
    let last_frame = match run(start, children, stream.reader, &client) {
        Ok(status) => Frame::Exit(status),
        Err(error) => Frame::Failed(error.message),
    };
    client.end_with(&last_frame);
}

fn run(
    start: &Start,
    children: &Children,
    reader: StreamReader,
    client: &FrameSender,
) -> Result<u8> {
    let sender = client.clone();
    let sink = Arc::new(move |frame: &Frame| {
        sender.send(frame);
    });
    let command = Command::start(start, children, sink)?;
    let has_terminal = command.controls.has_terminal();
    client.send(&Frame::Running { has_terminal });

    let has_exited = Arc::new(AtomicBool::new(false));
    let seen_by_thread = Arc::clone(&has_exited);
    let controls = command.controls;
    thread::Builder::new().spawn(move || obey_client(reader, controls, &seen_by_thread))?;

    let status = command.process.wait();
    has_exited.store(true, Ordering::SeqCst);
    command.output.drain();
    status.ok_or_else(|| Code::Failed.error("the VM stopped before the command had ended"))
}

/// Passes on the client's frames, and kills the command if the client goes first.
fn obey_client(mut reader: StreamReader, mut controls: Controls, has_exited: &AtomicBool) {
    let end = loop {
        match Frame::read(&mut reader) {
            Ok(frame) => controls.handle(frame),
            Err(error) => break error,
        }
    };
    // A resumed VM has none of its earlier clients, and their commands are part of what was saved.
    let is_resumed = end.kind() == io::ErrorKind::ConnectionAborted;
    if !is_resumed && !has_exited.load(Ordering::SeqCst) {
        controls.handle(Frame::Signal(libc::SIGKILL));
    }
}
