//! The `.tfx` format, which `docs/format.md` specifies.
//!
//! The manifest is spelled out here and not derived from a Rust type, so that no change to a type
//! can change the format.

mod container;
mod options;

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use serde_json::{Map, Value, json};
use tenfuse_ir::graph::{Binary, Extras, Precompiled};
use tenfuse_ir::{DType, Error, Graph, Result, Tensor, bail, error, limits, text};

use self::container::Contents;
pub use self::container::MAGIC;
use crate::files;
use crate::tune::records;

const PRODUCER: &str = concat!("tenfuse ", env!("CARGO_PKG_VERSION"));

/// Whether a file is named as a `.tfx` file, or starts as one.
pub fn is_file(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    let mut is_read = || File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    files::extension(path) == "tfx" || (path.is_file() && is_read() && start == MAGIC)
}

/// The sections of a graph's file.
pub(crate) fn contents(graph: &Graph, extras: &Extras) -> Result<Contents> {
    let mut contents = Contents::default();
    let mut manifest = json!({"producer": PRODUCER, "options": options::write(&extras.numerics)});
    if let Some(onnx) = &extras.onnx {
        manifest["graph"] = json!({"format": "onnx", "section": contents.plain(onnx.clone())});
    } else {
        graph.require_specialized()?;
        let (source, tensors) = text::exact(graph);
        // The text form has limits that a graph lacks. Parsing it back finds a breach now, and not
        // when someone opens the file.
        parse(&source, &tensors.iter().cloned().collect()).map_err(|error| {
            error!(Unsupported, "the graph cannot be saved, since its text is refused: {error}")
        })?;
        let section = contents.compressed(source.as_bytes())?;
        manifest["graph"] = json!({"format": "tfir", "section": section});
        let tensors = tensors.into_iter().map(|(name, tensor)| {
            let (dtype, shape) = (tensor.dtype().name(), tensor.shape().to_vec());
            (name, json!({"type": dtype, "shape": shape, "section": contents.tensor(tensor)}))
        });
        manifest["tensors"] = tensors.collect::<Map<_, _>>().into();
    }
    if let Some(precompiled) = &extras.precompiled {
        let programs = precompiled.binaries.iter().map(|Binary { source, code }| {
            let source = contents.compressed(source.as_bytes())?;
            Ok(json!({"source": source, "cubin": contents.compressed(code)?}))
        });
        let programs: Vec<Value> = programs.collect::<Result<_>>()?;
        manifest["cuda"] =
            json!({"arch": format!("sm_{}", precompiled.arch), "programs": programs});
    }
    if !extras.records.is_empty() {
        manifest["tuning"] = records::to_json(&extras.records);
    }
    contents.finish(manifest.to_string().as_bytes())
}

/// Opens a file, whose weights stay where they lie.
pub(crate) fn read(file: Bytes) -> Result<Graph> {
    let sections = Sections(container::open(&file)?);
    let manifest = sections.0.last().and_then(|json| serde_json::from_slice::<Value>(json).ok());
    let manifest = manifest.ok_or_else(|| error!(Model, "the file has no manifest"))?;
    let numerics = options::read(&manifest["options"])?;
    let (graph, onnx) = match manifest["graph"]["format"].as_str() {
        Some("tfir") => {
            let source = sections.text(&manifest["graph"]["section"]);
            let tensors =
                sections.tensors(&manifest["tensors"]).ok_or_else(|| invalid("tensors"))?;
            (parse(source.ok_or_else(|| invalid("graph"))?, &tensors)?, None)
        }
        Some("onnx") => {
            let onnx =
                sections.get(&manifest["graph"]["section"]).ok_or_else(|| invalid("graph"))?;
            (tenfuse_onnx::from_bytes(onnx.clone())?, Some(onnx.clone()))
        }
        Some(other) => bail!(Unsupported, "the graph has the format '{other}'; update tenfuse"),
        None => return Err(invalid("graph")),
    };
    // Kernels from another version are ignored, since it may launch the same source in another way,
    // or compile it with other options.
    let kernels = sections.kernels(&manifest["cuda"]).filter(|_| manifest["producer"] == PRODUCER);
    let records = records::from_json(&manifest["tuning"]).into();
    Ok(graph.with_extras(Extras { numerics, precompiled: kernels.map(Arc::new), onnx, records }))
}

