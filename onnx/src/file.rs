//! Decoding files, and saying what one is when it is not ONNX.

use std::path::Path;

use bytes::Bytes;
use prost::Message;
use tenfuse_host::{Hold, open_file};
use tenfuse_ir::limits::MESSAGE_DEPTH;
use tenfuse_ir::{Result, bail, ensure, error};

use crate::lists::NO_ROOM;
use crate::proto;

pub(crate) fn decode_model(bytes: Bytes) -> Result<proto::Model> {
    let model: proto::Model = decode(bytes, "model")?;
    ensure!(model.graph.is_some(), Model, "there is no graph: the file is incomplete or not ONNX");
    Ok(model)
}

/// Decodes a message, which is the ONNX `what` that the file should hold.
pub(crate) fn decode<M: Message + Default>(bytes: Bytes, what: &str) -> Result<M> {
    ensure!(!bytes.is_empty(), Model, "the file is empty");
    if let Some(impostor) = impostor(&bytes) {
        bail!(Model, "this is not an ONNX {what} but {impostor}");
    }
    // Fields are written in order, and the first of a model or a tensor is field 1 or 2.
    let (len, starts_well) = (bytes.len(), matches!(bytes[0] >> 3, 1 | 2));
    M::decode(bytes).map_err(|error| {
        if error.to_string().contains(NO_ROOM) {
            error!(Memory, "{NO_ROOM}")
        } else if error.to_string().contains("recursion limit") {
            error!(Unsupported, "protobuf messages nest deeper than the limit of {MESSAGE_DEPTH}")
        } else if starts_well && error.to_string().contains("buffer underflow") {
            error!(Model, "the file is truncated after {len} bytes; download or copy it again")
        } else {
            error!(Model, "this is not an ONNX {what}, or it is damaged or truncated ({error})")
        }
    })
}

/// Whether a file is the stand-in that Git leaves when it has not fetched a large file.
pub(crate) fn is_lfs_pointer(bytes: &[u8]) -> bool {
    bytes.len() < 1024 && bytes.starts_with(b"version https://git-lfs")
}

/// What a file is, if it is one of the things that are commonly mistaken for a model.
pub fn impostor(bytes: &[u8]) -> Option<&'static str> {
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii_start();
    let opens = |tag: &str| {
        text.get(..tag.len()).is_some_and(|start| start.eq_ignore_ascii_case(tag.as_bytes()))
    };
    Some(match bytes {
        _ if is_lfs_pointer(bytes) => "a Git LFS pointer; fetch the real file with `git lfs pull`",
        _ if ["<!doctype", "<html", "<head", "<!--"].into_iter().any(opens) => {
            "an HTML web page; download the raw file and not the page that shows it"
        }
        [b'P', b'K', 3, 4, ..] => "a zip archive, as PyTorch's files are; `load` opens a .pt2 file",
        [0x80, 2..=5, ..] => {
            "a Python pickle, as old PyTorch checkpoints are; export the model with \
             `torch.export.save(torch.export.export(model, inputs), path)` or `torch.onnx.export`"
        }
        [0x1f, 0x8b, ..] => "a gzip archive; unpack it first",
        [b'G', b'G', b'U', b'F', ..] => "a GGUF file",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            "a safetensors file, which holds weights but no graph"
        }
        _ if opens("{") && text.windows(12).take(4096).any(|key| key == b"\"weight_map\"") => {
            "an index of safetensors files, which hold weights but no graph"
        }
        _ => return None,
    })
}

/// Reads a mapped file, whose path any error names.
pub(crate) fn in_file<T>(path: &Path, read: impl FnOnce(Bytes) -> Result<T>) -> Result<T> {
    open_file(path, Hold::Mapped).and_then(read).map_err(|error| error.at(path.display()))
}
