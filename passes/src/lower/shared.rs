//! The kernels and constants, which all of a program's functions share.

use rustc_hash::FxHashMap;
use tenfuse_ir::kernel::Kernel;
use tenfuse_ir::{DType, Graph, Op, Result, Tensor, Value};

use crate::projections::{join, joined_constants};
use crate::widened::{held, is_table};

/// A constant of a program.
#[derive(Debug)]
#[non_exhaustive]
pub struct Constant {
    /// Its elements.
    pub parts: Parts,
    /// The type to cast them to first: the one that kernels read, or that the target packs.
    pub dtype: DType,
    /// What the target is to pack it for, if the program expects that.
    pub packing: Option<Packing>,
}

/// The elements of a constant: one tensor, or several that lie side by side along an axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Parts {
    tensors: Vec<Tensor>,
    axis: usize,
}

impl Parts {
    /// Those of a constant, which may be widened or joined.
    pub(super) fn of(graph: &Graph, value: Value) -> Option<Self> {
        let (axis, tensors) = match &graph[value].op {
            Op::Weight { tensor, .. } => (0, vec![tensor]),
            _ => held(graph, value)
                .map(|one| (0, vec![one]))
                .or_else(|| joined_constants(graph, value))?,
        };
        Some(Self { tensors: tensors.into_iter().cloned().collect(), axis })
    }

    pub(super) fn dtype(&self) -> DType {
        self.tensors[0].dtype()
    }

    /// The tensors.
    pub fn each(&self) -> &[Tensor] {
        &self.tensors
    }

    /// All of them as one, which is a copy if there are several.
    pub fn joined(&self) -> Result<Tensor> {
        if let [only] = &self.tensors[..] {
            return Ok(only.clone());
        }
        join(&Vec::from_iter(&self.tensors), self.axis)
    }
}

/// The use of a constant that a target packs it for.
#[derive(Debug)]
#[non_exhaustive]
pub struct Packing {
    /// A kernel that reads it.
    pub kernel: Kernel,
    /// The buffer argument that it is passed as.
    pub buffer: usize,
}

#[derive(Default)]
pub(super) struct Shared {
    pub kernels: Vec<Kernel>,
    pub constants: Vec<Constant>,
    kernel_positions: FxHashMap<Kernel, usize>,
    /// By elements, and for a packed constant by operand and the static part of the anchor.
    constant_positions: FxHashMap<(Parts, DType, Option<Use>), usize>,
    /// What [`Self::half_type`] has found, which may have taken a pass over the elements.
    half_types: FxHashMap<Parts, Option<DType>>,
}

type Use = (usize, Kernel);

impl Shared {
    /// The position of a kernel, which is added if it is new.
    pub fn kernel(&mut self, kernel: Kernel) -> usize {
        *self.kernel_positions.entry(kernel).or_insert_with_key(|kernel| {
            self.kernels.push(kernel.clone());
            self.kernels.len() - 1
        })
    }

    /// The half type that a constant has, or that it is worth narrowing to and is exact in.
    pub fn half_type(&mut self, parts: &Parts) -> Option<DType> {
        if parts.dtype().is_half() {
            return Some(parts.dtype());
        }
        let find = || Tensor::exact_half(parts.each());
        is_table(&parts.each()[0])
            .then(|| *self.half_types.entry(parts.clone()).or_insert_with(find))?
    }

    /// The position of a constant, which is added if it is new.
    pub fn constant(&mut self, parts: Parts, dtype: DType, packing: Option<Packing>) -> usize {
        let use_of = packing.as_ref().map(|Packing { kernel, buffer }| {
            let (axes, anchor) = (kernel.axes.clone(), kernel.anchor.clone());
            let mut geometry = Kernel::over(axes);
            geometry.anchor = anchor;
            geometry.map_sizes(&mut |size| size.as_const().unwrap_or(-1).into());
            (*buffer, geometry)
        });
        *self.constant_positions.entry((parts.clone(), dtype, use_of)).or_insert_with(|| {
            self.constants.push(Constant { parts, dtype, packing });
            self.constants.len() - 1
        })
    }
}
