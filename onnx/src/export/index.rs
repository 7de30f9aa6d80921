//! Gathers, scatters and suppression.

use tenfuse_ir::BinaryOp::{Add, Mul, Sub};
use tenfuse_ir::graph::{Lookup, Span};
use tenfuse_ir::{
    Builder, CompareOp, DType, Op, ReduceOp, Result, Scalar, Size, TensorType, Value,
};
use tenfuse_ops::along_axis;
use tenfuse_ops::index::Places;

use super::net::{Attribute, Id};
use super::reduce::{keeping_nan, nan_marks};
use super::scope::Scope;

/// The one axis that is indexed, if each other follows the same axis of the indices.
fn single_axis(lookups: &[Lookup], rank: usize) -> Option<usize> {
    (0..rank).find(|&axis| *lookups == along_axis(axis, rank))
}

impl Scope<'_> {
    pub fn gather(&mut self, lookups: &[Lookup], data: Value, indices: &[Value]) -> Result<Id> {
        let (rank, x) = (self.b[indices[0]].ty.rank(), self.full(data));
        let leading =
            (0..lookups.len()).take_while(|&at| self.is_whole(lookups, data, indices, [at, at]));
        let (first, last) = (leading.count(), self.whole_at_end(lookups, data, indices));
        if first + last + 1 == lookups.len() && first + last <= rank {
            let picks = self.within(indices[0], first..rank - last)?;
            return Ok(self.n.op_with(
                "Gather",
                &[x, self.full(picks)],
                &[("axis", Attribute::int(first))],
            ));
        }
        if let Some(axis) = single_axis(lookups, rank) {
            let operands = [x, self.full(indices[0])];
            return Ok(self.n.op_with(
                "GatherElements",
                &operands,
                &[("axis", Attribute::int(axis))],
            ));
        }
        let tuples = self.tuples(lookups, indices, last)?;
        Ok(self.n.op("GatherND", &[x, tuples]))
    }

    pub fn scatter(
        &mut self,
        lookups: &[Lookup],
        op: Option<ReduceOp>,
        [data, updates]: [Value; 2],
        indices: &[Value],
    ) -> Result<Id> {
        let (x, dtype) = (self.full(data), self.b.dtype(data));
        if self.is_empty(updates) {
            return Ok(x);
        }
        let last = self.whole_at_end(lookups, data, indices);
        // ONNX Runtime's ScatterND combines from several threads at once, so it serves only to replace.
        if op.is_none() && last > 0 {
            let tuples = self.tuples(lookups, indices, last)?;
            return Ok(self.n.op("ScatterND", &[x, tuples, self.full(updates)]));
        }
        let Some(axis) = single_axis(lookups, self.b[updates].ty.rank()) else {
            return self.spelled(|b| scatter_flat(b, lookups, op, [data, updates], indices));
        };
        let reduction = match op {
            None => "none",
            Some(ReduceOp::Sum) => "add",
            Some(ReduceOp::Prod) => "mul",
            Some(ReduceOp::Max) => "max",
            Some(_) => "min",
        };
        let (n, wide) = (&self.n, if dtype == DType::Bool { DType::U8 } else { dtype.computed() });
        let scatter = |[x, updates]: [Id; 2], reduction| {
            let attributes =
                [("axis", Attribute::int(axis)), ("reduction", Attribute::Text(reduction))];
            n.op_with("ScatterElements", &[x, self.full(indices[0]), updates], &attributes)
        };
        let both = [x, self.full(updates)];
        let result = n.cast(scatter(both.map(|x| n.cast(x, wide)), reduction), dtype);
        if dtype.is_float() && matches!(op, Some(ReduceOp::Max | ReduceOp::Min)) {
            return Ok(keeping_nan(n, result, scatter(both.map(|x| nan_marks(n, x)), "max")));
        }
        Ok(result)
    }

    /// Whether an axis of the data is taken whole, as one of the result along which no index varies.
    fn is_whole(
        &self,
        lookups: &[Lookup],
        data: Value,
        indices: &[Value],
        [from, to]: [usize; 2],
    ) -> bool {
        lookups[from] == Lookup::Along(to)
            && lookups.iter().filter(|&&lookup| lookup == lookups[from]).count() == 1
            && self.b.shape(data)[from] == self.b.shape(indices[0])[to]
            && indices.iter().all(|&x| self.b.shape(self.unbroadcast(x))[to] == 1)
    }

    /// How many of the data's last axes are the result's last axes, whole.
    fn whole_at_end(&self, lookups: &[Lookup], data: Value, indices: &[Value]) -> usize {
        let pairs = (0..lookups.len()).rev().zip((0..self.b[indices[0]].ty.rank()).rev());
        pairs.take_while(|&(from, to)| self.is_whole(lookups, data, indices, [from, to])).count()
    }

    /// A value with only these axes. It is a broadcast along the others.
    pub fn within(&mut self, value: Value, axes: std::ops::Range<usize>) -> Result<Value> {
        let (source, shape) = (self.unbroadcast(value), self.b.shape(value)[axes.clone()].to_vec());
        let own = self.b.shape(source)[axes].to_vec();
        let source = self.b.reshape(source, &own)?;
        self.b.broadcast_to(source, &shape)
    }

    /// The index tuples of GatherND and ScatterND, for all but the `last` axes.
    fn tuples(&mut self, lookups: &[Lookup], indices: &[Value], last: usize) -> Result<Id> {
        let rank = self.b[indices[0]].ty.rank() - last;
        let indices: Vec<Value> =
            indices.iter().map(|&x| self.within(x, 0..rank)).collect::<Result<_>>()?;
        self.spelled(|b| {
            let column = [b.shape(indices[0]), &[Size::ONE]].concat();
            let each = coordinates(b, &lookups[..lookups.len() - last], &indices)?;
            let columns: Vec<Value> =
                each.into_iter().map(|x| b.reshape(x, &column)).collect::<Result<_>>()?;
            b.concat(&columns, rank)
        })
    }

    /// NonMaxSuppression lists `(sample, class, box)` for each box that it keeps, class by class.
    pub fn suppress(&mut self, inputs: &[Value]) -> Result<Id> {
        let mut operands = Vec::from_iter(inputs.iter().map(|&input| self.full(input)));
        for limit in &mut operands[2..] {
            *limit = self.reshaped(*limit, &[], &[Size::ONE])?;
        }
        let listed = self.n.node("NonMaxSuppression", &operands, &[], &[DType::I64])[0];
        let (symbol, shape) = (self.b.fresh_symbol(), self.b.shape(inputs[1]).to_vec());
        let count = Size::symbol(&symbol);
        let ty = TensorType::new(DType::I64, [count.clone(), 3.into()]);
        let list = self.b.input(&format!("tenfuse.kept.{symbol}"), ty, None)?;
        self.adopt(list, listed);
        self.spelled(|b| {
            let mut column = |at: usize| {
                let column = b.slice(list, 1, Span::new(at, 1))?;
                b.reshape(column, std::slice::from_ref(&count))
            };
            let (sample, class, kept) = (column(0)?, column(1)?, column(2)?);
            let (row, at) = (step(b, sample, &shape[1], class)?, b.add(Op::Iota(count), &[])?);
            let firsts = b.full(&[&shape[0] * &shape[1]], ReduceOp::Min.identity(DType::I64))?;
            let firsts = Places::flat(row).scatter(b, [firsts, at], Some(ReduceOp::Min))?;
            let first = b.take(firsts, row, 0)?;
            let place = b.binary(Sub, at, first)?;
            let place = step(b, row, &shape[2], place)?;
            let none = b.full(&[shape.iter().product()], Scalar::from_int(DType::I64, -1))?;
            let flat = Places::flat(place).scatter(b, [none, kept], None)?;
            b.reshape(flat, &shape)
        })
    }
}

