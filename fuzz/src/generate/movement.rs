//! Views, joins and lookups.

use tenfuse_ir::graph::{Lookup, Span, WindowSpec};
use tenfuse_ir::{BinaryOp, Condition, DType, Op, ReduceOp, Result, Size, Value};

use super::Generator;
use crate::data::N_OR_1;

impl Generator {
    pub(super) fn stepped(
        &mut self,
        x: Value,
        axis: usize,
        start: Size,
        step: i64,
        len: Size,
    ) -> Result<Value> {
        self.b.slice(x, axis, Span::new(start, len).step_by(step))
    }

    pub(super) fn window(&mut self, x: Value, axis: usize) -> Result<Value> {
        let size = self.rng.pick(&[1, 2, 2, 3, 3]).into();
        let (stride, dilation) = (self.rng.pick(&[1, 1, 2, 2, 3]), self.rng.pick(&[1, 1, 1, 2]));
        self.b.add(Op::Window(WindowSpec::new(axis, size, stride, dilation)), &[x])
    }

    pub(super) fn view(&mut self, x: Value) -> Result<Value> {
        let mut shape = self.shape(x);
        let choice = self.rng.below(16);
        if shape.is_empty() || choice < 2 {
            let axis = self.rng.below(shape.len() + 1);
            shape.insert(axis, Size::ONE);
            let wider = self.b.reshape(x, &shape)?;
            shape[axis] = self.rng.pick(&[Size::ONE, 2.into(), 3.into(), "m".into()]);
            return self.b.broadcast_to(wider, &shape);
        }
        let axis = self.axis(x)?;
        let size = shape[axis].clone();
        match choice {
            2..6 => {
                let order = self.rng.order(shape.len());
                self.b.permute(x, &order)
            }
            6 | 7 if axis > 0 => {
                shape[axis - 1] = shape.remove(axis) * &shape[axis - 1];
                self.b.reshape(x, &shape)
            }
            6..10 => {
                let factors =
                    [2.into(), 3.into(), 4.into(), 8.into(), "n".into(), "m".into(), Size::ONE];
                let splits = factors.iter().filter_map(|f| Some([size.exact_div(f)?, f.clone()]));
                let mut split = self.rng.pick(&splits.collect::<Vec<_>>());
                split.rotate_left(self.rng.below(2));
                shape.splice(axis..=axis, split);
                self.b.reshape(x, &shape)
            }
            // The same sizes in another order share no axis with the old shape.
            10 => {
                let order = self.rng.order(shape.len());
                self.b
                    .reshape(x, &order.iter().map(|&axis| shape[axis].clone()).collect::<Vec<_>>())
            }
            11 => self.window(x, axis),
            _ => {
                let (half, rest) = (size.floor_div(2), (&size - 1).maximum(0));
                let (start, step, len) = match self.rng.below(9) {
                    0 => (&size - 1, -1, size),
                    1 => (&size - 1, -2, size.ceil_div(2)),
                    2 => (Size::ZERO, 2, size.ceil_div(2)),
                    3 => (Size::ONE, 3, rest.ceil_div(3)),
                    4 => (Size::ZERO, 1, size.minimum(3)),
                    5 => (half.clone(), 1, size - half),
                    6 => (rest, 1, size.minimum(1)),
                    7 => (Size::ZERO, 1, size.minimum(Size::symbol("m"))),
                    _ => (Size::ONE, 1, rest),
                };
                self.stepped(x, axis, start, step, len)
            }
        }
    }

    pub(super) fn padded(&mut self, x: Value, axes: &[usize], fill: Value) -> Result<Value> {
        let mut padding = vec![(Size::ZERO, Size::ZERO); self.b.shape(x).len()];
        for &axis in axes {
            let mut amount = || match self.rng.below(12) {
                0 => Size::symbol("m").minimum(4),
                _ => self.rng.below(3).into(),
            };
            padding[axis] = (amount(), amount());
        }
        self.b.add(Op::Pad(padding), &[x, fill])
    }

    pub(super) fn pad(&mut self, x: Value) -> Result<Value> {
        let (axes, dtype) = (self.axes(x)?, self.b.dtype(x));
        let fill = if self.rng.chance(4) { self.fresh(dtype, &[])? } else { self.notable(dtype) };
        self.padded(x, &axes, fill)
    }

