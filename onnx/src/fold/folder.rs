//! What is known of each value so far.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::Key;
use tenfuse_ir::{
    Builder, Condition, DType, Graph, Op, Result, Scalar, Size, Tensor, Value, interp, limits,
};

use super::presume::{Doubt, Presumptions};
use super::ratio::{Known, Ratio};
use super::symbolic;

/// The keys that an import may rely on, with their values.
pub(crate) type Assumed = Arc<[(Key, Tensor)]>;

/// Something that an import failed for want of.
#[derive(Clone)]
pub(crate) enum Want {
    Value(Value),
    Size(Size),
}

/// The most elements of a tensor that could be about shapes: two pads for each axis.
pub(crate) const SMALL: usize = 2 * limits::AXES;

/// The work of a node that computes a shape, which counts towards no limit.
const FREE_WORK: usize = 4 * SMALL;

/// What it takes to compute a value at import, from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Effort {
    Slight,
    /// It is computed only if a shape depends on it, because it reads large tensors, or floats,
    /// which may be trained and whose rounding takes guards to follow.
    Heavy,
    Impossible,
}

#[derive(Default)]
pub(crate) struct Folder {
    /// For each node so far.
    efforts: Vec<Effort>,
    known: FxHashMap<Value, Option<Known>>,
    /// Sizes of axes, which guards keep from being negative even where the algebra cannot tell.
    extents: FxHashSet<Size>,
    /// The sizes that values which depend on data have been measured as.
    pub(super) measured: FxHashMap<Value, Vec<Size>>,
    pub(super) assumed: Assumed,
    /// The work that has gone into folding, in all the functions of this import.
    work: Rc<Cell<usize>>,
    /// How many random operators without a seed there have been, in all of them too.
    streams: Rc<Cell<u64>>,
    /// The symbols in the shapes of the model's inputs.
    pub input_symbols: Rc<[Arc<str>]>,
    /// What the import failed for want of, if that is why it failed.
    pub wants: Vec<Want>,
    /// What the last node failed for want of, if trying each possibility would provide it.
    pub doubt: Option<Doubt>,
    /// What this import has presumed, in all its functions.
    pub presumptions: Rc<Presumptions>,
    /// Conditions on data that the enclosing branches have decided.
    pub facts: Vec<(Condition, bool)>,
    /// The values that a branch may have given to a symbol.
    pub(super) chosen: FxHashMap<Arc<str>, BTreeSet<i64>>,
    /// Whether this is a function, and not the outermost graph.
    pub(super) is_inner: bool,
    /// The function's draw. The outermost graph gets one when it first needs it.
    pub draw: Option<Value>,
}

impl Folder {
    pub fn new(assumed: Assumed, presumptions: Rc<Presumptions>) -> Self {
        Self { assumed, presumptions, ..Self::default() }
    }

    /// Starts on a function within this one.
    pub fn inner(&self) -> Self {
        let (input_symbols, work) = (self.input_symbols.clone(), self.work.clone());
        Self {
            input_symbols,
            work,
            streams: self.streams.clone(),
            facts: self.facts.clone(),
            chosen: self.chosen.clone(),
            is_inner: true,
            ..Self::new(self.assumed.clone(), self.presumptions.clone())
        }
    }

    pub fn draw(&mut self, b: &mut Builder) -> Result<Value> {
        Ok(*self.draw.insert(self.draw.map_or_else(|| b.draw(), Ok)?))
    }

    /// A stream of random numbers that no other node has. Seeds have the streams below 2^32.
    pub fn unseeded_stream(&self) -> u64 {
        self.streams.set(self.streams.get() + 1);
        self.streams.get() << 32
    }

    /// Notes that these are the sizes of some value's axes.
    pub fn note_extents(&mut self, shape: &[Size]) {
        self.extents.extend(shape.iter().filter(|size| size.as_const().is_none()).cloned());
    }

    pub fn is_nonnegative(&self, size: &Size) -> bool {
        self.extents.contains(size) || size.is_nonnegative()
    }

    /// A small integer or bool value as a constant or as sizes if it is known, or else itself.
    pub fn simplify(&mut self, b: &mut Builder, value: Value) -> Result<Value> {
        let (dtype, is_leaf) = (b.dtype(value), b[value].inputs.is_empty());
        if is_leaf || self.effort(b, value) != Effort::Slight {
            return Ok(value);
        }
        let Some(known) = self.known(b, value)? else { return Ok(value) };
        let simple = match &known {
            Known::Constant(tensor) => b.add(Op::Constant(tensor.clone()), &[])?,
            Known::Symbolic(ratios) => {
                let shape = b.shape(value).to_vec();
                let sizes = ratios.iter().filter_map(Ratio::whole).collect();
                let sizes = b.add(Op::Sizes(sizes), &[])?;
                let sizes = b.reshape(sizes, &shape)?;
                b.cast(sizes, dtype)?
            }
        };
        self.known.insert(simple, Some(known));
        Ok(simple)
    }

