//! The kernel level: an iteration domain, a scalar body, and index expressions.
//!
//! A kernel is plain data and says nothing of vectors, threads or blocks. Its meaning:
//!
//! - A *row* is one point of the parallel axes. Rows are independent, unless a store is a scatter.
//!   With a parallel extent of 0 the kernel does nothing at all.
//! - An instruction or store that depends on no reduced axis happens once per row, even when a
//!   reduced extent is 0. The others happen at every point of the reduced axes.
//! - [`Expr::Reduce`] combines its operand over all reduced axes, and so depends on none of them.
//!   Later instructions may use it together with the reduced axes again: that is a further
//!   *round*, and is how a softmax or a normalisation is one kernel.
//! - Buffers do not overlap, and none is both loaded and stored. Only buffers have half types:
//!   a load widens to f32 and a store rounds. A buffer that is read may be unaligned on the host.
//! - Indices count elements and need 64 bits. They are in bounds wherever `when` holds; where it
//!   does not they are arbitrary, and computing them must not trap.

mod anchor;
mod choice;
mod new;
mod print;
mod regs;
mod verify;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use self::anchor::{
    Anchor, Attention, AttentionGradient, Coding, Conv, MatMul, Operand, Scan, Sort,
};
pub use self::choice::Choice;
pub use self::regs::{PerReg, Reg};
use crate::{Atom, BinaryOp, CompareOp, DType, ReduceOp, Scalar, Size, UnaryOp};

/// A unit of work that a target compiles once and launches at any sizes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Kernel {
    /// The number of size arguments, which expressions name by [`Atom::Param`].
    pub params: usize,
    /// The buffer arguments.
    pub buffers: Vec<Buffer>,
    /// The domain, which expressions name by [`Atom::Axis`]. Parallel axes come first, and within
    /// each kind the axis with the smallest strides comes last. There may be none: one row.
    pub axes: Vec<Axis>,
    /// The routine whose result the body reads. It fixes what the axes are; none is reduced.
    pub anchor: Option<Anchor>,
    /// How tuning has chosen to run the anchor, at the sizes that it timed. [`Choice::nearest`]
    /// picks among these. They do not change what the kernel means.
    pub choices: Vec<Choice>,
    /// Instructions, each after its operands.
    pub body: PerReg<Inst>,
    /// What the kernel writes.
    pub stores: Vec<Store>,
    /// Whether a buffer that it reads may be one that it writes. Each point then reads only the
    /// element that it writes there, and must do all its loads before its stores.
    pub in_place: bool,
    /// How a decoder launches it. Only a target that accepts [`crate::Claim::Chains`] is told.
    pub usage: Usage,
}

/// What a target can use to make a decoding step take fewer launches. It changes no result.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// Whether some of its size arguments change from each step to the next.
    pub grows: bool,
    /// The *chains* that end in it. Each lists, by position, kernels without an anchor or a scatter
    /// that are launched straight before it. Wherever they come so, no launch among them or after
    /// them up to this one overwrites what an earlier one has read or written. So they give the same
    /// results if they are repeated while this one runs.
    pub chains: Vec<Vec<usize>>,
}

/// A buffer argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Buffer {
    /// The type of its elements in memory.
    pub dtype: DType,
    /// How the kernel uses it.
    pub access: Access,
}

/// How a kernel uses a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Access {
    /// It is only read.
    Read,
    /// It is only stored to.
    Write,
    /// It holds what [`crate::Target::pack`] made of one operand of the anchor.
    Packed,
}

/// An axis of the domain.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Axis {
    /// Its length, in terms of the size arguments.
    pub extent: Size,
    /// Whether reductions run over it.
    pub reduced: bool,
}

/// An instruction of the body.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Inst {
    /// The type of the result; never a half type.
    pub dtype: DType,
    /// What it computes.
    pub expr: Expr,
}

