//! What only the disk's own interface can show.

use snapblk_cache::host::root::Root;
use snapblk_cache::layer::overlay::Overlay;
use snapblk_cache::layer::stack_map::StackMap;
use snapblk_cache::layer::{Fill, FrameWatch, Layer};
use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent};
use snapblk_cache::model::extents::{Content, Extents};
use snapblk_cache::model::frames::Frames;
use tempfile::TempDir;

use super::*;
use crate::io::Buffer;

const BASE: Extent = Extent {
    start: Block(0),
    end: Block(4),
};

/// A disk on a base of which no block has arrived yet.
fn unfilled(io_deadline: Duration) -> (Disk, Fill, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let root = Root::open(folder.path()).unwrap();
    let mut extents = Extents::default();
    extents.push(BASE, Content::Data);
    let fill = Fill::begin(
        Layer::create(&root).unwrap(),
        &extents,
        &Frames::new(&extents, Some(1)),
    )
    .unwrap()
    .unwrap();
    let (base, top) = (
        fill.layer().files().unwrap().unwrap().load().unwrap(),
        Layer::create(&root).unwrap(),
    );
    top.start_overlay(BASE.end).unwrap();
    let overlay = Box::new(Overlay::attach(top.open_overlay().unwrap()).unwrap());
    let members = vec![
        Member::Fixed {
            id: fill.layer().id(),
            data: base.data,
            frames: Some(FrameWatch::new(base.arrivals.unwrap().into()).unwrap()),
        },
        Member::Overlay {
            id: top.id(),
            data: overlay.data().try_clone().unwrap(),
            overlay,
        },
    ];
    let blueprint = Blueprint {
        size_bytes: BASE.end.offset(),
        map: StackMap::of_layer(&extents).into(),
        members,
        pauses_writes: false,
    };
    let options = Options {
        io_deadline,
        ..Options::default()
    };
    let waker = Arc::new(Waker::new().unwrap());
    (
        Disk::new(
            blueprint,
            &options,
            &waker,
            WriteThread::spawn(&waker).unwrap(),
        ),
        fill,
        folder,
    )
}

fn read(disk: &mut Disk, ticket: Ticket, block: u32) -> Option<Result<u8, Arc<std::io::Error>>> {
    let mut bytes = [0xff; BLOCK_BYTES];
    let segments = [bytes.as_mut_slice().into()];
    let outcome = disk.submit(
        ticket,
        Op::Read {
            offset: Block(block).offset(),
            into: Buffer::new(&segments),
        },
    )?;
    Some(outcome.map(|()| bytes[0]))
}

fn next_retry(disk: &mut Disk) -> Ticket {
    let mut wakeups = Vec::new();
    while wakeups.is_empty() {
        disk.poll(Instant::now(), &mut wakeups);
    }
    let [Wakeup::Retry(ticket)] = wakeups[..] else {
        panic!("{wakeups:?}")
    };
    ticket
}

/// Submits the read again whenever the disk says so, until it ends.
fn finish_read(disk: &mut Disk, mut ticket: Ticket, block: u32) -> Result<u8, Arc<std::io::Error>> {
    loop {
        match read(disk, ticket, block) {
            Some(outcome) => return outcome,
            None => ticket = next_retry(disk),
        }
    }
}

#[test]
fn a_read_of_a_missing_frame_is_held_while_others_go_on() {
    let (mut disk, fill, _folder) = unfilled(Duration::from_secs(600));
    assert!(read(&mut disk, Ticket::new(1), 2).is_none());
    assert_eq!(disk.stall(), None, "a miss is no stall until it has lasted");
    let held = next_retry(&mut disk);

    fill.publish(0, &[7; BLOCK_BYTES]).unwrap();
    assert_eq!(finish_read(&mut disk, Ticket::new(2), 0).unwrap(), 7);
    assert!(
        read(&mut disk, held, 2).is_none(),
        "a hole in the file is not a block of zeroes"
    );

    fill.publish(2, &[9; BLOCK_BYTES]).unwrap();
    let held = next_retry(&mut disk);
    assert_eq!((held.tag, finish_read(&mut disk, held, 2).unwrap()), (1, 9));
}

#[test]
fn a_frame_that_never_arrives_fails_its_read_at_the_deadline() {
    let (mut disk, _fill, _folder) = unfilled(Duration::from_millis(50));
    assert!(
        finish_read(&mut disk, Ticket::new(1), 0)
            .unwrap_err()
            .to_string()
            .contains("have not arrived")
    );
}
