//! Models that are written in Rust. The Python tests cover the values of each operation.

use tenfuse::nn::{self, Layer, Module, module};
use tenfuse::ops::{self, ConvOptions, HeadOptions, Index, PoolOptions, TimestepOptions};
use tenfuse::{CompileOptions, DType, Graph, Spec, Tensor, Var, shape, trace};

use crate::cpu;

fn floats<const N: usize>(shape: [tenfuse::Size; N]) -> Spec {
    Spec::new(shape, DType::F32)
}

fn run(graph: &Graph, shape: &[usize], x: Vec<f32>) -> Vec<f32> {
    let module = tenfuse::compile(graph, &cpu()).unwrap();
    let outputs = module.run(&[("x", Tensor::new(shape, x).unwrap())]).unwrap();
    outputs.get("y").unwrap().values().unwrap().into()
}

fn weights(graph: &Graph) -> Vec<String> {
    let names = graph.nodes().filter_map(|(_, node)| match &node.op {
        tenfuse_ir::Op::Weight { name, .. } => Some(name.to_string()),
        _ => None,
    });
    names.collect()
}

#[test]
fn operators_and_subscripts_work_for_any_size() {
    let graph = trace([("x", floats(shape!["n", 2]))], |[x]| {
        let last = ops::index(&x, &[(1..).into(), (-1).into(), Index::NewAxis]);
        (1.0 - last * 2) / x.size(0)
    });
    let graph = graph.unwrap();
    assert_eq!(run(&graph, &[2, 2], vec![0.0, 1.0, 2.0, 3.0]), [-2.5]);
    assert_eq!(run(&graph, &[4, 2], (0..8).map(|x| x as f32).collect()), [-1.25, -2.25, -3.25]);
}

#[test]
fn the_first_error_names_its_line_and_both_shapes() {
    let mut line = 0;
    let traced = trace([("a", floats(shape!["n", 3])), ("b", floats(shape![4]))], |[a, b]| {
        let unused;
        (unused, line) = (&a + &b, line!());
        let [_, _, _] = unused.sizes();
        let [_, _] = ops::topk(ops::chunk(unused, 2, 5).remove(1), 1, 0, true);
        a
    });
    let message = traced.unwrap_err().to_string();
    assert!(
        message.starts_with(&format!("{}:{line}: add(f32[n, 3], f32[4])", file!())),
        "{message}"
    );
}

#[test]
fn a_value_is_of_no_use_outside_its_trace() {
    let mut escaped = ops::zeros(&shape![1], DType::F32);
    assert!(escaped.ty().unwrap_err().to_string().contains("only within a traced function"));
    let keep = |[x]: [Var; 1]| {
        escaped = x.clone();
        x
    };
    trace([("x", floats(shape![1]))], keep).unwrap();
    let error = trace([("x", floats(shape![1]))], |[x]| x + escaped).unwrap_err();
    assert!(error.to_string().contains("belongs to another trace"), "{error}");
}

struct Tied {
    first: nn::Linear,
    rest: nn::ModuleList<nn::Linear>,
}

module!(Tied { first as "in.proj", rest });

impl Tied {
    fn new() -> Self {
        let (first, mut second) = (nn::Linear::new(2, 2), nn::Linear::new(2, 2));
        second.weight = first.weight.clone();
        Self { first, rest: vec![second] }
    }

    fn forward(&self, x: &Var) -> Var {
        self.rest[0].forward(&self.first.forward(x))
    }
}

#[test]
fn weights_are_named_by_their_paths_and_a_tied_one_is_one() {
    let (model, other, x) = (Tied::new(), Tied::new(), || [("x", floats(shape![2]))]);
    let graph = model.trace(x(), |[x]| model.forward(&x)).unwrap();
    assert_eq!(weights(&graph), ["in.proj.weight", "in.proj.bias", "rest.0.bias"]);
    let both = trace(x(), |[x]| {
        let _running = [nn::enter("teacher", &model), nn::enter("student", &other)];
        x + &model.first.weight + &other.rest[0].weight
    });
    assert_eq!(weights(&both.unwrap()), ["teacher.in.proj.weight", "student.in.proj.weight"]);
}

#[test]
fn a_state_dict_carries_a_model_to_another() {
    let (model, other) = (Tied::new(), Tied::new());
    let result = |model: &Tied| {
        let graph = model.trace([("x", floats(shape![2]))], |[x]| model.forward(&x));
        run(&graph.unwrap(), &[2], vec![1.0, -2.0])
    };
    assert_ne!(result(&model), result(&other));
    other.load_state_dict(&model.state_dict().unwrap()).unwrap();
    assert_eq!(result(&model), result(&other));
}

