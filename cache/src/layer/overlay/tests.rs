//! Rules whose breach shows only at one exact moment of a write or a flush.

use std::cell::Cell;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::*;
use crate::host::medium;
use crate::model::block::{BLOCK_BYTES, Block, Extent};
use crate::model::extents::Content;
use crate::model::format::PREAMBLE_BYTES;
use crate::sys::copy::StreamTarget;
use crate::sys::mapping::Mapping;

/// Names the overlay's folder to the copy of this test that is to die.
const VICTIM: &str = "SNAPBLK_TEST_VICTIM";
const TORN_AT: usize = 300;

thread_local! {
    /// How many more stores to the live file succeed before the filesystem is full.
    static STORES_LEFT: Cell<u64> = const { Cell::new(u64::MAX) };
}

/// A copy-on-write filesystem needs new space for a page each time that it has written it back, so
/// any store can be the first to fail.
pub(super) fn take_room_for_a_store() -> io::Result<()> {
    let Some(left) = STORES_LEFT.get().checked_sub(1) else {
        return Err(io::ErrorKind::StorageFull.into());
    };
    STORES_LEFT.set(left);
    Ok(())
}

fn open(folder: &Path) -> OverlayFiles {
    let options = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .clone();
    OverlayFiles::new(["data", "live", "map"].map(|name| options.open(folder.join(name)).unwrap()))
}

/// Returns the folder of an overlay whose writer died while it wrote twos over a flushed block of ones.
/// The test that calls this is run again as that writer.
fn killed_in_a_copy(prepare: impl FnOnce(&mut Overlay)) -> TempDir {
    if let Some(folder) = std::env::var_os(VICTIM) {
        let mut overlay = Overlay::attach(open(folder.as_ref())).unwrap();
        prepare(&mut overlay);
        let mut deadly = Mapping::new(overlay.data(), 0, BLOCK_BYTES, false).unwrap();
        store_twos(&mut overlay, &mut deadly);
        std::process::exit(0);
    }
    let folder = tempfile::tempdir().unwrap();
    open(folder.path()).format(Block(2)).unwrap();
    write_and_flush(folder.path(), 1);
    let victim = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(VICTIM, folder.path())
        .current_dir(folder.path())
        .output();
    assert_eq!(victim.unwrap().status.signal(), Some(libc::SIGSEGV));
    // It died at the copy's first store. A little later, it would have left this.
    open(folder.path())
        .data
        .write_all_at(&[2; TORN_AT], 0)
        .unwrap();
    folder
}

/// Overwrites the first block with twos, through `mapping`.
fn store_twos(overlay: &mut Overlay, mapping: &mut Mapping) {
    let target = StreamTarget::new(mapping, 0, BLOCK_BYTES).unwrap();
    let stored = target.stream(|stream| {
        overlay.store_block(Block(0), stream, |slot| slot.copy_from(&[2u8; BLOCK_BYTES]))
    });
    stored.unwrap().unwrap();
}

fn write_and_flush(folder: &Path, fill: u8) {
    let mut overlay = Overlay::attach(open(folder)).unwrap();
    medium::write(overlay.data(), &[fill; 2 * BLOCK_BYTES], 0).unwrap();
    overlay
        .set(Extent::new(Block(0), 2), Content::Data)
        .unwrap();
    overlay.flush().unwrap();
}

/// Recovers as after a reboot that left `live` on the device, and returns the data.
fn after_reboot(folder: &Path, live: &[u8]) -> Vec<u8> {
    fs::write(folder.join("live"), live).unwrap();
    open(folder)
        .live
        .file
        .write_all_at(b"another boot", PREAMBLE_BYTES as u64)
        .unwrap();
    open(folder).recover().unwrap();
    fs::read(folder.join("data")).unwrap()
}

fn live_file(folder: &Path) -> Vec<u8> {
    fs::read(folder.join("live")).unwrap()
}

#[test]
fn a_mapped_write_that_dies_in_its_copy_is_finished_by_the_next_writer() {
    let folder = killed_in_a_copy(|_| {});
    let mut block = [0; BLOCK_BYTES];
    Overlay::attach(open(folder.path()))
        .unwrap()
        .data()
        .read_exact_at(&mut block, 0)
        .unwrap();
    assert!(block == [2; BLOCK_BYTES], "a sector is torn");
}

