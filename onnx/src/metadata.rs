//! What a model says about itself, none of which affects its results.

use std::collections::BTreeMap;
use std::path::Path;

use bytes::Bytes;
use prost::Message;
use tenfuse_ir::Result;

use crate::file::{self, in_file};

/// The shapes that are declared, by name. Each size has a number, a name and a denotation.
type Shapes = BTreeMap<String, Vec<(Option<i64>, String, String)>>;

/// A model's descriptive fields. Text that is not UTF-8 has replacement characters.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    /// The tool that wrote the model.
    pub producer_name: String,
    /// The model's namespace.
    pub domain: String,
    /// The model's own version.
    pub version: i64,
    /// The model's documentation.
    pub description: String,
    /// The name of the main graph.
    pub graph_name: String,
    /// The documentation of the main graph.
    pub graph_description: String,
    /// Whatever else the author recorded.
    pub properties: BTreeMap<String, String>,
    /// The shapes of the inputs, as they are written.
    pub input_shapes: Shapes,
    /// The inputs that have ONNX's optional type.
    pub optional_inputs: Vec<String>,
    /// The shapes of the outputs, as they are written.
    pub output_shapes: Shapes,
    /// The names of the outputs, as often as each is listed.
    pub output_names: Vec<String>,
}

impl Metadata {
    /// Reads the metadata of the model in a file.
    pub fn load(path: &Path) -> Result<Self> {
        in_file(path, Self::decode)
    }

    /// Reads the metadata of a model in memory.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        Self::decode(Bytes::from_owner(bytes))
    }

    fn decode(bytes: Bytes) -> Result<Self> {
        let model: Model = file::decode(bytes, "model")?;
        let graph = model.graph.unwrap_or_default();
        let text = |bytes: &Bytes| String::from_utf8_lossy(bytes).into_owned();
        let properties = model.metadata_props.iter();
        let shapes = |values: &[ValueInfo]| {
            let shape = |value: &ValueInfo| {
                let ty = value.ty.as_ref()?;
                let inner = ty.optional_type.as_ref().and_then(|it| it.elem_type.as_deref());
                let sizes = inner.unwrap_or(ty).tensor_type.as_ref()?.shape.as_ref()?.dim.iter();
                let sizes =
                    sizes.map(|it| (it.dim_value, text(&it.dim_param), text(&it.denotation)));
                Some((text(&value.name), sizes.collect()))
            };
            values.iter().filter_map(shape).collect()
        };
        let is_optional = |x: &&ValueInfo| x.ty.as_ref().is_some_and(|x| x.optional_type.is_some());
        Ok(Self {
            optional_inputs: graph
                .input
                .iter()
                .filter(is_optional)
                .map(|x| text(&x.name))
                .collect(),
            input_shapes: shapes(&graph.input),
            output_shapes: shapes(&graph.output),
            output_names: graph.output.iter().map(|output| text(&output.name)).collect(),
            producer_name: text(&model.producer_name),
            domain: text(&model.domain),
            version: model.model_version,
            description: text(&model.doc_string),
            graph_name: text(&graph.name),
            graph_description: text(&graph.doc_string),
            properties: properties.map(|entry| (text(&entry.key), text(&entry.value))).collect(),
        })
    }
}

#[derive(Clone, PartialEq, Message)]
struct Model {
    #[prost(bytes = "bytes", tag = "2")]
    producer_name: Bytes,
    #[prost(bytes = "bytes", tag = "4")]
    domain: Bytes,
    #[prost(int64, tag = "5")]
    model_version: i64,
    #[prost(bytes = "bytes", tag = "6")]
    doc_string: Bytes,
    #[prost(message, optional, tag = "7")]
    graph: Option<Graph>,
    #[prost(message, repeated, tag = "14")]
    metadata_props: Vec<Property>,
}

#[derive(Clone, PartialEq, Message)]
struct Graph {
    #[prost(bytes = "bytes", tag = "2")]
    name: Bytes,
    #[prost(bytes = "bytes", tag = "10")]
    doc_string: Bytes,
    #[prost(message, repeated, tag = "11")]
    input: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "12")]
    output: Vec<ValueInfo>,
}

#[derive(Clone, PartialEq, Message)]
struct ValueInfo {
    #[prost(bytes = "bytes", tag = "1")]
    name: Bytes,
    #[prost(message, optional, tag = "2")]
    ty: Option<Type>,
}

#[derive(Clone, PartialEq, Message)]
struct Type {
    #[prost(message, optional, tag = "1")]
    tensor_type: Option<TensorType>,
    #[prost(message, optional, boxed, tag = "9")]
    optional_type: Option<Box<OptionalType>>,
}

#[derive(Clone, PartialEq, Message)]
struct OptionalType {
    #[prost(message, optional, boxed, tag = "1")]
    elem_type: Option<Box<Type>>,
}

#[derive(Clone, PartialEq, Message)]
struct TensorType {
    #[prost(message, optional, tag = "2")]
    shape: Option<Shape>,
}

#[derive(Clone, PartialEq, Message)]
struct Shape {
    #[prost(message, repeated, tag = "1")]
    dim: Vec<Dimension>,
}

#[derive(Clone, PartialEq, Message)]
struct Dimension {
    #[prost(int64, optional, tag = "1")]
    dim_value: Option<i64>,
    #[prost(bytes = "bytes", tag = "2")]
    dim_param: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    denotation: Bytes,
}

#[derive(Clone, PartialEq, Message)]
struct Property {
    #[prost(bytes = "bytes", tag = "1")]
    key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    value: Bytes,
}
