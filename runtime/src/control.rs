//! Entering and leaving functions.
//!
//! Arguments are passed by address. A result's memory is handed over, and the callee gets in
//! exchange what the caller had there before. So neither calls nor loops copy, apart from what a
//! loop collects, and they allocate nothing once the memory has grown.

use tenfuse_ir::graph::Control;
use tenfuse_ir::program::{BufferId, Dense, Function, Storage};
use tenfuse_ir::{Address, Result, check_collected, unlisted};

use crate::context::Context;
use crate::frame::{Argument, Frame};

/// The parts of an `Invoke` instruction, and the function that it is in.
#[derive(Clone, Copy)]
pub(crate) struct Invoke<'a> {
    pub caller: &'a Function,
    pub control: &'a Control<usize>,
    pub operands: &'a [Dense],
    pub results: &'a [BufferId],
}

fn holds(cx: &mut Context<'_>, condition: Address) -> Result<bool> {
    let mut byte = [0];
    // SAFETY: the verifier has seen that a condition is one bool.
    unsafe { cx.read(&mut byte, condition) }.map(|()| byte != [0])
}

impl Invoke<'_> {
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
        let taken =
            conditions.first().map_or(Ok(true), |c| holds(cx, frame.addresses[c.buffer]))?;
        let (body, carried) = match *self.control {
            Control::Call(function) => return Ok(Some(function)),
            Control::If(then, otherwise) => return Ok(Some(if taken { then } else { otherwise })),
            Control::Loop { body, carried } => (body, carried),
            ref other => unlisted(other),
        };
        for &stack in &self.results[carried..] {
            let ty = &self.caller.buffers[stack].ty;
            let (address, shape) = (frame.allocate(cx, stack, 0)?, frame.bindings.empty_stack(ty));
            frame.passed.push(Argument { address, dtype: ty.dtype, shape: shape.into() });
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
        for (id, buffer) in &function.buffers {
            if let Storage::Input(position) = buffer.storage {
                callee.addresses[id] = arguments[position].address;
            }
        }
        Ok(())
    }

    /// Takes a callee's results. Returns whether to run it again.
    pub fn resume(
        &self,
        cx: &mut Context<'_>,
        frame: &mut Frame,
        callee: &mut Frame,
    ) -> Result<bool> {
        let function = &cx.program.functions[callee.site.0];
        let output = |callee: &Frame, n: usize| {
            callee.argument(function.results[n], &function.outputs[n].ty)
        };
        let mut take = |frame: &mut Frame, result: BufferId, n: usize| {
            std::mem::swap(frame.region(result), callee.region(function.results[n]));
            frame.addresses[result] = callee.addresses[function.results[n]];
            output(callee, n)
        };
        let Control::Loop { carried, .. } = *self.control else {
            frame.passed.clear();
            for (position, &result) in self.results.iter().enumerate() {
                let argument = take(frame, result, position)?;
                frame.passed.push(argument);
            }
            return self.bind_results(frame).map(|()| false);
        };
        for (position, &result) in self.results[..carried].iter().enumerate() {
            frame.passed[position] = take(frame, result, 1 + position)?;
        }
        for (position, &result) in self.results.iter().enumerate().skip(carried) {
            let (element, place) =
                (output(callee, 1 + position)?, self.arity() + position - carried);
            let stack = &mut frame.passed[place];
            if stack.shape[0] == 0 {
                stack.shape[1..].copy_from_slice(&element.shape);
            }
            check_collected(&stack.shape[1..], &element.shape)?;
            let kept = stack.bytes();
            stack.shape[0] += 1;
            let to = frame.region(result).extend(cx, kept, element.bytes())?;
            frame.addresses[result] = frame.region(result).address();
            // SAFETY: the element has the size of its type, and room was just made for it.
            unsafe { cx.copy(to, element.address, element.bytes()) }?;
        }
        if holds(cx, callee.addresses[function.results[0]])? {
            return Ok(true);
        }
        self.end_loop(frame, carried).map(|()| false)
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
