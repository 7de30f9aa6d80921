//! What another crate needs in order to add a pass or a target.
//!
//! A pass is a function from a [`Graph`] to one with the same inputs and outputs,
//! usually written with [`rewrite`], and given to
//! [`CompileOptions::custom_pass`](crate::CompileOptions::custom_pass). A target implements
//! [`Target`], [`Device`] and [`Queue`], and is given to
//! [`CompileOptions::custom_target`](crate::CompileOptions::custom_target).
//!
//! ```
//! use tenfuse::extend::{BinaryOp, Op, rewrite};
//!
//! // Adds, where the model multiplies by 2.
//! let options = tenfuse::CompileOptions::new().custom_pass(|graph| {
//!     rewrite(graph, |b, site| match (&site.node.op, site.inputs) {
//!         (Op::Binary(BinaryOp::Mul), &[x, y]) if b.splat(y).is_some_and(|y| y.to_f64() == 2.0) => {
//!             b.binary(BinaryOp::Add, x, x).map(Some)
//!         }
//!         _ => Ok(None),
//!     })
//! });
//! # let graph = tenfuse::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../tenfuse/tests/models/scale.tfir"))?;
//! assert!(tenfuse::emit(&graph, "optimized", &options)?.contains("add %x, %x"));
//! # Ok::<(), tenfuse::Error>(())
//! ```
//!
//! # What may change
//!
//! A compatible release may add trait methods that have defaults, variants of enums, and fields of
//! structs. The compiler makes you allow for that. In a wildcard arm, a pass should leave the node
//! alone and a target should return an error. A variant never gains fields, unless it is marked
//! `non_exhaustive` itself.
//!
//! A new field changes what a kernel means only for a target that accepts a new kind of [`Claim`],
//! so decline those that you do not know. Which nodes and kernels a model turns into is not stable.

pub use tenfuse_host::HostBuffer;
pub use tenfuse_ir::graph::{
    BlockSpec, Control, ConvSpec, Input, Lookup, Output, Span, WindowSpec,
};
pub use tenfuse_ir::{
    Address, Atom, BinaryOp, Builder, Claim, CompareOp, Composite, Condition, Device, Fault, Guard,
    Launch, Memory, Node, Op, Origin, PackJob, PeakRates, Queue, Real, ReduceOp, Relation, Source,
    Target, Term, UnaryOp, Value, kernel,
};
pub use tenfuse_passes::Site;

use tenfuse_ir::ensure;

use crate::{Graph, Result};

/// Copies the live nodes of `graph`, except where `rule` gives a value of the same type instead.
///
/// The result is verified, in every build.
pub fn rewrite(
    graph: &Graph,
    mut rule: impl FnMut(&mut Builder, &Site<'_>) -> Result<Option<Value>>,
) -> Result<Graph> {
    // Our own passes copy a node on trust. But a rule could swap the builder for one without the
    // guards that keep kernels within their buffers, so here each node is checked again.
    let rewritten = tenfuse_passes::rewrite(graph, |b, site| {
        let Some(value) = rule(b, site)? else {
            return b.add(site.node.op.clone(), site.inputs).map(Some);
        };
        let is_known = b.nodes().next_back().is_some_and(|(last, _)| value <= last);
        ensure!(is_known, Model, "the rule gave a value of another graph");
        Ok(Some(value))
    })?;
    rewritten.verified_rewrite_of(graph)
}
