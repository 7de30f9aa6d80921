//! Lifting each node of a body.

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::{Graph, Node};

use super::body::{Analysis, Leaf, Notation};
use super::contract::{Factor, contract};
use super::indices::{Indices, Lifted, factors, union};
use super::read::{Read, bounds, overhang};
use crate::prelude::*;
use crate::view::Extent;

/// A longer product is not taken apart any further.
const MOST_FACTORS: usize = 16;

/// Adds the nodes that compute `result`, a value of the body that depends on no index. `outer` gives what
/// stands for each weight of the body, and for each input that the notation does not know.
pub fn spell(
    b: &mut Builder,
    (notation, body): (&Notation, &Graph),
    result: Value,
    outer: &mut dyn FnMut(&mut Builder, Value) -> Result,
) -> Result {
    if let Some((_, node)) = body.nodes().find(|(_, node)| node.op.is_barrier()) {
        let what = "control flow, custom gradients or sizes that depend on data";
        bail!(Unsupported, "{}: index notation cannot hold {what}; move them out", node.origin);
    }
    body.guards().iter().try_for_each(|guard| b.guard(guard.clone()))?;
    let (analysis, origin) = (Analysis::new(notation, body, result), b.origin().clone());
    let (all, lifted, reads) = (notation.indices.clone(), Default::default(), Default::default());
    let mut lifter = Lifter { b, body, analysis: &analysis, all, lifted, reads };
    // What needs no read comes first, so that any condition on the indices alone is there to guard one.
    let mut order = Vec::from_iter(body.nodes().filter(|(x, _)| analysis.ways.contains_key(x)));
    let mut from_reads = FxHashSet::default();
    for &(value, node) in &order {
        let follows = analysis.operands(value).iter().any(|x| from_reads.contains(x));
        from_reads.extend((follows || matches!(node.op, Op::Gather(_))).then_some(value));
    }
    order.sort_by_key(|(value, _)| from_reads.contains(value));
    for (value, node) in order {
        lifter.b.set_origin(node.origin.clone());
        let lifted = match (&node.op, notation.leaves.get(&value)) {
            (_, Some(leaf)) => lifter.leaf(leaf),
            (Op::Input(_) | Op::Weight { .. }, _) => outer(lifter.b, value).map(Lifted::fixed),
            _ => lifter.node(value, node),
        };
        lifter.lifted.insert(value, lifted.map_err(|error| error.at(&node.origin))?);
    }
    lifter.b.set_origin(origin);
    let Lifted { value, indices } = &lifter.lifted[&result];
    let fits = indices.is_empty();
    ensure!(fits, Model, "an index is used outside the function that it was given to");
    Ok(*value)
}

struct Lifter<'a> {
    b: &'a mut Builder,
    body: &'a Graph,
    analysis: &'a Analysis<'a>,
    all: Indices,
    lifted: FxHashMap<Value, Lifted>,
    /// The values that are views of a tensor.
    reads: FxHashMap<Value, Read>,
}

