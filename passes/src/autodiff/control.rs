//! The derivatives of calls, branches and loops.
//!
//! Each function gets a *pullback*, which runs it again and then goes backwards. Nothing within a
//! function is kept, so a call is also a checkpoint. A loop whose body has control flow of its own
//! keeps only the values that it carries. Most others have a [tape](super::tape).

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::formula::formula;
use tenfuse_ir::graph::Control;
use tenfuse_ir::{BinaryOp, Builder, Composite, DType, Graph, Op, Result, Size, TensorType, Value};
use tenfuse_ops::inline::inline;

use super::backward::{Backward, Cotangent, backward};
use super::tape::all_reach;
use super::{input_like, loosened, zeros_like};

/// Which pullback of a function: for these of its inputs, from cotangents of these outputs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Request {
    pub function: Arc<str>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    /// Whether any of the cotangents is masked.
    pub masked: bool,
}

/// A function from `(inputs.., cotangents..)` to gradients.
#[derive(Clone)]
struct Pullback {
    name: Arc<str>,
    /// Whether each gradient is masked.
    masked: Vec<bool>,
}

/// A graph's functions, and those that its gradient needs.
pub(super) struct Library {
    pub given: BTreeMap<Arc<str>, Graph>,
    /// A function has its name here before its body, so that it can call itself.
    made: BTreeMap<Arc<str>, Graph>,
    pullbacks: FxHashMap<Request, Pullback>,
}

impl Library {
    pub fn new(given: BTreeMap<Arc<str>, Graph>) -> Self {
        Self { given, made: BTreeMap::new(), pullbacks: FxHashMap::default() }
    }

    pub fn define_in(self, b: &mut Builder) -> Result<()> {
        self.made.into_iter().try_for_each(|(name, function)| b.define(&name, function))
    }

    /// Whether a control node's functions, or any that those run, have a cast between such types
    /// that `stop_gradient` does not excuse.
    pub fn casts(&self, control: &Control, between: fn(DType, DType) -> bool) -> bool {
        let (mut pending, mut seen) = (control.functions(), FxHashSet::default());
        while let Some(name) = pending.pop() {
            let Some(function) = self.given.get(name).filter(|_| seen.insert(name)) else {
                continue;
            };
            for (_, node) in function.nodes() {
                match (&node.op, node.inputs.first().map(|&x| &function[x])) {
                    (Op::Control(inner, _), _) => pending.extend(inner.functions()),
                    (_, Some(x)) if x.op == Op::Composite(Composite::StopGradient) => {}
                    (&Op::Cast(to), Some(x)) if between(x.ty.dtype, to) => return true,
                    _ => {}
                }
            }
        }
        false
    }

    pub fn reserve(&mut self, function: &str, role: &str) -> Arc<str> {
        let mut name: Arc<str> = format!("{function}_{role}").into();
        let mut number = 1;
        while self.given.contains_key(&name) || self.made.contains_key(&name) {
            number += 1;
            name = format!("{function}_{role}{number}").into();
        }
        self.made.insert(name.clone(), Graph::default());
        name
    }

    /// Ends a function that gives these values.
    pub fn finish(
        &mut self,
        name: Arc<str>,
        mut f: Builder,
        outputs: &[Value],
    ) -> Result<Arc<str>> {
        for (position, &output) in outputs.iter().enumerate() {
            f.output(&format!("y{position}"), output)?;
        }
        self.made.insert(name.clone(), f.finish_function()?);
        Ok(name)
    }

    fn pullback(&mut self, request: Request) -> Result<Pullback> {
        if let Some(known) = self.pullbacks.get(&request) {
            return Ok(known.clone());
        }
        let name = self.reserve(&request.function, "pullback");
        // A function that calls itself has to assume the worst of its own gradients.
        let masked = vec![true; request.inputs.len()];
        self.pullbacks.insert(request.clone(), Pullback { name: name.clone(), masked });
        let (f, gradients) = self.differentiated(&request)?;
        let (values, masked): (Vec<_>, _) = gradients.iter().map(|g| (g.value, g.masked)).unzip();
        let pullback = Pullback { name: self.finish(name, f, &values)?, masked };
        self.pullbacks.insert(request, pullback.clone());
        Ok(pullback)
    }

