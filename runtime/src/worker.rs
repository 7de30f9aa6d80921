//! The loop that executes instructions. Calls nest on a stack of its own, not the native one.

use tenfuse_ir::program::{Action, Function, Instr, Program};
use tenfuse_ir::{Error, ErrorKind, Queue, Result, Tensor};

use crate::carry::Link;
use crate::context::{Checked, Context};
use crate::control::{Invoke, Next, adopt};
use crate::frame::Frame;
use crate::ports::Ports;
use crate::{Machine, Request, Resident, Trace};

/// Everything that one call at a time needs.
pub(crate) struct Worker {
    pub queue: Box<dyn Queue>,
    ports: Ports,
    checked: Vec<Checked>,
    /// The running functions, the innermost last.
    stack: Vec<Frame>,
    /// For each function, the frames that are not in use.
    spare: Vec<Vec<Frame>>,
}

/// A call in progress.
struct Running<'a, 'c, 'r> {
    machine: &'a Machine,
    cx: Context<'a>,
    ports: &'a mut Ports,
    stack: &'a mut Vec<Frame>,
    spare: &'a mut [Vec<Frame>],
    inputs: &'a [Option<&'a Tensor>],
    resident: &'a mut Resident<'r>,
    links: &'a mut [Link],
    trace: Option<&'a mut Trace<'c>>,
    outputs: Vec<Option<Tensor>>,
    /// Whether carried values are being overwritten.
    committed: bool,
}

impl Worker {
    pub fn new(program: &Program, queue: Box<dyn Queue>) -> Self {
        let spare = program.functions.iter().map(|_| Vec::new()).collect();
        Self {
            queue,
            ports: Ports::new(program.main()),
            checked: Vec::new(),
            stack: Vec::new(),
            spare,
        }
    }

    pub fn call(
        &mut self,
        machine: &Machine,
        request: Request<'_, '_>,
        resident: &mut Resident<'_>,
    ) -> Result<Vec<Option<Tensor>>> {
        let cx = Context {
            program: &machine.program,
            device: machine.device(),
            queue: &mut *self.queue,
            options: request.options,
            checked: &mut self.checked,
            held: 0,
            peak: 0,
            copied: 0,
            located: false,
        };
        let mut call = Running {
            machine,
            cx,
            ports: &mut self.ports,
            stack: &mut self.stack,
            spare: &mut self.spare,
            inputs: request.inputs,
            resident,
            links: request.carried.map_or(&mut [], |carried| &mut carried.links),
            trace: request.trace,
            outputs: Vec::new(),
            committed: false,
        };
        let result = machine.sources.guard(|| call.run());
        call.end(result)
    }
}

impl<'a> Running<'a, '_, '_> {
    fn frame_for(&mut self, function: usize) -> Frame {
        self.spare[function].pop().unwrap_or_else(|| Frame::new(self.machine, function))
    }

    fn retire(&mut self, mut frame: Frame) {
        frame.release(&mut self.cx);
        self.spare[frame.site.0].push(frame);
    }

    /// The innermost function, and the instruction that it is at unless it has ended.
    fn current(&self) -> Option<(&'a Function, Option<&'a Instr>)> {
        let (function, position) = self.stack.last()?.site;
        let function = &self.machine.program.functions[function];
        Some((function, function.code.get(position)))
    }

    fn run(&mut self) -> Result<()> {
        let stream = self.resident.working_stream();
        self.resident.remotes().try_for_each(|remote| remote.block.catch_up(stream))?;
        if let Some(stream) = stream {
            self.cx.queue.use_stream(Some(stream))?;
            let mut ordered = vec![stream];
            for other in self.resident.remotes().filter_map(|remote| remote.stream) {
                if !ordered.contains(&other) {
                    self.cx.device.order(other, stream)?;
                    ordered.push(other);
                }
            }
        }
        let main = self.frame_for(0);
        self.stack.push(main);
        while let Some((function, instr)) = self.current() {
            if !self.committed {
                self.cx.options.check_cancel()?;
            }
            let done = match instr {
                Some(instr) => self.step(function, instr),
                None => self.leave(),
            };
            done.map_err(|error| self.locate(error))?;
        }
        Ok(())
    }

    /// Adds the node of the current instruction to an error that names none.
    fn locate(&self, error: Error) -> Error {
        let Some((_, Some(instr))) = self.current() else { return error };
        let named = self.cx.located || matches!(instr.action, Action::Bind | Action::Check(_));
        if named || error.kind() == ErrorKind::Cancelled { error } else { error.at(&instr.origin) }
    }

