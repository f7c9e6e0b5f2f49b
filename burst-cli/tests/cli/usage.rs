//! What every subcommand has in common.

use std::fs::File;
use std::io;

use crate::models;
use crate::shell::{SOCKET, Shell, failed};

#[test]
fn bad_usage_exits_with_2() {
    let shell = Shell::new();
    for line in [
        "",
        "gateway-to-nowhere",
        "run m.onnx",
        "serve",
        "serve --socket s --wait sometimes",
        "serve --socket s --cpus 3-1",
        "serve --socket s --cpus 0-99999999999",
        "serve --socket s --realtime 100",
        "serve --socket s --threads 0",
        "serve --socket s --poll-budget nan",
        "serve --socket s --allow-user no-such-user",
        "serve --socket s --max-call-time inf",
        "bench",
        "bench m.onnx --echo 8",
        "bench --echo 2GiB",
        "bench --echo 8 --rate 0",
        "bench --echo 8 --jitter 5",
        "bench --echo 8 --clients 0",
        "bench --echo 8 --pin 0",
        "bench --echo 8 --seconds=-1",
        "bench --echo 8 --in-process --socket s",
    ] {
        let output = shell.command(line).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{line}");
        assert!(output.stdout.is_empty() && !output.stderr.is_empty(), "{line}");
    }
    assert!(shell.ok("--version").contains(env!("CARGO_PKG_VERSION")));
}

#[test]
fn a_closed_pipe_is_no_failure_but_a_full_disk_is() {
    let shell = Shell::new();
    shell.write("m.tflite", models::dense());
    for line in ["--help", "inspect m.tflite", "bench m.tflite --seconds 0"] {
        let (_, closed) = io::pipe().unwrap();
        let output = shell.command(line).stdout(closed).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
    }
    let full = File::options().write(true).open("/dev/full").unwrap();
    failed(shell.command("inspect m.tflite").stdout(full).output().unwrap(), &["No space"]);
}

#[test]
fn names_from_files_and_servers_stay_text() {
    const HOSTILE: &str = "\u{1b}[2J\u{9b}\u{202e}";
    let shell = Shell::new();
    shell.write("names.onnx", models::difference_and_sum(HOSTILE, "b\r"));
    shell.write("odd.onnx", models::unsupported(HOSTILE, "two\nlines"));
    let _server = shell.serve(&format!("{HOSTILE}=names.onnx"));
    for text in [
        shell.ok("inspect names.onnx --profile"),
        shell.ok(&format!("status --socket {SOCKET}")),
        shell.fails("inspect odd.onnx", &["\\u{1b}[2J"]),
    ] {
        assert!(text.contains("\\u{1b}[2J"), "{text:?}");
        assert!(!text.contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']), "{text:?}");
    }
    shell.fails("run odd.onnx -o out", &["two\\nlines"]);
}
