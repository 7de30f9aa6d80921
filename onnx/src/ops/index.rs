//! Gathers and scatters.

use tenfuse_ops::index::Places;

use super::prelude::*;

pub fn gather(b: &mut Builder, n: &mut Call) -> Result {
    let [x, indices] = n.operands()?;
    let axis = n.axis(0, rank(b, x))?;
    // One constant index that is provably in range is a view.
    let index = b.splat(indices).filter(|_| rank(b, indices) == 0).and_then(|x| x.to_int());
    if let (Some(index), Some(size)) = (index, b.shape(x)[axis].as_const())
        && (-i128::from(size)..size.into()).contains(&index)
    {
        let row = b.slice(x, axis, Span::new((index as i64).rem_euclid(size), 1))?;
        return without_axes(b, row, &[axis]);
    }
    b.take(x, indices, axis)
}

pub fn elements(b: &mut Builder, n: &mut Call) -> Result<Places> {
    let [x, indices] = n.operands()?;
    Places::along(b, x, n.axis(0, rank(b, x))?, indices)
}

pub fn gather_nd(b: &mut Builder, n: &mut Call) -> Result {
    let ([x, indices], batch) = (n.operands()?, n.int("batch_dims")?.unwrap_or(0));
    ensure!((0..rank(b, x) as i64).contains(&batch), Model, "batch_dims cannot be {batch}");
    // The length of the tuples decides the rank of the result.
    let mut width = rank(b, x) - batch as usize;
    if let Some(given) = b.shape(indices).last().filter(|size| size.as_const().is_none()).cloned() {
        let complaint = "the index tuples have another length";
        while width > 1
            && !n.folder().presume_rank(b, Condition::equal(&given, width), complaint)?
        {
            width -= 1;
        }
    }
    let indices = with_width(b, indices, width)?;
    Places::tuples(b, x, indices, batch as usize)?.gather(b, x)
}

/// Tuples of indices. If their length varies, it is required to be `width`.
fn with_width(b: &mut Builder, indices: Value, width: usize) -> Result {
    match b.shape(indices).split_last() {
        Some((given, outer)) if given.as_const().is_none() => {
            let shape = [outer, &[width.into()]].concat();
            b.conform(indices, &shape, "the index tuples have the wrong length")
        }
        _ => Ok(indices),
    }
}

pub fn scatter(b: &mut Builder, n: &mut Call, by_tuples: bool) -> Result {
    use ReduceOp::*;
    let [x, indices, updates] = n.operands()?;
    let places = if by_tuples {
        let width = (rank(b, x) + rank(b, indices)).saturating_sub(rank(b, updates) + 1);
        with_width(b, indices, width).and_then(|indices| Places::tuples(b, x, indices, 0))?
    } else {
        elements(b, n)?
    };
    if n.string("reduction")? == Some("mean") {
        return places.scatter_mean(b, [x, updates], true);
    }
    let all = [
        ("none", None),
        ("add", Some(Sum)),
        ("mul", Some(Prod)),
        ("max", Some(Max)),
        ("min", Some(Min)),
    ];
    places.scatter(b, [x, updates], n.choice("reduction", &all)?)
}

pub fn reverse_sequence(b: &mut Builder, n: &mut Call) -> Result {
    let [x, lengths] = n.operands()?;
    let given = [n.int("batch_axis")?.unwrap_or(1), n.int("time_axis")?.unwrap_or(0)];
    let axes = ops::axes(&given, rank(b, x))?;
    ops::index::reverse_within(b, x, lengths, [axes[0], axes[1]])
}
