//! The command line, as a script sees it.

use std::fs;
use std::path::Path;
use std::process::Command;

use tenfuse::{Tensor, files};

use crate::ENCODER;

const SCALE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/models/scale.tfir");

pub struct Ran {
    pub status: i32,
    pub out: String,
    pub err: String,
}

pub fn tenfuse_with(folder: &Path, variables: &[(&str, &str)], arguments: &[&str]) -> Ran {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tenfuse"));
    let done = command
        .current_dir(folder)
        .envs(variables.iter().copied())
        .args(arguments)
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { status: done.status.code().unwrap(), out: text(done.stdout), err: text(done.stderr) }
}

pub fn tenfuse(arguments: &[&str]) -> Ran {
    tenfuse_with(Path::new("."), &[], arguments)
}

#[test]
fn run_generates_valid_inputs_and_says_so() {
    let ran = tenfuse(&["run", ENCODER, "--dim", "length=5"]);
    assert!(ran.out.starts_with("hidden: f32[1, 5, 128] ["), "{}", ran.err);
    assert_eq!(ran.err, "no inputs given, so using seeded random ones with batch=1, length=5\n");
    assert_eq!(tenfuse(&["run", ENCODER, "--dim", "length=5"]).out, ran.out);
}

#[test]
fn the_default_threads_follow_openmp() {
    let cores = std::thread::available_parallelism().unwrap().get();
    let counts = [("5", 5), (" 7 ,2", 7), ("", cores), ("0", cores), ("many", cores)];
    for (value, threads) in counts {
        let listed = tenfuse_with(Path::new("."), &[("OMP_NUM_THREADS", value)], &["targets"]).out;
        assert!(listed.contains(&format!("on {threads} threads")), "{value}: {listed}");
    }
}

#[test]
fn run_reads_and_writes_files_and_a_failure_leaves_the_output() {
    let folder = tempfile::tempdir().unwrap();
    let run = |inputs: &str| {
        tenfuse_with(
            folder.path(),
            &[],
            &["run", SCALE, "--inputs", inputs, "--output", "y.safetensors"],
        )
    };
    let (good, bad) =
        (Tensor::new(&[2], vec![1.5f32, -2.0]).unwrap(), Tensor::new(&[1], vec![1i32]).unwrap());
    files::write_tensors(folder.path().join("good.npz"), [("x", &good)]).unwrap();
    files::write_tensors(folder.path().join("bad.npz"), [("x", &bad)]).unwrap();
    assert_eq!(run("good.npz").out, "y: f32[2] [3.0, -4.0]\n");
    let failed = run("bad.npz");
    assert_eq!((failed.status, &*failed.err), (1, "error: input 'x' must be f32[n], not i32[1]\n"));
    let saved = files::read_tensors(folder.path().join("y.safetensors")).unwrap();
    assert_eq!(saved, [("y".into(), Tensor::new(&[2], vec![3.0f32, -4.0]).unwrap())]);
}

#[test]
fn faults_exit_with_1_and_bad_usage_with_2() {
    let cases: [(&[&str], i32, &str); 8] = [
        (&["run", "absent.onnx"], 1, "absent.onnx"),
        (&["run", ENCODER, "--dim", "length=600"], 1, "600 exceeds the limit of 512"),
        (&["run", ENCODER, "--dim", "width=3"], 1, "no size 'width'; it has batch, length"),
        (&["run", SCALE, "--target", "cuda:99"], 1, "CUDA"),
        (&["run", SCALE, "--target", "tpu"], 2, "tpu"),
        (&["run", SCALE, "--output", "y.txt"], 2, ".npz"),
        (&["run", SCALE, "--threads", "0"], 2, "--threads"),
        (&["bench", SCALE, "--seconds", "NaN"], 2, "seconds"),
    ];
    for (arguments, status, words) in cases {
        let ran = tenfuse(arguments);
        assert_eq!((ran.status, &*ran.out), (status, ""), "{arguments:?}");
        assert!(ran.err.contains(words), "{}", ran.err);
    }
}

#[test]
fn bench_prints_its_figures_as_json() {
    let ran = tenfuse(&["bench", SCALE, "--seconds", "0", "--json"]);
    let figures: serde_json::Value = serde_json::from_str(&ran.out).unwrap();
    for key in ["median_ms", "first_result_ms", "peak_rss_mib"] {
        assert!(figures[key].is_f64(), "{key} in {figures}");
    }
}

#[test]
fn inspect() {
    insta::assert_snapshot!(tenfuse(&["inspect", ENCODER, "--dim", "length=64"]).out);
}

/// Runs a command on a model that has these lines.
fn on_text(lines: &str, command: &str, options: &[&str]) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("m.tfir"), format!("tfir 1\n{lines}")).unwrap();
    tenfuse_with(folder.path(), &[], &[&[command, "m.tfir"], options].concat())
}

#[test]
fn inspect_sizes_a_key_value_cache() {
    let lines = "%past = input : f32[2, old, 4]\n%x = input : f32[2, new, 4]
                 %present = concat %past, %x, 1\noutput %present";
    let ran = on_text(lines, "inspect", &["--dim", "old=5", "--dim", "new=2"]);
    let memory = "at old=5, new=2\n  0 bytes of intermediate values, 224 bytes of outputs\n";
    assert!(ran.status == 0 && ran.out.ends_with(memory), "{}{}", ran.out, ran.err);
}

#[test]
fn a_text_model_without_outputs_is_refused() {
    let function = "%x = input : f32[2]\nfunction f\n%y = input : f32[2]\noutput %y";
    for lines in ["", "%x = input : f32[2]\n%y = neg %x\n", function] {
        let ran = on_text(lines, "run", &[]);
        assert_eq!((ran.status, &*ran.out), (1, ""));
        assert!(ran.err.starts_with("error: m.tfir: the graph has no outputs;"), "{}", ran.err);
    }
}

#[test]
fn a_printed_graph_runs_with_the_weights_saved_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    let original = tenfuse(&["run", ENCODER]).out;
    for stage in ["graph", "optimized"] {
        let saved = tenfuse_with(
            folder.path(),
            &[],
            &["compile", ENCODER, "--emit", stage, "-o", "m.tfir"],
        );
        assert_eq!(saved.status, 0, "{}", saved.err);
        assert_eq!(tenfuse_with(folder.path(), &[], &["run", "m.tfir"]).out, original);
    }
    let before = fs::read(folder.path().join("m.tfir")).unwrap();
    let ran =
        tenfuse_with(folder.path(), &[], &["compile", "m.tfir", "--emit", "asm", "-o", "./m.tfir"]);
    assert_eq!((ran.status, fs::read(folder.path().join("m.tfir")).unwrap()), (1, before));
}

#[test]
fn targets_lists_the_cpu_as_available() {
    let out = tenfuse(&["targets"]).out;
    assert!(out.starts_with("cpu     available") && out.contains("\ncuda"), "{out}");
}

#[test]
fn completions_know_the_commands_and_options() {
    for shell in ["bash", "zsh", "fish"] {
        let script = tenfuse(&["completions", shell]).out;
        assert!(script.contains("inspect") && script.contains("keep-f32"), "{shell}");
    }
}
