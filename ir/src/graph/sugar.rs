//! Builder methods with NumPy's conventions, which spell out broadcasts and leave out no-ops.

use super::{Builder, Composite, Lookup, Op, Span, Value};
use crate::{
    Atom, BinaryOp, CompareOp, Condition, DType, ReduceOp, Result, Scalar, Size, Tensor, UnaryOp,
    ensure,
};

impl Builder {
    /// A rank-0 constant.
    pub fn scalar(&mut self, value: Scalar) -> Value {
        let tensor = Tensor::from(value);
        let ty = tensor.ty();
        self.push(Op::Constant(tensor), &[], ty)
    }

    /// A rank-0 constant of the element type that `like` has.
    pub fn number(&mut self, like: Value, value: f64) -> Value {
        self.scalar(Scalar::from_f64(self.dtype(like), value))
    }

    /// A tensor with one value throughout.
    pub fn full(&mut self, shape: &[Size], value: Scalar) -> Result<Value> {
        let value = self.scalar(value);
        self.broadcast_to(value, shape)
    }

    /// The value of a size, with rank 0.
    pub fn size_value(&mut self, size: &Size, dtype: DType) -> Result<Value> {
        if let Some(constant) = size.as_const() {
            return Ok(self.scalar(Scalar::from_int(dtype, constant.into())));
        }
        let vector = self.add(Op::Sizes(vec![size.clone()]), &[])?;
        let scalar = self.reshape(vector, &[])?;
        self.cast(scalar, dtype)
    }

    /// The i64 position along `axis`, at each point of `shape`.
    pub fn positions(&mut self, shape: &[Size], axis: usize) -> Result<Value> {
        ensure!(axis < shape.len(), Model, "{shape:?} has no axis {axis}");
        let iota = self.add(Op::Iota(shape[axis].clone()), &[])?;
        let aligned = self.along(iota, axis, shape.len())?;
        self.broadcast_to(aligned, shape)
    }

    /// Applies a function to each element.
    pub fn unary(&mut self, op: UnaryOp, x: Value) -> Result<Value> {
        self.add(Op::Unary(op), &[x])
    }

    /// Applies a function to two operands, which broadcast.
    pub fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Result<Value> {
        self.broadcasting(Op::Binary(op), &[a, b])
    }

    /// Applies a function to an operand and a number.
    pub fn binary_with(&mut self, op: BinaryOp, a: Value, b: f64) -> Result<Value> {
        let b = self.number(a, b);
        self.binary(op, a, b)
    }

    /// Compares two operands, which broadcast.
    pub fn compare(&mut self, op: CompareOp, a: Value, b: Value) -> Result<Value> {
        self.broadcasting(Op::Compare(op), &[a, b])
    }

    /// `a` where `condition` holds and `b` elsewhere. All three broadcast.
    pub fn select(&mut self, condition: Value, a: Value, b: Value) -> Result<Value> {
        self.broadcasting(Op::Select, &[condition, a, b])
    }

