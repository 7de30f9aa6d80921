//! Taking a graph through ONNX export and import.

use tenfuse::CompileOptions;
use tenfuse_ir::{Graph, Op, Result};
use tenfuse_passes::rewrite;

use crate::check::{Tally, compare};
use crate::data::Call;
use crate::judge::Judge;

/// Checks that what comes back gives the graph's answers.
pub fn check_export(graph: &Graph, seed: u64, options: &CompileOptions) -> Result<Tally, String> {
    let graph = &unrounded(graph).map_err(|error| error.to_string())?;
    let folder = tempfile::tempdir().map_err(|error| error.to_string())?;
    let path = folder.path().join("model.onnx");
    tenfuse::save(graph, &path).map_err(|error| format!("exporting: {error}"))?;
    // The importer may see that no call can succeed, so its error counts only against one that should.
    let options = options.clone().target("interp");
    let module = tenfuse::load(&path).and_then(|imported| tenfuse::compile(&imported, &options));
    let mut tally = Tally::default();
    for call in Call::ALL {
        let inputs = call.inputs(graph, seed).map_err(|error| error.to_string())?;
        let mut judge = Judge::new(graph, inputs.iter().map(|(_, x)| x.clone()).collect());
        // ONNX has no guards, so a call that the graph refuses may do anything.
        tally += match judge.expected {
            Ok(_) => compare(&mut judge, module.clone().and_then(|x| x.run(&inputs)).as_ref())
                .map_err(|fault| format!("{call:?} call: {fault}"))?,
            Err(_) => Tally { calls: 1, refused: 1, ..Tally::default() },
        };
    }
    Ok(tally)
}

/// The graph without the rounding of activations in products with blocks, which ONNX cannot ask for.
fn unrounded(graph: &Graph) -> Result<Graph> {
    graph.map_functions(|function| {
        rewrite(function, |b, site| {
            let Op::Composite(composite) = &site.node.op else { return Ok(None) };
            let exact = composite.blocks().map(|spec| spec.rounding(false).composite());
            exact.map(|exact| b.composite(exact, site.inputs)).transpose()
        })
    })
}
