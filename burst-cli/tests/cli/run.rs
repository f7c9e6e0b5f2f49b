//! `burst run`.

use std::fs;
use std::sync::mpsc;
use std::thread;

use burst_model::{DataType, Tensor, f16};
use rustix::process::Signal;

use crate::models;
use crate::shell::{SOCKET, Shell, assert_mentions, failed, wait_until};

fn floats(dims: &[usize], values: &[f32]) -> Tensor {
    Tensor::new(dims, values).unwrap()
}

fn with_dense_model() -> Shell {
    let shell = Shell::new();
    shell.write("dense.tflite", models::dense());
    shell.save("x.npy", &[1, 2], &[1f32, 10.]);
    shell
}

fn with_two_inputs(a: &str, b: &str) -> Shell {
    let shell = Shell::new();
    shell.write("m.onnx", models::difference_and_sum(a, b));
    shell.save("five.npy", &[1], &[5f32]);
    shell.save("two.npy", &[1], &[2f32]);
    shell
}

/// A file as numpy lays it out, in format `version`.
fn npy(version: u8, descr: &str, fortran_order: &str, shape: &str, elements: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': {shape}, }}");
    let len_bytes = if version == 1 { 2 } else { 4 };
    let header = format!("{header:0$}\n", 128 - 9 - len_bytes);
    let len = (header.len() as u32).to_le_bytes();
    [b"\x93NUMPY", &[version, 0][..], &len[..len_bytes], header.as_bytes(), elements].concat()
}

#[test]
fn runs_a_file_in_a_private_server() {
    let shell = with_dense_model();
    let printed = shell.ok("run dense.tflite --input x.npy --output-dir new/out");
    assert_mentions(&printed, &["output_0.npy", "\"y\" f32[1,3]"]);
    assert_eq!(shell.list("new/out"), ["output_0.npy"]);
    assert_eq!(shell.load("new/out/output_0.npy"), floats(&[1, 3], &[21., 43., 65.]));
}

#[test]
fn runs_a_served_name_or_a_file_in_a_running_server() {
    let shell = with_dense_model();
    let _server = shell.serve("served=dense.tflite");
    for model in ["served", "dense.tflite"] {
        shell.ok(&format!("run {model} -i x.npy -o of-{model} --socket {SOCKET}"));
        assert_eq!(
            shell.load(&format!("of-{model}/output_0.npy")),
            floats(&[1, 3], &[21., 43., 65.])
        );
    }
    shell.fails(&format!("run other -i x.npy -o out --socket {SOCKET}"), &["other", "served"]);
}

#[test]
fn inputs_go_in_order_or_by_name() {
    let shell = with_two_inputs("a", "a=b");
    shell.save("n=5.npy", &[1], &[5f32]);
    for inputs in [
        "-i five.npy -i two.npy",
        "-i a=b=two.npy -i a=five.npy",
        "-i two.npy -i a=five.npy",
        "-i n=5.npy -i two.npy",
    ] {
        shell.ok(&format!("run m.onnx {inputs} -o out"));
        assert_eq!(shell.load("out/output_0.npy"), floats(&[1], &[3.]), "{inputs}");
        assert_eq!(shell.load("out/output_1.npy"), floats(&[1], &[7.]));
        fs::remove_dir_all(shell.path("out")).unwrap();
    }
}

#[test]
fn inputs_that_do_not_match_up_are_named() {
    let shell = with_two_inputs("left", "right");
    shell.fails("run m.onnx -o out -i five.npy", &["\"right\""]);
    shell.fails("run m.onnx -o out -i five.npy -i two.npy -i two.npy", &["2 input", "3"]);
    shell.fails("run m.onnx -o out -i left=five.npy -i left=two.npy", &["\"left\"", "twice"]);
    shell.fails("run m.onnx -o out -i up=five.npy -i two.npy", &["up=", "\"left\", \"right\""]);
    shell.fails("run m.onnx -o out -i five.npy -i gone.npy", &["gone.npy", "No such file"]);
}

