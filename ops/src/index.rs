//! Gathers and scatters.

use crate::prelude::*;

/// Where a gather reads or a scatter writes.
pub struct Places {
    lookups: Vec<Lookup>,
    indices: Vec<Value>,
}

impl Places {
    /// One element along an axis for each of the `indices`, which have the rank of `x`.
    pub fn along(b: &mut Builder, x: Value, axis: usize, indices: Value) -> Result<Self> {
        let count = rank(b, x);
        let fits = rank(b, indices) == count;
        ensure!(fits, Model, "the indices must have {count} axes, as the data has");
        Ok(Self { lookups: along_axis(axis, count), indices: vec![as_indices(b, indices)?] })
    }

    /// Row-major positions in a vector.
    pub fn flat(indices: Value) -> Self {
        Self { lookups: vec![Lookup::Indexed], indices: vec![indices] }
    }

    /// Tuples of indices along the last axis of `tuples`, which shares `batch` first axes with `x`.
    pub fn tuples(b: &mut Builder, x: Value, tuples: Value, batch: usize) -> Result<Self> {
        let (data, shape) = (b.shape(x).to_vec(), b.shape(tuples).to_vec());
        let Some((width, outer)) = shape.split_last() else {
            bail!(Model, "the indices have rank 0")
        };
        let Some(width) = width.as_usize() else {
            bail!(Unsupported, "the last axis of the indices must have a fixed size")
        };
        let fits = batch <= outer.len() && width > 0 && batch + width <= data.len();
        ensure!(fits, Model, "cannot index {} with {}", b[x].ty, b[tuples].ty);
        let inner = &data[batch + width..];
        let lookups = (0..batch)
            .map(Lookup::Along)
            .chain((0..width).map(|_| Lookup::Indexed))
            .chain((0..inner.len()).map(|axis| Lookup::Along(outer.len() + axis)));

        let tuples = as_indices(b, tuples)?;
        let indices = (0..width).map(|column| {
            let column = b.slice(tuples, outer.len(), Span::new(column, 1))?;
            let column = b.reshape(column, &[outer, &vec![Size::ONE; inner.len()]].concat())?;
            b.broadcast_to(column, &[outer, inner].concat())
        });
        Ok(Self { lookups: lookups.collect(), indices: indices.collect::<Result<_>>()? })
    }

    /// Some axes of `x`, in rising order, each with its indices. Those broadcast, and their axes go to
    /// `place` among the axes that remain.
    pub fn by_axis(
        b: &mut Builder,
        x: Value,
        given: &[(usize, Value)],
        place: usize,
    ) -> Result<Self> {
        let mut picks = Vec::new();
        for &(_, each) in given {
            let own = b.shape(each).to_vec();
            picks = b.broadcast_shapes(&picks, &own)?;
        }
        let (mut kept, mut lookups) = (Vec::new(), Vec::new());
        for (at, size) in b.shape(x).iter().enumerate() {
            if given.iter().any(|(indexed, _)| *indexed == at) {
                lookups.push(Lookup::Indexed);
            } else {
                let shift = if kept.len() < place { 0 } else { picks.len() };
                lookups.push(Lookup::Along(kept.len() + shift));
                kept.push(size.clone());
            }
        }
        let shape = [&kept[..place], &picks, &kept[place..]].concat();
        let indices = given.iter().map(|&(_, each)| {
            let aligned = [b.shape(each), &vec![Size::ONE; kept.len() - place]].concat();
            let each = as_indices(b, each)?;
            let each = b.reshape(each, &aligned)?;
            b.broadcast_to(each, &shape)
        });
        Ok(Self { lookups, indices: indices.collect::<Result<_>>()? })
    }

    /// The elements of `x` that are there.
    pub fn gather(&self, b: &mut Builder, x: Value) -> Result {
        b.add(Op::Gather(self.lookups.clone()), &[&[x], &self.indices[..]].concat())
    }

