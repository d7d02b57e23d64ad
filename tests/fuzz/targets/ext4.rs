//! Container images of any shape, written as ext4 of any size, which e2fsprogs must find sound and faithful.

#![no_main]

use std::fs::File;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use snapblk_cache::Code;
use snapblk_cache::model::block::{BLOCK_BYTES, SECTOR_BYTES};
use snapblk_fuzz::archive::{Format, memory_file};
use snapblk_fuzz::container::{append, small_layers};
use snapblk_fuzz::entry::{Entry, Piece, file};
use snapblk_fuzz::{e2fsprogs, with_noise};
use snapblk_snapshotter::fuzzing::{InodeKind, Unpacked};

const BLOCK: u64 = BLOCK_BYTES as u64;
const GROUP_BYTES: u64 = 128 << 20;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    run(&mut Unstructured::new(&with_noise(input))).expect("input that runs out reads as zeroes");
});

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let size_bytes = disk_size(input)?;
    let mut layers = vec![large_layer(input)?];
    layers.extend(small_layers(input)?);
    let unpacked = Unpacked::from_layers(layers).expect("each entry was accepted before");

    let listing = unpacked.list();
    let image = memory_file();
    match unpacked.write_ext4(size_bytes, &image) {
        Ok(()) => {
            e2fsprogs::check_consistency(&image);
            e2fsprogs::check_contents(&image, &listing);
        }
        Err(error) if error.code == Code::Usage => assert!(size_bytes.is_some(), "{error:?}"),
        Err(error) => assert_eq!(error.code, Code::Unsupported, "{error:?}"),
    }
    Ok(())
}

/// The default, or a size that is barely enough, or one that ends a few blocks into a group.
fn disk_size(input: &mut Unstructured<'_>) -> Result<Option<u64>> {
    let groups = match input.int_in_range(0..=15)? {
        0..=3 => return Ok(None),
        4..=7 => 0,
        8..=14 => input.int_in_range(1..=260)?,
        _ => input.int_in_range(1..=4100)?,
    };
    let sectors = input.int_in_range(1..=u64::from(u16::MAX))?;
    Ok(Some(groups * GROUP_BYTES + sectors * SECTOR_BYTES))
}

/// A layer that takes one structure of ext4 to where it gains a level or meets its limit, or an empty one.
///
/// The larger it is, the longer it takes, and so the rarer it is.
fn large_layer(input: &mut Unstructured<'_>) -> Result<File> {
    let layer = memory_file();
    match input.int_in_range(0..=999)? {
        0..=799 => {}
        800..=929 => add_crowd(
            &layer,
            input.int_in_range(1..=600)?,
            input.int_in_range(1..=255)?,
        ),
        930..=993 => add_scattered_file(&layer, input.int_in_range(1..=1500)?),
        // The root of an index has room for 508 leaves, and a leaf for 15 such names.
        994..=997 => add_crowd(&layer, input.int_in_range(7600..=8300)?, 255),
        _ => add_hard_links(&layer, input.int_in_range(64_999..=65_001)?),
    }
    Ok(layer)
}

fn add_crowd(layer: &File, files: usize, name_bytes: usize) {
    for number in 0..files {
        let mut name = number.to_string().into_bytes();
        name.resize(name_bytes.max(name.len()), 0xe9);
        let kind = if number % 5 == 0 {
            InodeKind::Folder
        } else {
            InodeKind::Fifo
        };
        append(
            layer,
            &Entry::plain([b"crowd/", &name[..]].concat(), kind),
            Format::Gnu,
        );
    }
}

fn add_scattered_file(layer: &File, extents: u64) {
    let piece = |number: u64| Piece {
        offset: number * 2 * BLOCK,
        bytes: number.to_string().into(),
    };
    let pieces: Vec<Piece> = (0..extents).map(piece).collect();
    let kind = file(extents * 2 * BLOCK, &pieces);
    append(
        layer,
        &Entry {
            pieces,
            ..Entry::plain("scattered".into(), kind)
        },
        Format::Pax,
    );
}

fn add_hard_links(layer: &File, names: u32) {
    let first = Entry::plain("links/0".into(), InodeKind::Fifo);
    append(layer, &first, Format::Gnu);
    for number in 1..names {
        let path = format!("links/{number}").into();
        append(
            layer,
            &Entry {
                path,
                hard_link: Some(first.path.clone()),
                ..first.clone()
            },
            Format::Gnu,
        );
    }
}
