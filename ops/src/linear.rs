//! Matrix products.

use crate::index::Places;
use crate::prelude::*;
use crate::view::roll;

/// `alpha * left right + beta * addend`. As in BLAS, a beta of 0 leaves the addend unread.
pub fn gemm(
    b: &mut Builder,
    factors: [Value; 2],
    addend: Option<Value>,
    [alpha, beta]: [f64; 2],
) -> Result {
    let dtype = b.dtype(factors[0]);
    let holds = |factor: f64| Scalar::from_f64(dtype, factor).to_f64() == factor;
    let representable = dtype.is_float() || (holds(alpha) && holds(beta));
    ensure!(representable, Unsupported, "{dtype} cannot be scaled by {alpha} and {beta}");
    // A half type may hold neither alpha nor the product that alpha brings back into range.
    let [left, right] =
        factors.map(|x| if alpha == 1.0 { Ok(x) } else { b.cast(x, b.dtype(x).computed()) });
    let product = b.matmul(left?, right?)?;
    let mut result = scaled(b, product, alpha)?;
    if let Some(addend) = addend.filter(|_| beta != 0.0) {
        ensure!(b.dtype(addend) == dtype, Model, "cannot add {} to {dtype}", b[addend].ty);
        if beta != 1.0 {
            result = b.cast(result, dtype.computed())?;
        }
        let addend = b.cast(addend, b.dtype(result))?;
        let addend = scaled(b, addend, beta)?;
        result = plus(b, result, Some(addend))?;
    }
    b.cast(result, dtype)
}

/// Each row of `x` times each of the `[count, depth, columns]` matrices that its row of `groups` picks.
/// It multiplies by all of them, and picks among the products.
pub fn grouped_matmul(
    b: &mut Builder,
    [x, weights, groups]: [Value; 3],
    bias: Option<Value>,
) -> Result {
    let ([rows, _], [count, _, columns]) = (dimensions(b, x)?, dimensions(b, weights)?);
    let [_, picks] = dimensions(b, groups)?;
    let products = b.matmul(x, weights)?;
    let products = b.permute(products, &[1, 0, 2])?;
    let bias =
        bias.map(|x| b.conform(x, &[count, columns.clone()], "there is not one bias per group"));
    let products = plus(b, products, bias.transpose()?)?;
    let groups =
        b.conform(groups, &[rows.clone(), picks.clone()], "the indices do not fit the rows")?;
    let groups = with_axis(b, groups, 2)?;
    let groups = b.broadcast_to(groups, &[rows, picks, columns])?;
    Places::along(b, products, 1, groups)?.gather(b, products)
}

/// The squared distance from each row of one matrix to each row of another, by one product.
pub fn squared_distances(b: &mut Builder, [x, y]: [Value; 2]) -> Result {
    ensure!(rank(b, x) == 2 && rank(b, y) == 2, Model, "it needs two matrices");
    ensure!(b.dtype(x).is_float(), Model, "it does not apply to {}", b[x].ty);
    widened(b, x, |b, x| {
        let y = b.cast(y, b.dtype(x))?;
        let y = b.transpose(y)?;
        let products = b.matmul(x, y)?;
        formula(b, [x, y, products], |[x, y, products]| {
            let lengths = (x * x).reduce(ReduceOp::Sum, &[1]) + (y * y).reduce(ReduceOp::Sum, &[0]);
            // Rounding can leave a small distance negative.
            (lengths - products * 2.0).max(0.0)
        })
    })
}

/// The sums of products along an axis of two tensors of one shape, which does not remain.
pub fn dot_along(b: &mut Builder, [x, y]: [Value; 2], axis: usize) -> Result {
    let products = b.binary(Mul, x, y)?;
    reduced(b, ReduceOp::Sum, products, &[axis])
}

/// Sums products over pairs of axes, which broadcast. The first tensor's other axes come first.
pub fn tensordot(b: &mut Builder, both: [Value; 2], summed: [&[usize]; 2]) -> Result {
    ensure!(summed[0].len() == summed[1].len(), Model, "the axes do not come in pairs");
    let sizes = |b: &Builder, x, axes: &[usize]| -> Vec<Size> {
        axes.iter().map(|&axis| b.shape(x)[axis].clone()).collect()
    };
    let [first, second] = [0, 1].map(|at| sizes(b, both[at], summed[at]));
    let (inner, mut shape) = (b.broadcast_shapes(&first, &second)?, Vec::new());
    let [left, right] = [0, 1].map(|at| {
        let others = Vec::from_iter((0..rank(b, both[at])).filter(|x| !summed[at].contains(x)));
        let outer = sizes(b, both[at], &others);
        let x = b.permute(both[at], &[&others, summed[at]].concat())?;
        let x = b.broadcast_to(x, &[&outer[..], &inner].concat())?;
        shape.extend_from_slice(&outer);
        b.reshape(x, &[outer.iter().product(), inner.iter().product()])
    });
    let right = b.transpose(right?)?;
    let product = b.matmul(left?, right)?;
    b.reshape(product, &shape)
}

/// The Kronecker product: `y` times each element of `x`, as blocks.
pub fn kronecker(b: &mut Builder, both: [Value; 2]) -> Result {
    let count = rank(b, both[0]).max(rank(b, both[1]));
    let [outer, inner] = both.map(|x| [&vec![Size::ONE; count - rank(b, x)], b.shape(x)].concat());
    let x =
        b.reshape(both[0], &Vec::from_iter(outer.iter().flat_map(|n| [n.clone(), Size::ONE])))?;
    let y =
        b.reshape(both[1], &Vec::from_iter(inner.iter().flat_map(|n| [Size::ONE, n.clone()])))?;
    let blocks = b.binary(Mul, x, y)?;
    b.reshape(blocks, &Vec::from_iter(outer.iter().zip(&inner).map(|(m, n)| m * n)))
}

/// The cross products of the vectors along an axis of two tensors of one shape.
pub fn cross(b: &mut Builder, both: [Value; 2], axis: usize) -> Result {
    b.require(Condition::equal(&b.shape(both[0])[axis], 3), "the vectors are not of length 3")?;
    formula(b, both, |both| {
        let turned = |by: i64| both.map(|x| x.with(|b, x| roll(b, x, axis, &by.into())));
        let ([x_next, y_next], [x_last, y_last]) = (turned(2), turned(1));
        x_next * y_last - x_last * y_next
    })
}
