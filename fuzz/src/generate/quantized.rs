//! Products of quantised operands as importers spell them, with [near misses](super::slips).

use tenfuse_ir::BinaryOp::{Mul, Sub};
use tenfuse_ir::graph::{BlockMatrix, BlockSpec};
use tenfuse_ir::{DType, Op, Result, Scalar, Size, Tensor, Value};

use super::Generator;

impl Generator {
    fn byte_type(&mut self) -> DType {
        if self.slips() { DType::I16 } else { self.rng.pick(&[DType::U8, DType::I8]) }
    }

    /// Codes as i32, less a zero point that may change along `axis`.
    fn centred(&mut self, codes: Value, axis: usize) -> Result<Value> {
        let wide = self.b.cast(codes, DType::I32)?;
        let is_astray = self.slips_plausibly();
        let axis = if is_astray { self.axis(codes)? } else { axis };
        let zero = match if is_astray { 1 } else { self.rng.below(4) } {
            0 => return self.near(wide),
            1 => self.per_channel(codes, axis)?,
            _ => {
                let dtype = if self.slips() { self.byte_type() } else { self.b.dtype(codes) };
                self.fresh(dtype, &[])?
            }
        };
        let zero = self.b.cast(zero, DType::I32)?;
        self.near_binary(Sub, wide, zero)
    }

    /// The same, or if `is_real` the floats that they stand for.
    fn coded(&mut self, codes: Value, axis: usize, is_real: bool) -> Result<Value> {
        let steps = self.centred(codes, axis)?;
        if !is_real {
            return Ok(steps);
        }
        let steps = self.b.cast(steps, DType::F32)?;
        let axis = if self.slips_plausibly() { self.axis(codes)? } else { axis };
        let scale = match self.rng.chance(2) {
            true => self.per_channel(steps, axis)?,
            false => self.b.number(steps, 0.3),
        };
        self.near_binary(Mul, steps, scale)
    }

    pub(super) fn integer_product(&mut self, x: Value) -> Result<Value> {
        let x = self.with_rank(x, self.b.shape(x).len().max(2))?;
        let (is_conv, is_real) = (self.rng.chance(2), self.rng.chance(2));
        let x = if is_conv { self.image(x)? } else { x };
        let x = if self.b.dtype(x).is_float() { self.b.binary_with(Mul, x, 90.0)? } else { x };
        let [left, right] = [self.byte_type(), self.byte_type()];
        let (codes, shape) = (self.b.cast(x, left)?, self.shape(x));
        let (product, axis) = if is_conv {
            let (conv, filter) = self.geometry(codes)?;
            let weights = self.weights(right, &filter)?;
            let factors = [self.coded(codes, 0, is_real)?, self.coded(weights, 0, is_real)?];
            (self.b.add(conv, &factors)?, 1)
        } else {
            let (last, width) = (shape.len() - 1, self.size());
            let batch = if self.rng.chance(5) { &shape[..last - 1] } else { &[] };
            let weights = self.weights(right, &[batch, &[shape[last].clone(), width]].concat())?;
            let (rows, columns) = (
                self.coded(codes, last - 1, is_real)?,
                self.coded(weights, batch.len() + 1, is_real)?,
            );
            (self.b.matmul(rows, columns)?, last)
        };
        if !is_real && self.rng.chance(3) {
            return Ok(product);
        }
        let real = self.b.cast(product, DType::F32)?;
        let real = self.b.binary_with(Mul, real, 1e-4)?;
        self.epilogue(real, axis)
    }

    /// A constant of codes from a range of this length, of which one may lie past 4 bits.
    fn codes(&mut self, dtype: DType, range: usize, shape: [usize; 2]) -> Result<Value> {
        let (count, low) =
            (shape[0] * shape[1], -(range as i128) / 2 * i128::from(dtype.is_signed()));
        let stray = self.slips_plausibly().then(|| self.rng.below(count.max(1)));
        let codes = (0..count).map(|at| if stray == Some(at) { 16 } else { self.rng.below(range) });
        let codes = codes.map(|code| Scalar::from_int(dtype, code as i128 + low));
        self.b.add(Op::Constant(Tensor::from_scalars(dtype, &shape, codes)?), &[])
    }

    /// Repeats each position along `axis` to make a block, and keeps `depth` of them.
    fn in_blocks(&mut self, x: Value, axis: usize, block: usize, depth: usize) -> Result<Value> {
        // Tiling the scales, where they should be interleaved, is the near miss.
        let (mut shape, inner) = (self.shape(x), axis + usize::from(!self.slips_plausibly()));
        let mut split = shape.clone();
        split.insert(inner, Size::ONE);
        let x = self.b.reshape(x, &split)?;
        split[inner] = block.into();
        shape[axis] = &shape[axis] * block;
        let repeated = self.b.broadcast_to(x, &split)?;
        let repeated = self.b.reshape(repeated, &shape)?;
        self.stepped(repeated, axis, Size::ZERO, 1, depth.into())
    }

