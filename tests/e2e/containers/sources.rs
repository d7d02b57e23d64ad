//! Each kind of source gives the image that it names.

use std::fs::{self, File};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};
use snapblk_tests::host::{Host, list, text};
use snapblk_tests::process::tool;
use snapblk_tests::proxy::{self, Message};
use snapblk_tests::{guest, packaged};

use super::images::{ACCOUNT, Layer, Registry, build, busybox_in_registry, greeter};
use super::{assert_nothing_is_left, debugfs, hello};
use crate::exit::*;

/// [`ACCOUNT`] in base 64.
const AUTH: &str = "dGVzdGVyOm9wZW4tc2VzYW1l";
/// The same user with another password.
const WRONG_AUTH: &str = "dGVzdGVyOndyb25n";

fn configure_docker(host: &Host, folder: &str, config: &Value) {
    fs::create_dir_all(host.path(folder)).unwrap();
    fs::write(host.path(folder).join("config.json"), config.to_string()).unwrap();
}

/// Puts the credential helper `vault`, which knows [`ACCOUNT`] and only we may run, into a folder.
fn install_credential_helper(host: &Host, folder: &str) {
    let (user, password) = ACCOUNT.split_once(':').unwrap();
    let answer = json!({ "Username": user, "Secret": password });
    let script = format!("#!/bin/sh\nread server\necho '{answer}'");
    fs::write(host.path("script"), script).unwrap();
    // A file that this process wrote could still be open in another test's child, and so be busy.
    host.shell(&format!(
        "install -m 700 script {folder}/docker-credential-vault"
    ));
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn an_image_from_a_registry_boots() {
    let host = Host::default();
    let (_registry, source) = busybox_in_registry(&host, &["--config.env=A=b"]);
    host.ok(&format!("import {source} base"));
    assert_eq!(
        guest::run(
            &host,
            "disk --from base",
            "echo up >/tmp/state; cat /tmp/state"
        ),
        "up\n"
    );
}

#[test]
fn a_registry_gives_either_kind_of_manifest_by_tag_or_by_digest() {
    let (mut host, registry) = (Host::default(), Registry::start(false));
    // Nothing listens there, and a registry on this machine is never reached through a proxy.
    host.environment
        .push(("http_proxy", "http://127.0.0.1:1".into()));
    for (tag, options) in [("latest", "--format v2s2"), ("oci", "--digestfile digest")] {
        greeter(&host, tag, &[]);
        assert_eq!(hello(&host, &registry.push(&host, tag, options)), tag);
    }
    let (bare, digest) = (
        format!("docker://{}/team/app", registry.address),
        host.shell("cat digest"),
    );
    assert_eq!(hello(&host, &bare), "latest");
    assert_eq!(hello(&host, &format!("{bare}:latest@{digest}")), "oci");
    host.fails(
        &format!("import {bare}:other base"),
        NOT_FOUND,
        "no image team/app at other",
    );
    host.fails(&format!("import {bare}/Other base"), USAGE, "lower case");
    assert_nothing_is_left(&host);
}

#[test]
fn an_index_gives_this_hosts_platform_or_lists_the_others() {
    let (host, registry) = (Host::default(), Registry::start(false));
    let ours = if cfg!(target_arch = "aarch64") {
        "arm64"
    } else {
        "amd64"
    };
    let [mainframe, riscv, native] = ["s390x", "riscv64", ours].map(|architecture| {
        greeter(&host, architecture, &["--architecture", architecture]);
        let raw = host.shell(&format!(
            "skopeo inspect --raw oci:layout:{architecture} | tee manifest"
        ));
        json!({
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "digest": format!("sha256:{}", &host.shell("sha256sum manifest")[..64]),
            "size": raw.len(),
            "platform": { "os": "linux", "architecture": architecture },
        })
    });
    for architecture in ["s390x", "riscv64", ours] {
        registry.push(&host, architecture, "--preserve-digests");
    }
    let kind = "application/vnd.oci.image.index.v1+json";
    for (tag, entries) in [
        ("all", json!([mainframe, native, riscv])),
        ("foreign", json!([mainframe, riscv])),
    ] {
        let index = json!({ "schemaVersion": 2, "mediaType": kind, "manifests": entries });
        let mut put = Command::new("curl");
        put.args([
            "-fsS",
            "--noproxy",
            "*",
            "-XPUT",
            "-H",
            &format!("Content-Type: {kind}"),
            "-d",
        ]);
        tool(put.arg(index.to_string()).arg(format!(
            "http://{}/v2/team/app/manifests/{tag}",
            registry.address
        )));
    }
    assert_eq!(hello(&host, &registry.source("all")), ours);
    let offer = r#"offers "linux/riscv64", "linux/s390x""#;
    host.fails(
        &format!("import {} base", registry.source("foreign")),
        NOT_FOUND,
        offer,
    );
    host.fails(
        "import oci:layout:s390x base",
        NOT_FOUND,
        r#"offers "linux/s390x""#,
    );
    assert_nothing_is_left(&host);
}

#[test]
fn a_login_comes_from_dockers_config_or_its_credential_helper() {
    let (mut host, registry) = (Host::default(), Registry::start(true));
    greeter(&host, "private", &[]);
    let (source, server) = (
        registry.push(&host, "private", ""),
        registry.address.to_string(),
    );
    host.fails(
        &format!("import {source} base"),
        UNAVAILABLE,
        &format!("docker login {server}"),
    );
    configure_docker(
        &host,
        ".docker",
        &json!({ "auths": { &server: { "auth": WRONG_AUTH } } }),
    );
    host.fails(
        &format!("import {source} base"),
        UNAVAILABLE,
        r#"failed as "tester""#,
    );
    assert_nothing_is_left(&host);
    configure_docker(
        &host,
        ".docker",
        &json!({ "auths": { &server: { "auth": AUTH } } }),
    );
    assert_eq!(hello(&host, &source), "private");

    configure_docker(
        &host,
        "other",
        &json!({ "credHelpers": { &server: "vault" } }),
    );
    host.environment = vec![
        ("DOCKER_CONFIG", host.path("other").into()),
        ("PATH", host.path("other").into()),
    ];
    host.fails(
        &format!("import {source} base"),
        UNAVAILABLE,
        "credential helper",
    );
    install_credential_helper(&host, "other");
    assert_eq!(hello(&host, &source), "private");
}

#[test]
fn of_several_logins_the_one_that_docker_would_choose_is_used() {
    let (mut host, registry) = (Host::default(), Registry::start(true));
    greeter(&host, "private", &[]);
    let source = registry.push(&host, "private", "");
    let server = registry.address.to_string();
    install_credential_helper(&host, ".");
    host.environment = vec![("PATH", host.path("").into())];

    let right = json!({ &server: { "auth": AUTH } });
    let stale = json!({ &server: { "auth": WRONG_AUTH } });
    for config in [
        json!({ "auths": stale, "credsStore": "vault" }),
        json!({ "auths": stale, "credsStore": "absent", "credHelpers": { &server: "vault" } }),
        json!({ "auths": right, "credsStore": "absent", "credHelpers": { &server: "" } }),
        json!({ "auths": right, "credsStore": "" }),
    ] {
        configure_docker(&host, ".docker", &config);
        assert_eq!(hello(&host, &source), "private", "{config}");
    }

    // An empty variable counts as unset.
    host.environment.push(("DOCKER_CONFIG", "".into()));
    assert_eq!(hello(&host, &source), "private");

    configure_docker(&host, ".docker", &json!({ "auths": stale }));
    let inline = json!({ "auths": right }).to_string();
    host.environment.push(("DOCKER_AUTH_CONFIG", inline.into()));
    assert_eq!(hello(&host, &source), "private");
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "becoming another user takes root")]
fn roots_login_is_used_on_a_root_that_another_user_owns() {
    let (maker, registry) = (Host::default(), Registry::start(true));
    greeter(&maker, "private", &[]);
    let source = registry.push(&maker, "private", "");
    let in_file = json!({ "auths": { registry.address.to_string(): { "auth": AUTH } } });
    let in_helper = json!({ "credsStore": "vault" });

    for (config, line) in [
        (&in_file, format!("import {source} base")),
        (&in_helper, format!("create disk --from {source}")),
        // The import comes before the search for the kernel.
        (
            &in_file,
            format!("run disk --from {source} --kernel absent -d"),
        ),
    ] {
        let mut host = packaged::host();
        let folder = packaged::private_folder(&host, ".docker", 0);
        configure_docker(&host, ".docker", config);
        install_credential_helper(&host, ".docker");
        let path = format!("{}:/usr/bin", folder.display());
        host.environment.push(("PATH", path.into()));

        let (_, result) = host.attempt(&line);
        assert!(!host.names("").is_empty(), "{line}: {result}");
    }
}

