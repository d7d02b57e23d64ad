//! Tars in GNU's format: a sound one must give exactly its files, and then its headers are spoiled.

#![no_main]

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use snapblk_fuzz::archive::{Archive, Format, check_sound, unpack};
use snapblk_fuzz::entry::distinct_entries;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    unpack(input);
    run(&mut Unstructured::new(input)).expect("input that runs out reads as zeroes");
});

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    // Taken first, so that a change to the entries does not change the damage.
    let mut damage = Unstructured::new(input.bytes(input.len() / 4)?);
    let (entries, expected) = distinct_entries(input, Format::Gnu)?;
    let mut archive = Archive::default();
    if input.arbitrary()? {
        // A volume label.
        archive.add_extension(b'V', b"");
    }
    for entry in &entries {
        archive.add(entry, Format::Gnu);
    }
    archive.add_end_marker();
    check_sound(&archive, &expected, input)?;

    for _ in 0..damage.int_in_range(1..=8)? {
        if damage.ratio(3, 4)? {
            archive.spoil_header(&mut damage)?;
        } else {
            archive.spoil_extension(&mut damage)?;
        }
    }
    unpack(&archive.bytes);
    Ok(())
}
