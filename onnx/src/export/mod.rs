//! ONNX export: the importer's table, read backwards.
//!
//! Writing starts at a graph's outputs, and each value asks for the values that its ONNX nodes
//! read. So the inner nodes of a pattern that becomes one operator are never written, and nor is a
//! broadcast that its readers make for themselves. What ONNX lacks is first spelled in other nodes
//! of the graph. The ONNX nodes are put in order and named at the end.

mod blocks;
mod composite;
mod contraction;
mod control;
mod elementwise;
mod file;
mod index;
mod integer;
mod kernels;
mod layout;
mod messages;
mod net;
mod pool;
mod quantized;
mod recognize;
mod reduce;
mod scope;
mod sizes;
mod stored;
mod views;
mod wire;

use std::cell::RefCell;

use tenfuse_ir::{Graph, Result, ensure};

pub use self::file::Model;
use self::net::{Block, Net, Port, Sheet};
use self::scope::Scope;

/// The first opset with 4-bit weights in blocks. A later one would shut out more deployments.
const OPSET: i64 = 21;
/// The version of the file format that came with it.
const IR_VERSION: i64 = 10;

/// Translates a graph. Its weights are not copied until the model is written.
pub fn export(graph: &Graph) -> Result<Model> {
    graph.require_specialized()?;
    let net = RefCell::new(Net::new());
    let sheet = Sheet::open(&net);
    let mut inputs = Vec::new();
    for input in graph.inputs() {
        ensure!(!input.name.is_empty(), Unsupported, "ONNX needs a name for each input");
        let ty = &graph[input.value].ty;
        let id = match &input.default {
            Some(tensor) => sheet.weight(&input.name, tensor, &input.lineage),
            None => sheet.argument(ty.dtype),
        };
        inputs.push(Port { name: input.name.clone(), id, shape: ty.shape.clone() });
    }
    let arguments = Vec::from_iter(inputs.iter().map(|port| port.id));
    let results = Scope::new(graph, graph, sheet.clone(), Vec::new()).write(&arguments, &[])?;
    let mut outputs = Vec::new();
    for (output, id) in graph.outputs().iter().zip(results) {
        let name = &output.name;
        ensure!(!name.is_empty(), Unsupported, "ONNX needs a name for each output");
        let clashes = graph.inputs().iter().any(|x| x.name == *name && x.value != output.value);
        ensure!(!clashes, Unsupported, "in ONNX an output cannot have the name of input '{name}'");
        outputs.push(Port { name: name.clone(), id, shape: graph.shape(output.value).to_vec() });
    }
    sheet.close(Block { inputs, outputs });
    Ok(Model::new(net.into_inner()))
}
