//! A loop over a number of steps that may be symbolic, for operators that are recurrences.

use tenfuse_ir::Atom;
use tenfuse_ir::formula::Operand;
use tenfuse_ir::graph::Control;

use crate::prelude::*;

/// From the step's number, the states and the fixed values to the next states, in their shapes, and
/// then the values to collect.
type Step<'a> = &'a dyn Fn(&mut Builder, Value, &[Value], &[Value]) -> Result<Vec<Value>>;

/// The slice of `x` for one step. An empty axis has no step that could read it.
pub fn slice_at(b: &mut Builder, x: Value, step: Value, axis: usize) -> Result {
    let mut shape = b.shape(x).to_vec();
    if shape.remove(axis) == 0 { zeros(b, b.dtype(x), &shape) } else { b.take(x, step, axis) }
}

/// The views and casts that lead from a constant or sizes to a value, if that is all it is.
pub fn constant_chain(b: &Builder, value: Value) -> Option<Vec<Value>> {
    let mut chain = vec![value];
    loop {
        let node = &b[*chain.last()?];
        match node.op {
            Op::Constant(_) | Op::Weight { .. } | Op::Sizes(_) | Op::Iota(_) => return Some(chain),
            _ if node.op.is_view() || matches!(node.op, Op::Cast(_)) => chain.push(node.inputs[0]),
            _ => return None,
        }
    }
}

/// A copy, within a function, of an outer value that has a [`constant_chain`].
pub fn copy_constant(outer: &Builder, value: Value, into: &mut Builder) -> Result<Option<Value>> {
    let mut chain = constant_chain(outer, value).unwrap_or_default().into_iter().rev();
    chain.try_fold(None, |operand: Option<Value>, step| {
        into.add(outer[step].op.clone(), operand.as_slice()).map(Some)
    })
}

/// Whether a loop of `count` steps goes on at the rank-0 i64 `counter`.
pub fn goes_on(b: &mut Builder, counter: Value, count: impl Operand) -> Result {
    formula(b, [counter], |[counter]| counter.below(count))
}

/// The counter of a loop's next step.
pub fn next(b: &mut Builder, counter: Value) -> Result {
    b.binary_with(Add, counter, 1.0)
}

/// Gives the last states, and then each collected value, stacked along a new first axis.
pub fn iterate(
    b: &mut Builder,
    count: &Size,
    states: &[Value],
    fixed: &[Value],
    step: Step,
) -> Result<Vec<Value>> {
    let (mut body, mut operands, mut inside) = (b.function(), Vec::new(), Vec::new());
    let counter = body.input("counter", TensorType::new::<Size>(DType::I64, []), None)?;
    for (position, &value) in [states, fixed].concat().iter().enumerate() {
        // A weight that the body holds itself can be packed once, and not in each step.
        let copy = if position < states.len() { None } else { copy_constant(b, value, &mut body)? };
        inside.push(match copy {
            Some(copy) => copy,
            None => {
                operands.push(value);
                body.input(&format!("argument{position}"), b[value].ty.clone(), None)?
            }
        });
    }
    let given = step(&mut body, counter, &inside[..states.len()], &inside[states.len()..])?;
    run(b, count, (body, &given), &operands, states.len())
}

/// Runs a body `count` times. It takes the counter and the `operands`, and gives the first `carried` of
/// those again, and then the values to collect.
pub fn run(
    b: &mut Builder,
    count: &Size,
    (mut body, given): (Builder, &[Value]),
    operands: &[Value],
    carried: usize,
) -> Result<Vec<Value>> {
    let (zero, counter) = (zeros(b, DType::I64, &[])?, body.inputs()[0].value);
    let next = next(&mut body, counter)?;
    let results = [&[goes_on(&mut body, next, count)?, next], given].concat();
    let mut types: Vec<TensorType> = results[1..].iter().map(|&x| body[x].ty.clone()).collect();
    let known = b.symbols();
    let mut is_local = |atom: &Atom| matches!(atom, Atom::Symbol(name) if !known.contains(name));
    let varies = types.iter().flat_map(|ty| &ty.shape).any(|size| size.any(&mut is_local));
    ensure!(
        !varies,
        Model,
        "a step gives a value whose size depends on data, which cannot be stacked"
    );
    types[1 + carried..].iter_mut().for_each(|ty| ty.shape.insert(0, count.clone()));
    let operands = [&[goes_on(b, zero, count)?, zero], operands].concat();
    let control = Control::Loop { body: b.close("step", body, &results)?, carried: 1 + carried };
    Ok(b.control(control, &operands, types)?.split_off(1))
}
