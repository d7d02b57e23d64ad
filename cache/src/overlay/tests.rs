//! Rules whose breach shows only at one exact moment of a write or a flush.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use super::*;
use crate::block::BLOCK_BYTES;
use crate::mapping::Mapping;

/// Names the overlay's folder to the copy of this test that is to die.
const VICTIM: &str = "SNAPBLK_TEST_VICTIM";

fn open(folder: &Path) -> OverlayFiles {
    let options = File::options().read(true).write(true).create(true).truncate(false).clone();
    OverlayFiles::new(["data", "live", "map"].map(|name| options.open(folder.join(name)).unwrap()))
}

#[test]
fn a_mapped_write_that_dies_in_its_copy_is_finished_by_the_next_writer() {
    if let Some(folder) = std::env::var_os(VICTIM) {
        let mut overlay = Overlay::attach(open(folder.as_ref())).unwrap();
        let deadly = Mapping::new(overlay.data(), 0, BLOCK_BYTES, false).unwrap();
        let _ = overlay.store_block(Block(0), deadly.slice(), |slot| slot.copy_from(&[2u8; BLOCK_BYTES]));
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    open(folder.path()).format(Block(1)).unwrap();
    let victim = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(VICTIM, folder.path())
        .current_dir(folder.path())
        .output();
    assert_eq!(victim.unwrap().status.signal(), Some(libc::SIGSEGV));
    // It died at the copy's first store. A little later, it would have left this.
    open(folder.path()).data.write_all_at(&[2; 700], 0).unwrap();

    let mut block = [0; BLOCK_BYTES];
    Overlay::attach(open(folder.path())).unwrap().data().read_exact_at(&mut block, 0).unwrap();
    assert!(block == [2; BLOCK_BYTES], "a sector is torn");
}

#[test]
fn a_hole_is_punched_only_while_both_maps_say_zero() {
    let (folder, block) = (tempfile::tempdir().unwrap(), Extent::new(Block(0), 1));
    open(folder.path()).format(block.end).unwrap();
    let mut overlay = Overlay::attach(open(folder.path())).unwrap();
    let is_hole = |overlay: &Overlay| overlay.data().metadata().unwrap().blocks() == 0;
    // What the block becomes before a flush's capture, and while that flush runs.
    for (before, meanwhile) in [(Content::Zero, Content::Data), (Content::Data, Content::Zero)] {
        medium::write(overlay.data(), &[1; BLOCK_BYTES], 0).unwrap();
        [Content::Data, Content::Zero, before]
            .into_iter()
            .for_each(|content| overlay.set(block, content).unwrap());
        let capture = overlay.capture();
        overlay.set(block, meanwhile).unwrap();
        let result = capture.commit();
        overlay.settle(capture, &result);
        assert!(!is_hole(&overlay), "{before:?}, and then {meanwhile:?}");
    }
    overlay.flush().unwrap();
    assert!(is_hole(&overlay));
}