    /// Converts the elements.
    pub fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        if self.dtype(x) == dtype { Ok(x) } else { self.add(Op::Cast(dtype), &[x]) }
    }

    /// Adds a composite.
    pub fn composite(&mut self, composite: Composite, inputs: &[Value]) -> Result<Value> {
        self.add(Op::Composite(composite), inputs)
    }

    /// Adds a node after broadcasting its operands to one shape.
    #[doc(hidden)]
    pub fn broadcasting(&mut self, op: Op, inputs: &[Value]) -> Result<Value> {
        let mut shape = Vec::new();
        for &input in inputs {
            let own = self.shape(input).to_vec();
            shape = self.broadcast_shapes(&shape, &own)?;
        }
        let inputs = inputs.iter().map(|&input| self.broadcast_to(input, &shape));
        let inputs: Vec<Value> = inputs.collect::<Result<_>>()?;
        self.add(op, &inputs)
    }

    /// The shape that two shapes broadcast to.
    #[doc(hidden)]
    pub fn broadcast_shapes(&mut self, a: &[Size], b: &[Size]) -> Result<Vec<Size>> {
        let rank = a.len().max(b.len());
        let pairs = with_rank(a, rank).into_iter().zip(with_rank(b, rank));
        let shape: Result<_> = pairs.map(|(a, b)| self.broadcast_sizes(&a, &b)).collect();
        shape.map_err(|error| error.at(format_args!("{a:?} and {b:?}")))
    }

    fn broadcast_sizes(&mut self, a: &Size, b: &Size) -> Result<Size> {
        // `n` meets `min(n, limit)` when a table, such as position embeddings, was sliced to the
        // input's length. The two agree exactly when `n` is within the limit, so the guard says
        // that, which tells the user more than "the shapes differ".
        for (size, other) in [(a, b), (b, a)] {
            if let Some(Atom::Min(inner, limit)) = other.as_atom()
                && inner == size
                && limit.as_const().is_some_and(|limit| limit > 1)
            {
                self.require(Condition::at_most(size, limit), "the input is too long")?;
                return Ok(size.clone());
            }
        }
        let size = a.broadcast(b);
        for operand in [a, b] {
            self.require(Condition::broadcasts(operand, &size), "the shapes do not broadcast")?;
        }
        Ok(size)
    }

    /// Repeats `x` up to `shape`, aligning the last axes.
    pub fn broadcast_to(&mut self, x: Value, shape: &[Size]) -> Result<Value> {
        let from = self.shape(x);
        ensure!(from.len() <= shape.len(), Model, "cannot broadcast {from:?} to {shape:?}");
        let x = self.reshape(x, &with_rank(from, shape.len()))?;
        if self.shape(x) == shape { Ok(x) } else { self.add(Op::Broadcast(shape.into()), &[x]) }
    }

    /// The same elements under another shape.
    pub fn reshape(&mut self, x: Value, shape: &[Size]) -> Result<Value> {
        if self.shape(x) == shape { Ok(x) } else { self.add(Op::Reshape(shape.into()), &[x]) }
    }

    /// Requires that `x` has this shape, and gives it exactly these expressions for it.
    pub fn conform(&mut self, x: Value, shape: &[Size], complaint: &str) -> Result<Value> {
        let from = self.shape(x).to_vec();
        ensure!(from.len() == shape.len(), Model, "{complaint}: {from:?} is not {shape:?}");
        for (from, to) in from.iter().zip(shape) {
            self.require(Condition::equal(from, to), complaint)?;
        }
        // A slice is used, because after a reshape later passes could not tell that each axis keeps
        // its positions.
        let spans = shape.iter().map(|size| Span::new(0, size)).collect();
        if from == shape { Ok(x) } else { self.add(Op::Slice(spans), &[x]) }
    }

    /// Lays the elements of `x` along one of `rank` axes; the others have size 1.
    #[doc(hidden)]
    pub fn along(&mut self, x: Value, axis: usize, rank: usize) -> Result<Value> {
        ensure!(axis < rank, Model, "a tensor of rank {rank} has no axis {axis}");
        let mut shape = vec![Size::ONE; rank];
        shape[axis] = self[x].ty.count();
        self.reshape(x, &shape)
    }

    /// Reorders the axes.
    pub fn permute(&mut self, x: Value, order: &[usize]) -> Result<Value> {
        let same = order.iter().copied().eq(0..self[x].ty.rank());
        if same { Ok(x) } else { self.add(Op::Permute(order.into()), &[x]) }
    }

    /// Swaps the last two axes.
    pub fn transpose(&mut self, x: Value) -> Result<Value> {
        let rank = self[x].ty.rank();
        ensure!(rank >= 2, Model, "cannot transpose {}", self[x].ty);
        let mut order: Vec<usize> = (0..rank).collect();
        order.swap(rank - 2, rank - 1);
        self.permute(x, &order)
    }

    /// Takes a span of one axis.
    pub fn slice(&mut self, x: Value, axis: usize, span: Span) -> Result<Value> {
        let mut spans: Vec<Span> = self.shape(x).iter().map(|size| Span::new(0, size)).collect();
        ensure!(axis < spans.len(), Model, "{} has no axis {axis}", self[x].ty);
        if spans[axis] == span {
            return Ok(x);
        }
        spans[axis] = span;
        self.add(Op::Slice(spans), &[x])
    }

    /// Joins operands along an axis, requiring that their other sizes are equal.
    pub fn concat(&mut self, inputs: &[Value], axis: usize) -> Result<Value> {
        let rank = inputs.first().map_or(0, |&first| self[first].ty.rank());
        let fits = axis < rank && inputs.iter().all(|&input| self[input].ty.rank() == rank);
        ensure!(fits, Model, "the operands must have one rank, and an axis {axis}");
        // The simplest spelling of each size keeps later shapes provably equal.
        let simplest = |axis: usize| {
            let sizes = inputs.iter().map(|&input| &self.shape(input)[axis]);
            sizes.min_by_key(|size| size.to_string().len() * size.terms().len()).cloned()
        };
        let mut shape: Vec<Size> = (0..rank).filter_map(simplest).collect();
        let mut parts = Vec::new();
        for &input in inputs {
            shape[axis] = self.shape(input)[axis].clone();
            parts.push(self.conform(input, &shape, "the tensors to join differ in size")?);
        }
        if let [only] = parts[..] { Ok(only) } else { self.add(Op::Concat(axis), &parts) }
    }

    /// Picks slices along an axis, which the axes of the integer `indices` replace.
    pub fn take(&mut self, x: Value, indices: Value, axis: usize) -> Result<Value> {
        let (data, picks) = (self.shape(x).to_vec(), self.shape(indices).to_vec());
        let fits = axis < data.len() && self.dtype(indices).is_integer();
        ensure!(
            fits,
            Model,
            "cannot index axis {axis} of {} with {}",
            self[x].ty,
            self[indices].ty
        );
        let trailing = vec![Size::ONE; data.len() - axis - 1];
        let indices = self.cast(indices, DType::I64)?;
        let indices = self.reshape(indices, &[&picks[..], &trailing].concat())?;
        let shape = [&data[..axis], &picks, &data[axis + 1..]].concat();
        let indices = self.broadcast_to(indices, &shape)?;
        let lookups = (0..data.len()).map(|other| match other.cmp(&axis) {
            std::cmp::Ordering::Less => Lookup::Along(other),
            std::cmp::Ordering::Equal => Lookup::Indexed,
            std::cmp::Ordering::Greater => Lookup::Along(other + picks.len() - 1),
        });
        self.add(Op::Gather(lookups.collect()), &[x, indices])
    }

    /// Combines the elements along `axes`, which remain with size 1.
    pub fn reduce(&mut self, op: ReduceOp, x: Value, axes: &[usize]) -> Result<Value> {
        let mut axes = axes.to_vec();
        axes.sort_unstable();
        if axes.is_empty() { Ok(x) } else { self.add(Op::Reduce(op, axes), &[x]) }
    }

    /// The mean along `axes`, which remain with size 1. A half type is summed in f32.
    pub fn mean(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        let dtype = self.dtype(x);
        let wide = self.cast(x, dtype.computed())?;
        let sum = self.reduce(ReduceOp::Sum, wide, axes)?;
        let count: Size = axes.iter().map(|&axis| &self.shape(x)[axis]).product();
        let count = self.size_value(&count, dtype.computed())?;
        let mean = self.binary(BinaryOp::Div, sum, count)?;
        self.cast(mean, dtype)
    }

    /// The matrix product as in NumPy: batch axes broadcast, and a vector counts as a matrix.
    pub fn matmul(&mut self, a: Value, b: Value) -> Result<Value> {
        let (mut left, mut right) = (self.shape(a).to_vec(), self.shape(b).to_vec());
        ensure!(!left.is_empty() && !right.is_empty(), Model, "cannot multiply a rank-0 tensor");
        let (row_vector, column_vector) = (left.len() == 1, right.len() == 1);
        left = with_rank(&left, left.len().max(2));
        right.extend(column_vector.then_some(Size::ONE));
        let (i, j) = (left.len() - 2, right.len() - 2);
        let (a, b) = (self.reshape(a, &left)?, self.reshape(b, &right)?);
        if left[i + 1].as_const().is_some() {
            right[j] = left[i + 1].clone();
        } else {
            left[i + 1] = right[j].clone();
        }
        let complaint = "the inner sizes of the matrix product differ";
        let (a, b) = (self.conform(a, &left, complaint)?, self.conform(b, &right, complaint)?);
        let mut shape = self.broadcast_shapes(&left[..i], &right[..j])?;
        let a = self.broadcast_to(a, &[&shape[..], &left[i..]].concat())?;
        let b = self.broadcast_to(b, &[&shape[..], &right[j..]].concat())?;
        let product = self.add(Op::Dot, &[a, b])?;
        shape.extend((!row_vector).then(|| left[i].clone()));
        shape.extend((!column_vector).then(|| right[j + 1].clone()));
        self.reshape(product, &shape)
    }
}

/// `shape` with leading 1s up to `rank`, which is at least its own.
fn with_rank(shape: &[Size], rank: usize) -> Vec<Size> {
    std::iter::repeat_n(Size::ONE, rank - shape.len()).chain(shape.iter().cloned()).collect()
}
