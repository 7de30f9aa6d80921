//! Operations that run on the host for every target.

use tenfuse_ir::program::Routine;
use tenfuse_ir::{DType, ReduceOp, Scalar};

/// Runs a routine on a row-major tensor. `output` has exactly the size of the result.
pub(crate) fn run(
    routine: Routine,
    dtype: DType,
    shape: &[usize],
    input: &[u8],
    output: &mut [u8],
) {
    let (Routine::Scan(_, axis) | Routine::Argsort { axis, .. }) = routine;
    if shape.contains(&0) {
        return;
    }
    let (len, stride) = (shape[axis], shape[axis + 1..].iter().product::<usize>());
    let mut keyed = Vec::new();
    for line in 0..shape.iter().product::<usize>() / len {
        let places = (0..len).map(|i| (line / stride * len + i) * stride + line % stride);
        let elements = places.clone().map(|place| read(dtype, input, place));
        match routine {
            Routine::Scan(op, _) => {
                let mut total = op.identity(if dtype.is_float() { DType::F64 } else { dtype });
                for (place, element) in places.zip(elements) {
                    total = combine(op, total, element);
                    write(output, place, total.cast(dtype));
                }
            }
            Routine::Argsort { descending, .. } => {
                let key = |element| if descending { !rank(element) } else { rank(element) };
                keyed.clear();
                keyed.extend(elements.map(key).zip(0..));
                keyed.sort_unstable();
                for (place, &(_, position)) in places.zip(&keyed) {
                    write(output, place, Scalar::from_bits(DType::I64, position));
                }
            }
        }
    }
}

fn read(dtype: DType, bytes: &[u8], place: usize) -> Scalar {
    let mut bits = [0; 8];
    bits[..dtype.bytes()].copy_from_slice(&bytes[place * dtype.bytes()..][..dtype.bytes()]);
    Scalar::from_bits(dtype, u64::from_le_bytes(bits))
}

fn write(bytes: &mut [u8], place: usize, element: Scalar) {
    let width = element.dtype().bytes();
    bytes[place * width..][..width].copy_from_slice(&element.bits().to_le_bytes()[..width]);
}

fn combine(op: ReduceOp, total: Scalar, element: Scalar) -> Scalar {
    if let (Some(a), Some(b)) = (total.to_int(), element.to_int()) {
        let result = match op {
            ReduceOp::Sum => a + b,
            ReduceOp::Prod => a.wrapping_mul(b),
            ReduceOp::Max => a.max(b),
            ReduceOp::Min => a.min(b),
        };
        return Scalar::from_int(total.dtype(), result);
    }
    let (a, b) = (total.to_f64(), element.to_f64());
    let result = match op {
        ReduceOp::Sum => a + b,
        ReduceOp::Prod => a * b,
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        ReduceOp::Max => a.max(b),
        ReduceOp::Min => a.min(b),
    };
    Scalar::from_f64(total.dtype(), result)
}

/// A key that sorts as the element does, with NaN last and the two zeros equal.
fn rank(element: Scalar) -> u64 {
    const SIGN: u64 = 1 << 63;
    match element.to_int() {
        Some(value) if element.dtype().is_signed() => value as u64 ^ SIGN,
        Some(value) => value as u64,
        None if element.to_f64().is_nan() => u64::MAX,
        None => {
            let bits = (element.to_f64() + 0.0).to_bits();
            if bits & SIGN == 0 { bits | SIGN } else { !bits }
        }
    }
}
