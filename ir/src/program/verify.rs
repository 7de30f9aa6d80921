//! The invariants that the VM relies on.

use cranelift_entity::SecondaryMap;

use super::{Action, Adoption, BufferId, Function, Program, SizeReg, Storage};
use crate::kernel::Access;
use crate::{Result, ensure};

/// What is known about a program's state at some instruction.
#[derive(Default)]
struct State {
    evaluated: SecondaryMap<SizeReg, bool>,
    placed: SecondaryMap<BufferId, bool>,
    /// Whether a buffer has been written, and its slot not been taken by another since.
    filled: SecondaryMap<BufferId, bool>,
    slot: SecondaryMap<BufferId, Option<usize>>,
    tenants: Vec<Option<BufferId>>,
    /// Whether a buffer's memory may have gone to another.
    taken: SecondaryMap<BufferId, bool>,
}

impl State {
    fn read(&self, buffer: BufferId) -> Result<()> {
        ensure!(self.filled[buffer], Internal, "{buffer} is read while it holds nothing");
        Ok(())
    }

    fn take(&mut self, function: &Function, buffer: BufferId) -> Result<()> {
        self.read(buffer)?;
        let free =
            matches!(function.buffers[buffer].storage, Storage::Input(_) | Storage::Returned)
                && !std::mem::replace(&mut self.taken[buffer], true);
        ensure!(free, Internal, "{buffer} has no memory to give away");
        Ok(())
    }

    fn write(&mut self, buffer: BufferId) -> Result<()> {
        ensure!(self.placed[buffer], Internal, "{buffer} is written without memory of its own");
        if let Some(evicted) = self.slot[buffer].and_then(|slot| self.tenants[slot].replace(buffer))
        {
            self.filled[evicted] = false;
        }
        self.filled[buffer] = true;
        Ok(())
    }
}

impl Program {
    /// Checks the kernels, that each call matches its kernel, and that nothing is used before it
    /// is set or after its memory has gone to another buffer.
    pub fn verify(&self) -> Result<()> {
        for (position, kernel) in self.kernels.iter().enumerate() {
            kernel.verify().map_err(|error| error.at(format_args!("k{position}")))?;
        }
        let entered = self.functions.first().is_some_and(|main| {
            let mut actions = main.code.iter().map(|instr| &instr.action);
            let ends = (actions.next(), actions.next(), actions.next_back());
            matches!(ends, (Some(Action::Bind), Some(Action::Upload), Some(Action::Download)))
        });
        ensure!(entered, Internal, "the program does not take inputs and give outputs");
        // How many of each function's first outputs some caller takes.
        let mut handed = vec![0; self.functions.len()];
        handed[0] = usize::MAX;
        for instr in self.functions.iter().flat_map(|function| &function.code) {
            let Action::Invoke { control, .. } = &instr.action else { continue };
            for &callee in control.functions() {
                if let Some(most) = handed.get_mut(callee) {
                    *most = control.handed().max(*most);
                }
            }
        }
        self.functions.iter().zip(handed).try_for_each(|(function, handed)| {
            self.verify_function(function, handed).map_err(|error| error.at(&function.name))
        })
    }

    fn verify_function(&self, function: &Function, handed: usize) -> Result<()> {
        let mut state = State::default();
        for (id, buffer) in &function.buffers {
            state.filled[id] = matches!(buffer.storage, Storage::Input(_) | Storage::Constant(_));
        }
        for instr in &function.code {
            let verified = self.verify_action(function, &instr.action, &mut state);
            verified.map_err(|error| error.at(&instr.name))?;
        }
        ensure!(
            function.results.len() == function.outputs.len(),
            Internal,
            "an output has no buffer"
        );
        function.results.iter().try_for_each(|&result| state.read(result))?;
        for &result in function.results.iter().take(handed) {
            state.read(result)?;
            let owned = match function.buffers[result].storage {
                Storage::Returned => !state.taken[result] && !std::ptr::eq(function, self.main()),
                storage => storage == Storage::Result,
            };
            ensure!(owned, Internal, "{result} cannot be given to the caller");
            state.filled[result] = false;
        }
        Ok(())
    }

