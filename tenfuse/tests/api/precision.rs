//! What mixed precision makes of a graph, and the memory that weights take.

use tenfuse::{CompileOptions, DType, ErrorKind, Scalar, Tensor};

use crate::cli::tenfuse;
use crate::{ENCODER, cpu, graph};

#[test]
fn a_gpu_embeds_timesteps_in_f32_and_casts_once() {
    let text = "%t = input : f32[n, 1]
                %frequencies = weight [1, 0.1, 0.01, 0.001] : f32[1, 4]
                %angles = mul %t, %frequencies
                %waves = sin %angles
                %v = weight normal(1, 0.1) : f32[4, 8]
                %hidden = matmul %waves, %v
                %active = relu %hidden
                %w = weight normal(2, 0.1) : f32[8, 8]
                %y = matmul %active, %w
                output %y";
    let options = CompileOptions::new().target("cuda").arch("sm_80").precision(DType::F16);
    insta::assert_snapshot!("timesteps", tenfuse::emit(&graph(text), "kernels", &options).unwrap());
    assert!(tenfuse::emit(&graph(text), "cuda", &options).unwrap().contains("<tf_mma_warp"));
}

/// The bytes held for a table, a matrix and a filter, which are stored and used in these types.
fn weight_bytes(stored: &str, used: &str, options: &CompileOptions) -> f64 {
    let text = format!(
        "%ids = input : i64[4]
         %t = weight normal(1, 1) : {stored}[64, 64]
         %m = weight normal(2, 1) : {stored}[64, 64]
         %f = weight normal(3, 1) : {stored}[64, 16, 2, 2]
         %table = cast %t, {used}
         %matrix = cast %m, {used}
         %filter = cast %f, {used}
         %rows = take %table, %ids, 0
         %product = matmul %rows, %matrix
         %image = reshape %product, [1, 16, 4, 4]
         %y = conv %image, %filter
         output %y"
    );
    let ids = Tensor::from_scalars(DType::I64, &[4], [Scalar::from_int(DType::I64, 3); 4]).unwrap();
    let module = tenfuse::compile(&graph(&text), options).unwrap();
    module.profile(&[("ids", ids)]).unwrap().weight_bytes as f64 / f64::from(3 * 4096)
}

#[test]
fn the_cpu_holds_half_weights_in_two_bytes() {
    assert!(weight_bytes("f32", "f32", &cpu()) >= 4.0);
    assert!(weight_bytes("f32", "f32", &cpu().precision(DType::F16).keep_f32("m")) > 2.6);
    for half in [DType::F16, DType::BF16] {
        for options in [cpu(), cpu().opt_level(0)] {
            assert!(weight_bytes("f32", "f32", &options.clone().precision(half)) < 2.1);
            assert!(weight_bytes(half.name(), half.name(), &options) < 2.1);
        }
        assert!(weight_bytes(half.name(), "f32", &cpu()) < 2.1);
    }
}

#[test]
fn unknown_names_and_types_are_refused() {
    let graph = tenfuse::load(ENCODER).unwrap();
    let refusal = |options| tenfuse::compile(&graph, &options).unwrap_err();
    let unknown = refusal(cpu().precision(DType::F16).keep_f32("absent"));
    assert_eq!(unknown.kind(), ErrorKind::Input);
    assert_eq!(unknown.to_string(), "the model has no node 'absent' to keep in f32");
    assert!(refusal(cpu().precision(DType::F64)).to_string().contains("f16 or bf16, not f64"));
    assert_eq!(tenfuse(&["run", ENCODER, "--precision", "f8"]).status, 2);
    assert_eq!(tenfuse(&["run", ENCODER, "--precision", "f16", "--keep-f32", "absent"]).status, 1);
}

#[test]
fn check_allows_for_the_precision() {
    let ran = tenfuse(&["check", ENCODER, "--target", "cpu", "--precision", "f16"]);
    assert!(ran.out.ends_with("within 1e-2 of the interpreter's\n"), "{}{}", ran.out, ran.err);
}

#[test]
fn either_name_keeps_a_product_that_is_computed_once() {
    let text = "%x = input : f32[1, 64]\n%w = weight normal(1, 1) : f32[64, 64]
                %first = matmul %x, %w\n%second = matmul %x, %w\n%y = add %first, %second\noutput %y";
    let held = |options: CompileOptions| {
        let x = Tensor::new(&[1, 64], vec![1.0f32; 64]).unwrap();
        tenfuse::compile(&graph(text), &options).unwrap().profile(&[("x", x)]).unwrap().weight_bytes
    };
    let half = || cpu().precision(DType::F16);
    assert!(held(half()) < held(cpu()));
    assert_eq!(["first", "second"].map(|name| held(half().keep_f32(name))), [held(cpu()); 2]);
}
