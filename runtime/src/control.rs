//! Entering and leaving functions.
//!
//! Arguments are passed by address. A result's memory is handed over, and the callee gets in
//! exchange what the caller had there before. So neither calls nor loops copy, apart from what a
//! loop collects, and they allocate nothing once the memory has grown. A callee may adopt the
//! memory of an argument that its caller has no more use for, and change the value in place.

use tenfuse_ir::graph::Control;
use tenfuse_ir::program::{Action, Adoption, BufferId, Dense, Function, Storage};
use tenfuse_ir::{Address, Result, bail, check_collected, unlisted};

use crate::context::Context;
use crate::frame::{Argument, Frame};

/// The parts of an `Invoke` instruction, and the function that it is in.
#[derive(Clone, Copy)]
pub(crate) struct Invoke<'a> {
    caller: &'a Function,
    /// The position of the caller's frame on the stack.
    depth: usize,
    control: &'a Control<usize>,
    operands: &'a [Dense],
    results: &'a [BufferId],
    spent: &'a [usize],
}

/// What follows the end of a callee.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Next {
    /// The caller goes on.
    Done,
    /// The callee runs again, from its start.
    Enter,
    /// The callee runs again with the same sizes, and its frame is ready for that.
    Repeat,
}

fn holds(cx: &mut Context<'_>, condition: Address) -> Result<bool> {
    let mut byte = [0];
    // SAFETY: the verifier has seen that a condition is one bool.
    unsafe { cx.read(&mut byte, condition) }.map(|()| byte != [0])
}

impl<'a> Invoke<'a> {
    /// The parts of an action, if it is an `Invoke`.
    pub fn of(caller: &'a Function, depth: usize, action: &'a Action) -> Option<Self> {
        let Action::Invoke { control, operands, results, spent } = action else { return None };
        Some(Self { caller, depth, control, operands, results, spent })
    }

    /// How many arguments the callee takes.
    fn arity(&self) -> usize {
        self.operands.len() - self.control.conditions()
    }

    /// Starts. Returns the function to enter, unless it is a loop that never runs.
    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn begin(&self, cx: &mut Context<'_>, frame: &mut Frame) -> Result<Option<usize>> {
        let (conditions, arguments) = self.operands.split_at(self.control.conditions());
        frame.passed.clear();
        for Dense { buffer, ty } in arguments {
            frame.passed.push(frame.argument(*buffer, ty)?);
        }
        for &position in self.spent {
            frame.passed[position - conditions.len()].owner =
                frame.owner(self.caller, self.depth, self.operands[position].buffer);
        }
        let taken =
            conditions.first().map_or(Ok(true), |c| holds(cx, frame.addresses[c.buffer]))?;
        let (body, carried) = match *self.control {
            Control::Call(function) => return Ok(Some(function)),
            Control::If(then, otherwise) => return Ok(Some(if taken { then } else { otherwise })),
            Control::Loop { body, carried } => (body, carried),
            Control::CustomGradient(_) => bail!(Model, "a program cannot hold a custom gradient"),
            ref other => unlisted(other),
        };
        for &stack in &self.results[carried..] {
            let ty = &self.caller.buffers[stack].ty;
            let (address, shape) = (frame.allocate(cx, stack, 0)?, frame.bindings.empty_stack(ty));
            frame.passed.push(Argument {
                address,
                dtype: ty.dtype,
                shape: shape.into(),
                owner: None,
            });
        }
        if taken {
            return Ok(Some(body));
        }
        for (position, &result) in self.results[..carried].iter().enumerate() {
            let (from, bytes) = (frame.passed[position].address, frame.passed[position].bytes());
            let to = frame.allocate(cx, result, bytes)?;
            // SAFETY: an argument has the size of its type, and the result was just given as much.
            unsafe { cx.copy(to, from, bytes) }?;
        }
        self.end_loop(frame, carried).map(|()| None)
    }

    /// Gives a callee its arguments.
    pub fn enter(&self, function: &Function, caller: &Frame, callee: &mut Frame) -> Result<()> {
        let arguments = &caller.passed[..self.arity()];
        callee.bindings.inherit(&caller.bindings, &function.inherited)?;
        callee
            .bindings
            .bind(&function.inputs, arguments.iter().map(|a| (a.dtype, &a.shape[..])))?;
        pass(arguments, callee);
        Ok(())
    }

