//! Runs the Rust examples of the README and the docs, with the files and names that they assume.
//! `python/tests/test_manual.py` runs the others.

#[path = "../../examples/extend/src/target.rs"]
mod target;

use std::fs;
use std::sync::Arc;

use target::Wide as MyTarget;
use tenfuse::extend::{BinaryOp, Op, rewrite};
use tenfuse::nn::{Linear, Module as _};
use tenfuse::*;

const PAST: &str = "past_key_values.0.key";

fn write_files() -> Result<()> {
    let doubling = trace([("x", Spec::new(shape!["n", 3], DType::F32))], |[x]| &x + &x)?;
    // `load` goes by a file's contents, so a saved model can stand in for an ONNX one.
    fs::write("model.onnx", save_to_bytes(&doubling)?).unwrap();
    let mut weights = Vec::new();
    for (layer, inputs, outputs) in [("hidden", 768, 256), ("head", 256, 10)] {
        let own = Linear::new(inputs, outputs).state_dict()?.into_iter();
        weights.extend(own.map(|(name, tensor)| (format!("{layer}.{name}"), tensor)));
    }
    files::write_tensors("model.safetensors", weights.iter().map(|(name, x)| (&**name, x)))
}

#[test]
#[allow(unused_variables, reason = "an example may end by naming its result")]
fn the_rust_examples_run() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    std::env::set_current_dir(&folder).unwrap();
    write_files()?;

    let rows = |name| Spec::new(shape![name, 3], DType::F32);
    let carrying = trace([("x", rows("n")), (PAST, rows("past"))], |[x, past]| {
        [("y", &x + &x), ("present.0.key", ops::concat(&[past, x], 0))]
    })?;
    let module = compile(&carrying, &CompileOptions::new())?;
    let row = Tensor::new(&[1, 3], vec![1.0f32; 3])?;
    let inputs = [("x", row.clone()), (PAST, row.clone())];
    let (first_inputs, next_inputs) = (inputs.clone(), [("x", row)]);
    // The example's target has no concatenation.
    let graph = trace([("x", rows("n")), (PAST, rows("n"))], |[x, past]| x + past)?;
    include!(concat!(env!("OUT_DIR"), "/examples.rs"));
    Ok(())
}
