//! The command that users run. Inside a VM that `run` has booted, it is also the init.

fn main() -> std::process::ExitCode {
    snapblk::snapblk_main()
}
