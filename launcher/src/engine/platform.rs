//! The CPU and the kernel that a VM is suspended on, and whether it can resume on this host's.

use std::fs::File;
use std::io::{BufRead, BufReader};

use snapblk_cache::catalog::Platform;
use snapblk_cache::{Code, Result};

/// The x86 features that a guest comes to rely on, as `/proc/cpuinfo` names them. Each also stands for the names
/// that start with it.
///
/// The other flags there are left out, since most describe the host's kernel, and come and go with its updates.
const X86_FEATURES: &str = "3dnow abm adx aes amx avx bmi cldemote clflush clwb clzero cx16 erms f16c fma \
    fsgsbase gfni hle lahf_lm movbe movdir mpx pclmulqdq pdpe1gb pku pni popcnt rdpid rdrand rdseed \
    rdtscp rtm serialize sha smap smep sse ssse3 tsxldtrk umip vaes vpclmulqdq waitpkg wbnoinvd xgetbv1 xop xsave";

/// Describes this host, for a VM that was booted on it. The fields about the VM itself are left empty.
pub fn of_this_host() -> Result<Platform> {
    Ok(describe(
        &first_cpu()?,
        &rustix::system::uname().release().to_string_lossy(),
    ))
}

fn describe(cpuinfo: &[String], kernel: &str) -> Platform {
    let values = |keys: &[&str]| {
        let fields = cpuinfo.iter().filter_map(|line| line.split_once(':'));
        let wanted = fields.filter(|(key, _)| keys.contains(&key.trim()));
        Vec::from_iter(wanted.map(|(_, value)| value.trim())).join("/")
    };
    let x86_flags = values(&["flags"]);
    let arm_features = values(&["Features"]);
    let mut features = Vec::from_iter(
        x86_flags
            .split_whitespace()
            .filter(|flag| is_x86_feature(flag)),
    );
    features.extend(arm_features.split_whitespace());
    Platform {
        cpu: values(&[
            "vendor_id",
            "cpu family",
            "model",
            "CPU implementer",
            "CPU part",
        ]),
        cpu_stepping: Some(values(&["stepping", "CPU variant", "CPU revision"])),
        cpu_features: Some(features.join(" ")),
        host_kernel: Some(kernel.to_owned()),
        ..Platform::default()
    }
}

fn is_x86_feature(flag: &str) -> bool {
    // The kernel sets this one where `rtm` is of no use.
    flag != "rtm_always_abort"
        && X86_FEATURES
            .split(' ')
            .any(|feature| flag.starts_with(feature))
}

/// Refuses a VM that would misbehave on `host`, and otherwise returns the differences that are worth a warning.
///
/// Firecracker loads a VM on any host, and the guest then fails at its first instruction that is missing.
/// What `saved` does not record is not compared.
pub fn compare(saved: &Platform, host: &Platform) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    if saved.cpu != host.cpu {
        let (theirs, ours) = (saved.cpu.escape_debug(), &host.cpu);
        return Err(Code::Unsupported.error(format!(
            "it was suspended on the CPU {theirs}, and this host has {ours}; resume it on a host with that CPU"
        )));
    }
    if let (Some(theirs), Some(ours)) = (&saved.cpu_features, &host.cpu_features) {
        check_features(theirs, ours)?;
    }
    if let (Some(theirs), Some(ours)) = (&saved.cpu_stepping, &host.cpu_stepping)
        && theirs != ours
    {
        let theirs = theirs.escape_debug();
        warnings.push(format!(
            "the VM was booted on a CPU of stepping {theirs}, and this host has {ours}"
        ));
    }
    if let (Some(theirs), Some(ours)) = (&saved.host_kernel, &host.host_kernel) {
        warnings.extend(compare_kernels(theirs, ours)?);
    }
    Ok(warnings)
}

fn check_features(theirs: &str, ours: &str) -> Result<()> {
    let ours = Vec::from_iter(ours.split_whitespace());
    let missing = Vec::from_iter(
        theirs
            .split_whitespace()
            .filter(|feature| !ours.contains(feature)),
    );
    if missing.is_empty() {
        return Ok(());
    }
    Err(Code::Unsupported.error(format!(
        "this host's CPU lacks {}, which the guest may be using; resume it on a host whose CPU has that",
        missing.join(" ").escape_debug()
    )))
}

/// KVM's state may change its meaning between two series of Linux, such as 5.10 and 6.1. Firecracker knows of
/// resumes that work on a later series and not on an earlier one, and a fleet that has upgraded has no other host.
fn compare_kernels(theirs: &str, ours: &str) -> Result<Option<String>> {
    let (Some(their_series), Some(our_series)) =
        (version_numbers::<2>(theirs), version_numbers(ours))
    else {
        return Ok(None);
    };
    let difference = format!(
        "was suspended on Linux {}, and this host has {ours}",
        theirs.escape_debug()
    );
    if our_series < their_series {
        let [major, minor] = their_series;
        let remedy = format!("resume it on a host with Linux {major}.{minor}");
        return Err(Code::Unsupported.error(format!("it {difference}; {remedy}")));
    }
    if our_series > their_series {
        return Ok(Some(format!(
            "the VM {difference}; Firecracker does not promise that it works"
        )));
    }
    Ok(None)
}

/// What the kernel says of the first processor. On a large host, all of them are slow to read.
pub fn first_cpu() -> std::io::Result<Vec<String>> {
    let lines = BufReader::with_capacity(1024, File::open("/proc/cpuinfo")?).lines();
    lines
        .take_while(|line| !line.as_ref().is_ok_and(String::is_empty))
        .collect()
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
