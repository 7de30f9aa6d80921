//! Checking that a result computes what the file does, by the interpreter.

use std::sync::Arc;

use tenfuse_ir::{Bindings, DType, Graph, Scalar, Size, Tensor, interp};

use crate::compile::{Compiled, DIFFERENTIATE};
use crate::file::Filetest;
use crate::rng::Rng;

/// Interprets each graph that the passes made, and runs lowered code on the CPU.
pub fn check(test: &Filetest, compiled: &Compiled) {
    let module = test.is_lowered().then(|| compiled.for_this_cpu());
    for (sizes, seed) in calls(test).iter().zip(0..) {
        let inputs = inputs(&test.graph, sizes, Rng(seed));
        let mut expected = interp::run(&test.graph, &inputs).unwrap();
        if test.names(DIFFERENTIATE) {
            let floats = (0..inputs.len()).filter(|&at| inputs[at].dtype().is_float());
            expected.extend(floats.map(|at| central_differences(&test.graph, &inputs, at)));
        }
        for graph in &compiled.graphs {
            compare(&interp::run(graph, &inputs).unwrap(), &expected, test.tolerance, graph);
        }
        if let Some(module) = &module {
            let names = test.graph.inputs().iter().map(|input| input.name.as_str());
            let outputs = module.run(&names.zip(inputs).collect::<Vec<_>>()).unwrap();
            let outputs: Vec<Tensor> = outputs.iter().map(|(_, tensor)| tensor.clone()).collect();
            compare(&outputs, &expected, test.tolerance, &"the code for the CPU");
        }
    }
}

/// The sizes that the file gives. Failing those, every symbol is 1, and then they all differ, twice.
fn calls(test: &Filetest) -> Vec<Bindings> {
    let bind = |sizes: &mut dyn Iterator<Item = (Arc<str>, i64)>| {
        let mut bindings = Bindings::default();
        sizes.for_each(|(symbol, size)| bindings.set(&symbol, size));
        bindings
    };
    if !test.calls.is_empty() {
        let calls = test.calls.iter();
        return calls.map(|call| bind(&mut call.iter().map(|(k, &n)| (k[..].into(), n)))).collect();
    }
    let shapes = test.graph.inputs().iter().flat_map(|input| test.graph.shape(input.value));
    let mut symbols: Vec<Arc<str>> = shapes.filter_map(Size::as_symbol).cloned().collect();
    symbols.sort();
    symbols.dedup();
    let call = |(first, step): (i64, i64)| {
        bind(&mut symbols.iter().cloned().zip((0..).map(|position| first + step * position)))
    };
    [(1, 0), (4, 1), (9, 2)].map(call).into()
}

/// Floats are in -2..2, and bytes have any value. Wider integers are in 0..4, to serve as indices.
fn inputs(graph: &Graph, sizes: &Bindings, mut rng: Rng) -> Vec<Tensor> {
    let tensors = graph.input_ports().into_iter().map(|port| {
        let shape: Vec<usize> = port.ty.shape.iter().map(|n| sizes.count(n).unwrap()).collect();
        let elements = (0..shape.iter().product()).map(|_| match port.ty.dtype {
            DType::Bool => Scalar::from_bits(DType::Bool, rng.below(2) as u64),
            byte @ (DType::U8 | DType::I8) => Scalar::from_bits(byte, rng.below(256) as u64),
            float if float.is_float() => Scalar::from_f64(float, 2.0 * rng.signed()),
            integer => Scalar::from_bits(integer, rng.below(4) as u64),
        });
        Tensor::from_scalars(port.ty.dtype, &shape, elements).unwrap()
    });
    tensors.collect()
}

/// The gradient of the sum of the first output with respect to an input, which must be f64.
fn central_differences(graph: &Graph, inputs: &[Tensor], position: usize) -> Tensor {
    const STEP: f64 = 1e-6;
    let (shape, values) = (inputs[position].shape(), inputs[position].values::<f64>().unwrap());
    let total = |element: usize, step: f64| {
        let (mut inputs, mut moved) = (inputs.to_vec(), values.to_vec());
        moved[element] += step;
        inputs[position] = Tensor::new(shape, moved).unwrap();
        interp::run(graph, &inputs).unwrap()[0].scalars().map(|y| y.to_f64()).sum::<f64>()
    };
    let slopes = (0..values.len()).map(|at| (total(at, STEP) - total(at, -STEP)) / (2.0 * STEP));
    Tensor::new(shape, slopes.collect()).unwrap()
}

/// Integers and infinities must match exactly. No NaN is accepted, since it would hide any fault.
fn compare(got: &[Tensor], expected: &[Tensor], tolerance: f64, of: &dyn std::fmt::Display) {
    let types = |tensors: &[Tensor]| tensors.iter().map(Tensor::ty).collect::<Vec<_>>();
    assert_eq!(types(got), types(expected), "in\n{of}");
    for (output, (got, expected)) in got.iter().zip(expected).enumerate() {
        for (element, (a, b)) in got.scalars().zip(expected.scalars()).enumerate() {
            let (x, y) = (a.to_f64(), b.to_f64());
            let agrees = match a.dtype().is_float() && !y.is_infinite() {
                true => (x - y).abs() <= tolerance * y.abs().max(1.0),
                false => a == b,
            };
            assert!(agrees, "element {element} of output {output} is {a}, not {b}, in\n{of}");
        }
    }
}