#[test]
fn a_torn_sector_is_finished_after_a_reboot_and_only_once() {
    let folder = killed_in_a_copy(|_| {});
    let live = live_file(folder.path());
    assert!(
        after_reboot(folder.path(), &live)[..512] == [2; 512],
        "a sector is torn"
    );
    write_and_flush(folder.path(), 3);
    assert!(
        after_reboot(folder.path(), &live) == [3; 2 * BLOCK_BYTES],
        "a flushed write was undone"
    );
}

#[test]
fn a_slot_that_does_not_belong_with_its_header_is_not_applied() {
    let folder = killed_in_a_copy(|_| {});
    let path = folder.path();
    let live = live_file(path);
    let [data, map] = ["data", "map"].map(|name| fs::read(path.join(name)).unwrap());
    // Another write's block number, its epoch, and a byte of its contents.
    for at in [192, 200, 4096 + 511] {
        let mut mixed = live.clone();
        mixed[at] += 1;
        fs::write(path.join("map"), &map).unwrap();
        assert!(after_reboot(path, &mixed) == data, "byte {at}");
    }
}

#[test]
fn a_slot_that_is_limited_to_its_boot_is_not_applied_in_another() {
    let folder = killed_in_a_copy(Overlay::limit_redo_to_this_boot);
    let data = fs::read(folder.path().join("data")).unwrap();
    assert!(after_reboot(folder.path(), &live_file(folder.path())) == data);
}

#[test]
fn a_slot_that_was_written_back_in_passing_undoes_no_flushed_write_even_after_a_failed_flush() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path();
    open(path).format(Block(2)).unwrap();
    write_and_flush(path, 1);
    let mut overlay = Overlay::attach(open(path)).unwrap();
    overlay.flush().unwrap();
    let mut mapping = Mapping::new(overlay.data(), 0, BLOCK_BYTES, true).unwrap();
    store_twos(&mut overlay, &mut mapping);
    // This is the file just before the mark was cleared.
    let mut live = live_file(path);
    live[192] = 1;

    medium::write(overlay.data(), &[3; 2 * BLOCK_BYTES], 0).unwrap();
    let capture = overlay.start_flush();
    overlay.finish_flush(capture, &Err(io::ErrorKind::StorageFull.into()));
    overlay.flush().unwrap();
    drop(overlay);
    assert!(
        after_reboot(path, &live) == [3; 2 * BLOCK_BYTES],
        "a flushed write was undone"
    );
}

#[test]
fn a_hole_is_punched_only_while_both_maps_say_zero() {
    let (folder, block) = (tempfile::tempdir().unwrap(), Extent::new(Block(0), 1));
    open(folder.path()).format(block.end).unwrap();
    let mut overlay = Overlay::attach(open(folder.path())).unwrap();
    let is_hole = |overlay: &Overlay| overlay.data().metadata().unwrap().blocks() == 0;
    // What the block becomes before a flush's capture, and while that flush runs.
    for (before, meanwhile) in [
        (Content::Zero, Content::Data),
        (Content::Data, Content::Zero),
    ] {
        medium::write(overlay.data(), &[1; BLOCK_BYTES], 0).unwrap();
        [Content::Data, Content::Zero, before]
            .into_iter()
            .for_each(|content| overlay.set(block, content).unwrap());
        let capture = overlay.start_flush();
        overlay.set(block, meanwhile).unwrap();
        let result = capture.commit();
        overlay.finish_flush(capture, &result);
        overlay.punch_all();
        assert!(!is_hole(&overlay), "{before:?}, and then {meanwhile:?}");
    }
    overlay.flush().unwrap();
    assert!(is_hole(&overlay));
}

/// Returns the writer of two blocks that held flushed data, and that it has just zeroed.
fn with_zeroed_blocks(folder: &Path) -> Overlay {
    open(folder).format(Block(2)).unwrap();
    write_and_flush(folder, 1);
    let mut overlay = Overlay::attach(open(folder)).unwrap();
    overlay
        .set(Extent::new(Block(0), 2), Content::Zero)
        .unwrap();
    overlay
}

