//! The CUDA target against the simulated driver and the real NVRTC.

mod command;
mod device;
mod narrow;
mod sampling;
mod saved;
mod tune;

use tenfuse::Graph;

const ENCODER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/encoder.tfir");

/// Parses a graph from the lines after the version.
fn graph(text: &str) -> Graph {
    let parsed = tenfuse_ir::text::parse(&format!("tfir 1\n{text}"), "test.tfir", &mut |_| None);
    parsed.unwrap_or_else(|error| panic!("{error}"))
}
