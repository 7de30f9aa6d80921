//! Complex numbers, as their real and imaginary parts.

use crate::elementary::atan2;
use crate::pointwise::hypot;
use crate::prelude::*;

/// The real and the imaginary part, which have one shape.
pub type Parts = [Value; 2];

/// The parts of a tensor whose last axis holds them.
pub fn parts(b: &mut Builder, x: Value) -> Result<Parts> {
    ensure!(b.shape(x).last().is_some_and(|size| *size == 2), Model, "{} is not complex", b[x].ty);
    let last = rank(b, x) - 1;
    let [real, imaginary] = [0, 1].map(|at| {
        let part = b.slice(x, last, Span::new(at, 1))?;
        without_axes(b, part, &[last])
    });
    Ok([real?, imaginary?])
}

/// The inverse of [`parts`], for parts that broadcast.
pub fn joined(b: &mut Builder, parts: Parts) -> Result {
    let [first, second] = parts.map(|x| b.shape(x).to_vec());
    let shape = b.broadcast_shapes(&first, &second)?;
    let parts = [b.broadcast_to(parts[0], &shape)?, b.broadcast_to(parts[1], &shape)?];
    stack(b, &parts, shape.len())
}

/// The conjugate.
pub fn conjugate(b: &mut Builder, [x, y]: Parts) -> Result<Parts> {
    Ok([x, b.unary(UnaryOp::Neg, y)?])
}

/// The product.
pub fn product(b: &mut Builder, z: Parts, w: Parts) -> Result<Parts> {
    bilinear(b, |b, [first, second]| b.binary(Mul, z[first], w[second]))
}

/// Any product of two operands, given that of a part of each: 0 is the real one, and 1 the imaginary.
pub fn bilinear(
    b: &mut Builder,
    mut of: impl FnMut(&mut Builder, [usize; 2]) -> Result,
) -> Result<Parts> {
    let [pr, qs, ps, qr] = [[0, 0], [1, 1], [0, 1], [1, 0]].map(|parts| of(b, parts));
    Ok([b.binary(Sub, pr?, qs?)?, b.binary(Add, ps?, qr?)?])
}

/// `1 / z`.
pub fn reciprocal(b: &mut Builder, z: Parts) -> Result<Parts> {
    let all = [z[0], z[1], hypot(b, z)?];
    Ok([formula(b, all, |[x, _, r]| x / r / r)?, formula(b, all, |[_, y, r]| -y / r / r)?])
}

/// The number with this magnitude and this angle.
pub fn polar(b: &mut Builder, both: [Value; 2]) -> Result<Parts> {
    Ok([
        formula(b, both, |[r, angle]| r * angle.map(Cos))?,
        formula(b, both, |[r, angle]| r * angle.map(Sin))?,
    ])
}

/// The angle, from -π to π.
pub fn angle(b: &mut Builder, [x, y]: Parts) -> Result {
    atan2(b, [y, x])
}

/// `z / |z|`, and 0 for 0.
pub fn direction(b: &mut Builder, z: Parts) -> Result<Parts> {
    let length = hypot(b, z)?;
    let [x, y] =
        z.map(|part| formula(b, [part, length], |[x, r]| x / r.unless(r.equals(0.0), 1.0)));
    Ok([x?, y?])
}
