//! A product in the form that cuBLASLt takes, and a plan's offer to hand one over.

use smallvec::SmallVec;
use tenfuse_ir::DType;

use crate::plan::Step;

/// The bytes that every address, pitch and step is a multiple of. The library's fast kernels need it.
pub(crate) const ALIGNMENT: i64 = 16;
/// The scratch memory that the library may use: what NVIDIA recommends for sm_90.
pub(crate) const WORKSPACE: usize = 32 << 20;

/// A batch of matrices as they lie in memory: `runs` runs of `length` neighbouring elements each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub dtype: DType,
    pub length: i64,
    pub runs: i64,
    /// The elements from one run to the next, and from one matrix to the next.
    pub pitch: i64,
    pub step: i64,
}

impl Layout {
    /// The bytes from the first element of a batch to the end of its last.
    pub fn bytes(self, batch: i64) -> i64 {
        let elements = (batch - 1) * self.step + (self.runs - 1) * self.pitch + self.length;
        elements * self.dtype.bytes() as i64
    }
}

/// `d = x y` for each of a batch, summed in f32. As in the library, a run is a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Gemm {
    pub batch: i64,
    /// Those of `x`, `y` and `d`.
    pub layouts: [Layout; 3],
    /// Whether `x` and `y` are the transposes of what is in memory.
    pub transposed: [bool; 2],
    /// Whether f32 operands may be rounded to TF32.
    pub tf32: bool,
}

/// Where one of a product's matrices starts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Start {
    /// A buffer argument, or else scratch memory.
    pub buffer: Option<usize>,
    /// How many bytes into that.
    pub offset: i64,
}

/// What a launch can do in place of its own steps.
#[derive(Debug)]
pub(crate) struct Offer {
    pub gemm: Gemm,
    /// Those of `x`, `y` and `d`.
    pub starts: [Start; 3],
    /// What runs the epilogue, if `d` is in scratch memory.
    pub join: Option<Step>,
    /// Works out some elements of `d` again. Its last argument is where in scratch memory, in words,
    /// it counts those that it finds the same.
    pub check: Step,
    /// How many elements that is.
    pub checked: u32,
}

impl Offer {
    /// Where in scratch memory the library's workspace starts.
    pub fn workspace(&self) -> usize {
        let Gemm { batch, layouts: [.., d], .. } = self.gemm;
        self.join.as_ref().map_or(0, |_| (d.bytes(batch) as usize).next_multiple_of(256))
    }
}

/// Axes, each as its extent and its stride, the outermost first.
pub(crate) type Axes = SmallVec<[(i64, i64); 4]>;

/// The one axis that visits the same elements in the same order, if there is one.
pub(crate) fn merged(axes: &[(i64, i64)]) -> Option<(i64, i64)> {
    let mut long = axes.iter().rev().filter(|(extent, _)| *extent != 1);
    let innermost = long.next().copied().unwrap_or((1, 0));
    long.try_fold(innermost, |(count, unit), &(extent, stride)| {
        (count.checked_mul(unit)? == stride).then_some((count.checked_mul(extent)?, unit))
    })
}

/// The layout of a batch of matrices with these axes, and whether its runs go along the last one.
/// There is none unless the library takes it.
pub(crate) fn layout(
    dtype: DType,
    [batch, first, last]: [(i64, i64); 3],
) -> Option<(Layout, bool)> {
    let chunk = ALIGNMENT / dtype.bytes() as i64;
    let along = |(length, unit): (i64, i64), (runs, pitch): (i64, i64)| {
        let pitch = if runs == 1 { (length / chunk + 1) * chunk } else { pitch };
        let step = batch.1;
        let fits = [length, runs, pitch].iter().all(|n| (1..=i64::from(i32::MAX)).contains(n));
        let is_aligned = pitch % chunk == 0 && step % chunk == 0;
        let is_plain = (unit == 1 || length == 1) && pitch >= length && step >= 0;
        (fits && is_aligned && is_plain).then_some(Layout { dtype, length, runs, pitch, step })
    };
    along(last, first).map(|it| (it, true)).or_else(|| Some((along(first, last)?, false)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_merge_only_if_they_step_evenly() {
        assert_eq!(merged(&[(2, 96), (1, 7), (3, 32), (4, 8)]), Some((24, 8)));
        assert_eq!(merged(&[(2, 0), (3, 0)]), Some((6, 0)));
        assert_eq!(merged(&[]), Some((1, 0)));
        assert_eq!(merged(&[(2, 0), (3, 32)]), None);
        assert_eq!(merged(&[(2, 128), (3, 32)]), None);
    }

    #[test]
    fn a_layout_has_aligned_runs_that_do_not_overlap() {
        let pitch = |axes| layout(DType::F16, axes).map(|(it, along_last)| (it.pitch, along_last));
        assert_eq!(pitch([(1, 0), (5, 24), (20, 1)]), Some((24, true)));
        assert_eq!(pitch([(3, 0), (5, 1), (20, 8)]), Some((8, false)));
        assert_eq!(pitch([(1, 0), (1, 0), (20, 1)]), Some((24, true)));
        for rows in [(5, 20), (5, 16), (5, 0), (5, -24)] {
            assert_eq!(pitch([(1, 0), rows, (20, 1)]), None, "{rows:?}");
        }
        assert_eq!(pitch([(2, 124), (5, 24), (20, 1)]), None);
        assert_eq!(pitch([(1, 0), (5, 48), (20, 2)]), None);
    }
}
