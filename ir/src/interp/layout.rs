//! Where the points of a shape lie among a tensor's elements.

/// Maps a point to the element `start + sum(point[axis] * strides[axis])`.
///
/// The arithmetic wraps, so a stride may stand for a negative one, and may be anything along an
/// axis that has a single position.
#[derive(Clone)]
pub(super) struct Layout {
    pub start: usize,
    pub strides: Vec<usize>,
}

impl Layout {
    pub fn row_major(shape: &[usize]) -> Self {
        let strides = (0..shape.len()).map(|axis| shape[axis + 1..].iter().product());
        Self { start: 0, strides: strides.collect() }
    }

    /// Row-major, but every position along an axis of size 1 means its one element.
    pub fn repeating(shape: &[usize]) -> Self {
        let mut layout = Self::row_major(shape);
        let strides = layout.strides.iter_mut().zip(shape);
        strides.filter(|&(_, &size)| size == 1).for_each(|(stride, _)| *stride = 0);
        layout
    }

    /// Makes position `i` along an axis mean what `start + i * step` did.
    pub fn restrict(&mut self, axis: usize, start: usize, step: usize) {
        self.start = self.start.wrapping_add(start.wrapping_mul(self.strides[axis]));
        self.strides[axis] = self.strides[axis].wrapping_mul(step);
    }
}

/// Calls `visit` at each point of `shape`, in row-major order, with its element in two layouts.
pub(super) fn walk(shape: &[usize], a: &Layout, b: &Layout, mut visit: impl FnMut(usize, usize)) {
    fn nest(axes: &[[usize; 3]], mut a: usize, mut b: usize, visit: &mut impl FnMut(usize, usize)) {
        let [[len, a_stride, b_stride], ref inner @ ..] = *axes else { return visit(a, b) };
        for _ in 0..len {
            if inner.is_empty() {
                visit(a, b)
            } else {
                nest(inner, a, b, visit)
            }
            (a, b) = (a.wrapping_add(a_stride), b.wrapping_add(b_stride));
        }
    }
    if shape.contains(&0) {
        return;
    }
    let axes = (0..shape.len()).map(|axis| [shape[axis], a.strides[axis], b.strides[axis]]);
    let axes: Vec<_> = axes.filter(|&[len, ..]| len > 1).collect();
    nest(&axes, a.start, b.start, &mut visit);
}

/// Calls `visit` with the first element and the stride of each line along an axis.
pub(super) fn lines(shape: &[usize], axis: usize, mut visit: impl FnMut(usize, usize)) {
    let layout = Layout::row_major(shape);
    let mut others = shape.to_vec();
    others[axis] = 1;
    walk(&others, &layout, &layout, |first, _| visit(first, layout.strides[axis]));
}
