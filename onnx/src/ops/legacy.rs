//! What operators meant before opset 7, and the experimental operators that the standard has dropped.

use tenfuse_ops::activation as act;
use tenfuse_ops::window::with_bias;

use super::prelude::*;
use super::slice;

/// The first opset in which operands broadcast as in NumPy.
const MODERN: i64 = 7;

/// The importer for an operator that is gone.
pub fn dropped(operator: &str) -> Option<Import> {
    Some(match operator {
        "Affine" => {
            |b, n| act::affine(b, n.operand(0)?, n.float("alpha", 1.0)?, n.float("beta", 0.0)?)
        }
        "Crop" => crop,
        "DynamicSlice" => |b, n| {
            n.opset = 10;
            slice::slice(b, n)
        },
        "ImageScaler" => scale_image,
        "ParametricSoftplus" => |b, n| {
            let [alpha, beta] = both(n)?;
            act::scaled_softplus(b, n.operand(0)?, alpha, beta)
        },
        "Scale" => |b, n| scaled(b, n.operand(0)?, n.float("scale", 1.0)?),
        "ScaledTanh" => |b, n| {
            let [alpha, beta] = both(n)?;
            act::scaled_tanh(b, n.operand(0)?, alpha, beta)
        },
        _ => return None,
    })
}

/// The importer for an operator that today's one cannot stand in for.
pub fn changed(operator: &str, opset: i64) -> Option<Import> {
    Some(match (operator, opset) {
        ("Cast", ..6) => cast,
        ("Concat", ..4) => |b, n| {
            let parts = n.variadic()?;
            b.concat(&parts, n.axis(1, rank(b, parts[0]))?)
        },
        ("MeanVarianceNormalization", ..9) => mean_variance,
        ("Selu", ..6) => |b, n| {
            act::elu(b, n.operand(0)?, n.float("alpha", 1.6732)?, 1.0, n.float("gamma", 1.0507)?)
        },
        _ => return None,
    })
}

/// Reads what an operator had before opset 7, and restates its operands as today's importer takes them.
pub fn update(operator: &str, b: &mut Builder, n: &mut Call) -> Result<()> {
    if n.opset >= MODERN {
        return Ok(());
    }
    // This was a hint about reusing memory.
    n.ints("consumed_inputs")?;
    match operator {
        "Add" | "Sub" | "Mul" | "Div" | "Pow" | "And" | "Or" | "Xor" | "Equal" | "Less"
        | "Greater" => {
            let [x, y] = n.operands()?;
            let (broadcasts, axis) = (n.flag("broadcast", false)?, n.int("axis")?);
            let y = match axis.filter(|_| broadcasts) {
                Some(axis) => from_axis(b, y, ops::axis(axis, rank(b, x))?, x)?,
                None => y,
            };
            n.restate(&[Some(x), Some(ops::spread_over(b, y, x)?)])
        }
        "PRelu" => {
            let [x, slope] = n.operands()?;
            let is_by_channel = rank(b, slope) == 1 && rank(b, x) > 1;
            n.restate(&[
                Some(x),
                Some(if is_by_channel { from_axis(b, slope, 1, x)? } else { slope }),
            ])
        }
        "Reshape" if n.opset < 5 => {
            let shape = required("shape", n.ints("shape")?)?.into_iter().map(Size::from).collect();
            let operands = [Some(n.operand(0)?), Some(b.add(Op::Sizes(shape), &[])?)];
            n.restate(&operands)
        }
        "Tile" if n.opset < 6 => {
            let (x, tiles, axis) = (n.operand(0)?, n.size(b, 1)?, n.size(b, 2)?.as_const());
            let mut repeats = vec![Size::ONE; rank(b, x)];
            repeats[ops::axis(required("a constant axis", axis)?, rank(b, x))?] = tiles;
            n.restate(&[Some(x), Some(b.add(Op::Sizes(repeats), &[])?)])
        }
        "Gemm" => n.int("broadcast").map(drop),
        // Exporters left the flag out of models that were meant for inference.
        "BatchNormalization" | "Dropout" => n.int("is_test").map(drop),
        "RNN" | "GRU" | "LSTM" => n.int("output_sequence").map(drop),
        _ => Ok(()),
    }
}

/// `y` with axes of size 1 after its own, so that its first is axis `start` of `x`.
fn from_axis(b: &mut Builder, y: Value, start: usize, x: Value) -> Result {
    let Some(rest) = rank(b, x).checked_sub(start + rank(b, y)) else {
        bail!(Model, "{} does not fit {} from axis {start}", b[y].ty, b[x].ty)
    };
    b.reshape(y, &[b.shape(y), &vec![Size::ONE; rest]].concat())
}

fn both(n: &mut Call) -> Result<[f64; 2]> {
    let [alpha, beta] = ["alpha", "beta"].map(|name| required(name, n.optional_float(name)?));
    Ok([alpha?.into(), beta?.into()])
}

fn cast(b: &mut Builder, n: &mut Call) -> Result {
    const NAMES: &str =
        "FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 STRING BOOL FLOAT16 DOUBLE UINT32 UINT64";
    let name = required("to", n.string("to")?)?;
    let code = (1..).zip(NAMES.split(' ')).find(|(_, own)| own.eq_ignore_ascii_case(name));
    let Some((code, _)) = code else { bail!(Model, "'{name}' is not an element type") };
    b.cast(n.operand(0)?, tensor::dtype(code)?)
}

fn scale_image(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    dimensions::<4>(b, x)?;
    let bias = n.floats("bias")?.filter(|bias| !bias.is_empty()).map(|bias| {
        let bias = b.add(Op::Constant(tenfuse_ir::Tensor::new(&[bias.len()], bias)?), &[])?;
        b.cast(bias, b.dtype(x))
    });
    let y = scaled(b, x, n.float("scale", 1.0)?)?;
    with_bias(b, y, bias.transpose()?)
}

/// Takes a border off an image. A `scale` gives the size of the result, in place of the far borders.
fn crop(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let [_, _, height, width] = dimensions(b, x)?;
    let Some(&[left, top, right, bottom]) = n.ints("border")?.as_deref() else {
        bail!(Model, "border must have 4 entries")
    };
    let [rows, columns] = match n.ints("scale")?.as_deref() {
        None | Some([]) => [height - top - bottom, width - left - right],
        Some(&[rows, columns]) => [rows.into(), columns.into()],
        Some(_) => bail!(Model, "scale must have 2 entries"),
    };
    let x = b.slice(x, 2, Span::new(top, rows))?;
    b.slice(x, 3, Span::new(left, columns))
}

/// As in ONNX Runtime, the statistics are those of the whole batch.
fn mean_variance(b: &mut Builder, n: &mut Call) -> Result {
    let (x, across) = (n.operand(0)?, n.flag("across_channels", false)?);
    let axes = Vec::from_iter((0..rank(b, x)).filter(|&axis| axis != 1 || across));
    match n.flag("normalize_variance", true)? {
        true => ops::normalize::mean_variance(b, x, &axes, 0.0),
        false => ops::normalize::less_mean(b, x, &axes),
    }
}
