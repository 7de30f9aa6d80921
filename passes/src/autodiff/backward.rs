//! The walk from a function's outputs back to its inputs.

use cranelift_entity::{EntityRef, SecondaryMap};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tenfuse_ir::formula::formula;
use tenfuse_ir::graph::Control;
use tenfuse_ir::{BinaryOp, Builder, Composite, DType, Node, Op, Result, UnaryOp, Value, bail};

use super::control::Library;
use super::movement::side_by_side;
use super::zeros_like;

/// The gradient of the result with respect to a value, which has that value's type.
#[derive(Clone, Copy)]
pub(super) struct Cotangent {
    pub value: Value,
    /// Whether a `select` or a branch has zeroed some elements. The derivatives that it meets there
    /// belong to a choice not taken, and may be infinite or NaN.
    pub masked: bool,
}

impl Cotangent {
    /// Another cotangent that has the zeros of this one.
    pub fn with(self, value: Value) -> Self {
        Self { value, ..self }
    }
}

/// How a value depends on the sources.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Flow {
    /// Not at all, or only through comparisons and indices, which are constant almost everywhere.
    #[default]
    None,
    /// A float that needs a cotangent.
    Float,
    /// An integer that this node chose by looking at such floats, as in an argmax.
    Chosen(Value),
    /// An integer that this node converted from such a float, as in quantisation.
    Converted(Value),
}

/// A backward pass in progress.
pub(super) struct Backward<'a> {
    pub b: &'a mut Builder,
    pub library: &'a mut Library,
    flows: SecondaryMap<Value, Flow>,
    cotangents: FxHashMap<Value, Cotangent>,
    /// The cotangents of the results of each control node.
    pub results: FxHashMap<Value, Vec<(usize, Cotangent)>>,
    /// What stands for each forward value in the backward pass.
    recalled: FxHashMap<Value, Value>,
    /// The last node so far that ends a kernel, and how many nodes have been searched for one.
    last_heavy: (Option<Value>, usize),
    /// The nodes that chose integers which a cotangent has come up against.
    cuts: Vec<Value>,
}

/// Adds the gradient with respect to each source, given the cotangents of some values.
pub(super) fn backward(
    b: &mut Builder,
    library: &mut Library,
    seeds: &[(Value, Cotangent)],
    sources: &[Value],
) -> Result<Vec<Cotangent>> {
    let (flows, cotangents, results, recalled, last_heavy, cuts) = Default::default();
    let mut walk = Backward { b, library, flows, cotangents, results, recalled, last_heavy, cuts };
    for &source in sources.iter().filter(|&&source| walk.b.dtype(source).is_float()) {
        walk.flows[source] = Flow::Float;
    }
    let nodes = walk.trace_from(0);
    for &(value, seed) in seeds {
        walk.pass(value, |_| Ok(seed))?;
    }
    walk.reverse(nodes)?;
    sources.iter().map(|&source| walk.gradient(source)).collect()
}