    fn end(mut self, mut result: Result<()>) -> Result<Vec<Option<Tensor>>> {
        if self.resident.working_stream().is_some() {
            result = result.and(self.cx.queue.use_stream(None));
        }
        if result.is_err() {
            // Queued work must end before its memory is reused, and an earlier fault comes first.
            result = self.cx.settle().and(result);
            self.ports.abandon();
            self.resident.outputs.clear();
            if self.committed {
                self.links.iter_mut().for_each(|link| link.held = None);
            }
        }
        while let Some(frame) = self.stack.pop() {
            self.retire(frame);
        }
        self.links.iter_mut().for_each(|link| link.spare.release(&mut self.cx));
        if let Some(trace) = self.trace {
            trace.peak_bytes = self.cx.peak;
        }
        result?;
        self.links.iter_mut().for_each(Link::commit);
        Ok(self.outputs)
    }

    fn step(&mut self, function: &'a Function, instr: &'a Instr) -> Result<()> {
        let (depth, cx) = (self.stack.len() - 1, &mut self.cx);
        if let Action::Adopt(adoption) = instr.action {
            // This alone reaches into the frames of callers.
            adopt(cx, self.stack, function, adoption)?;
        }
        let Some(frame) = self.stack.last_mut() else { return Ok(()) };
        let (mut measured, mut callee) = (None, None);
        match &instr.action {
            Action::Bind => {
                self.ports.bind(function, frame, (self.inputs, self.resident), self.links)?
            }
            Action::Upload => {
                self.ports.upload(cx, frame, (self.inputs, self.resident), self.links)?
            }
            Action::Download => {
                self.outputs =
                    self.ports.download(cx, function, frame, self.resident, self.links)?
            }
            Action::Commit => {
                cx.settle()?;
                self.committed = true;
            }
            Action::Check(guards) => {
                guards
                    .iter()
                    .try_for_each(|guard| frame.bindings.check(guard, &function.inputs))?;
            }
            Action::Evaluate(regs) => frame.evaluate(function, regs)?,
            Action::Measure(vector, symbols) => frame.measure(cx, *vector, symbols)?,
            Action::Reserve(arena, slots) => frame.reserve(cx, *arena, slots)?,
            &Action::Allocate(buffer, bytes) if depth == 0 => {
                let stream = self.resident.working_stream();
                let kept = self.resident.keeps_outputs.then_some((&self.machine.home, stream));
                self.ports.allocate(cx, frame, (buffer, frame.bytes(bytes)?), kept, self.links)?;
            }
            &Action::Allocate(buffer, bytes) => {
                frame.allocate(cx, buffer, frame.bytes(bytes)?)?;
            }
            Action::Adopt(_) => {}
            Action::Launch(call) if frame.is_in_place(call) => {
                frame.site.1 += 1;
                return Ok(());
            }
            Action::Launch(call) => {
                measured = frame.launch(cx, call, self.trace.is_some() && !cx.device.is_host())?;
            }
            Action::Fetch(buffer) => frame.fetch(cx, function, *buffer)?,
            Action::Host(routine, inputs, output) => frame.host(cx, *routine, inputs, output)?,
            Action::Send(buffer) => frame.send(cx, function, *buffer)?,
            action @ Action::Invoke { .. } => {
                if let Some(invoke) = Invoke::of(function, depth, action) {
                    callee = invoke.begin(cx, frame)?.map(|callee| (invoke, callee));
                }
            }
        }
        if let Some(trace) = &mut self.trace {
            trace.record(frame, false, measured, cx.copied)?;
        }
        self.proceed(callee)
    }

    /// Enters a callee if there is one, and otherwise goes on to the next instruction.
    fn proceed(&mut self, callee: Option<(Invoke<'_>, usize)>) -> Result<()> {
        let Some((invoke, function)) = callee else {
            self.stack.last_mut().into_iter().for_each(|frame| frame.site.1 += 1);
            return Ok(());
        };
        self.cx.options.check_depth(self.stack.len())?;
        let mut frame = self.frame_for(function);
        let caller = &self.stack[self.stack.len() - 1];
        let entered = invoke.enter(&self.machine.program.functions[function], caller, &mut frame);
        if entered.is_ok() {
            self.stack.push(frame)
        } else {
            self.retire(frame)
        }
        entered
    }

    /// Returns from the innermost function, or starts the next iteration of it.
    fn leave(&mut self) -> Result<()> {
        let depth = self.stack.len().saturating_sub(2);
        let mut resumed = None;
        if let [.., frame, callee] = &mut self.stack[..] {
            let caller = &self.machine.program.functions[frame.site.0];
            resumed = Invoke::of(caller, depth, &caller.code[frame.site.1].action)
                .map(|invoke| (invoke, callee.site.0, invoke.resume(&mut self.cx, frame, callee)));
        }
        if !matches!(resumed, Some((.., Ok(Next::Repeat))))
            && let Some(callee) = self.stack.pop()
        {
            self.retire(callee);
        }
        let Some((invoke, function, next)) = resumed else { return Ok(()) };
        let next = next?;
        if let Some(trace) = &mut self.trace {
            trace.record(&mut self.stack[depth], true, None, self.cx.copied)?;
        }
        match next {
            Next::Done => self.proceed(None),
            Next::Enter => self.proceed(Some((invoke, function))),
            Next::Repeat => Ok(()),
        }
    }
}
