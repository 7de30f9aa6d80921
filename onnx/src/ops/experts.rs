//! MoE and QMoE, ONNX Runtime's mixtures of experts.

use tenfuse_ir::graph::{BlockMatrix, BlockSpec};
use tenfuse_ops::activation::{relu, swish};
use tenfuse_ops::bits::packed_zeros;
use tenfuse_ops::experts::{Layer, Routes, Weights, limited_swiglu};

use super::prelude::*;

/// The numbers of experts, and of one layer's outputs and inputs.
type Extent = [usize; 3];

/// Reads the first, second or third layer.
type ReadLayer<'a> = &'a dyn Fn(&mut Builder, &mut Call, usize, Extent) -> Result<Layer>;

pub fn plain(b: &mut Builder, n: &mut Call) -> Result {
    let (count, normalizes) = (b[n.operand(4)?].ty.count(), n.is_one("normalize_routing_weights")?);
    let routes = routes(b, n, None, normalizes)?;
    let has_third = n.optional(6).is_some();
    mixture(b, n, routes, (count, has_third), &|b, n, at, extent @ [experts, outputs, inputs]| {
        let shape = [experts * outputs, inputs].map(Size::from);
        let weights = b.reshape(n.operand(2 + 2 * at)?, &shape)?;
        layer(b, Weights::Plain(weights), n.optional(3 + 2 * at), extent)
    })
}

pub fn quantized(b: &mut Builder, n: &mut Call) -> Result {
    n.choice("quant_type", &[("int", ())])?;
    let is_raw = n.int("weights_prepacked")?.is_none_or(|layout| layout < 1);
    ensure!(is_raw, Unsupported, "prepacked weights are not supported");
    let (usual, mut bits) = (n.count("expert_weight_bits")?.unwrap_or(4), [0; 3]);
    for (at, bits) in bits.iter_mut().enumerate() {
        *bits = n.count(&format!("fc{}_expert_weight_bits", at + 1))?.unwrap_or(usual);
        ensure!(matches!(bits, 2 | 4 | 8), Unsupported, "weights of {bits} bits are not supported");
    }
    let block = n.count_or_zero("block_size")?;
    let rounds = n.int("accuracy_level")? == Some(4) && block.is_some();
    // ONNX Runtime takes the softmax of the chosen logits alone, whatever the attribute says.
    let given = n.optional(14);
    let normalizes = n.is_one("normalize_routing_weights")? || given.is_none();
    let routes = routes(b, n, given, normalizes)?;
    let (count, has_third) = (b[n.operand(5)?].ty.count() * (8 / bits[1]), n.optional(8).is_some());
    mixture(b, n, routes, (count, has_third), &|b, n, at, extent @ [experts, outputs, depth]| {
        let (spec, rows) = (BlockSpec::new(bits[at], block.unwrap_or(depth)), experts * outputs);
        let is_whole = depth.is_multiple_of(spec.block);
        ensure!(is_whole, Model, "blocks of {} do not divide {depth} inputs", spec.block);
        let blocks = depth / spec.block;
        let by_row = |b: &mut Builder, x, len: usize| b.reshape(x, &[rows, len].map(Size::from));
        // Without blocks, the zero points of an expert's rows share bytes.
        let packing = if block.is_some() { [rows, blocks] } else { [experts, outputs] };
        let zero = n.optional(11 + at).map(|zero| {
            ensure!(b.dtype(zero) == DType::U8, Model, "{} are not packed zero points", b[zero].ty);
            packed_zeros(b, zero, spec.bits, packing).and_then(|zero| by_row(b, zero, blocks))
        });
        let matrix = BlockMatrix {
            spec: spec.rounding(rounds),
            depth,
            zero: zero.transpose()?,
            codes: by_row(b, n.operand(2 + 3 * at)?, depth / (8 / spec.bits))?,
            scale: by_row(b, n.operand(3 + 3 * at)?, blocks)?,
        };
        layer(b, Weights::Coded(matrix), n.optional(4 + 3 * at), extent)
    })
}

fn layer(b: &mut Builder, weights: Weights, bias: Option<Value>, extent: Extent) -> Result<Layer> {
    let [experts, outputs, _] = extent;
    let bias = bias.map(|bias| b.reshape(bias, &[(experts * outputs).into()])).transpose()?;
    Ok(Layer { outputs, weights, bias })
}