/// What an instruction computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Expr {
    /// A constant.
    Const(Scalar),
    /// The value of an index expression, as i64.
    Index(Size),
    /// Whether `0 <= index < extent`.
    Within {
        /// The position.
        index: Size,
        /// The limit.
        extent: Size,
    },
    /// An element of a buffer.
    Load {
        /// The buffer argument.
        buffer: usize,
        /// Which element.
        index: Size,
        /// Where this bool is false, memory is not touched and the result is 0.
        when: Option<Reg>,
    },
    /// Turns an i64 from data into a position, which index expressions name by [`Atom::Checked`]. A
    /// negative one has `extent` added. One that is then out of range gives 0, and the launch
    /// reports a [`crate::Fault`]. The fault may go unreported at a point that cannot affect any
    /// result: one that only feeds reductions, each through a `Select` that picks its identity
    /// there.
    Check {
        /// The index from data.
        index: Reg,
        /// The length of the axis that it indexes.
        extent: Size,
        /// Where this bool is false, nothing is reported and the result is 0.
        when: Option<Reg>,
    },
    /// A function of one operand.
    Unary(UnaryOp, Reg),
    /// A function of two operands.
    Binary(BinaryOp, Reg, Reg),
    /// A comparison.
    Compare(CompareOp, Reg, Reg),
    /// The second operand where the first holds, and otherwise the third.
    Select(Reg, Reg, Reg),
    /// A conversion to the instruction's type, as [`Scalar::cast`].
    Cast(Reg),
    /// Rounds an f32 to the nearest value of a half type, and keeps it as f32.
    Narrow(DType, Reg),
    /// Combines the operand over all reduced axes, whether or not it depends on them.
    Reduce(ReduceOp, Reg),
    /// The anchor's result at this point of the domain.
    Anchor,
}

/// A write to a buffer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Store {
    /// The buffer argument.
    pub buffer: usize,
    /// Which element.
    pub index: Size,
    /// What to write.
    pub value: Reg,
    /// Whether other rows may write the same element, and what happens then.
    pub mode: StoreMode,
}

/// How a store treats what is in memory. A kernel that scatters has no reduced axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum StoreMode {
    /// No other row writes this element.
    Unique,
    /// A scatter, in which one of the rows that write an element wins: on the CPU, the last.
    Replace,
    /// A scatter that combines the value with what the element holds.
    Combine(ReduceOp),
}

/// What an instruction's value changes with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dependence {
    /// Bit `i` is set if it changes along axis `i`.
    pub axes: u64,
    /// How many rounds, each one pass over the reduced axes, must end before it can be computed.
    pub stage: u32,
}

impl Dependence {
    /// What a function of both values changes with.
    #[must_use]
    pub fn union(self, other: Self) -> Self {
        Self { axes: self.axes | other.axes, stage: self.stage.max(other.stage) }
    }

    /// What an index expression changes with, given that of each instruction.
    pub fn of_index(index: &Size, regs: &PerReg<Dependence>) -> Self {
        let mut all = Self::default();
        index.visit(&mut |atom| match atom {
            Atom::Axis { index, .. } => all.axes |= 1 << index,
            Atom::Checked { reg, .. } => all = all.union(regs[Reg::from_u32(*reg)]),
            _ => {}
        });
        all
    }
}

impl Expr {
    /// The index expressions in it.
    #[doc(hidden)]
    pub fn sizes(&self) -> SmallVec<[&Size; 2]> {
        match self {
            Self::Index(size)
            | Self::Load { index: size, .. }
            | Self::Check { extent: size, .. } => [size].into_iter().collect(),
            Self::Within { index, extent } => [index, extent].into(),
            _ => SmallVec::new(),
        }
    }

