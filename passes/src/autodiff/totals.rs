//! Summing the gradients of a loop's fixed arguments over its iterations.
//!
//! Adding a whole gradient in each iteration costs as much as the argument is large, however little
//! of it the iteration touched. So a sum is taken as far back through linear nodes as that helps: thin
//! products become one product after the loop, and rows are added to a total in place.

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use tenfuse_ir::{BinaryOp, Builder, Graph, Op, ReduceOp, Result, Scalar, Size, TensorType, Value};

use crate::views::typical;

/// A product waits for the end of the loop if its operands are at most this many times its size.
const MOST_COLLECTED: i64 = 4;

/// How a value of a pullback is summed.
#[derive(Clone, Copy, PartialEq)]
enum Sum {
    Zero,
    /// The loop carries the total, and adds the value to it.
    Added,
    /// The value is a scatter into zeros, and goes into the total instead.
    Scattered,
    /// The loop collects the operands of a product.
    Product,
    /// The node is applied to the sums of its operands.
    Linear,
}

/// How some gradients are to be summed.
pub(super) struct Totals<'a> {
    gradients: &'a [Value],
    /// The values to sum, in the graph's order.
    sums: Vec<(Value, Sum)>,
}

/// Whether a type is valid even if the guards of its function, which may never run, do not hold.
pub(super) fn has_valid_sizes(ty: &TensorType) -> bool {
    ty.shape.iter().all(Size::is_nonnegative)
}

fn is_zero(step: &Graph, value: Value) -> bool {
    step.splat(value).is_some_and(|fill| fill.to_f64() == 0.0)
}

/// The operands that a node is linear in.
fn terms(step: &Graph, value: Value) -> &[Value] {
    let node = &step[value];
    if matches!(node.op, Op::Pad(_)) { &node.inputs[..1] } else { &node.inputs }
}

/// The way to sum a value, given those for earlier ones. What leaves the loop needs no guard.
fn choose(step: &Graph, value: Value, ways: &SecondaryMap<Value, Option<Sum>>) -> Sum {
    let node = &step[value];
    let count = |value: Value| step[value].ty.count();
    let is_linear = match &node.op {
        _ if is_zero(step, value) => return Sum::Zero,
        Op::Scatter(_, Some(ReduceOp::Sum)) if is_zero(step, node.inputs[0]) => {
            return Sum::Scattered;
        }
        _ if !node.inputs.iter().all(|&input| has_valid_sizes(&step[input].ty)) => false,
        Op::Dot if node.ty.rank() == 2 => {
            let collected = typical(&(count(node.inputs[0]) + count(node.inputs[1])));
            let is_thin = collected <= typical(&count(value)).saturating_mul(MOST_COLLECTED);
            return if is_thin { Sum::Product } else { Sum::Added };
        }
        Op::Binary(BinaryOp::Add) | Op::Permute(_) | Op::Concat(_) | Op::Cast(_) => true,
        Op::Reshape(_) => count(node.inputs[0]) == count(value),
        Op::Pad(padding) => {
            is_zero(step, node.inputs[1])
                && padding.iter().all(|(low, high)| low.is_nonnegative() && high.is_nonnegative())
        }
        _ => false,
    };
    let helps = |&term: &Value| !matches!(ways[term], Some(Sum::Added | Sum::Zero));
    if is_linear && terms(step, value).iter().any(helps) { Sum::Linear } else { Sum::Added }
}

impl<'a> Totals<'a> {
    pub fn new(step: &Graph, gradients: &'a [Value]) -> Self {
        let mut ways = SecondaryMap::<Value, Option<Sum>>::new();
        for (value, node) in step.nodes() {
            let is_float = node.ty.dtype.is_float();
            ways[value] = Some(if is_float { choose(step, value, &ways) } else { Sum::Added });
        }
        let (mut is_summed, mut sums) = (SecondaryMap::<Value, bool>::new(), Vec::new());
        gradients.iter().for_each(|&gradient| is_summed[gradient] = true);
        for (value, _) in step.nodes().rev() {
            if let Some(way) = ways[value].filter(|_| is_summed[value]) {
                sums.push((value, way));
                if way == Sum::Linear {
                    terms(step, value).iter().for_each(|&term| is_summed[term] = true);
                }
            }
        }
        sums.reverse();
        Self { gradients, sums }
    }

