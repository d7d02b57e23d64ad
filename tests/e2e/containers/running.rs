//! Running a container image in one step.

use std::process::Command;

use serde_json::json;
use snapblk_tests::guest;
use snapblk_tests::host::Host;
use snapblk_tests::process::tool;

use super::images::busybox_in_registry;

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn run_imports_an_image_once_and_applies_its_settings_on_any_host() {
    let host = Host::default();
    let settings = [
        "env=GREETING=a=b c",
        "workingdir=/new/folder",
        "user=12:34",
        "stopsignal=SIGUSR1",
        "entrypoint=sh",
        "cmd=-c",
        "cmd=echo $GREETING; pwd; ls",
    ];
    let settings = settings.map(|setting| format!("--config.{setting}"));
    let (registry, source) = busybox_in_registry(&host, &settings.each_ref().map(String::as_str));
    let digest = tool(Command::new("skopeo").args([
        "inspect",
        "--tls-verify=false",
        "--format={{.Digest}}",
        &source,
    ]));
    let said = guest::run(
        &host,
        &format!("box --persist --from {source}"),
        "echo $GREETING; touch made",
    );
    assert_eq!(said, "a=b c\n");

    drop(registry);
    let image = host.ok(&format!("create second --from {source}"))["image"].take();
    assert_eq!(
        (&image["source"], &image["digest"], &image["entrypoint"]),
        (&json!(source), &json!(digest.trim()), &json!(["sh"]))
    );
    assert_eq!(host.names("images/").len(), 1);
    assert_eq!(
        (&image["user"], &image["stop_signal"]),
        (&json!("12:34"), &json!("SIGUSR1"))
    );

    guest::run(&host, "second --detach --rm", "exec sleep 999");
    let users = ["second", "second --user image"].map(|arguments| {
        crate::executing::said(&host, arguments, "echo $(id -u):$(id -g) $GREETING")
    });
    assert_eq!(host.ok("stop second")["exit_code"], 128 + 10);
    assert_eq!(users, ["0:0 a=b c\n", "12:34 a=b c\n"]);
    assert!(host.names("second").is_empty());

    let other = host.neighbour();
    drop(guest::command(&other, "", ""));
    assert_eq!(
        tool(&mut other.command("run box --persist")),
        "a=b c\n/new/folder\nmade\n"
    );
}
