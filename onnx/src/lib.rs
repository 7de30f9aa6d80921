//! ONNX import and [export] for tenfuse.
//!
//! A model's file and its external data are mapped, and weights stay where they lie, so the time
//! to import depends on the number of nodes alone. Each operator has a line in a table, which reads its
//! attributes and calls the function in `tenfuse_ops` that computes it. What the model computes about shapes is then folded into symbolic sizes.
//!
//! This crate is internal: use `tenfuse`, which re-exports what is stable.

#![forbid(unsafe_code)]

mod bulk;
mod call;
mod control;
pub mod custom;
pub mod export;
mod external;
mod file;
mod fit;
mod fold;
mod function;
mod import;
mod inputs;
mod item;
mod keys;
mod lineage;
mod lists;
mod metadata;
mod model;
mod operator;
mod ops;
mod order;
mod phase;
pub mod proto;
mod ranked;
mod source;
mod sparse;
mod tensor;

use std::path::Path;

use bytes::Bytes;
use tenfuse_host::Hold;
use tenfuse_ir::{Graph, Result, Tensor};

use crate::custom::Operators;
use crate::external::ExternalData;
pub use crate::file::impostor;
use crate::file::in_file;
pub use crate::metadata::Metadata;

/// Imports the model in a file, which is mapped.
pub fn load(path: &Path) -> Result<Graph> {
    in_file(path, |bytes| from_file(bytes, path, Hold::Mapped, Operators::default()))
}

/// Imports the model whose file at `path` holds `bytes`. `hold` is for its external data.
pub fn from_file(bytes: Bytes, path: &Path, hold: Hold, operators: Operators) -> Result<Graph> {
    import(bytes, ExternalData::beside(path, hold), operators)
}

/// Imports a model that has no external data. Its weights are views of `bytes`.
pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Graph> {
    from_bytes_with(Bytes::from_owner(bytes), Operators::default())
}

/// As [`from_bytes`], with further operators.
pub fn from_bytes_with(bytes: Bytes, operators: Operators) -> Result<Graph> {
    import(bytes, ExternalData::none(), operators)
}

/// The files of external data that a model names, relative to its folder, which none leaves.
pub fn external_files(path: &Path) -> Result<Vec<String>> {
    in_file(path, |bytes| external::files(&file::decode_model(bytes)?))
}

/// Reads a file that holds one `TensorProto`, as the `.pb` files of ONNX test data do.
pub fn read_tensor(path: &Path) -> Result<Tensor> {
    in_file(path, |bytes| {
        let mut external = ExternalData::beside(path, Hold::Mapped);
        tensor::convert(&file::decode(bytes, "tensor")?, &mut external)?.copied()
    })
}

fn import(bytes: Bytes, external: ExternalData, operators: Operators) -> Result<Graph> {
    source::File { bytes, external, custom: operators }.import(&Default::default())
}
