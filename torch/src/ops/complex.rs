//! Operators on complex tensors, which hold their two parts along a further last axis.

use tenfuse_ops::complex::{self, Parts, joined};
use tenfuse_ops::fourier::{Divisor, Transform};

use super::prelude::*;

/// Those that move or sum elements, and so apply to each part alone.
const LINEAR: &[&str] = &[
    "_unsafe_view",
    "alias",
    "chunk",
    "clone",
    "constant_pad_nd",
    "contiguous",
    "cumsum",
    "detach",
    "diagonal",
    "empty",
    "empty_like",
    "empty_strided",
    "expand",
    "flatten",
    "flip",
    "gather",
    "index",
    "index_select",
    "lift_fresh_copy",
    "mean",
    "narrow",
    "neg",
    "new_zeros",
    "permute",
    "repeat",
    "reshape",
    "resolve_conj",
    "roll",
    "select",
    "slice",
    "split",
    "split_with_sizes",
    "squeeze",
    "sum",
    "t",
    "transpose",
    "unbind",
    "unflatten",
    "unsqueeze",
    "view",
    "zeros",
    "zeros_like",
];
/// The same, where a real operand has an imaginary part of 0.
const ADDITIVE: &[&str] = &[
    "_to_copy",
    "add",
    "cat",
    "convert_element_type",
    "copy",
    "select_scatter",
    "slice_scatter",
    "stack",
    "sub",
    "to",
    "type_as",
    "where",
];

/// The operators that have no real form.
pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "view_as_complex" => |_, n| n.x(),
        "view_as_real" => |b, n| operand(b, n, 0).and_then(|z| joined(b, z)),
        "imag" => |b, n| Ok(operand(b, n, 0)?[1]),
        "complex" => |b, n| {
            let parts = [n.x()?, n.tensor(1)?];
            joined(b, parts)
        },
        "polar" => |b, n| complex::polar(b, [n.x()?, n.tensor(1)?]).and_then(|z| joined(b, z)),
        "angle" => |b, n| {
            // A real -0 has the angle 0.
            let [x, y] = operand(b, n, 0)?;
            let x = if n.is_complex() { x } else { b.binary_with(Add, x, 0.0)? };
            complex::angle(b, [x, y])
        },
        "_conj" | "_conj_physical" | "conj_physical" => conjugate,
        "_fft_r2c" | "_fft_c2r" | "_fft_c2c" => transform,
        _ => return None,
    })
}

/// Imports a node with a complex operand or result. `real` is its operator's own importer.
pub(crate) fn import(b: &mut Builder, n: &mut Call, real: Import) -> Result {
    let result = match n.name {
        name if find(name).is_some() => return real(b, n),
        "conj" => return conjugate(b, n),
        "real" => return Ok(operand(b, n, 0)?[0]),
        "abs" => return operand(b, n, 0).and_then(|z| ops::pointwise::hypot(b, z)),
        "sgn" => operand(b, n, 0).and_then(|z| complex::direction(b, z))?,
        "exp" => {
            let [x, y] = operand(b, n, 0)?;
            let length = b.unary(UnaryOp::Exp, x)?;
            complex::polar(b, [length, y])?
        }
        "mul" | "div" => {
            let (z, w, op) =
                (operand(b, n, 0)?, operand(b, n, 1)?, if n.name == "mul" { Mul } else { Div });
            match (n.arg(1)?, op) {
                (Arg::Complex(_), Mul) => complex::product(b, z, w)?,
                (Arg::Complex(_), _) => {
                    complex::reciprocal(b, w).and_then(|w| complex::product(b, z, w))?
                }
                _ => [b.binary(op, z[0], w[0])?, b.binary(op, z[1], w[0])?],
            }
        }
        name if LINEAR.contains(&name) || ADDITIVE.contains(&name) => return by_parts(b, n, real),
        _ => bail!(Unsupported, "it is not supported for complex numbers"),
    };
    joined(b, result)
}

