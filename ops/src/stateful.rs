//! Operators that carry a state along an axis, other than the recurrent networks.

use tenfuse_ir::ReduceOp::{Max, Min, Sum};

use crate::attention::{join_heads, share_heads, split_heads};
use crate::pad::pad_axis;
use crate::prelude::*;
use crate::reduce::position_where;
use crate::steps::{iterate, slice_at};
use crate::window::with_bias;

/// The state that an operand gives, or else zeros.
fn initial(b: &mut Builder, given: Option<Value>, dtype: DType, shape: &[Size]) -> Result {
    let Some(given) = given else { return zeros(b, dtype, shape) };
    let given = b.conform(given, shape, "the past state has the wrong shape")?;
    b.cast(given, dtype)
}

/// Filters each channel of `[batch, channels, length]` by its own `[channels, 1, taps]` weights, which
/// reach back into `past`. Gives the result, as wide as it was computed, and the next call's past.
pub fn causal_conv(
    b: &mut Builder,
    [x, weights]: [Value; 2],
    [bias, past]: [Option<Value>; 2],
    dilation: usize,
) -> Result<[Value; 2]> {
    let ([batch, channels, length], [_, _, taps]) = (dimensions(b, x)?, dimensions(b, weights)?);
    let shape = [channels.clone(), Size::ONE, taps.clone()];
    let weights = b.conform(weights, &shape, "there is not one filter per channel")?;
    let (history, wide) = ((&taps - 1) * dilation, b.dtype(x).computed());
    let past = initial(b, past, b.dtype(x), &[batch, channels, history.clone()])?;
    let joined = b.concat(&[past, x], 2)?;
    let present = b.slice(joined, 2, Span::new(&length, history))?;
    let joined = b.cast(joined, wide)?;
    // With no new element the filter would not fit, so it runs over one zero that is dropped.
    let padded = pad_axis(b, joined, 2, (Size::ZERO, length.less(1)), 0.0)?;
    // A convolution would want channels last, and so transpose its operand and its result.
    let windows = b.add(Op::Window(WindowSpec::new(2, taps, 1, dilation)), &[padded])?;
    let y =
        formula(b, [windows, weights], |[x, weights]| (x * weights.cast(wide)).reduce(Sum, &[3]))?;
    let y = without_axes(b, y, &[3])?;
    let y = b.slice(y, 2, Span::new(0, &length))?;
    let bias = bias.map(|bias| b.cast(bias, wide)).transpose()?;
    Ok([with_bias(b, y, bias)?, present])
}

/// Attention whose state, for each head, is a matrix with a row for each element of a key.
pub struct LinearAttention {
    /// The heads of the queries, the keys and the values.
    pub heads: [usize; 3],
    /// The logarithm of what the state is multiplied by in each step.
    pub decay: Option<Value>,
    /// How far each step corrects what the state gives for its key. Without it, a step only adds.
    pub rate: Option<Value>,
    /// The `[batch, heads, depth, width]` state to start from.
    pub past: Option<Value>,
    /// The factor on the result. The default is one over the root of the depth.
    pub scale: Option<f64>,
    /// Whether to give the state after each step too.
    pub keeps_states: bool,
}

