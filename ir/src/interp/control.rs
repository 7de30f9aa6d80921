//! Calls, branches and loops.

use std::sync::Arc;

use super::{Interpreter, movement};
use crate::graph::Control;
use crate::{Bindings, Node, Result, Tensor, TensorType, error};

/// Each level of nesting takes native stack, so after this many a new thread takes over.
const LEVELS_PER_THREAD: usize = 32;
const THREAD_STACK: usize = 4 << 20;

impl Interpreter<'_> {
    /// Runs a control node, and gives the symbols in its results their values.
    pub(super) fn control(
        &self,
        node: &Node,
        (control, types): (&Control, &[TensorType]),
        operands: &[Tensor],
        bindings: &mut Bindings,
    ) -> Result<Vec<Tensor>> {
        let holds = |tensors: &[Tensor]| tensors[0].bytes() != [0];
        let call = |name, arguments: &[Tensor]| self.call(node, name, arguments, bindings);
        let results = match control {
            Control::Call(function) => call(function, operands)?,
            Control::CustomGradient(_) => operands[..types.len()].to_vec(),
            Control::If(then, otherwise) => {
                call(if holds(operands) { then } else { otherwise }, &operands[1..])?
            }
            Control::Loop { body, carried } => {
                let mut state = operands.to_vec();
                let mut stacks = vec![Vec::new(); types.len() - carried];
                while holds(&state) {
                    let outputs = call(body, &state[1..])?;
                    state[..=*carried].clone_from_slice(&outputs[..=*carried]);
                    for (stack, element) in stacks.iter_mut().zip(&outputs[1 + carried..]) {
                        stack.push(element.reshape(&[&[1], element.shape()].concat())?);
                    }
                }
                let stacked = stacks.iter().zip(&types[*carried..]).map(|(elements, ty)| {
                    stack(elements, ty, bindings).map_err(|error| error.at(&node.origin))
                });
                state[1..=*carried].iter().cloned().map(Ok).chain(stacked).collect::<Result<_>>()?
            }
        };
        let shapes = results.iter().map(Tensor::shape);
        bindings.bind_results(types.iter().zip(shapes)).map_err(|error| error.at(&node.origin))?;
        Ok(results)
    }

    fn call(
        &self,
        node: &Node,
        name: &Arc<str>,
        arguments: &[Tensor],
        outer: &Bindings,
    ) -> Result<Vec<Tensor>> {
        let located = |error: crate::Error| error.at(&node.origin);
        let inner = Interpreter { depth: self.depth + 1, ..*self };
        self.options.check_depth(inner.depth).map_err(located)?;
        let function = self.root.functions().get(name);
        let function = function.ok_or_else(|| error!(Internal, "there is no function '{name}'"))?;
        let mut bindings = Bindings::default();
        bindings.inherit(outer, function.inherited()).map_err(located)?;
        bindings.bind_tensors(&function.input_ports(), arguments).map_err(located)?;
        let run = move || inner.function(function, arguments, bindings);
        if !inner.depth.is_multiple_of(LEVELS_PER_THREAD) {
            return run();
        }
        std::thread::scope(|scope| {
            let thread =
                std::thread::Builder::new().stack_size(THREAD_STACK).spawn_scoped(scope, run);
            let thread =
                thread.map_err(|cause| error!(Memory, "calls nest too deeply: {cause}"))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

fn stack(elements: &[Tensor], ty: &TensorType, bindings: &Bindings) -> Result<Tensor> {
    let Some(first) = elements.first() else {
        return Tensor::from_fill(ty.dtype, &bindings.empty_stack(ty), |_| Ok(()));
    };
    for element in elements {
        crate::check_collected(&first.shape()[1..], &element.shape()[1..])?;
    }
    let shape = [&[elements.len()], &first.shape()[1..]].concat();
    if first.is_empty() {
        return first.reshape(&shape);
    }
    movement::concat(&elements.iter().collect::<Vec<_>>(), 0, ty.dtype, &shape)
}
