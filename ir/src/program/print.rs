//! The listing of a program.

use std::fmt;

use super::{Action, Adoption, Dense, Function, Instr, Program, Routine, Storage};
use crate::{Size, list};

impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scan(op, axis) => write!(f, "scan {op} axis={axis}"),
            Self::Argsort { axis, descending } => {
                write!(f, "argsort axis={axis} descending={descending}")
            }
            Self::Suppress => f.write_str("suppress"),
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, function) in self.functions.iter().enumerate() {
            if position > 0 {
                writeln!(f, "\nfunction f{position} {:?}", function.name)?;
            }
            write!(f, "{function}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (id, buffer) in &self.buffers {
            write!(f, "{id}: {}", buffer.ty)?;
            match buffer.storage {
                Storage::Input(position) => {
                    writeln!(f, " = input {:?}", self.inputs[position].name)
                }
                Storage::Constant(position) => writeln!(f, " = constant {position}"),
                Storage::Result | Storage::Returned | Storage::Arena => writeln!(f),
            }?;
        }
        self.code.iter().try_for_each(|instr| self.print(instr, f))?;
        let results = self.outputs.iter().zip(&self.results);
        writeln!(f, "return {}", list(results.map(|(port, id)| format!("{:?}: {id}", port.name))))
    }
}

impl Function {
    fn print(&self, instr: &Instr, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let buffers = |operands: &[Dense]| list(operands.iter().map(|operand| operand.buffer));
        match &instr.action {
            Action::Bind | Action::Upload | Action::Download | Action::Commit => {
                writeln!(f, "{}", instr.name)
            }
            Action::Check(guards) => {
                guards.iter().try_for_each(|guard| writeln!(f, "check {}", guard.condition))
            }
            Action::Evaluate(regs) => {
                regs.iter().try_for_each(|&reg| writeln!(f, "{reg} = {}", self.sizes[reg]))
            }
            Action::Measure(buffer, symbols) => {
                writeln!(f, "{} = measure {buffer}", list(symbols.iter().map(|x| Size::symbol(x))))
            }
            Action::Reserve(_, slots) => slots.iter().try_for_each(|slot| {
                let buffers = slot.iter().map(|(buffer, bytes)| format!("{buffer}: {bytes}"));
                writeln!(f, "reserve {}", list(buffers))
            }),
            Action::Allocate(buffer, bytes) => writeln!(f, "allocate {buffer}: {bytes}"),
            Action::Adopt(Adoption { buffer, bytes, source, kept }) => {
                writeln!(f, "adopt {source}: {kept} as {buffer}: {bytes}")
            }
            Action::Launch(call) => {
                let buffers = call.buffers.iter().map(ToString::to_string);
                let arguments = list(buffers.chain(call.sizes.iter().map(ToString::to_string)));
                let unless = if call.moves { " unless in place" } else { "" };
                writeln!(f, "launch k{}({arguments}){unless}  # {}", call.kernel, instr.name)
            }
            Action::Fetch(buffer) => writeln!(f, "fetch {buffer}"),
            Action::Host(routine, inputs, output) => {
                writeln!(f, "{} = host {routine} ({})", output.buffer, buffers(inputs))
            }
            Action::Send(buffer) => writeln!(f, "send {buffer}"),
            Action::Invoke { control, operands, results, spent } => {
                let spent = list(spent.iter().map(|&position| operands[position].buffer));
                let spending = if spent.is_empty() { "" } else { " spending " };
                let functions =
                    list(control.functions().iter().map(|position| format!("f{position}")));
                writeln!(
                    f,
                    "{} = {} {functions} ({}){spending}{spent}",
                    list(results),
                    control.name(),
                    buffers(operands)
                )
            }
        }
    }
}
