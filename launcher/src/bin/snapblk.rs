//! The command line.

fn main() -> std::process::ExitCode {
    snapblk::snapblk_main()
}
