//! ONNX's conventions for each operator: its name, attributes, defaults and types. What it computes is
//! in `tenfuse_ops`.

mod activation;
mod arithmetic;
mod attention;
mod coded;
mod create;
mod experts;
mod forerunners;
mod fused;
mod gates;
mod grouped_query;
mod index;
mod legacy;
mod linear;
mod microsoft;
mod narrow;
mod normalize;
mod packed;
mod pad;
mod prelude;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod resize;
mod sample;
mod select;
mod sequence;
mod shape;
mod signal;
mod slice;
mod stateful;
mod table;
mod transformers;
mod window;

pub(crate) use self::random::may_draw;
pub(crate) use self::sequence::required_element;
pub(crate) use self::table::{exists, import};
