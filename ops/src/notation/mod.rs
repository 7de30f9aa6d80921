//! Operators that are written by index notation, such as `c[i, j] = sum(a[i, r] * b[r, j] for r)`.
//!
//! The front end traces the *body* once, as a function in which each index is a rank-0 i64. Here each
//! of its nodes is then *lifted*: computed for all values of the indices that it depends on, with an
//! axis for each. A read at affine subscripts becomes a view, and a sum of products becomes a matrix
//! product or a convolution.

mod body;
mod contract;
mod indices;
mod lift;
mod read;

pub use self::body::Notation;
pub use self::lift::spell;
