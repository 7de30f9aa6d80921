//! What the compiler makes of gradients. The numeric suite checks their values.

mod checkpoints;
mod exported;

use std::sync::Arc;

use tenfuse::{CompileOptions, GradOptions, Graph};
use tenfuse_backend_cranelift::CpuTarget;

use crate::cli::tenfuse_with;
use crate::graph;

fn pullback(text: &str, wrt: &[&str]) -> Graph {
    tenfuse::grad_with(&graph(text), "y", wrt, &GradOptions::new().cotangent("g")).unwrap()
}

fn back_ends() -> [(&'static str, CompileOptions); 2] {
    let cpu = CompileOptions::new().custom_target(Arc::new(CpuTarget::x86_64_avx2().unwrap()));
    [("cpu", cpu), ("cuda", CompileOptions::new().target("cuda").arch("sm_90"))]
}

/// The names of the kernels that a call launches, in order.
fn launches(graph: &Graph, options: &CompileOptions) -> Vec<String> {
    let bytecode = tenfuse::emit(graph, "bytecode", options).unwrap();
    let launches = bytecode.lines().filter(|line| line.starts_with("launch"));
    launches.map(|line| line.rsplit_once("# ").unwrap().1.into()).collect()
}

#[test]
fn bias_and_gelu_alone_are_one_kernel_with_both_gradients() {
    let text = "%x = input : f32[n, 64]\n%b = input : f32[64]\n%sum = add %x, %b
                %y = gelu %sum\noutput %y";
    for (_, options) in back_ends() {
        assert_eq!(launches(&pullback(text, &["x", "b"]), &options), ["add_mul_erf_exp"]);
    }
}

/// Only the sum before the GELU is kept for the backward pass, which computes the rest again.
#[test]
fn gelu_joins_the_products_around_it_in_both_directions() {
    let text = "%x = input : f32[n, 32]
                %up = weight normal(1, 0.1) : f32[32, 64]
                %bias = weight normal(2, 0.1) : f32[64]
                %down = weight normal(3, 0.1) : f32[64, 32]
                %product = matmul %x, %up
                %sum = add %product, %bias
                %active = gelu %sum
                %y = matmul %active, %down
                output %y";
    let graph = pullback(text, &["up", "bias"]);
    for (name, options) in back_ends() {
        let expected = ["dot_add_mul_erf", "dot", "dot_mul_exp_erf", "reduce", "dot"];
        assert_eq!(launches(&graph, &options), expected);
        let printed =
            tenfuse::emit(&graph, if name == "cpu" { "kernels" } else { "cuda" }, &options);
        let printed = printed.unwrap();
        // Of the CUDA, only the first function with each of the two epilogues.
        let functions = printed.split("extern \"C\"").skip(1).filter(|code| code.contains("erf"));
        let mut shown: Vec<&str> = functions.collect();
        shown.dedup_by_key(|code| code.contains("exp"));
        let shown = if name == "cpu" { printed.clone() } else { shown.concat() };
        insta::assert_snapshot!(format!("gelu_{name}"), shown);
    }
}

#[test]
fn the_command_writes_a_model_that_can_be_differentiated_again() {
    let folder = tempfile::tempdir().unwrap();
    let model = "tfir 1\n%x = input : f32[1]\n%w = weight normal(1, 1) : f32[300]
                 %p = mul %x, %w\n%y = mul %p, %p\noutput %y";
    std::fs::write(folder.path().join("m.tfir"), model).unwrap();
    let run = |line: &str| tenfuse_with(folder.path(), &[], &line.split(' ').collect::<Vec<_>>());
    assert_eq!(run("grad m.tfir --of y --wrt x,w -o once.tfir").status, 0);
    assert!(folder.path().join("once.safetensors").exists());
    assert_eq!(run("grad once.tfir --of dy_dx --wrt w -o twice.tfir").err, "");
    let printed = run("run twice.tfir").out;
    let names: Vec<_> = printed.lines().map(|line| line.split_once(' ').unwrap().0).collect();
    assert_eq!(names, ["y:", "dy_dx:", "dy_dw:", "ddy_dx_dw:"]);

    let unknown = run("grad m.tfir --of y --wrt v -o bad.tfir");
    assert!(
        unknown.status == 1 && unknown.err.contains("no input or weight 'v'"),
        "{}",
        unknown.err
    );
    assert!(!folder.path().join("bad.tfir").exists());
    assert!(run("grad m.tfir --of y --wrt x -o m.tfir").err.contains("the model itself"));
}

#[test]
fn an_optimiser_updates_a_parameter_and_its_state_in_one_kernel() {
    let graph = tenfuse::load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/models/line.tfir"));
    let options = tenfuse::TrainOptions::new().compile_options(&crate::cpu());
    let adam = tenfuse::optim::Adam::adamw(0.1);
    let mut trainer = tenfuse::Trainer::new(&graph.unwrap(), "loss", adam, &options).unwrap();
    let x = tenfuse::Tensor::new(&[2], vec![1.0f32, 2.0]).unwrap();
    let (_, profile) = trainer.profile(&[("x", x.clone()), ("target", x)]).unwrap();
    let updates = profile.rows.iter().filter(|row| {
        row.kind == tenfuse::RowKind::Kernel && row.nodes.iter().any(|node| node == "slope")
    });
    assert_eq!(updates.count(), 1, "{profile}");
}

#[test]
fn what_decays_without_a_gradient_never_becomes_subnormal() {
    use tenfuse::optim::{Adam, Optimizer, Sgd};
    use tenfuse::{DType, Scalar, Tensor, TrainOptions, Trainer};

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    let quick = |adam: Adam| adam.betas(0.6, 0.6);
    let optimizers: [(Optimizer, bool); 5] = [
        (quick(Adam::adamw(0.1)).weight_decay(0.0).into(), true),
        (quick(Adam::new(0.1)).epsilon(0.0).into(), false),
        (Sgd::new(0.1).momentum(0.6).into(), true),
        (Sgd::new(0.5).weight_decay(0.8).into(), false),
        (quick(Adam::new(0.4)).epsilon(1.0).weight_decay(1.0).into(), false),
    ];
    for (dtype, normal, steps) in
        [(DType::F32, f64::from(f32::MIN_POSITIVE), 500), (DType::F64, f64::MIN_POSITIVE, 3000)]
    {
        let model = graph(&format!(
            "%x = input : {dtype}[1]\n%w = weight 1 : {dtype}[1]\n%y = mul %x, %w\noutput %y"
        ));
        let x =
            |x| [("x", Tensor::from_scalars(dtype, &[1], [Scalar::from_f64(dtype, x)]).unwrap())];
        let mut ends = Vec::new();
        for (optimizer, is_compared) in optimizers.clone() {
            let options = TrainOptions::new().compile_options(&crate::cpu());
            let mut trainer = Trainer::new(&model, "y", optimizer, &options).unwrap();
            (0..steps).for_each(|step| drop(trainer.step(&x(f64::from(step == 0))).unwrap()));
            trainer.save_checkpoint(&path).unwrap();
            for (name, tensor) in tenfuse::files::read_tensors(&path).unwrap() {
                let value = tensor.scalars().next().unwrap().to_f64();
                assert!(value == 0.0 || value.abs() >= normal, "{trainer:?}: {name} is {value:e}");
                ends.extend((is_compared && name == "w").then_some(value));
            }
        }
        // The plain formulas, for a gradient of 1 and then none.
        let adam = (1..200).map(|step| {
            let moment = 0.4 * 0.6_f64.powi(step - 1) / (1.0 - 0.6_f64.powi(step));
            0.1 * moment / (moment.sqrt() + 1e-8)
        });
        for (end, expected) in ends.into_iter().zip([1.0 - adam.sum::<f64>(), 0.75]) {
            let tolerance = if dtype == DType::F32 { 1e-6 } else { 1e-14 };
            assert!((end - expected).abs() < tolerance, "{end}, not {expected}");
        }
    }
}
