//! Views, padding and joins.

use tenfuse_ir::graph::{Span, WindowSpec};
use tenfuse_ir::{BinaryOp, Condition, DType, Op, Result, Size, Value};

use super::net::{Attribute, Id};
use super::scope::Scope;

impl Scope<'_> {
    /// The operand of any broadcasts, which has the same rank.
    pub fn unbroadcast(&self, mut value: Value) -> Value {
        while let Op::Broadcast(_) = self.b[value].op {
            value = self.b[value].inputs[0];
        }
        value
    }

    /// The operand of any broadcasts, and of the reshapes that only put axes of size 1 in front.
    pub fn peeled(&self, mut value: Value) -> Value {
        loop {
            value = self.unbroadcast(value);
            let node = &self.b[value];
            let Op::Reshape(shape) = &node.op else { return value };
            match shape.strip_suffix(self.b.shape(node.inputs[0])) {
                Some(added) if added.iter().all(|size| *size == 1) => value = node.inputs[0],
                _ => return value,
            }
        }
    }

    /// As [`Scope::peeled`], but only if the value is a broadcast.
    pub fn beneath_broadcasts(&self, value: Value) -> Value {
        if matches!(self.b[value].op, Op::Broadcast(_)) { self.peeled(value) } else { value }
    }

    /// The value beneath any views.
    pub fn base(&self, mut value: Value) -> Value {
        while self.b[value].op.is_view() {
            value = self.b[value].inputs[0];
        }
        value
    }

    pub fn expand(&self, value: Value) -> Result<Id> {
        let mut shape = self.b.shape(value).to_vec();
        for (size, own) in shape.iter_mut().rev().zip(self.compact_shape(value).iter().rev()) {
            if size == own {
                *size = Size::ONE;
            }
        }
        Ok(self.n.op("Expand", &[self.compact(value), self.sizes(&shape)?]))
    }

    pub fn reshape(&mut self, value: Value) -> Result<Id> {
        let (shape, mut x) = (self.b.shape(value).to_vec(), value);
        while let Op::Reshape(_) = self.b[x].op {
            if let Some(id) = self.repeated(x)? {
                return self.reshaped(id, self.b.shape(x), &shape);
            }
            x = self.b[x].inputs[0];
        }
        if self.is_read_once(x)
            && let Some(product) = self.block_dot(value, x)?
        {
            return Ok(product);
        }
        if let Some(pool) = self.pool(x) {
            return self.reshaped(self.pooled(&pool)?, &pool.shape, &shape);
        }
        match self.singles.get(&x) {
            Some(&id) => self.reshaped(id, &[], &shape),
            None => self.reshaped(self.full(x), self.b.shape(x), &shape),
        }
    }

    /// A constant shape is used where one can serve, since runtimes then infer and fuse more.
    pub fn reshaped(&self, x: Id, from: &[Size], to: &[Size]) -> Result<Id> {
        if from == to {
            return Ok(x);
        }
        let fixed = |size: &Size| size.as_const().filter(|&size| size > 0);
        let copying = to
            .iter()
            .enumerate()
            .map(|(axis, size)| fixed(size).or((from.get(axis) == Some(size)).then_some(0)));
        if let Some(shape) = copying.collect::<Option<Vec<_>>>() {
            return Ok(self.n.op("Reshape", &[x, self.n.ints(shape)]));
        }
        for (op, short, long) in [("Unsqueeze", from, to), ("Squeeze", to, from)] {
            if let Some(axes) = added_axes(short, long) {
                return Ok(self.n.op(op, &[x, self.n.axes(&axes)]));
            }
        }
        // A size of -1 is ambiguous beside one that may be 0.
        if to.iter().filter(|size| fixed(size).is_none()).count() == 1 {
            let shape = to.iter().map(|size| fixed(size).unwrap_or(-1));
            return Ok(self.n.op("Reshape", &[x, self.n.ints(shape)]));
        }
        Ok(self.n.op_with("Reshape", &[x, self.sizes(to)?], &[("allowzero", Attribute::Int(1))]))
    }

    pub fn permute(&self, x: Id, order: &[usize]) -> Id {
        if order.is_sorted() {
            return x;
        }
        self.n.op_with("Transpose", &[x], &[("perm", Attribute::ints(order))])
    }

    pub fn slice(&self, x: Value, spans: &[Span]) -> Result<Id> {
        let (mut starts, mut ends, mut axes, mut steps) = (vec![], vec![], vec![], vec![]);
        for (axis, (Span { start, step, len, .. }, size)) in
            spans.iter().zip(self.b.shape(x)).enumerate()
        {
            let is_whole = len == size || self.b.requires(&Condition::equal(size, len));
            let end = start + len * *step;
            let (start, end) = match *step {
                1 if *start == 0 && is_whole => continue,
                1 if end == *size && start.is_nonnegative() => (start.clone(), i64::MAX.into()),
                1.. => (start.clone(), end),
                -1 if is_whole => (Size::from(-1), (i64::MIN + 1).into()),
                // A negative end counts from the back, so it is moved beyond the front again.
                _ => {
                    let any = len.minimum(1);
                    (start * &any, (&end + end.minimum(0).maximum(-1) * size) * any)
                }
            };
            starts.push(start);
            ends.push(end);
            axes.push(axis);
            steps.push(*step);
        }
        match (&self.b[x].op, &axes[..]) {
            (_, []) => return Ok(self.full(x)),
            (&Op::Argsort { axis, descending }, &[only])
                if axis == only && starts[0] == 0 && steps[0] == 1 =>
            {
                return self.top(self.b[x].inputs[0], axis, descending, &spans[axis].len);
            }
            _ => {}
        }
        let (starts, ends) = (self.sizes(&starts)?, self.sizes(&ends)?);
        Ok(self
            .n
            .op("Slice", &[self.full(x), starts, ends, self.n.axes(&axes), self.n.ints(steps)]))
    }

    /// Windows that no pool absorbs are gathered.
    pub fn windows(&mut self, value: Value, spec: &WindowSpec) -> Result<Id> {
        let (x, shape, axis) = (self.b[value].inputs[0], self.b.shape(value).to_vec(), spec.axis);
        self.spelled(|b| {
            let table = [shape[axis].clone(), spec.size.clone()];
            let mut term = |axis: usize, step: usize| {
                let (at, step) =
                    (b.positions(&table, axis)?, b.size_value(&step.into(), DType::I64)?);
                b.binary(BinaryOp::Mul, at, step)
            };
            let (corners, within) = (term(0, spec.stride)?, term(1, spec.dilation)?);
            let positions = b.binary(BinaryOp::Add, corners, within)?;
            let taken = b.take(x, positions, axis)?;
            let order = (0..shape.len()).filter(|&other| other != axis + 1).chain([axis + 1]);
            b.permute(taken, &Vec::from_iter(order))
        })
    }

    pub fn pad(&self, value: Value, padding: &[(Size, Size)]) -> Result<Id> {
        let (x, fill) = (self.b[value].inputs[0], self.full(self.b[value].inputs[1]));
        if self.is_empty(x) {
            return Ok(self.n.op("Expand", &[fill, self.sizes(self.b.shape(value))?]));
        }
        self.padded(self.full(x), fill, padding)
    }

    pub fn padded(&self, x: Id, fill: Id, padding: &[(Size, Size)]) -> Result<Id> {
        let pads = edges(padding);
        if pads.iter().all(|size| *size == 0) {
            return Ok(x);
        }
        Ok(self.n.op("Pad", &[x, self.sizes(&pads)?, fill]))
    }

    pub fn concat(&self, parts: &[Value], axis: usize) -> Id {
        let parts =
            Vec::from_iter(parts.iter().filter(|&&x| !self.is_empty(x)).map(|&x| self.full(x)));
        self.n.op_with("Concat", &parts, &[("axis", Attribute::int(axis))])
    }
}

/// Padding in ONNX's order: before each axis, and then after each.
pub(super) fn edges(padding: &[(Size, Size)]) -> Vec<Size> {
    let (before, after): (Vec<Size>, Vec<Size>) = padding.iter().cloned().unzip();
    [before, after].concat()
}

/// The axes of size 1 that `long` has besides those of `short`, if that is all that differs.
fn added_axes(short: &[Size], long: &[Size]) -> Option<Vec<usize>> {
    let (mut rest, mut axes) = (short.iter().peekable(), Vec::new());
    for (axis, size) in long.iter().enumerate() {
        if rest.next_if_eq(&size).is_none() {
            axes.push((*size == 1).then_some(axis)?);
        }
    }
    rest.next().is_none().then_some(axes)
}
