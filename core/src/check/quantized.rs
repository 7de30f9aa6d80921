//! Measuring what quantisation loses, and in which layers.

use std::fmt;

use tenfuse_ir::text::printable;
use tenfuse_ir::{DType, Graph, Result, Scalar, Tensor};
use tenfuse_passes::quantize::{Label, Quantizer};

use super::{compare, relative_error};
use crate::load::reading;
use crate::quantize::{prepare, with_saved_options};
use crate::{CompileOptions, Outputs, QuantizeOptions, Scheme, compile};

/// The layers that printing lists.
const SHOWN: usize = 10;

/// The outcome of [`check_quantized`]. Printing it lists the outputs and the worst layers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Losses {
    /// Each output's name and error with every layer quantised: the norm of the difference over the
    /// norm of the original's value. It is infinite if a shape, an integer or a NaN differs.
    pub errors: Vec<(String, f64)>,
    /// The layers, from the one that loses most.
    pub layers: Vec<LayerLoss>,
}

/// What one product, convolution or embedding loses.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerLoss {
    /// The name of the source node.
    pub node: String,
    /// Its operator.
    pub op: String,
    /// The name of its weight.
    pub weight: String,
    /// The bits in each code of that weight.
    pub bits: usize,
    /// The error in the model's outputs if this layer alone is quantised. It is the root mean square
    /// of the outputs' relative errors, each weighted by its number of elements.
    pub error: f64,
}

impl fmt::Display for Losses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, error) in &self.errors {
            writeln!(f, "{}: relative error {error:.1e} from the original", printable(name))?;
        }
        let (shown, count) = (&self.layers[..self.layers.len().min(SHOWN)], self.layers.len());
        writeln!(
            f,
            "the layers that lose most, each quantised alone ({} of {count})",
            shown.len()
        )?;
        shown.iter().try_for_each(|LayerLoss { node, op, weight, bits, error }| {
            let [node, op, weight] = [node, op, weight].map(|name| printable(name));
            writeln!(f, "  {error:.1e}  node '{node}' ({op}), weight '{weight}' in {bits} bits")
        })
    }
}

/// Quantises a graph, and compares the result with the original on these inputs. It ranks the
/// layers by what each does to the outputs, which shows what to [`keep`](QuantizeOptions::keep).
///
/// The model runs once for each layer, so small inputs are best.
pub fn check_quantized(
    graph: &Graph,
    scheme: Scheme,
    quantizing: &QuantizeOptions,
    inputs: &[(impl AsRef<str>, Tensor)],
    options: &CompileOptions,
) -> Result<Losses> {
    let mut inputs: Vec<_> = inputs.iter().map(|(name, x)| (name.as_ref(), x.clone())).collect();
    let run = |graph: &Graph| compile(graph, options)?.run_with(&inputs, &quantizing.run);
    let expected = run(graph)?;
    let quantizer = reading(graph, || prepare(graph, scheme, quantizing))?;
    let errors = compare(&run(&with_saved_options(quantizer.quantized()?, graph))?, &expected)?;

    let (switched, labels) = quantizer.switched()?;
    let bar = quantizing.bar("comparing layers", labels.len());
    let module = compile(&with_saved_options(switched, graph), options)?;
    let layers = bar.wrap_iter(labels.into_iter()).zip(0..).map(|(label, position)| {
        inputs.push((Quantizer::SWITCH, Scalar::from_int(DType::I64, position).into()));
        let outputs = module.run_with(&inputs, &quantizing.run)?;
        inputs.pop();
        let Label { node, op, weight, bits } = label;
        Ok(LayerLoss { node, op, weight, bits, error: pooled_error(&outputs, &expected) })
    });
    let mut layers: Vec<LayerLoss> = layers.collect::<Result<_>>()?;
    layers.sort_by(|a, b| b.error.total_cmp(&a.error));
    Ok(Losses { errors, layers })
}

/// An output of integers, such as labels, counts by the share of them that differ.
fn pooled_error(got: &Outputs, expected: &Outputs) -> f64 {
    let (mut squares, mut count) = (0.0, 0.0);
    for ((_, got), (_, want)) in got.iter().zip(expected.iter()) {
        count += want.len() as f64;
        squares += if want.dtype().is_float() || got.shape() != want.shape() {
            relative_error(got, want).powi(2) * want.len().max(1) as f64
        } else {
            got.scalars().zip(want.scalars()).filter(|(a, b)| a != b).count() as f64
        };
    }
    (squares / count.max(1.0)).sqrt()
}
