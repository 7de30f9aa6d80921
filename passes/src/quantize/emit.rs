//! Building the quantised graph.

use rustc_hash::FxHashMap;
use tenfuse_ir::formula::formula;
use tenfuse_ir::graph::{BlockMatrix, BlockSpec, Lineage};
use tenfuse_ir::{
    Builder, CompareOp, Composite, DType, Graph, Op, ReduceOp, Result, Scalar, Tensor, Value,
};
use tenfuse_ops::quantize::{centred, dequantize, over_own_range, quantize};

use super::activations::moves;
use super::encode::{Format, Stored};
use super::layers::{Layers, weight_name};
use super::ranges::Coding;
use super::{Layer, Role, Selection, parts, source_of};
use crate::pattern::Pattern;
use crate::rewrite::{Site, rewrite};
use crate::simplify::dead_code;
use crate::training::weights_to_inputs;

/// A selection with all its codes and scales chosen.
pub struct Quantizer {
    pub(super) selection: Selection,
    /// One for each of the selection's matrices.
    pub(super) stored: Vec<Stored>,
    /// One for each of its points.
    pub(super) codings: Vec<Coding>,
}

/// What a user knows a layer by.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Label {
    /// The name of its source node.
    pub node: String,
    /// That node's operator.
    pub op: String,
    /// The name of its weight.
    pub weight: String,
    /// The bits in each code of that weight.
    pub bits: usize,
}

impl Quantizer {
    /// The input of [`Quantizer::switched`]: an i64 of rank 0.
    pub const SWITCH: &str = "quantised layer";

    /// The quantised graph.
    pub fn quantized(&self) -> Result<Graph> {
        self.rebuild(|part, b, site| part.replace(b, site))
    }

    /// A graph in which only one layer is quantised, and the layers. The further input
    /// [`Quantizer::SWITCH`] gives that one's position among them, so one compile serves for all.
    pub fn switched(&self) -> Result<(Graph, Vec<Label>)> {
        let switch = (Self::SWITCH.into(), Tensor::from(Scalar::from_int(DType::I64, 0)));
        let (mut labels, mut positions) = (Vec::new(), FxHashMap::default());
        let graph = self.rebuild(|part, b, site| {
            let Some(rounded) = part.layer_alone(b, site)? else { return Ok(None) };
            let position = *positions.entry(part.label(site.value)).or_insert_with_key(|label| {
                labels.push(label.clone());
                labels.len() - 1
            });
            let chosen = b.add(Op::weight(Self::SWITCH, switch.1.clone(), false), &[])?;
            let position = b.number(chosen, position as f64);
            let is_chosen = b.compare(CompareOp::Eq, chosen, position)?;
            let exact = b.copy(site.node, site.inputs);
            b.select(is_chosen, rounded, exact).map(Some)
        })?;
        Ok((weights_to_inputs(&graph, &[switch])?, labels))
    }

    fn rebuild(
        &self,
        mut rule: impl FnMut(&mut Part, &mut Builder, &Site) -> Result<Option<Value>>,
    ) -> Result<Graph> {
        let root = &self.selection.graph;
        let mut remaining = parts(root).zip(&self.selection.layers);
        root.map_functions(|_| {
            let (graph, layers) = remaining.next().expect("each part has its layers");
            let points = self.selection.activations.points.iter().copied().zip(&self.codings);
            let points = points.filter(|_| std::ptr::eq(graph, root)).collect();
            let (weights, coded) = Default::default();
            let mut part = Part { quantizer: self, graph, layers, points, weights, coded };
            dead_code(&rewrite(graph, |b, site| rule(&mut part, b, site))?)
        })
    }
}

/// The graph or one of its functions, as it is being rebuilt.
///
/// The copy of an activation is not rounded, so outputs and kept nodes get all its precision. Other
/// readers take its codes from `coded`.
struct Part<'a> {
    quantizer: &'a Quantizer,
    graph: &'a Graph,
    layers: &'a Layers,
    points: FxHashMap<Value, &'a Coding>,
    /// The codes and the scales of each matrix that is in use here.
    weights: FxHashMap<usize, [Value; 2]>,
    /// By the value in the old graph.
    coded: FxHashMap<Value, Coded>,
}

/// An activation as u8.
#[derive(Clone, Copy)]
struct Coded {
    codes: Value,
    coding: Coding,
}

impl Coding {
    fn operands(self, b: &mut Builder) -> [Value; 2] {
        let scale = b.scalar(Scalar::from_f64(DType::F32, self.scale.into()));
        [scale, b.scalar(Scalar::from_int(DType::U8, self.zero.into()))]
    }