    /// An input that comes first makes an append, like that of a key/value cache.
    pub(super) fn concat(&mut self, x: Value) -> Result<Value> {
        let (axis, mut shape, mut parts) = (self.axis(x)?, self.shape(x), vec![x]);
        for _ in 0..self.rng.pick(&[1, 1, 1, 2, 2, 5]) {
            shape[axis] = self.size();
            let part = match self.rng.chance(2) {
                true => self.partner(x)?,
                false => self.fresh(self.b.dtype(x), &shape)?,
            };
            parts.insert(self.rng.below(parts.len() + 1), part);
        }
        self.b.concat(&parts, axis)
    }

    /// Indices of either sign that are in range for an axis, but for a rare mistake.
    fn indices(&mut self, shape: &[Size], extent: &Size) -> Result<Value> {
        let dtype = self.rng.pick(&[DType::I64, DType::I64, DType::I32, DType::I8]);
        let raw = self.fresh(dtype, shape)?;
        let (raw, extent) = (self.b.cast(raw, DType::I64)?, self.b.size_value(extent, DType::I64)?);
        if self.slips() { Ok(raw) } else { self.b.binary(BinaryOp::Rem, raw, extent) }
    }

    /// The lookups and indices for a gather or a scatter along some axes of `x`.
    fn lookups(&mut self, x: Value, axes: &[usize]) -> Result<(Vec<Lookup>, Vec<Value>)> {
        let (data, mut shape) = (self.shape(x), self.shape(x));
        axes.iter().for_each(|&axis| shape[axis] = self.size());
        let indices = axes.iter().map(|&axis| self.indices(&shape, &data[axis]));
        Ok((indexed(data.len(), axes), indices.collect::<Result<_>>()?))
    }

    pub(super) fn gather(&mut self, x: Value) -> Result<Value> {
        let axes = self.axes(x)?;
        if self.rng.chance(2) {
            let picks: Vec<Size> = (0..self.rng.below(3)).map(|_| self.size()).collect();
            let indices = self.indices(&picks, &self.shape(x)[axes[0]])?;
            return self.b.take(x, indices, axes[0]);
        }
        let (lookups, indices) = self.lookups(x, &axes)?;
        self.b.add(Op::Gather(lookups), &[&[x], &indices[..]].concat())
    }

    pub(super) fn scatter(&mut self, x: Value) -> Result<Value> {
        let (axes, dtype) = (self.axes(x)?, self.b.dtype(x));
        let mut ops = vec![None, Some(ReduceOp::Sum), Some(ReduceOp::Max), Some(ReduceOp::Min)];
        ops.extend((!dtype.is_float()).then_some(Some(ReduceOp::Prod)));
        let op = self.rng.pick(&ops);
        let (lookups, indices) = match op {
            Some(_) => self.lookups(x, &axes)?,
            // Which of two replacements of one element wins is left open, so these are distinct.
            None => {
                let (shape, axis) = (self.shape(x), axes[0]);
                let keys = self.fresh(DType::I8, &shape)?;
                let order = self.b.add(Op::Argsort { axis, descending: false }, &[keys])?;
                let some = self.b.slice(order, axis, Span::new(0, shape[axis].ceil_div(2)))?;
                (indexed(shape.len(), &[axis]), vec![some])
            }
        };
        let other = self.fresh(dtype, &self.shape(indices[0]))?;
        let updates = if self.rng.chance(2) { other } else { self.partner(other)? };
        self.b.add(Op::Scatter(lookups, op), &[&[x, updates], &indices[..]].concat())
    }

    /// Adds a slice of a table, or something whose size may be 1. Either leaves a guard from which
    /// a pass concludes that two sizes are equal.
    pub(super) fn table_slice(&mut self, x: Value) -> Result<Value> {
        let (axis, mut shape) = (self.axis(x)?, self.shape(x));
        let (size, limit) = (shape[axis].clone(), self.rng.pick(&[1, 2, 5, 9, 40]));
        let other = if self.rng.chance(3) {
            shape[axis] = if self.rng.chance(4) { "m" } else { N_OR_1 }.into();
            self.fresh(self.b.dtype(x), &shape)?
        } else {
            shape[axis] = limit.into();
            let table = self.fresh(self.b.dtype(x), &shape)?;
            let taken = size.minimum(limit);
            if self.slips_plausibly() {
                self.b.require(Condition::at_most(&size, limit + 1), "the input is too long")?;
            }
            self.b.slice(table, axis, Span::new(0, taken))?
        };
        if self.rng.chance(4) { Ok(other) } else { self.b.binary(BinaryOp::Max, x, other) }
    }
}

fn indexed(rank: usize, axes: &[usize]) -> Vec<Lookup> {
    let lookup = |axis| if axes.contains(&axis) { Lookup::Indexed } else { Lookup::Along(axis) };
    (0..rank).map(lookup).collect()
}
