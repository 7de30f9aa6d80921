//! Keeping some elements, so that the size of the result depends on data.

use tenfuse_ops::{flat, select};

use super::prelude::*;

functions! {
    /// The elements at which the bool `mask` holds, as a vector. The two broadcast.
    masked_select(x, mask) = build([x, mask], |b, [x, mask]| {
        ensure!(b.dtype(mask) == DType::Bool, Model, "the mask must hold bools");
        select::masked(b, x, mask)
    });
}

/// The distinct slices along an axis, or without one the distinct elements: `sorted`, or else in order
/// of appearance. All NaNs count as one.
///
/// After them come which of them each slice or element of `x` is, how often each appears, and where
/// each first does.
#[track_caller]
pub fn unique(x: impl Into<Var>, position: Option<i64>, sorted: bool) -> [Var; 4] {
    let x = &x.into();
    several(try_step("unique", &[x], || {
        build_all([x], |b, [x]| {
            let shape = b.shape(x).to_vec();
            let (x, at) = match position {
                Some(position) => (x, axis(position, rank(b, x))?),
                None => (flat(b, x)?, 0),
            };
            let [distinct, firsts, inverse, counts] = select::unique(b, x, at, sorted)?;
            let inverse = if position.is_some() { inverse } else { b.reshape(inverse, &shape)? };
            Ok([distinct, inverse, counts, firsts])
        })
    }))
}
