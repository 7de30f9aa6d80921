//! Inputs, weights and constants, and the ways to give their elements.

use std::f64::consts::TAU;

use super::arguments::Arguments;
use super::expression::{Expr, Form};
use super::print::external_name;
use super::syntax::Definition;
use super::{Fault, Parsed, VERSION};
use crate::graph::Lineage;
use crate::limits::GENERATED_BYTES;
use crate::{Builder, DType, Op, Scalar, SplitMix, Tensor, TensorType, Value, error};

/// Where the tensors come from whose elements the text does not list.
pub(super) struct Supply<'a> {
    weights: &'a mut dyn FnMut(&str) -> Option<Tensor>,
    /// The function that is being read, unless that is the outermost graph.
    pub function: Option<String>,
    /// The version of the text.
    pub version: u32,
    generated_bytes: u64,
}

impl<'a> Supply<'a> {
    pub fn new(weights: &'a mut dyn FnMut(&str) -> Option<Tensor>) -> Self {
        Self { weights, function: None, version: VERSION, generated_bytes: 0 }
    }
}

pub(super) fn declare(
    b: &mut Builder,
    definition: &Definition,
    arguments: &mut Arguments,
    ty: &TensorType,
    supply: &mut Supply,
) -> Parsed<Value> {
    let renamed = if definition.op == "constant" { None } else { arguments.keyed("name") };
    let name = renamed.map_or_else(|| Ok(definition.name.clone()), Expr::text)?;
    let located = Fault::at(&arguments.span);
    let contents = match definition.op {
        "input" => match arguments.optional("data") {
            Some(contents) => contents,
            None => return b.input(&name, ty.clone(), None).map_err(located),
        },
        _ => arguments.required("data")?,
    };
    let own_shape = if definition.op == "input" { arguments.keyed("shape") } else { None };
    let shape = match own_shape {
        Some(shape) => shape.each(Expr::count)?,
        None => ty.static_shape().ok_or_else(|| {
            Fault::new(&contents.span, format!("data needs a fixed shape, not {ty}"))
        })?,
    };
    let tensor = if contents.is_word("external") {
        external(contents, &definition.name, supply, TensorType::new(ty.dtype, shape))?
    } else {
        tensor(contents, ty.dtype, &shape, supply)?
    };
    match definition.op {
        "input" => b.input_with(&name, ty.clone(), Some(tensor), lineage(arguments, supply)?),
        "weight" => {
            let trainable = arguments.keyed("trainable").map_or(Ok(true), Expr::flag)?;
            b.add(Op::weight_with(name, tensor, trainable, lineage(arguments, supply)?), &[])
        }
        _ => b.add(Op::Constant(tensor), &[]),
    }
    .map_err(located)
}

fn lineage(arguments: &mut Arguments, supply: &Supply) -> Parsed<Lineage> {
    let (buffer, sources) = (arguments.keyed("buffer"), arguments.keyed("folded_from"));
    if let (1, Some(argument)) = (supply.version, buffer.or(sources)) {
        return Err(Fault::new(&argument.span, "this needs `tfir 2` on the first line"));
    }
    let sources = sources.map_or(Ok(Vec::new()), |list| list.each(Expr::text))?;
    Ok(Lineage::new(buffer.map_or(Ok(false), Expr::flag)?, sources))
}

fn external(contents: &Expr, name: &str, supply: &mut Supply, ty: TensorType) -> Parsed<Tensor> {
    let complaint = match (supply.weights)(&external_name(supply.function.as_deref(), name)) {
        Some(tensor) if tensor.ty() == ty => return Ok(tensor),
        Some(tensor) => format!("the external tensor '{name}' is {}, not {ty}", tensor.ty()),
        None => format!("the file of weights is missing, or has no tensor '{name}'"),
    };
    Err(Fault::new(&contents.span, complaint))
}

fn tensor(contents: &Expr, dtype: DType, shape: &[usize], supply: &mut Supply) -> Parsed<Tensor> {
    let located = Fault::at(&contents.span);
    let bytes = Tensor::bytes_needed(dtype, shape).map_err(&located)?;
    let count = bytes / dtype.bytes();
    let mut generated = |element: &mut dyn FnMut() -> Scalar| {
        // A single element is how any scalar is printed.
        supply.generated_bytes += if count > 1 { bytes as u64 } else { 0 };
        if supply.generated_bytes > GENERATED_BYTES {
            return Err(located(error!(
                Unsupported,
                "the text generates over the limit of {GENERATED_BYTES} bytes of tensors; \
                 broadcast a smaller one, or make it `external`"
            )));
        }
        Tensor::from_scalars(dtype, shape, (0..count).map(|_| element())).map_err(&located)
    };
    match &contents.form {
        Form::List(_) => {
            let elements = contents.each(|element| element.scalar(dtype))?;
            if elements.len() != count {
                return Err(
                    contents.expected(format_args!("{count} elements, not {}", elements.len()))
                );
            }
            Tensor::from_scalars(dtype, shape, elements).map_err(&located)
        }
        Form::Call(distribution, parameters) => match (*distribution, &parameters[..]) {
            ("normal", [seed, deviation]) if dtype.is_float() => {
                let (mut random, deviation) = (SplitMix(seed.count()? as u64), deviation.real()?);
                generated(&mut || Scalar::from_f64(dtype, deviation * normal(&mut random)))
            }
            ("uniform", [seed, low, high]) if dtype.is_float() => {
                let (mut random, low, high) =
                    (SplitMix(seed.count()? as u64), low.real()?, high.real()?);
                generated(&mut || Scalar::from_f64(dtype, low + (high - low) * random.unit()))
            }
            _ => {
                Err(contents.expected("normal(seed, std) or uniform(seed, low, high), for floats"))
            }
        },
        _ => {
            let fill = contents.scalar(dtype)?;
            generated(&mut || fill)
        }
    }
}

/// By the Box-Muller transform. The numbers that a seed gives are part of the format, so they come
/// from `libm`, and not from a platform that is free to change them.
fn normal(random: &mut SplitMix) -> f64 {
    let radius = (-2.0 * libm::log(1.0 - random.unit())).sqrt();
    radius * libm::cos(TAU * random.unit())
}