    /// The values that each iteration has to compute.
    pub fn reads(&self, step: &Graph) -> Vec<Value> {
        let each = self.sums.iter().flat_map(|(value, way)| match way {
            Sum::Zero | Sum::Linear => &[][..],
            Sum::Added => std::slice::from_ref(value),
            Sum::Scattered => &step[*value].inputs[1..],
            Sum::Product => &step[*value].inputs,
        });
        each.copied().collect()
    }

    fn carried(&self) -> impl Iterator<Item = &(Value, Sum)> {
        self.sums.iter().filter(|(_, way)| matches!(way, Sum::Added | Sum::Scattered))
    }

    /// What the loop starts with.
    pub fn zeros(&self, b: &mut Builder, step: &Graph) -> Result<Vec<Value>> {
        self.carried().map(|&(value, _)| zeros_of(b, &step[value].ty)).collect()
    }

    /// The next totals, and then what to collect. `copy_of` gives each of the reads.
    pub fn advance(
        &self,
        f: &mut Builder,
        step: &Graph,
        totals: &[Value],
        copy_of: &dyn Fn(Value) -> Value,
    ) -> Result<Vec<Value>> {
        let mut outputs = Vec::new();
        for (&(value, way), &total) in self.carried().zip(totals) {
            outputs.push(if way == Sum::Added {
                f.binary(BinaryOp::Add, total, copy_of(value))?
            } else {
                let rest = step[value].inputs[1..].iter().map(|&input| copy_of(input));
                f.add(step[value].op.clone(), &[total].into_iter().chain(rest).collect::<Vec<_>>())?
            });
        }
        for &(product, _) in self.sums.iter().filter(|(_, way)| *way == Sum::Product) {
            let [left, right] = [0, 1].map(|side| copy_of(step[product].inputs[side]));
            outputs.extend([f.transpose(left)?, right]);
        }
        Ok(outputs)
    }

    /// The gradients, from the loop's results for what [`Totals::advance`] gave.
    pub fn finish(&self, b: &mut Builder, step: &Graph, results: &[Value]) -> Result<Vec<Value>> {
        let (totals, stacks) = results.split_at(self.carried().count());
        let carried = self.carried().map(|&(value, _)| value);
        let mut sums: FxHashMap<Value, Value> = carried.zip(totals.iter().copied()).collect();
        let mut pairs = stacks.chunks(2);
        for &(value, way) in &self.sums {
            let node = &step[value];
            b.set_origin(node.origin.clone());
            let sum = match way {
                Sum::Added | Sum::Scattered => continue,
                Sum::Zero => zeros_of(b, &node.ty)?,
                Sum::Product => {
                    let pair = pairs.next().expect("each product collects its operands");
                    let (left, right) = (all_rows(b, pair[0])?, all_rows(b, pair[1])?);
                    let left = b.transpose(left)?;
                    b.add(Op::Dot, &[left, right])?
                }
                Sum::Linear => {
                    let mut inputs: Vec<Value> =
                        terms(step, value).iter().map(|x| sums[x]).collect();
                    if matches!(node.op, Op::Pad(_)) {
                        inputs.push(b.number(inputs[0], 0.0));
                    }
                    b.add(node.op.clone(), &inputs)?
                }
            };
            sums.insert(value, sum);
        }
        Ok(self.gradients.iter().map(|gradient| sums[gradient]).collect())
    }
}

fn zeros_of(b: &mut Builder, ty: &TensorType) -> Result<Value> {
    b.full(&ty.shape, Scalar::from_int(ty.dtype, 0))
}

/// A stack of matrices as one.
fn all_rows(b: &mut Builder, stack: Value) -> Result<Value> {
    let shape = b.shape(stack).to_vec();
    b.reshape(stack, &[&shape[0] * &shape[1], shape[2].clone()])
}
