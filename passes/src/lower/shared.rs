//! The kernels and constants, which all of a program's functions share.

use rustc_hash::FxHashMap;
use tenfuse_ir::kernel::Kernel;
use tenfuse_ir::{DType, Tensor};

/// A constant of a program.
#[derive(Debug)]
#[non_exhaustive]
pub struct Constant {
    /// Its elements.
    pub tensor: Tensor,
    /// The type to cast them to first: their own, unless the target cannot widen them itself.
    pub dtype: DType,
    /// What the target is to pack it for, if the program expects that.
    pub packing: Option<Packing>,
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
    constant_positions: FxHashMap<(Tensor, DType, Option<Use>), usize>,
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

    /// The position of a constant, which is added if it is new.
    pub fn constant(&mut self, tensor: &Tensor, dtype: DType, packing: Option<Packing>) -> usize {
        let use_of = packing.as_ref().map(|Packing { kernel, buffer }| {
            let (axes, anchor) = (kernel.axes.clone(), kernel.anchor.clone());
            let mut geometry = Kernel::over(axes);
            geometry.anchor = anchor;
            geometry.map_sizes(&mut |size| size.as_const().unwrap_or(-1).into());
            (*buffer, geometry)
        });
        *self.constant_positions.entry((tensor.clone(), dtype, use_of)).or_insert_with(|| {
            self.constants.push(Constant { tensor: tensor.clone(), dtype, packing });
            self.constants.len() - 1
        })
    }
}
