//! Saved models.

use std::fs;
use std::path::Path;
use std::process::Command;

use tenfuse::extend::{Builder, Op};
use tenfuse::{
    CompileOptions, DType, ErrorKind, Graph, Module, Tensor, TrainOptions, Trainer, compile, load,
    load_bytes, optim, save, save_to_bytes,
};
use tenfuse_ir::text::exact;

use crate::cli::{tenfuse, tenfuse_with};
use crate::{ENCODER, cpu, graph};

/// Never write this file again: it stands for those that users have.
const VERSION_1: &[u8] = include_bytes!("../models/version-1.tfx");
const ITS_SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/models/version-1.tfir");

fn x(rows: usize) -> [(&'static str, Tensor); 1] {
    [("x", Tensor::new(&[rows, 4], (0..4 * rows).map(|i| i as f32 / 3.0).collect()).unwrap())]
}

fn y(graph: &Graph, options: &CompileOptions) -> Tensor {
    compile(graph, options).unwrap().run(&x(3)).unwrap().get("y").unwrap().clone()
}

fn reopened(graph: &Graph) -> Graph {
    load_bytes(save_to_bytes(graph).unwrap()).unwrap()
}

#[test]
fn version_1_keeps_its_graph_and_its_options() {
    let (saved, source) = (load_bytes(VERSION_1).unwrap(), load(ITS_SOURCE).unwrap());
    assert_eq!(exact(&saved), exact(&source));
    let its_options = cpu().precision(DType::F16).keep_f32("second").opt_level(2);
    assert_eq!(y(&saved, &cpu()), y(&source, &its_options));
    assert_eq!(y(&reopened(&saved), &cpu()), y(&source, &its_options));
    for other in [cpu().precision(DType::F32), cpu().precision(DType::F16)] {
        assert_eq!(y(&saved, &other), y(&source, &other));
        assert_ne!(y(&saved, &other), y(&saved, &cpu()));
    }
    let has_pass = |options: &CompileOptions, pass: &str| {
        compile(&saved, options).unwrap().compile_times().any(|(name, _)| name == pass)
    };
    assert!(has_pass(&cpu(), "recognize") && !has_pass(&cpu(), "fold-scales"));
    assert!(has_pass(&cpu().opt_level(3), "fold-scales"));
}

#[test]
fn errors_and_profiles_name_the_source_nodes() {
    let module = compile(&load_bytes(VERSION_1).unwrap(), &cpu()).unwrap();
    let error = module.run(&x(9)).unwrap_err().to_string();
    assert!(error.starts_with("node 'n <= 8' (guard): the batch is too large"), "{error}");
    let profile = module.profile(&x(2)).unwrap().to_json();
    assert!(["first", "second", "other:0"].iter().all(|name| profile.contains(name)), "{profile}");
}

#[test]
fn every_truncation_and_every_changed_byte_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.tfx");
    let refusal = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        let error = load(&path).unwrap_err().to_string();
        error.strip_prefix(path.to_str().unwrap()).unwrap().to_owned()
    };
    for at in 0..VERSION_1.len() {
        assert!(refusal(&VERSION_1[..at]).contains("truncated"), "{at}");
        for flipped in [0x01, 0x80, 0xff] {
            let mut bytes = VERSION_1.to_vec();
            bytes[at] ^= flipped;
            let words = match at {
                0..8 => "not a .tfx file",
                8..12 => "format version",
                _ => "checksum",
            };
            assert!(refusal(&bytes).contains(words), "{at}: {}", refusal(&bytes));
        }
    }
    assert!(refusal(&[VERSION_1, &[0]].concat()).contains("altered"));
    let later = [&VERSION_1[..8], &[2], &VERSION_1[9..]].concat();
    assert!(refusal(&later).contains("format version 2"));
    assert_eq!(load_bytes(later).unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn equal_weights_are_stored_once_and_aligned_whatever_the_name_of_the_file() {
    let twins = graph(
        "%a = weight normal(1, 1.0) : f32[100, 100]
         %b = weight normal(1, 1.0) : f32[10000]
         %c = weight normal(2, 1.0) : f16[17]
         output %a\noutput %b\noutput %c",
    );
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("artifact");
    fs::write(&path, save_to_bytes(&twins).unwrap()).unwrap();
    assert!(path.metadata().unwrap().len() < 41_000);
    let weights = load(&path).unwrap().weights().unwrap();
    assert_eq!(weights, twins.weights().unwrap());
    assert!(weights.iter().all(|(_, x)| x.bytes().as_ptr().addr().is_multiple_of(64)));
}

#[test]
fn odd_names_and_the_bits_of_a_nan_survive() {
    let mut b = Builder::new();
    for (name, bits) in [("7", 0xffc0_1234), ("", 0x7f80_0001), ("f::\"w\"\n", 0x8000_0000)] {
        let tensor = Tensor::new(&[], vec![f32::from_bits(bits)]).unwrap();
        let weight = b.add(Op::weight(name, tensor, name.is_empty()), &[]).unwrap();
        b.output(name, weight).unwrap();
    }
    let graph = b.finish().unwrap();
    assert_eq!(reopened(&graph).weights().unwrap(), graph.weights().unwrap());
    assert_eq!(exact(&reopened(&graph)), exact(&graph));
}

#[test]
fn a_reopened_graph_is_differentiated_and_trained_alike() {
    let source = load(ITS_SOURCE).unwrap();
    let gradient = |graph: &Graph| {
        let graph = reopened(&tenfuse::grad(graph, "y", &["w1"]).unwrap());
        compile(&graph, &cpu()).unwrap().run(&x(3)).unwrap().get("dy_dw1").unwrap().clone()
    };
    assert_eq!(gradient(&load_bytes(VERSION_1).unwrap()), gradient(&source));
    let trained = |graph: &Graph| {
        let options = TrainOptions::new().compile_options(&cpu());
        let mut trainer = Trainer::new(graph, "y", optim::Sgd::new(0.1), &options).unwrap();
        trainer.step(&x(3)).unwrap();
        reopened(&trainer.graph().unwrap()).weights().unwrap()
    };
    assert_eq!(trained(&reopened(&source)), trained(&source));
    assert_ne!(trained(&source), source.weights().unwrap());
}

#[test]
fn a_module_outlives_saves_over_the_file_that_it_has_mapped() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.tfx");
    let table = graph("%w = weight normal(1, 1.0) : f32[50000]\n%y = neg %w\noutput %y");
    let run = |module: &Module| module.run(&x(0)[..0]).unwrap().get("y").unwrap().clone();
    let open = || compile(&load(&path).unwrap(), &cpu().opt_level(0)).unwrap();
    save(&table, &path).unwrap();
    let (module, expected) = (open(), run(&compile(&table, &cpu()).unwrap()));
    module.save(&path).unwrap();
    assert_eq!(run(&open()), expected);
    save(&load(ITS_SOURCE).unwrap(), &path).unwrap();
    assert_eq!(run(&module), expected);
    module.save(&path).unwrap();
    assert_eq!(run(&open()), expected);
}

