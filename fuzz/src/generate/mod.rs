//! Valid random graphs.
//!
//! A graph grows by steps, each of which applies something to an earlier value. The builder refuses
//! a step that does not apply, such as a window longer than its axis, and it is then skipped.

mod contractions;
mod control;
mod elementwise;
mod movement;
mod operands;
mod patterns;
mod quantized;
mod reductions;
mod slips;

use std::collections::HashMap;
use std::sync::Arc;

use tenfuse_ir::{Atom, Builder, DType, Graph, Op, Result, Size, TensorType, Value};

use self::slips::Slip;
use crate::Rng;
use crate::data::{N_OR_1, is_large, largest_symbol};

/// Builds on a value, and gives what it built.
type Step = fn(&mut Generator, Value) -> Result<Value>;

/// Every step, with how often it is taken.
const STEPS: &[(usize, Step)] = &[
    (8, Generator::unary),
    (14, Generator::binary),
    (4, Generator::with_number),
    (4, Generator::choice),
    (5, Generator::cast),
    (2, Generator::near_twin),
    (22, Generator::view),
    (4, Generator::pad),
    (5, Generator::concat),
    (4, Generator::gather),
    (3, Generator::scatter),
    (2, Generator::table_slice),
    (9, Generator::reduce),
    (2, Generator::scan),
    (2, Generator::sort),
    (2, Generator::pool),
    (4, Generator::normalization),
    (2, Generator::layer),
    (1, Generator::suppress),
    (7, Generator::dot),
    (6, Generator::conv),
    (5, Generator::attention),
    (2, Generator::spelled_softmax),
    (4, Generator::spelled_norm),
    (2, Generator::spelled_gelu),
    (2, Generator::integer_product),
    (2, Generator::block_product),
    (2, Generator::coded_product),
    (2, Generator::cut),
    (1, Generator::call),
    (2, Generator::branch),
    (2, Generator::repeat),
];

/// The steps that passes recognise. A third of the graphs are a few of these alone, since a pattern
/// has many ways to miss.
const PATTERN_STEPS: &[(usize, Step)] = &[
    (5, Generator::attention),
    (1, Generator::spelled_softmax),
    (5, Generator::spelled_norm),
    (2, Generator::spelled_gelu),
    (2, Generator::integer_product),
    (2, Generator::block_product),
    (2, Generator::coded_product),
    (1, Generator::dot),
    (1, Generator::conv),
    (1, Generator::table_slice),
];

/// The steps that keep values of order 1 and have derivatives, kinks apart.
const SMOOTH_STEPS: &[(usize, Step)] = &[
    (8, Generator::smooth),
    (5, Generator::view),
    (1, Generator::pad),
    (1, Generator::concat),
    (1, Generator::gather),
    (1, Generator::scatter),
    (2, Generator::reduce),
    (2, Generator::normalization),
    (2, Generator::dot),
    (1, Generator::conv),
    (1, Generator::attention),
    (1, Generator::cut),
    (1, Generator::branch),
];

/// A graph with every kind of type and operation. One in eight also computes gradients.
pub fn generate(seed: u64) -> Result<Graph> {
    let mut rng = Rng::keyed(seed, "graph");
    let (f32, with_gradients) = (DType::F32, rng.chance(8));
    let float = rng.pick(&[f32, f32, f32, f32, f32, f32, f32, DType::F64, DType::F16, DType::BF16]);
    let graph = Generator::new(rng, float, false, is_large(seed)).graph()?;
    let floats = graph.input_ports().into_iter().filter(|port| port.ty.dtype.is_float());
    let wrt: Vec<String> = floats.map(|port| port.name).take(3).collect();
    // Some graphs have no gradient, such as those that reach their output through integers.
    Ok(with_gradients.then(|| tenfuse::grad(&graph, "y0", &wrt).ok()).flatten().unwrap_or(graph))
}

/// A graph in this float type whose outputs are fit to be checked by central differences. Its
/// symbols are `n`, `m` and `n_or_1`.
pub fn differentiable(seed: u64, float: DType) -> Result<Graph> {
    Generator::new(Rng::keyed(seed, "smooth"), float, true, false).graph()
}

struct Generator {
    rng: Rng,
    /// The type that other values are cast to for an operation on floats.
    float: DType,
    /// Whether it keeps to [`SMOOTH_STEPS`], and leaves out extreme values.
    is_smooth: bool,
    is_large: bool,
    menu: &'static [(usize, Step)],
    slip: Slip,
    /// How many weights and functions have been named.
    named: usize,
    b: Builder,
    scope: Scope,
}

