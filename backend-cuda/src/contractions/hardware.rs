//! Which instructions and how much memory a contraction has on a GPU.

use tenfuse_ir::DType;
use tenfuse_ir::kernel::{Anchor, Kernel};

use crate::arch::{Arch, Config};

/// What the tiles of a contraction hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tiles {
    /// The elements of the operands.
    Plain,
    /// The f32 that codes in blocks stand for.
    Decoded,
    /// Codes in blocks as bytes, with their scales. The left operand is rounded to codes first.
    Scaled,
}

/// What a GPU offers for one kind of operand.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hardware {
    /// The type in the left operand's tiles. The right one's is no wider.
    pub dtype: DType,
    pub tiles: Tiles,
    /// Whether products run on the tensor cores.
    pub tensor_cores: bool,
    /// Whether those have only the smaller shapes of sm_75.
    pub is_turing: bool,
    /// Whether copies to shared memory run in the background.
    pub copies_ahead: bool,
    /// The shared memory that a block can have on every GPU that runs the code, in bytes.
    pub shared: i64,
}

impl Hardware {
    /// For operands that are not in blocks.
    pub fn new(config: Config, dtype: DType) -> Self {
        let (turing, ampere) = (config.arch >= Arch(75), config.arch >= Arch(80));
        let tensor_cores = match dtype {
            DType::F32 => ampere && config.tf32,
            DType::BF16 => ampere,
            _ => turing,
        };
        let shared = if ampere { 99 << 10 } else { 64 << 10 };
        let (tiles, is_turing) = (Tiles::Plain, turing && !ampere);
        Self { dtype, tiles, tensor_cores, is_turing, copies_ahead: ampere, shared }
    }

    /// For the operands of an anchor.
    pub fn of(config: Config, kernel: &Kernel, anchor: &Anchor) -> Self {
        let plain = Self::new(config, kernel.buffers[anchor.operands()[0].buffer].dtype);
        let Anchor::MatMul(matmul) = anchor else { return plain };
        let Some(spec) = matmul.coding.as_ref().and_then(|it| it.blocks()) else { return plain };
        let bytes = Self::new(config, DType::I8);
        // Codes pass through registers, so they cannot be copied in the background.
        if spec.rounds && spec.block.is_multiple_of(32) && bytes.tensor_cores {
            Self { tiles: Tiles::Scaled, copies_ahead: false, ..bytes }
        } else {
            Self { tiles: Tiles::Decoded, copies_ahead: false, ..plain }
        }
    }

    /// The elements in 16 bytes.
    pub fn chunk(self) -> i64 {
        16 / self.dtype.bytes() as i64
    }

    /// The template with which a warp multiplies tiles.
    pub fn arithmetic(self) -> &'static str {
        match (self.tiles, self.dtype.is_integer(), self.tensor_cores) {
            (Tiles::Scaled, ..) => "tf_scaled_warp",
            (_, true, true) => "tf_integer_warp",
            (_, true, false) => "tf_dp4a_warp",
            (_, false, true) => "tf_mma_warp",
            (_, false, false) => "tf_fma_warp",
        }
    }

    /// The size of a tile.
    pub fn tile_bytes(self, lines: i64, depth: i64, deep: bool) -> i64 {
        let elements = if deep { lines * (depth + self.chunk()) } else { depth * (lines + 8) };
        let factors = if self.tiles == Tiles::Scaled { 2 * 4 * lines * depth / 32 } else { 0 };
        elements * self.dtype.bytes() as i64 + factors
    }
}
