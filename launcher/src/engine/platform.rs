//! The CPU and the kernel that a VM is suspended on, and whether it can resume on this host's.

use std::fs::File;
use std::io::{self, BufRead, BufReader};

use snapblk_cache::catalog::Platform;
use snapblk_cache::{Code, Result};

/// The x86 features that a guest comes to rely on, as `/proc/cpuinfo` names them. Each is a prefix:
/// `avx` also stands for `avx2` and `avx512f`.
///
/// The other flags are left out, since most describe the host's kernel and change with its updates.
const X86_FEATURES: &str = "3dnow abm adx aes amx avx bmi cldemote clflush clwb clzero cx16 erms \
    f16c fma fsgsbase gfni hle lahf_lm movbe movdir mpx pclmulqdq pdpe1gb pku pni popcnt rdpid \
    rdrand rdseed rdtscp rtm serialize sha smap smep sse ssse3 tsxldtrk umip vaes vpclmulqdq \
    waitpkg wbnoinvd xgetbv1 xop xsave";

/// The keys of `/proc/cpuinfo` that name a model of CPU: three on x86, and two on Arm.
const MODEL_KEYS: &[&str] = &[
    "vendor_id",
    "cpu family",
    "model",
    "CPU implementer",
    "CPU part",
];
/// The keys that name a revision of that model: one on x86, and two on Arm.
const STEPPING_KEYS: &[&str] = &["stepping", "CPU variant", "CPU revision"];

/// The kernel describes as many CPUs as it takes to fill a read, so reads are kept short.
const CPUINFO_READ_BYTES: usize = 1024;

/// Describes this host, for a VM that was booted on it. The fields about the VM are left empty.
pub fn of_this_host() -> Result<Platform> {
    let cpuinfo = first_cpu()?;
    let system = rustix::system::uname();
    Ok(describe(&cpuinfo, &system.release().to_string_lossy()))
}

/// The lines of `/proc/cpuinfo` for the first CPU. On a large host, reading them all is slow.
pub fn first_cpu() -> io::Result<Vec<String>> {
    let cpuinfo = BufReader::with_capacity(CPUINFO_READ_BYTES, File::open("/proc/cpuinfo")?);
    let mut lines = Vec::new();
    for line in cpuinfo.lines() {
        let line = line?;
        if line.is_empty() {
            break;
        }
        lines.push(line);
    }
    Ok(lines)
}

fn describe(cpuinfo: &[String], kernel: &str) -> Platform {
    let x86_flags = values_of(cpuinfo, &["flags"]);
    let arm_features = values_of(cpuinfo, &["Features"]);
    let mut features: Vec<&str> = x86_flags.split_whitespace().collect();
    features.retain(|flag| is_x86_feature(flag));
    features.extend(arm_features.split_whitespace());

    Platform {
        cpu: values_of(cpuinfo, MODEL_KEYS),
        cpu_stepping: Some(values_of(cpuinfo, STEPPING_KEYS)),
        cpu_features: Some(features.join(" ")),
        host_kernel: Some(kernel.to_owned()),
        ..Platform::default()
    }
}

/// The values of those of `keys` that `cpuinfo` has, in its order, joined by slashes.
fn values_of(cpuinfo: &[String], keys: &[&str]) -> String {
    let mut values = Vec::new();
    for line in cpuinfo {
        if let Some((key, value)) = line.split_once(':')
            && keys.contains(&key.trim())
        {
            values.push(value.trim());
        }
    }
    values.join("/")
}

fn is_x86_feature(flag: &str) -> bool {
    // This is no feature, despite its prefix. The kernel sets it where `rtm` is of no use.
    if flag == "rtm_always_abort" {
        return false;
    }
    X86_FEATURES
        .split(' ')
        .any(|prefix| flag.starts_with(prefix))
}

/// Refuses a VM that would misbehave on `host`. Otherwise returns warnings about the differences.
///
/// Firecracker loads a VM on any host, and the guest then fails at the first instruction that the
/// CPU lacks. What `saved` does not record is not compared.
pub fn compare(saved: &Platform, host: &Platform) -> Result<Vec<String>> {
    if saved.cpu != host.cpu {
        return Err(Code::Unsupported.error(format!(
            "it was suspended on the CPU {}, and this host has {}; \
             resume it on a host with that CPU",
            saved.cpu.escape_debug(),
            host.cpu
        )));
    }
    if let (Some(theirs), Some(ours)) = (&saved.cpu_features, &host.cpu_features) {
        check_features(theirs, ours)?;
    }

    let mut warnings = Vec::new();
    if let (Some(theirs), Some(ours)) = (&saved.cpu_stepping, &host.cpu_stepping)
        && theirs != ours
    {
        warnings.push(format!(
            "the VM was booted on a CPU of stepping {}, and this host has {ours}",
            theirs.escape_debug()
        ));
    }
    if let (Some(theirs), Some(ours)) = (&saved.host_kernel, &host.host_kernel)
        && let Some(warning) = compare_kernels(theirs, ours)?
    {
        warnings.push(warning);
    }
    Ok(warnings)
}

