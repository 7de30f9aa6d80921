//! The trigonometric and hyperbolic functions that are not primitives.

use tenfuse_ops::elementary;

use super::elementwise::binary_in;
use super::prelude::*;
use super::promote::{common, in_reals, real};

functions! {
    /// The tangent.
    tan(x) = in_reals(x, elementary::tan);
    /// The inverse sine, which is NaN outside `-1..=1`.
    asin(x) = in_reals(x, elementary::asin);
    /// The inverse cosine, which is NaN outside `-1..=1`.
    acos(x) = in_reals(x, elementary::acos);
    /// The inverse tangent.
    atan(x) = in_reals(x, elementary::atan);
    /// The angle of the point `(x, y)`, from -π to π. The signs of zeros count, and at the origin the
    /// gradient is 0.
    atan2(y, x) = binary_in(real(common(&[y, x])?), [y, x], elementary::atan2);
    /// The hyperbolic sine.
    sinh(x) = in_reals(x, elementary::sinh);
    /// The hyperbolic cosine.
    cosh(x) = in_reals(x, elementary::cosh);
    /// The inverse hyperbolic sine.
    asinh(x) = in_reals(x, elementary::asinh);
    /// The inverse hyperbolic cosine, which is NaN below 1.
    acosh(x) = in_reals(x, elementary::acosh);
    /// The inverse hyperbolic tangent, which is NaN outside `-1..=1`.
    atanh(x) = in_reals(x, elementary::atanh);
}
