//! Linear quantisation.

use tenfuse_ir::BinaryOp::{Add, Div, Mul, Sub};
use tenfuse_ir::{DType, Op, Result, Size, UnaryOp, Value};
use tenfuse_ops::quantize::over_own_range;

use super::net::{Attribute, Id};
use super::scope::{Scope, Want};

fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I8)
}

impl Scope<'_> {
    /// The value, the scale and the zero point that these codes are made from.
    fn encoded(&self, codes: Value) -> Option<[Value; 3]> {
        let dtype = self.b.dtype(codes);
        let [rounded, zero] =
            self.binary_of(self.cast_of(codes).filter(|_| is_byte(dtype))?, Add)?;
        let zero = self.cast_of(self.peeled(zero)).filter(|&zero| self.b.dtype(zero) == dtype)?;
        let steps =
            (self.b[rounded].op == Op::Unary(UnaryOp::Round)).then(|| self.b[rounded].inputs[0])?;
        let [x, scale] = self.binary_of(steps, Div)?;
        (self.b.dtype(x) == DType::F32).then_some([x, scale, zero])
    }

    /// The bytes, and their zero point unless it is 0, that an i32 value is the difference of.
    pub fn centred(&self, value: Value) -> Option<(Value, Option<Value>)> {
        let widened = |x: Value| {
            self.cast_of(x)
                .filter(|&codes| is_byte(self.b.dtype(codes)) && self.b.dtype(x) == DType::I32)
        };
        let Some([codes, zero]) = self.binary_of(value, Sub) else {
            return Some((widened(value)?, None));
        };
        let (codes, zero) = (widened(codes)?, widened(zero)?);
        let is_zero = matches!(&self.b[self.base(zero)].op, Op::Constant(x) if x.bytes().iter().all(|&x| x == 0));
        (self.b.dtype(codes) == self.b.dtype(zero)).then_some((codes, (!is_zero).then_some(zero)))
    }

    /// The axes along which a value may vary.
    pub fn varying(&self, value: Value) -> Vec<usize> {
        let shape = self.b.shape(self.unbroadcast(value));
        (0..shape.len()).filter(|&axis| shape[axis] != 1).collect()
    }

    /// Writes DynamicQuantizeLinear, if these are codes over the whole of a tensor's own range.
    pub fn dynamic_quantization(&mut self, codes: Value) {
        let Some([x, scale, zero]) = self.encoded(codes) else { return };
        let (scale, axes) = (self.unbroadcast(scale), Vec::from_iter(0..self.b[x].ty.rank()));
        if self.b[scale].op == Op::Select
            && self.b[scale].ty.count() == 1
            && !self.is_empty(x)
            && self.is_spelled(codes, |b| Ok(over_own_range(b, x, &axes)?[0]))
        {
            self.n.origin = self.b[codes].origin.clone();
            let types = [DType::U8, DType::F32, DType::U8];
            let results = self.n.node("DynamicQuantizeLinear", &[self.full(x)], &[], &types);
            self.give(Want::Full(codes), results[0]);
            self.singles.extend([(scale, results[1]), (zero, results[2])]);
        }
    }

    pub fn quantize(&mut self, value: Value) -> Result<Option<Id>> {
        let Some([x, scale, zero]) = self.encoded(value) else { return Ok(None) };
        self.linear("QuantizeLinear", [x, scale, zero], self.b.dtype(value))
    }

    pub fn dequantize(&mut self, value: Value) -> Result<Option<Id>> {
        let factors = self.binary_of(value, Mul).filter(|_| self.b.dtype(value) == DType::F32);
        let Some((steps, scale)) = factors.and_then(|[x, scale]| Some((self.cast_of(x)?, scale)))
        else {
            return Ok(None);
        };
        let is_bias =
            self.b.dtype(steps) == DType::I32 && matches!(self.b[steps].op, Op::Constant(_));
        let Some((codes, zero)) = self.centred(steps).or(is_bias.then_some((steps, None))) else {
            return Ok(None);
        };
        let zero = zero.unwrap_or_else(|| self.b.number(codes, 0.0));
        self.linear("DequantizeLinear", [codes, scale, zero], DType::F32)
    }

    /// QuantizeLinear or DequantizeLinear. They take parameters along one axis, so if those vary
    /// along several outer axes, the axes are merged.
    fn linear(
        &mut self,
        op: &'static str,
        [x, scale, zero]: [Value; 3],
        dtype: DType,
    ) -> Result<Option<Id>> {
        let shape = self.b.shape(x).to_vec();
        let zero = self.b.broadcast_to(zero, &shape)?;
        let varying = [self.varying(scale), self.varying(zero)].concat();
        let axes = match (varying.iter().min(), varying.iter().max()) {
            (Some(&first), Some(&last)) if first < last && last + 1 == shape.len() => {
                return Ok(None);
            }
            (Some(&first), Some(&last)) => first..last + 1,
            _ => 0..0,
        };
        let count = Vec::from_iter(
            (!axes.is_empty()).then(|| shape[axes.clone()].iter().product::<Size>()),
        );
        let merged = [&shape[..axes.start], &count, &shape[axes.end..]].concat();
        let mut operands = vec![self.reshaped(self.full(x), &shape, &merged)?];
        for parameter in [scale, zero] {
            let parameter = self.within(parameter, axes.clone())?;
            operands.push(self.spelled(|b| b.reshape(parameter, &count))?);
        }
        let axis = Vec::from_iter((!axes.is_empty()).then(|| ("axis", Attribute::int(axes.start))));
        self.reshaped(self.n.node(op, &operands, &axis, &[dtype])[0], &merged, &shape).map(Some)
    }
}