fn check_features(theirs: &str, ours: &str) -> Result<()> {
    let available: Vec<&str> = ours.split_whitespace().collect();
    let mut missing: Vec<&str> = theirs.split_whitespace().collect();
    missing.retain(|feature| !available.contains(feature));
    if missing.is_empty() {
        return Ok(());
    }
    Err(Code::Unsupported.error(format!(
        "this host's CPU lacks {}, which the guest may be using; \
         resume it on a host whose CPU has those features",
        missing.join(" ").escape_debug()
    )))
}

/// Refuses an earlier series of Linux than the VM was suspended on, and warns of a later one.
///
/// KVM's state may change its meaning between two series, such as 5.10 and 6.1. Firecracker knows
/// of resumes that work on a later series, but not on an earlier one. A later one is also all that
/// a fleet has left after an upgrade.
fn compare_kernels(theirs: &str, ours: &str) -> Result<Option<String>> {
    let Some(their_series) = version_numbers::<2>(theirs) else {
        return Ok(None);
    };
    let Some(our_series) = version_numbers::<2>(ours) else {
        return Ok(None);
    };

    let theirs = theirs.escape_debug();
    if our_series < their_series {
        let [major, minor] = their_series;
        return Err(Code::Unsupported.error(format!(
            "it was suspended on Linux {theirs}, and this host has {ours}; \
             resume it on a host with Linux {major}.{minor}"
        )));
    }
    if our_series > their_series {
        return Ok(Some(format!(
            "the VM was suspended on Linux {theirs}, and this host has {ours}; \
             Firecracker does not promise that it works"
        )));
    }
    Ok(None)
}

/// The first `N` numbers in the version of a program or a kernel.
pub fn version_numbers<const N: usize>(version: &str) -> Option<[u32; N]> {
    let mut words = version
        .split(|c: char| !c.is_ascii_digit())
        .filter(|word| !word.is_empty());
    let mut numbers = [0; N];
    for number in &mut numbers {
        *number = words.next()?.parse().ok()?;
    }
    Some(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn xeon(stepping: u8, flags: &str, kernel: &str) -> Platform {
        let cpuinfo = format!(
            "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 85\nmodel name\t: Xeon\n\
             stepping\t: {stepping}\nflags\t\t: {flags}\nvmx flags\t: ept"
        );
        describe(&Vec::from_iter(cpuinfo.lines().map(String::from)), kernel)
    }

    #[test]
    fn a_vm_moves_to_a_stepping_with_more_features_and_not_back() {
        let skylake = xeon(4, "avx2 avx512f", "6.1.0");
        let cascade_lake = xeon(7, "avx2 avx512f avx512_vnni", "6.1.0");
        assert_eq!(skylake.cpu, "GenuineIntel/6/85");
        let warnings = compare(&skylake, &cascade_lake).unwrap();
        assert!(
            warnings.len() == 1 && warnings[0].contains("stepping 4"),
            "{warnings:?}"
        );
        assert!(
            compare(&cascade_lake, &skylake)
                .unwrap_err()
                .message
                .contains("lacks avx512_vnni,")
        );
    }

    #[test]
    fn a_kernel_patch_that_changes_the_kernels_own_flags_makes_no_difference() {
        let before = xeon(
            7,
            "avx2 pti invpcid_single rtm_always_abort",
            "6.1.0-9-amd64",
        );
        let after = xeon(7, "avx2 flush_l1d", "6.1.155+");
        assert!(compare(&before, &after).unwrap().is_empty());
        assert!(compare(&after, &before).unwrap().is_empty());
    }

    #[test]
    fn a_vm_moves_to_a_later_series_of_linux_with_a_warning_and_not_back() {
        for (earlier, later) in [("5.10.245", "6.1.0"), ("6.8.0-51-generic", "6.12-rc1")] {
            let (earlier, later) = (xeon(7, "avx2", earlier), xeon(7, "avx2", later));
            assert_eq!(compare(&earlier, &later).unwrap().len(), 1);
            assert_eq!(
                compare(&later, &earlier).unwrap_err().code,
                Code::Unsupported
            );
        }
    }

    #[test]
    fn an_arm_cpu_is_described_by_its_own_fields() {
        let cpuinfo = "Features\t: fp asimd sve\nCPU implementer\t: 0x41\nCPU variant\t: 0x1\n\
            CPU part\t: 0xd40\nCPU revision\t: 1";
        let arm = describe(&Vec::from_iter(cpuinfo.lines().map(String::from)), "6.1.0");
        assert_eq!(arm.cpu, "0x41/0xd40");
        assert_eq!(arm.cpu_stepping.unwrap(), "0x1/1");
        assert_eq!(arm.cpu_features.unwrap(), "fp asimd sve");
    }
}
