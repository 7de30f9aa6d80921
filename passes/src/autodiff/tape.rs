//! The derivative of a loop whose body runs straight through, on values of steady shapes.
//!
//! The forward loop itself collects a *tape*: the carried values and the results of contractions
//! that the way back needs. The backward loop computes only the cheap nodes again.

use std::sync::Arc;

use cranelift_entity::SecondaryMap;
use tenfuse_ir::formula::formula;
use tenfuse_ir::graph::Control;
use tenfuse_ir::{BinaryOp, Builder, Composite, DType, Graph, Op, Result, Size, TensorType, Value};

use super::backward::Backward;
use super::control::{Request, add_inputs, function_within, rank_0, types};
use super::totals::{Totals, has_valid_sizes};

impl Backward<'_> {
    /// Whether a body has no barrier, and spells its sizes as its caller does.
    pub(super) fn can_tape(&self, body: &str, arguments: &[Value]) -> bool {
        let body = &self.library.given[body];
        let mut inputs = body.inputs().iter().zip(arguments);
        inputs.all(|(input, &argument)| body[input.value].ty == self.b[argument].ty)
            && !body.nodes().any(|(_, node)| node.op.is_barrier())
    }

    /// The gradients of a loop's requested arguments, from the cotangents of the last carried values
    /// among those and of some of its stacks.
    pub(super) fn taped(
        &mut self,
        (node, carried): (Value, usize),
        mut request: Request,
        arguments: &[Value],
        [last, stacks]: [&[Value]; 2],
    ) -> Result<Vec<Value>> {
        let body = self.library.given[&request.function].clone();
        let (mut step, mut gradients) = self.library.differentiated(&request)?;
        if !request.masked && gradients[..last.len()].iter().any(|gradient| gradient.masked) {
            // An iteration may discard what the one before it computed.
            request.masked = true;
            (step, gradients) = self.library.differentiated(&request)?;
        }
        let gradients: Vec<Value> = gradients.iter().map(|gradient| gradient.value).collect();
        let (flowing, summed) = gradients.split_at(last.len());
        let totals = Totals::new(&step, summed);

        let is_kept = worth_keeping(&body, carried);
        let mut needed = SecondaryMap::<Value, bool>::new();
        flowing.iter().copied().chain(totals.reads(&step)).for_each(|value| needed[value] = true);
        for (value, node) in step.nodes().rev() {
            if needed[value] && !is_kept[value] {
                node.inputs.iter().for_each(|&input| needed[input] = true);
            }
        }
        let kept = body.nodes().map(|(value, _)| value).filter(|&x| needed[x] && is_kept[x]);
        let kept: Vec<Value> = kept.collect();
        let (count, tape) = self.keep(node, &request.function, &kept)?;

        // The backward body takes `(count, cotangents.., totals..)`, and then what it reads.
        let mut f = function_within(self.b);
        let first = totals.zeros(self.b, &step)?;
        let seeds: Vec<Value> = step.inputs()[arguments.len()..].iter().map(|x| x.value).collect();
        let (seeds, row_seeds) = seeds.split_at(last.len());
        let mut state = [vec![rank_0(DType::I64)], types(&step, seeds)].concat();
        state.extend(types(self.b, &first));
        let own = add_inputs(&mut f, &state)?;
        let at = f.binary_with(BinaryOp::Sub, own[0], 1.0)?;
        let (mut copies, mut passed) = (SecondaryMap::<Value, Option<Value>>::new(), Vec::new());
        seeds.iter().zip(&own[1..]).for_each(|(&seed, &own)| copies[seed] = Some(own));
        let rows = kept.iter().zip(&tape).chain(row_seeds.iter().zip(stacks));
        let fixed = body.inputs().iter().map(|input| &input.value).zip(arguments).skip(carried);
        for (is_row, (&value, &outer)) in rows.map(|x| (true, x)).chain(fixed.map(|x| (false, x))) {
            if needed[value] {
                passed.push(outer);
                let whole = add_inputs(&mut f, &types(self.b, &[outer]))?[0];
                copies[value] =
                    Some(if is_row { row(&mut f, whole, at, &step[value].ty)? } else { whole });
            }
        }
        step.guards().iter().try_for_each(|guard| f.guard(guard.clone()))?;
        // With the cotangents summed first, one kernel computes the forward values and uses them.
        let mut is_early = SecondaryMap::<Value, bool>::new();
        for (value, node) in step.nodes().skip(body.nodes().len()) {
            is_early[value] = node.inputs.iter().all(|&input| is_early[input]);
        }
        let early = step.nodes().filter(|&(value, _)| is_early[value]);
        for (value, node) in early.chain(step.nodes()) {
            if needed[value] && copies[value].is_none() {
                let inputs: Vec<Value> = node.inputs.iter().filter_map(|&x| copies[x]).collect();
                f.set_origin(node.origin.clone());
                copies[value] = Some(f.copy(node, &inputs));
            }
        }
        f.set_origin(self.b.origin().clone());
        let copy_of = |value: Value| copies[value].expect("what is needed has been copied");
        let mut outputs = vec![formula(&mut f, [at], |[at]| at.above(0.0))?, at];
        outputs.extend(flowing.iter().map(|&gradient| copy_of(gradient)));
        outputs.extend(totals.advance(&mut f, &step, &own[1 + last.len()..], &copy_of)?);

        let (carried, mut results) = (state.len(), state);
        results.extend(types(&f, &outputs[1 + carried..]).into_iter().map(|x| stacked(x, &count)));
        let name = self.library.reserve(&request.function, "backwards");
        let control = Control::Loop { body: self.library.finish(name, f, &outputs)?, carried };
        let trips = self.b.size_value(&count, DType::I64)?;
        let any = formula(self.b, [trips], |[trips]| trips.above(0.0))?;
        let operands = [&[any, trips], last, &first, &passed].concat();
        let mut gradients = self.b.control(control, &operands, results)?.split_off(1);
        let ends = gradients.split_off(last.len());
        gradients.extend(totals.finish(self.b, &step, &ends)?);
        Ok(gradients)
    }

    /// Has a loop collect these values of its body. Gives the number of iterations, and the stacks.
    fn keep(&mut self, node: Value, body: &Arc<str>, kept: &[Value]) -> Result<(Size, Vec<Value>)> {
        let mut f = Builder::from(self.library.given[body].clone());
        let mut outputs: Vec<Value> = f.take_outputs().iter().map(|output| output.value).collect();
        // With nothing to keep, the conditions still tell how many iterations there were.
        let collected = if kept.is_empty() { outputs[..1].to_vec() } else { kept.to_vec() };
        outputs.extend(&collected);
        let count = Size::symbol(&self.b.fresh_symbol());
        let more = types(&f, &collected).into_iter().map(|ty| stacked(ty, &count)).collect();
        let name = self.library.reserve(body, "recorded");
        let name = self.library.finish(name, f, &outputs)?;
        Ok((count, self.b.collect_more(node, name, more)?))
    }
}

