//! Tests of the sizes, the text form and the interpreter.

mod interp;
mod limits;
mod size;
mod tensor;
mod text;

use tenfuse_ir::{Graph, Result};

/// Parses lines that follow the version line and name no external tensor.
fn parse(lines: &str) -> Result<Graph> {
    tenfuse_ir::text::parse(&format!("tfir 1\n{lines}"), "test.tfir", &mut |_| None)
}