impl Lifter<'_> {
    fn leaf(&mut self, leaf: &Leaf) -> Result<Lifted> {
        let (own, element, op) = match leaf {
            &Leaf::Index(at) => {
                return Ok(Lifted { value: iota(self.b, self.all.extent(at))?, indices: vec![at] });
            }
            Leaf::Over { indices, element, op } => (indices, *element, *op),
        };
        if op == Some(ReduceOp::Sum) {
            let factors = self.factors(element);
            if let Some(sum) = contract(self.b, &mut self.all, factors, own)? {
                return Ok(sum);
            }
        }
        let element = &self.lifted[&element];
        let mut indices = union([&element.indices[..]]);
        indices.retain(|index| !own.contains(index));
        let mut value = element.aligned(self.b, &self.all, &[&indices[..], own].concat())?;
        if let Some(op) = op {
            let axes = Vec::from_iter(indices.len()..indices.len() + own.len());
            value = self.b.reduce(op, value, &axes)?;
            value = without_axes(self.b, value, &axes)?;
        }
        Ok(Lifted { value, indices })
    }

    fn factors(&self, product: Value) -> Vec<Factor> {
        let (mut pending, mut factors) = (vec![product], Vec::new());
        while let Some(value) = pending.pop() {
            let node = &self.body[value];
            if node.op == Op::Binary(BinaryOp::Mul) && pending.len() + factors.len() < MOST_FACTORS
            {
                pending.extend(node.inputs.iter().rev());
            } else {
                let (lifted, read) = (self.lifted[&value].clone(), self.reads.get(&value).cloned());
                factors.push(Factor { lifted, read });
            }
        }
        factors
    }

    fn node(&mut self, value: Value, node: &Node) -> Result<Lifted> {
        let operands: Vec<Lifted> = node.inputs.iter().map(|x| self.lifted[x].clone()).collect();
        let indices = union(operands.iter().map(|operand| &operand.indices[..]));
        if indices.is_empty() {
            let operands: Vec<Value> = operands.iter().map(|operand| operand.value).collect();
            return self.b.add(node.op.clone(), &operands).map(Lifted::fixed);
        }
        let (outer, count) = (self.all.extents(&indices), indices.len());
        let shifted = |axes: &[usize]| axes.iter().map(|axis| axis + count).collect::<Vec<_>>();
        let op = match &node.op {
            Op::Gather(_) => return self.gather(value, value, None),
            Op::Select if let Some((read, fill)) = self.padded_read(node) => {
                return self.gather(value, read, Some(fill));
            }
            Op::Reshape(shape) => Op::Reshape([&outer[..], shape].concat()),
            Op::Broadcast(shape) => Op::Broadcast([&outer[..], shape].concat()),
            Op::Permute(order) => Op::Permute((0..count).chain(shifted(order)).collect()),
            Op::Slice(spans) => {
                Op::Slice(outer.iter().map(|len| Span::new(0, len)).chain(spans.clone()).collect())
            }
            Op::Concat(axis) => Op::Concat(axis + count),
            Op::Reduce(op, axes) => Op::Reduce(*op, shifted(axes)),
            Op::Composite(Composite::Clip)
                if operands.iter().all(|x| x.own_shape(self.b).is_empty()) =>
            {
                node.op.clone()
            }
            Op::Composite(
                Composite::Relu | Composite::Gelu | Composite::GeluTanh | Composite::StopGradient,
            ) => node.op.clone(),
            op if op.is_elementwise() => op.clone(),
            op => bail!(
                Unsupported,
                "{} does not apply to a value that depends on an index",
                op.name()
            ),
        };
        let operands = operands.iter().map(|x| x.aligned(self.b, &self.all, &indices));
        let operands: Vec<Value> = operands.collect::<Result<_>>()?;
        Ok(Lifted { value: self.b.add(op, &operands)?, indices })
    }

    /// The read and the other choice, if a select chooses that read exactly where it is within range.
    fn padded_read(&self, select: &Node) -> Option<(Value, Value)> {
        [(1, 2), (2, 1)].into_iter().find_map(|(chosen, other)| {
            let (read, fill) = (select.inputs[chosen], &self.lifted[&select.inputs[other]]);
            let (facts, is_all) = self.analysis.implied(select.inputs[0], chosen == 1);
            let is_plain = matches!(self.body[read].op, Op::Gather(_))
                && self.reads.contains_key(&read)
                && self.b.shape(fill.value).is_empty();
            let (&data, subscripts) = self.body[read].inputs.split_first().filter(|_| is_plain)?;
            let pairs = subscripts.iter().zip(self.body.shape(data));
            let bounds: Vec<Size> =
                pairs.flat_map(|(at, size)| bounds(&self.analysis.sizes[at], size)).collect();
            let covers =
                |a: &[Size], b: &[Size]| b.iter().all(|x| a.contains(x) || self.all.holds(x));
            (is_all && covers(&facts, &bounds) && covers(&bounds, &facts))
                .then_some((read, fill.value))
        })
    }

    /// Lifts a gather, to stand for `value`. Beyond its tensor it reads `fill`.
    fn gather(&mut self, value: Value, gather: Value, fill: Option<Value>) -> Result<Lifted> {
        let Node { op: Op::Gather(lookups), inputs, ty, .. } = &self.body[gather] else {
            bail!(Internal, "{gather} is not a gather")
        };
        let (data, mut given) = (self.lifted[&inputs[0]].clone(), inputs[1..].iter());
        // The result's own axes are indices too, while it is worked out.
        let own: Vec<usize> = ty.shape.iter().map(|size| self.all.add(size.clone())).collect();
        let mut subscripts: Vec<Subscript> =
            data.indices.iter().map(|&at| self.plain(at)).collect();
        for (axis, (lookup, size)) in lookups.iter().zip(self.body.shape(inputs[0])).enumerate() {
            subscripts.push(match (lookup, given.as_slice().first()) {
                (Lookup::Along(axis), _) => self.plain(own[*axis]),
                (_, Some(&at)) => {
                    given.next();
                    let place = format!("axis {axis} of {}", self.body[inputs[0]].ty);
                    self.subscript(at, size, gather, &place)?
                }
                _ => bail!(Internal, "{gather} lacks an index"),
            });
        }
        let padding: Vec<(Size, Size)> = subscripts.iter().map(|x| x.padding.clone()).collect();
        let mut x = data.value;
        if padding.iter().any(|(before, after)| *before != 0 || *after != 0) {
            // What is not chosen should not be NaN either, since its gradient is still computed.
            let harmless = f64::from(ty.dtype.is_float());
            let fill = fill.unwrap_or_else(|| self.b.number(x, harmless));
            x = self.b.add(Op::Pad(padding), &[x, fill])?;
        }

        let indices = union(inputs.iter().map(|input| &self.lifted[input].indices[..]));
        let axes = [&indices[..], &own].concat();
        let affine = subscripts.iter().map(|x| Some(x.affine.as_ref()? + &x.padding.0));
        if let Some(subscripts) = affine.collect() {
            let read = Read { data: x, subscripts };
            if let Some(view) = read.view(self.b, &self.all)? {
                self.reads.extend(own.is_empty().then_some((value, read)));
                return Ok(Lifted { value: view.aligned(self.b, &self.all, &axes)?, indices });
            }
        }
        let (mut lookups, mut operands) = (Vec::new(), vec![x]);
        for Subscript { affine, source, padding: (before, _) } in subscripts {
            let along = |index: usize| axes.iter().position(|&at| at == index).map(Lookup::Along);
            let is_alone = |&at: &usize| before == 0 && Some(self.all.size(at)) == affine;
            let (lookup, positions) = match source {
                Source::Index(index) => (along(index), None),
                Source::Positions(positions) => {
                    let alone = indices.iter().copied().find(is_alone).and_then(along);
                    (alone.filter(|lookup| !lookups.contains(lookup)), Some(positions))
                }
            };
            lookups.push(lookup.unwrap_or(Lookup::Indexed));
            if let (None, Some(positions)) = (lookup, positions) {
                let at = positions.aligned(self.b, &self.all, &indices)?;
                operands.push(if before == 0 {
                    at
                } else {
                    with_size(self.b, BinaryOp::Add, at, &before)?
                });
            }
        }
        Ok(Lifted { value: self.b.add(Op::Gather(lookups), &operands)?, indices })
    }

    /// The subscript that is just an index, whose extent is that of the axis.
    fn plain(&self, index: usize) -> Subscript {
        let (affine, source) = (Some(self.all.size(index)), Source::Index(index));
        Subscript { affine, source, padding: Default::default() }
    }

    /// A value of the body as the subscript of an axis. It counts from the end only if it is the same for
    /// all values of the indices.
    fn subscript(&mut self, at: Value, size: &Size, read: Value, place: &str) -> Result<Subscript> {
        let mut positions = self.lifted[&at].clone();
        let mut affine = self.analysis.sizes.get(&at).filter(|x| factors(x).is_some()).cloned();
        if let Some(fixed) = affine.as_mut().filter(|_| positions.indices.is_empty()) {
            *fixed = Extent(size, &Size::is_nonnegative).position(fixed);
            let position = self.b.size_value(fixed, DType::I64)?;
            positions.value = self.b.broadcast_to(position, self.body.shape(at))?;
        }
        let facts = self.analysis.facts(read);
        let is_guarded = self.analysis.ways[&read].iter().all(|way| !way.is_empty());
        let facts = is_guarded.then_some(&facts[..]);
        if let Some(at) = &affine
            && let Some(padding) = overhang(self.b, &self.all, (at, size), facts, place)?
        {
            return Ok(Subscript { affine, source: Source::Positions(positions), padding });
        }
        // The gather checks each position as it runs, so one that is not used becomes 0.
        if let Some(used) = self.usage(read, &positions.indices)? {
            let used = used.aligned(self.b, &self.all, &positions.indices)?;
            let own = vec![Size::ONE; positions.own_shape(self.b).len()];
            let used = self.b.reshape(used, &[self.b.shape(used), &own].concat())?;
            positions.value =
                formula(self.b, [positions.value], |[x]| x.like(0.0).unless(used, x))?;
        }
        if affine.is_some() || !positions.indices.is_empty() {
            positions.value = never_from_end(self.b, positions.value)?;
        }
        Ok(Subscript {
            affine: None,
            source: Source::Positions(positions),
            padding: Default::default(),
        })
    }

    /// Whether the result uses a value, for each value of these indices, unless it may always do so. A
    /// condition that is not lifted yet may depend on the value, and counts as either truth.
    fn usage(&mut self, value: Value, indices: &[usize]) -> Result<Option<Lifted>> {
        let mut ways = self.analysis.ways[&value].clone();
        ways.iter_mut().for_each(|way| way.retain(|(x, _)| self.lifted.contains_key(x)));
        if ways.iter().any(Vec::is_empty) {
            return Ok(None);
        }
        let mut others = union(ways.iter().flatten().map(|(x, _)| &self.lifted[x].indices[..]));
        let indices = Vec::from_iter(others.extract_if(.., |index| indices.contains(index)));
        let (b, axes) = (&mut *self.b, [&indices[..], &others].concat());
        let any_after = |b: &mut Builder, x: Value, kept: usize| {
            let rest = Vec::from_iter(kept..b.shape(x).len());
            b.reduce(ReduceOp::Max, x, &rest).and_then(|x| without_axes(b, x, &rest))
        };
        let mut taken = Vec::new();
        for way in ways {
            let steps = way.into_iter().map(|(condition, truth)| {
                let x = self.lifted[&condition].aligned(b, &self.all, &axes)?;
                let x = if truth { x } else { b.unary(UnaryOp::Not, x)? };
                any_after(b, x, axes.len())
            });
            let steps: Vec<Value> = steps.collect::<Result<_>>()?;
            taken.push(combined(b, BinaryOp::And, &steps)?);
        }
        let used = combined(b, BinaryOp::Or, &taken)?;
        Ok(Some(Lifted { value: any_after(b, used, indices.len())?, indices }))
    }
}

/// Where a gather reads along one axis.
struct Subscript {
    affine: Option<Size>,
    source: Source,
    /// What the axis needs before and after it, to hold every position.
    padding: (Size, Size),
}

enum Source {
    Index(usize),
    Positions(Lifted),
}