impl LinearAttention {
    /// Takes `[batch, length, heads * depth]`, and gives the result, the last state and perhaps all.
    pub fn apply(&self, b: &mut Builder, [query, key, value]: [Value; 3]) -> Result<Vec<Value>> {
        let &Self {
            heads: [query_heads, key_heads, heads],
            decay,
            rate,
            past,
            scale,
            keeps_states,
        } = self;
        let (dtype, wide) = (b.dtype(query), b.dtype(query).computed());
        let ([batch, length, _], readers) = (dimensions(b, query)?, query_heads.max(heads).into());
        let prepared = |b: &mut Builder, x, own: usize, shared: &Size| {
            let [_, _, width] = dimensions(b, x)?;
            let complaint = "the operands differ in length";
            let x = b.conform(x, &[batch.clone(), length.clone(), width], complaint)?;
            let x = b.cast(x, wide)?;
            let x = split_heads(b, x, own)?;
            share_heads(b, x, shared)
        };
        let writers = heads.into();
        let mut fixed = vec![
            prepared(b, query, query_heads, &readers)?,
            prepared(b, key, key_heads, &writers)?,
            prepared(b, value, heads, &writers)?,
        ];
        let (depth, width) = (b.shape(fixed[1])[3].clone(), b.shape(fixed[2])[3].clone());
        let complaint = "queries and keys differ in depth";
        b.require(Condition::equal(&b.shape(fixed[0])[3], &depth), complaint)?;
        if let Some(decay) = decay {
            fixed.push(prepared(b, decay, heads, &writers)?);
        }
        if let Some(rate) = rate {
            // One rate may serve every head, which a variable width shows only in a call.
            let mut sizes = dimensions::<3>(b, rate)?;
            let own = if sizes[2] == 1 { 1 } else { heads };
            sizes[2] = own.into();
            let rate = b.broadcast_to(rate, &sizes)?;
            let rate = prepared(b, rate, own, &writers)?;
            let shape = [batch.clone(), writers.clone(), length.clone(), Size::ONE];
            fixed.push(b.conform(rate, &shape, "there is not one beta per head")?);
        }
        let state = initial(b, past, wide, &[batch.clone(), writers, depth.clone(), width])?;
        let results = iterate(b, &length, &[state], &fixed, &|b, time, state, fixed| {
            let (mut state, mut columns) = (state[0], Vec::new());
            for &operand in fixed {
                let now = slice_at(b, operand, time, 2)?;
                let shape = [b.shape(now), &[Size::ONE]].concat();
                columns.push(b.reshape(now, &shape)?);
            }
            let (query, key, mut value) = (columns[0], columns[1], b.transpose(columns[2])?);
            if decay.is_some() {
                state = formula(b, [state, columns[3]], |[state, decay]| state * decay.map(Exp))?;
            }
            if rate.is_some() {
                let operands = [state, key, value, columns[columns.len() - 1]];
                value = formula(b, operands, |[state, key, value, rate]| {
                    rate * (value - (state * key).reduce(Sum, &[2]))
                })?;
            }
            state = formula(b, [state, key, value], |[state, key, value]| state + key * value)?;
            let shared = share_heads(b, state, &readers)?;
            let read =
                formula(b, [shared, query], |[state, query]| (state * query).reduce(Sum, &[2]))?;
            let read = without_axes(b, read, &[2])?;
            Ok([state, read].into_iter().chain(keeps_states.then_some(state)).collect())
        })?;
        let read = b.permute(results[1], &[1, 2, 0, 3])?;
        let read = join_heads(b, read)?;
        let read = formula(b, [read], |[x]| {
            scale.map_or_else(|| x / x.like(&depth).map(Sqrt), |scale| x * scale).cast(dtype)
        })?;
        let state_type = past.map_or(dtype, |past| b.dtype(past));
        let mut given = vec![read, b.cast(results[0], state_type)?];
        if keeps_states {
            let states = b.permute(results[2], &[1, 0, 2, 3, 4])?;
            given.push(b.cast(states, state_type)?);
        }
        Ok(given)
    }
}

/// The running `log(sum(exp(x)))` along an axis.
///
/// It goes one pair at a time, since no single shift keeps every prefix from underflowing. The total is in
/// f64. What each step adds to it need not be, since all of that comes to at most `log(len)`.
pub fn log_cumulative_sum_exp(b: &mut Builder, x: Value, axis: usize) -> Result {
    let (dtype, mut shape) = (b.dtype(x), b.shape(x).to_vec());
    ensure!(dtype.is_float(), Model, "it does not apply to {dtype}");
    let len = shape.remove(axis);
    let empty = b.full(&shape, Scalar::from_f64(DType::F64, f64::NEG_INFINITY))?;
    let results = iterate(b, &len, &[empty], &[x], &|b, position, sum, fixed| {
        let next = slice_at(b, fixed[0], position, axis)?;
        let sum = formula(b, [sum[0], next], |[sum, next]| {
            let next = next.cast(DType::F64);
            let gap = (sum - next).map(Abs).unless(sum.equals(next), 0.0);
            sum.max(next) + (-gap).cast(dtype.computed()).map(Exp).map(Log1p).cast(DType::F64)
        })?;
        Ok(vec![sum, b.cast(sum, dtype)?])
    })?;
    let mut order: Vec<usize> = (0..=shape.len()).collect();
    order[..=axis].rotate_left(1);
    b.permute(results[1], &order)
}

/// One step of partial pivoting, in `[matrices, rows, columns]`.
struct Pivot {
    /// The step's number, as a vector.
    at: Value,
    /// The column that it eliminates.
    column: Value,
    /// The row, from the step's own on, with the largest element there.
    chosen: Value,
    /// Where each row comes from, once that is swapped with the step's own.
    sources: Value,
}

impl Pivot {
    fn find(b: &mut Builder, matrices: Value, step: Value) -> Result<Self> {
        let [_, size, _] = dimensions(b, matrices)?;
        let (at, rows) = (b.along(step, 0, 1)?, b.positions(&[size, Size::ONE], 0)?);
        let column = b.take(matrices, at, 2)?;
        let candidates =
            formula(b, [column, rows, at], |[x, row, at]| x.map(Abs).unless(row.below(at), -1.0))?;
        let largest = b.reduce(Max, candidates, &[1])?;
        let chosen = position_where(b, [candidates, largest, rows], Min, &[1])?;
        let sources = formula(b, [rows, at, chosen], |[row, at, chosen]| {
            row.unless(row.equals(at), chosen).unless(row.equals(chosen), at)
        })?;
        Ok(Self { at, column, chosen, sources })
    }
}

