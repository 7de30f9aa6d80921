//! Indices, the expressions that are made of them, and values that have an axis for each.

use tenfuse_ir::Atom;

use crate::prelude::*;

/// The extent of each index. An index is known by its place here, and in a [`Size`] it is the axis
/// with that number.
#[derive(Clone, Default)]
pub(super) struct Indices(Vec<Size>);

impl Indices {
    pub fn add(&mut self, extent: Size) -> usize {
        self.0.push(extent);
        self.0.len() - 1
    }

    pub fn extent(&self, index: usize) -> &Size {
        &self.0[index]
    }

    pub fn extents(&self, indices: &[usize]) -> Vec<Size> {
        indices.iter().map(|&index| self.0[index].clone()).collect()
    }

    /// An index as an expression.
    pub fn size(&self, index: usize) -> Size {
        Size::axis(index as u32, self.0[index].clone())
    }

    /// The least and the greatest value of an affine expression, given that no extent is 0.
    pub fn range(&self, size: &Size) -> Option<[Size; 2]> {
        let [mut low, mut high] = [size.at_start(), size.at_start()];
        for (index, factor) in factors(size)? {
            let last = &self.0[index] - 1;
            low = low + factor.minimum(0) * &last;
            high = high + factor.maximum(0) * &last;
        }
        Some([low, high])
    }

    /// Whether an expression is provably not negative, whatever the indices are.
    pub fn holds(&self, size: &Size) -> bool {
        self.range(size).is_some_and(|[low, _]| low.is_nonnegative())
    }
}

/// The indices in an expression, in order, each with its factor. There are none unless it is affine.
pub(super) fn factors(size: &Size) -> Option<Vec<(usize, Size)>> {
    let mut used = Vec::new();
    size.visit(&mut |atom| {
        if let Atom::Axis { index, .. } = atom {
            used.push(*index as usize);
        }
    });
    union([&used[..]]).into_iter().map(|at| Some((at, size.stride(at as u32)?))).collect()
}

/// The indices that any of the lists has, in order.
pub(super) fn union<'a>(lists: impl IntoIterator<Item = &'a [usize]>) -> Vec<usize> {
    let mut all = lists.into_iter().collect::<Vec<_>>().concat();
    all.sort_unstable();
    all.dedup();
    all
}

/// A value of the body for all values of some indices. It has an axis for each, and then its own.
#[derive(Clone)]
pub(super) struct Lifted {
    pub value: Value,
    pub indices: Vec<usize>,
}

impl Lifted {
    /// A value that depends on no index.
    pub fn fixed(value: Value) -> Self {
        Self { value, indices: Vec::new() }
    }

    /// The shape that it has in the body.
    pub fn own_shape(&self, b: &Builder) -> Vec<Size> {
        b.shape(self.value)[self.indices.len()..].to_vec()
    }

    /// The value with an axis for each of the `wanted` indices, among which are its own.
    pub fn aligned(&self, b: &mut Builder, all: &Indices, wanted: &[usize]) -> Result {
        let axes = wanted.iter().map(|index| self.indices.iter().position(|own| own == index));
        let (shape, own) = (b.shape(self.value).to_vec(), self.own_shape(b));
        let order: Vec<usize> =
            axes.clone().flatten().chain(self.indices.len()..shape.len()).collect();
        let sizes = axes.map(|axis| axis.map_or(Size::ONE, |axis| shape[axis].clone()));
        let x = b.permute(self.value, &order)?;
        let x = b.reshape(x, &sizes.chain(own.clone()).collect::<Vec<_>>())?;
        b.broadcast_to(x, &[all.extents(wanted), own].concat())
    }
}
