//! Making, rearranging and indexing tensors.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};
use tenfuse::ops::{
    self, Axes, Index, InterpolateOptions, Interpolation, PadMode, Resize, ScatterReduction,
};
use tenfuse::{DType, Error, ErrorKind, Result, Size, Var};

use crate::nn::arguments::{Argument, Value, arguments, word};
use crate::nn::table::table;

table! {
    zeros(shape: &Vec<Size>, dtype: DType) -> Var;
    ones(shape: &Vec<Size>, dtype: DType) -> Var;
    full(shape: &Vec<Size>, value: Var) -> Var;
    zeros_like(x: Var) -> Var;
    ones_like(x: Var) -> Var;
    full_like(x: Var, value: Var) -> Var;
    arange(start: Size, end: Size, step: i64) -> Var;
    linspace(start: Var, end: Var, steps: Size, dtype: DType) -> Var;
    eye(n: Size, dtype: DType) -> Var;
    one_hot(indices: Var, num_classes: Size) -> Var;
    tril(x: Var, diagonal: Size) -> Var;
    triu(x: Var, diagonal: Size) -> Var;
    shape_of(x: Var) -> Var;
    // Reading a tensor as a shape is the whole operation.
    to_sizes(x: Vec<Size>) -> Vec<Size> => x;

    reshape(x: Var, shape: &Vec<Size>) -> Var;
    flatten(x: Var, start_dim: i64, end_dim: i64) -> Var;
    unflatten(x: Var, dim: i64, sizes: &Vec<Size>) -> Var;
    unsqueeze(x: Var, dim: i64) -> Var;
    squeeze(x: Var, dim: Axes) -> Var;
    permute(x: Var, dims: &Vec<i64>) -> Var;
    transpose(x: Var, dim0: i64, dim1: i64) -> Var;
    broadcast_to(x: Var, shape: &Vec<Size>) -> Var;
    expand(x: Var, shape: &Vec<Size>) -> Var;
    tile(x: Var, repeats: &Vec<Size>) -> Var;
    repeat_interleave(x: Var, repeats: Size, dim: i64) -> Var;
    flip(x: Var, dims: Axes) -> Var;
    roll(x: Var, shift: Size, dim: i64) -> Var;
    concat(tensors: &Vec<Var>, dim: i64) -> Var;
    stack(tensors: &Vec<Var>, dim: i64) -> Var;
    narrow(x: Var, dim: i64, start: Size, length: Size) -> Var;
    split(x: Var, sizes: &Vec<Size>, dim: i64) -> Vec<Var>;
    chunk(x: Var, chunks: usize, dim: i64) -> Vec<Var>;

    index(x: Var, index: &Vec<Index>) -> Var;
    index_put(x: Var, index: &Vec<Index>, values: Var, accumulate: bool) -> Var;
    index_select(x: Var, dim: i64, index: Var) -> Var;
    gather(x: Var, dim: i64, index: Var) -> Var;
    scatter(x: Var, dim: i64, index: Var, src: Var) -> Var;
    scatter_add(x: Var, dim: i64, index: Var, src: Var) -> Var;
    scatter_reduce(
        x: Var, dim: i64, index: Var, src: Var, reduce: ScatterReduction, include_self: bool
    ) -> Var;
    nonzero(x: Var) -> Var;
    masked_select(x: Var, mask: Var) -> Var;

    pad(x: Var, pad: &Vec<Size>, mode: PadMode, value: f64) -> Var
        => ops::pad(x, pad, with_constant(mode, value));
    interpolate(
        x: Var, size: Option<Vec<Size>>, scale_factor: Option<Vec<f64>>;
        options: InterpolateOptions { mode: Interpolation, align_corners: bool, antialias: bool }
    ) -> Var => ops::interpolate(x, &resize(size, scale_factor)?, &options);
}

arguments! {
    ScatterReduction: "str" = |value| word(value, &[
        ("sum", ScatterReduction::Sum),
        ("prod", ScatterReduction::Prod),
        ("mean", ScatterReduction::Mean),
        ("amax", ScatterReduction::Max),
        ("amin", ScatterReduction::Min),
    ]);
    PadMode: "str" = |value| word(value, &[
        ("constant", PadMode::Constant(0.0)),
        ("reflect", PadMode::Reflect),
        ("replicate", PadMode::Replicate),
        ("circular", PadMode::Circular),
    ]);
    Interpolation: "str" = |value| word(value, &[
        ("nearest", Interpolation::Nearest),
        ("nearest-exact", Interpolation::NearestExact),
        ("linear", Interpolation::Linear),
        ("bilinear", Interpolation::Linear),
        ("trilinear", Interpolation::Linear),
        ("bicubic", Interpolation::Cubic),
    ]);
}

/// An entry of what the package's `subscript` gives: a slice is a list of three, and an ellipsis is
/// a string.
impl Argument for Index {
    fn annotation() -> String {
        "object".into()
    }

    fn list_annotation() -> String {
        "list[object]".into()
    }

    fn read(value: Value) -> Result<Self> {
        let value = value.lowered()?;
        if let Some(tensor) = value.tensor() {
            return Ok(Self::Tensor(tensor));
        }
        if value.object.is_instance_of::<PyList>() {
            let parts: Option<[Value; 3]> = value.elements().try_into().ok();
            let [start, end, step] = parts.expect("a slice has three parts");
            let (start, end) = (Argument::read(start)?, Argument::read(end)?);
            return Ok(Self::Slice(start, end, Option::read(step)?.unwrap_or(1)));
        }
        if value.object.is_instance_of::<PyString>() {
            return Ok(Self::Ellipsis);
        }
        Ok(Option::read(value)?.map_or(Self::NewAxis, Self::At))
    }
}

fn with_constant(mode: PadMode, value: f64) -> PadMode {
    if matches!(mode, PadMode::Constant(_)) { PadMode::Constant(value) } else { mode }
}

fn resize(size: Option<Vec<Size>>, scale_factor: Option<Vec<f64>>) -> Result<Resize> {
    match (size, scale_factor) {
        (Some(sizes), None) => Ok(Resize::To(sizes)),
        (None, Some(factors)) => Ok(Resize::By(factors)),
        _ => Err(Error::new(ErrorKind::Input, "it takes one of size and scale_factor")),
    }
}
