//! The types of a graph's inputs, and the symbols that their dimension names become.

use rustc_hash::FxHashSet;
use tenfuse_ir::{DType, Graph, Port, Result, Size, Tensor, TensorType, bail, ensure, limits};

use crate::proto::{self, Dimension, ValueInfo};
use crate::tensor;

/// What writers put for a size that has no name. Two such sizes need not be equal.
const PLACEHOLDERS: [&str; 9] = ["", "?", "-1", "*", "none", "null", "n/a", "unk", "unknown"];

/// An input as the model declares it.
pub(crate) struct Input {
    pub port: Port,
    pub default: Option<Tensor>,
    /// Whether it has ONNX's optional type.
    pub is_optional: bool,
    /// Whether it declares no sizes, and so takes any shape.
    pub is_loose: bool,
}

/// The dimension names of all the inputs.
struct Dimensions<'a> {
    names: FxHashSet<&'a str>,
    invented: FxHashSet<String>,
}

impl<'a> Dimensions<'a> {
    fn of(inputs: &[&'a ValueInfo]) -> Self {
        let shapes = inputs.iter().filter_map(|input| declared_shape(input));
        Self { names: shapes.flatten().filter_map(name).collect(), invented: FxHashSet::default() }
    }

    /// The type that is declared.
    fn type_of(&mut self, value: &ValueInfo) -> Result<TensorType> {
        let Some(declared) = tensor_type(value) else {
            bail!(Unsupported, "it is not declared as a tensor")
        };
        let dtype = tensor::dtype(declared.elem_type.into())?;
        let Some(shape) = declared_shape(value) else {
            return Ok(any_shape(dtype));
        };
        limits::check_axes(shape.len())?;
        let sizes = shape.iter().enumerate();
        Ok(TensorType::new(dtype, sizes.map(|(axis, size)| self.size(size, &value.name, axis))))
    }

    fn size(&mut self, dimension: &Dimension, input: &str, axis: usize) -> Size {
        match (dimension.dim_value, name(dimension)) {
            (Some(size @ 0..), _) => size.into(),
            (_, Some(name)) => self.expression(name).unwrap_or_else(|| Size::symbol(name)),
            _ => {
                let mut name = format!("{input}_{axis}");
                while self.names.contains(name.as_str()) || !self.invented.insert(name.clone()) {
                    name.push('_');
                }
                Size::symbol(&name)
            }
        }
    }

    /// A name as a sum of products of other names. One with a number in it stays opaque, because
    /// exporters write `past_sequence_length + 1` for a size that callers are free to choose.
    fn expression(&self, name: &str) -> Option<Size> {
        let factor = |text: &str| self.names.get(text.trim()).map(|name| Size::symbol(name));
        let term = |text: &str| text.split('*').map(factor).product::<Option<Size>>();
        name.split('+').map(term).sum()
    }
}

/// The inputs as the model declares them. A default stands in for a declaration that is missing.
pub(crate) fn declared_inputs<'a>(
    inputs: &[&ValueInfo],
    default: impl Fn(&str) -> Option<&'a Tensor>,
) -> Result<Vec<Input>> {
    let mut dimensions = Dimensions::of(inputs);
    let declare = |input: &ValueInfo| {
        let (name, default) = (&input.name, default(&input.name).cloned());
        let is_loose = declared_shape(input).is_none_or(<[_]>::is_empty);
        let ty = match default.as_ref().map(Tensor::ty) {
            Some(own) if declared_shape(input).is_none() => own,
            _ => dimensions.type_of(input).map_err(|e| e.at(format_args!("input '{name}'")))?,
        };
        if let Some(own) = default.as_ref().map(Tensor::ty) {
            let fits = own.dtype == ty.dtype && own.rank() == ty.rank();
            ensure!(fits, Model, "input '{name}' is {ty}, but its initializer is {own}");
        }
        let is_optional = input.ty.as_ref().is_some_and(|ty| ty.optional_type.is_some());
        Ok(Input { port: Port::new(name, ty), default, is_optional, is_loose })
    };
    inputs.iter().copied().map(declare).collect()
}

pub(crate) fn any_shape(dtype: DType) -> TensorType {
    TensorType::new(dtype, [Size::symbol(Graph::ANY_RANK)])
}

/// An output as the model declares it.
pub(crate) fn declared_output(output: &ValueInfo) -> Result<Port> {
    let (name, ty) = (&output.name, Dimensions::of(&[output]).type_of(output));
    Ok(Port::new(name, ty.map_err(|error| error.at(format_args!("output '{name}'")))?))
}

/// The type of a tensor, or of the tensor in an optional.
pub(crate) fn tensor_type(value: &ValueInfo) -> Option<&proto::TensorType> {
    let ty = value.ty.as_ref()?;
    let inner = ty.optional_type.as_ref().and_then(|optional| optional.elem_type.as_deref());
    inner.unwrap_or(ty).tensor_type.as_ref()
}

pub(crate) fn declared_shape(value: &ValueInfo) -> Option<&[Dimension]> {
    Some(&tensor_type(value)?.shape.as_ref()?.dim)
}

fn name(dimension: &Dimension) -> Option<&str> {
    let name = dimension.dim_param.trim();
    let fixed = dimension.dim_value.is_some_and(|size| size >= 0);
    let is_placeholder = PLACEHOLDERS.iter().any(|word| word.eq_ignore_ascii_case(name));
    (!fixed && !is_placeholder).then_some(name)
}
