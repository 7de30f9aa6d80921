//! PyTorch import for tenfuse.
//!
//! One importer reads the JSON in which `torch.export` saves a graph of ATen operators. That comes
//! from a `.pt2` archive, or from the `torch.compile` back end, which writes the same. PyTorch records
//! the type of every value, so the importer follows its type promotion and autocast from those, and
//! checks each result's shape against them. Nothing is ever unpickled or evaluated.
//!
//! This crate is internal: use `tenfuse`, which re-exports what is stable.

#![forbid(unsafe_code)]

mod aliasing;
mod archive;
mod argument;
mod bare;
mod call;
mod control;
mod guards;
mod import;
mod inputs;
mod memory;
mod ops;
mod program;
mod schema;
mod sympy;
mod tree;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tenfuse_ir::{Error, Graph, Result, Tensor};

/// Whether a file starts as a zip archive, which a `.pt2` file is.
pub fn is_archive(file: &[u8]) -> bool {
    file.starts_with(b"PK\x03\x04")
}

/// Imports the program in a `.pt2` file. Its weights are views of `file`.
pub fn from_archive(file: Bytes) -> Result<Graph> {
    let mut archive = archive::Archive::open(file)?;
    let (program, stored) = archive.program()?;
    program::import(&program, &stored)
}

/// Whether there is an importer for an operator, such as `aten.add`. It may still refuse some arguments.
pub fn knows(operator: &str) -> bool {
    ops::find(operator).is_some() || control::exists(operator)
}

/// Imports a bare graph, in which these inputs are constants. Its outputs are named by position. If
/// some nodes cannot be imported, it gives the name of each with the reason.
pub fn from_graph(
    json: &str,
    constants: Vec<(String, Tensor)>,
) -> Result<Result<Graph, Vec<(String, Error)>>> {
    let graph = schema::parse(json.as_bytes(), "the graph")?;
    bare::import(&graph, &FxHashMap::from_iter(constants))
}
