//! Passes from graph to graph that keep its meaning and make it cheaper. Each is one function.

mod algebra;
mod attention;
mod chains;
mod constants;
mod custom_gradients;
mod equal_sizes;
mod inference;
mod products;
mod recognize;
mod scales;
mod sharing;

pub(crate) use self::algebra::algebra;
pub(crate) use self::attention::recognize_attention;
pub(crate) use self::chains::cut_views;
pub(crate) use self::constants::{fold_constants, fold_inlined_constants, freeze, materialize};
pub use self::custom_gradients::drop_custom_gradients;
pub(crate) use self::equal_sizes::equal_sizes;
pub(crate) use self::inference::simplify_inference;
pub(crate) use self::products::{Evaluate, fold_products};
pub(crate) use self::recognize::recognize;
pub(crate) use self::scales::fold_scales;
pub(crate) use self::sharing::{common_subexpressions, dead_code};
