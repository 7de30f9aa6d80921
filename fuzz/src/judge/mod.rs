//! Whether a target's outputs are right.
//!
//! A random graph may be ill-conditioned or discontinuous, so no fixed tolerance would do. An element
//! that is not plainly right is judged by how far the interpreter's own answer moves when its
//! inexact operations are given rounding errors: see [`noise`]. An element that no rounding can move,
//! such as an integer sum or a NaN from an input, has to match exactly.

mod noise;

use tenfuse_ir::{DType, Graph, Result, Scalar, Tensor, interp};

use crate::Rng;

/// How many disturbed runs an element may wait for, before it is held to be wrong.
const TRIALS: usize = 300;
/// How many times further than any disturbed run a target may stray.
const SLACK: f64 = 3.0;

/// The interpreter's verdict on one call.
pub struct Judge<'a> {
    graph: &'a Graph,
    inputs: Vec<Tensor>,
    pub expected: Result<Vec<Tensor>>,
    /// For each element, the furthest that it has moved. That is infinite if it has changed in kind.
    spread: Vec<Vec<f64>>,
    trials: usize,
    /// The type that f32 may be rounded to.
    single: DType,
}

impl<'a> Judge<'a> {
    pub fn new(graph: &'a Graph, inputs: Vec<Tensor>) -> Self {
        let expected = interp::run(graph, &inputs);
        Self { graph, inputs, expected, spread: Vec::new(), trials: 0, single: DType::F32 }
    }

    /// From now on, lets any f32 value be rounded to a half type.
    pub fn allow(&mut self, half: DType) {
        (self.single, self.trials) = (half, 0);
    }

    /// Describes the first wrong element, and otherwise counts those that were let off because
    /// rounding can change them beyond recognition.
    pub fn verdict(&mut self, got: &[&Tensor]) -> Result<usize, String> {
        let expected = self.expected.clone().map_err(|error| error.to_string())?;
        let mut doubtful = Vec::new();
        for (output, (got, want)) in got.iter().zip(&expected).enumerate() {
            if got.ty() != want.ty() {
                return Err(format!("{} is {}, not {}", self.name(output), got.ty(), want.ty()));
            }
            if got.bytes() != want.bytes() {
                let is_plain = plainly_right(want);
                let pairs = got.scalars().zip(want.scalars()).enumerate();
                let wrong = pairs.filter(|&(_, (got, want))| !is_plain(got, want));
                doubtful.extend(wrong.map(|(at, (got, want))| (output, at, got, want)));
            }
        }
        let mut excused = 0;
        loop {
            doubtful.retain(|&(output, at, got, want)| {
                let spread = self.spread.get(output).map_or(0.0, |spread| spread[at]);
                excused += usize::from(spread.is_infinite());
                distance(got, want) > SLACK * spread
            });
            let Some(&(output, at, got, want)) = doubtful.first() else { return Ok(excused) };
            if self.trials == TRIALS {
                let (name, count, spread) =
                    (self.name(output), doubtful.len(), self.spread[output][at]);
                return Err(format!(
                    "element {at} of {name} is {got}, not {want} ± {spread:.1e} ({count} are wrong)"
                ));
            }
            self.trial(&expected).map_err(|error| format!("a disturbed run failed: {error}"))?;
        }
    }

    fn name(&self, output: usize) -> &str {
        &self.graph.outputs()[output].name
    }

    fn trial(&mut self, expected: &[Tensor]) -> Result<()> {
        self.trials += 1;
        let disturbed = noise::disturb(self.graph, self.single, Rng(self.trials as u64))?;
        let outputs = interp::run(&disturbed, &self.inputs)?;
        self.spread.resize(expected.len(), Vec::new());
        for ((spread, got), want) in self.spread.iter_mut().zip(outputs).zip(expected) {
            spread.resize(want.len(), 0.0);
            for (spread, (got, want)) in spread.iter_mut().zip(got.scalars().zip(want.scalars())) {
                *spread = spread.max(distance(got, want));
            }
        }
        Ok(())
    }
}

/// The gap between 1 and the next number of a float type.
fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 2f64.powi(-10),
        DType::BF16 => 2f64.powi(-7),
        DType::F32 => f32::EPSILON.into(),
        _ => f64::EPSILON,
    }
}

/// How far apart two finite floats are. Anything else is the same, or infinitely far.
fn distance(a: Scalar, b: Scalar) -> f64 {
    let (x, y, is_float) = (a.to_f64(), b.to_f64(), a.dtype().is_float());
    if a == b || x.is_nan() && y.is_nan() {
        0.0
    } else if is_float && x.is_finite() && y.is_finite() {
        (x - y).abs()
    } else {
        f64::INFINITY
    }
}

/// A test that passes a few roundings of an element, or of the output's values of order 1.
fn plainly_right(want: &Tensor) -> impl Fn(Scalar, Scalar) -> bool {
    let finite = want.scalars().map(|x| x.to_f64().abs()).filter(|x| x.is_finite());
    let typical = finite.fold(0.0, f64::max).min(1.0);
    let error = epsilon(want.dtype()) * if want.dtype().is_half() { 1.0 } else { 8.0 };
    move |got, want| {
        let apart = distance(got, want);
        apart == 0.0 || apart.is_finite() && apart <= error * (want.to_f64().abs() + typical)
    }
}