impl Backward<'_> {
    /// Works out the flow of the nodes from this position on, and gives their positions.
    fn trace_from(&mut self, start: usize) -> std::ops::Range<usize> {
        let nodes = start..self.b.nodes().len();
        for value in nodes.clone().map(Value::new) {
            if !self.b[value].inputs.is_empty() {
                self.flows[value] = self.flow(value);
            }
        }
        nodes
    }

    fn flow(&self, value: Value) -> Flow {
        let Node { op, inputs, ty, .. } = &self.b[value];
        let operands = match op {
            Op::Composite(Composite::StopGradient) => &[][..],
            Op::Gather(_) => &inputs[..1],
            Op::Scatter(..) => &inputs[..2],
            _ => inputs,
        };
        let flows = || operands.iter().map(|&operand| self.flows[operand]);
        let from_floats = flows().any(|flow| flow == Flow::Float);
        let converted = flows().find(|flow| matches!(flow, Flow::Converted(_)));
        let inherited = converted.or(flows().find(|flow| matches!(flow, Flow::Chosen(_))));
        match op {
            Op::Control(..) if from_floats || self.choices(operands).next().is_some() => {
                Flow::Float
            }
            Op::Result(_) if ty.dtype.is_integer() && self.converts(inputs[0]) => {
                Flow::Converted(value)
            }
            Op::Compare(_) if from_floats || inherited.is_some() => Flow::Chosen(value),
            Op::Cast(_) if from_floats && ty.dtype.is_integer() => Flow::Converted(value),
            // A float that is made from such integers gets a cotangent, so that it can be refused.
            Op::Cast(_) if ty.dtype.is_float() && inherited.is_some() => {
                if self.b.dtype(inputs[0]) == DType::Bool { Flow::None } else { Flow::Float }
            }
            _ if ty.dtype.is_float() && from_floats => Flow::Float,
            _ if ty.dtype.is_float() => Flow::None,
            _ if from_floats => Flow::Chosen(value),
            _ => inherited.unwrap_or_default(),
        }
    }

    /// Whether a control node may convert floats that need cotangents to integers.
    fn converts(&self, node: Value) -> bool {
        let Op::Control(control, _) = &self.b[node].op else { return false };
        self.needs(node)
            && self.library.casts(control, |from, to| from.is_float() && to.is_integer())
    }

    /// Notes the integers that a control node takes, and refuses those that it may convert back.
    fn cut_at(&mut self, control: &Control, operands: &[Value]) -> Result<()> {
        let restores = |from: DType, to: DType| from.is_integer() && to.is_float();
        for &operand in operands.iter().filter(|&&operand| self.b.dtype(operand).is_integer()) {
            if let Flow::Converted(node) = self.flows[operand]
                && self.library.casts(control, restores)
            {
                return self.refuse(node);
            }
        }
        let cuts: Vec<Value> = self.choices(operands).collect();
        self.cuts.extend(cuts);
        Ok(())
    }

    /// The nodes that made the integers among some values from floats that need cotangents.
    fn choices(&self, values: &[Value]) -> impl Iterator<Item = Value> {
        values.iter().filter_map(|&value| match self.flows[value] {
            _ if self.b.dtype(value) == DType::Bool => None,
            Flow::Chosen(node) | Flow::Converted(node) => Some(node),
            Flow::None | Flow::Float => None,
        })
    }

    fn reverse(&mut self, nodes: std::ops::Range<usize>) -> Result<()> {
        for value in nodes.rev().map(Value::new) {
            let reached = self.cotangents.contains_key(&value) || self.results.contains_key(&value);
            if reached && !self.b[value].inputs.is_empty() {
                let node = self.b[value].clone();
                self.b.set_origin(node.origin.clone());
                let done = match (&node.op, self.cotangents.remove(&value)) {
                    (Op::Control(control, _), _) => {
                        let cut = self.cut_at(control, &node.inputs);
                        cut.and_then(|()| self.control(value, control, &node.inputs))
                    }
                    (_, Some(g)) => self.rule(value, &node, g),
                    (_, None) => Ok(()),
                };
                done.map_err(|error| error.at(&node.origin))?;
            }
        }
        Ok(())
    }

    /// Hands the cotangent `g` of `y` on to its operands.
    #[deny(clippy::wildcard_enum_match_arm)]
    fn rule(&mut self, y: Value, node: &Node, g: Cotangent) -> Result<()> {
        let (inputs, x) = (&node.inputs[..], node.inputs[0]);
        match &node.op {
            Op::Unary(op) => self.unary(*op, x, y, g),
            Op::Binary(op) => self.binary(*op, [x, inputs[1]], y, g),
            Op::Select => self.select(x, [inputs[1], inputs[2]], g),
            Op::Cast(_) => self.cast(x, g),
            Op::Recall => self.pass(x, |_| Ok(g)),
            Op::Reshape(_) => self.reshape(x, g),
            Op::Permute(order) => self.permute(order, x, g),
            Op::Broadcast(_) => self.broadcast(x, g),
            Op::Slice(spans) => self.slice(spans, x, g),
            Op::Window(spec) => self.window(spec, x, g),
            Op::Pad(padding) => self.pad(padding, [x, inputs[1]], g),
            Op::Concat(axis) => self.concat(*axis, inputs, g),
            Op::Gather(lookups) => self.gather(lookups, inputs, g),
            Op::Scatter(lookups, op) => self.scatter(lookups, *op, inputs, y, g),
            Op::Reduce(op, axes) => self.reduce(*op, axes, x, y, g),
            Op::Scan(op, axis) => self.scan(*op, *axis, x, y, g),
            Op::Dot => self.dot([x, inputs[1]], g),
            Op::Conv(spec) => self.conv(spec, [x, inputs[1]], g),
            Op::Composite(composite) => self.composite(composite, inputs, y, g),
            Op::Result(position) => {
                self.results.entry(x).or_default().push((*position, g));
                Ok(())
            }
            // These have no operands or no float result, and so are handed no cotangent.
            Op::Input(_)
            | Op::Constant(_)
            | Op::Weight { .. }
            | Op::Sizes(_)
            | Op::Iota(_)
            | Op::Compare(_)
            | Op::Argsort { .. }
            | Op::Suppress
            | Op::Measure(_)
            | Op::Control(..) => Ok(()),
            other => bail!(Unsupported, "{} has no derivative", other.name()),
        }
    }

    fn cast(&mut self, x: Value, g: Cotangent) -> Result<()> {
        match self.flows[x] {
            Flow::Converted(node) => self.refuse(node),
            Flow::Chosen(node) => {
                self.cuts.push(node);
                Ok(())
            }
            Flow::None | Flow::Float => self.pass(x, |_| Ok(g)),
        }
    }

    fn refuse<T>(&self, node: Value) -> Result<T> {
        bail!(
            Unsupported,
            "the path leads through integers from {}, which has no derivative; to treat them as \
             constants, put stop_gradient before it",
            self.b[node].origin
        )
    }

    /// The gradient with respect to a source: zeros, unless that would hide a path that was cut.
    fn gradient(&mut self, source: Value) -> Result<Cotangent> {
        if let Some(&found) = self.cotangents.get(&source) {
            return Ok(found);
        }
        if self.needs(source) && !self.cuts.is_empty() {
            let mut follows = SecondaryMap::<Value, bool>::new();
            for (value, node) in self.b.nodes() {
                let flows = self.flows[value] != Flow::None;
                follows[value] =
                    value == source || flows && node.inputs.iter().any(|&x| follows[x]);
            }
            if let Some(&cut) = self.cuts.iter().find(|&&cut| follows[cut]) {
                return self.refuse(cut);
            }
        }
        self.b.set_origin(self.b[source].origin.clone());
        Ok(Cotangent { value: zeros_like(self.b, source)?, masked: true })
    }

    /// Whether a value needs a cotangent.
    pub fn needs(&self, value: Value) -> bool {
        self.flows[value] == Flow::Float
    }

    /// Adds to the cotangent of `x`, if it needs one. The term may have a wider float type.
    pub fn pass(
        &mut self,
        x: Value,
        term: impl FnOnce(&mut Self) -> Result<Cotangent>,
    ) -> Result<()> {
        if !self.needs(x) {
            return Ok(());
        }
        let mut term = term(self)?;
        let ty = self.b[x].ty.clone();
        term.value = self.b.cast(term.value, ty.dtype)?;
        term.value = self.b.conform(term.value, &ty.shape, "a gradient has the wrong shape")?;
        if let Some(earlier) = self.cotangents.get(&x) {
            term.value = match side_by_side(self.b, [earlier.value, term.value])? {
                Some(joined) => joined,
                None => self.b.binary(BinaryOp::Add, earlier.value, term.value)?,
            };
            term.masked |= earlier.masked;
        }
        self.cotangents.insert(x, term);
        Ok(())
    }

    /// Adds `g` times a partial derivative to the cotangent of `x`.
    pub fn chain(
        &mut self,
        x: Value,
        g: Cotangent,
        partial: impl FnOnce(&mut Self) -> Result<Value>,
    ) -> Result<()> {
        self.pass(x, |s| {
            let (partial, wide) = (partial(s)?, s.widen(g.value)?);
            let partial = s.tamed(g, partial)?;
            s.b.binary(BinaryOp::Mul, wide, partial).map(|value| g.with(value))
        })
    }

    /// A factor of `g`, without the infinities and NaNs that would spoil its masked zeros.
    pub fn tamed(&mut self, g: Cotangent, factor: Value) -> Result<Value> {
        if !g.masked || self.b.splat(factor).is_some_and(|x| x.to_f64().is_finite()) {
            return Ok(factor);
        }
        formula(self.b, [g.value, factor], |[g, factor]| {
            let finite = factor.map(UnaryOp::Abs).below(f64::INFINITY);
            factor.unless(g.equals(0.0) & !finite, 0.0)
        })
    }

    /// A value in the type that it is computed in.
    pub fn widen(&mut self, value: Value) -> Result<Value> {
        self.b.cast(value, self.b.dtype(value).computed())
    }

    /// Forward values as the backward pass reads them, in the types that they are computed in.
    pub fn saved<const N: usize>(&mut self, mut values: [Value; N]) -> Result<[Value; N]> {
        // The earliest first, so that a later one can be computed again from it.
        let mut order = values;
        order.sort_unstable();
        order.iter().try_for_each(|&value| self.recall(value).map(drop))?;
        for value in &mut values {
            let recalled = self.recall(*value)?;
            *value = self.widen(recalled)?;
        }
        Ok(values)
    }

    /// A forward value as the backward pass reads it.
    ///
    /// If a kernel has ended since, it comes through a `recall`, so that what is derived from it is
    /// computed where it is needed and not stored. For the same reason an elementwise function of
    /// values that are kept anyway is computed again.
    pub fn recall(&mut self, value: Value) -> Result<Value> {
        let mut views = Vec::new();
        let mut base = value;
        while self.b[base].op.is_view() && !self.recalled.contains_key(&base) {
            views.push(base);
            base = self.b[base].inputs[0];
        }
        let mut result = match self.recalled.get(&base).copied() {
            Some(recalled) => recalled,
            None if is_fixed(&self.b[base].op) || self.last_heavy() <= Some(base) => {
                return Ok(value);
            }
            None => match self.kept_operands(base) {
                Some(operands) => self.repeat(base, &operands),
                None => self.b.add(Op::Recall, &[base])?,
            },
        };
        self.recalled.insert(base, result);
        for &view in views.iter().rev() {
            result = self.repeat(view, &[result]);
            self.recalled.insert(view, result);
        }
        Ok(result)
    }

    fn repeat(&mut self, value: Value, operands: &[Value]) -> Value {
        let node = self.b[value].clone();
        self.b.copy(&node, operands)
    }

    /// The operands of an elementwise node, if each is a number or has been recalled.
    fn kept_operands(&self, value: Value) -> Option<SmallVec<[Value; 3]>> {
        let node = Some(&self.b[value]).filter(|node| node.op.is_elementwise())?;
        let kept = |&x: &Value| self.recalled.get(&x).copied().or(self.b.splat(x).map(|_| x));
        node.inputs.iter().map(kept).collect()
    }

    fn last_heavy(&mut self) -> Option<Value> {
        let (last, searched) = self.last_heavy;
        let count = self.b.nodes().len();
        let is_heavy = |&value: &Value| {
            let op = &self.b[value].op;
            op.is_barrier()
                || matches!(op, Op::Dot | Op::Conv(_))
                || matches!(op, Op::Composite(it) if it.mask_position().is_some())
        };
        self.last_heavy = ((searched..count).map(Value::new).rfind(is_heavy).or(last), count);
        self.last_heavy.0
    }

    /// Differentiates a composite by way of its decomposition, which is computed again.
    pub fn decomposed(
        &mut self,
        composite: &Composite,
        inputs: &[Value],
        g: Cotangent,
    ) -> Result<()> {
        let recalled: Vec<Value> = inputs.iter().map(|&x| self.recall(x)).collect::<Result<_>>()?;
        // Each operand gets a node of its own, to collect this rule's share of its cotangent.
        let stand_in = |(&input, &recalled): (&Value, &Value)| {
            if !self.needs(input) {
                return Ok(recalled);
            }
            let copy = self.b.add(Op::Reshape(self.b.shape(input).into()), &[recalled])?;
            self.flows[copy] = Flow::Float;
            Ok(copy)
        };
        let copies: Vec<Value> =
            inputs.iter().zip(&recalled).map(stand_in).collect::<Result<_>>()?;
        let start = self.b.nodes().len();
        let again = composite.expand(self.b, &copies)?;
        let nodes = self.trace_from(start);
        self.pass(again, |_| Ok(g))?;
        self.reverse(nodes)?;
        for (&input, copy) in inputs.iter().zip(&copies) {
            if let Some(share) = self.cotangents.remove(copy) {
                self.pass(input, |_| Ok(share))?;
            }
        }
        Ok(())
    }
}

/// Whether a node takes no memory of a call's own.
fn is_fixed(op: &Op) -> bool {
    matches!(op, Op::Constant(_) | Op::Weight { .. } | Op::Sizes(_) | Op::Iota(_))
}