/// What belongs to the function under construction.
#[derive(Default)]
struct Scope {
    /// The values that steps may build on.
    pool: Vec<Value>,
    /// Values from within steps that become outputs, so that they have another user.
    exposed: Vec<Value>,
    /// The largest value of each symbol that depends on data.
    bounds: HashMap<Arc<str>, i64>,
    depth: usize,
}

impl Generator {
    fn new(rng: Rng, float: DType, is_smooth: bool, is_large: bool) -> Self {
        let (b, scope) = Default::default();
        let menu = if is_smooth { SMOOTH_STEPS } else { STEPS };
        Self { rng, float, is_smooth, is_large, menu, slip: Slip::None, named: 0, b, scope }
    }

    fn graph(mut self) -> Result<Graph> {
        let symbols = ["n".into(), "m".into(), N_OR_1.into(), Size::ZERO];
        self.b.input("sizes", TensorType::new(DType::U8, symbols), None)?;
        let dtype = if self.is_smooth || !self.rng.chance(5) { self.float } else { self.dtype() };
        let shape = self.any_shape();
        let x = self.b.input("x", TensorType::new(dtype, shape), None)?;
        self.scope.pool.push(x);
        let mut steps = 2 + self.rng.below(if self.is_large { 5 } else { 9 });
        if !self.is_smooth && self.rng.chance(3) {
            (self.menu, steps) = (PATTERN_STEPS, 1 + self.rng.below(3));
        }
        self.grow(steps);

        // Whatever no step has built on is an output, so that no step is wasted.
        let mut is_read = vec![false; self.b.nodes().len()];
        let read = self.b.nodes().flat_map(|(_, node)| &node.inputs);
        read.for_each(|value| is_read[value.as_u32() as usize] = true);
        let Scope { pool, exposed, .. } = self.scope;
        let made = pool.into_iter().rev().enumerate();
        let outputs = made.filter(|&(age, value)| {
            age == 0 || !is_read[value.as_u32() as usize] || self.rng.chance(10)
        });
        for (position, value) in outputs.map(|(_, value)| value).chain(exposed).enumerate() {
            self.b.output(&format!("y{position}"), value)?;
        }
        self.b.finish()
    }

    /// Takes steps, and gives the last value.
    fn grow(&mut self, steps: usize) -> Value {
        let tickets: Vec<Step> =
            self.menu.iter().flat_map(|&(share, step)| vec![step; share]).collect();
        let wanted = self.scope.pool.len() + steps;
        for _ in 0..3 * steps {
            let (known, exposed) = (self.b.nodes().len(), self.scope.exposed.len());
            self.plan_slip();
            let step = self.rng.pick(&tickets);
            match self.subject().and_then(|x| step(self, x)) {
                Ok(made) if self.is_affordable(known) => self.scope.pool.push(made),
                _ => self.scope.exposed.truncate(exposed),
            }
            if self.scope.pool.len() == wanted {
                break;
            }
        }
        self.scope.pool[self.scope.pool.len() - 1]
    }

    /// What the next step builds on: usually the latest value.
    fn subject(&mut self) -> Result<Value> {
        match self.rng.below(24) {
            0 if !self.is_smooth => {
                let (dtype, shape) = (self.dtype(), self.any_shape());
                self.fresh(dtype, &shape)
            }
            0..=5 => Ok(self.rng.pick(&self.scope.pool)),
            _ => Ok(self.scope.pool[self.scope.pool.len() - 1]),
        }
    }

    /// The largest that a size can be, near enough.
    fn bound(&self, size: &Size) -> i64 {
        let symbol = |atom: &Atom| match atom {
            Atom::Symbol(name) => self.scope.bounds.get(name).copied(),
            _ => None,
        };
        let usual = largest_symbol(self.is_large) as i64;
        size.evaluate(&|atom| Some(symbol(atom).unwrap_or(usual))).unwrap_or(i64::MAX)
    }

    fn most_elements(&self) -> i64 {
        if self.is_large { 150_000 } else { 4_000 }
    }

    /// Whether the interpreter would be quick over the nodes from position `first` on.
    fn is_affordable(&self, first: usize) -> bool {
        self.b.nodes().skip(first).all(|(_, node)| {
            let depth = match node.op {
                Op::Dot => self.b.shape(node.inputs[0])[node.ty.rank() - 1].clone(),
                Op::Conv(_) => self.b.shape(node.inputs[1])[1..].iter().product(),
                _ => Size::ONE,
            };
            let count = self.bound(&node.ty.count());
            node.ty.rank() <= 7
                && count <= self.most_elements()
                && count.saturating_mul(self.bound(&depth)) <= 40 * self.most_elements()
        })
    }
}
