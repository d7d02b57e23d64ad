//! The manual keeps up with the command line.

use std::process::Command;

fn help(command: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_snapblk"))
        .args(command)
        .arg("--help")
        .output()
        .unwrap();
    String::from_utf8(output.stdout).unwrap()
}

/// The commands that a help text lists.
fn commands(help: &str) -> Vec<&str> {
    let listed = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .take_while(|line| !line.is_empty());
    listed
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "help"].contains(name))
        .collect()
}

#[test]
fn every_command_and_flag_is_in_the_manual() {
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/cli.md")).unwrap();
    let overview = help(&[]);
    assert!(commands(&overview).contains(&"import"));
    for command in commands(&overview) {
        assert!(manual.contains(&format!("snapblk {command}")), "{command}");
        let own = help(&[command]);
        let help: String = commands(&own)
            .iter()
            .map(|inner| help(&[command, inner]))
            .chain([own.clone()])
            .collect();
        let words = help.split(|c: char| !c.is_ascii_lowercase() && c != '-');
        for flag in words.filter(|word| {
            word.len() > 2 && word.starts_with("--") && !["--help", "--config-file"].contains(word)
        }) {
            assert!(manual.contains(flag), "{command} {flag}");
        }
    }
}
