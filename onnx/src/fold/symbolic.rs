//! The primitives on small tensors whose elements are expressions of sizes.

use tenfuse_ir::{
    BinaryOp, Builder, CompareOp, Condition, DType, Op, Result, Size, Tensor, TensorType, UnaryOp,
    Value, interp,
};

use super::folder::Folder;
use super::ratio::{Known, Ratio};

/// The elements of `value` from those of its operands, if sizes can express them.
pub(super) fn evaluate(
    folder: &Folder,
    b: &mut Builder,
    value: Value,
    operands: &[&Known],
) -> Result<Option<Vec<Ratio>>> {
    let node = b[value].clone();
    let moved = match &node.op {
        Op::Sizes(sizes) => return Ok(Some(sizes.iter().cloned().map(Ratio::from).collect())),
        Op::Reshape(_) => return Ok(operands[0].ratios()),
        Op::Concat(_) | Op::Pad(_) => operands.len(),
        Op::Scatter(_, None) => 2,
        Op::Gather(_) => 1,
        op => op.is_view().into(),
    };
    if moved > 0 {
        return rearrange(b, value, operands, moved);
    }

    let operands: Option<Vec<Vec<Ratio>>> = operands.iter().map(|known| known.ratios()).collect();
    let Some(operands) = operands else { return Ok(None) };
    let mut algebra = Algebra { dtype: b.dtype(node.inputs[0]), folder, b };
    match &node.op {
        Op::Reduce(op, _) if node.ty.count() == 1 => {
            let mut total = operands[0][0].clone();
            for element in &operands[0][1..] {
                let Some(next) = algebra.binary(op.binary(), &total, element)? else {
                    return Ok(None);
                };
                total = next;
            }
            Ok(Some(vec![total]))
        }
        op if op.is_elementwise() => (0..operands[0].len())
            .map(|at| algebra.apply(op, &operands.iter().map(|x| &x[at]).collect::<Vec<_>>()))
            .collect(),
        _ => Ok(None),
    }
}

/// Has the interpreter move the serial numbers of the elements of the first `moved` operands.
fn rearrange(
    b: &Builder,
    value: Value,
    operands: &[&Known],
    moved: usize,
) -> Result<Option<Vec<Ratio>>> {
    let node = &b[value];
    let (mut pool, mut tensors) = (Vec::new(), Vec::new());
    for (index, (&input, known)) in node.inputs.iter().zip(operands).enumerate() {
        tensors.push(match (known, known.ratios(), b[input].ty.static_shape()) {
            (_, Some(ratios), Some(shape)) if index < moved => {
                let first = pool.len() as i64;
                pool.extend(ratios);
                Tensor::new(&shape, (first..pool.len() as i64).collect())?
            }
            (Known::Constant(indices), ..) if index >= moved => indices.clone(),
            _ => return Ok(None),
        });
    }
    let ty = TensorType::new(DType::I64, &node.ty.shape);
    let numbers = interp::evaluate(&node.op, &ty, &tensors.iter().collect::<Vec<_>>())?;
    Ok(Some(numbers.values::<i64>()?.iter().map(|&at| pool[at as usize].clone()).collect()))
}

/// Arithmetic on single elements of one type.
struct Algebra<'a> {
    dtype: DType,
    folder: &'a Folder,
    b: &'a mut Builder,
}