fn routes(b: &mut Builder, n: &mut Call, given: Option<Value>, normalizes: bool) -> Result<Routes> {
    // ONNX Runtime does not define this, and routes as usual on the CPU.
    n.int("use_sparse_mixer")?;
    Routes::best(b, n.operand(1)?, n.count("k")?.unwrap_or(1), given, normalizes)
}

/// Older files declare the last two axes of the weights the other way round, for the same bytes. So
/// the hidden width is worked out from the `count` of the second layer's weights.
fn mixture(
    b: &mut Builder,
    n: &mut Call,
    routes: Routes,
    (count, has_third): (Size, bool),
    read: ReadLayer,
) -> Result {
    type Activation = fn(&mut Builder, Value) -> Result;
    let activations: [(&str, Option<Activation>); 5] = [
        ("relu", Some(relu)),
        ("gelu", Some(|b, x| b.composite(Composite::GeluTanh, &[x]))),
        ("silu", Some(|b, x| swish(b, x, 1.0))),
        ("identity", Some(|_, x| Ok(x))),
        ("swiglu", None),
    ];
    let activation = n.choice("activation_type", &activations)?;
    let factors = [n.float("activation_alpha", 1.0)?, n.float("activation_beta", 0.0)?];
    let limit = n.optional_float("swiglu_limit")?.map(f64::from);
    n.unused(&[("swiglu_limit_after_activation", 0)])?;
    let (fusion, is_fused) =
        (n.int("swiglu_fusion")?.unwrap_or(0), activation.is_none() && !has_third);
    let fits = activation.is_some() || matches!((fusion, has_third), (0, true) | (1 | 2, false));
    ensure!(fits, Model, "SwiGLU needs either a third layer, or a swiglu_fusion of 1 or 2");

    let [x, logits] = n.operands()?;
    let (shape, dtype, [_, experts]) = (b.shape(x).to_vec(), b.dtype(x), dimensions(b, logits)?);
    let Some((width, outer)) = shape.split_last().filter(|_| dtype.is_float()) else {
        bail!(Model, "{} are not tokens", b[x].ty)
    };
    let [Some(experts), Some(width @ 1..), Some(count)] =
        [&experts, width, &count].map(Size::as_usize)
    else {
        bail!(Unsupported, "the tokens and the weights must have fixed widths")
    };
    let hidden = count / experts / width;
    ensure!(hidden > 0, Model, "the second layer's weights do not fit the tokens");
    let mut read = |at: usize, outputs, inputs| {
        let layer = read(b, n, at, [experts, outputs, inputs]);
        layer.map_err(|error| error.at(format_args!("layer fc{}", at + 1)))
    };
    let first = read(0, if is_fused { 2 * hidden } else { hidden }, width)?;
    let (second, third) = (read(1, width, hidden)?, has_third.then(|| read(2, hidden, width)));
    let third = third.transpose()?;

    let rows = b.reshape(x, &[outer.iter().product(), width.into()])?;
    let rows = b.cast(rows, dtype.computed())?;
    let mixed = routes.mix(b, rows, &|b, x, expert| {
        let gate = first.apply(b, x, expert)?;
        let value = third.map(|third| third.apply(b, x, expert)).transpose()?;
        let activated = match (activation, value) {
            (Some(activation), None) => activation(b, gate)?,
            (Some(activation), Some(value)) => {
                activation(b, gate).and_then(|gate| ops::activation::gated(b, gate, value))?
            }
            (None, Some(value)) => limited_swiglu(b, [gate, value], factors, limit)?,
            (None, None) => {
                let (start, step) = if fusion == 1 { (1, 2) } else { (hidden, 1) };
                let mut half =
                    |start: usize| b.slice(gate, 1, Span::new(start, hidden).step_by(step));
                let halves = [half(0)?, half(start)?];
                limited_swiglu(b, halves, factors, limit)?
            }
        };
        second.apply(b, activated, expert)
    })?;
    let mixed = b.cast(mixed, dtype)?;
    b.reshape(mixed, &shape)
}
