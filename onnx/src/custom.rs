//! Operators whose meaning the user gives.

use std::collections::BTreeMap;
use std::sync::Arc;

use tenfuse_ir::{Builder, Graph, Result, Tensor, TensorType, Value, bail, ensure};
use tenfuse_ops::inline::inline;

use crate::call::Call;
use crate::operator::is_standard;
use crate::proto::{self, Node};

/// The value of an attribute of an ONNX node.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attribute {
    /// An integer.
    Int(i64),
    /// A float.
    Float(f32),
    /// Text.
    String(String),
    /// A tensor.
    Tensor(Tensor),
    /// A list of integers.
    Ints(Vec<i64>),
    /// A list of floats.
    Floats(Vec<f32>),
    /// A list of texts.
    Strings(Vec<String>),
}

/// One use of such an operator.
pub struct Use {
    /// What to build its graph in. It knows the symbols in the operands' types.
    pub builder: Builder,
    /// The type of each operand that is not left out.
    pub operands: Vec<Option<TensorType>>,
    /// The attributes, by name.
    pub attributes: Vec<(String, Attribute)>,
}

/// Gives a graph with an input for each operand that is there, and an output for each result.
pub type Meaning = Arc<dyn Fn(Use) -> Result<Graph> + Send + Sync>;

/// Meanings by domain and name. They take the place of any that the importer or the model has.
#[derive(Clone, Default)]
pub struct Operators(BTreeMap<(String, String), Meaning>);

fn key(domain: &str, name: &str) -> (String, String) {
    (if is_standard(domain) { "" } else { domain }.into(), name.into())
}

impl Operators {
    /// Gives a meaning to `domain::Name`, or to `Name` in the standard domain.
    pub fn insert(&mut self, name: &str, meaning: Meaning) {
        let (domain, name) = name.rsplit_once("::").unwrap_or(("", name));
        self.0.insert(key(domain, name), meaning);
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn find(&self, node: &Node) -> Option<Meaning> {
        self.named(&node.domain, &node.op_type).cloned()
    }

    pub(crate) fn named(&self, domain: &str, name: &str) -> Option<&Meaning> {
        // Errors print `domain.Name`, so users copy that spelling.
        let dotted = || self.0.get(&key("", &format!("{domain}.{name}")));
        (!self.is_empty()).then(|| self.0.get(&key(domain, name)).or_else(dotted))?
    }
}

// The public options that hold these have always been so, and an import keeps no state in them.
impl std::panic::UnwindSafe for Operators {}
impl std::panic::RefUnwindSafe for Operators {}

impl std::fmt::Debug for Operators {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

/// Adds the nodes of one use, and gives its results. A weight of the meaning is named after the node.
pub(crate) fn import(b: &mut Builder, n: &mut Call, meaning: &Meaning) -> Result<Vec<Value>> {
    let operands: Vec<Option<Value>> = (0..n.operand_count()).map(|at| n.optional(at)).collect();
    let attributes =
        n.attribute_kinds().into_iter().map(|(name, kind)| Ok((name.into(), read(n, name, kind)?)));
    let attributes = attributes.collect::<Result<_>>()?;
    n.check_read()?;
    let types = operands.iter().map(|x| x.map(|x| b[x].ty.clone())).collect();
    let graph = meaning(Use { builder: b.function(), operands: types, attributes })?;
    let arguments: Vec<Value> = operands.into_iter().flatten().collect();
    let draws = graph.inputs().len() > arguments.len();
    ensure!(!draws, Unsupported, "the function of an operator cannot draw random numbers");
    let node = b.origin().sources()[0].name.clone();
    inline(b, &graph, &arguments, &|name| format!("{node}.{name}").into(), &mut |b, op| {
        b.add(op, &[])
    })
}

fn read(n: &mut Call, name: &str, kind: i32) -> Result<Attribute> {
    let texts = |all: Vec<&str>| all.into_iter().map(String::from).collect();
    let value = match kind {
        proto::Attribute::INT => n.int(name)?.map(Attribute::Int),
        proto::Attribute::FLOAT => n.optional_float(name)?.map(Attribute::Float),
        proto::Attribute::STRING => n.string(name)?.map(|text| Attribute::String(text.into())),
        proto::Attribute::TENSOR => n.tensor(name)?.map(Attribute::Tensor),
        proto::Attribute::INTS => n.ints(name)?.map(Attribute::Ints),
        proto::Attribute::FLOATS => n.floats(name)?.map(Attribute::Floats),
        proto::Attribute::STRINGS => n.strings(name)?.map(texts).map(Attribute::Strings),
        _ => None,
    };
    let Some(value) = value else {
        bail!(Unsupported, "the attribute '{name}' is not numbers, text or a tensor")
    };
    Ok(value)
}
