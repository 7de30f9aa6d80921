//! Codes that are packed into words or blocks.

use tenfuse_ops::bits::{Digits, Packing};

use super::prelude::*;

fn packing(b: &Builder, n: &mut Call, word: DType) -> Result<Packing> {
    let group = match (n.count("bits")?, n.count("radix")?, n.count("group_size")?) {
        (Some(bits @ ..=8), None, None) => Digits { radix: 1 << bits, count: 1 },
        (None, Some(radix @ 2..=256), Some(count)) => Digits { radix, count },
        _ => {
            bail!(Model, "it needs either bits up to 8, or a radix from 2 to 256 and a group_size")
        }
    };
    let rank = rank(b, n.operand(0)?);
    Ok(Packing { group, word, axis: n.axis(-1, rank)? })
}

pub fn pack(b: &mut Builder, n: &mut Call) -> Result {
    let word = tensor::dtype(n.int("output_type")?.unwrap_or(2))?;
    packing(b, n, word)?.pack(b, n.operand(0)?)
}

pub fn unpack(b: &mut Builder, n: &mut Call) -> Result {
    let (words, len) = (n.operand(0)?, n.size(b, 1)?);
    packing(b, n, b.dtype(words))?.unpack(b, words, &len)
}

pub fn dequantize(b: &mut Builder, n: &mut Call) -> Result {
    let (format, shape) = (required("format", n.string("format")?)?, n.ints("shape")?);
    let shape: Vec<Size> = required("shape", shape)?.into_iter().map(Size::from).collect();
    let dtype = tensor::dtype(n.int("output_dtype")?.unwrap_or(1))?;
    ensure!(dtype.is_float(), Model, "it goes from u8 to floats");
    let decoded = ops::gguf::decode(b, n.operand(0)?, format, &shape)?;
    b.cast(decoded, dtype)
}
