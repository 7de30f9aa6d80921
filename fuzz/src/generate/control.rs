//! Sizes that depend on data, calls, branches and loops.

use std::mem::replace;
use std::sync::Arc;

use tenfuse_ir::graph::Control;
use tenfuse_ir::{
    BinaryOp, Builder, CompareOp, DType, ReduceOp, Result, Size, TensorType, Value, ensure,
};

use super::{Generator, Scope};

const DEEPEST: usize = 2;
const MOST_TRIPS: i64 = 3;

/// A function that has been defined.
struct Function {
    name: Arc<str>,
    outputs: Vec<TensorType>,
    /// The largest that each size of each output can be.
    bounds: Vec<Vec<i64>>,
}

impl Generator {
    /// A new symbol that is at most `bound`.
    fn unknown(&mut self, bound: i64) -> Size {
        let symbol = self.b.fresh_symbol();
        self.scope.bounds.insert(symbol.clone(), bound);
        Size::symbol(&symbol)
    }

    /// Cuts an axis to a length that depends on data.
    pub(super) fn cut(&mut self, x: Value) -> Result<Value> {
        let axis = self.axis(x)?;
        let size = self.shape(x).swap_remove(axis);
        let len = self.count_up_to(&size)?;
        let len = self.b.measure(len)?.remove(0);
        let bound = self.bound(&size);
        self.scope.bounds.extend(len.as_symbol().map(|symbol| (symbol.clone(), bound)));
        let start = if self.rng.chance(2) { Size::ZERO } else { size - &len };
        self.stepped(x, axis, start, 1, len)
    }

