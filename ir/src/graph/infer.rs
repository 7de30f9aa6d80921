//! The type of each primitive's result, and the conditions on sizes that it needs.

use super::{Builder, Control, ConvSpec, Lookup, Op, Span, Value, WindowSpec};
use crate::{Condition, DType, ReduceOp, Result, Size, TensorType, bail, ensure, list};

/// Strides and dilations beyond this could overflow index arithmetic.
const LARGEST_STEP: usize = 1 << 31;

impl Builder {
    pub(super) fn infer(&mut self, op: &Op, inputs: &[Value]) -> Result<TensorType> {
        let types: Vec<TensorType> = inputs.iter().map(|&input| self[input].ty.clone()).collect();
        let like = |x: &TensorType, shape: Vec<Size>| TensorType { dtype: x.dtype, shape };
        let retyped = |x: &TensorType, dtype| TensorType { dtype, shape: x.shape.clone() };
        let placeholder = TensorType { dtype: DType::Bool, shape: Vec::new() };
        if let (Op::Result(position), &[node]) = (op, inputs)
            && let Op::Control(_, results) = &self[node].op
            && let Some(ty) = results.get(*position)
        {
            return Ok(ty.clone());
        }
        let opaque = inputs.iter().any(|&input| self[input].op.is_barrier());
        ensure!(!opaque, Model, "an operand has no such value: take a result of it");
        Ok(match (op, &types[..]) {
            (Op::Measure(symbols), [x]) if *x == TensorType::new(DType::I64, [symbols.len()]) => {
                placeholder
            }
            (Op::Control(Control::CustomGradient(_), results), _)
                if !types.starts_with(results) =>
            {
                bail!(Model, "the results ({}) are not the first operands", list(results))
            }
            (Op::Control(..), _) => placeholder,
            (Op::Suppress, [boxes, scores, limits @ ..]) if scores.rank() == 3 => {
                let corners = [&scores.shape[0], &scores.shape[2], &4.into()];
                let scalars =
                    [DType::I64, DType::F32, DType::F32].map(|d| retyped(&placeholder, d));
                let fits =
                    *boxes == TensorType::new(DType::F32, corners) && scores.dtype == DType::F32;
                ensure!(fits && *limits == scalars, Model, "cannot suppress ({})", list(&types));
                retyped(scores, DType::I64)
            }
            (Op::Constant(tensor) | Op::Weight { tensor, .. }, []) => tensor.ty(),
            (Op::Sizes(sizes), []) => TensorType::new(DType::I64, [sizes.len()]),
            (Op::Iota(len), []) => TensorType::new(DType::I64, self.sizes([len])?),
            (Op::Unary(op), [x]) if op.accepts(x.dtype) => x.clone(),
            (Op::Binary(op), [a, b]) if a == b && op.accepts(a.dtype) => a.clone(),
            (Op::Compare(_), [a, b]) if a == b => retyped(a, DType::Bool),
            (Op::Select, [c, a, b]) if a == b && *c == retyped(a, DType::Bool) => a.clone(),
            (Op::Recall, [x]) => x.clone(),
            (Op::Cast(dtype), [x]) => retyped(x, *dtype),
            (Op::Reshape(shape), [x]) => {
                let result = like(x, self.sizes(shape)?);
                result.check_limits()?;
                let condition = Condition::equal(x.count(), result.count());
                self.require(condition, "reshaping changes the number of elements")?;
                result
            }
            (Op::Permute(order), [x]) => {
                let complete = order.len() == x.rank() && (0..x.rank()).all(|a| order.contains(&a));
                ensure!(complete, Model, "{order:?} is not an order of the axes of {x}");
                like(x, order.iter().map(|&axis| x.shape[axis].clone()).collect())
            }
            (Op::Broadcast(shape), [x]) if shape.len() == x.rank() => {
                for (from, to) in x.shape.iter().zip(shape) {
                    self.require(Condition::broadcasts(from, to), "the shapes do not broadcast")?;
                }
                like(x, self.sizes(shape)?)
            }
            (Op::Slice(spans), [x]) if spans.len() == x.rank() => {
                spans.iter().zip(&x.shape).try_for_each(|(span, size)| self.span(span, size))?;
                like(x, self.sizes(spans.iter().map(|span| &span.len))?)
            }
            (Op::Window(WindowSpec { axis, size, stride, dilation }), [x]) if *axis < x.rank() => {
                let mut shape = x.shape.clone();
                shape[*axis] = self.windows(&shape[*axis], size, *stride, *dilation)?;
                shape.push(size.clone());
                like(x, shape)
            }
            (Op::Pad(padding), [x, fill])
                if padding.len() == x.rank() && *fill == like(x, vec![]) =>
            {
                like(x, self.padded(&x.shape, padding)?)
            }
            (Op::Concat(axis), [first, ..]) if *axis < first.rank() => {
                let mut result = first.clone();
                for ty in &types {
                    result.shape[*axis] = ty.shape.get(*axis).cloned().unwrap_or_default();
                    ensure!(*ty == result, Model, "cannot join {first} and {ty} on axis {axis}");
                }
                result.shape[*axis] = types.iter().map(|ty| &ty.shape[*axis]).sum();
                result
            }
            (Op::Gather(lookups), [data, indices @ ..]) => self.lookup(lookups, data, indices)?,
            (Op::Scatter(lookups, op), [data, updates, indices @ ..]) => {
                let expected = self.lookup(lookups, data, indices)?;
                ensure!(*updates == expected, Model, "the updates are {updates}, not {expected}");
                op.iter().try_for_each(|&op| combines(op, data))?;
                data.clone()
            }
            (Op::Reduce(op, axes), [x]) => {
                combines(*op, x)?;
                let valid = axes.is_sorted_by(|a, b| a < b) && axes.iter().all(|&a| a < x.rank());
                ensure!(valid, Model, "{axes:?} are not rising axes of {x}");
                let mut result = x.clone();
                axes.iter().for_each(|&axis| result.shape[axis] = Size::ONE);
                result
            }
            (Op::Scan(op, axis), [x]) if *axis < x.rank() => {
                combines(*op, x).map(|()| x.clone())?
            }
            (Op::Argsort { axis, .. }, [x]) if *axis < x.rank() => retyped(x, DType::I64),
            (Op::Dot, [a, b]) if multiplies(a, b) && a.rank() >= 2 => {
                let batch = a.rank() - 2;
                let fits =
                    a.shape[..batch] == b.shape[..batch] && a.shape[batch + 1] == b.shape[batch];
                ensure!(fits, Model, "cannot multiply {a} by {b}");
                like(a, [&a.shape[..=batch], &b.shape[batch + 1..]].concat())
            }
            (Op::Conv(spec), [x, w]) if multiplies(x, w) => like(x, self.convolved(spec, x, w)?),
            (Op::Composite(composite), _) => {
                self.type_of(inputs, |builder, inputs| composite.expand(builder, inputs))?
            }
            _ => bail!(Model, "this {} does not apply to ({})", op.name(), list(&types)),
        })
    }

