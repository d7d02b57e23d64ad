//! A trivial `exec` beside a boot, and what a freeze adds to a snapshot.

use snapblk_tests::guest::{self, Tree};
use snapblk_tests::host::Host;
use snapblk_tests::process::tool;

use crate::Options;
use crate::report::{Report, Samples, in_turns, time_ms};

const EXECS_PER_ROUND: usize = 20;

pub fn measure(options: &Options, report: &mut Report) {
    let mut host = Host::default();
    let firecracker = std::env::var_os("FIRECRACKER");
    host.environment
        .extend(firecracker.map(|path| ("FIRECRACKER", path)));
    Tree::new(&host).install(&host);

    // The first boot may have to unpack the kernel.
    let said = guest::attempt(&host, "disk", "true").stderr;
    let said = String::from_utf8_lossy(&said);
    let mut lines = said.lines();
    let vmm = lines.find_map(|line| line.strip_prefix("snapblk: running on "));
    let vmm = vmm.expect("run says which VMM");

    let [boot, exec, frozen, unfrozen] = in_turns(options.rounds, |round| {
        let boot = time_ms(|| host.ok("run disk --detach -- sleep 999"));
        let execs: Samples = (0..EXECS_PER_ROUND)
            .map(|_| time_ms(|| tool(&mut host.command("exec disk -- true"))))
            .collect();
        let snapshot = |arguments: String| {
            tool(&mut host.command("exec disk -- dd if=/dev/urandom of=/file count=8 conv=fsync"));
            time_ms(|| host.ok(&format!("snapshot disk {arguments}")))
        };
        let frozen = snapshot(format!("frozen-{round}"));
        let unfrozen = snapshot(format!("unfrozen-{round} --no-sync"));
        host.ok("stop disk");
        [boot, execs.median(), frozen, unfrozen]
    })
    .map(|samples| samples.median());

    report.figures(
        &format!("A guest of busybox on {vmm}"),
        &[
            ("a boot, ms", boot),
            ("a trivial exec, ms", exec),
            ("execs in the time of a boot", boot / exec),
            ("a snapshot, ms", frozen),
            ("a snapshot with --no-sync, ms", unfrozen),
        ],
    );
}
