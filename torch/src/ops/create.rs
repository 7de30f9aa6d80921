//! Tensors that are made from sizes and numbers, random ones included.

use tenfuse_ops::create::{self, evenly_spaced, measure_range, range};
use tenfuse_ops::signal;

use super::prelude::*;

pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "zeros" | "zeros_like" | "new_zeros" | "zero" | "empty" | "empty_like" | "new_empty"
        | "empty_strided" | "new_empty_strided" | "empty_permuted" => |b, n| {
            n.ignore(&["stride", "physical_layout"]);
            filled(b, n, &Arg::Int(Size::ZERO))
        },
        "ones" | "ones_like" | "new_ones" => |b, n| filled(b, n, &Arg::Int(Size::ONE)),
        "full" | "full_like" | "new_full" => |b, n| {
            let fill = n.arg("fill_value")?;
            filled(b, n, &fill)
        },
        "scalar_tensor" => |b, n| n.typed(b, 0),
        "arange" => arange,
        "iota" => |b, n| {
            let (len, ends) = (n.size(b, 0)?, [n.typed(b, "start")?, n.typed(b, "step")?]);
            range(b, ends, len)
        },
        "linspace" => |b, n| {
            let dtype = if n.dtype()?.is_float() { n.dtype()?.computed() } else { DType::F64 };
            let (ends, len) =
                ([n.arg(0)?.to(b, dtype)?, n.arg(1)?.to(b, dtype)?], n.size(b, "steps")?);
            evenly_spaced(b, ends, &len)
        },
        "hann_window" | "hamming_window" | "blackman_window" => |b, n| {
            let hamming = [n.float("alpha", 0.54)?, -n.float("beta", 0.46)?];
            let coefficients: &[f64] = match n.name {
                "hann_window" => &signal::HANN,
                "blackman_window" => &signal::BLACKMAN,
                _ => &hamming,
            };
            let (len, is_periodic) = (n.size(b, 0)?, n.flag("periodic", true)?);
            let window = signal::cosine_window(b, len, coefficients, is_periodic, n.dtype()?)?;
            signal::open_if_single(b, window)
        },
        "fft_fftfreq" | "fft_rfftfreq" => |b, n| {
            let len = n.size(b, 0)?;
            signal::frequencies(b, &len, n.float("d", 1.0)?, n.name == "fft_rfftfreq")
        },
        "tril_indices" | "triu_indices" => |b, n| {
            let (shape, all) =
                ([n.size(b, 0)?, n.size(b, 1)?], Arg::Int(Size::ONE).to(b, DType::Bool)?);
            let offset = n.optional("offset").unwrap_or(Arg::Int(Size::ZERO)).to(b, DType::I64)?;
            let all = b.broadcast_to(all, &shape)?;
            let is_within = create::triangle(b, all, offset, n.name == "triu_indices")?;
            ops::select::nonzero(b, is_within).and_then(|both| ops::stack(b, &both, 0))
        },
        "eye" => |b, n| {
            let rows = n.size(b, 0)?;
            let columns = n.size_if_given(b, "m")?.unwrap_or_else(|| rows.clone());
            create::eye(b, &[rows, columns], 0, n.dtype()?)
        },
        "tril" | "triu" => |b, n| {
            let diagonal =
                n.optional("diagonal").unwrap_or(Arg::Int(Size::ZERO)).to(b, DType::I64)?;
            create::triangle(b, n.x()?, diagonal, n.name == "triu")
        },
        "one_hot" => |b, n| {
            let (x, mut len) = (n.x()?, n.size_if_given(b, "num_classes")?.unwrap_or((-1).into()));
            if len == -1 {
                let highest = ops::reduced(b, ReduceOp::Max, x, &Vec::from_iter(0..rank(b, x)))?;
                len = Arg::Number(highest).size(b)? + 1;
            }
            // Looking the rows up makes a class that is out of range fail the call.
            let (table, x) =
                (create::eye(b, &[len.clone(), len], 0, DType::I64)?, ops::never_from_end(b, x)?);
            b.take(table, x, 0)
        },

        "rand" | "rand_like" | "uniform" => |b, n| {
            let (ty, low, high) = (result_type(b, n)?, n.float("from", 0.0)?, n.float("to", 1.0)?);
            n.source(b)?.uniform(b, &ty, low, high)
        },
        "exponential" => |b, n| {
            let (ty, rate) = (result_type(b, n)?, n.float("lambd", 1.0)?);
            n.source(b)?.exponential(b, &ty, rate)
        },
        "randn" | "randn_like" | "normal_functional" => normal,
        "normal" => |b, n| {
            ensure!(
                n.optional("self").is_some(),
                Unsupported,
                "only its form in place is supported"
            );
            normal(b, n)
        },
        "randint" | "randint_like" => |b, n| {
            let ty = TensorType::new(DType::F64, result_type(b, n)?.shape);
            let (low, high) = (n.float("low", 0.0)?, n.float("high", 0.0)?);
            ensure!(high - low <= 2_f64.powi(32), Unsupported, "the range is over 2^32");
            let drawn = n.source(b)?.uniform(b, &ty, low, high)?;
            b.unary(UnaryOp::Floor, drawn)
        },
        "randperm" => |b, n| {
            let len = n.size(b, 0)?;
            let keys = n.source(b)?.uniform(b, &TensorType::new(DType::F64, [&len]), 0.0, 1.0)?;
            Ok(ops::reduce::top_k(b, keys, len, 0, false)?[1])
        },
        "bernoulli" => |b, n| {
            let x = n.x()?;
            let p = n.optional("p").unwrap_or(Arg::Tensor(x));
            let p = p.to(
                b,
                if p.dtype(b)? == DType::F64 && b.dtype(x) == DType::F64 {
                    DType::F64
                } else {
                    DType::F32
                },
            )?;
            let p = ops::spread_over(b, p, x)?;
            n.source(b)?.bernoulli(b, p)
        },
        "multinomial" => |b, n| {
            let (x, samples, replaces) =
                (n.x()?, n.size(b, "num_samples")?, n.flag("replacement", false)?);
            let rows = if rank(b, x) == 1 { with_axis(b, x, 0)? } else { x };
            let drawn = n.source(b)?.multinomial(b, rows, samples, replaces)?;
            if rank(b, x) == 1 { flat(b, drawn) } else { Ok(drawn) }
        },
        _ => return None,
    })
}