    fn encode(self, b: &mut Builder, x: Value) -> Result<Value> {
        let (x, [scale, zero]) = (b.cast(x, DType::F32)?, self.operands(b));
        quantize(b, x, scale, zero)
    }
}

impl Coded {
    fn decode(self, b: &mut Builder, dtype: DType) -> Result<Value> {
        let [scale, zero] = self.coding.operands(b);
        dequantize(b, self.codes, scale, Some(zero), dtype)
    }
}

impl Part<'_> {
    fn replace(&mut self, b: &mut Builder, site: &Site) -> Result<Option<Value>> {
        let (graph, layer) = (self.graph, self.layers.get(&site.value).copied());
        let moved = self.moved(b, site.value)?;
        let is_exact = match site.node.op {
            Op::Conv(_) => layer.is_none(),
            // It may be the padding of a max pool, whose codes `moved` makes at its end.
            Op::Pad(_) if graph.float(site.node.inputs[1]) == Some(f64::NEG_INFINITY) => true,
            _ => moved.is_some() || self.quantizer.selection.keep.holds(graph, site.value),
        };
        let mut inputs = site.inputs.to_vec();
        for (input, &old) in inputs.iter_mut().zip(&site.node.inputs).filter(|_| !is_exact) {
            if let Some(coded) = self.coded(b, old)? {
                // An input is stored as floats anyway, so only convolutions gain by its codes.
                let is_conv = layer.is_some_and(|layer| layer.role == Role::Filter);
                if is_conv || !matches!(graph[graph.base(old)].op, Op::Input(_)) {
                    *input =
                        coded.decode(b, if is_conv { DType::F32 } else { graph.dtype(old) })?;
                }
            }
        }
        let copy = match layer {
            Some(layer) => self.layer(b, site, layer, &inputs)?,
            None => b.copy(site.node, &inputs),
        };
        if let Some(&&coding) = self.points.get(&site.value) {
            // The parts of a join are rounded as they are made, and only bytes are copied.
            let codes = if matches!(site.node.op, Op::Concat(_)) {
                let parts = inputs.iter().map(|&part| coding.encode(b, part));
                let parts: Vec<Value> = parts.collect::<Result<_>>()?;
                b.add(site.node.op.clone(), &parts)?
            } else {
                coding.encode(b, copy)?
            };
            self.coded.insert(site.value, Coded { codes, coding });
        } else {
            self.coded.extend(moved.map(|moved| (site.value, moved)));
        }
        Ok(Some(copy))
    }

    /// The codes of an earlier value, if it has any. An input gets them when it is first read.
    fn coded(&mut self, b: &mut Builder, value: Value) -> Result<Option<Coded>> {
        if let (&Op::Input(position), Some(&&coding), None) =
            (&self.graph[value].op, self.points.get(&value), self.coded.get(&value))
        {
            let codes = coding.encode(b, b.inputs()[position].value)?;
            self.coded.insert(value, Coded { codes, coding });
        }
        Ok(self.coded.get(&value).copied())
    }

    /// The codes of a value that only moves the elements of one that has codes.
    fn moved(&mut self, b: &mut Builder, value: Value) -> Result<Option<Coded>> {
        let graph = self.graph;
        let steps =
            moves(graph, value).filter(|_| !self.quantizer.selection.keep.holds(graph, value));
        let Some(steps) = steps else { return Ok(None) };
        let Some(Coded { mut codes, coding }) = self.coded(b, graph[steps[0]].inputs[0])? else {
            return Ok(None);
        };
        for node in steps.into_iter().map(|step| &graph[step]) {
            codes = match &node.op {
                Op::Pad(_) => {
                    let is_zero = graph.float(node.inputs[1]) == Some(0.0);
                    let fill = b.number(codes, if is_zero { coding.zero.into() } else { 0.0 });
                    b.add(node.op.clone(), &[codes, fill])?
                }
                Op::Composite(Composite::FirstMax(axes)) => b.reduce(ReduceOp::Max, codes, axes)?,
                op => b.add(op.clone(), &[codes])?,
            };
        }
        Ok(Some(Coded { codes, coding }))
    }

    /// A layer that rounds its own input, in a graph that is otherwise exact.
    fn layer_alone(&mut self, b: &mut Builder, site: &Site) -> Result<Option<Value>> {
        let Some(&layer) = self.layers.get(&site.value) else { return Ok(None) };
        let (graph, mut inputs) = (self.graph, site.inputs.to_vec());
        let mut sources = std::iter::successors(Some(site.node.inputs[0]), |&value| {
            Some(graph[moves(graph, value)?[0]].inputs[0])
        });
        let point = sources.find_map(|source| self.points.get(&source));
        if let Some(&&coding) = point.filter(|_| layer.role == Role::Filter) {
            let codes = coding.encode(b, inputs[0])?;
            inputs[0] = Coded { codes, coding }.decode(b, DType::F32)?;
        }
        self.layer(b, site, layer, &inputs).map(Some)
    }

    fn layer(
        &mut self,
        b: &mut Builder,
        site: &Site,
        layer: Layer,
        inputs: &[Value],
    ) -> Result<Value> {
        let (selection, ty) = (&self.quantizer.selection, &site.node.ty);
        let [codes, scale] = self.weights(b, layer.matrix)?;
        let blocks = match selection.formats[layer.matrix] {
            Format::Blocks { bits, block } => {
                let spec = BlockSpec::new(bits, block).rounding(true);
                let depth = selection.matrices[layer.matrix].depth;
                Some(BlockMatrix { spec, depth, codes, scale, zero: None })
            }
            Format::Channels { .. } => None,
        };
        let product = |b: &mut Builder, x: Value| match blocks {
            Some(matrix) => matrix.product(b, x),
            None => product_by_rows(b, x, codes, scale),
        };
        let result = match layer.role {
            Role::Right => product(b, inputs[0])?,
            Role::Left => {
                let x = b.transpose(inputs[1])?;
                let y = product(b, x)?;
                b.transpose(y)?
            }
            Role::Table => {
                let indices = b.unbroadcast(inputs[1]);
                let shape = b.shape(indices)[..ty.rank() - 1].to_vec();
                let indices = b.reshape(indices, &shape)?;
                blocks.expect("a table is in blocks").rows(b, indices)?
            }
            Role::Filter => {
                let shape = self.graph.shape(site.node.inputs[1]);
                let (codes, scale) = (b.reshape(codes, shape)?, b.along(scale, 0, shape.len())?);
                let filters = dequantize(b, codes, scale, None, b.dtype(inputs[0]))?;
                b.add(site.node.op.clone(), &[inputs[0], filters])?
            }
        };
        let result = b.cast(result, ty.dtype)?;
        b.broadcast_to(result, &ty.shape)
    }

    /// They are buffers, so that nothing trains them or takes them for float weights.
    fn weights(&mut self, b: &mut Builder, position: usize) -> Result<[Value; 2]> {
        if let Some(&known) = self.weights.get(&position) {
            return Ok(known);
        }
        let (matrix, reader) = (&self.quantizer.selection.matrices[position], b.origin().clone());
        let Stored { codes, scales } = &self.quantizer.stored[position];
        b.set_origin(matrix.origin.clone());
        let mut declare = |kind: &str, tensor: &Tensor| {
            let (name, lineage) = (format!("{}.{kind}", matrix.name), Lineage::new(true, [""; 0]));
            b.add(Op::weight_with(name, tensor.clone(), false, lineage), &[])
        };
        let values = [declare("codes", codes)?, declare("scales", scales)?];
        b.set_origin(reader);
        self.weights.insert(position, values);
        Ok(values)
    }

    fn label(&self, value: Value) -> Label {
        let (selection, Layer { matrix, leaf, .. }) =
            (&self.quantizer.selection, self.layers[&value]);
        let (node, op) = match source_of(self.graph, value) {
            Some(source) => (source.name.to_string(), source.op.to_string()),
            None => (value.to_string(), self.graph[value].op.name().into()),
        };
        let bits = selection.formats[matrix].bits();
        Label { node, op, weight: weight_name(self.graph, value, leaf), bits }
    }
}

/// `x` times the transpose of a matrix with a scale for each row. Each row of `x` is rounded over its
/// own range, so no result depends on the rest of its batch.
fn product_by_rows(b: &mut Builder, x: Value, codes: Value, scale: Value) -> Result<Value> {
    let (x, last) = (b.cast(x, DType::F32)?, b[x].ty.rank() - 1);
    let [rounded, step, zero] = over_own_range(b, x, &[last])?;
    let (codes, scale) = (b.transpose(codes)?, b.transpose(scale)?);
    let (left, right) = (centred(b, rounded, Some(zero))?, centred(b, codes, None)?);
    let sums = b.matmul(left, right)?;
    formula(b, [sums, step, scale], |[sums, step, scale]| sums.cast(DType::F32) * step * scale)
}