#[test]
fn a_hole_is_not_punched_once_its_block_is_written_again() {
    let folder = tempfile::tempdir().unwrap();
    let mut overlay = with_zeroed_blocks(folder.path());
    let capture = overlay.start_flush();
    let result = capture.commit();
    overlay.finish_flush(capture, &result);

    overlay
        .set(Extent::new(Block(1), 1), Content::Data)
        .unwrap();
    assert_eq!(
        overlay.next_punch(9).unwrap().extents(),
        [Extent::new(Block(0), 1)]
    );
}

#[test]
fn a_hole_is_punched_by_the_next_writer_if_its_own_dies_first() {
    let folder = tempfile::tempdir().unwrap();
    drop(with_zeroed_blocks(folder.path()));

    let mut overlay = Overlay::attach(open(folder.path())).unwrap();
    overlay.flush().unwrap();
    assert_eq!(overlay.data().metadata().unwrap().blocks(), 0);
}

#[test]
fn a_hole_is_still_punched_if_its_first_flush_found_no_space() {
    let folder = tempfile::tempdir().unwrap();
    let mut overlay = with_zeroed_blocks(folder.path());

    let capture = overlay.start_flush();
    overlay.finish_flush(capture, &Err(io::ErrorKind::StorageFull.into()));
    overlay.flush().unwrap();
    assert_eq!(overlay.data().metadata().unwrap().blocks(), 0);
}

/// Overwrites `block` with `fill` through a mapping.
fn try_store(overlay: &mut Overlay, block: Block, fill: u8) -> io::Result<()> {
    let mut mapping = Mapping::new(overlay.data(), block.offset(), BLOCK_BYTES, true).unwrap();
    let target = StreamTarget::new(&mut mapping, 0, BLOCK_BYTES).unwrap();
    let copied = target.stream(|stream| {
        overlay.store_block(block, stream, |slot| slot.copy_from(&[fill; BLOCK_BYTES]))
    })?;
    copied.unwrap();
    Ok(())
}

/// Returns the writer of two blocks of ones, whose filesystem filled up while it copied twos over
/// the first. Its redo slot is still marked as in use.
fn full_in_a_copy(folder: &Path) -> Overlay {
    open(folder).format(Block(2)).unwrap();
    write_and_flush(folder, 1);
    let mut overlay = Overlay::attach(open(folder)).unwrap();
    // There is room to store the epoch and the mark, but not to clear the mark.
    STORES_LEFT.set(2);
    try_store(&mut overlay, Block(0), 2).unwrap_err();
    overlay
}

fn first_block_for_the_next_writer(folder: &Path) -> [u8; BLOCK_BYTES] {
    let mut block = [0; BLOCK_BYTES];
    let overlay = Overlay::attach(open(folder)).unwrap();
    overlay.data().read_exact_at(&mut block, 0).unwrap();
    block
}

#[test]
fn a_slot_that_stays_marked_never_takes_another_blocks_data() {
    let folder = tempfile::tempdir().unwrap();
    let mut overlay = full_in_a_copy(folder.path());
    try_store(&mut overlay, Block(1), 3).unwrap_err();
    drop(overlay);
    assert_eq!(first_block_for_the_next_writer(folder.path())[0], 2);
}

#[test]
fn a_slot_that_stays_marked_undoes_no_write_once_there_is_space() {
    let folder = tempfile::tempdir().unwrap();
    let mut overlay = full_in_a_copy(folder.path());
    STORES_LEFT.set(u64::MAX);
    overlay.begin_write().unwrap();
    medium::write(overlay.data(), &[3; BLOCK_BYTES], 0).unwrap();
    drop(overlay);
    assert_eq!(first_block_for_the_next_writer(folder.path())[0], 3);
}

#[test]
fn a_slot_that_stays_marked_holds_up_writes_and_flushes() {
    let folder = tempfile::tempdir().unwrap();
    let mut overlay = full_in_a_copy(folder.path());
    let refusal = overlay.begin_write().unwrap_err();
    assert_eq!(refusal.kind(), io::ErrorKind::StorageFull);
    let refusal = overlay.flush().unwrap_err();
    assert_eq!(refusal.kind(), io::ErrorKind::StorageFull);

    STORES_LEFT.set(u64::MAX);
    overlay.begin_write().unwrap();
    medium::write(overlay.data(), &[3; BLOCK_BYTES], 0).unwrap();
    overlay.flush().unwrap();
    drop(overlay);
    assert_eq!(first_block_for_the_next_writer(folder.path())[0], 3);
}