#[test]
fn a_custom_pass_is_not_lost_in_silence() {
    let options = cpu().custom_pass(|graph| Ok(graph.clone()));
    let module = compile(&load(ITS_SOURCE).unwrap(), &options).unwrap();
    assert!(module.save_to_bytes().unwrap_err().to_string().contains("custom pass"));
}

#[test]
fn a_custom_pass_must_keep_the_ports() {
    let options = cpu().custom_pass(|_| Builder::new().finish());
    let error = compile(&load(ENCODER).unwrap(), &options).unwrap_err().to_string();
    assert!(error.contains("changed the inputs or outputs"), "{error}");
}

#[test]
fn the_commands_write_and_open_it() {
    let folder = tempfile::tempdir().unwrap();
    let run = |arguments: &[&str]| {
        let ran = tenfuse_with(folder.path(), &[], arguments);
        assert_eq!(ran.status, 0, "{}", ran.err);
        ran.out
    };
    run(&["compile", ENCODER, "--precision", "bf16", "-o", "m.tfx"]);
    assert_eq!(run(&["run", "m.tfx"]), run(&["run", ENCODER, "--precision", "bf16"]));
    assert_eq!(run(&["run", "m.tfx", "--precision", "f32"]), run(&["run", ENCODER]));
    assert!(run(&["check", "m.tfx", "--dim", "length=2"]).contains("within 5e-2"));
    run(&["grad", ITS_SOURCE, "--of", "y", "--wrt", "w2", "-o", "g.tfx"]);
    assert!(run(&["inspect", "g.tfx"]).contains("dy_dw2: f32[5, 4]"));
    assert_eq!(tenfuse(&["compile", ENCODER]).status, 2);
    assert!(tenfuse(&["compile", ENCODER, "-o", "m.bin"]).err.contains("must end in .tfx"));
}

/// The names and contents of the files that are not hidden.
fn visible(folder: &Path) -> Vec<(String, Vec<u8>)> {
    let files = folder.read_dir().unwrap().map(Result::unwrap);
    let files = files.map(|x| (x.file_name().into_string().unwrap(), fs::read(x.path()).unwrap()));
    let mut files: Vec<_> = files.filter(|(name, _)| !name.starts_with('.')).collect();
    files.sort();
    files
}

#[test]
fn a_full_disk_or_a_kill_leaves_the_earlier_files_whole() {
    let sources = tempfile::tempdir().unwrap();
    // Its text is beyond the limit below, and its weights are not.
    let wordy = sources.path().join("wordy.tfir");
    let name = "w".repeat(100_000);
    fs::write(&wordy, format!("tfir 1\n%w = weight 1 : f32[20]\noutput {name} = %w")).unwrap();
    let as_text = ["--emit", "graph", "-o", "m.tfir"];
    for (model, how) in
        [(ENCODER, &["-o", "m.tfx"][..]), (ENCODER, &as_text), (wordy.to_str().unwrap(), &as_text)]
    {
        let folder = tempfile::tempdir().unwrap();
        let first = tenfuse_with(folder.path(), &[], &[&["compile", ITS_SOURCE], how].concat());
        assert_eq!(first.status, 0, "{}", first.err);
        let before = visible(folder.path());
        // At the limit a write fails if the signal is ignored, and otherwise ends the process.
        for (signal, status) in [("trap '' XFSZ", Some(1)), ("ulimit -c 0", None)] {
            let script = format!("{signal}; ulimit -f 64; exec \"$@\"");
            let mut shell = Command::new("sh");
            shell.args(["-c", &script, "sh", env!("CARGO_BIN_EXE_tenfuse"), "compile", model]);
            let done =
                shell.args(how).args(["--target", "cpu"]).current_dir(&folder).output().unwrap();
            assert_eq!(done.status.code(), status);
            assert!(visible(folder.path()) == before);
            if status.is_some() {
                assert!(String::from_utf8_lossy(&done.stderr).contains("File too large"));
                assert_eq!(folder.path().read_dir().unwrap().count(), before.len());
            }
        }
    }
}
