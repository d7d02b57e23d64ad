//! The manual keeps up with the command line.

use std::process::Command;

/// These appear in the help, and need no entry in the manual. The second is Firecracker's.
const UNDOCUMENTED_FLAGS: [&str; 2] = ["--help", "--config-file"];

fn help(command: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_snapblk"))
        .args(command)
        .arg("--help")
        .output()
        .unwrap();
    String::from_utf8(output.stdout).unwrap()
}

/// The commands that a help text lists.
fn commands_in(help: &str) -> Vec<&str> {
    let section = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .take_while(|line| !line.is_empty());
    // A line that continues a description is indented further, and so gives an empty name.
    section
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "help"].contains(name))
        .collect()
}

/// The long flags that a help text mentions.
fn flags_in(help: &str) -> Vec<&str> {
    help.split(|c: char| !c.is_ascii_lowercase() && c != '-')
        .filter(|word| word.starts_with("--") && *word != "--")
        .filter(|flag| !UNDOCUMENTED_FLAGS.contains(flag))
        .collect()
}

/// The help of a command, followed by that of each of its subcommands.
fn help_with_subcommands(command: &str) -> String {
    let own = help(&[command]);
    let mut all = own.clone();
    for subcommand in commands_in(&own) {
        all.push_str(&help(&[command, subcommand]));
    }
    all
}

#[test]
fn every_command_and_flag_is_in_the_manual() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/cli.md");
    let manual = std::fs::read_to_string(path).unwrap();
    let overview = help(&[]);
    let commands = commands_in(&overview);
    assert!(commands.contains(&"import"));

    for command in commands {
        assert!(manual.contains(&format!("snapblk {command}")), "{command}");
        for flag in flags_in(&help_with_subcommands(command)) {
            assert!(manual.contains(flag), "{command} {flag}");
        }
    }
}
