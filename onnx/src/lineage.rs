//! Which initializers come from parameters, as PyTorch's default exporter records it.
//!
//! An initializer that the exporter left alone has its kind in its metadata. One that it computed
//! has the names of all the values that went into it, and the graph's signature gives the kinds of
//! those. The records are only hints, so one that cannot be read is passed over.

use bytes::Bytes;
use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::Lineage;
use tenfuse_ir::{Op, Tensor};

use crate::proto::{Entry, Model, ValueInfo};

pub(crate) const KIND: &str = "pkg.torch.export.graph_signature.InputSpec.kind";
pub(crate) const FOLDED_FROM: &str = "pkg.onnxscript.optimizer.folded_from";
const SIGNATURE: &str = "pkg.torch.export.ExportedProgram.graph_signature";

/// For each initializer, whether it comes from parameters, if that is known, and its lineage.
pub(crate) struct Lineages<'a>(FxHashMap<&'a str, (Option<bool>, Lineage)>);

impl<'a> Lineages<'a> {
    pub fn of(model: &'a Model) -> Self {
        let (records, mut traced) = (Records::of(model), FxHashMap::default());
        for initializer in model.graphs().into_iter().flat_map(|graph| graph.stored()) {
            traced.entry(initializer.name.as_str()).or_insert_with(|| {
                let (is_parameter, sources) = records.trace(&initializer.name);
                (is_parameter, Lineage::new(is_parameter == Some(false), sources))
            });
        }
        Self(traced)
    }

    pub fn get(&self, name: &str) -> Lineage {
        self.0.get(name).map(|(_, lineage)| lineage.clone()).unwrap_or_default()
    }

    /// The weight that a float initializer becomes.
    pub fn weight(&self, name: &str, tensor: Tensor) -> Op {
        let (is_parameter, lineage) = self.0.get(name).cloned().unwrap_or_default();
        // Exporters also store the numbers in formulas as initializers.
        let trainable = is_parameter.unwrap_or(!tensor.shape().is_empty());
        Op::weight_with(name, tensor, trainable, lineage)
    }
}

/// What a model records of its values.
#[derive(Default)]
struct Records<'a> {
    /// Whether each tensor of the original module is a parameter.
    kinds: FxHashMap<String, bool>,
    /// Whether `kinds` has them all.
    has_signature: bool,
    folded: FxHashMap<String, Vec<String>>,
    /// The weights and biases of layers. Fusing a batch norm into one erases its record.
    of_layers: FxHashSet<&'a str>,
}

impl<'a> Records<'a> {
    fn of(model: &'a Model) -> Self {
        let mut records = Self::default();
        for graph in model.graphs() {
            let described =
                graph.value_info.iter().filter_map(|x| ValueInfo::decode(x.clone()).ok());
            described.for_each(|value| records.note(&value));
            graph.input.iter().chain(&graph.output).for_each(|value| records.note(value));
            if let Some(signature) = property(&graph.metadata_props, SIGNATURE) {
                records.note_signature(&signature);
            }
            let layers = graph.node.iter().filter(|node| {
                matches!(node.op_type.as_str(), "Conv" | "ConvTranspose" | "Gemm" | "MatMul")
            });
            let operands = layers.flat_map(|node| node.input.iter().skip(1));
            records.of_layers.extend(operands.map(String::as_str));
        }
        records
    }

    fn note(&mut self, ValueInfo { name, metadata_props, .. }: &ValueInfo) {
        if let Some(is_parameter) = property(metadata_props, KIND).and_then(|x| is_parameter(&x)) {
            self.kinds.insert(name.clone(), is_parameter);
        }
        if let Some(names) = property(metadata_props, FOLDED_FROM) {
            self.folded.insert(name.clone(), quoted(&names));
        }
    }

    /// Its lines are like `p_fc_weight: PARAMETER target='fc.weight'`.
    fn note_signature(&mut self, signature: &str) {
        for line in signature.lines() {
            let parts = line.split_once(": ").and_then(|(_, rest)| rest.split_once(" target="));
            if let Some((kind, target)) = parts
                && let (Some(is_parameter), Some(name)) = (is_parameter(kind), quoted(target).pop())
            {
                self.kinds.insert(name, is_parameter);
                self.has_signature = true;
            }
        }
    }

    /// Whether an initializer comes from parameters, if that is known, and its earlier names.
    fn trace(&self, name: &str) -> (Option<bool>, Vec<&str>) {
        if let Some(&is_parameter) = self.kinds.get(name) {
            return (Some(is_parameter), Vec::new());
        }
        let Some(sources) = self.folded.get(name) else {
            // In a file that has its records, this is a constant from the spelling of an operator.
            let is_recorded = self.has_signature && !self.folded.is_empty();
            let is_constant = is_recorded && is_temporary(name) && !self.of_layers.contains(name);
            return (is_constant.then_some(false), Vec::new());
        };
        let of_kind = |kind: Option<bool>| -> Vec<&str> {
            let sources = sources.iter().map(String::as_str);
            sources.filter(|&source| self.kinds.get(source).copied() == kind).collect()
        };
        let (parameters, mut unknown) = (of_kind(Some(true)), of_kind(None));
        unknown.retain(|source| !self.has_signature && !is_temporary(source));
        match (parameters.is_empty(), unknown.is_empty()) {
            (false, _) => (Some(true), parameters),
            (true, false) => (None, unknown),
            (true, true) => (Some(false), of_kind(Some(false))),
        }
    }
}

fn property(entries: &[Bytes], key: &str) -> Option<String> {
    let mut entries = entries.iter().filter_map(|entry| Entry::decode(entry.clone()).ok());
    entries.find(|entry| entry.key == key).map(|entry| entry.value)
}

fn is_parameter(kind: &str) -> Option<bool> {
    match kind {
        "PARAMETER" => Some(true),
        "BUFFER" | "CONSTANT_TENSOR" => Some(false),
        _ => None,
    }
}

/// Whether a name is one that the exporter makes up, such as `val_12`.
fn is_temporary(name: &str) -> bool {
    name.strip_prefix("val_").is_some_and(|number| number.parse::<u64>().is_ok())
}

/// The strings in the `repr` of a Python list.
fn quoted(text: &str) -> Vec<String> {
    let (mut chars, mut strings) = (text.chars(), Vec::new());
    while let Some(quote) = chars.find(|c| matches!(c, '\'' | '"')) {
        let mut string = String::new();
        while let Some(c) = chars.next().filter(|&c| c != quote) {
            string.extend(if c == '\\' { chars.next() } else { Some(c) });
        }
        strings.push(string);
    }
    strings
}