    /// Requires that sizes are not negative.
    fn sizes<'a>(&mut self, sizes: impl IntoIterator<Item = &'a Size>) -> Result<Vec<Size>> {
        let checked = sizes.into_iter().map(|size| {
            if !size.is_nonnegative() {
                self.require(Condition::at_most(0, size), "a size is negative")?;
            }
            Ok(size.clone())
        });
        checked.collect()
    }

    /// Requires that a span lies within an axis, unless it is empty.
    fn span(&mut self, Span { start, step, len }: &Span, size: &Size) -> Result<()> {
        ensure!(*step != 0, Model, "a slice's step is 0");
        if *start == 0 && *step == 1 && (len == size || self.requires(&Condition::equal(size, len)))
        {
            return Ok(());
        }
        let last = start + (len - 1) * *step;
        let (lowest, highest) = if *step > 0 { (start, &last) } else { (&last, start) };
        for (left, right) in [(Size::ZERO, lowest.clone()), (highest + 1, size.clone())] {
            if !left.at_most(&right) {
                let any = len.minimum(1);
                self.require(
                    Condition::at_most(left * &any, right * any),
                    "a slice is out of range",
                )?;
            }
        }
        Ok(())
    }

    fn padded(&mut self, shape: &[Size], padding: &[(Size, Size)]) -> Result<Vec<Size>> {
        self.sizes(padding.iter().flat_map(|(before, after)| [before, after]))?;
        Ok(shape.iter().zip(padding).map(|(size, (before, after))| size + before + after).collect())
    }

    /// How many windows fit in an axis.
    fn windows(
        &mut self,
        axis: &Size,
        size: &Size,
        stride: usize,
        dilation: usize,
    ) -> Result<Size> {
        let steps = [stride, dilation].iter().all(|step| (1..=LARGEST_STEP).contains(step));
        ensure!(steps, Model, "a window cannot have stride {stride} and dilation {dilation}");
        self.require(Condition::at_most(1, size), "the window is empty")?;
        let span = (size - 1) * dilation + 1;
        self.require(
            Condition::at_most(&span, axis),
            "the window is larger than its padded input",
        )?;
        Ok((axis - span).floor_div(stride) + 1)
    }

    fn convolved(&mut self, spec: &ConvSpec, x: &TensorType, w: &TensorType) -> Result<Vec<Size>> {
        let ConvSpec { padding, strides, dilations, groups } = spec;
        let lengths = [padding.len(), strides.len(), dilations.len()];
        let fits = *groups > 0 && lengths.iter().all(|len| len + 2 == x.rank());
        ensure!(fits, Model, "the padding, strides, dilations or groups do not fit {x}");
        let channels = Condition::equal(&x.shape[1], &w.shape[1] * *groups);
        self.require(channels, "the input's channels do not match the weights")?;
        let divisible = Condition::equal(w.shape[0].modulo(*groups), 0);
        self.require(divisible, "the output channels leave a remainder over the groups")?;
        let mut shape = vec![x.shape[0].clone(), w.shape[0].clone()];
        for (axis, size) in self.padded(&x.shape[2..], padding)?.iter().enumerate() {
            shape.push(self.windows(size, &w.shape[axis + 2], strides[axis], dilations[axis])?);
        }
        Ok(shape)
    }

    /// The type of the elements that a gather or scatter picks out.
    fn lookup(
        &mut self,
        lookups: &[Lookup],
        data: &TensorType,
        indices: &[TensorType],
    ) -> Result<TensorType> {
        let indexed = lookups.iter().filter(|&&lookup| lookup == Lookup::Indexed).count();
        let fits = lookups.len() == data.rank() && indexed == indices.len() && indexed > 0;
        let alike = indices.iter().all(|ty| *ty == indices[0] && ty.dtype == DType::I64);
        ensure!(fits && alike, Model, "cannot index {data} with ({})", list(indices));
        let shape = &indices[0].shape;
        for (lookup, size) in lookups.iter().zip(&data.shape) {
            match *lookup {
                Lookup::Indexed if self.is_elemental => {}
                Lookup::Indexed => {
                    let condition = Condition::at_most(indices[0].count().minimum(1), size);
                    self.require(condition, "every index is out of range for an empty axis")?;
                }
                Lookup::Along(axis) => {
                    ensure!(axis < shape.len(), Model, "the indices have no axis {axis}");
                    let condition = Condition::at_most(&shape[axis], size);
                    self.require(condition, "the indices are longer than the data")?;
                }
            }
        }
        Ok(TensorType { dtype: data.dtype, shape: shape.clone() })
    }
}

fn combines(op: ReduceOp, x: &TensorType) -> Result<()> {
    ensure!(op.binary().accepts(x.dtype), Model, "{op} does not apply to {x}");
    Ok(())
}

fn multiplies(a: &TensorType, b: &TensorType) -> bool {
    a.dtype == b.dtype && a.dtype != DType::Bool && a.rank() == b.rank()
}