#[test]
fn a_token_is_fetched_with_the_login_again_when_it_expires_and_is_shown_to_no_other_host() {
    let (mut host, registry) = (Host::default(), Registry::start(false));
    host.environment
        .push(("http_proxy", "http://127.0.0.1:1".into()));
    greeter(&host, "private", &[]);
    registry.push(&host, "private", "");
    let redirect = |location: String| {
        let mut answer = Message::error(307, "Elsewhere");
        answer.set_header("location", Some(location));
        Some(answer)
    };
    // It redirects once more to itself, and refuses whoever shows it a login.
    let storage = proxy::start(registry.address, move |request, forward| {
        match request.head[0].split(' ').nth(1)? {
            _ if request.header("authorization").is_some() => {
                Some(Message::error(400, "TwoSignatures"))
            }
            path if path.ends_with("?again") => Some(forward(request)),
            path => redirect(format!("{path}?again")),
        }
    });
    let (has_expired, is_busy) = (AtomicBool::new(false), AtomicBool::new(true));
    let gate = proxy::start(registry.address, move |request, _| {
        has_expired.fetch_or(request.is("GET", "/blobs/"), Relaxed);
        let token = if has_expired.load(Relaxed) {
            "second"
        } else {
            "first"
        };
        let given = request.header("authorization").unwrap_or_default();
        if request.is("GET", "/token") && given == format!("Basic {AUTH}") {
            if is_busy.swap(false, Relaxed) {
                return Some(Message::error(429, "Busy"));
            }
            let body = json!({ "token": token }).to_string().into();
            return Some(Message {
                head: vec!["HTTP/1.1 200 OK".into()],
                body,
                ..Message::default()
            });
        }
        if given == format!("Bearer {token}") && request.is("GET", "/team/app/") {
            return redirect(format!(
                "http://{storage}{}",
                request.head[0].split(' ').nth(1)?
            ));
        }
        let mut refusal = Message::error(401, "UNAUTHORIZED");
        let realm = format!(
            "Bearer realm=\"http://{}/token\",service=\"tests\"",
            request.header("host")?
        );
        refusal.set_header("www-authenticate", Some(realm));
        Some(refusal)
    });
    host.fails(
        &format!("import docker://{gate}/team/app:private base"),
        UNAVAILABLE,
        "docker login",
    );
    configure_docker(
        &host,
        ".docker",
        &json!({ "auths": { gate.to_string(): { "auth": AUTH } } }),
    );
    assert_eq!(
        hello(&host, &format!("docker://{gate}/team/app:private")),
        "private"
    );
    host.fails(
        &format!("import docker://{gate}/team/other base"),
        NOT_FOUND,
        "no such image",
    );
}

