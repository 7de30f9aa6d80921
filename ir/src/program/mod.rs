//! The program level: bytecode for the VM.
//!
//! A program is plain, serialisable data. It evaluates sizes into registers, checks guards, gives
//! buffers their memory and launches kernels, and it is the same program at every input size.

mod print;
mod verify;

use cranelift_entity::{PrimaryMap, entity_impl};
use serde::{Deserialize, Serialize};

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
    /// The inputs.
    pub inputs: Vec<Port>,
    /// The outputs.
    pub outputs: Vec<Port>,
    /// The [`Storage::Result`] buffer of each output. Several may share one.
    pub results: Vec<BufferId>,
    /// The distinct kernels.
    pub kernels: Vec<Kernel>,
    /// What each size register is to hold.
    pub sizes: PrimaryMap<SizeReg, Size>,
    /// The buffers.
    pub buffers: PrimaryMap<BufferId, Buffer>,
    /// The instructions, which run in order.
    pub code: Vec<Instr>,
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
    /// A slot of the arena, which other buffers use before and after it.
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
    /// Refuses the call unless these hold.
    Check(Vec<Guard>),
    /// Fills these registers.
    Evaluate(Vec<SizeReg>),
    /// Lays these slots out, one after another, in the arena.
    Reserve(Vec<Slot>),
    /// Gives a result buffer this many bytes.
    Allocate(BufferId, SizeReg),
    /// Runs a kernel.
    Launch(Call),
    /// Runs a routine on the host, from one row-major buffer to another.
    Host {
        /// The routine.
        routine: Routine,
        /// What it reads.
        input: BufferId,
        /// What it writes.
        output: BufferId,
    },
}

/// Buffers whose lifetimes do not overlap, each with its size in bytes. The slot is as large as
/// the largest.
pub type Slot = Vec<(BufferId, SizeReg)>;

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
}

/// An operation that is no loop nest, and so runs on the host for every target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Routine {
    /// As [`crate::Op::Scan`].
    Scan(ReduceOp, usize),
    /// As [`crate::Op::Argsort`].
    Argsort {
        /// The axis.
        axis: usize,
        /// Whether the largest comes first.
        descending: bool,
    },
}

impl Action {
    /// The buffers whose contents it reads or writes.
    pub fn buffers(&self) -> Vec<BufferId> {
        match self {
            Self::Launch(call) => call.buffers.clone(),
            Self::Host { input, output, .. } => vec![*input, *output],
            _ => Vec::new(),
        }
    }

    /// The same, for renaming them.
    pub fn buffers_mut(&mut self) -> Vec<&mut BufferId> {
        match self {
            Self::Launch(call) => call.buffers.iter_mut().collect(),
            Self::Host { input, output, .. } => vec![input, output],
            _ => Vec::new(),
        }
    }
}
