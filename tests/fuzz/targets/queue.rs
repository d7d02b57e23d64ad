//! A guest's queue and its requests, served from a real disk.

#![no_main]

use snapblk_fuzz as _;

libfuzzer_sys::fuzz_target!(|input: &[u8]| snapblk_backend::fuzzing::queue(input));