    pub(super) fn block_product(&mut self, x: Value) -> Result<Value> {
        let block = if self.slips() { 4 } else { self.rng.pick(&[8, 8, 16, 32]) };
        let mut shape = self.shape(x);
        let x = match shape.last().and_then(Size::as_usize).filter(|&depth| depth > block) {
            Some(_) => self.b.cast(x, DType::F32)?,
            None => {
                let depth = block * (1 + self.rng.below(3)) + self.rng.pick(&[0, 0, 0, 3]);
                shape = vec![self.size(), depth.into()];
                self.fresh(DType::F32, &shape)?
            }
        };
        let (depth, width) = (shape[shape.len() - 1].as_usize().unwrap_or(0), self.extent());
        let (block, range) = (self.rng.pick(&[block, block, depth]), self.rng.pick(&[16, 16, 256]));
        let (axis, dtype) = (self.rng.below(2), self.rng.pick(&[DType::U8, DType::I8]));
        let stored = |rows: usize| if axis == 0 { [rows, width] } else { [width, rows] };
        let (codes, blocks) =
            (self.codes(dtype, range, stored(depth))?, stored(depth.div_ceil(block)));
        let mut steps = self.b.cast(codes, DType::I32)?;
        if !self.rng.chance(3) {
            let zero = if self.rng.chance(2) {
                let zero = self.codes(dtype, range, blocks)?;
                self.in_blocks(zero, axis, block, depth)?
            } else {
                self.b.number(codes, self.rng.pick(&[8.0, 8.0, 0.0, 3.0]))
            };
            let zero = self.b.cast(zero, DType::I32)?;
            steps = self.near_binary(Sub, steps, zero)?;
        }
        let scale = self.constant(DType::F32, &blocks)?;
        let (steps, scale) =
            (self.b.cast(steps, DType::F32)?, self.in_blocks(scale, axis, block, depth)?);
        let weights = self.near_binary(Mul, steps, scale)?;
        let weights = self.b.permute(weights, &[axis, 1 - axis])?;
        if width > 0 && self.rng.chance(4) {
            let indices = vec![self.rng.below(width) as i64, -1 - self.rng.below(width) as i64];
            let indices = self.b.add(Op::Constant(Tensor::new(&[2], indices)?), &[])?;
            let embedded = self.b.take(weights, indices, 1)?;
            return self.b.binary_with(Mul, embedded, 1.0 / range as f64);
        }
        let product = self.b.matmul(x, weights)?;
        let product = self.epilogue(product, shape.len() - 1)?;
        self.b.binary_with(Mul, product, 1.0 / range as f64)
    }

    /// A product with weights that are already packed, as MatMulNBits and the quantiser make it.
    pub(super) fn coded_product(&mut self, x: Value) -> Result<Value> {
        let block = if self.slips() { 4 } else { self.rng.pick(&[16, 16, 32, 48]) };
        let spec = BlockSpec::new(self.rng.pick(&[2, 4, 8]), block).rounding(self.rng.chance(2));
        let (x, depth) = match self.b.shape(x).last().and_then(Size::as_usize) {
            Some(depth @ 1..) => (self.b.cast(x, DType::F32)?, depth),
            _ => {
                let depth = 1 + self.rng.below(3 * block);
                let shape = [self.size(), depth.into()];
                (self.fresh(DType::F32, &shape)?, depth)
            }
        };
        let (width, blocks, range) = (self.extent(), depth.div_ceil(block), 1 << spec.bits);
        let codes = self.codes(DType::U8, 256, [width, blocks * block * spec.bits / 8])?;
        let dtype = self.rng.pick(&[DType::F32, DType::F16]);
        let scale = self.constant(dtype, &[width, blocks])?;
        let zero = self.rng.chance(2).then(|| self.codes(DType::U8, range, [width, blocks]));
        let matrix = BlockMatrix { spec, depth, codes, scale, zero: zero.transpose()? };
        let product = matrix.product(&mut self.b, x)?;
        let mut product = self.epilogue(product, self.b.shape(x).len() - 1)?;
        if let Some(axis) =
            self.b.shape(product).len().checked_sub(2).filter(|_| self.rng.chance(3))
        {
            let rows = self.b.shape(product)[axis].clone();
            let last = rows.minimum(1);
            product = self.stepped(product, axis, rows - &last, 1, last)?;
        }
        self.b.binary_with(Mul, product, 1.0 / range as f64)
    }
}
