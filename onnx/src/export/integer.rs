//! Contractions of 8-bit integers.

use tenfuse_ir::{DType, Op, Result, Scalar, Value};

use super::net::{Attributes, Id};
use super::scope::Scope;

impl Scope<'_> {
    /// A zero point with only these axes, or else an absent operand.
    fn zero_point(&mut self, zero: Option<Value>, axes: std::ops::Range<usize>) -> Result<Id> {
        zero.map_or(Ok(Id::ABSENT), |zero| self.within(zero, axes).map(|zero| self.full(zero)))
    }

    /// Whether signed bytes are known to lie within 64 of zero.
    fn is_narrow(&self, codes: Value) -> bool {
        let (Op::Constant(tensor) | Op::Weight { tensor, .. }) = &self.b[self.base(codes)].op
        else {
            return false;
        };
        tensor.bytes().iter().all(|&byte| (byte as i8).unsigned_abs() <= 64)
    }

    /// The operands for two factors and their zero points.
    ///
    /// On x86 without VNNI, ONNX Runtime sums pairs of unsigned by signed products in 16 bits, which
    /// saturates. So a signed factor that could cause that is shifted to unsigned, with its zero point.
    fn byte_operands(&self, factors: [Value; 2], zeros: [Id; 2]) -> Vec<Id> {
        let (n, mut operands) = (&self.n, [factors.map(|x| self.full(x)), zeros].concat());
        let shifted = |x: Id| match x == Id::ABSENT {
            true => n.scalar(Scalar::from_int(DType::U8, 128)),
            false => n.cast(n.by("Add", n.cast(x, DType::I32), 128.0), DType::U8),
        };
        for (at, other) in [(0, 1), (1, 0)] {
            let types = [at, other].map(|at| self.b.dtype(factors[at]));
            if types == [DType::I8, DType::U8] && !self.is_narrow(factors[at]) {
                [operands[at], operands[at + 2]] = [operands[at], zeros[at]].map(shifted);
            }
        }
        while operands.pop_if(|last| *last == Id::ABSENT).is_some() {}
        operands
    }

    pub fn integer_dot(&mut self, left: Value, right: Value) -> Result<Option<Id>> {
        let (Some((x, x_zero)), Some((y, y_zero))) = (self.centred(left), self.centred(right))
        else {
            return Ok(None);
        };
        let [x_axes, y_axes] =
            [x_zero, y_zero].map(|zero| zero.map_or(vec![], |zero| self.varying(zero)));
        let columns = match (&y_axes[..], self.b[y].ty.rank()) {
            ([], _) => 0..0,
            ([1], 2) => 1..2,
            _ => return Ok(None),
        };
        if x_axes.contains(&(self.b[x].ty.rank() - 1)) {
            return Ok(None);
        }
        let single = self.zero_point(x_zero.filter(|_| x_axes.is_empty()), 0..0)?;
        let zeros = [single, self.zero_point(y_zero, columns)?];
        let operands = self.byte_operands([x, y], zeros);
        let n = &self.n;
        let sums = n.node("MatMulInteger", &operands, &[], &[DType::I32])[0];
        let Some(by_row) = x_zero.filter(|_| !x_axes.is_empty()) else { return Ok(Some(sums)) };
        // ONNX Runtime takes no zero point for each row, so its share is subtracted afterwards.
        let totals = n.op("ReduceSum", &[self.full(right), n.ints([-2])]);
        let share = n.op("Mul", &[n.cast(self.compact(by_row), DType::I32), totals]);
        Ok(Some(n.op("Sub", &[sums, share])))
    }

    pub fn integer_conv(
        &mut self,
        factors: [Value; 2],
        attributes: Attributes<'_>,
    ) -> Result<Option<Id>> {
        let usable =
            |x| self.centred(x).filter(|(_, zero)| zero.is_none_or(|x| self.varying(x).is_empty()));
        let [Some((x, x_zero)), Some((y, y_zero))] = factors.map(usable) else { return Ok(None) };
        let [x_zero, y_zero] = [(x, x_zero), (y, y_zero)].map(|(codes, zero)| {
            let zero = zero.unwrap_or_else(|| self.b.number(codes, 0.0));
            self.zero_point(Some(zero), 0..0)
        });
        let operands = self.byte_operands([x, y], [x_zero?, y_zero?]);
        Ok(Some(self.n.node("ConvInteger", &operands, attributes, &[DType::I32])[0]))
    }
}
