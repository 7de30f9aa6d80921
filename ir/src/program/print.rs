//! The listing of a program.

use std::fmt;

use super::{Action, Program, Routine, Storage};
use crate::list;

impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scan(op, axis) => write!(f, "scan {op} axis={axis}"),
            Self::Argsort { axis, descending } => {
                write!(f, "argsort axis={axis} descending={descending}")
            }
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (id, buffer) in &self.buffers {
            write!(f, "{id}: {}", buffer.ty)?;
            match buffer.storage {
                Storage::Input(position) => {
                    writeln!(f, " = input {:?}", self.inputs[position].name)
                }
                Storage::Constant(position) => writeln!(f, " = constant {position}"),
                Storage::Result | Storage::Arena => writeln!(f),
            }?;
        }
        writeln!(f)?;
        for instr in &self.code {
            match &instr.action {
                Action::Check(guards) => {
                    guards.iter().try_for_each(|guard| writeln!(f, "check {}", guard.condition))
                }
                Action::Evaluate(regs) => {
                    regs.iter().try_for_each(|&reg| writeln!(f, "{reg} = {}", self.sizes[reg]))
                }
                Action::Reserve(slots) => slots.iter().try_for_each(|slot| {
                    let buffers = slot.iter().map(|(buffer, bytes)| format!("{buffer}: {bytes}"));
                    writeln!(f, "reserve {}", list(buffers))
                }),
                Action::Allocate(buffer, bytes) => writeln!(f, "allocate {buffer}: {bytes}"),
                Action::Launch(call) => {
                    let buffers = call.buffers.iter().map(ToString::to_string);
                    let arguments = list(buffers.chain(call.sizes.iter().map(ToString::to_string)));
                    writeln!(f, "launch k{}({arguments})  # {}", call.kernel, instr.name)
                }
                Action::Host { routine, input, output } => {
                    writeln!(f, "host {routine} ({input}, {output})")
                }
            }?;
        }
        let results = self.outputs.iter().zip(&self.results);
        writeln!(f, "return {}", list(results.map(|(port, id)| format!("{:?}: {id}", port.name))))
    }
}