    /// A value's elements, unless they depend on data or on what sizes cannot express.
    pub fn known(&mut self, b: &mut Builder, value: Value) -> Result<Option<Known>> {
        if self.effort(b, value) == Effort::Impossible {
            return Ok(None);
        }
        let mut pending = vec![value];
        while let Some(&next) = pending.last() {
            if self.known.contains_key(&next) {
                pending.pop();
                continue;
            }
            let before = pending.len();
            pending.extend(b[next].inputs.iter().filter(|input| !self.known.contains_key(input)));
            if pending.len() == before {
                let known = self.compute(b, next)?;
                self.known.insert(next, known);
            }
        }
        Ok(self.known[&value].clone())
    }

    fn effort(&mut self, graph: &Graph, value: Value) -> Effort {
        while self.efforts.len() <= value.as_u32() as usize {
            let node = &graph[Value::from_u32(self.efforts.len() as u32)];
            let mut sizes = node.ty.shape.iter();
            let count = sizes.try_fold(1, |n: usize, size| n.checked_mul(size.as_usize()?));
            let own = match (&node.op, count) {
                (Op::Input(_) | Op::Measure(_) | Op::Control(..), _) | (_, None) => {
                    Effort::Impossible
                }
                (_, Some(count)) if count > SMALL || node.ty.dtype.is_float() => Effort::Heavy,
                _ => Effort::Slight,
            };
            let operands = node.inputs.iter().map(|input| self.efforts[input.as_u32() as usize]);
            self.efforts.push(operands.fold(own, Effort::max));
        }
        self.efforts[value.as_u32() as usize]
    }

    /// Takes on this much work, unless it would pass the limit.
    fn affords(&self, work: usize) -> bool {
        let total = self.work.get().saturating_add(if work <= FREE_WORK { 0 } else { work });
        let fits = total <= limits::FOLDING_WORK;
        if fits {
            self.work.set(total);
        }
        fits
    }

    /// Computes a node whose operands have been tried.
    fn compute(&self, b: &mut Builder, value: Value) -> Result<Option<Known>> {
        let node = &b[value];
        let operands = node.inputs.iter().map(|input| self.known[input].as_ref());
        let Some(operands) = operands.collect::<Option<Vec<&Known>>>() else { return Ok(None) };
        let constants = operands.iter().map(|known| match known {
            Known::Constant(tensor) => Some(tensor),
            Known::Symbolic(_) => None,
        });
        let is_static = node.op.clone().sizes_mut().iter().all(|size| size.as_const().is_some());
        if let Some(constants) = constants.collect::<Option<Vec<_>>>().filter(|_| is_static) {
            let count = node.ty.count().as_usize().unwrap_or(usize::MAX);
            if !self.affords(interp::work(b, &node.op, &node.inputs, count)) {
                return Ok(None);
            }
            return Ok(Some(Known::Constant(interp::evaluate(&node.op, &node.ty, &constants)?)));
        }

        let is_small = |&value: &Value| b[value].ty.count().as_usize().is_some_and(|n| n <= SMALL);
        let expressible = is_static || matches!(node.op, Op::Sizes(_));
        if !expressible || !node.inputs.iter().chain([&value]).all(is_small) {
            return Ok(None);
        }
        let (dtype, shape) = (node.ty.dtype, node.ty.static_shape().unwrap_or_default());
        let Some(ratios) = symbolic::evaluate(self, b, value, &operands)? else {
            return Ok(None);
        };
        let constants: Option<Vec<Scalar>> = ratios.iter().map(Ratio::to_scalar).collect();
        Ok(match constants {
            Some(constants) => {
                Some(Known::Constant(Tensor::from_scalars(dtype, &shape, constants)?))
            }
            None if !ratios.iter().all(Ratio::is_manageable) || !holds_sizes(dtype) => None,
            None => Some(Known::Symbolic(ratios.into())),
        })
    }
}

/// Narrower types would wrap or round at sizes that really occur.
fn holds_sizes(dtype: DType) -> bool {
    matches!(dtype, DType::Bool | DType::I32 | DType::I64 | DType::F32 | DType::F64)
}
