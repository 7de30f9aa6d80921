//! Tests of the public API, the command line, and the shape of what the compiler makes.

mod accuracy;
mod changed;
mod cli;
mod cuda;
mod cuda_contractions;
mod depth;
mod export;
mod extend;
mod files;
mod finite;
mod float_mode;
mod fusion;
mod gradients;
#[cfg(feature = "hub")]
mod hub;
mod module;
mod names;
mod nn;
mod object;
mod precision;
#[cfg(target_os = "linux")]
mod process;
mod profile;
mod quantize;
mod tfx;
mod tune;

use tenfuse::{CompileOptions, Graph};

const ENCODER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/encoder.tfir");

/// Parses a graph from the lines after the version.
fn graph(text: &str) -> Graph {
    let parsed = tenfuse_ir::text::parse(&format!("tfir 1\n{text}"), "test.tfir", &mut |_| None);
    parsed.unwrap_or_else(|error| panic!("{error}"))
}

fn cpu() -> CompileOptions {
    CompileOptions::new().target("cpu")
}
