//! A graph as some correct target might compute it.
//!
//! Floats are carried in f64. Each inexact operation gets a random error of the size that
//! docs/numerics.md allows it, and each result is rounded to its type or not, as a fused kernel may
//! choose. The errors are in proportion to finite values only, so they never excuse a lost NaN.

use tenfuse_ir::BinaryOp::{Add, Div, Max, Min, Mul, Pow, Sub};
use tenfuse_ir::{
    Builder, CompareOp, Composite, DType, Graph, Node, Op, ReduceOp, Result, Size, UnaryOp, Value,
};

use super::epsilon;
use crate::Rng;

/// The error of a transcendental function, in units of its type's epsilon.
const FUNCTION: f64 = 3.0;
/// The error of Winograd's method, in those units of the largest input times the sum of the weights.
const WINOGRAD: f64 = 4.0;
/// An attention weight below this may count as 0.
const LEAST_WEIGHT: f64 = f32::MIN_POSITIVE as f64;

/// `single` is f32, or under mixed precision the half type that any f32 value may pass through.
pub fn disturb(graph: &Graph, single: DType, mut rng: Rng) -> Result<Graph> {
    let (rounding, rarity) = (rng.below(4), rng.pick(&[1, 1, 3, 12]));
    graph.map_functions(|function| {
        let mut copy =
            Disturber { b: Builder::like(function)?, rng: &mut rng, rounding, rarity, single };
        let inputs: Vec<Value> = copy.b.inputs().iter().map(|input| input.value).collect();
        let outputs = copy.graph(function, &inputs, None)?;
        for (output, value) in function.outputs().iter().zip(outputs) {
            let narrow = copy.b.cast(value, function.dtype(output.value))?;
            copy.b.output(&output.name, narrow)?;
        }
        copy.b.finish_function()
    })
}

/// Whether each element of the result is one of an operand, and so has to stay equal to it.
fn selects(op: &Op) -> bool {
    use ReduceOp::{Prod, Sum};
    match op {
        Op::Reduce(op, _) | Op::Scan(op, _) | Op::Scatter(_, Some(op)) => !matches!(op, Sum | Prod),
        Op::Binary(op) => matches!(op, Max | Min),
        _ => !matches!(op, Op::Unary(_) | Op::Dot | Op::Conv(_)),
    }
}

struct Disturber<'a> {
    b: Builder,
    rng: &'a mut Rng,
    /// How many results in three are rounded.
    rounding: usize,
    /// One operation in so many errs. An exact cancellation early on may be what makes a later
    /// operation ill-conditioned, and errors everywhere would hide that.
    rarity: usize,
    single: DType,
}