/// The position along each axis of the data.
fn coordinates(b: &mut Builder, lookups: &[Lookup], indices: &[Value]) -> Result<Vec<Value>> {
    let (shape, mut given) = (b.shape(indices[0]).to_vec(), indices.iter());
    let each = lookups.iter().map(|lookup| match *lookup {
        Lookup::Along(axis) => b.positions(&shape, axis),
        _ => Ok(*given.next().expect("each indexed axis has its indices")),
    });
    each.collect()
}

/// `outer * size + inner`.
fn step(b: &mut Builder, outer: Value, size: &Size, inner: Value) -> Result<Value> {
    let size = b.size_value(size, DType::I64)?;
    let start = b.binary(Mul, outer, size)?;
    b.binary(Add, start, inner)
}

/// A scatter at row-major positions.
fn scatter_flat(
    b: &mut Builder,
    lookups: &[Lookup],
    op: Option<ReduceOp>,
    [data, updates]: [Value; 2],
    indices: &[Value],
) -> Result<Value> {
    let (shape, zero) = (b.shape(data).to_vec(), b.number(indices[0], 0.0));
    let mut address = zero;
    for ((mut at, size), lookup) in
        coordinates(b, lookups, indices)?.into_iter().zip(&shape).zip(lookups)
    {
        if *lookup == Lookup::Indexed {
            let from_end = b.compare(CompareOp::Lt, at, zero)?;
            let from_end = b.cast(from_end, DType::I64)?;
            at = step(b, from_end, size, at)?;
        }
        address = step(b, address, size, at)?;
    }
    let [address, data, updates] =
        [address, data, updates].map(|x| b.reshape(x, &[b[x].ty.count()]));
    let flat = Places::flat(address?).scatter(b, [data?, updates?], op)?;
    b.reshape(flat, &shape)
}
