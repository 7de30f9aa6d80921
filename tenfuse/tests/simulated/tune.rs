//! Tuning. The simulator's events count operations, so its times mean nothing.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::command::{output, tenfuse};

/// Runs a command on the simulator with a cache in `folder`, and gives its standard output.
fn command(folder: &Path, arguments: &[&str]) -> String {
    let mut command = tenfuse(arguments);
    command.args(["--target", "cuda"]).current_dir(folder).env("TENFUSE_CACHE", "cache");
    let done = command.output().unwrap();
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
    String::from_utf8(done.stdout).unwrap()
}

fn json_in(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Tunes a model of one contraction, and checks it against the interpreter. Every candidate must
/// have given the default's answer. Returns their names.
fn tune(folder: &Path, model: &str, more: &[&str]) -> Vec<String> {
    fs::write(folder.join("m.tfir"), format!("tfir 2\n{model}")).unwrap();
    let check = ["check", "m.tfir", "--tune", "--tune-seconds", "1e6", "--tune-report", "r.json"];
    command(folder, &[&check, more].concat());
    let report = json_in(&folder.join("r.json"));
    let timings = report[0]["contractions"][0]["candidates"].as_array().unwrap();
    assert!(timings.iter().all(|timing| timing["us"].is_f64()), "{report}");
    timings.iter().map(|timing| timing["name"].as_str().unwrap().into()).collect()
}

#[test]
fn every_candidate_is_right_and_a_saved_winner_needs_no_nvrtc() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let model = "%x = input : f32[n, 520]\n%w = weight normal(1, 0.1) : f32[130, 520]
                 %turned = transpose %w\n%p = matmul %x, %turned\n%y = relu %p\noutput %y";
    let names = tune(folder, model, &["--dim", "n=3"]);
    for name in ["default", "matvec split 2", "128x128", "128x32", "64x64 split 4"] {
        assert!(names.contains(&name.into()), "{names:?}");
    }

    let cache = folder.join("cache/tuning.json");
    let mut records = json_in(&cache);
    records[0]["choices"][0]["candidate"] = json!("64x64 split 4");
    fs::write(&cache, records.to_string()).unwrap();
    command(folder, &["compile", "m.tfir", "--tune", "--dim", "n=3", "-o", "m.tfx"]);
    let code = command(folder, &["compile", "m.tfx", "--emit", "cuda"]);
    assert!(code.contains("_tuned0_matmul_64x64("), "{code}");

    // Another order of summing shows in the last bits. A GPU of another model has no record.
    let answer = |gpu: &str, model: &str, rows: &str| {
        let mut run = tenfuse(&["run", model, "--target", "cuda", "--dim", rows]);
        run.args(["--output", "y.safetensors"]).current_dir(folder).env("CUDA_SIM_ARCH", gpu);
        if model == "m.tfx" {
            run.env("TENFUSE_NVRTC", folder);
        }
        output(run.env("TENFUSE_CACHE", "cache"));
        fs::read(folder.join("y.safetensors")).unwrap()
    };
    let default = answer("sm_80", "m.tfir", "n=3");
    assert!(answer("sm_80", "m.tfx", "n=3") != default);
    assert!(answer("sm_86", "m.tfx", "n=3") == default);
    assert!(answer("sm_80", "m.tfx", "n=1") == answer("sm_80", "m.tfir", "n=1"));
    command(folder, &["check", "m.tfx", "--dim", "n=4"]);
}

#[test]
fn every_candidate_on_the_tensor_cores_is_right() {
    let folder = tempfile::tempdir().unwrap();
    for model in [
        "%x = input : f16[1, 32, 5, 5]\n%w = weight normal(1, 0.1) : f16[9, 32, 3, 3]
         %y = conv %x, %w\noutput %y",
        "%a = input : u8[7, 260]\n%b = input : i8[260, 9]\n%x = cast %a, i32\n%w = cast %b, i32
         %y = matmul %x, %w\noutput %y",
    ] {
        assert!(tune(folder.path(), model, &[]).contains(&"128x64 split 2".into()));
    }
}
