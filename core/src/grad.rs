//! Gradients of a graph.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tenfuse_ir::graph::{Change, Declared, Given};
use tenfuse_ir::{Builder, Graph, Op, Port, Result, Tensor, ensure};
use tenfuse_passes::{Differentiated, differentiate, no_such};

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
/// # let graph = tenfuse::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../tenfuse/tests/models/scale.tfir"))?;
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
    let wrt = Vec::from_iter(wrt.iter().map(|name| name.as_ref().to_owned()));
    let mut weights = graph.weights()?;
    weights.retain(|(name, _)| wrt.iter().any(|own| **own == **name));
    let cotangent = options.cotangent.clone();
    graph.changed(Arc::new(Gradient { of: of.into(), wrt, cotangent, weights, rank: None }))
}

#[derive(Clone)]
struct Gradient {
    of: String,
    wrt: Vec<String>,
    cotangent: Option<String>,
    /// Those that `wrt` names. A variant lacks the weights of a branch that it never takes.
    weights: Vec<(Arc<str>, Tensor)>,
    /// The rank of the cotangent, in the variant for a call.
    rank: Option<usize>,
}

impl Gradient {
    fn output(&self, name: &str) -> String {
        format!("d{}_d{name}", self.of)
    }

    fn rank_in(&self, given: &Given<'_>) -> Option<usize> {
        Some(given.tensor(self.cotangent.as_ref()?)?.shape().len())
    }

    /// An output whose rank depends on data is flat. This gives it the rank of the cotangent.
    fn unflatten(&self, b: &mut Builder) -> Result<()> {
        let beside = Graph::shape_output(&self.of);
        let shape = b.outputs().iter().find(|output| output.name == beside).map(|x| x.value);
        let Some((shape, rank)) = shape.zip(self.rank) else { return Ok(()) };
        b.set_origin(b[shape].origin.clone());
        let shape =
            b.conform(shape, &[rank.into()], "the cotangent does not have the output's rank")?;
        let shape = b.measure(shape)?;
        for output in b.take_outputs().into_iter().filter(|output| output.name != beside) {
            let is_flat = output.name == self.of;
            let value = if is_flat { b.reshape(output.value, &shape)? } else { output.value };
            b.output(&output.name, value)?;
        }
        Ok(())
    }
}

impl Change for Gradient {
    fn whole(&self, graph: &Graph) -> Result<Graph> {
        let own = FxHashSet::from_iter(graph.weight_views().into_iter().map(|(name, _)| name));
        let mut b = Builder::from(graph.clone());
        for (name, tensor) in self.weights.iter().filter(|(name, _)| !own.contains(name)) {
            b.add(Op::weight(name.clone(), tensor.clone(), true), &[])?;
        }
        self.unflatten(&mut b)?;
        let (whole, wrt) = (b.finish()?, Vec::from_iter(self.wrt.iter().map(String::as_str)));
        let Differentiated { mut builder, gradients, .. } =
            reading(graph, || differentiate(&whole, &self.of, &wrt, self.cotangent.as_deref()))?;
        for (name, (_, gradient)) in wrt.iter().zip(gradients) {
            builder.output(&self.output(name), gradient)?;
        }
        builder.finish()
    }

    fn fitted(&self, given: &Given<'_>) -> Option<Arc<dyn Change>> {
        Some(Arc::new(Self { rank: Some(self.rank_in(given)?), ..self.clone() }))
    }

    fn serves(&self, given: &Given<'_>) -> bool {
        self.rank.zip(self.rank_in(given)).is_none_or(|(own, given)| own == given)
    }

    fn deferred(&self, stub: &Graph, Declared { outputs, .. }: &mut Declared) -> Result<Graph> {
        let find = |what: &str, ports: &[Port], name: &str| {
            let found = ports.iter().find(|port| port.name == name).map(|port| port.ty.clone());
            found.ok_or_else(|| no_such(what, name, ports.iter().map(|port| port.name.as_str())))
        };
        let ty = find("output", outputs, &self.of)?;
        ensure!(ty.dtype.is_float(), Input, "output '{}' has no derivative: it is {ty}", self.of);
        let sources = [stub.input_ports(), stub.output_ports()].concat();
        for name in &self.wrt {
            outputs.push(Port::new(self.output(name), find("input or weight", &sources, name)?));
        }
        let mut b = Builder::from(stub.clone());
        self.cotangent.iter().try_for_each(|name| b.input(name, ty.clone(), None).map(drop))?;
        b.finish()
    }
}