impl Disturber<'_> {
    /// Copies a function, or the decomposition of a composite of the type `within`. A cast in a model
    /// always rounds, but the one that ends a composite is like any other result.
    fn graph(
        &mut self,
        graph: &Graph,
        inputs: &[Value],
        within: Option<DType>,
    ) -> Result<Vec<Value>> {
        let (live, mut copies) = (graph.live(), std::collections::HashMap::new());
        for (value, node) in graph.nodes().filter(|&(value, _)| live[value]) {
            let mut operands: Vec<Value> = node.inputs.iter().map(|input| copies[input]).collect();
            if node.op == Op::Dot && node.ty.dtype.is_float() && self.rng.chance(2) {
                operands[0] = self.as_weights(operands[0], within.unwrap_or(DType::F64))?;
            }
            let copy = match &node.op {
                Op::Input(position) => inputs[*position],
                Op::Composite(composite) => self.composite(graph, node, composite, &operands)?,
                Op::Control(..) | Op::Suppress => {
                    for (operand, &old) in operands.iter_mut().zip(&node.inputs) {
                        *operand = self.b.cast(*operand, graph.dtype(old))?;
                    }
                    self.b.copy(node, &operands)
                }
                Op::Cast(dtype) if dtype.is_half() && within.is_some() && !self.rounds() => {
                    operands[0]
                }
                Op::Cast(_) | Op::Constant(_) | Op::Weight { .. } | Op::Result(_) => {
                    self.b.copy(node, &operands)
                }
                op if node.ty.dtype.is_float() => {
                    let result = self.inexact(op, &operands, self.coarsest(node))?;
                    if !selects(op) && self.rounds() {
                        self.b.cast(result, node.ty.dtype)?
                    } else {
                        result
                    }
                }
                _ => self.b.copy(node, &operands),
            };
            let is_mixed = node.ty.dtype == DType::F32 && self.single != DType::F32;
            let copy =
                if is_mixed && self.rounds() { self.b.cast(copy, self.single)? } else { copy };
            let is_float = node.ty.dtype.is_float();
            copies.insert(value, if is_float { self.b.cast(copy, DType::F64)? } else { copy });
        }
        Ok(graph.outputs().iter().map(|output| copies[&output.value]).collect())
    }

    fn coarsest(&self, node: &Node) -> DType {
        if node.ty.dtype == DType::F32 { self.single } else { node.ty.dtype }
    }

    fn rounds(&mut self) -> bool {
        self.rng.below(3) < self.rounding
    }

    fn composite(
        &mut self,
        graph: &Graph,
        node: &Node,
        composite: &Composite,
        operands: &[Value],
    ) -> Result<Value> {
        let mut b = Builder::inheriting(self.b.symbols());
        let typed = node.inputs.iter().enumerate();
        let inputs = typed.map(|(at, &old)| b.input(&at.to_string(), graph[old].ty.clone(), None));
        let inputs: Vec<Value> = inputs.collect::<Result<_>>()?;
        let result = composite.expand(&mut b, &inputs)?;
        b.output("y", result)?;
        let result = self.graph(&b.finish()?, operands, Some(self.coarsest(node)))?[0];
        let is_attention = matches!(composite, Composite::Attention { .. });
        if !is_attention || !self.coarsest(node).is_half() || self.rng.chance(2) {
            return Ok(result);
        }
        // Tensor cores round the weights to the half type before they are normalised.
        let largest = self.largest(operands[2])?;
        self.jitter(result, largest, epsilon(self.coarsest(node)))
    }

    /// What attention may make of its weights: it rounds them to its type, and drops the tiniest.
    fn as_weights(&mut self, x: Value, dtype: DType) -> Result<Value> {
        let rounded = self.b.cast(x, dtype)?;
        let rounded = self.b.cast(rounded, DType::F64)?;
        let (size, least) = (self.b.unary(UnaryOp::Abs, x)?, self.b.number(x, LEAST_WEIGHT));
        let (is_tiny, zero) = (self.b.compare(CompareOp::Lt, size, least)?, self.b.number(x, 0.0));
        self.b.select(is_tiny, zero, rounded)
    }

    /// An operation on floats of this type, with its error.
    fn inexact(&mut self, op: &Op, operands: &[Value], dtype: DType) -> Result<Value> {
        use UnaryOp::{Abs, Ceil, Floor, Neg, Round, Sqrt};
        let (exact, unit) = (self.b.add(op.clone(), operands)?, epsilon(dtype));
        // Mixed precision rounds weights after scales are folded into them, and so in its own way.
        let is_mixed = dtype == self.single && matches!(op, Op::Dot | Op::Conv(_));
        let summed = if is_mixed { unit } else { epsilon(dtype.computed()) };
        let (result, error) = match op {
            _ if !self.rng.chance(self.rarity) => return Ok(exact),
            Op::Unary(Neg | Abs | Floor | Ceil | Round) => return Ok(exact),
            Op::Unary(Sqrt) | Op::Binary(Add | Sub | Mul | Div) => (exact, unit),
            Op::Unary(_) | Op::Binary(Pow) => (exact, unit.max(FUNCTION * summed)),
            Op::Reduce(ReduceOp::Sum, _) | Op::Dot | Op::Conv(_) => {
                (self.sum(op, operands, exact, summed)?, unit)
            }
            Op::Scan(ReduceOp::Sum, _) | Op::Scatter(_, Some(ReduceOp::Sum)) => {
                (self.sum(op, operands, exact, unit)?, unit)
            }
            Op::Reduce(ReduceOp::Prod, _) | Op::Scan(ReduceOp::Prod, _) => {
                let size = self.magnitude(operands[0])?;
                let factors = self.jitter(operands[0], size, summed)?;
                (self.b.add(op.clone(), &[factors])?, unit)
            }
            Op::Binary(Max | Min) | Op::Reduce(..) | Op::Scan(..) | Op::Scatter(_, Some(_)) => {
                return self.either_zero(exact);
            }
            _ => return Ok(exact),
        };
        let size = self.magnitude(result)?;
        self.jitter(result, size, error)
    }

    /// A sum errs in proportion to the magnitudes of its terms, and to the root of their number.
    fn sum(&mut self, op: &Op, operands: &[Value], exact: Value, unit: f64) -> Result<Value> {
        let (mut sizes, mut unit) = (operands.to_vec(), unit);
        for size in sizes.iter_mut() {
            *size = if self.b.dtype(*size).is_float() { self.magnitude(*size)? } else { *size };
        }
        let shape = self.b.shape(operands[0]).to_vec();
        let terms: Size = match op {
            Op::Reduce(_, axes) => axes.iter().map(|&axis| &shape[axis]).product(),
            Op::Scan(_, axis) => shape[*axis].clone(),
            Op::Dot => shape[shape.len() - 1].clone(),
            Op::Conv(_) => self.b.shape(operands[1])[1..].iter().product(),
            _ => self.b[operands[1]].ty.count(),
        };
        let mut total = self.b.add(op.clone(), &sizes)?;
        if matches!(op, Op::Conv(_)) && self.b.shape(operands[1]).ends_with(&[3.into(), 3.into()]) {
            // A tile's results all take errors from its largest input, and from every weight.
            let rank = shape.len();
            let weights = self.b.reduce(ReduceOp::Sum, sizes[1], &Vec::from_iter(1..rank))?;
            let (weights, largest) = (self.b.along(weights, 1, rank)?, self.largest(operands[0])?);
            (total, unit) = (self.b.binary(Mul, weights, largest)?, unit * WINOGRAD);
        }
        let terms = self.b.size_value(&(terms + 4), DType::F64)?;
        // In f64 the interpreter has no digits to spare, and its own sum of like terms drifts further.
        let growth =
            if unit <= f64::EPSILON { terms } else { self.b.unary(UnaryOp::Sqrt, terms)? };
        let size = self.b.binary(Mul, total, growth)?;
        let mut jittered = self.jitter(exact, size, unit / 2.0)?;
        if self.rng.chance(4) {
            // Terms that cancel often leave exactly 0, which noise would never hit.
            let (left, error) =
                (self.b.unary(UnaryOp::Abs, exact)?, self.b.binary_with(Mul, size, unit / 2.0)?);
            let (cancels, zero) =
                (self.b.compare(CompareOp::Lt, left, error)?, self.b.number(exact, 0.0));
            jittered = self.b.select(cancels, zero, jittered)?;
        }
        self.either_zero(jittered)
    }

    /// The absolute value of each finite element, and 0 for the others.
    fn magnitude(&mut self, x: Value) -> Result<Value> {
        let size = self.b.unary(UnaryOp::Abs, x)?;
        let (infinity, zero) = (self.b.number(x, f64::INFINITY), self.b.number(x, 0.0));
        let is_finite = self.b.compare(CompareOp::Lt, size, infinity)?;
        self.b.select(is_finite, size, zero)
    }

    fn largest(&mut self, x: Value) -> Result<Value> {
        let (sizes, rank) = (self.magnitude(x)?, self.b.shape(x).len());
        let largest = self.b.reduce(ReduceOp::Max, sizes, &Vec::from_iter(0..rank))?;
        let largest = self.b.reshape(largest, &[])?;
        self.b.binary_with(Max, largest, 0.0)
    }

    /// Numbers in -1..1, in the shape of `x`: at times all the same, since errors can be biased.
    fn random(&mut self, x: Value) -> Result<Value> {
        if self.rng.chance(2) {
            return Ok(self.b.number(x, self.rng.signed()));
        }
        let shape = self.b.shape(x).to_vec();
        let positions = self.b.add(Op::Iota(shape.iter().product()), &[])?;
        let positions = self.b.cast(positions, DType::F64)?;
        let angles = self.b.binary_with(Mul, positions, self.rng.signed() * 3.0)?;
        let angles = self.b.binary_with(Add, angles, self.rng.signed() * 3.0)?;
        let numbers = self.b.unary(UnaryOp::Sin, angles)?;
        self.b.reshape(numbers, &shape)
    }

    /// `x`, moved by up to `error * size`. Where the size is 0, even the sign of a zero stays.
    fn jitter(&mut self, x: Value, size: Value, error: f64) -> Result<Value> {
        let random = self.random(x)?;
        let random = self.b.binary_with(Mul, random, error)?;
        let step = self.b.binary(Mul, random, size)?;
        let step = self.b.binary_with(Add, step, 0.0)?;
        self.b.binary(Sub, x, step)
    }

    /// `x` with any sign on its zeros.
    fn either_zero(&mut self, x: Value) -> Result<Value> {
        let (random, zero) = (self.random(x)?, self.b.number(x, 0.0));
        let (is_zero, signed) =
            (self.b.compare(CompareOp::Eq, x, zero)?, self.b.binary(Mul, random, zero)?);
        self.b.select(is_zero, signed, x)
    }
}
