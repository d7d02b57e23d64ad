//! What arrives on our sockets: a VMM's messages to the keeper, and those between our own processes.

#![no_main]

use std::io::Write;
use std::os::unix::net::UnixStream;

use snapblk_backend::fuzzing;
use snapblk_cache::ipc::channel::Channel;
use snapblk_fuzz::fill;
use snapblk_snapshotter::jobs::{Event, Order};

/// One message for each type that `fuzzing::receive` knows, in its order, and then the snapshotter's two.
const TEMPLATES: [&str; 6] = [
    r#"{"<Load>":{"number":<1>,"size_bytes":<512>,
        "layers":[["<ae9b69f83905f998a76ce588bb366b1c>",<{"Overlay":{"failed":false}}>]]}}"#,
    r#"{"<Loaded>":{"number":<1>,"result":{"<Err>":{"code":"<busy>","message":"<>","existing":<null>}}}}"#,
    r#""<Status>""#,
    r#"{"<Ok>":{"pid":<1>,"read_only":<true>,"attached":<true>,"worker_restarts":<0>,"stalled":<null>}}"#,
    r#"{"root":{"Unix":[<47>]},"store":"<s>","job":{"<Pull>":{"<reference>":"<web>@<1>"}}}"#,
    r#"{"<Done>":{"<Ok>":<null>}}"#,
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| match *input {
    [kind @ 0..6, ref raw @ ..] => receive(kind, raw),
    [kind @ 6..12, ref values @ ..] => {
        let body = fill(TEMPLATES[usize::from(kind - 6)], values);
        let head = [1, body.len().try_into().unwrap(), 0].map(u32::to_le_bytes);
        receive(kind - 6, &[head.as_flattened(), &body].concat());
    }
    [_, ref messages @ ..] => fuzzing::session(messages),
    [] => {}
});

fn receive(kind: u8, bytes: &[u8]) {
    let channel = {
        let (mut near, far) = UnixStream::pair().unwrap();
        near.write_all(bytes).unwrap();
        Channel(far)
    };
    match kind {
        4 => _ = channel.receive_with::<Order>(),
        5 => _ = channel.receive::<Event<serde_json::Value>>(),
        _ => fuzzing::receive(kind, &channel),
    }
}
