//! Spellings, in primitives, of the operations that more than one front end offers.
//!
//! Unlike a [`Composite`](crate::Composite), a spelling leaves no name in the graph.

mod einsum;
pub mod formula;
pub mod pad;
mod parts;
pub mod quantize;
pub mod resize;
pub mod scale;
mod transposed;
pub mod window;

pub use self::einsum::einsum;
pub use self::parts::{
    Repeated, along_axis, combined, coordinates, never_from_end, position_where, positions_where,
    rank, repeat, reversed, stack, top_k, widened, with_size, without_axes,
};