    /// The instructions that it reads, those named in its index expressions included.
    #[doc(hidden)]
    pub fn operands(&self) -> SmallVec<[Reg; 3]> {
        let mut regs: SmallVec<[Reg; 3]> = match *self {
            Self::Const(_) | Self::Index(_) | Self::Within { .. } | Self::Anchor => SmallVec::new(),
            Self::Load { when, .. } => when.into_iter().collect(),
            Self::Check { index, when, .. } => [index].into_iter().chain(when).collect(),
            Self::Unary(_, a) | Self::Cast(a) | Self::Narrow(_, a) | Self::Reduce(_, a) => {
                [a].into_iter().collect()
            }
            Self::Binary(_, a, b) | Self::Compare(_, a, b) => [a, b].into_iter().collect(),
            Self::Select(a, b, c) => [a, b, c].into(),
        };
        for size in self.sizes() {
            size.visit(&mut |atom| {
                if let Atom::Checked { reg, .. } = atom {
                    regs.push(Reg::from_u32(*reg));
                }
            });
        }
        regs
    }
}

impl Kernel {
    /// The most axes that a kernel may have.
    pub const MOST_AXES: usize = 64;

    /// The position along an axis.
    #[doc(hidden)]
    pub fn position(&self, axis: usize) -> Size {
        Size::axis(axis as u32, self.axes[axis].extent.clone())
    }

    /// The reduced axes, as in [`Dependence::axes`].
    pub fn reduced_axes(&self) -> u64 {
        let reduced = self.axes.iter().enumerate().filter(|(_, axis)| axis.reduced);
        reduced.map(|(index, _)| 1 << index).sum()
    }

    /// Whether a float is worked out from i64s and single numbers, as a scaled length is. Such a
    /// product must be rounded before it is added to, since its last bit can change a count.
    #[doc(hidden)]
    pub fn scales_integer(&self, reg: Reg) -> bool {
        const DEPTH: u32 = 6;
        self.integers_in(reg, DEPTH).is_some_and(|count| count > 0)
    }

    /// How many i64s some arithmetic reads, unless it reads an array of floats or is too deep.
    fn integers_in(&self, reg: Reg, depth: u32) -> Option<usize> {
        let (inst, depth) = (&self.body[reg], depth.checked_sub(1)?);
        match &inst.expr {
            _ if inst.dtype == DType::I64 => Some(1),
            Expr::Const(_) => Some(0),
            Expr::Load { index, .. } => index.as_const().map(|_| 0),
            Expr::Unary(_, x) | Expr::Cast(x) => self.integers_in(*x, depth),
            Expr::Binary(_, x, y) => {
                Some(self.integers_in(*x, depth)? + self.integers_in(*y, depth)?)
            }
            _ => None,
        }
    }

    /// What each instruction's value changes with.
    pub fn dependences(&self) -> PerReg<Dependence> {
        let mut regs = PerReg::default();
        for inst in self.body.values() {
            let mut all = Dependence::default();
            for size in inst.expr.sizes() {
                all = all.union(Dependence::of_index(size, &regs));
            }
            all = inst.expr.operands().iter().fold(all, |all, &operand| all.union(regs[operand]));
            match inst.expr {
                Expr::Anchor => all.axes = (0..self.axes.len()).map(|index| 1 << index).sum(),
                Expr::Reduce(..) => {
                    all =
                        Dependence { axes: all.axes & !self.reduced_axes(), stage: all.stage + 1 };
                }
                _ => {}
            }
            regs.push(all);
        }
        regs
    }

    /// Rewrites every expression: extents, the anchor's sizes, and indices.
    #[doc(hidden)]
    pub fn map_sizes(&mut self, map: &mut dyn FnMut(&Size) -> Size) {
        let mut update = |size: &mut Size| *size = map(size);
        self.axes.iter_mut().for_each(|axis| update(&mut axis.extent));
        if let Some(anchor) = &mut self.anchor {
            anchor.update_sizes(&mut update);
        }
        for inst in self.body.values_mut() {
            match &mut inst.expr {
                Expr::Index(size)
                | Expr::Load { index: size, .. }
                | Expr::Check { extent: size, .. } => update(size),
                Expr::Within { index, extent } => [index, extent].into_iter().for_each(&mut update),
                _ => {}
            }
        }
        self.stores.iter_mut().for_each(|store| update(&mut store.index));
    }
}