    /// Defines a function of these types, whose body builds on its last input.
    fn function(
        &mut self,
        inputs: &[TensorType],
        body: impl FnOnce(&mut Self, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Function> {
        ensure!(self.scope.depth < DEEPEST, Model, "functions nest too deeply");
        let (bounds, depth) = (self.scope.bounds.clone(), self.scope.depth + 1);
        let inner = Builder::inheriting(self.b.symbols());
        let outer = replace(&mut self.b, inner);
        let scope = replace(&mut self.scope, Scope { bounds, depth, ..Scope::default() });
        let mut build = || {
            for (position, ty) in inputs.iter().enumerate() {
                self.scope.pool.push(self.b.input(&format!("x{position}"), ty.clone(), None)?);
            }
            Ok(self.scope.pool.clone())
        };
        let outputs = build().and_then(|inputs| body(self, &inputs)).and_then(|outputs| {
            let mut named = outputs.iter().enumerate();
            named
                .try_for_each(|(position, &value)| self.b.output(&format!("y{position}"), value))?;
            Ok(self.b.output_ports().into_iter().map(|port| port.ty).collect::<Vec<_>>())
        });
        let bounds =
            outputs.iter().flatten().map(|ty| ty.shape.iter().map(|s| self.bound(s)).collect());
        let bounds = bounds.collect();
        let inner = replace(&mut self.b, outer);
        self.scope = scope;
        self.named += 1;
        let (name, outputs) = (Arc::from(format!("f{}", self.named)), outputs?);
        self.b.define(&name, inner.finish_function()?)?;
        Ok(Function { name, outputs, bounds })
    }

    /// The type that a caller sees for the one output of any of these functions.
    fn result(&mut self, functions: &[&Function]) -> Result<TensorType> {
        let (mut ty, known) = (functions[0].outputs[0].clone(), self.b.symbols());
        let bound = |axis: usize| functions.iter().map(|f| f.bounds[0][axis]).max().unwrap_or(0);
        ensure!(
            (0..ty.rank()).map(bound).product::<i64>() <= self.most_elements(),
            Memory,
            "too large"
        );
        for (axis, size) in ty.shape.iter_mut().enumerate() {
            let is_inner = size.any(&mut |atom| {
                matches!(atom, tenfuse_ir::Atom::Symbol(symbol) if !known.contains(symbol))
            });
            if is_inner || functions.iter().any(|f| f.outputs[0].shape[axis] != *size) {
                *size = self.unknown(bound(axis));
            }
        }
        Ok(ty)
    }

    /// A second operand for a function, and the types of both.
    fn arguments(&mut self, x: Value) -> ([Value; 2], [TensorType; 2]) {
        let operands = [self.rng.pick(&self.scope.pool), x];
        (operands, operands.map(|value| self.b[value].ty.clone()))
    }

    fn few_steps(&mut self) -> Value {
        let steps = self.rng.below(4);
        self.grow(steps)
    }

    pub(super) fn call(&mut self, x: Value) -> Result<Value> {
        let (mut operands, types) = self.arguments(x);
        let function = self.function(&types, |g, _| Ok(vec![g.few_steps()]))?;
        let mut result = x;
        for _ in 0..1 + self.rng.below(2) {
            let (call, ty) = (Control::Call(function.name.clone()), self.result(&[&function])?);
            result = self.b.control(call, &operands, vec![ty])?[0];
            operands[1] = if self.b[result].ty == types[1] { result } else { x };
        }
        Ok(result)
    }

    pub(super) fn branch(&mut self, x: Value) -> Result<Value> {
        let (operands, types) = self.arguments(x);
        let then = self.function(&types, |g, _| Ok(vec![g.few_steps()]))?;
        let (dtype, rank) = (then.outputs[0].dtype, then.outputs[0].rank());
        let otherwise = self.function(&types, |g, _| {
            let value = g.few_steps();
            let value = g.b.cast(value, dtype)?;
            Ok(vec![if rank == 0 { g.largest(value)? } else { g.with_rank(value, rank)? }])
        })?;
        let (condition, ty) = (self.fresh(DType::Bool, &[])?, self.result(&[&then, &otherwise])?);
        let operands = [&[condition], &operands[..]].concat();
        Ok(self.b.control(Control::If(then.name, otherwise.name), &operands, vec![ty])?[0])
    }

    /// The largest element, or 0 if that is more, as a scalar.
    fn largest(&mut self, x: Value) -> Result<Value> {
        let largest = self.b.reduce(ReduceOp::Max, x, &Vec::from_iter(0..self.b.shape(x).len()))?;
        let largest = self.b.reshape(largest, &[])?;
        self.b.binary_with(BinaryOp::Max, largest, 0.0)
    }

    /// Something of the type of `like` that depends on `x`.
    fn shaped_like(&mut self, x: Value, like: Value) -> Result<Value> {
        let x = self.b.cast(x, self.b.dtype(like))?;
        if self.b.shape(x) == self.b.shape(like) {
            return Ok(x);
        }
        let (largest, op) = (self.largest(x)?, self.rng.pick(&[BinaryOp::Min, BinaryOp::Sub]));
        self.b.binary(op, like, largest)
    }

    /// A loop that carries a counter and two values, which may swap or grow, and collects a third.
    pub(super) fn repeat(&mut self, x: Value) -> Result<Value> {
        let (other, mut ty) = (self.partner(x)?, self.b[x].ty.clone());
        let (swaps, grows) = (self.rng.chance(3), ty.rank() > 0 && self.rng.chance(3));
        let longest = ty.shape.first().map_or(0, |size| self.bound(size)) + MOST_TRIPS;
        let mut results = vec![TensorType::new(DType::I64, [0; 0]), ty.clone(), ty.clone()];
        if grows {
            ty.shape[0] = self.unknown(longest);
        }
        let inputs = [results[0].clone(), ty.clone(), ty];
        let body = self.function(&inputs, |g, inputs| {
            let left = g.b.binary_with(BinaryOp::Sub, inputs[0], 1.0)?;
            let (zero, made) = (g.b.number(left, 0.0), g.few_steps());
            let mut carried = [inputs[1], g.shaped_like(made, inputs[2])?];
            for value in carried.iter_mut().filter(|_| grows) {
                let mut row = g.shape(*value);
                row[0] = Size::ONE;
                let row = g.fresh(g.b.dtype(*value), &row)?;
                *value = g.b.concat(&[*value, row], 0)?;
            }
            carried.rotate_left(usize::from(swaps));
            let collected =
                if grows { g.largest(made)? } else { g.rng.pick(&[inputs[2], carried[1]]) };
            Ok(vec![
                g.b.compare(CompareOp::Lt, zero, left)?,
                left,
                carried[0],
                carried[1],
                collected,
            ])
        })?;
        let mut stack = body.outputs[4].clone();
        stack.shape.insert(0, self.unknown(MOST_TRIPS));
        for ty in results[1..].iter_mut().filter(|_| grows) {
            ty.shape[0] = self.unknown(longest);
        }
        results.push(stack);
        let trips = self.count_up_to(&MOST_TRIPS.into())?;
        let operands = [self.b.cast(trips, DType::Bool)?, trips, other, x];
        let results =
            self.b.control(Control::Loop { body: body.name, carried: 3 }, &operands, results)?;
        self.scope.exposed.push(self.rng.pick(&results));
        Ok(self.rng.pick(&results[1..]))
    }
}