    /// Takes a callee's results.
    pub fn resume(
        &self,
        cx: &mut Context<'_>,
        frame: &mut Frame,
        callee: &mut Frame,
    ) -> Result<Next> {
        let function = &cx.program.functions[callee.site.0];
        let output = |callee: &Frame, n: usize| {
            callee.argument(function.results[n], &function.outputs[n].ty)
        };
        let take = |frame: &mut Frame, result: BufferId, callee: &mut Frame, n: usize| {
            std::mem::swap(frame.region(result), callee.region(function.results[n]));
            frame.addresses[result] = callee.addresses[function.results[n]];
        };
        let Control::Loop { carried, .. } = *self.control else {
            frame.passed.clear();
            for (position, &result) in self.results.iter().enumerate() {
                take(frame, result, callee, position);
                frame.passed.push(output(callee, position)?);
            }
            return self.bind_results(frame).map(|()| Next::Done);
        };
        let mut steady = true;
        for (position, &result) in self.results[..carried].iter().enumerate() {
            take(frame, result, callee, 1 + position);
            let argument = &mut frame.passed[position];
            (argument.address, argument.owner) =
                (frame.addresses[result], Some((self.depth, result)));
            if !callee.repeats {
                let shape = output(callee, 1 + position)?.shape;
                steady &= argument.shape == shape;
                argument.shape = shape;
            }
        }
        for (position, &result) in self.results.iter().enumerate().skip(carried) {
            let stack = &mut frame.passed[self.arity() + position - carried];
            if !callee.repeats {
                let element = output(callee, 1 + position)?;
                if stack.shape[0] == 0 {
                    stack.shape[1..].copy_from_slice(&element.shape);
                }
                check_collected(&stack.shape[1..], &element.shape)?;
            }
            let bytes = stack.shape[1..].iter().product::<usize>() * stack.dtype.bytes();
            let kept = stack.shape[0] * bytes;
            stack.shape[0] += 1;
            let to = frame.region(result).extend(cx, kept, bytes)?;
            frame.addresses[result] = to - kept as Address;
            // SAFETY: the element has the size of its type, and room was just made for it.
            unsafe { cx.copy(to, callee.addresses[function.results[1 + position]], bytes) }?;
        }
        if !holds(cx, callee.addresses[function.results[0]])? {
            return self.end_loop(frame, carried).map(|()| Next::Done);
        }
        let Some(start) = callee.restart.filter(|_| steady) else { return Ok(Next::Enter) };
        for (argument, &result) in frame.passed[..carried].iter().zip(&function.results[1..]) {
            // The rest of the callee's setup still holds. Only the results, whose memory was
            // exchanged, need to be allocated again.
            if function.buffers[result].storage == Storage::Result {
                callee.allocate(cx, result, argument.bytes())?;
            }
        }
        pass(&frame.passed[..carried], callee);
        (callee.site.1, callee.repeats) = (start, true);
        Ok(Next::Repeat)
    }

    fn end_loop(&self, frame: &mut Frame, carried: usize) -> Result<()> {
        frame.passed.drain(carried..self.arity());
        self.bind_results(frame)
    }

    /// Checks the results' shapes, which are in `passed`, against their types.
    fn bind_results(&self, frame: &mut Frame) -> Result<()> {
        frame.traced = None;
        let types = self.results.iter().map(|&result| &self.caller.buffers[result].ty);
        frame.bindings.bind_results(types.zip(frame.passed.iter().map(|result| &result.shape[..])))
    }
}

/// Tells a callee where its first arguments are.
fn pass(arguments: &[Argument], callee: &mut Frame) {
    for (argument, input) in arguments.iter().zip(&mut callee.inputs) {
        if let Some((buffer, owner)) = input {
            (callee.addresses[*buffer], *owner) = (argument.address, argument.owner);
        }
    }
}

/// Runs an `Adopt` instruction of the innermost frame.
pub(crate) fn adopt(
    cx: &mut Context<'_>,
    stack: &mut [Frame],
    function: &Function,
    Adoption { buffer, bytes, source, kept }: Adoption,
) -> Result<()> {
    let top = stack.len() - 1;
    let (bytes, kept) = (stack[top].bytes(bytes)?, stack[top].bytes(kept)?);
    let owner = stack[top].owner(function, top, source);
    let owner = owner.filter(|&(depth, held)| stack[depth].region(held).holds(bytes));
    if let Some((depth, held)) = owner {
        let mut spare = std::mem::take(stack[top].region(buffer));
        spare.release(cx);
        *stack[top].region(buffer) = std::mem::replace(stack[depth].region(held), spare);
    }
    let frame = &mut stack[top];
    frame.addresses[buffer] = frame.region(buffer).reserve_growing(cx, kept, bytes)?;
    if owner.is_some() {
        return Ok(());
    }
    // SAFETY: the source has the size of its type, and the buffer was just given other memory.
    unsafe { cx.copy(frame.addresses[buffer], frame.addresses[source], kept.min(bytes)) }
}
