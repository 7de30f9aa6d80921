//! What the CUDA target does with neither a GPU nor NVRTC.

use tenfuse::{CompileOptions, ErrorKind};

use crate::cli::tenfuse_with;
use crate::{ENCODER, graph};

/// The CUDA C of a graph, without the prelude.
pub fn kernels(text: &str) -> String {
    let options = CompileOptions::new().target("cuda").arch("sm_90");
    let program = tenfuse::emit(&graph(text), "cuda", &options).unwrap();
    program.split_once("// Kernels.\n").unwrap().1.trim().into()
}

#[test]
fn bias_and_gelu_are_one_kernel() {
    let source = kernels(
        "%x = input : f32[n, 3072]
         %bias = weight normal(1, 0.1) : f32[3072]
         %sum = add %x, %bias
         %y = gelu %sum
         output %y",
    );
    assert!(source.contains(" k0_") && !source.contains(" k1_"), "{source}");
}

#[test]
fn only_sizes_that_may_be_huge_get_a_function_with_64_bit_indices() {
    let cases: [(_, &[&str]); 3] =
        [("8", &["i32"]), ("n", &["i32", "i64"]), ("40000000", &["i64"])];
    for (rows, expected) in cases {
        let source = kernels(&format!("%x = input : f32[{rows}, 64]\n%y = neg %x\noutput %y"));
        let starts = source.lines().filter_map(|line| line.split_once(" at = "));
        assert_eq!(Vec::from_iter(starts.map(|(head, _)| &head[head.len() - 3..])), expected);
    }
}

#[test]
fn a_layer_norm_reads_its_row_once() {
    let source = kernels(
        "%x = input : f32[n, 768]
         %scale = weight normal(1, 0.1) : f32[768]
         %bias = weight normal(2, 0.1) : f32[768]
         %y = layer_norm %x, %scale, %bias, [-1]
         output %y",
    );
    assert_eq!(source.matches("b0[").count(), 1);
}

#[test]
fn a_bad_architecture_is_refused() {
    let graph = graph("%x = input : f32[2]\noutput %x");
    for arch in ["", "90", "sm_", "sm_+90", "sm_090", "sm_35", "sm_90 -G", "compute_90"] {
        let error = tenfuse::emit(&graph, "cuda", &CompileOptions::new().arch(arch)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
        assert!(error.to_string().contains("such as sm_90"), "{error}");
    }
}

#[test]
fn without_nvrtc_only_what_needs_it_fails() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("text.so"), "not a library").unwrap();
    for missing in [folder.path().into(), folder.path().join("text.so"), folder.path().join("no")] {
        let variables = [("TENFUSE_NVRTC", missing.to_str().unwrap())];
        let run = |arguments: &[&str]| tenfuse_with(folder.path(), &variables, arguments);

        let source = run(&["compile", ENCODER, "--emit", "cuda"]);
        assert!(source.status == 0 && source.out.contains("__global__"), "{}", source.err);
        let ptx = run(&["compile", ENCODER, "--emit", "ptx"]);
        assert!(ptx.status == 1 && ptx.err.contains("TENFUSE_NVRTC"), "{}", ptx.err);
        let listed = run(&["targets"]).out;
        assert!(
            listed.contains("cuda    unavailable") && listed.contains("TENFUSE_NVRTC"),
            "{listed}"
        );

        let scale = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/models/scale.tfir");
        let chosen = run(&["run", scale, "--dim", "n=2", "--target", "cuda"]);
        assert!(chosen.status == 1 && chosen.err.contains("CUDA"), "{}", chosen.err);
        let auto = run(&["bench", scale, "--dim", "n=2", "--seconds", "0", "--json"]);
        assert!(auto.out.contains("\"cpu\""), "{}", auto.out);
        assert!(auto.err.lines().all(|line| line.starts_with("no inputs given")), "{}", auto.err);
    }
}

#[test]
fn a_product_that_two_kernels_compute_is_rounded_alike_in_both() {
    let source = kernels(
        "%x = input : f32[n, n]
         %scaled = mul %x, 0.3
         %rows = reduce %scaled, max, [1]
         %most = reduce %rows, max, [0]
         %y = sub %scaled, %most
         output %y",
    );
    let last = source.rsplit("__global__").next().unwrap();
    assert!(last.contains("_pointwise") && last.contains("__fmul_rn"), "{last}");
}