/// Whether a loop's results at the `seeded` positions depend on the carried ones at the `flowing`
/// positions within an iteration, so that the last iteration computes none of those in vain.
pub(super) fn all_reach<'a>(
    body: &Graph,
    flowing: &[usize],
    seeded: impl Iterator<Item = &'a usize>,
) -> bool {
    let result = |position: &usize| body.outputs()[1 + position].value;
    let mut reaches = SecondaryMap::<Value, bool>::new();
    seeded.for_each(|position| reaches[result(position)] = true);
    for (value, node) in body.nodes().rev() {
        let passes = node.ty.dtype.is_float() && node.op != Op::Composite(Composite::StopGradient);
        if reaches[value] && passes {
            node.inputs.iter().for_each(|&input| reaches[input] = true);
        }
    }
    flowing.iter().all(|position| reaches[result(position)])
}

fn stacked(mut ty: TensorType, count: &Size) -> TensorType {
    ty.shape.insert(0, count.clone());
    ty
}

/// A row of a stack, whose type may be spelled otherwise than `ty`.
fn row(f: &mut Builder, stack: Value, at: Value, ty: &TensorType) -> Result<Value> {
    let row = f.take(stack, at, 0)?;
    f.conform(row, &ty.shape, "a gradient has the wrong shape")
}

/// The values of a body that the way back reads from the tape, if it needs them.
fn worth_keeping(body: &Graph, carried: usize) -> SecondaryMap<Value, bool> {
    let mut varies = SecondaryMap::<Value, bool>::new();
    let mut is_kept = SecondaryMap::<Value, bool>::new();
    for (value, node) in body.nodes() {
        let is_carried = matches!(node.op, Op::Input(position) if position < carried);
        varies[value] = is_carried || node.inputs.iter().any(|&input| varies[input]);
        let is_costly = match node.op {
            Op::Dot
            | Op::Conv(_)
            | Op::Composite(Composite::Attention { .. } | Composite::AttentionGradient { .. }) => {
                true
            }
            // What is added to a product is added in its kernel, and the sum is kept in its place.
            Op::Binary(BinaryOp::Add) => {
                node.inputs.iter().any(|&x| is_kept[x] && !body[x].inputs.is_empty())
            }
            _ => false,
        };
        is_kept[value] = is_carried || varies[value] && is_costly && has_valid_sizes(&node.ty);
    }
    is_kept
}
