//! The product of two blocks that fit in cache, on one thread.

use crate::Isa;
use crate::format::Format;
use crate::panels::Panels;
use crate::simd::{LINE, Vector, opaque, opaque_address, prefetch};
use crate::split::Split;
use crate::strip::{self, Finish, STRIP_ROWS, Terms};
use crate::view::View;

/// The steps of the inner loop between two prefetches.
const PREFETCH_EVERY: usize = 2;

/// `start + left × right`. The product is summed on its own first, so a long sum that is split into
/// blocks rounds much less than it would term by term.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub left: View,
    pub right: Panels,
    pub depth: usize,
    /// The sums so far, with adjacent columns, or `None` for zeros.
    pub start: Option<View>,
    /// The weights of the next block, of about this one's size. They are fetched a little at a
    /// time all through this block, so that weights arrive from memory while the core multiplies.
    pub next: Option<Panels>,
}

impl Block {
    pub fn new(left: View, right: Panels, depth: usize) -> Self {
        Self { left, right, depth, start: None, next: None }
    }

    /// Computes and finishes `[rows, columns]` of the product.
    ///
    /// # Safety
    /// The operands and `finish` are valid for that size, which is not empty.
    pub unsafe fn multiply(&self, isa: Isa, finish: &Finish, size: [usize; 2]) {
        // SAFETY: the caller's promise.
        unsafe { self.multiply_and(isa, finish, size, |_| ()) }
    }

    /// As [`multiply`](Self::multiply), and tells `progress` after each strip how many rows are done.
    pub unsafe fn multiply_and(
        &self,
        isa: Isa,
        finish: &Finish,
        [rows, columns]: [usize; 2],
        mut progress: impl FnMut(usize),
    ) {
        // Even strips: 16 rows as 6 + 5 + 5 keep the multipliers busier than 6 + 6 + 4 would.
        let strips = Split::new(rows, 1, rows.div_ceil(STRIP_ROWS));
        let (mut ahead, step) = match self.next {
            Some(next) => {
                let bytes = PREFETCH_EVERY * size_of::<f32>() * next.row_stride.unsigned_abs();
                (
                    next.data.cast::<u8>(),
                    bytes.div_ceil(strips.count()).min(LINE * size_of::<f32>()),
                )
            }
            None => (self.right.data.cast(), 0),
        };
        for rows in strips.pieces() {
            let start = self.start.map(|start| start.skip(rows.start, 0));
            let block = Self { left: self.left.skip(rows.start, 0), start, ..*self };
            let (finish, size) = (finish.down(rows.start), [rows.len(), columns]);
            // SAFETY: the strip lies within the block.
            unsafe {
                macro_rules! by_format {
                    ($($format:ident),+) => {
                        match self.right.format {
                            $(Format::$format => {
                                let strip = Strip::<{ Format::$format as usize }> { block, ahead, step };
                                strip::run(isa, &strip, &finish, size);
                            })+
                        }
                    };
                }
                by_format!(F32, Bf16, F16, F64);
            }
            ahead = ahead.wrapping_add(self.depth / PREFETCH_EVERY * step);
            progress(rows.end);
        }
    }
}

/// `FORMAT` is the position of the right operand's format in [`Format::ALL`].
struct Strip<const FORMAT: usize> {
    block: Block,
    /// This strip's share of the first panel to prefetch, and the bytes between prefetches.
    ahead: *const u8,
    step: usize,
}

/// The position of a tile's inner loop in both operands.
pub(crate) struct Cursor<const R: usize, const W: usize> {
    rows: [*const f32; R],
    along_rows: isize,
    row_step: isize,
    right: Panels,
    /// Which vector of its panel the tile starts at.
    half: usize,
    lanes: usize,
}