#[test]
fn a_registry_that_another_redirects_to_gives_its_own_token_and_sees_no_password() {
    let (host, registry) = (Host::default(), Registry::start(false));
    greeter(&host, "public", &[]);
    registry.push(&host, "public", "");
    let other = proxy::start(registry.address, |request, forward| {
        let wants_token = request.is("GET", "/token?scope=repository%3Amirrored%3Apull");
        Some(match request.header("authorization") {
            Some("Bearer anonymous") => forward(request),
            Some(_) => Message::error(400, "LeakedLogin"),
            None if wants_token => Message {
                head: vec!["HTTP/1.1 200 OK".into()],
                body: json!({ "token": "anonymous" }).to_string().into(),
                ..Message::default()
            },
            None => {
                let mut refusal = Message::error(401, "UNAUTHORIZED");
                let challenge = format!(
                    r#"Bearer realm="http://{}/token",scope="repository:mirrored:pull""#,
                    request.header("host")?
                );
                refusal.set_header("www-authenticate", Some(challenge));
                refusal
            }
        })
    });
    let front = proxy::start(registry.address, move |request, _| {
        if request.header("authorization").is_none() {
            return Some(Message::error(401, "UNAUTHORIZED"));
        }
        let path = request.head[0].split(' ').nth(1)?;
        let mut redirect = Message::error(307, "Elsewhere");
        redirect.set_header("location", Some(format!("http://{other}{path}")));
        Some(redirect)
    });

    let logins = json!({ "auths": { front.to_string(): { "auth": AUTH } } });
    configure_docker(&host, ".docker", &logins);
    let source = format!("docker://{front}/team/app:public");
    assert_eq!(hello(&host, &source), "public");
}

