//! Layers, and the names of their weights.

use tenfuse_ir::{Graph, Result};
use tenfuse_nn::layers::{self as nn, Layer, Module, module};
use tenfuse_nn::ops::{self, ConvOptions, HeadOptions, PoolOptions, TimestepOptions};
use tenfuse_nn::{Var, shape, trace};

use crate::{floats, run};

fn weights(graph: &Graph) -> Vec<String> {
    let names = graph.nodes().filter_map(|(_, node)| match &node.op {
        tenfuse_ir::Op::Weight { name, .. } => Some(name.to_string()),
        _ => None,
    });
    names.collect()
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
fn layers_compose_with_symbolic_sizes() -> Result<()> {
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