    /// A function's own nodes and then those of its pullback, and the gradients among them.
    pub fn differentiated(&mut self, request: &Request) -> Result<(Builder, Vec<Cotangent>)> {
        let mut f = Builder::from(self.given[&request.function].clone());
        let outputs = f.take_outputs();
        let mut seeds = Vec::new();
        for &position in &request.outputs {
            let (value, label) = (outputs[position].value, format!("d{}", f.inputs().len()));
            let (ty, label) = (f[value].ty.clone(), unused_input_name(&f, label));
            f.set_origin(f[value].origin.clone());
            let seed = input_like(&mut f, &label, &ty)?;
            seeds.push((value, Cotangent { value: seed, masked: request.masked }));
        }
        let sources: Vec<Value> = request.inputs.iter().map(|&n| f.inputs()[n].value).collect();
        let gradients = backward(&mut f, self, &seeds, &sources)?;
        Ok((f, gradients))
    }
}

fn unused_input_name(f: &Builder, mut name: String) -> String {
    while f.inputs().iter().any(|input| input.name == name) {
        name.push('_');
    }
    name
}

pub(super) fn types(b: &Builder, values: &[Value]) -> Vec<TensorType> {
    values.iter().map(|&value| b[value].ty.clone()).collect()
}

fn picked<T: Clone>(items: &[T], positions: &[usize]) -> Vec<T> {
    positions.iter().map(|&position| items[position].clone()).collect()
}

/// Starts a function that sees the symbols of `outer`.
pub(super) fn function_within(outer: &Builder) -> Builder {
    let mut f = Builder::inheriting(outer.symbols());
    f.set_origin(outer.origin().clone());
    f
}

pub(super) fn add_inputs(f: &mut Builder, types: &[TensorType]) -> Result<Vec<Value>> {
    types.iter().map(|ty| f.input(&format!("x{}", f.inputs().len()), ty.clone(), None)).collect()
}

/// The same types, with any size allowed along each axis.
fn any_sizes(b: &mut Builder, types: &[TensorType]) -> Vec<TensorType> {
    types.iter().map(|ty| loosened(b, ty, |_, _| true)).collect()
}

pub(super) fn rank_0(dtype: DType) -> TensorType {
    TensorType::new::<Size>(dtype, [])
}

/// A loop that is being differentiated. Positions count within the body's arguments.
struct Loop<'a> {
    body: &'a Arc<str>,
    /// The types of the values that it starts with.
    carried: Vec<TensorType>,
    fixed: Vec<TensorType>,
    /// Whether each carried value provably keeps its shape.
    steady: bool,
    /// The types of all that the body gives.
    results: Vec<TensorType>,
}

impl Loop<'_> {
    /// Types that fit the carried values at any iteration.
    fn states(&self, b: &mut Builder) -> Vec<TensorType> {
        if self.steady { self.carried.clone() } else { any_sizes(b, &self.carried) }
    }

    /// Runs the body once, for the condition and the next carried values.
    fn step(&self, f: &mut Builder, state: &[Value], fixed: &[Value]) -> Result<Vec<Value>> {
        let mut results = any_sizes(f, &self.results);
        results.splice(1..=state.len(), self.states(f));
        let mut next =
            f.control(Control::Call(self.body.clone()), &[state, fixed].concat(), results)?;
        next.truncate(1 + state.len());
        Ok(next)
    }
}

