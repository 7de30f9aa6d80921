//! The shapes of tile, and which suits a product.

use super::Hardware;
use crate::plan::ceil_div;

/// The sizes of a product at one launch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub batch: i64,
    pub rows: i64,
    pub columns: i64,
    pub depth: i64,
}

/// The arguments of `tf_tiled`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Tiling {
    pub rows: i64,
    pub columns: i64,
    pub warp_rows: i64,
    pub slices: i64,
    /// The depth of a stage, in chunks of 16 bytes.
    chunks: i64,
    /// Its speed beside the largest tile's, on the ordinary cores and on the tensor cores.
    speed: [f64; 2],
}

/// For each of [`Tiling::ALL`]. These are estimates from the bytes that a tile moves for each
/// multiplication. The GPU bundle measures them, and prints this line.
const SPEEDS: [[f64; 2]; 5] = [[1.0, 1.0], [0.9, 0.7], [0.7, 0.4], [0.75, 0.5], [0.6, 0.25]];

/// The least depth that is worth a block of its own and a second launch.
pub(super) const LEAST_SPAN: i64 = 512;

impl Tiling {
    /// For products that have too few outputs to give every multiprocessor a larger tile.
    pub const SMALL: Self =
        Self { rows: 32, columns: 32, warp_rows: 32, slices: 8, chunks: 16, speed: SPEEDS[4] };
    /// For few columns.
    pub const NARROW: Self =
        Self { rows: 128, columns: 32, warp_rows: 32, slices: 1, chunks: 4, speed: SPEEDS[2] };
    /// A compromise: small enough to keep a GPU busy on a small product, and large enough not to
    /// wait for memory on a large one.
    pub const MEDIUM: Self =
        Self { rows: 64, columns: 64, warp_rows: 32, slices: 2, chunks: 8, speed: SPEEDS[3] };

    const ALL: [Self; 5] = [
        Self { rows: 128, columns: 128, warp_rows: 64, slices: 1, chunks: 4, speed: SPEEDS[0] },
        Self { rows: 128, columns: 64, warp_rows: 64, slices: 1, chunks: 4, speed: SPEEDS[1] },
        Self::NARROW,
        Self::MEDIUM,
        Self::SMALL,
    ];

    /// The tiling that should be fastest, of those that fit the hardware.
    pub fn best(hardware: Hardware, shape: Shape, processors: i64) -> Self {
        let time = |tiling: &Self| tiling.time(hardware, shape, processors);
        Self::fitting(hardware).min_by(|a, b| time(a).total_cmp(&time(b))).unwrap_or(Self::SMALL)
    }

    /// The tilings that the hardware has shared memory for.
    pub fn fitting(hardware: Hardware) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(move |it| it.shared(hardware, [true; 2]) <= hardware.shared)
    }

    pub fn threads(self) -> u32 {
        (self.rows / self.warp_rows * self.columns * self.slices) as u32
    }

    /// The elements of the depth in one stage.
    pub fn depth(self, hardware: Hardware) -> i64 {
        self.chunks * hardware.chunk()
    }

    /// The tensor cores use up a stage sooner, so more must be on their way.
    pub fn stages(hardware: Hardware) -> i64 {
        if hardware.copies_ahead { 3 + i64::from(hardware.tensor_cores) } else { 2 }
    }

    /// The bytes of shared memory for operands that are deep or not. The sums reuse them.
    pub fn shared(self, hardware: Hardware, deep: [bool; 2]) -> i64 {
        let tile = |lines, deep| hardware.tile_bytes(lines, self.depth(hardware), deep);
        let stage = tile(self.rows, deep[0]) + tile(self.columns, deep[1]);
        (Self::stages(hardware) * stage).max(self.slices * self.rows * (self.columns + 4) * 4)
    }

    pub fn blocks(self, shape: Shape) -> i64 {
        shape.batch * ceil_div(shape.rows, self.rows) * ceil_div(shape.columns, self.columns)
    }

    /// Into how many parts to cut the depth, so that no multiprocessor is idle.
    pub fn splits(self, shape: Shape, processors: i64) -> i64 {
        let most = if self == Self::SMALL { shape.depth / LEAST_SPAN } else { 1 };
        (processors / self.blocks(shape).max(1)).min(most).max(1)
    }

    /// The work of the busiest multiprocessor, in multiplications at the largest tile's speed.
    pub fn time(self, hardware: Hardware, shape: Shape, processors: i64) -> f64 {
        let (splits, stage) = (self.splits(shape, processors), self.depth(hardware));
        let waves = ceil_div(self.blocks(shape) * splits, processors);
        // Filling the pipeline and the epilogue cost about as much as another stage.
        let depth = (ceil_div(shape.depth, splits * stage) + 1) * stage;
        let area = self.rows * self.columns;
        waves as f64 * area as f64 * depth as f64 / self.speed[usize::from(hardware.tensor_cores)]
    }
}

#[cfg(test)]
mod tests {
    use tenfuse_ir::DType;

    use super::{Hardware, Shape, Tiling};
    use crate::arch::{Arch, Config};

    fn hardware(arch: u32, dtype: DType) -> Hardware {
        Hardware::new(Config { arch: Arch(arch), tf32: false }, dtype)
    }

    #[test]
    fn few_rows_still_fill_most_of_a_large_gpu() {
        for (rows, columns, depth) in [(128, 768, 768), (128, 3072, 768), (49, 512, 4608)] {
            let shape = Shape { batch: 1, rows, columns, depth };
            let tiling = Tiling::best(hardware(90, DType::F32), shape, 132);
            let blocks = tiling.blocks(shape) * tiling.splits(shape, 132);
            assert!(blocks >= 96, "{blocks} blocks of {tiling:?} for {shape:?}");
        }
    }

    #[test]
    fn a_large_product_takes_the_largest_tile_that_fits() {
        let shape = Shape { batch: 1, rows: 8192, columns: 8192, depth: 8192 };
        for (arch, columns) in [(75, 64), (80, 128)] {
            let tiling = Tiling::best(hardware(arch, DType::F16), shape, 108);
            assert_eq!((tiling.rows, tiling.columns), (128, columns));
        }
    }
}