/// The shape is `size`, or else that of the tensor that comes first.
fn result_type(b: &mut Builder, n: &mut Call) -> Result<TensorType> {
    let like = n.optional("self").map(|_| n.tensor("self")).transpose()?;
    let shape = match like.filter(|_| n.optional("size").is_none()) {
        Some(like) => b.shape(like).to_vec(),
        None => n.sizes(b, "size")?,
    };
    Ok(TensorType::new(n.dtype()?, shape))
}

fn filled(b: &mut Builder, n: &mut Call, fill: &Arg<'_>) -> Result {
    let ty = result_type(b, n)?;
    let fill = fill.to(b, ty.dtype)?;
    b.broadcast_to(fill, &ty.shape)
}

fn normal(b: &mut Builder, n: &mut Call) -> Result {
    let (ty, mean, scale) = (result_type(b, n)?, n.float("mean", 0.0)?, n.float("std", 1.0)?);
    n.source(b)?.normal(b, &ty, mean, scale)
}

/// Floats are counted in f64, as in PyTorch.
fn arange(b: &mut Builder, n: &mut Call) -> Result {
    let (start, end) = (n.optional("start").unwrap_or(Arg::Int(Size::ZERO)), n.arg("end")?);
    let step = n.optional("step").unwrap_or(Arg::Int(Size::ONE));
    ensure!(step.constant() != Some(0.0), Model, "the step cannot be 0");
    let is_real =
        start.dtype(b)?.is_float() || end.dtype(b)?.is_float() || step.dtype(b)?.is_float();
    let len = match (start.constant(), end.constant(), step.constant()) {
        (Some(start), Some(end), Some(step)) if is_real => {
            (((end - start) / step).ceil().max(0.0) as i64).into()
        }
        (_, _, Some(step)) if !is_real => {
            let distance = (end.size(b)? - start.size(b)?) * (step.signum() as i64);
            distance.maximum(0).ceil_div(step.abs() as i64)
        }
        _ => {
            let dtype = if is_real { DType::F64 } else { DType::I64 };
            let operands = [start.to(b, dtype)?, end.to(b, dtype)?, step.to(b, dtype)?];
            measure_range(b, operands)?
        }
    };
    let dtype = if is_real && n.dtype()?.is_float() { DType::F64 } else { DType::I64 };
    let ends = [start.to(b, dtype)?, step.to(b, dtype)?];
    range(b, ends, len)
}
