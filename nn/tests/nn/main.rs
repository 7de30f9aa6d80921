//! Tests of the tracer, on graphs that the interpreter runs. The Python tests cover the values of each
//! operation.

mod bodies;
mod modules;
mod tracing;

use tenfuse_ir::{DType, Graph, Size, Tensor, interp};
use tenfuse_nn::Spec;

fn floats<const N: usize>(shape: [Size; N]) -> Spec {
    Spec::new(shape, DType::F32)
}

/// The first output of a graph that has one input.
fn run(graph: &Graph, shape: &[usize], x: Vec<f32>) -> Vec<f32> {
    let outputs = interp::run(graph, &[Tensor::new(shape, x).unwrap()]).unwrap();
    outputs[0].values().unwrap().into()
}
