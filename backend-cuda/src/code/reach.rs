//! Whether 32 bits are enough for a kernel's indices.
//!
//! They take half the registers, and a division takes a fraction of the instructions. But a new shape
//! must compile nothing, and every function costs compile time. So of a kernel's functions the last,
//! which can serve any launch, has 64-bit indices unless the sizes are constants. The others have 32,
//! and the planner passes over them when the sizes of a launch are too large.

use tenfuse_ir::kernel::{Anchor, Kernel, Operand};
use tenfuse_ir::{Atom, Size};

/// The largest number that may appear in an index. Threads run past the end of an axis before they
/// find that they have nothing to do, so half of the range is left for that.
const LIMIT: u64 = 1 << 30;
/// More than a tile or packing rounds the depth of a contraction up by.
const OVERRUN: i64 = 1 << 10;

/// The expressions that bound every index of a kernel.
pub(crate) struct Reach {
    sizes: Vec<Size>,
    params: usize,
}

impl Reach {
    pub fn of(kernel: &Kernel) -> Self {
        let extents = Vec::from_iter(kernel.axes.iter().map(|axis| axis.extent.clone()));
        let mut sizes = vec![extents.iter().product()];
        kernel.clone().map_sizes(&mut |size| {
            sizes.push(size.clone());
            size.clone()
        });
        sizes.extend(kernel.anchor.iter().flat_map(|anchor| of_anchor(anchor, &extents)));
        sizes.sort();
        sizes.dedup();
        Self { sizes, params: kernel.params }
    }

    /// Adds a size that a function counts up to.
    pub fn include(&mut self, size: Size) {
        self.sizes.push(size);
    }

    /// Whether 32 bits are enough at these size arguments.
    pub fn allows(&self, params: &[i64]) -> bool {
        self.sizes.iter().all(|size| magnitude(size, params).is_some())
    }

    /// Whether they are at every launch.
    pub fn is_always_short(&self) -> bool {
        self.params == 0 && self.allows(&[])
    }

    /// Whether they are at any launch. No bound falls as an argument grows.
    pub fn may_be_short(&self) -> bool {
        self.allows(&vec![0; self.params])
    }

    /// Whether a function has 32-bit indices, given whether it is the one that serves any launch.
    pub fn is_short(&self, is_general: bool) -> bool {
        if is_general { self.is_always_short() } else { self.may_be_short() }
    }
}

/// The indices of an anchor's operands, and what its functions compute on the way to them.
fn of_anchor(anchor: &Anchor, extents: &[Size]) -> Vec<Size> {
    let Some((batch, [rows, columns])) = extents.split_last_chunk() else { return Vec::new() };
    let index = |operand: &Operand, batch: &[Size], rest: &[&Size]| {
        let extents = batch.iter().chain(rest.iter().copied());
        let steps = extents.zip(&operand.strides).zip(0..);
        steps.fold(operand.offset.clone(), |sum, ((extent, stride), axis)| {
            sum + stride * Size::axis(axis, extent.clone())
        })
    };
    match anchor {
        Anchor::MatMul(matmul) => {
            let depth = &matmul.depth;
            // Packed weights and rounded rows are dense, whatever the operands' strides.
            let mut sizes = vec![rows * (depth + OVERRUN), columns * (depth + OVERRUN)];
            for (at, operand) in matmul.operands().enumerate() {
                let is_left =
                    at == 0 || at == 2 && matmul.coding.iter().all(|it| it.blocks().is_none());
                sizes.push(index(
                    operand,
                    batch,
                    &if is_left { [rows, depth] } else { [depth, columns] },
                ));
            }
            sizes
        }
        Anchor::Conv(conv) => {
            let ([height, width], [down, across]) = (&conv.image, &conv.window);
            let channels = &conv.channels.floor_div(conv.groups);
            let mut sizes = vec![columns * (channels * down * across + OVERRUN)];
            sizes.push(index(&conv.input, &extents[..1], &[height, width, &conv.channels]));
            let filter = [columns, channels, down, across];
            sizes.extend(conv.operands().skip(1).map(|operand| index(operand, &[], &filter)));
            for axis in 0..2 {
                sizes.push(&extents[1 + axis] * conv.strides[axis] + &conv.padding[axis]);
                sizes.push((&conv.window[axis] + OVERRUN) * (2 * conv.dilations[axis]));
            }
            sizes
        }
        Anchor::Attention(it) => {
            let (keys, depth) = (&it.keys, &it.depth);
            let three = [
                (&it.query, [rows, depth]),
                (&it.key, [keys, depth]),
                (&it.value, [keys, columns]),
            ];
            let all = three.into_iter().chain(it.mask.iter().map(|mask| (mask, [rows, keys])));
            all.map(|(operand, matrix)| index(operand, batch, &matrix)).collect()
        }
        // Nothing is known of what its functions compute.
        _ => vec![i64::MAX.into()],
    }
}