/// The `[matrices, count, 1]` rows of each matrix.
fn rows_of(b: &mut Builder, x: Value, rows: Value) -> Result {
    let shape = [&b.shape(rows)[..2], &b.shape(x)[2..]].concat();
    let rows = b.broadcast_to(rows, &shape)?;
    b.add(Op::Gather(along_axis(1, 3)), &[x, rows])
}

/// The inverse of the last two axes, by Gauss and Jordan's elimination with partial pivoting.
pub fn inverse(b: &mut Builder, x: Value) -> Result {
    let shape = b.shape(x).to_vec();
    let [outer @ .., size, _] = &shape[..] else { bail!(Model, "{} is no matrix", b[x].ty) };
    ensure!(b.dtype(x).is_float(), Model, "it does not apply to {}", b[x].ty);
    let x = b.conform(x, &[outer, &[size.clone(), size.clone()]].concat(), "it is not square")?;
    if *size == 0 {
        return Ok(x);
    }
    let layout = [outer.iter().product(), size.clone(), size.clone()];
    let matrices = b.reshape(x, &layout)?;
    let result = widened(b, matrices, |b, matrices| {
        let ([row, column], dtype) =
            ([1, 2].map(|axis| b.positions(&layout, axis)), b.dtype(matrices));
        let unit = formula(b, [row?, column?], |[row, column]| row.equals(column).cast(dtype))?;
        let unit = b.broadcast_to(unit, &layout)?;
        let both = b.concat(&[matrices, unit], 2)?;
        let results = iterate(b, size, &[both], &[], &|b, step, states, _| {
            let Pivot { at, column, chosen, sources } = Pivot::find(b, states[0], step)?;
            let (swapped, row) = (rows_of(b, states[0], sources)?, rows_of(b, states[0], chosen)?);
            let (column, pivot) = (rows_of(b, column, sources)?, rows_of(b, column, chosen)?);
            let rows = b.positions(&[size.clone(), Size::ONE], 0)?;
            let operands = [swapped, row, column, pivot, rows, at];
            Ok(vec![formula(b, operands, |[x, row, column, pivot, rows, at]| {
                (x - column * (row / pivot)).unless(rows.equals(at), row / pivot)
            })?])
        })?;
        b.slice(results[0], 2, Span::new(size, size))
    })?;
    b.reshape(result, &shape)
}

/// The determinant of the last two axes, by Gaussian elimination with partial pivoting.
pub fn determinant(b: &mut Builder, x: Value) -> Result {
    let shape = b.shape(x).to_vec();
    let [outer @ .., size, _] = &shape[..] else { bail!(Model, "{} is no matrix", b[x].ty) };
    ensure!(b.dtype(x).is_float(), Model, "it does not apply to {}", b[x].ty);
    let x = b.conform(x, &[outer, &[size.clone(), size.clone()]].concat(), "it is not square")?;
    if *size == 0 {
        let one = b.number(x, 1.0);
        return b.broadcast_to(one, outer);
    }
    let layout = [outer.iter().product(), size.clone(), size.clone()];
    let matrices = b.reshape(x, &layout)?;
    let result = widened(b, matrices, |b, matrices| {
        let one = b.number(matrices, 1.0);
        let ones = b.broadcast_to(one, &[layout[0].clone(), Size::ONE, Size::ONE])?;
        let results = iterate(b, size, &[ones, matrices], &[], &|b, step, states, _| {
            let Pivot { at, column, chosen, sources } = Pivot::find(b, states[1], step)?;
            let mut rows_of = |x: Value, rows: Value| rows_of(b, x, rows);
            // The swapped matrix has one reader, and so is never stored.
            let (swapped, row) = (rows_of(states[1], sources)?, rows_of(states[1], chosen)?);
            let (column, pivot) = (rows_of(column, sources)?, rows_of(column, chosen)?);
            let product =
                formula(b, [states[0], pivot, chosen, at], |[product, pivot, chosen, at]| {
                    product * (-pivot).unless(chosen.equals(at), pivot)
                })?;
            let reduced = formula(b, [swapped, row, column, pivot], |[x, row, column, pivot]| {
                x - (column / pivot).unless(pivot.equals(0.0), 0.0) * row
            })?;
            Ok(vec![product, reduced])
        })?;
        Ok(results[0])
    })?;
    b.reshape(result, outer)
}
