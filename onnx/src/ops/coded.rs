//! Products with weights of a few bits, and lookups in tables of them.

use tenfuse_ir::graph::{BlockMatrix, BlockSpec};
use tenfuse_ops::bits::{Digits, packed_zeros};
use tenfuse_ops::coded::{FLOAT_LEVELS, LenientPicks, NORMAL_LEVELS, from_levels, regrouped};
use tenfuse_ops::quantize::{Granularity, dequantize};

use super::prelude::*;
use super::quantize::codes;
use crate::item::Item;

/// The depth and the columns of the weights, and the size of a block.
fn extent(n: &mut Call) -> Result<[usize; 3]> {
    Ok([n.required_count("K")?, n.required_count("N")?, n.required_count("block_size")?])
}

/// A product with weights that are packed into bytes, with a scale for each block of a column.
pub fn matmul_n_bits(b: &mut Builder, n: &mut Call) -> Result {
    let ([x, packed, scales], [depth, columns, block]) = (n.operands()?, extent(n)?);
    let (bits, dtype) = (n.count("bits")?.unwrap_or(4), b.dtype(x));
    ensure!(matches!(bits, 2 | 4 | 8), Unsupported, "weights of {bits} bits are not supported");
    ensure!(b.dtype(packed) == DType::U8, Model, "{} are not packed weights", b[packed].ty);
    ensure!(dtype.computed() == DType::F32, Model, "the input cannot be {dtype}");
    n.unused(&[("weight_prepacked", 0)])?;
    let (zero, groups, bias) = (n.optional(3), n.optional(4), n.optional(5));
    // The level is the least precision that the input may have. Only 8 bits are faster than f32.
    let rounds = n.int("accuracy_level")? == Some(4) && groups.is_none();
    if b[packed].ty.count() == 0 {
        // Empty weights stand for a projection that is left out.
        let outer = &b.shape(x)[..ops::axis(-1, rank(b, x))?];
        let product = zeros(b, dtype, &[outer, &[columns.into()]].concat())?;
        return plus(b, product, bias);
    }
    let (spec, blocks) = (BlockSpec::new(bits, block).rounding(rounds), depth.div_ceil(block));
    let by_column = |b: &mut Builder, x, len: Size| b.reshape(x, &[columns.into(), len]);
    let zero = zero.map(|zero| match b.dtype(zero) {
        DType::U8 => packed_zeros(b, zero, bits, [columns, blocks]),
        _ => by_column(b, zero, blocks.into()),
    });
    let zero = zero.transpose()?;
    let codes = by_column(b, packed, Size::from(blocks) * block.div_ceil(8 / bits))?;
    let scale = by_column(b, scales, blocks.into())?;
    let matrix = BlockMatrix { spec, depth, codes, scale, zero };
    let product = match groups {
        Some(groups) if !is_in_order(b, n, depth, block)? => {
            let weights = regrouped(b, &matrix, groups)?;
            let (wide, weights) = (b.cast(x, DType::F32)?, b.transpose(weights)?);
            b.matmul(wide, weights).and_then(|product| b.cast(product, dtype))?
        }
        _ => matrix.product(b, x)?,
    };
    plus(b, product, bias)
}

/// Whether `g_idx` only names the block that each weight lies in, as GPTQ writes without `desc_act`.
fn is_in_order(b: &mut Builder, n: &mut Call, depth: usize, block: usize) -> Result<bool> {
    if !n.is_constant(b, 4)? {
        return Ok(false);
    }
    let (groups, usual) = (n.constant(b, 4)?, (0..depth).map(|at| Some((at / block) as i128)));
    Ok(groups.scalars().take(depth).map(Scalar::to_int).eq(usual))
}

/// A product with the 4-bit weights of bitsandbytes.
pub fn matmul_bnb4(b: &mut Builder, n: &mut Call) -> Result {
    let ([x, bytes, scales], [depth, columns, block]) = (n.operands()?, extent(n)?);
    let levels = match required("quant_type", n.int("quant_type")?)? {
        0 => &FLOAT_LEVELS,
        1 => &NORMAL_LEVELS,
        other => bail!(Model, "quant_type cannot be {other}"),
    };
    // This only tells ONNX Runtime not to keep the decoded weights.
    n.int("training_mode")?;
    let weights =
        from_levels(b, [bytes, scales], levels, block, &[columns, depth].map(Size::from))?;
    let weights = if n.flag("transB", true)? { b.transpose(weights)? } else { weights };
    b.matmul(x, weights)
}

/// Picks rows of a table that has a scale for each block, and dequantises only those.
pub fn gather_blocks(b: &mut Builder, n: &mut Call) -> Result {
    let (table, is_narrow, has_floats) = match n.item(0)? {
        Item::Minifloats(table, _) => (table, true, true),
        item => codes(b, item).map(|(table, is_narrow)| (table, is_narrow, false))?,
    };
    let mut scales = n.operand(2)?;
    let (count, dtype) = (rank(b, table), b.dtype(scales));
    let gathered = ops::axis(n.int("gather_axis")?.unwrap_or(0), count)?;
    let blocked = ops::axis(n.int("quantize_axis")?.unwrap_or(1), count)?;
    let (mut shape, bits) = (b.shape(table).to_vec(), n.count("bits")?.unwrap_or(4));
    let block = match shape[blocked].as_usize() {
        Some(whole @ 1..) if has_floats && n.int("block_size")? == Some(0) => whole,
        _ => n.count("block_size")?.unwrap_or(128),
    };
    if has_floats {
        ensure!(n.optional_item(3).is_none(), Model, "8-bit floats take no zero points");
        shape[blocked] = shape[blocked].ceil_div(block);
        scales = b.broadcast_to(scales, &shape)?;
    }
    let is_last = blocked == count - 1 && gathered != blocked;
    let fits = is_narrow || (b.dtype(table) == DType::U8 && matches!(bits, 2 | 4 | 8) && is_last);
    ensure!(fits, Unsupported, "{} with {bits} bits and these axes is not supported", b[table].ty);
    let len = b.shape(table)[gathered].clone();
    let picks = LenientPicks::new(b, n.operand(1)?, &len)?;
    let rows = if gathered == blocked { picks.blocks(b, block)? } else { picks.positions };
    let (mut x, mut scales) =
        (b.take(table, picks.positions, gathered)?, b.take(scales, rows, gathered)?);
    let zero = n.optional_item(3).map(|zero| b.take(codes(b, zero)?.0, rows, gathered));
    let mut zero = zero.transpose()?;
    let axis = if blocked > gathered { blocked + rank(b, rows) - 1 } else { blocked };
    if !is_narrow {
        let digits = Digits { radix: 1 << bits, count: 8 / bits };
        let len = &b.shape(x)[axis] * digits.count;
        x = digits.split(b, x, &len)?;
        zero = Some(match zero {
            Some(zero) => digits.split(b, zero, &len.ceil_div(block))?,
            None => b.number(x, f64::from(1 << (bits - 1))),
        });
    }
    if gathered != blocked {
        let granularity = Granularity { axis: axis as i64, block: Some(block) };
        zero = zero.map(|zero| granularity.spread(b, zero, x)).transpose()?;
        scales = granularity.spread(b, scales, x)?;
    }
    let y = if has_floats {
        let zero = b.number(x, 0.0);
        ops::minifloat::dequantize(b, [x, scales, zero], dtype)?
    } else {
        dequantize(b, x, scales, zero, dtype)?
    };
    picks.blank(b, y, gathered)
}
