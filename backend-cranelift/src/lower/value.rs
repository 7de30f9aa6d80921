//! The instructions of a kernel's body.

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{InstBuilder, Value};
use tenfuse_ir::kernel::{Expr, Reg};
use tenfuse_ir::{BinaryOp, DType, Size, unlisted};
use tenfuse_runtime_cpu::{Arguments, Routine};

use super::builder::{MUTABLE, READ_ONLY};
use super::lanes::Lanes;
use super::masks::is_small;
use super::{Lowering, signature};

/// The type of a routine's operands and result.
pub fn routine_dtype(routine: Routine) -> DType {
    match routine {
        Routine::Copy => DType::U8,
        Routine::Unary(_, dtype) | Routine::Binary(_, dtype) => dtype,
    }
}

impl Lowering<'_> {
    /// Moves on to other lanes: `width` of them, starting `shift` past the loop's counter.
    pub fn start_point(&mut self, width: usize, shift: i64) {
        (self.width, self.shift) = (width, shift);
        self.values.clear();
    }

    pub fn dtype(&self, reg: Reg) -> DType {
        self.kernel.body[reg].dtype
    }

    pub fn value(&mut self, reg: Reg) -> Lanes {
        let value = match (self.values[reg], self.held[reg]) {
            (Some(value), _) => value,
            (_, Some(held)) => self.reload(held, self.dtype(reg)),
            _ => self.compute(reg),
        };
        self.values[reg] = Some(value);
        value
    }

    fn typed(&mut self, reg: Reg) -> (Lanes, DType) {
        (self.value(reg), self.dtype(reg))
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    fn compute(&mut self, reg: Reg) -> Lanes {
        if let Some(routine) = self.schedule.routine(reg) {
            return Lanes::One(self.call_once(reg, routine));
        }
        let dtype = self.dtype(reg);
        match self.kernel.body[reg].expr {
            Expr::Const(value) => Lanes::One(self.b.constant(value)),
            Expr::Index(ref index) => match self.even_step(index) {
                Some(step) => Lanes::Vector(self.ramp(index, step, I64)),
                None => self.by_lane(reg, |this, lane| this.index(index, lane)),
            },
            Expr::Within { ref index, ref extent } => match self.within_at_once(index, extent) {
                Some(bools) => Lanes::Vector(bools),
                None => self.by_lane(reg, |this, lane| {
                    let (index, extent) = (this.index(index, lane), this.limit(extent, lane));
                    this.b.ins().icmp(IntCC::UnsignedLessThan, index, extent)
                }),
            },
            Expr::Load { buffer, ref index, when } => self.load(buffer, index, when, READ_ONLY),
            Expr::Check { index, .. } if self.checked_byte(reg).is_some() => self.value(index),
            Expr::Check { index, ref extent, when } => {
                self.by_lane(reg, |this, lane| this.check(reg, index, extent, when, lane))
            }
            Expr::Unary(op, a) => {
                let a = self.typed(a);
                self.b.map(dtype, &[a], true, &|b, v| b.unary(op, dtype, v[0]))
            }
            Expr::Binary(op, a, b) => self.arithmetic(op, dtype, a, b),
            Expr::Compare(op, a, b) => {
                let (operands, of) = ([self.typed(a), self.typed(b)], self.dtype(a));
                self.b.map(dtype, &operands, true, &|b, v| b.compare(op, of, v[0], v[1]))
            }
            Expr::Select(condition, a, b) => {
                let operands = [condition, a, b].map(|reg| self.typed(reg));
                self.b.map(dtype, &operands, true, &|b, v| b.choose(v[0], v[1], v[2]))
            }
            Expr::Cast(a) => {
                // No instruction takes vectors from 64-bit integers to floats.
                let (value, from) = if let Expr::Index(index) = &self.kernel.body[a].expr
                    && dtype.is_float()
                {
                    self.position(a, index)
                } else {
                    self.typed(a)
                };
                self.cast(from, dtype, value)
            }
            Expr::Narrow(half, a) => {
                let a = self.typed(a);
                self.b.map(dtype, &[a], true, &|b, v| {
                    let bits = b.narrow_half(half, v[0]);
                    b.widen_half(half, bits)
                })
            }
            Expr::Anchor => self.anchor(dtype),
            Expr::Reduce(..) => unreachable!("{reg} is held from its round on"),
            ref other => unlisted(other),
        }
    }

    fn by_lane(&mut self, reg: Reg, mut compute: impl FnMut(&mut Self, usize) -> Value) -> Lanes {
        if self.width == 1 || !self.schedule.varies[reg] {
            return Lanes::One(compute(self, 0));
        }
        Lanes::each(self.width, |lane| compute(self, lane))
    }

    /// The value of an `Index` instruction: a vector of i32 if that can hold it, or else scalars.
    fn position(&mut self, reg: Reg, index: &Size) -> (Lanes, DType) {
        match self.even_step(index).filter(|_| is_small(index)) {
            Some(step) => (Lanes::Vector(self.ramp(index, step, I32)), DType::I32),
            None => (self.by_lane(reg, |this, lane| this.index(index, lane)), DType::I64),
        }
    }

    /// An extent that one unsigned comparison can test a position against.
    fn limit(&mut self, extent: &Size, lane: usize) -> Value {
        let (value, zero) = (self.index(extent, lane), self.b.int(0));
        if extent.is_nonnegative() { value } else { self.b.ins().smax(value, zero) }
    }

    fn check(
        &mut self,
        reg: Reg,
        index: Reg,
        extent: &Size,
        when: Option<Reg>,
        lane: usize,
    ) -> Value {
        let mut at = |reg: Reg| {
            let (value, dtype) = self.typed(reg);
            self.b.lane(value, dtype, lane)
        };
        let (index, when) = (at(index), when.map(at));
        let (when, extent) = (self.where_live(lane, when), self.limit(extent, lane));
        let (arguments, signature) = (self.arguments, signature(self.codegen, 3));
        let operands: Vec<Value> = [index, extent].into_iter().chain(when).collect();
        self.b.once(reg.as_u32(), &operands, |b| {
            let sign = b.ins().sshr_imm_u(index, 63);
            let wrap = b.ins().band(sign, extent);
            let position = b.ins().iadd(index, wrap);
            let inside = b.ins().icmp(IntCC::UnsignedLessThan, position, extent);
            let outside = b.ins().icmp(IntCC::UnsignedGreaterThanOrEqual, position, extent);
            let [valid, faulty] =
                [inside, outside].map(|holds| when.map_or(holds, |when| b.ins().band(holds, when)));
            let (number, zero) = (b.int(reg.as_u32().into()), b.int(0));
            b.rarely(faulty, |b| {
                let report = offset_of!(Arguments, report);
                b.call(signature, arguments, report, &[arguments, number, index]);
            });
            b.ins().select(valid, position, zero)
        })
    }

    /// Calls a routine on one element. If the operands vary by lane, [`Self::sweep`] calls it on a
    /// whole strip instead.
    fn call_once(&mut self, reg: Reg, routine: Routine) -> Value {
        let (dtype, wide) = (self.dtype(reg), routine_dtype(routine));
        let mut operands = Vec::new();
        for operand in self.kernel.body[reg].expr.operands() {
            let value = self.value(operand);
            let value = self.b.lane(value, dtype, 0);
            operands.push(self.b.cast(dtype, wide, value));
        }
        let call = self.routine_call(routine);
        let result = self.b.once(reg.as_u32(), &operands, |b| {
            let slot = b.stack_slot(3 * 8);
            let places = [0, 8, 16].map(|at| b.ins().stack_addr(I64, slot, at));
            for (&value, &at) in operands.iter().zip(&places[1..]) {
                b.write(wide, at.into(), 1, Lanes::One(value));
            }
            let one = b.int(1);
            call(b, [places[0], places[1], places[2], one]);
            let result = b.read(wide, places[0].into(), 1, MUTABLE);
            b.lane(result, wide, 0)
        });
        self.b.cast(wide, dtype, result)
    }

    fn arithmetic(&mut self, op: BinaryOp, dtype: DType, a: Reg, b: Reg) -> Lanes {
        let is_number = |reg: Reg| matches!(self.kernel.body[reg].expr, Expr::Const(value) if !value.to_f64().is_nan());
        if let (BinaryOp::Div, Expr::Const(divisor)) = (op, &self.kernel.body[b].expr)
            && !dtype.is_float()
            && !dtype.is_signed()
            && divisor.bits().is_power_of_two()
        {
            // Unlike a division, a shift takes vectors.
            let (shift, a) = (i64::from(divisor.bits().trailing_zeros()), self.typed(a));
            return self.b.map(dtype, &[a], true, &|b, v| {
                let shift = b.int(shift);
                b.ins().ushr(v[0], shift)
            });
        }
        match op {
            BinaryOp::Pow => {
                let base = self.value(a);
                let power = self.schedule.small_power(b).unwrap_or(1);
                (1..power).fold(base, |product, _| self.binary(BinaryOp::Mul, dtype, product, base))
            }
            BinaryOp::Max | BinaryOp::Min if dtype.is_float() && (is_number(a) || is_number(b)) => {
                let operands = if is_number(b) { [a, b] } else { [b, a] }.map(|r| self.typed(r));
                self.b.map(dtype, &operands, true, &|b, v| b.bound(op, v[0], v[1]))
            }
            BinaryOp::Add if self.factors(a).is_some() => {
                let addend = self.value(b);
                self.combine(op, addend, a)
            }
            _ => {
                let left = self.value(a);
                self.combine(op, left, b)
            }
        }
    }

    /// The factors of a product that can fuse with the sum that uses it.
    fn factors(&self, reg: Reg) -> Option<[Reg; 2]> {
        let Expr::Binary(BinaryOp::Mul, a, b) = self.kernel.body[reg].expr else { return None };
        let alone = self.uses[reg] == 1 && self.held[reg].is_none();
        // A dequantisation is not fused into an FMA. Its result is often quantised again, where a
        // difference in the last bit can change the code.
        let dequantizes = [a, b].iter().any(|&factor| {
            matches!(self.kernel.body[factor].expr, Expr::Cast(x) if self.dtype(x) == DType::I32)
        });
        let fuses = self.codegen.fma && self.dtype(reg).is_float() && alone && !dequantizes;
        (fuses && !self.kernel.scales_integer(reg)).then_some([a, b])
    }

    /// Applies `op` to a value and an instruction's result.
    pub fn combine(&mut self, op: BinaryOp, left: Lanes, right: Reg) -> Lanes {
        let dtype = self.dtype(right);
        if let (BinaryOp::Add, Some([a, b])) = (op, self.factors(right)) {
            let operands = [self.typed(a), self.typed(b), (left, dtype)];
            return self.b.map(dtype, &operands, true, &|b, v| b.ins().fma(v[0], v[1], v[2]));
        }
        let right = self.value(right);
        self.binary(op, dtype, left, right)
    }

    pub fn binary(&mut self, op: BinaryOp, dtype: DType, a: Lanes, b: Lanes) -> Lanes {
        let wide = match op {
            BinaryOp::Div | BinaryOp::Rem => dtype.is_float(),
            BinaryOp::Mul => dtype.is_float() || dtype.bytes() < 8,
            _ => true,
        };
        self.b.map(dtype, &[(a, dtype), (b, dtype)], wide, &|b, v| b.binary(op, dtype, v[0], v[1]))
    }

    pub fn cast(&mut self, from: DType, to: DType, value: Lanes) -> Lanes {
        if from == to {
            return value;
        }
        let is_narrow = from.bytes().max(to.bytes()) < 8;
        let wide = is_narrow || to == DType::Bool || from.is_float() == to.is_float();
        self.b.map(to, &[(value, from)], wide, &|b, v| b.cast(from, to, v[0]))
    }
}
