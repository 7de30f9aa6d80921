//! A loop over a number of steps that may be symbolic, for operators that are recurrences.

use tenfuse_ir::graph::Control;
use tenfuse_ir::{Builder, DType, Result, Size, TensorType, Value};

use super::formula::formula;
use crate::call::Call;
use crate::control::copy_constant;
use crate::item::zeros;

/// From the step's number, the states and the fixed values to the next states, in their shapes, and
/// then the values to collect.
type Step<'a> = &'a dyn Fn(&mut Builder, Value, &[Value], &[Value]) -> Result<Vec<Value>>;

/// The slice of `x` for one step. An empty axis has no step that could read it.
pub(super) fn slice_at(b: &mut Builder, x: Value, step: Value, axis: usize) -> Result<Value> {
    let mut shape = b.shape(x).to_vec();
    if shape.remove(axis) == 0 { zeros(b, b.dtype(x), &shape) } else { b.take(x, step, axis) }
}

/// Gives the last states, and then each collected value, stacked along a new first axis.
pub(super) fn iterate(
    b: &mut Builder,
    n: &mut Call,
    count: &Size,
    states: &[Value],
    fixed: &[Value],
    step: Step,
) -> Result<Vec<Value>> {
    let zero = zeros(b, DType::I64, &[])?;
    let mut operands = vec![formula(b, [zero], |[zero]| zero.below(count))?];
    let mut body = Builder::inheriting(b.symbols());
    body.set_origin(b.origin().clone());
    let (carried, mut inside) = (1 + states.len(), Vec::new());
    for (position, &value) in [&[zero], states, fixed].concat().iter().enumerate() {
        // A weight that the body holds itself can be packed once, and not in each step.
        let copy = if position < carried { None } else { copy_constant(b, value, &mut body)? };
        inside.push(match copy {
            Some(copy) => copy,
            None => {
                operands.push(value);
                body.input(&format!("argument{position}"), b[value].ty.clone(), None)?
            }
        });
    }
    let given = step(&mut body, inside[0], &inside[1..carried], &inside[carried..])?;
    let next = formula(&mut body, [inside[0]], |[counter]| counter + 1.0)?;
    let again = formula(&mut body, [next], |[next]| next.below(count))?;
    body.output("again", again)?;
    let mut types: Vec<TensorType> = Vec::new();
    for (position, value) in [next].into_iter().chain(given).enumerate() {
        body.output(&format!("result{position}"), value)?;
        let mut ty = body[value].ty.clone();
        ty.shape.splice(..0, (position >= carried).then(|| count.clone()));
        types.push(ty);
    }
    let name = n.function_name("step");
    b.define(&name, body.finish_function()?)?;
    Ok(b.control(Control::Loop { body: name, carried }, &operands, types)?.split_off(1))
}