#[test]
fn reads_what_numpy_writes() {
    let plain = floats(&[2, 3], &[1., 2., 3., 4., 5., 6.]);
    let by_column = floats(&[6], &[1., 4., 2., 5., 3., 6.]);
    let swapped = Vec::from_iter(by_column.bytes().chunks(4).flat_map(|e| e.iter().rev()).copied());
    let half = Tensor::new(&[1], &[f16::from_f32(1.5)]).unwrap();
    let flags = Tensor::from_bytes(DataType::Bool, &[2], &[1, 0]).unwrap();
    let cases = [
        (npy(1, "<f4", "True", "(2, 3)", by_column.bytes()), plain.clone()),
        (npy(1, ">f4", "True", "(2, 3)", &swapped), plain.clone()),
        (npy(2, "<f4", "False", "(2, 3)", plain.bytes()), plain.clone()),
        (npy(1, "<f4", "False", "()", &2f32.to_le_bytes()), floats(&[], &[2.])),
        (npy(1, "<f4", "False", "(0, 3)", &[]), floats(&[0, 3], &[])),
        (npy(1, "<f2", "False", "(1,)", half.bytes()), half.clone()),
        (npy(1, "|b1", "False", "(2,)", flags.bytes()), flags.clone()),
    ];
    for (file, meaning) in cases {
        let shell = Shell::new();
        shell.write("m.onnx", models::unary("Identity", meaning.dtype()));
        shell.write("x.npy", file);
        shell.ok("run m.onnx -i x.npy -o out");
        assert_eq!(shell.load("out/output_0.npy"), meaning);
    }
}

#[test]
fn a_bad_model_gives_one_message_that_names_it() {
    let (shell, whole) = (with_dense_model(), models::dense());
    shell.write("cut.tflite", &whole[..whole.len() / 2]);
    shell.write("empty.onnx", []);
    shell.write("odd.onnx", models::unsupported("Frob", "Twiddle"));
    shell.write("folder/file", []);
    for command in
        ["run -i x.npy -o out", "bench", "bench --in-process", "inspect", "serve --socket s"]
    {
        shell.fails(&format!("{command} gone.tflite"), &["gone.tflite", "No such file"]);
        shell.fails(&format!("{command} cut.tflite"), &["cut.tflite", "invalid model"]);
        shell.fails(&format!("{command} empty.onnx"), &["empty.onnx"]);
        shell.fails(&format!("{command} folder"), &["folder", "regular file"]);
        shell.fails(&format!("{command} odd.onnx"), &["odd.onnx", "Frob", "Twiddle"]);
    }
    assert!(!shell.path("out").exists() && !shell.path("s").exists());
}

#[test]
fn a_bad_input_gives_one_message_with_both_shapes_or_types() {
    let shell = with_dense_model();
    shell.save("flat.npy", &[2], &[1f32, 2.]);
    shell.save("ints.npy", &[1, 2], &[1i32, 2]);
    shell.write("cut.npy", npy(1, "<f4", "False", "(1, 2)", &[0; 7]));
    shell.write("huge.npy", npy(1, "<f4", "False", "(4294967296, 4294967296)", &[]));
    shell.write("text.npy", npy(1, "<U1", "False", "(1, 2)", &[0; 8]));
    let refused = |file: &str, causes: &[&str]| {
        shell.fails(&format!("run dense.tflite -i {file} -o out"), &[&[file], causes].concat())
    };
    refused("flat.npy", &["f32[1,2]", "f32[2]"]);
    refused("ints.npy", &["f32[1,2]", "i32[1,2]"]);
    refused("cut.npy", &["7 bytes"]);
    refused("huge.npy", &["4294967296"]);
    refused("text.npy", &["U1"]);
    refused("dense.tflite", &["not a .npy file"]);
    assert!(!shell.path("out").exists());
}

