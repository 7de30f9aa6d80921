//! Operations that run on the host, for a target that does not claim them.
//!
//! Each is typed, and borrows the device's threads. No result depends on how the work is divided:
//! an order is total, and a running total is never split.

mod element;
mod partition;
mod scan;
mod select;
mod sort;
mod suppress;
mod work;

use tenfuse_ir::program::Routine;
use tenfuse_ir::{DType, Device};

use self::element::typed;

/// A row-major operand.
pub(crate) struct Operand<'a> {
    pub dtype: DType,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

/// A tensor seen as lines along one axis.
#[derive(Clone, Copy)]
struct Lines {
    count: usize,
    len: usize,
    /// The step between the elements of a line. This many lines lie side by side.
    stride: usize,
}

impl Lines {
    fn new(shape: &[usize], axis: usize) -> Self {
        let stride: usize = shape[axis + 1..].iter().product();
        Self { count: shape[..axis].iter().product::<usize>() * stride, len: shape[axis], stride }
    }

    /// The place of a line's first element.
    fn start(self, line: usize) -> usize {
        match self.stride {
            1 => line * self.len,
            stride => line / stride * self.len * stride + line % stride,
        }
    }
}

/// Runs a routine on `first` and the rest of its operands. `output` has exactly the size of the
/// result, whose shape is given.
pub(crate) fn run(
    device: &dyn Device,
    routine: Routine,
    (first, rest): (Operand<'_>, &[&[u8]]),
    (shape, output): (&[usize], &mut [u8]),
) {
    if output.is_empty() {
        return;
    }
    let Operand { dtype, bytes, .. } = first;
    match routine {
        Routine::Scan(op, axis) => {
            typed!(dtype, scan::scan, device, op, Lines::new(shape, axis), bytes, output);
        }
        Routine::Argsort { axis, descending } => {
            let (lines, output) = (Lines::new(first.shape, axis), output.as_chunks_mut().0);
            if dtype == DType::Bool && lines.count == 1 {
                partition::partition(device, bytes, descending, output);
            } else {
                typed!(dtype, sort::argsort, device, lines, descending, bytes, output);
            }
        }
        Routine::Suppress => suppress::suppress(device, &first, rest, shape, output),
    }
}
