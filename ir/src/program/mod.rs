//! The program level: bytecode for the VM.
//!
//! A program is plain, serialisable data. It evaluates sizes into registers, checks guards, gives
//! buffers their memory, launches kernels and calls functions, and it is the same program at every
//! input size.

mod print;
mod verify;

use std::sync::Arc;

use cranelift_entity::{PrimaryMap, entity_impl};
use serde::{Deserialize, Serialize};

use crate::graph::Control;
use crate::kernel::{Kernel, Reg};
use crate::{Guard, Origin, Port, ReduceOp, Size, TensorType};

/// A register that holds the value of a size.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SizeReg(u32);
entity_impl!(SizeReg, "s");

/// A tensor's place in memory.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BufferId(u32);
entity_impl!(BufferId, "m");

/// Everything that a VM needs besides compiled kernels and the constants' data.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Program {
    /// The distinct kernels.
    pub kernels: Vec<Kernel>,
    /// The functions. A call starts with the first, which no other runs.
    pub functions: Vec<Function>,
}

/// The code of one graph.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Function {
    /// What to call it in listings.
    pub name: String,
    /// The symbols that it takes from its caller.
    pub inherited: Vec<Arc<str>>,
    /// The inputs.
    pub inputs: Vec<Port>,
    /// The outputs.
    pub outputs: Vec<Port>,
    /// The buffer of each output. An output that the caller takes has a buffer of its own: a
    /// [`Storage::Result`], or in any function but the first a [`Storage::Returned`]. An output
    /// that a loop collects is only read, so its buffer may be an input's or another output's.
    pub results: Vec<BufferId>,
    /// The outputs that extend inputs.
    pub appends: Vec<Append>,
    /// The positions of outputs, each with an input whose memory it may take over.
    pub updates: Vec<(usize, usize)>,
    /// What each size register is to hold.
    pub sizes: PrimaryMap<SizeReg, Size>,
    /// The buffers.
    pub buffers: PrimaryMap<BufferId, Buffer>,
    /// The instructions, which run in order.
    pub code: Vec<Instr>,
}

/// An output that is an input with more joined on, as a key/value cache is.
///
/// Kernels step through both by a *capacity* along the axis, which is a symbol that the VM sets.
/// Ordinarily it is the length. With more room, the two can be one buffer that grows in place.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Append {
    /// The input's position.
    pub input: usize,
    /// The output's position.
    pub output: usize,
    /// The axis that grows.
    pub axis: usize,
    /// The capacities of the input and of the output.
    pub capacities: [Arc<str>; 2],
}

/// A dense tensor in device memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Buffer {
    /// Its type. The order of its axes in memory is known only to the kernels that use it.
    pub ty: TensorType,
    /// Where its memory comes from.
    pub storage: Storage,
}

/// Where a buffer's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Storage {
    /// The input at this position.
    Input(usize),
    /// The constant at this position.
    Constant(usize),
    /// An [`Action::Allocate`]. The caller gets it.
    Result,
    /// An [`Action::Invoke`], whose callee hands it over, or an [`Action::Adopt`].
    Returned,
    /// A slot of an arena, which other buffers use before and after it.
    Arena,
}

/// One step. Each has a name and source nodes, so errors and profiles can speak of any of them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Instr {
    /// What to call it.
    pub name: String,
    /// The source nodes that it serves.
    pub origin: Origin,
    /// What it does.
    pub action: Action,
}