#[test]
fn a_layout_gives_its_only_image_or_the_one_with_the_tag() {
    let host = Host::default();
    greeter(&host, "one", &[]);
    assert_eq!(hello(&host, "oci:layout"), "one");
    greeter(&host, "two", &[]);
    host.shell(
        "skopeo --insecure-policy copy -q --dest-compress-format zstd oci:layout:two oci:zstd:two",
    );
    let manifest: Value =
        serde_json::from_str(&host.shell("skopeo inspect --raw oci:zstd:two")).unwrap();
    assert!(text(&list(&manifest["layers"])[0]["mediaType"]).ends_with("zstd"));
    assert_eq!(
        [hello(&host, "oci:layout:two"), hello(&host, "oci:zstd")],
        ["two", "two"]
    );
    build(&host, "empty", &[], &[]);
    assert_eq!(hello(&host, "oci:layout:empty"), "");
    host.fails("import oci:layout base", USAGE, r#""empty", "one", "two""#);
    host.fails(
        "import oci:layout:three base",
        NOT_FOUND,
        r#""empty", "one", "two""#,
    );
    host.shell("tar -C zstd -cf archive .; sed -i 's/\"two\"/\"one\"/' layout/index.json");
    host.fails("import archive base", USAGE, "oci:DIR");
    host.fails("import oci:layout:one base", USAGE, "the same tag");
    host.fails("import oci:nowhere base", NOT_FOUND, "index.json");
    host.fails(
        "import oci:layout:one base --format raw",
        USAGE,
        "--format is for files",
    );
}

#[test]
fn a_layout_that_is_named_without_its_prefix_gets_a_hint() {
    let host = Host::default();
    greeter(&host, "image", &[]);
    host.fails("import layout base", USAGE, "import oci:");
    assert_nothing_is_left(&host);
}

#[test]
fn a_saved_image_is_known_with_or_without_its_prefix() {
    let host = Host::default();
    let layers = ["old", "new", "old", "new"].map(|word| Layer::new().file("hello", word).bytes());
    build(&host, "app", &layers, &[]);
    host.shell(
        "skopeo --insecure-policy copy -q oci:layout:app docker-archive:saved:app:1; gzip -k saved",
    );
    for source in [
        "docker-archive:saved",
        "docker-archive:saved.gz:app:1",
        "saved",
    ] {
        assert_eq!(hello(&host, source), "new");
    }
    host.fails("import docker-archive:saved:app:2 base", NOT_FOUND, "app:1");
    host.fails(
        "import docker-archive:layer.tar base",
        USAGE,
        "no manifest.json",
    );
    host.fails("import docker-archive:layout base", USAGE, "not a tar");
}

#[test]
fn a_tar_may_be_compressed_or_piped_and_has_no_whiteouts() {
    let host = Host::default();
    fs::write(
        host.path("tar"),
        Layer::new()
            .file("hello", "hi")
            .file(".wh.hello", "kept")
            .bytes(),
    )
    .unwrap();
    host.shell("gzip -k tar; zstd -q tar");
    host.shell(
        "(head -c 700 tar | gzip; tail -c +701 tar | gzip; head -c 300000 /dev/zero) >padded",
    );
    for file in ["tar", "tar.gz", "tar.zst", "padded"] {
        assert_eq!(hello(&host, file), "hi");
    }
    tool(&mut host.wrapped(&["sh", "-c", r#"cat tar.gz | "$0" "$@""#], "import - piped"));
    tool(
        host.command("import - redirected")
            .stdin(File::open(host.path("tar")).unwrap()),
    );
    for name in ["piped", "redirected"] {
        assert_eq!(
            debugfs(
                &guest::check_filesystem(&host, name, false),
                "cat /.wh.hello"
            ),
            "kept"
        );
    }
}