fn parse(source: &str, tensors: &FxHashMap<String, Tensor>) -> Result<Graph> {
    text::parse(source, "graph", &mut |name| tensors.get(name).cloned())
}

fn invalid(key: &str) -> Error {
    error!(Model, "the manifest has no valid '{key}'")
}

/// What the parts of a manifest refer to.
struct Sections(Vec<Bytes>);

impl Sections {
    fn get(&self, number: &Value) -> Option<&Bytes> {
        self.0.get(count(number)?)
    }

    fn text(&self, number: &Value) -> Option<&str> {
        str::from_utf8(self.get(number)?).ok()
    }

    fn tensors(&self, listed: &Value) -> Option<FxHashMap<String, Tensor>> {
        let tensors = listed.as_object()?.iter().map(|(name, entry)| {
            let dtype = DType::from_name(entry["type"].as_str()?)?;
            let shape: Vec<_> =
                entry["shape"].as_array()?.iter().map(count).collect::<Option<_>>()?;
            let bytes = self.get(&entry["section"])?.clone();
            Some((name.clone(), Tensor::from_owner(dtype, &shape, bytes).ok()?))
        });
        tensors.collect()
    }

    fn kernels(&self, cuda: &Value) -> Option<Precompiled> {
        // Programs are copied, and a manifest could name the same sections any number of times, so
        // their total size is limited.
        let mut room = limits::TFX_BYTES;
        let programs = cuda["programs"].as_array()?.iter().map(|program| {
            let (source, cubin) = (self.text(&program["source"])?, self.get(&program["cubin"])?);
            room = room.checked_sub((source.len() + cubin.len()) as u64)?;
            Some(Binary { source: source.into(), code: cubin.to_vec() })
        });
        let arch = cuda["arch"].as_str()?.strip_prefix("sm_")?.parse().ok()?;
        Some(Precompiled { arch, binaries: programs.collect::<Option<_>>()? })
    }
}

fn count(number: &Value) -> Option<usize> {
    number.as_u64()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(change: impl FnOnce(&mut Value)) -> Result<Graph> {
        let mut contents = Contents::default();
        contents.compressed(b"tfir 1\n%w = weight external : u8[2]\noutput %w")?;
        contents.plain(Bytes::from_static(&[1, 2]));
        let mut manifest = json!({
            "producer": PRODUCER,
            "options": {},
            "graph": {"format": "tfir", "section": 0},
            "tensors": {"w": {"type": "u8", "shape": [2], "section": 1}},
            "cuda": {"arch": "sm_90", "programs": [{"source": 0, "cubin": 1}]},
        });
        change(&mut manifest);
        read(contents.finish(manifest.to_string().as_bytes())?.to_bytes()?.into())
    }

    #[test]
    fn only_what_cannot_change_results_is_passed_over() {
        let has_kernels =
            |graph: Result<Graph>| graph.unwrap().extras().unwrap().precompiled.is_some();
        assert!(has_kernels(open(|x| x["notes"] = json!(1))));
        assert!(!has_kernels(open(|x| x["producer"] = json!("tenfuse 99.0.0"))));
        assert!(!has_kernels(open(|x| x["cuda"]["arch"] = json!("future"))));
        for (place, value, words) in [
            ("/options", json!({"fast": true}), "option 'fast'"),
            ("/options", json!({"opt_level": "3"}), "option 'opt_level'"),
            ("/graph/format", json!("mlir"), "format 'mlir'"),
            ("/graph/section", json!(9), "'graph'"),
            ("/tensors/w/shape", json!([u64::MAX, 2]), "'tensors'"),
            ("/tensors/w/type", json!("i8"), "is i8[2], not u8[2]"),
            ("", json!([]), "'options'"),
        ] {
            let error = open(|x| *x.pointer_mut(place).unwrap() = value).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