/// What an instruction does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    /// Checks a call's inputs and takes the symbols' values from them. It starts the first function.
    Bind,
    /// Puts a call's inputs where the device can read them. It follows `Bind`.
    Upload,
    /// Gives the results to the caller. It ends the first function.
    Download,
    /// Waits for the device and reports any fault, before [`Function::updates`] overwrite their
    /// inputs. The call cannot be cancelled after it.
    Commit,
    /// Refuses the call unless these hold.
    Check(Vec<Guard>),
    /// Fills these registers.
    Evaluate(Vec<SizeReg>),
    /// Gives symbols the values in a fetched i64 vector.
    Measure(BufferId, Vec<Arc<str>>),
    /// Lays these slots out, one after another, in the arena with this number.
    Reserve(usize, Vec<Slot>),
    /// Gives a result buffer this many bytes.
    Allocate(BufferId, SizeReg),
    /// Starts a buffer with the contents of another, in the same memory if it can.
    Adopt(Adoption),
    /// Runs a kernel.
    Launch(Call),
    /// Makes a buffer readable on the host.
    Fetch(BufferId),
    /// Runs a routine on the host, on fetched operands.
    Host(Routine, Vec<Dense>, Dense),
    /// Puts what a host routine wrote where the device can read it.
    Send(BufferId),
    /// Runs functions, which are named by their positions.
    Invoke {
        /// Which, and how often.
        control: Control<usize>,
        /// The operands.
        operands: Vec<Dense>,
        /// The [`Storage::Returned`] buffers of the results.
        results: Vec<BufferId>,
        /// The positions of the operands that nothing reads again, so that a callee may adopt them.
        spent: Vec<usize>,
    },
}

/// A buffer that starts with a copy of its *source*, which is an input or a [`Storage::Returned`]
/// buffer.
///
/// It takes over the source's memory if there is room in that, and if the VM owns it and no caller
/// needs it. Otherwise the bytes are copied. So a loop writes into a value that it carries, or
/// appends to it, in place. The source can still be read until those bytes are overwritten.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Adoption {
    /// The [`Storage::Returned`] buffer.
    pub buffer: BufferId,
    /// Its size in bytes.
    pub bytes: SizeReg,
    /// The source, which is neither adopted nor spent a second time.
    pub source: BufferId,
    /// Its size in bytes.
    pub kept: SizeReg,
}

/// Buffers whose lifetimes do not overlap, each with its size in bytes. The slot is as large as
/// the largest.
pub type Slot = Vec<(BufferId, SizeReg)>;

/// A buffer that holds exactly a row-major tensor of some type.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dense {
    /// The buffer.
    pub buffer: BufferId,
    /// The tensor's type.
    pub ty: TensorType,
}

/// A kernel with its arguments.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    /// The kernel's position in [`Program::kernels`].
    pub kernel: usize,
    /// Its buffer arguments.
    pub buffers: Vec<BufferId>,
    /// Its size arguments.
    pub sizes: Vec<SizeReg>,
    /// The node that each of its index checks stands for.
    pub checks: Vec<(Reg, Origin)>,
    /// Whether it only copies the input of an [`Append`] to the output, and so is left out when they
    /// are one buffer.
    pub moves: bool,
}

/// An operation that is no loop nest, and so runs on the host unless the target claims it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Routine {
    /// As [`crate::Op::Scan`].
    Scan(ReduceOp, usize),
    /// As [`crate::Op::Argsort`]. The result may be shorter along the axis, and then lists only the
    /// first positions.
    Argsort {
        /// The axis.
        axis: usize,
        /// Whether the largest comes first.
        descending: bool,
    },
    /// As [`crate::Op::Suppress`]. The result may likewise be shorter along its last axis.
    Suppress,
}

impl Program {
    /// The function that a call starts with.
    pub fn main(&self) -> &Function {
        &self.functions[0]
    }
}

impl Action {
    /// The buffers whose contents it reads or writes.
    pub fn buffers(&self) -> Vec<BufferId> {
        match self {
            Self::Launch(call) => call.buffers.clone(),
            Self::Adopt(adoption) => vec![adoption.source, adoption.buffer],
            Self::Measure(buffer, _) | Self::Fetch(buffer) | Self::Send(buffer) => vec![*buffer],
            Self::Host(_, inputs, output) => {
                inputs.iter().chain([output]).map(|x| x.buffer).collect()
            }
            Self::Invoke { operands, results, .. } => {
                operands.iter().map(|x| x.buffer).chain(results.iter().copied()).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Whether it gives symbols their values, so that later sizes can only be evaluated after it.
    pub fn is_barrier(&self) -> bool {
        matches!(self, Self::Measure(..) | Self::Invoke { .. })
    }
}
