//! Random numbers, as a hash of the call, the use and the position.
//!
//! A graph stays a pure function: what varies from call to call is one input, the *draw*. The hash
//! is spelled in integer primitives, so it fuses, and gives the same bits on every target.

use super::{Builder, Graph, Op, Value};
use crate::BinaryOp::{Add, Div, Mul, Xor};
use crate::split_mix::{GOLDEN, ROUNDS as WIDE_ROUNDS};
use crate::{BinaryOp, Condition, DType, Result, Scalar, Size, TensorType, bail, ensure};

/// As SplitMix64's rounds, for Wellons's `triple32`, whose 32-bit lanes fit vectors.
const NARROW_ROUNDS: [(u32, u64); 4] =
    [(17, 0xed5a_d4bb), (11, 0xac4c_1b51), (15, 0x3184_8bab), (14, 1)];

impl Graph {
    /// The name of the optional rank-0 i64 input that chooses a call's random numbers. If a call of
    /// a module leaves it out, its value is the number of earlier calls that also left it out.
    pub const DRAW: &'static str = "tenfuse.draw";
}

impl Builder {
    /// The input [`Graph::DRAW`], which is added on first use.
    #[doc(hidden)]
    pub fn draw(&mut self) -> Result<Value> {
        let first = Scalar::from_int(DType::I64, 0);
        match self.inputs().iter().find(|input| input.name == Graph::DRAW) {
            Some(input) => self.check_draw(input.value).map(|()| input.value),
            None => self.input(Graph::DRAW, draw_type(), Some(first.into())),
        }
    }

    /// A draw of its own for each value of the rank-0 i64 `index`, such as a loop's counter.
    #[doc(hidden)]
    pub fn subdraw(&mut self, draw: Value, index: Value) -> Result<Value> {
        let key = self.key(draw)?;
        let key = self.cast(key, DType::I64)?;
        self.binary(Add, key, index)
    }

    /// Independent floats, uniform in [0, 1), that are fixed by the rank-0 i64 `draw`, by `stream`
    /// and by their row-major positions. Give each use in a graph its own stream.
    ///
    /// They are multiples of 2 to the minus the type's precision, so a half type has few of them.
    #[doc(hidden)]
    pub fn uniform(
        &mut self,
        draw: Value,
        stream: u64,
        shape: &[Size],
        dtype: DType,
    ) -> Result<Value> {
        let precision = match dtype {
            DType::BF16 => 8,
            DType::F16 => 11,
            DType::F32 => 24,
            DType::F64 => 53,
            _ => bail!(Model, "random numbers must be floats, not {dtype}"),
        };
        let count: Size = shape.iter().product();
        let most = Size::from(1_i64 << 32);
        self.require(Condition::at_most(&count, &most), "too many random numbers at once")?;
        let positions = self.add(Op::Iota(count), &[])?;
        let positions = self.reshape(positions, shape)?;
        let positions = self.cast(positions, DType::U32)?;
        let (key, salt) = (self.key(draw)?, salt(stream));
        let bits = self.hash(positions, key, salt)?;
        let bits = if precision < 32 {
            // Vector units convert only signed integers in one step.
            let top = self.with_bits(Div, bits, 1 << (32 - precision))?;
            self.cast(top, DType::I32)?
        } else {
            let more = self.hash(positions, key, self::salt(salt))?;
            let more = self.with_bits(Div, more, 1 << (64 - precision))?;
            let (high, low) = (self.cast(bits, DType::I64)?, self.cast(more, DType::I64)?);
            let high = self.with_bits(Mul, high, 1 << (precision - 32))?;
            self.binary(Add, high, low)?
        };
        let whole = self.cast(bits, dtype.computed())?;
        let fraction = self.binary_with(Mul, whole, 0.5_f64.powi(precision))?;
        self.cast(fraction, dtype)
    }

    fn check_draw(&self, draw: Value) -> Result<()> {
        let ty = &self[draw].ty;
        ensure!(*ty == draw_type(), Model, "a draw must be {}, not {ty}", draw_type());
        Ok(())
    }

    /// A u64 that every bit of the draw affects. No stream enters it, so a call computes it once.
    fn key(&mut self, draw: Value) -> Result<Value> {
        self.check_draw(draw)?;
        let state = self.cast(draw, DType::U64)?;
        let state = self.with_bits(Add, state, GOLDEN)?;
        self.scramble(state, &WIDE_ROUNDS)
    }

    /// With half of the key entering after a round, no two keys give shifts of one sequence.
    fn hash(&mut self, positions: Value, key: Value, salt: u64) -> Result<Value> {
        let key = self.with_bits(Xor, key, salt)?;
        let high = self.with_bits(Div, key, 1 << 32)?;
        let (low, high) = (self.cast(key, DType::U32)?, self.cast(high, DType::U32)?);
        let x = self.binary(Add, positions, low)?;
        let x = self.scramble(x, &NARROW_ROUNDS[..1])?;
        let x = self.binary(Add, x, high)?;
        self.scramble(x, &NARROW_ROUNDS[1..])
    }

    fn scramble(&mut self, x: Value, rounds: &[(u32, u64)]) -> Result<Value> {
        rounds.iter().try_fold(x, |x, &(shift, factor)| {
            let shifted = self.with_bits(Div, x, 1 << shift)?;
            let x = self.binary(Xor, x, shifted)?;
            if factor == 1 { Ok(x) } else { self.with_bits(Mul, x, factor) }
        })
    }

    fn with_bits(&mut self, op: BinaryOp, x: Value, bits: u64) -> Result<Value> {
        let constant = self.scalar(Scalar::from_bits(self.dtype(x), bits));
        self.binary(op, x, constant)
    }
}

fn draw_type() -> TensorType {
    TensorType::new(DType::I64, [0_usize; 0])
}

/// A hash of the stream's number. It starts from another state than a key does, since otherwise a
/// draw and a stream with the same number would hash alike and cancel.
fn salt(stream: u64) -> u64 {
    let round = |x: u64, &(shift, factor): &(u32, u64)| (x ^ (x >> shift)).wrapping_mul(factor);
    WIDE_ROUNDS.iter().fold(!stream.wrapping_add(1).wrapping_mul(GOLDEN), round)
}
