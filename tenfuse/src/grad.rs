//! Gradients of a graph.

use tenfuse_ir::{Graph, Result};
use tenfuse_passes::{Differentiated, differentiate};

use crate::load::reading;

/// What [`grad_with`] computes besides the plain gradient.
#[derive(Clone, Debug, Default)]
pub struct GradOptions {
    cotangent: Option<String>,
}

impl GradOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Computes a vector-Jacobian product. The graph gets an input of this name, with the type of
    /// the output, that weighs each element of the output.
    #[must_use]
    pub fn cotangent(mut self, input: &str) -> Self {
        self.cotangent = Some(input.into());
        self
    }
}

/// The graph with one more output, `d{of}_d{name}`, for each input or weight that `wrt` names.
///
/// An output that is not a scalar is summed. A name that is an integer, or that the output does not
/// depend on, gets zeros. The result can be differentiated again.
///
/// ```
/// # fn main() -> tenfuse::Result<()> {
/// # let graph = tenfuse::load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/models/scale.tfir"))?;
/// let graph = tenfuse::grad(&graph, "y", &["x"])?; // y = 2 * x
/// let module = tenfuse::compile(&graph, &tenfuse::CompileOptions::new())?;
/// let outputs = module.run(&[("x", tenfuse::Tensor::new(&[2], vec![1.0f32, 5.0])?)])?;
/// assert_eq!(outputs.get("dy_dx")?.values::<f32>()?[..], [2.0, 2.0]);
/// # Ok(())
/// # }
/// ```
pub fn grad(graph: &Graph, of: &str, wrt: &[impl AsRef<str>]) -> Result<Graph> {
    grad_with(graph, of, wrt, &GradOptions::new())
}

/// As [`grad`], with options.
pub fn grad_with(
    graph: &Graph,
    of: &str,
    wrt: &[impl AsRef<str>],
    options: &GradOptions,
) -> Result<Graph> {
    let wrt: Vec<&str> = wrt.iter().map(AsRef::as_ref).collect();
    let Differentiated { mut builder, gradients, .. } =
        reading(graph, || differentiate(graph, of, &wrt, options.cotangent.as_deref()))?;
    for (name, (_, gradient)) in wrt.iter().zip(gradients) {
        builder.output(&format!("d{of}_d{name}"), gradient)?;
    }
    builder.finish()
}
