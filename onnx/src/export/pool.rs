//! Reductions of windows, as pools.

use tenfuse_ir::{BinaryOp, Composite, DType, Op, ReduceOp, Result, Size, Value};

use super::net::{Attribute, Id};
use super::scope::Scope;
use super::views::edges;

pub(super) struct Pool {
    x: Value,
    op: ReduceOp,
    /// The shape without the axes that run within a window.
    pub shape: Vec<Size>,
    count: usize,
    attributes: Vec<(&'static str, Attribute)>,
}

impl Scope<'_> {
    /// The pool that a value is, if it sums or takes the maximum of a window along each image axis.
    pub fn pool(&self, value: Value) -> Option<Pool> {
        let (op, axes) = match (&self.b[value].op, self.b.dtype(value)) {
            (Op::Reduce(ReduceOp::Sum, axes), DType::F32) => (ReduceOp::Sum, axes),
            (Op::Reduce(ReduceOp::Max, axes) | Op::Composite(Composite::FirstMax(axes)), dtype)
                if dtype.is_float() || matches!(dtype, DType::I8 | DType::U8) =>
            {
                (ReduceOp::Max, axes)
            }
            _ => return None,
        };
        let (rank, mut x) = (axes.len() + 2, self.b[value].inputs[0]);
        if !(3..=5).contains(&rank) || !axes.iter().copied().eq(rank..self.b[x].ty.rank()) {
            return None;
        }
        let (mut window, mut strides, mut dilations) = (Vec::new(), Vec::new(), Vec::new());
        for axis in (2..rank).rev() {
            let Op::Window(spec) = &self.b[x].op else { return None };
            window.insert(0, spec.size.as_usize().filter(|_| spec.axis == axis)?);
            strides.insert(0, spec.stride);
            dilations.insert(0, spec.dilation);
            x = self.b[x].inputs[0];
        }
        let mut attributes = vec![
            ("kernel_shape", Attribute::ints(&window)),
            ("strides", Attribute::ints(&strides)),
        ];
        let is_dilated = dilations.iter().any(|&dilation| dilation > 1);
        attributes.extend(is_dilated.then(|| ("dilations", Attribute::ints(&dilations))));
        if let Some(pads) = self.pool_padding(x, op, &window).filter(|_| !is_dilated) {
            attributes.push(("pads", Attribute::ints(&pads)));
            x = self.b[x].inputs[0];
        }
        attributes
            .extend((op == ReduceOp::Sum).then_some(("count_include_pad", Attribute::Int(1))));
        let (shape, count) = (self.b.shape(value)[..rank].to_vec(), window.iter().product());
        Some(Pool { x, op, shape, count, attributes })
    }

    /// The padding of `x`, if a pool can make it. No window may lie wholly within that.
    fn pool_padding(&self, x: Value, op: ReduceOp, window: &[usize]) -> Option<Vec<usize>> {
        let node = &self.b[x];
        let Op::Pad(padding) = &node.op else { return None };
        let fits = self.b.splat(node.inputs[1])? == op.identity(node.ty.dtype)
            && edges(&padding[..2]).iter().all(|size| *size == 0)
            && !self.is_empty(node.inputs[0]);
        let pads = edges(&padding[2..]).into_iter().zip(window.iter().cycle());
        pads.map(|(pad, &size)| pad.as_usize().filter(|&pad| fits && pad < size)).collect()
    }

    pub fn pooled(&self, pool: &Pool) -> Result<Id> {
        Ok(match pool.op {
            ReduceOp::Sum => self.n.by("Mul", self.averaged(pool), pool.count as f64),
            _ => self.n.op_with("MaxPool", &[self.full(pool.x)], &pool.attributes),
        })
    }

    fn averaged(&self, pool: &Pool) -> Id {
        self.n.op_with("AveragePool", &[self.full(pool.x)], &pool.attributes)
    }

    /// The sums of windows over the number of their elements.
    pub fn average_pool(&self, value: Value) -> Option<Id> {
        let [sums, divisor] = self.binary_of(value, BinaryOp::Div)?;
        let Op::Reshape(shape) = &self.b[sums].op else { return None };
        let pool = self.pool(self.b[sums].inputs[0])?;
        let fits = pool.op == ReduceOp::Sum
            && pool.shape == *shape
            && self.size_of(divisor)? == pool.count as i64;
        fits.then(|| self.averaged(&pool))
    }
}