    /// A copy of `x` in which the updates replace what is there, or are combined with it.
    pub fn scatter(
        &self,
        b: &mut Builder,
        [x, updates]: [Value; 2],
        op: Option<ReduceOp>,
    ) -> Result {
        let shape = b.shape(self.indices[0]).to_vec();
        let updates = b.conform(updates, &shape, "the updates do not match the indices")?;
        let op = op.map(|op| match (op, b.dtype(x)) {
            (ReduceOp::Sum, DType::Bool) => ReduceOp::Max,
            (ReduceOp::Prod, DType::Bool) => ReduceOp::Min,
            _ => op,
        });
        b.add(Op::Scatter(self.lookups.clone(), op), &[&[x, updates], &self.indices[..]].concat())
    }

    /// A copy of `x` in which what is there is replaced by the identity of `op`.
    pub fn clear(&self, b: &mut Builder, x: Value, op: ReduceOp) -> Result {
        let shape = b.shape(self.indices[0]).to_vec();
        let identities = b.full(&shape, op.identity(b.dtype(x)))?;
        self.scatter(b, [x, identities], None)
    }

    /// The mean of each element's updates, and if `with_own` of the element too. Integers round down.
    /// Every term is divided before the sum, which therefore cannot overflow.
    pub fn scatter_mean(&self, b: &mut Builder, mut terms: [Value; 2], with_own: bool) -> Result {
        let dtype = b.dtype(terms[0]);
        let fits = dtype != DType::Bool && b.dtype(terms[1]) == dtype;
        ensure!(fits, Model, "cannot average these types");
        let wide = match dtype {
            _ if dtype.is_float() => dtype.computed(),
            _ if dtype.is_signed() => DType::I64,
            _ => DType::U64,
        };
        let sum = |b: &mut Builder, [x, updates]: [Result; 2]| {
            self.scatter(b, [x?, updates?], Some(ReduceOp::Sum))
        };
        let shapes = terms.map(|x| b.shape(x).to_vec());
        let mut ones = shapes.map(|shape| b.full(&shape, Scalar::from_int(DType::I64, 1)));
        if !with_own {
            terms[0] = self.clear(b, terms[0], ReduceOp::Sum)?;
            ones[0] = self.clear(b, ones[0].clone()?, ReduceOp::Sum);
        }
        let counts = sum(b, ones)?;
        let counts = b.cast(counts, wide)?;
        let pairs = [[terms[0], counts], [terms[1], self.gather(b, counts)?]];
        let quotients = pairs.map(|pair| formula(b, pair, |[x, count]| x.cast(wide) / count));
        let mut mean = sum(b, quotients)?;
        if dtype.is_integer() {
            let rests = pairs.map(|pair| formula(b, pair, |[x, count]| x.cast(wide) % count));
            let rest = sum(b, rests)?;
            mean = formula(b, [mean, rest, counts], |[mean, rest, count]| {
                mean + rest / count - (rest % count).below(0.0).cast(wide)
            })?;
        }
        b.cast(mean, dtype)
    }
}

/// The rows of a table that the indices name. That at `padding` gets no gradient.
pub fn embedding(b: &mut Builder, table: Value, indices: Value, padding: Option<Size>) -> Result {
    let rows = b.take(table, indices, 0)?;
    let Some(padding) = padding else { return Ok(rows) };
    let column = with_axis(b, indices, rank(b, indices))?;
    let fixed = b.composite(Composite::StopGradient, &[rows])?;
    formula(b, [rows, column], |[rows, at]| {
        rows.unless(at.cast(DType::I64).equals(&padding), fixed)
    })
}

/// Reverses the first `lengths` steps of each sample. The axes are those of the samples and of time.
pub fn reverse_within(
    b: &mut Builder,
    x: Value,
    lengths: Value,
    [batch, time]: [usize; 2],
) -> Result {
    let (shape, lengths) = (b.shape(x).to_vec(), as_indices(b, lengths)?);
    let lengths =
        b.conform(lengths, &shape[batch..=batch], "there is not one length per sample")?;
    let (lengths, times) = (b.along(lengths, batch, shape.len())?, b.positions(&shape, time)?);
    let sources = formula(b, [times, lengths], |[t, end]| t.unless(t.below(end), end - 1.0 - t))?;
    Places::along(b, x, time, sources)?.gather(b, x)
}
