//! The types of a graph's inputs, and the symbols that their dimension names become.

use rustc_hash::FxHashSet;
use tenfuse_ir::{Port, Result, Size, Tensor, TensorType, bail, limits};

use crate::proto::{Dimension, ValueInfo};
use crate::tensor;

/// What writers put for a size that has no name. Two such sizes need not be equal.
const PLACEHOLDERS: [&str; 9] = ["", "?", "-1", "*", "none", "null", "n/a", "unk", "unknown"];

/// The dimension names of all the inputs.
pub(crate) struct Dimensions<'a> {
    names: FxHashSet<&'a str>,
    invented: FxHashSet<String>,
}

impl<'a> Dimensions<'a> {
    pub fn of(inputs: &[&'a ValueInfo]) -> Self {
        let shapes = inputs.iter().filter_map(|input| declared_shape(input));
        Self { names: shapes.flatten().filter_map(name).collect(), invented: FxHashSet::default() }
    }

    /// An input's type. Its default, if it has one, stands in for a missing declaration.
    pub fn type_of(&mut self, input: &ValueInfo, default: Option<&Tensor>) -> Result<TensorType> {
        let declared = input.ty.as_ref().and_then(|ty| ty.tensor_type.as_ref());
        match (declared, declared_shape(input), default) {
            (Some(declared), Some(shape), _) => {
                limits::check_axes(shape.len())?;
                let sizes = shape.iter().enumerate();
                let sizes = sizes.map(|(axis, dimension)| self.size(dimension, &input.name, axis));
                Ok(TensorType::new(tensor::dtype(declared.elem_type.into())?, sizes))
            }
            (_, _, Some(default)) => Ok(default.ty()),
            (Some(_), ..) => bail!(Unsupported, "its rank is not declared"),
            (None, ..) => bail!(Unsupported, "it is not declared as a tensor"),
        }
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

/// An output as the model declares it. The one size `...` stands for a shape that it leaves out.
pub(crate) fn declared_output(output: &ValueInfo) -> Result<Port> {
    let Some(declared) = output.ty.as_ref().and_then(|ty| ty.tensor_type.as_ref()) else {
        bail!(Unsupported, "output '{}' is not declared as a tensor", output.name)
    };
    let ty = match declared_shape(output) {
        Some(_) => Dimensions::of(&[output]).type_of(output, None)?,
        None => TensorType::new(tensor::dtype(declared.elem_type.into())?, [Size::symbol("...")]),
    };
    Ok(Port::new(&output.name, ty))
}

pub(crate) fn declared_shape(input: &ValueInfo) -> Option<&[Dimension]> {
    Some(&input.ty.as_ref()?.tensor_type.as_ref()?.shape.as_ref()?.dim)
}

fn name(dimension: &Dimension) -> Option<&str> {
    let name = dimension.dim_param.trim();
    let fixed = dimension.dim_value.is_some_and(|size| size >= 0);
    let is_placeholder = PLACEHOLDERS.iter().any(|word| word.eq_ignore_ascii_case(name));
    (!fixed && !is_placeholder).then_some(name)
}