    fn verify_action(&self, function: &Function, action: &Action, state: &mut State) -> Result<()> {
        let place = |state: &mut State, id: BufferId, bytes: SizeReg, storage: Storage| {
            let buffer = function.buffers.get(id).filter(|buffer| buffer.storage == storage);
            let sized = state.evaluated[bytes]
                && buffer.is_some_and(|buffer| buffer.ty.bytes() == function.sizes[bytes]);
            ensure!(sized, Internal, "{id} gets the wrong memory");
            state.placed[id] = true;
            Ok(())
        };
        match action {
            Action::Bind
            | Action::Upload
            | Action::Download
            | Action::Commit
            | Action::Check(_) => {}
            Action::Measure(buffer, _) | Action::Fetch(buffer) | Action::Send(buffer) => {
                state.read(*buffer)?;
            }
            Action::Evaluate(regs) => {
                regs.iter().for_each(|&reg| state.evaluated[reg] = function.sizes.is_valid(reg));
            }
            Action::Reserve(_, slots) => {
                for slot in slots {
                    for &(buffer, bytes) in slot {
                        place(state, buffer, bytes, Storage::Arena)?;
                        state.slot[buffer] = Some(state.tenants.len());
                    }
                    state.tenants.push(None);
                }
            }
            Action::Allocate(buffer, bytes) => place(state, *buffer, *bytes, Storage::Result)?,
            &Action::Adopt(Adoption { buffer, bytes, source, kept }) => {
                state.take(function, source)?;
                let whole = state.evaluated[kept]
                    && function.buffers[source].ty.bytes() == function.sizes[kept];
                ensure!(whole, Internal, "{source} does not have {kept} bytes");
                place(state, buffer, bytes, Storage::Returned)?;
                state.write(buffer)?;
            }
            Action::Launch(call) => {
                let matches = self.kernels.get(call.kernel).is_some_and(|kernel| {
                    let given =
                        call.buffers.iter().map(|&id| Some(function.buffers.get(id)?.ty.dtype));
                    kernel.params == call.sizes.len()
                        && kernel.buffers.iter().map(|buffer| Some(buffer.dtype)).eq(given)
                });
                let ready = call.sizes.iter().all(|&reg| state.evaluated[reg]);
                ensure!(matches && ready, Internal, "the arguments do not fit k{}", call.kernel);
                // Writes go first, so that a result in the slot of an operand is caught.
                let uses = self.kernels[call.kernel].buffers.iter().zip(&call.buffers);
                let (writes, reads): (Vec<_>, Vec<_>) =
                    uses.partition(|(buffer, _)| buffer.access == Access::Write);
                writes.iter().try_for_each(|&(_, &buffer)| state.write(buffer))?;
                reads.iter().chain(&writes).try_for_each(|&(_, &buffer)| state.read(buffer))?;
            }
            Action::Host(_, inputs, output) => {
                state.write(output.buffer)?;
                inputs.iter().try_for_each(|input| state.read(input.buffer))?;
            }
            Action::Invoke { control, operands, results, spent } => {
                operands.iter().try_for_each(|operand| state.read(operand.buffer))?;
                for operand in spent.iter().filter_map(|&position| operands.get(position)) {
                    state.take(function, operand.buffer)?;
                    state.filled[operand.buffer] = false;
                }
                let returned = results.iter().filter_map(|&result| function.buffers.get(result));
                let returned = returned.filter(|buffer| buffer.storage == Storage::Returned);
                let returned: Vec<_> = returned.map(|buffer| &buffer.ty).collect();
                let given: Vec<_> = operands.iter().map(|operand| &operand.ty).collect();
                let fits = control.functions().into_iter().all(|&position| {
                    self.functions.get(position).filter(|_| position > 0).is_some_and(|callee| {
                        let [inputs, outputs] = [&callee.inputs, &callee.outputs]
                            .map(|ports| ports.iter().map(|port| &port.ty).collect::<Vec<_>>());
                        control.fits([&given, &returned], [&inputs, &outputs])
                    })
                });
                ensure!(
                    fits && returned.len() == results.len(),
                    Internal,
                    "the callee does not fit"
                );
                results.iter().for_each(|&result| state.filled[result] = true);
            }
        }
        Ok(())
    }
}