/// A bound on the magnitude of a size, if neither it nor any step on the way passes the limit. A
/// factor counts as at least 1, since a product may grow large before it meets a 0.
fn magnitude(size: &Size, params: &[i64]) -> Option<u64> {
    let within = |bound: u64| (bound <= LIMIT).then_some(bound);
    size.terms().iter().try_fold(within(size.offset().unsigned_abs())?, |sum, term| {
        let mut product = within(term.coefficient.unsigned_abs())?;
        for atom in &term.factors {
            product = within(product * of_atom(atom, params)?.max(1))?;
        }
        within(sum + product)
    })
}

fn of_atom(atom: &Atom, params: &[i64]) -> Option<u64> {
    let of = |size| magnitude(size, params);
    match atom {
        Atom::Param { index, .. } => Some(params[*index as usize].unsigned_abs().min(LIMIT + 1)),
        Atom::Axis { extent, .. } | Atom::Checked { extent, .. } => of(extent),
        Atom::Div(a, b) => {
            of(b).and(of(a)).map(|a| a / b.as_usize().unwrap_or(1).max(1) as u64 + 1)
        }
        // The remainder is the dividend less a multiple of the divisor.
        Atom::Mod(a, b) => of(b).filter(|b| of(a).is_some_and(|a| a + b <= LIMIT)),
        Atom::Min(a, b) | Atom::Max(a, b) => Some(of(a)?.max(of(b)?)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use tenfuse_ir::kernel::{Axis, MatMul};

    use super::*;

    fn param(index: u32) -> Size {
        Atom::Param { index, signed: false }.into()
    }

    #[test]
    fn every_step_of_an_index_must_fit() {
        let fits = |size: Size, params: [i64; 3]| magnitude(&size, &params).is_some();
        let (a, b, c) = (param(0), param(1), param(2));
        assert!(fits(&a * &b + &c, [1 << 15, 1 << 14, 9]));
        assert!(!fits(&a * &b, [1 << 16, 1 << 16, 0]));
        assert!(!fits(&a * &b * &c, [1 << 16, 1 << 16, 0]));
        assert!(!fits(&a * &b - &c, [1 << 16, 1 << 16, 1 << 32]));
        assert!(!fits((&a * &b + 1).modulo(&c), [1 << 16, 1 << 16, 7]));
        assert!(!fits((&a * &b + 1).floor_div(1 << 20), [1 << 16, 1 << 16, 0]));
        assert!(!fits(a, [i64::MIN, 0, 0]));
    }

    #[test]
    fn the_strides_of_an_operand_count() {
        let mut kernel = Kernel::over(vec![Axis::new(8.into(), false); 2]);
        let operand = |buffer, pitch| Operand::new(buffer, Size::ZERO, vec![pitch, Size::ONE]);
        let matmul = MatMul::new(operand(0, param(0)), operand(1, param(1)), 64.into(), None);
        (kernel.anchor, kernel.params) = (Some(Anchor::MatMul(matmul)), 2);
        let reach = Reach::of(&kernel);
        assert!(reach.allows(&[1 << 26, 1 << 23]) && !reach.is_always_short());
        assert!(!reach.allows(&[1 << 28, 8]) && !reach.allows(&[64, 1 << 26]));
    }
}
