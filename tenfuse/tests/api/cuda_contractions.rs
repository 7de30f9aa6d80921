//! The CUDA C of contractions. The numeric suite checks the same kinds of graph by value.

use tenfuse::CompileOptions;

use crate::cuda::kernels;
use crate::{ENCODER, graph};

/// The names of the functions in a program, without their kernels' numbers.
fn functions(source: &str) -> Vec<&str> {
    let heads = source.lines().filter_map(|line| line.strip_prefix("extern \"C\" __global__"));
    heads
        .filter_map(|head| head.split_once(") k")?.1.split_once('_')?.1.split('(').next())
        .collect()
}

fn dense(dtype: &str, rows: &str, depth: usize, columns: usize) -> String {
    format!(
        "%x = input : {dtype}[{rows}, {depth}]
         %w = weight normal(1, 0.1) : {dtype}[{depth}, {columns}]
         %bias = weight normal(2, 0.1) : {dtype}[{columns}]
         %product = matmul %x, %w
         %y = add %product, %bias
         output %y"
    )
}

#[test]
fn an_f16_dot_runs_on_the_tensor_cores() {
    let source = kernels(&dense("f16", "4096", 256, 1024));
    assert!(source.contains("tf_mma_warp"));
    insta::assert_snapshot!("f16_dot", source);
}

#[test]
fn tensor_cores_take_what_the_architecture_allows_and_f32_only_on_request() {
    let cases = [
        ("f32", "sm_90", false, false),
        ("f32", "sm_90", true, true),
        ("bf16", "sm_80", false, true),
        ("f32", "sm_75", true, false),
        ("bf16", "sm_75", false, false),
        ("f16", "sm_75", false, true),
        ("f16", "sm_70", false, false),
    ];
    for (dtype, arch, tf32, expected) in cases {
        let options = CompileOptions::new().target("cuda").arch(arch).tf32(tf32);
        let source = tenfuse::emit(&graph(&dense(dtype, "64", 64, 64)), "cuda", &options).unwrap();
        assert_eq!(source.contains("tf_tiled<tf_mma_warp"), expected, "{dtype} on {arch}");
    }
}

#[test]
fn a_product_has_only_the_functions_that_its_sizes_can_need() {
    let cases: [(_, _, _, &[&str]); 8] = [
        ("1", 768, 768, &["matvec"]),
        ("128", 768, 768, &["matmul_32x32"]),
        ("m", 768, 768, &["matvec", "matmul_32x32", "matmul_128x128"]),
        ("m", 64, 64, &["matmul_64x64"]),
        // The shapes with which the numeric suite reaches each tile.
        ("1160", 72, 1160, &["matmul_128x128"]),
        ("13000", 40, 56, &["matmul_128x64"]),
        ("13000", 40, 24, &["matmul_128x32"]),
        ("600", 256, 600, &["matmul_64x64"]),
    ];
    for (rows, depth, columns, expected) in cases {
        for dtype in ["f32", "f16"] {
            let source = kernels(&dense(dtype, rows, depth, columns));
            assert_eq!(functions(&source), expected, "{dtype} {rows} x {depth} x {columns}");
        }
    }
}

#[test]
fn attention_is_one_kernel() {
    let source = kernels(
        "%q = input : f32[b, 12, 128, 32]
         %k = input : f32[b, 12, t, 32]
         %v = input : f32[b, 12, t, 32]
         %mask = input : f32[b, 1, 1, t]
         %turned = transpose %k
         %scores = matmul %q, %turned
         %scaled = mul %scores, 0.25
         %masked = add %scaled, %mask
         %weights = softmax %masked, [3]
         %y = matmul %weights, %v
         output %y",
    );
    assert_eq!(functions(&source), ["attention"]);
    insta::assert_snapshot!("attention", source);
}

#[test]
fn the_example_encoder_has_attention_for_many_queries_and_for_one() {
    let text = std::fs::read_to_string(ENCODER).unwrap();
    let source = kernels(text.trim_start_matches("tfir 1"));
    for name in ["attention", "attention_single"] {
        assert!(functions(&source).contains(&name), "{name} is missing");
    }
}

#[test]
fn a_quantised_product_is_one_kernel_and_rounds_its_rows_apart_only_for_tiles() {
    let coded = |rows: &str, rounds: bool| {
        format!(
            "%x = input : f32[{rows}, 64]\n%bytes = constant 7 : u8[1160, 32]
             %scale = weight normal(1, 0.1) : f32[2, 1160]\n%codes = transpose %bytes
             %y = coded_dot %x, %codes, %scale, bits=4, block=32, rounds={rounds}\noutput %y"
        )
    };
    let integer = "%a = input : u8[1160, 72]\n%b = input : i8[72, 1160]\n%x = cast %a, i32
                   %w = cast %b, i32\n%y = matmul %x, %w\noutput %y";
    let cases: [(_, &[&str]); 5] = [
        (coded("1", true), &["matvec"]),
        (coded("m", true), &["matvec", "matmul_64x64", "round"]),
        // The shapes with which the numeric suite reaches the largest tile.
        (coded("1160", true), &["matmul_128x128", "round"]),
        (coded("1160", false), &["matmul_128x128"]),
        (integer.into(), &["matmul_128x128"]),
    ];
    for (text, expected) in cases {
        assert_eq!(functions(&kernels(&text)), expected, "{text}");
    }
}