#[test]
fn a_stream_carries_state_from_call_to_call() {
    let shell = Shell::new();
    shell.write("m.tflite", models::accumulator());
    shell.save("x.npy", &[4, 1, 1], &[1f32, 2., 3., 4.]);
    shell.ok("run m.tflite -i x.npy -o out --stream");
    assert_eq!(shell.load("out/output_0.npy"), floats(&[4, 1, 1], &[1., 3., 6., 10.]));
}

#[test]
fn a_stream_that_does_not_stack_is_refused() {
    let shell = with_two_inputs("a", "b");
    shell.save("2.npy", &[2, 1], &[1f32, 0.]);
    shell.save("3.npy", &[3, 1], &[0f32; 3]);
    shell.save("0.npy", &[0, 1], &[0f32; 0]);
    shell.save("scalar.npy", &[], &[0f32]);
    shell.write("where.onnx", models::unary("NonZero", DataType::F32));
    shell.fails("run m.onnx --stream -o out -i 2.npy -i 3.npy", &["2.npy", "3.npy", "2 calls"]);
    shell.fails("run m.onnx --stream -o out -i 0.npy -i 0.npy", &["0.npy", "no calls"]);
    shell.fails("run m.onnx --stream -o out -i scalar.npy -i 2.npy", &["scalar.npy", "first axis"]);
    shell.fails("run m.onnx --stream -o out -i five.npy -i 2.npy", &["f32[?]", "f32[]"]);
    shell.fails("run where.onnx --stream -o out -i 2.npy", &["[1,1]", "[1,0]"]);
    assert!(!shell.path("out").exists());
}

#[test]
fn earlier_outputs_survive_a_failure_to_write() {
    let shell = with_two_inputs("a", "b");
    shell.write("out/output_0.npy", "earlier");
    shell.write("out/output_1.npy/in-the-way", []);
    shell.fails("run m.onnx -i five.npy -i two.npy -o out", &["output_1.npy"]);
    assert_eq!(fs::read(shell.path("out/output_0.npy")).unwrap(), b"earlier");
    assert_eq!(shell.list("out"), ["output_0.npy", "output_1.npy"]);
}

#[test]
fn a_server_that_is_killed_ends_the_run() {
    let shell = Shell::new();
    shell.write("m.tflite", models::accumulator());
    shell.write("x.npy", Tensor::zeros(DataType::F32, &[5_000_000, 1, 1]).unwrap().to_npy());
    let server = shell.serve("m.tflite");
    let run = shell.start(&format!("run m --stream -i x.npy -o out --socket {SOCKET}"));
    let device = shell.connect();
    wait_until(|| device.report().unwrap().counters.calls > 0);
    server.process.signal(Signal::KILL);
    failed(run.finish(), &["the server has gone"]);
    assert!(!shell.path("out").exists());
}

#[test]
fn a_wedged_call_times_out_and_status_says_not_ready() {
    use burst_server::{Config, Function, Limits, Server};

    let (shell, (release, released)) = (Shell::new(), mpsc::channel::<()>());
    let released = std::sync::Mutex::new(released);
    let limits = Limits { call_time: std::time::Duration::from_millis(1), ..Limits::default() };
    let server = Server::new(Config { limits, ..Config::default() });
    server.add_model(
        "stuck",
        Function::bytes(move |bytes| released.lock().unwrap().recv().map(|()| bytes)),
    );
    let listener = server.listen(shell.path(SOCKET)).unwrap();
    let serving = thread::spawn(|| listener.run());

    shell.save("x.npy", &[1], &[0u8]);
    shell.fails(&format!("run stuck -i x.npy -o out --timeout 1 --socket {SOCKET}"), &["deadline"]);
    let printed =
        shell.fails(&format!("status --socket {SOCKET} --json"), &["not ready", "call_time"]);
    assert_mentions(&printed, &["\"ready\":false"]);

    drop(release);
    server.stop();
    serving.join().unwrap().unwrap();
}