/// The parts of a tensor or a number, in the type of the result's parts.
fn operand(b: &mut Builder, n: &mut Call, position: usize) -> Result<Parts> {
    let (arg, dtype) = (n.arg(position)?, n.dtype()?);
    let [x, y] = [0, 1].map(|which| part(b, &arg, which, true)?.to(b, dtype));
    Ok([x?, y?])
}

fn part<'a>(b: &mut Builder, arg: &Arg<'a>, which: usize, is_value: bool) -> Result<Arg<'a>> {
    Ok(match arg {
        &Arg::Complex(z) => Arg::Tensor(complex::parts(b, z)?[which]),
        Arg::List(all) => {
            Arg::List(all.iter().map(|x| part(b, x, which, is_value)).collect::<Result<_>>()?)
        }
        _ if which == 0 || !is_value => arg.clone(),
        &Arg::Tensor(x) => {
            let ty = b[x].ty.clone();
            Arg::Tensor(zeros(b, ty.dtype, &ty.shape)?)
        }
        Arg::Int(_) | Arg::Bool(_) | Arg::Float(_) | Arg::Number(_) => Arg::Int(Size::ZERO),
        _ => arg.clone(),
    })
}

fn conjugate(b: &mut Builder, n: &mut Call) -> Result {
    if !n.is_complex() {
        return n.x();
    }
    let [x, y] = operand(b, n, 0)?;
    let y = b.unary(UnaryOp::Neg, y)?;
    joined(b, [x, y])
}

fn by_parts(b: &mut Builder, n: &mut Call, real: Import) -> Result {
    let (adds, mut each) = (ADDITIVE.contains(&n.name), Vec::new());
    for which in 0..1 + usize::from(n.gives_complex) {
        let mut own = n.restated(|name, arg| {
            let is_value = name == "value"
                || (adds && matches!(name, "self" | "a" | "other" | "src" | "tensors"));
            part(b, arg, which, is_value)
        })?;
        let only = real(b, &mut own)?;
        own.check_read()?;
        let results = own.results.unwrap_or_else(|| vec![Arg::Tensor(only)]);
        each.push(results.iter().map(|x| x.to(b, n.dtype()?)).collect::<Result<Vec<_>>>()?);
    }
    let [real, imaginary] = &each[..] else {
        ensure!(n.dtype()? != DType::Bool, Unsupported, "complex numbers cannot become bools");
        return n.give(each.remove(0));
    };
    n.give(
        real.iter().zip(imaginary).map(|(&x, &y)| joined(b, [x, y])).collect::<Result<Vec<_>>>()?,
    )
}

/// The last axis that is listed is the one whose spectrum is halved.
fn transform(b: &mut Builder, n: &mut Call) -> Result {
    let mut x = match n.arg(0)? {
        Arg::Complex(z) => z,
        _ => {
            let x = n.x()?;
            with_axis(b, x, rank(b, x))?
        }
    };
    let (mut axes, to_real) = (ops::axes(&n.ints("dim")?, rank(b, x) - 1)?, n.name == "_fft_c2r");
    let divisor = match n.int("normalization", 0)? {
        0 => || Divisor::One,
        1 => || Divisor::Root,
        _ => || Divisor::Length,
    };
    let halved = axes.last().copied().filter(|_| n.name != "_fft_c2c");
    let (is_halved, inverse) =
        (to_real | n.flag("onesided", false)?, to_real | !n.flag("forward", true)?);
    if !to_real {
        axes.reverse();
    }
    for axis in axes {
        let one_sided = is_halved && Some(axis) == halved;
        let len = if one_sided && to_real {
            n.size(b, "last_dim_size")?
        } else {
            b.shape(x)[axis].clone()
        };
        x = Transform { len, inverse, one_sided, divisor: divisor() }.along(b, x, axis)?;
    }
    if to_real { without_axes(b, x, &[rank(b, x) - 1]) } else { Ok(x) }
}
