//! The part of PyTorch's export schema that the importer reads.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tenfuse_ir::{DType, Result, bail, error};

/// The major version that this reads. A later minor one only adds fields and kinds.
pub const MAJOR: u64 = 8;

pub fn parse<T: DeserializeOwned>(json: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(json).map_err(|cause| match cause.to_string() {
        cause if cause.starts_with("unknown variant") => {
            let kind = cause.split(',').next().unwrap_or_default();
            error!(Unsupported, "{what} has an {kind}; update tenfuse, or export without it")
        }
        cause => error!(Model, "{what} is damaged ({cause}); export or copy it again"),
    })
}

#[derive(Deserialize)]
pub struct Versioned {
    pub schema_version: Version,
}

#[derive(Deserialize)]
pub struct Version {
    pub major: u64,
    pub minor: u64,
}

#[derive(Deserialize)]
pub struct Program {
    pub graph_module: Module,
    #[serde(default)]
    pub range_constraints: BTreeMap<String, Range>,
    #[serde(default)]
    pub guards_code: Vec<String>,
}

#[derive(Deserialize)]
pub struct Range {
    pub min_val: Option<i64>,
    pub max_val: Option<i64>,
}

#[derive(Deserialize)]
pub struct Module {
    pub graph: Graph,
    pub signature: Signature,
    #[serde(default)]
    pub module_call_graph: Vec<ModuleCall>,
}

#[derive(Deserialize)]
pub struct ModuleCall {
    pub signature: Option<CallSignature>,
}

#[derive(Deserialize)]
pub struct CallSignature {
    pub in_spec: Option<String>,
    pub out_spec: String,
    pub forward_arg_names: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub struct Signature {
    pub input_specs: Vec<InputSpec>,
    pub output_specs: Vec<OutputSpec>,
}

/// What the graph's input at the same position is.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputSpec {
    UserInput {},
    ConstantInput {},
    Parameter { parameter_name: String },
    Buffer { buffer_name: String },
    TensorConstant { tensor_constant_name: String },
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputSpec {
    UserOutput {},
    LossOutput {},
    BufferMutation { buffer_name: String },
    ParameterMutation { parameter_name: String },
    UserInputMutation { user_input_name: String },
}

#[derive(Deserialize)]
pub struct Graph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Node>,
    pub tensor_values: FxHashMap<String, TensorMeta>,
}

#[derive(Deserialize)]
pub struct Node {
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    #[serde(default)]
    pub metadata: Metadata,
    pub name: Option<String>,
}

#[derive(Default, Deserialize)]
pub struct Metadata {
    /// Entries of the form `key,path,class`, from the outermost module in, with `;` between them.
    pub nn_module_stack: Option<String>,
}

#[derive(Deserialize)]
pub struct NamedArgument {
    pub name: String,
    pub arg: Argument,
}

#[derive(Deserialize)]
pub struct Named {
    pub name: String,
}

#[derive(Deserialize)]
pub struct Subgraph {
    pub graph: Graph,
}

/// JSON has no infinity or NaN, so those are text.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Float {
    Finite(f64),
    Spelled(String),
}

/// The lists and the symbolic kinds hold these too, so one type serves every level.
#[derive(Deserialize)]
pub enum Argument {
    #[serde(rename = "as_none")]
    None(IgnoredAny),
    #[serde(rename = "as_tensor")]
    Tensor(Named),
    #[serde(rename = "as_tensors")]
    Tensors(Vec<Named>),
    #[serde(rename = "as_name")]
    Name(String),
    #[serde(rename = "as_int")]
    Int(i64),
    #[serde(rename = "as_ints")]
    Ints(Vec<i64>),
    #[serde(rename = "as_float")]
    Float(Float),
    #[serde(rename = "as_floats")]
    Floats(Vec<Float>),
    #[serde(rename = "as_bool")]
    Bool(bool),
    #[serde(rename = "as_bools")]
    Bools(Vec<bool>),
    #[serde(rename = "as_string")]
    Text(String),
    #[serde(rename = "as_scalar_type")]
    Type(IgnoredAny),
    #[serde(rename = "as_sym_int", alias = "as_sym_float", alias = "as_sym_bool")]
    #[serde(alias = "as_optional_tensor")]
    One(Box<Argument>),
    #[serde(rename = "as_sym_ints", alias = "as_sym_floats", alias = "as_sym_bools")]
    #[serde(alias = "as_optional_tensors")]
    List(Vec<Argument>),
    #[serde(rename = "as_graph")]
    Graph(Box<Subgraph>),
    /// A kind that no operator here reads.
    #[serde(rename = "as_device", alias = "as_layout", alias = "as_memory_format")]
    #[serde(alias = "as_strings", alias = "as_custom_obj", alias = "as_operator")]
    #[serde(alias = "as_complex", alias = "as_nested_tensors", alias = "as_int_lists")]
    #[serde(alias = "as_float_lists", alias = "as_string_to_argument")]
    Other(IgnoredAny),
}

impl Argument {
    /// The name of each value in it, or `None` where it holds something else.
    pub fn names(&self) -> Vec<Option<&str>> {
        match self {
            Self::Tensor(Named { name }) | Self::Name(name) => vec![Some(name)],
            Self::Tensors(all) => all.iter().map(|named| Some(&*named.name)).collect(),
            Self::One(inner) => inner.names(),
            Self::List(all) => all.iter().flat_map(Self::names).collect(),
            _ => vec![None],
        }
    }
}

#[derive(Deserialize)]
pub struct TensorMeta {
    pub dtype: i64,
    pub sizes: Vec<SymInt>,
    pub strides: Vec<SymInt>,
    pub storage_offset: SymInt,
    pub layout: i64,
    #[serde(default)]
    pub requires_grad: bool,
}

#[derive(Deserialize)]
pub enum SymInt {
    #[serde(rename = "as_int")]
    Int(i64),
    #[serde(rename = "as_expr")]
    Expression { expr_str: String },
}

impl TensorMeta {
    pub fn dtype(&self) -> Result<DType> {
        const STRIDED: i64 = 7;
        if self.layout != STRIDED {
            bail!(Unsupported, "sparse tensors are not supported");
        }
        dtype(self.dtype)
    }

    /// Whether it is complex. The graph then holds its parts, along a further last axis.
    pub fn is_complex(&self) -> bool {
        (9..=11).contains(&self.dtype)
    }
}

/// The type with this number in `ScalarType`, or that of its parts.
pub fn dtype(code: i64) -> Result<DType> {
    Ok(match code {
        1 => DType::U8,
        2 => DType::I8,
        3 => DType::I16,
        4 => DType::I32,
        5 => DType::I64,
        6 | 9 => DType::F16,
        7 | 10 => DType::F32,
        8 | 11 => DType::F64,
        12 => DType::Bool,
        13 => DType::BF16,
        28 => DType::U16,
        34 => DType::U32,
        35 => DType::U64,

        29..=33 => bail!(Unsupported, "8-bit floats are not supported"),
        _ => bail!(Unsupported, "the element type {code} is not supported"),
    })
}

/// Where the weights or the constants lie in an archive.
#[derive(Deserialize)]
pub struct Payloads {
    pub config: BTreeMap<String, Payload>,
}

#[derive(Deserialize)]
pub struct Payload {
    pub path_name: String,
    #[serde(default)]
    pub is_param: bool,
    pub use_pickle: bool,
    pub tensor_meta: Option<TensorMeta>,
}
