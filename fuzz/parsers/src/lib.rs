//! Coverage-guided fuzzing of everything that tenfuse reads: `cargo xtask fuzz-parsers`.
//!
//! Any input may be refused. None may panic, hang or take the memory, and what is accepted must be
//! sound. The working folder holds the seeds and the scratch files.

pub mod archive;
pub mod aten;
mod container;
pub mod mutate;
pub mod seeds;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::RefCell;
use std::collections::HashMap;

use tenfuse::files::{read_tensor, read_tensors};
use tenfuse::{ErrorKind, Graph, Result, TrainOptions, Trainer, optim};
use tenfuse_ir::text;

/// The kinds of tensor file, one of which an input's first byte picks. The last is a checkpoint.
const EXTENSIONS: [&str; 5] = ["npy", "pb", "npz", "safetensors", "checkpoint.safetensors"];

/// What feeds bytes to the parser of this name.
pub fn parser(name: &str) -> Option<fn(&[u8])> {
    Some(match name {
        "onnx" => onnx,
        "pt2" => pt2,
        "text" => text,
        "tfx" => tfx,
        "tensors" => tensors,
        _ => return None,
    })
}

/// Gives what was read. A refusal must blame the input.
fn accepted<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| assert!(error.kind() != ErrorKind::Internal, "{error}")).ok()
}

fn verify(graph: &Graph) {
    if !graph.is_deferred() {
        graph.verify().expect("an accepted graph is well typed");
    }
}

fn onnx(data: &[u8]) {
    accepted(tenfuse_onnx::Metadata::from_bytes(data.to_vec()));
    accepted(tenfuse::load_onnx_bytes(data.to_vec())).inspect(verify);
}

/// An input is a bare graph if it starts as JSON, and otherwise an archive or its entries.
fn pt2(data: &[u8]) {
    if data.starts_with(b"{") {
        let graph = accepted(tenfuse_torch::from_graph(&String::from_utf8_lossy(data), Vec::new()));
        graph.and_then(Result::ok).inspect(verify);
    } else {
        accepted(tenfuse_torch::from_archive(archive::seal(data).into())).inspect(verify);
    }
}

fn text(data: &[u8]) {
    let source = String::from_utf8_lossy(data);
    let Some(graph) = accepted(text::parse(&source, "fuzz", &mut |_| None)) else { return };
    verify(&graph);
    let readable = (format!("{graph:#}"), text::external_tensors(&graph));
    for (printed, tensors) in [readable, text::exact(&graph)] {
        let tensors: HashMap<_, _> = tensors.into_iter().collect();
        let again = text::parse(&printed, "printed", &mut |name| tensors.get(name).cloned());
        let again = again.unwrap_or_else(|error| panic!("what is printed must parse: {error}"));
        assert_eq!(again.to_string(), graph.to_string());
    }
}

fn tfx(data: &[u8]) {
    accepted(tenfuse::load_bytes(container::seal(data))).inspect(verify);
}

fn trainer() -> Trainer {
    let source = include_str!("../../../tenfuse/tests/models/line.tfir");
    let graph = text::parse(source, "line.tfir", &mut |_| None).expect("the fixture parses");
    let trainer = Trainer::new(&graph, "loss", optim::Adam::new(0.1), &TrainOptions::new());
    trainer.expect("the fixture trains")
}

fn tensors(data: &[u8]) {
    thread_local!(static TRAINER: RefCell<Trainer> = RefCell::new(trainer()));
    let Some((&kind, data)) = data.split_first() else { return };
    let extension = EXTENSIONS[usize::from(kind) % EXTENSIONS.len()];
    let path = format!("scratch-{}.{extension}", std::process::id());
    std::fs::write(&path, data).expect("the working folder is writable");
    accepted(match extension {
        "npy" | "pb" => read_tensor(&path).map(drop),
        "npz" | "safetensors" => read_tensors(&path).map(drop),
        _ => TRAINER.with_borrow_mut(|trainer| trainer.load_checkpoint(&path)),
    });
    std::fs::remove_file(&path).expect("the file was just written");
}

/// An allocator that has no large blocks to give, so that asking for one without a way to fail
/// aborts. libFuzzer's own limit on one allocation needs a sanitizer.
pub struct Capped;

const LARGEST_BLOCK: usize = 256 << 20;

// SAFETY: it is the system's allocator, but for failing more often, which any allocator may.
unsafe impl GlobalAlloc for Capped {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LARGEST_BLOCK {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise, and every block came from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}