impl<const R: usize, const W: usize> Cursor<R, W> {
    /// The start of the tile at `column`, whose vectors have `lanes` live lanes.
    #[inline(always)]
    pub fn new<V: Vector>(left: View, right: Panels, column: usize, lanes: usize) -> Self {
        Self {
            rows: std::array::from_fn(|r| opaque_address(left.at(r, 0))),
            along_rows: 0,
            row_step: left.column_stride,
            right: right.skip(0, column / (2 * V::LANES)),
            half: if W == 1 { column / V::LANES % 2 } else { 0 },
            lanes,
        }
    }

    /// Adds the next term to every sum.
    #[inline(always)]
    unsafe fn step<V: Vector, const FORMAT: usize>(&mut self, sums: &mut [[V; W]; R]) {
        // SAFETY: the caller steps no more often than the block is deep.
        unsafe { self.add_term::<V, FORMAT>(self.along_rows, sums) };
        self.along_rows = opaque(self.along_rows + self.row_step);
    }

    /// Adds the next row of the right operand, times what is at `offset` in each row of the left.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]
    pub unsafe fn add_term<V: Vector, const FORMAT: usize>(
        &mut self,
        offset: isize,
        sums: &mut [[V; W]; R],
    ) {
        // SAFETY: the caller stays within both operands. Narrow panels are always packed, and so
        // padded to whole vectors.
        unsafe {
            let mut right = [V::splat(0.0); W];
            for w in 0..W {
                let (panel, half) = (self.right.skip(0, w / 2).data, self.half + w % 2);
                right[w] = match Format::ALL[FORMAT] {
                    Format::F32 | Format::F64 => {
                        V::load_up_to(panel.add(half * V::LANES), self.lanes)
                    }
                    narrow => narrow.load(panel, half),
                };
            }
            for r in 0..R {
                let left = self.rows[r].wrapping_offset(offset);
                if const { FORMAT == Format::F64 as usize } {
                    let left = V::splat_double(left.cast::<f64>().read_unaligned());
                    for w in 0..W {
                        sums[r][w] = left.mul_add_doubles(right[w], sums[r][w]);
                    }
                } else {
                    let left = V::splat(left.read_unaligned());
                    for w in 0..W {
                        sums[r][w] = left.mul_add(right[w], sums[r][w]);
                    }
                }
            }
        }
        self.right = self.right.skip(1, 0);
    }
}

impl<const FORMAT: usize> Terms for Strip<FORMAT> {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]
    unsafe fn sums<V: Vector, const R: usize, const W: usize>(
        &self,
        column: usize,
        lanes: usize,
    ) -> [[V; W]; R] {
        let Block { left, right, depth, start, next } = self.block;
        let panel = column / (2 * V::LANES);
        let mut cursor = Cursor::new::<V>(left, right, column, lanes);
        let panel_stride = next.unwrap_or(right).panel_stride;
        let mut ahead = self.ahead.wrapping_offset(4 * panel as isize * panel_stride);
        // SAFETY: the tile lies within the block, and the loops take `depth` steps in all.
        unsafe {
            let mut sums = [[V::splat(0.0); W]; R];
            for _ in 0..depth / PREFETCH_EVERY {
                prefetch(ahead);
                if const { R > 2 && W > 2 } {
                    prefetch(ahead.wrapping_offset(4 * panel_stride));
                }
                ahead = ahead.wrapping_add(self.step);
                for _ in 0..PREFETCH_EVERY {
                    cursor.step::<V, FORMAT>(&mut sums);
                }
            }
            for _ in 0..depth % PREFETCH_EVERY {
                cursor.step::<V, FORMAT>(&mut sums);
            }
            if let Some(start) = start {
                for r in 0..R {
                    for w in 0..W {
                        let before =
                            V::load_up_to(start.at(r, 0).add(column + w * V::LANES), lanes);
                        sums[r][w] = if const { FORMAT == Format::F64 as usize } {
                            before.mul_add_doubles(V::splat_double(1.0), sums[r][w])
                        } else {
                            before + sums[r][w]
                        };
                    }
                }
            }
            sums
        }
    }
}
