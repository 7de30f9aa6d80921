//! The files that ONNX export writes. `python/tests/test_export.py` checks what is in them.

use std::fs;

use tenfuse::{ErrorKind, Graph, Tensor, compile, external_files, load, save, save_onnx};

use crate::cli::tenfuse_with;
use crate::{ENCODER, cpu, graph};

const DENSE: &str = "%x = input : f32[n, 30]\n%w = weight normal(1, 1) : f32[30, 50]
    %v = weight normal(2, 1) : f32[50, 20]\n%b = weight normal(3, 1) : f32[20]
    %h = matmul %x, %w\n%p = matmul %h, %v\n%y = add %p, %b\noutput %y";

fn y(graph: &Graph) -> Tensor {
    let x = Tensor::new(&[2, 30], (0..60).map(|i| i as f32).collect()).unwrap();
    compile(graph, &cpu()).unwrap().run(&[("x", x)]).unwrap().get("y").unwrap().clone()
}

#[test]
fn large_weights_go_beside_a_file_that_would_pass_the_limit() {
    let (folder, dense) = (tempfile::tempdir().unwrap(), graph(DENSE));
    let path = folder.path().join("m.onnx");
    save(&dense, &path).unwrap();
    let whole = fs::metadata(&path).unwrap().len() as usize;
    save_onnx(&dense, &path, whole).unwrap();
    assert!(external_files(&path).unwrap().is_empty());

    save_onnx(&dense, &path, whole - 1).unwrap();
    assert_eq!(external_files(&path).unwrap(), ["m.onnx.data"]);
    assert!(fs::metadata(&path).unwrap().len() < 1000);
    // The graph's weights lie in the very files that it replaces.
    save_onnx(&load(&path).unwrap(), &path, 0).unwrap();
    assert_eq!(y(&load(&path).unwrap()), y(&dense));
}

#[test]
fn a_failed_save_changes_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.onnx");
    fs::write(&path, "old").unwrap();
    let recursive = graph(
        "%x = input : f32[]\n%outer = call %x, f : f32[]\n%y = result %outer, 0\noutput %y
         function f\n%x = input : f32[]\n%inner = call %x, f : f32[]\n%y = result %inner, 0\noutput %y",
    );
    let error = save(&recursive, &path).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(
        error.to_string().contains("node 'inner' (call): function 'f' calls itself"),
        "{error}"
    );

    fs::create_dir(folder.path().join("m.onnx.data")).unwrap();
    assert_eq!(save_onnx(&graph(DENSE), &path, 0).unwrap_err().kind(), ErrorKind::Io);
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
}

#[test]
fn the_commands_export() {
    let folder = tempfile::tempdir().unwrap();
    let ran = |arguments: &[&str]| tenfuse_with(folder.path(), &[], arguments);
    let run = |arguments: &[&str]| {
        let ran = ran(arguments);
        assert_eq!(ran.status, 0, "{}", ran.err);
        ran.out
    };
    run(&["compile", ENCODER, "-o", "m.onnx"]);
    run(&["compile", "m.onnx", "--quantize", "int4", "-o", "q.onnx"]);
    let size = |name: &str| fs::metadata(folder.path().join(name)).unwrap().len();
    assert!(2 * size("q.onnx") < size("m.onnx"));
    run(&["grad", "m.onnx", "--of", "hidden", "--wrt", "query.bias", "-o", "g.onnx"]);
    assert!(run(&["inspect", "g.onnx"]).contains("dhidden_dquery.bias: f32[128]"));
    assert!(ran(&["compile", "m.onnx", "-o", "m.onnx"]).err.contains("is the model itself"));
    assert!(
        ran(&["compile", ENCODER, "--precision", "f16", "-o", "h.onnx"])
            .err
            .contains("--precision")
    );
}