#[test]
fn layers_compose_with_symbolic_sizes() -> tenfuse::Result<()> {
    let image = nn::Sequential::new()
        .with(nn::Conv2d::new(3, 8, 3, 1, ConvOptions::new().padding(1))?)
        .with(nn::BatchNorm::new(8))
        .with(nn::LeakyReLU(0.1))
        .with(nn::MaxPool2d::new([2, 2], PoolOptions::new()))
        .with(nn::ConvTranspose2d::new(8, 4, 2, 2, ConvOptions::new().stride(2))?)
        .with(nn::GroupNorm::new(2, 4)?)
        .with(nn::AdaptiveAvgPool2d::new([2, 4]))
        .with(nn::Flatten(2, 3))
        .with(nn::RMSNorm::new(&[8]));
    let (grouped, plain) =
        (nn::GroupedQueryAttention::new(8, 4, 2, 2, false)?, nn::MultiheadAttention::new(8, 2)?);
    let time = nn::TimestepEmbedding::new(6, 8, Some(8));
    let graph = trace([("x", floats(shape!["n", 3, "h", "w"]))], |[x]| {
        let (x, [keys, _]) = grouped.forward(&image.forward(&x), &HeadOptions::new());
        let (x, _) = plain.forward(&x, &x, &x, &nn::MultiheadOptions::new().is_causal(true));
        let t =
            nn::Timesteps::new(6, TimestepOptions::new()).forward(&ops::mean(&x, [1, 2], false));
        let y = time.forward_with(&t, &ops::mean(x, 1, false));
        [("keys", keys), ("loss", nn::MSELoss::new().forward(&y, &ops::zeros_like(&y))), ("y", y)]
    })?;
    let types: Vec<_> = graph.output_ports().iter().map(|port| port.ty.to_string()).collect();
    assert_eq!(types, ["f32[n, 2, 4, 2]", "f32[]", "f32[n, 8]"]);
    Ok(())
}

#[test]
fn bodies_see_the_values_around_them() {
    let graph = trace([("x", floats(shape!["n"]))], |[x]| {
        let grow = |[all]: [Var; 1]| {
            let is_short = ops::lt(all.size(0), 3);
            let [more] = ops::cond(is_short, || [&x * 10], || ops::checkpoint(|| [-&x]));
            [ops::concat(&[all, more], 0)]
        };
        let [all] = ops::while_loop(|[all]| ops::lt(all.size(0), 5), grow, [x.clone()]);
        all
    });
    assert_eq!(run(&graph.unwrap(), &[2], vec![1.0, 2.0]), [1.0, 2.0, 10.0, 20.0, -1.0, -2.0]);
}

#[test]
fn a_timestep_embedding_is_f32_until_its_one_cast() {
    let timesteps = nn::Timesteps::new(5, TimestepOptions::new());
    timesteps.to(DType::F16).unwrap();
    let graph = trace([("t", Spec::new(shape!["n"], DType::I64))], |[t]| timesteps.forward(&t));
    insta::assert_snapshot!(
        "timestep_embedding",
        tenfuse::emit(&graph.unwrap(), "optimized", &cpu()).unwrap()
    );
}

#[test]
fn l2_normalize_is_one_kernel_on_both_back_ends() {
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        for chosen in 1..16 {
            let axes: Vec<i64> = (0..4).filter(|axis| chosen >> axis & 1 == 1).collect();
            let x = [("x", Spec::new(shape!["n", 6, "h", 5], dtype))];
            let graph = trace(x, |[x]| ops::l2_normalize(x, axes.clone(), 1e-12)).unwrap();
            for options in [cpu(), CompileOptions::new().target("cuda").arch("sm_90")] {
                let program = tenfuse::emit(&graph, "bytecode", &options).unwrap();
                assert_eq!(program.matches("\nlaunch ").count(), 1, "{dtype} {axes:?}\n{program}");
            }
        }
    }
}

#[test]
fn a_probability_that_is_wholly_wrong_still_has_a_gradient() {
    let target = Tensor::new(&[5], vec![1.0f32, 0.0, 0.0, 1.0, 1.0]).unwrap();
    let graph = trace([("x", floats(shape![5]))], |[x]| {
        ops::binary_cross_entropy(x, &target, ops::Reduction::Sum)
    });
    let module = tenfuse::compile(&tenfuse::grad(&graph.unwrap(), "y", &["x"]).unwrap(), &cpu());
    let x = Tensor::new(&[5], vec![0.0f32, 1.0, 0.0, 1.0, 0.25]).unwrap();
    let outputs = module.unwrap().run(&[("x", x)]).unwrap();
    let values = |name| outputs.get(name).unwrap().values::<f32>().unwrap().to_vec();
    assert!((values("y")[0] - 200.0 - 4f32.ln()).abs() < 1e-4);
    for (got, wanted) in values("dy_dx").into_iter().zip([-1e12f32, 1e12, 0.0, 0.0, -4.0]) {
        assert!((got - wanted).abs() <= 1e-6 * wanted.abs(), "{got} is not {wanted}");
    }
}

#[test]
fn a_class_out_of_range_is_reported_as_it_was_given() {
    let inputs = [("x", floats(shape![1, 4])), ("class", Spec::new(shape![1], DType::I64))];
    let graph = trace(inputs, |[x, class]| ops::cross_entropy(x, class, &Default::default()));
    for options in [cpu(), CompileOptions::new().target("interp")] {
        let module = tenfuse::compile(graph.as_ref().unwrap(), &options).unwrap();
        for class in [-1, -4, -5, 4, i64::MIN] {
            let x = Tensor::new(&[1, 4], vec![0.0f32; 4]).unwrap();
            let error = module.run(&[("x", x), ("class", Tensor::new(&[1], vec![class]).unwrap())]);
            let (error, expected) =
                (error.unwrap_err().to_string(), format!("index {class} is out"));
            assert!(error.contains(&expected), "{error}");
        }
    }
}