impl Algebra<'_> {
    fn apply(&mut self, op: &Op, operands: &[&Ratio]) -> Result<Option<Ratio>> {
        match (op, operands) {
            (Op::Cast(dtype), [x]) => self.cast(x, *dtype),
            (Op::Unary(UnaryOp::Neg), [x]) => Ok(x.negated()),
            (Op::Unary(op @ (UnaryOp::Floor | UnaryOp::Ceil)), [x]) => {
                Ok(x.rounded(self.b, self.folder, *op == UnaryOp::Ceil)?.map(Ratio::from))
            }
            (Op::Binary(op), [x, y]) => self.binary(*op, x, y),
            _ => {
                let whole: Option<Vec<Size>> = operands.iter().map(|x| x.whole()).collect();
                Ok(whole.and_then(|whole| self.logic(op, &whole)).map(Ratio::from))
            }
        }
    }

    fn logic(&self, op: &Op, operands: &[Size]) -> Option<Size> {
        let not = |x: &Size| Size::ONE - x;
        Some(match (op, operands) {
            (Op::Unary(UnaryOp::Abs), [x]) => x.maximum(-x),
            (Op::Unary(UnaryOp::Not), [x]) if self.dtype == DType::Bool => not(x),
            (Op::Compare(CompareOp::Lt), [x, y]) => self.less(x, y),
            (Op::Compare(CompareOp::Le), [x, y]) => not(&self.less(y, x)),
            (Op::Compare(CompareOp::Ne), [x, y]) => self.differ(x, y),
            (Op::Compare(CompareOp::Eq), [x, y]) => not(&self.differ(x, y)),
            (Op::Select, [condition, x, y]) => condition * x + not(condition) * y,
            _ => return None,
        })
    }

    fn less(&self, x: &Size, y: &Size) -> Size {
        let nonnegative = |size| self.folder.is_nonnegative(size);
        match (x.as_const(), y.as_const()) {
            (Some(..0), _) if nonnegative(y) => Size::ONE,
            (_, Some(..=0)) if nonnegative(x) => Size::ZERO,
            _ => x.less(y),
        }
    }

    fn differ(&self, x: &Size, y: &Size) -> Size {
        self.less(x, y) + self.less(y, x)
    }

    fn cast(&mut self, x: &Ratio, to: DType) -> Result<Option<Ratio>> {
        let size = match x.whole() {
            _ if to.is_float() => return Ok(x.whole().map(Ratio::from)),
            Some(x) if to == DType::Bool => Some(self.differ(&x, &Size::ZERO)),
            Some(x) if !self.dtype.is_float() => Some(x),
            None if to == DType::Bool => None,
            // Truncating rounds down above zero and up below it.
            _ if self.folder.is_nonnegative(&x.numerator) => {
                x.rounded(self.b, self.folder, false)?
            }
            _ => {
                let (down, up) =
                    (x.rounded(self.b, self.folder, false)?, x.rounded(self.b, self.folder, true)?);
                let both = down.zip(up);
                both.map(|(down, up)| if down == up { up } else { down.maximum(0) + up.minimum(0) })
            }
        };
        size.map_or(Ok(None), |size| self.within(size, to))
    }

    /// An integer result, unless it may wrap.
    fn within(&mut self, size: Size, dtype: DType) -> Result<Option<Ratio>> {
        if dtype == DType::I32 && size.as_const().is_none() {
            let complaint = "a size does not fit the 32 bits that the model computes it in";
            for fits in [Condition::at_most(&size, i32::MAX), Condition::at_most(i32::MIN, &size)] {
                if self.folder.presume(self.b, fits, complaint)? != Some(true) {
                    return Ok(None);
                }
            }
        }
        Ok(Some(size.into()))
    }

    fn binary(&mut self, op: BinaryOp, x: &Ratio, y: &Ratio) -> Result<Option<Ratio>> {
        match op {
            _ if !self.dtype.is_float() => {}
            BinaryOp::Add => return Ok(x.plus(y)),
            BinaryOp::Sub => return Ok(y.negated().and_then(|y| x.plus(&y))),
            BinaryOp::Mul => return Ok(x.times(y)),
            BinaryOp::Div => return Ok(x.over(y)),
            _ => {}
        }
        let Some((x, y)) = x.whole().zip(y.whole()) else { return Ok(None) };
        let is_bool = self.dtype == DType::Bool;
        let size = match (op, y.as_const()) {
            (BinaryOp::Add, _) => x + y,
            (BinaryOp::Sub, _) => x - y,
            (BinaryOp::Mul, _) => x * y,
            (BinaryOp::Max, _) => x.maximum(y),
            (BinaryOp::Min, _) => x.minimum(y),
            (BinaryOp::And, _) if is_bool => x * y,
            (BinaryOp::Or, _) if is_bool => &x + &y - x * y,
            (BinaryOp::Xor, _) if is_bool => &x + &y - x * y * 2,
            (BinaryOp::Pow, Some(exponent @ 0..=4)) => (0..exponent).map(|_| &x).product(),
            (BinaryOp::Div, Some(..0)) => -self.truncating(&x, &-y, Size::floor_div)?,
            (BinaryOp::Rem, Some(..0)) => self.truncating(&x, &-y, Size::modulo)?,
            (_, Some(0)) => return Ok(None),
            (BinaryOp::Div, _) if self.folder.is_nonnegative(&y) => {
                self.truncating(&x, &y, Size::floor_div)?
            }
            (BinaryOp::Rem, _) if self.folder.is_nonnegative(&y) => {
                self.truncating(&x, &y, Size::modulo)?
            }
            _ => return Ok(None),
        };
        self.within(size, self.dtype)
    }

    /// A quotient or remainder that is odd in `x`, from the one that rounds down.
    fn truncating(&mut self, x: &Size, y: &Size, floor: fn(&Size, Size) -> Size) -> Result<Size> {
        self.b.require(Condition::at_most(1, y), "a size is divided by zero")?;
        if self.folder.is_nonnegative(x) || x.exact_div(y).is_some() {
            return Ok(floor(x, y.clone()));
        }
        Ok(floor(&x.maximum(0), y.clone()) - floor(&(-x).maximum(0), y.clone()))
    }
}
