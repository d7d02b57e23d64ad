//! What a ring would gain by reading straight into registered guest memory, which snapblk does not do.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

use io_uring::{IoUring, opcode, types};
use memmap2::MmapRaw;
use snapblk_tests::host::Host;
use snapblk_tests::{BLOCK, MIB};

use crate::Options;
use crate::contender::{evict, write_image};
use crate::report::{Report, in_turns, time_ms};

const SPAN: usize = 256 * MIB;
const GUEST_BYTES: usize = 512 * MIB;
const DEPTH: usize = 64;
/// A quarter of the blocks, so that most cold reads are still cold at the end.
const READS: usize = SPAN / BLOCK / 4;

pub fn measure(options: &Options, report: &mut Report) {
    let host = Host::default();
    write_image(&host.path("image"), SPAN, SPAN);
    let image = File::open(host.path("image")).expect("it was just made");
    rustix::fs::fadvise(&image, 0, None, rustix::fs::Advice::Random).expect("it is a file");
    let file = File::from(
        rustix::fs::memfd_create("guest", rustix::fs::MemfdFlags::CLOEXEC).expect("memfd works"),
    );
    let memory = file
        .set_len(GUEST_BYTES as u64)
        .and_then(|()| MmapRaw::map_raw(&file))
        .expect("there is memory");
    let (mut ring, whole) = (
        IoUring::new(DEPTH as u32).expect("io_uring works"),
        libc::iovec {
            iov_base: memory.as_mut_ptr().cast(),
            iov_len: GUEST_BYTES,
        },
    );
    let mut registered = Ok(());
    let pinning_ms = time_ms(|| {
        // SAFETY: the mapping outlives the ring, which is dropped first.
        registered = unsafe { ring.submitter().register_buffers(&[whole]) };
    });
    if let Err(error) = registered {
        return println!("\nSkipped: cannot register a guest's memory ({error}); raise ulimit -l.");
    }
    let mut per_second = |is_registered: bool, is_cold: bool| {
        if is_cold {
            evict(&host.path(""))
        } else {
            drop(std::fs::read(host.path("image")))
        }
        let entry = |n: usize| {
            let (file, target) = (
                types::Fd(image.as_raw_fd()),
                memory.as_mut_ptr().wrapping_add(n % DEPTH * BLOCK),
            );
            let offset = (fastrand::usize(..SPAN / BLOCK) * BLOCK) as u64;
            match is_registered {
                true => opcode::ReadFixed::new(file, target, BLOCK as u32, 0)
                    .offset(offset)
                    .build(),
                false => opcode::Read::new(file, target, BLOCK as u32)
                    .offset(offset)
                    .build(),
            }
        };
        let (mut sent, mut done) = (0, 0);
        READS as f64 * 1e3
            / time_ms(|| {
                while done < READS {
                    while sent < READS.min(done + DEPTH) {
                        // SAFETY: the read lies within the mapping, which no Rust code reads, and ends before this returns.
                        unsafe { ring.submission().push(&entry(sent)) }.expect("the ring has room");
                        sent += 1;
                    }
                    ring.submit_and_wait(1).expect("io_uring works");
                    done += ring
                        .completion()
                        .inspect(|read| assert_eq!(read.result() as usize, BLOCK))
                        .count();
                }
            })
    };
    let [cold, cold_registered, warm, warm_registered] = in_turns(options.rounds * 3, |_| {
        [(false, true), (true, true), (false, false), (true, false)]
            .map(|way| per_second(way.0, way.1))
    });
    let rows = [
        ("cold", cold, cold_registered),
        ("cached", warm, warm_registered),
    ]
    .map(|(name, plain, fixed)| {
        (
            name.to_owned(),
            vec![
                plain.median(),
                fixed.median(),
                fixed.spread(),
                fixed.median() / plain.median(),
            ],
        )
    });
    report.table(
        "4 KiB reads a second on a bare ring, at depth 64",
        &["plain", "registered", "spread %", "registered ÷ plain"],
        &rows,
    );
    report.figures(
        "Registering 512 MiB of guest memory, which pins it all",
        &[("ms", pinning_ms)],
    );
}
