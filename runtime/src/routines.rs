//! Operations that run on the host for every target.

use tenfuse_ir::program::Routine;
use tenfuse_ir::{DType, ReduceOp, Scalar, unlisted};

/// Runs a routine on row-major operands, the first of type `dtype`. `output` has exactly the size
/// of the result, whose shape is given.
pub(crate) fn run(
    routine: Routine,
    dtype: DType,
    shape: &[usize],
    inputs: &[&[u8]],
    output: &mut [u8],
) {
    if shape.contains(&0) {
        return;
    }
    match routine {
        Routine::Scan(op, axis) => lines(shape, axis, |places| {
            let mut total = op.identity(if dtype.is_float() { DType::F64 } else { dtype });
            for place in places {
                total = combine(op, total, read(dtype, inputs[0], place));
                write(output, place, total.cast(dtype));
            }
        }),
        Routine::Argsort { axis, descending } => {
            let mut keyed = Vec::new();
            lines(shape, axis, |places| {
                let ranks = places.clone().map(|place| rank(read(dtype, inputs[0], place)));
                keyed.clear();
                keyed.extend(ranks.map(|rank| if descending { !rank } else { rank }).zip(0..));
                keyed.sort_unstable();
                for (place, &(_, position)) in places.zip(&keyed) {
                    write(output, place, Scalar::from_bits(DType::I64, position));
                }
            });
        }
        Routine::Suppress => suppress(shape, inputs, output),
    }
}

/// Visits each line along an axis, as the places of its elements.
fn lines(
    shape: &[usize],
    axis: usize,
    mut visit: impl FnMut(std::iter::StepBy<std::ops::Range<usize>>),
) {
    let (len, stride) = (shape[axis], shape[axis + 1..].iter().product::<usize>());
    for line in 0..shape.iter().product::<usize>() / len {
        let first = line / stride * len * stride + line % stride;
        visit((first..first + len * stride).step_by(stride));
    }
}

fn suppress(shape: &[usize], inputs: &[&[u8]], output: &mut [u8]) {
    let float = |input: usize, place: usize| f32::from_le_bytes(inputs[input].as_chunks().0[place]);
    let most = usize::try_from(read(DType::I64, inputs[2], 0).bits() as i64).unwrap_or(0);
    let (overlap, floor, classes, count) = (float(3, 0), float(4, 0), shape[1], shape[2]);
    let area = |[top, left, bottom, right]: [f32; 4]| (bottom - top) * (right - left);
    let hides = |a: [f32; 4], b: [f32; 4]| {
        let [height, width] = [0, 1].map(|i| (a[i + 2].min(b[i + 2]) - a[i].max(b[i])).max(0.0));
        let shared = height * width;
        let ratio = if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 };
        ratio > overlap
    };
    output.fill(0xff);
    let (mut candidates, mut kept) = (Vec::new(), Vec::new());
    for line in 0..shape[0] * classes {
        let passing = (0..count).filter(|i| float(1, line * count + i) > floor);
        candidates.clear();
        candidates
            .extend(passing.map(|i| (!rank(read(DType::F32, inputs[1], line * count + i)), i)));
        candidates.sort_unstable();
        kept.clear();
        for &(_, position) in &candidates {
            let first = (line / classes * count + position) * 4;
            let corners = std::array::from_fn(|corner| float(0, first + corner));
            if kept.len() < most && !kept.iter().any(|&earlier| hides(earlier, corners)) {
                write(
                    output,
                    line * count + kept.len(),
                    Scalar::from_bits(DType::I64, position as u64),
                );
                kept.push(corners);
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

#[deny(clippy::wildcard_enum_match_arm)]
fn combine(op: ReduceOp, total: Scalar, element: Scalar) -> Scalar {
    if let (Some(a), Some(b)) = (total.to_int(), element.to_int()) {
        let result = match op {
            ReduceOp::Sum => a + b,
            ReduceOp::Prod => a.wrapping_mul(b),
            ReduceOp::Max => a.max(b),
            ReduceOp::Min => a.min(b),
            other => unlisted(other),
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
        other => unlisted(other),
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
