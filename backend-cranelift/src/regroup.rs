//! Reordering and merging the axes of a kernel.

use tenfuse_ir::kernel::{Axis, Kernel};
use tenfuse_ir::{Atom, Size};

/// Makes each group of axes, listed outermost first, into one axis of the same kind as the first.
/// An empty group becomes a parallel axis of extent 1. The anchor, which fixes the axes, is left
/// out.
///
/// ```text
/// for i0 < 5, i1 < 3: b1[3*i0 + i1] = b0[i1]   with [[0, 1]]   for i0 < 15: b1[i0] = b0[i0 % 3]
/// ```
pub fn regroup(kernel: &Kernel, groups: &[Vec<usize>]) -> Kernel {
    let extent = |axis: usize| &kernel.axes[axis].extent;
    let merged = |group: &Vec<usize>| {
        Axis::new(
            group.iter().map(|&axis| extent(axis)).product(),
            group.first().is_some_and(|&axis| kernel.axes[axis].reduced),
        )
    };
    let mut result = kernel.clone();
    (result.anchor, result.axes) = (None, groups.iter().map(merged).collect());
    let positions: Vec<Size> = (0..groups.len()).map(|axis| result.position(axis)).collect();
    let moving = |group: &Vec<usize>| group.iter().copied().filter(|&a| *extent(a) != 1).collect();
    let groups: Vec<Vec<usize>> = groups.iter().map(moving).collect();

    result.map_sizes(&mut |size| {
        if !size.any(&mut |atom| atom.is_position()) {
            return size.clone();
        }
        let mut old = vec![Size::ZERO; kernel.axes.len()];
        let mut divided = false;
        for (group, position) in groups.iter().zip(&positions) {
            let Some(&innermost) = group.last() else { continue };
            if group.windows(2).all(|pair| is_dense(size, pair[0], pair[1], extent(pair[1]))) {
                old[innermost] = position.clone();
                continue;
            }
            divided = true;
            let mut inner = Size::ONE;
            for &axis in group.iter().rev() {
                let quotient = position.floor_div(&inner);
                old[axis] = if axis == group[0] { quotient } else { quotient.modulo(extent(axis)) };
                inner = inner * extent(axis);
            }
        }
        let size = size.substitute(&mut |atom| match atom {
            Atom::Axis { index, .. } => Some(old[*index as usize].clone()),
            _ => None,
        });
        if divided { size.recombine() } else { size }
    });
    result
}

/// Whether one step along `outer` moves `index` as far as all `extent` steps along `inner`.
pub fn is_dense(index: &Size, outer: usize, inner: usize, extent: &Size) -> bool {
    let strides = index.stride(outer as u32).zip(index.stride(inner as u32));
    strides.is_some_and(|(outer, inner)| outer == inner * extent)
}
