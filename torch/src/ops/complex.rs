//! Operators on complex tensors, which hold their two parts along a further last axis.

use tenfuse_ops::complex::{self, Parts, joined};

use super::prelude::*;

/// Those that move or sum elements, and so apply to each part alone.
const LINEAR: &[&str] = &[
    "_unsafe_view",
    "channel_shuffle",
    "chunk",
    "clone",
    "constant_pad_nd",
    "contiguous",
    "cumsum",
    "diag",
    "diag_embed",
    "diagonal",
    "empty",
    "empty_like",
    "empty_strided",
    "expand",
    "fft_fftshift",
    "fft_ifftshift",
    "flatten",
    "flip",
    "fliplr",
    "flipud",
    "gather",
    "index",
    "index_select",
    "lift_fresh_copy",
    "mean",
    "neg",
    "new_zeros",
    "pad",
    "permute",
    "repeat",
    "reshape",
    "resolve_conj",
    "roll",
    "rot90",
    "split",
    "split_with_sizes",
    "squeeze",
    "sum",
    "t",
    "take_along_dim",
    "trace",
    "transpose",
    "unbind",
    "unflatten",
    "view",
    "zeros",
    "zeros_like",
];
/// The same, where a real operand has an imaginary part of 0.
const ADDITIVE: &[&str] = &[
    "_to_copy",
    "add",
    "cat",
    "column_stack",
    "convert_element_type",
    "copy",
    "dstack",
    "hstack",
    "select_scatter",
    "slice_scatter",
    "stack",
    "sub",
    "to",
    "type_as",
    "vstack",
    "where",
];

/// The operators that have no real form.
pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "view_as_complex" => |_, n| n.x(),
        "view_as_real" => |_, n| match n.arg(0)? {
            Arg::Complex(z) => Ok(z),
            _ => bail!(Model, "the operand is not complex"),
        },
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
        _ => return None,
    })
}

/// Imports a node with a complex operand or result. `real` is its operator's own importer.
pub(crate) fn import(b: &mut Builder, n: &mut Call, real: Import) -> Result {
    let result = match n.name {
        name if find(name).or_else(|| super::fourier::find(name)).is_some() => return real(b, n),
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
        "alias" | "detach" | "narrow" | "select" | "slice" | "unsqueeze" => {
            return whole(b, n, real);
        }
        "bmm" | "einsum" | "matmul" | "mm" => product(b, n, real)?,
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
        n.gives_views = n.name != "_conj_physical";
        return n.x();
    }
    let z = operand(b, n, 0)?;
    complex::conjugate(b, z).and_then(|z| joined(b, z))
}

/// Takes a view of both parts at once, so that an update in place can be followed through it.
fn whole(b: &mut Builder, n: &mut Call, real: Import) -> Result {
    let mut own = n.restated(|name, arg| {
        Ok(match arg {
            &Arg::Complex(z) => Arg::Tensor(z),
            Arg::Int(axis) if name == "dim" && arg.constant() < Some(0.0) => Arg::Int(axis - 1),
            _ => arg.clone(),
        })
    })?;
    let view = real(b, &mut own)?;
    own.check_read().map(|()| view)
}

/// An operator that is linear in each of two operands.
fn product(b: &mut Builder, n: &mut Call, real: Import) -> Result<Parts> {
    let is_listed = n.name == "einsum";
    let both = if is_listed { n.list("tensors")? } else { vec![n.arg(0)?, n.arg(1)?] };
    ensure!(both.len() == 2, Unsupported, "for complex numbers, it must have two operands");
    complex::bilinear(b, |b, [first, second]| {
        let pair = [part(b, &both[0], first, true)?, part(b, &both[1], second, true)?];
        let mut own = n.restated(|name, arg| {
            Ok(match name {
                "tensors" => Arg::List(pair.to_vec()),
                "self" => pair[0].clone(),
                "other" | "mat2" => pair[1].clone(),
                _ => arg.clone(),
            })
        })?;
        let product = real(b, &mut own)?;
        own.check_read().map(|()| product)
    })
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
