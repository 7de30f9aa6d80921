//! Operands narrower than f32: the instructions that multiply them, and the memory that they take.

use std::sync::Arc;

use tenfuse::{CompileOptions, DType, Graph, Scheme, Tensor};

use crate::device::Simulator;
use crate::graph;

#[test]
fn products_of_bytes_and_halves_use_the_tensor_cores() {
    let graph = graph(
        "%a = input : u8[64, 64]\n%b = input : i8[64, 64]\n%h = input : f16[64, 64]
         %x = cast %a, i32\n%w = cast %b, i32\n%integers = matmul %x, %w\n%halves = matmul %h, %h
         %rows = input : f32[64, 64]\n%bytes = constant 7 : u8[64, 32]\n%codes = transpose %bytes
         %scale = weight normal(1, 0.1) : f32[2, 64]
         %blocks = coded_dot %rows, %codes, %scale, bits=4, block=32, rounds=true
         output %integers\noutput %halves\noutput %blocks",
    );
    let (small, large) = (["m8n8k16", "m16n8k8"], ["m16n8k32", "m16n8k16"]);
    for (arch, [bytes, halves]) in [("sm_75", small), ("sm_80", large), ("sm_90", large)] {
        let ptx = tenfuse::emit(&graph, "ptx", &CompileOptions::new().arch(arch)).unwrap();
        for (shape, types) in [(bytes, "s32.u8.s8"), (bytes, "s32.s8.s8"), (halves, "f32.f16.f16")]
        {
            let instruction = format!("mma.sync.aligned.{shape}.row.col.{types}");
            assert!(ptx.contains(&instruction), "{arch} lacks {instruction}");
        }
    }
}

/// An embedding table, two layers and a head that is tied to the table. The table is a fifth of it.
fn language_model() -> Graph {
    graph(
        "%ids = input : i64[n]
         %table = weight normal(1, 0.1) : f32[256, 128]
         %up = weight normal(2, 0.1) : f32[128, 512]
         %down = weight normal(3, 0.1) : f32[512, 128]
         %x = take %table, %ids, 0
         %wide = matmul %x, %up
         %active = relu %wide
         %hidden = matmul %active, %down
         %head = transpose %table
         %y = matmul %hidden, %head
         output %y",
    )
}

const WEIGHTS: usize = 5 * 256 * 128;

/// The bytes of a model's weights on the device, and its output for one token and for nine.
fn run(graph: &Graph, options: &CompileOptions) -> (usize, Vec<f32>) {
    let module = tenfuse::compile(graph, options).unwrap();
    let ids = |n: i64| [("ids", Tensor::new(&[n as usize], (7..7 + n).collect()).unwrap())];
    let output = |n| module.run(&ids(n)).unwrap().get("y").unwrap().values().unwrap().into_owned();
    (module.profile(&ids(1)).unwrap().weight_bytes, [output(1), output(9)].concat())
}

fn on(target: &str) -> CompileOptions {
    CompileOptions::new().target(target)
}

#[test]
fn a_4_bit_model_holds_under_a_quarter_of_its_bytes() {
    let _simulator = Simulator::take();
    let small = tenfuse::quantize(&language_model(), Scheme::Int4).unwrap();
    let (bytes, got) = run(&small, &on("cuda"));
    // Every code and scale is there once, though the table has two readers.
    let stored = small.weights().unwrap().iter().map(|(_, x)| x.bytes().len()).sum::<usize>();
    assert!(bytes == stored && bytes < 4 * WEIGHTS / 4, "{bytes} bytes for {stored}");
    // Nor does a call decode a matrix into memory of its own.
    let module = tenfuse::compile(&small, &on("cuda")).unwrap();
    let profile = module.profile(&[("ids", Tensor::new(&[1], vec![3_i64]).unwrap())]).unwrap();
    assert!(profile.peak_bytes < 16 << 10, "{} bytes", profile.peak_bytes);
    // A last bit can flip a rounding, which is worth 1/127 of an activation.
    let want = run(&small, &on("cpu")).1;
    let largest = want.iter().fold(0.0, |most, x| x.abs().max(most));
    assert!(got.iter().zip(&want).all(|(got, want)| (got - want).abs() < 5e-3 * largest));
}

#[test]
fn weights_that_are_exact_in_a_half_type_take_half_the_memory_and_give_the_same_bits() {
    let _simulator = Simulator::take();
    for (half, tf32) in [(DType::BF16, false), (DType::F16, true)] {
        let (model, options) = (language_model(), on("cuda").tf32(tf32));
        let round =
            |(name, x): (_, Tensor)| (name, x.cast(half).unwrap().cast(DType::F32).unwrap());
        let mut weights: Vec<_> = model.weights().unwrap().into_iter().map(round).collect();
        let run_with = |weights: &[(Arc<str>, Tensor)]| {
            let by_name = weights.iter().map(|(name, x)| (&**name, x)).collect();
            run(&tenfuse_passes::training::replace_weights(&model, &by_name).unwrap(), &options)
        };
        let (bytes, narrow) = run_with(&weights);
        assert_eq!(bytes, 2 * WEIGHTS);
        // One inexact weight keeps a matrix in f32. This one is in a row that no token looks up, and
        // changes only the last logit.
        let (_, table) = weights.iter_mut().find(|(name, _)| &**name == "table").unwrap();
        let mut elements = table.values::<f32>().unwrap().into_owned();
        *elements.last_mut().unwrap() = 0.1;
        *table = Tensor::new(table.shape(), elements).unwrap();
        let (bytes, wide) = run_with(&weights);
        assert_eq!(bytes, 2 * WEIGHTS + 2 * 256 * 128);
        assert!(narrow.chunks(256).zip(wide.chunks(256)).all(|(a, b)| a[..255] == b[..255]));
    }
}