impl Backward<'_> {
    pub(super) fn control(
        &mut self,
        node: Value,
        control: &Control,
        operands: &[Value],
    ) -> Result<()> {
        let (mut seeds, mut masked) = (BTreeMap::new(), false);
        for (position, g) in self.results.remove(&node).unwrap_or_default() {
            let total = match seeds.get(&position) {
                Some(&earlier) => self.b.binary(BinaryOp::Add, earlier, g.value)?,
                None => g.value,
            };
            masked |= g.masked;
            seeds.insert(position, total);
        }
        if let Control::CustomGradient(function) = control {
            return self.custom(node, function, operands, (seeds, masked));
        }
        let arguments = &operands[control.conditions()..];
        let mut inputs: Vec<usize> =
            (0..arguments.len()).filter(|&position| self.needs(arguments[position])).collect();
        if inputs.is_empty() {
            return Ok(());
        }
        // A loop that never runs is a choice not taken.
        let mut masks = vec![matches!(control, Control::Loop { .. }); arguments.len()];
        let gradients = if let Control::Loop { body, carried } = control {
            // What starts as a constant may come to depend on the others.
            inputs.extend((0..*carried).filter(|&n| self.b.dtype(arguments[n]).is_float()));
            inputs.sort_unstable();
            inputs.dedup();
            self.repeated(node, (body, *carried), operands, &inputs, (seeds, masked))?
        } else {
            let mut pullbacks = FxHashMap::default();
            for function in control.functions() {
                let (inputs, outputs) = (inputs.clone(), seeds.keys().copied().collect());
                let request = Request { function: function.clone(), inputs, outputs, masked };
                let pullback = self.library.pullback(request)?;
                masks.iter_mut().zip(pullback.masked).for_each(|(any, own)| *any |= own);
                pullbacks.insert(function, pullback.name);
            }
            let operands: Vec<Value> =
                operands.iter().copied().chain(seeds.into_values()).collect();
            let results = types(self.b, &picked(arguments, &inputs));
            self.b.control(control.map(|name| pullbacks[name].clone()), &operands, results)?
        };
        inputs.iter().zip(gradients).zip(masks).try_for_each(|((&position, value), masked)| {
            self.pass(arguments[position], |_| Ok(Cotangent { value, masked }))
        })
    }

    /// Gives the inputs of a custom gradient what its function makes of the cotangents.
    fn custom(
        &mut self,
        node: Value,
        name: &Arc<str>,
        operands: &[Value],
        (seeds, masked): (BTreeMap<usize, Value>, bool),
    ) -> Result<()> {
        let function = self.library.given[name].clone();
        let (outputs, rest) = operands.split_at(function.inputs().len() - operands.len());
        let inputs = &rest[..function.outputs().len()];
        for (&position, &value) in &seeds {
            self.pass(outputs[position], |_| Ok(Cotangent { value, masked }))?;
        }
        if seeds.is_empty() || !inputs.iter().any(|&input| self.needs(input)) {
            return Ok(());
        }
        // The function sees the node's results, so that a second derivative goes through the node again.
        let (mut cotangents, mut results) = (Vec::new(), Vec::new());
        for (position, &output) in outputs.iter().enumerate() {
            let seed =
                seeds.get(&position).map_or_else(|| zeros_like(self.b, output), |&g| Ok(g))?;
            cotangents.push(self.b.cast(seed, self.b.dtype(output))?);
            results.push(self.b.add(Op::Result(position), &[node])?);
        }
        let (arguments, wanted) = ([&cotangents, &results, rest].concat(), types(self.b, inputs));
        let gradients = match function.nodes().any(|(_, node)| node.op.is_barrier()) {
            true => self.b.control(Control::Call(name.clone()), &arguments, wanted.clone())?,
            false => inline(self.b, &function, &arguments, &|name| name.into(), &mut |b, op| {
                b.add(op, &[])
            })?,
        };
        inputs.iter().zip(gradients).zip(wanted).try_for_each(|((&input, gradient), ty)| {
            self.pass(input, |s| {
                let value =
                    s.b.conform(gradient, &ty.shape, "a gradient lacks its input's shape")?;
                Ok(Cotangent { value, masked: true })
            })
        })
    }

    /// Runs a loop backwards, for the gradients of the arguments at the `wanted` positions.
    fn repeated(
        &mut self,
        node: Value,
        (body, carried): (&Arc<str>, usize),
        operands: &[Value],
        wanted: &[usize],
        (seeds, masked): (BTreeMap<usize, Value>, bool),
    ) -> Result<Vec<Value>> {
        let (start, fixed) = operands[1..].split_at(carried);
        let function = &self.library.given[body];
        let (inputs, outputs) = (function.input_ports(), function.output_ports());
        let shape = Loop {
            body,
            carried: types(self.b, start),
            fixed: types(self.b, fixed),
            steady: (0..carried).all(|n| inputs[n].ty == outputs[n + 1].ty),
            results: outputs.into_iter().map(|port| port.ty).collect(),
        };
        let (flowing, summed) = wanted.split_at(wanted.partition_point(|&n| n < carried));
        let mut gradients = Vec::new();
        for &position in flowing {
            let last = self.b.add(Op::Result(position), &[node])?;
            gradients
                .push(seeds.get(&position).map_or_else(|| zeros_like(self.b, last), |&g| Ok(g))?);
        }
        let (stacked, stacks): (Vec<usize>, Vec<Value>) = seeds.range(carried..).unzip();
        let outputs = flowing.iter().chain(&stacked).map(|position| position + 1).collect();
        // A later iteration may have discarded what an earlier one computed.
        let mut request =
            Request { function: body.clone(), inputs: wanted.into(), outputs, masked: true };
        if shape.steady && self.can_tape(body, &operands[1..]) {
            request.masked = masked || !all_reach(&self.library.given[body], flowing, seeds.keys());
            return self.taped((node, carried), request, &operands[1..], [&gradients, &stacks]);
        }
        let pullback = self.library.pullback(request)?.name;
        let (count, tape) = self.record(&shape, operands)?;
        let kept = if shape.steady { tape } else { start.to_vec() };
        for &position in summed {
            gradients.push(zeros_like(self.b, operands[1 + position])?);
        }

        // The body of the backward loop: `(count, gradients.., kept.., fixed.., stacks..)`.
        let mut f = function_within(self.b);
        let count_left = add_inputs(&mut f, &[rank_0(DType::I64)])?[0];
        let any_state = shape.states(&mut f);
        let g = add_inputs(&mut f, &picked(&any_state, flowing))?;
        let totals = add_inputs(&mut f, &types(self.b, &gradients[flowing.len()..]))?;
        let own_kept = add_inputs(&mut f, &types(self.b, &kept))?;
        let own_fixed = add_inputs(&mut f, &shape.fixed)?;
        let own_stacks = add_inputs(&mut f, &types(self.b, &stacks))?;
        let at = f.binary_with(BinaryOp::Sub, count_left, 1.0)?;
        let rows = |f: &mut Builder, stacks: &[Value]| -> Result<Vec<Value>> {
            stacks.iter().map(|&stack| f.take(stack, at, 0)).collect()
        };
        let state = match shape.steady {
            true => rows(&mut f, &own_kept)?,
            false => self.replay(&shape, &mut f, at, &own_kept, &own_fixed)?,
        };
        let arguments = [state, own_fixed].concat();
        let results = types(&f, &picked(&arguments, wanted));
        let passed = [arguments, g, rows(&mut f, &own_stacks)?].concat();
        let mut next = f.control(Control::Call(pullback), &passed, results)?;
        for (share, total) in next[flowing.len()..].iter_mut().zip(totals) {
            *share = f.binary(BinaryOp::Add, total, *share)?;
        }
        let again = formula(&mut f, [at], |[at]| at.above(0.0))?;
        let name = self.library.reserve(body, "backwards");
        let body = self.library.finish(name, f, &[&[again, at], &next[..]].concat())?;

        let count = self.b.size_value(&count, DType::I64)?;
        let any = formula(self.b, [count], |[count]| count.above(0.0))?;
        let mut results = types(self.b, &picked(&operands[1..], wanted));
        results.insert(0, rank_0(DType::I64));
        let control = Control::Loop { body, carried: results.len() };
        let operands = [&[any, count], &gradients[..], &kept, fixed, &stacks].concat();
        Ok(self.b.control(control, &operands, results)?.split_off(1))
    }

    /// Runs a loop again, to count its iterations. If its carried values keep their shapes, this
    /// also stacks those that each iteration starts with.
    fn record(&mut self, shape: &Loop<'_>, operands: &[Value]) -> Result<(Size, Vec<Value>)> {
        let mut f = function_within(self.b);
        let states = shape.states(&mut f);
        let (state, fixed) = (add_inputs(&mut f, &states)?, add_inputs(&mut f, &shape.fixed)?);
        let mut outputs = shape.step(&mut f, &state, &fixed)?;
        let collected = [&outputs[..1], if shape.steady { &state } else { &[] }].concat();
        outputs.extend(&collected);

        let count = Size::symbol(&self.b.fresh_symbol());
        let mut results = shape.states(self.b);
        for mut ty in types(&f, &collected) {
            ty.shape.insert(0, count.clone());
            results.push(ty);
        }
        let name = self.library.reserve(shape.body, "recorded");
        let body = self.library.finish(name, f, &outputs)?;
        let control = Control::Loop { body, carried: state.len() };
        Ok((count, self.b.control(control, operands, results)?.split_off(state.len() + 1)))
    }

    /// The carried values after `count` iterations. Values that change shape cannot be stacked, so
    /// each step backwards runs the loop from its start.
    fn replay(
        &mut self,
        shape: &Loop<'_>,
        outer: &mut Builder,
        count: Value,
        start: &[Value],
        fixed: &[Value],
    ) -> Result<Vec<Value>> {
        let mut f = function_within(outer);
        let count_left = add_inputs(&mut f, &[rank_0(DType::I64)])?[0];
        let states = shape.states(&mut f);
        let (state, own_fixed) = (add_inputs(&mut f, &states)?, add_inputs(&mut f, &shape.fixed)?);
        let mut outputs = shape.step(&mut f, &state, &own_fixed)?;
        let left = f.binary_with(BinaryOp::Sub, count_left, 1.0)?;
        outputs.splice(..1, [formula(&mut f, [left], |[left]| left.above(0.0))?, left]);
        let name = self.library.reserve(shape.body, "replayed");
        let body = self.library.finish(name, f, &outputs)?;

        let any = formula(outer, [count], |[count]| count.above(0.0))?;
        let results = [vec![rank_0(DType::I64)], shape.states(outer)].concat();
        let control = Control::Loop { body, carried: results.len() };
        Ok(outer.control(control, &[&[any, count], start, fixed].concat(), results)?.split_off(1))
    }
}
