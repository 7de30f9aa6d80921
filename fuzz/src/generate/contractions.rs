//! Matrix products, convolutions and attention, with what usually follows them.

use tenfuse_ir::BinaryOp::{Add, Mul};
use tenfuse_ir::graph::ConvSpec;
use tenfuse_ir::{CompareOp, Composite, DType, Op, Real, Result, Size, Value, error};

use super::Generator;

impl Generator {
    /// Scales floats so that a sum of `depth` products stays of order 1.
    fn tamed(&mut self, x: Value, depth: &Size) -> Result<Value> {
        let wanted = self.b.dtype(x).is_float() && (self.is_smooth || self.rng.chance(3));
        let factor = (self.bound(depth).max(1) as f64).sqrt().recip() / 2.0;
        if wanted { self.b.binary_with(Mul, x, factor) } else { Ok(x) }
    }

    /// A bias, a scale and a shift for each channel, a residual and an activation, or some of them.
    pub(super) fn epilogue(&mut self, mut x: Value, axis: usize) -> Result<Value> {
        if self.is_smooth {
            return Ok(x);
        }
        for op in [Add, Mul, Add] {
            if self.rng.chance(2) {
                let axis = if self.slips_plausibly() { self.axis(x)? } else { axis };
                let operand = self.per_channel(x, axis)?;
                let operand = self.near(operand)?;
                x = self.near_binary(op, x, operand)?;
            }
        }
        if axis == 1 && self.b.dtype(x).is_float() && self.rng.chance(5) {
            x = self.batch_norm(x)?;
        }
        if self.rng.chance(4) {
            let residual = self.partner(x)?;
            x = self.near_binary(Add, x, residual)?;
        }
        if self.rng.chance(3) { self.activation(x).or(Ok(x)) } else { Ok(x) }
    }

    /// Integers have no routine, so most are cast.
    fn factor(&mut self, x: Value) -> Result<Value> {
        if self.b.dtype(x).is_integer() && self.rng.chance(3) { Ok(x) } else { self.as_float(x) }
    }

    pub(super) fn dot(&mut self, x: Value) -> Result<Value> {
        let x = self.factor(x)?;
        let x = self.with_rank(x, self.b.shape(x).len().max(2))?;
        let (dtype, shape) = (self.b.dtype(x), self.shape(x));
        let (rank, width) = (shape.len(), self.size());
        let (batch, [rows, depth]) = (&shape[..rank - 2], [2, 1].map(|back| &shape[rank - back]));
        let thinned =
            batch.iter().map(|size| if self.rng.chance(3) { Size::ONE } else { size.clone() });
        let batch: Vec<Size> = thinned.collect();
        let batch = if self.rng.chance(3) { &batch[..] } else { &[] };
        let product = match self.rng.below(8) {
            0 => {
                let y = self.partner(x)?;
                let y = self.b.transpose(y)?;
                self.b.matmul(x, y)?
            }
            1 => {
                let left = self.weights(dtype, &[batch, &[width, rows.clone()]].concat())?;
                self.b.matmul(left, x)?
            }
            _ => {
                let right = self.weights(dtype, &[batch, &[depth.clone(), width]].concat())?;
                self.b.matmul(x, right)?
            }
        };
        let product = self.near(product)?;
        let finished = self.epilogue(product, rank - 1)?;
        self.tamed(finished, depth)
    }

    /// `x` as a batch of images with a fixed number of channels, or a new one. Large graphs mostly
    /// get new ones, which have the many channels that Winograd's method needs.
    pub(super) fn image(&mut self, x: Value) -> Result<Value> {
        let (dtype, shape) = (self.b.dtype(x), self.shape(x));
        let fits = (3..=5).contains(&shape.len()) && shape[1].as_const().is_some();
        if fits && (!self.is_large || self.rng.chance(3)) {
            return Ok(x);
        }
        let batch = self.rng.pick(&[1.into(), 1.into(), 2.into(), Size::symbol("m").minimum(2)]);
        let mut shape = vec![batch, self.extent().min(70).into()];
        for _ in 0..self.rng.pick(&[1, 2, 2, 2, 2, 2, 3]) {
            let most = if self.is_large { 17 } else { 7 };
            let side =
                if self.rng.chance(2) { Size::symbol("n").minimum(most) } else { Size::from(most) };
            shape.push(side + 1 - self.rng.below(2));
        }
        let image = self.fresh(dtype, &shape)?;
        if self.rng.chance(2) { Ok(image) } else { self.b.composite(Composite::Relu, &[image]) }
    }

    /// A convolution of an image, and the shape of its weights.
    pub(super) fn geometry(&mut self, image: Value) -> Result<(Op, Vec<Size>)> {
        let shape = self.shape(image);
        let channels = shape[1].as_usize().ok_or_else(|| error!(Model, "the channels vary"))?;
        let is_plain = self.rng.chance(if self.is_large { 2 } else { 5 });
        let groups = [1, 1, 1, channels, channels, 2, 4].into_iter();
        let groups: Vec<usize> = groups.filter(|&g| g > 0 && channels.is_multiple_of(g)).collect();
        let groups = if is_plain { 1 } else { self.rng.pick(&groups) };
        let outputs =
            if groups == 1 { self.extent() } else { groups * self.rng.pick(&[1, 1, 1, 2, 3]) };
        let mut filter = vec![outputs.into(), (channels / groups).into()];
        let (mut padding, mut strides, mut dilations) = (Vec::new(), Vec::new(), Vec::new());
        let usual = self.rng.pick(&[1, 1, 2, 3, 3, 3, 5]);
        for _ in 2..shape.len() {
            let window = if self.rng.chance(5) { 1 + self.rng.below(4) } else { usual };
            let (window, stride, dilation) = match is_plain {
                true => (3, 1, 1),
                false => {
                    (window, self.rng.pick(&[1, 1, 1, 2, 2, 3]), self.rng.pick(&[1, 1, 1, 1, 2]))
                }
            };
            let mut amount = || match self.rng.below(12) {
                0 => Size::symbol("m").modulo(3),
                1..4 => self.rng.below(4).into(),
                _ => (window / 2 * dilation).into(),
            };
            padding.push((amount(), amount()));
            filter.push(window.into());
            strides.push(stride);
            dilations.push(dilation);
        }
        Ok((Op::Conv(ConvSpec::new(padding, strides, dilations, groups)), filter))
    }

    pub(super) fn conv(&mut self, x: Value) -> Result<Value> {
        let x = self.factor(x)?;
        let image = self.image(x)?;
        let (conv, filter) = self.geometry(image)?;
        let weights = self.weights(self.b.dtype(x), &filter)?;
        let result = self.b.add(conv, &[image, weights])?;
        let result = self.near(result)?;
        let finished = self.epilogue(result, 1)?;
        self.tamed(finished, &filter[1..].iter().product())
    }

    /// Keys or values for a query. Their heads may be fewer, and repeated.
    fn heads(&mut self, query: Value, matrix: [&Size; 2], repeats: usize) -> Result<Value> {
        let (dtype, mut shape) = (self.b.dtype(query), self.shape(query));
        let batch = shape.len() - 2;
        shape.splice(batch.., matrix.map(Size::clone));
        let fewer = shape[..batch].last().and_then(|heads| heads.exact_div(&repeats.into()));
        let Some(fewer) = fewer.filter(|_| repeats > 1) else { return self.weights(dtype, &shape) };
        let mut split = [&shape[..batch - 1], &[fewer, Size::ONE], &shape[batch..]].concat();
        // Tiling the heads, where they should be interleaved, is the near miss.
        let axis = batch - usize::from(self.rng.chance(4));
        split.swap(axis, batch);
        let stored = self.fresh(dtype, &split)?;
        split[axis] = repeats.into();
        let repeated = self.b.broadcast_to(stored, &split)?;
        self.b.reshape(repeated, &shape)
    }

    /// Something to add to scores, which may rule out some keys or whole rows.
    fn mask(&mut self, scores: Value) -> Result<Value> {
        let (dtype, shape) = (self.b.dtype(scores), self.shape(scores));
        let allowed = match self.rng.below(3) {
            _ if self.is_smooth => return self.partner(scores),
            0 => return self.partner(scores),
            1 => self.triangle(scores)?,
            _ => {
                let first = shape.len() - 1 - self.rng.below(2);
                self.fresh(DType::Bool, &shape[first..])?
            }
        };
        let lowest = if dtype == DType::F16 { -6e4 } else { -3e38 };
        let barred = self.rng.pick(&[f64::NEG_INFINITY, f64::NEG_INFINITY, lowest, -1e4]);
        let (zero, barred) = (self.b.number(scores, 0.0), self.b.number(scores, barred));
        let mask = self.b.select(allowed, zero, barred)?;
        self.b.broadcast_to(mask, &shape)
    }

    /// `x`, at times with its batch axes merged.
    fn regrouped(&mut self, x: Value) -> Result<Value> {
        if self.rng.chance(4) { self.with_rank(x, 3) } else { Ok(x) }
    }

    fn maybe_scaled(&mut self, x: Value) -> Result<Value> {
        let factor = self.rng.pick(&[0.125, 0.3, 0.5, -0.25]);
        if self.is_smooth || self.rng.chance(2) { self.near_scaled(x, factor) } else { Ok(x) }
    }

    pub(super) fn attention(&mut self, x: Value) -> Result<Value> {
        let x = self.as_float(x)?;
        let query = self.with_rank(x, self.b.shape(x).len().clamp(2, 5))?;
        let (shape, repeats) = (self.shape(query), self.rng.pick(&[1, 1, 2, 3]));
        let (rank, keys) = (shape.len(), self.size());
        let width = if self.rng.chance(3) { self.size() } else { shape[rank - 1].clone() };
        let key = self.heads(query, [&keys, &shape[rank - 1]], repeats)?;
        let value = self.heads(query, [&keys, &width], repeats)?;

        let transposed = self.b.transpose(key)?;
        let factors = [self.maybe_scaled(query)?, self.maybe_scaled(transposed)?];
        let product = self.b.add(Op::Dot, &factors)?;
        if self.rng.chance(4) {
            let (scale, zero_nan) = (Real(self.rng.pick(&[0.125, 0.3, 1.0])), self.rng.chance(2));
            let mask = self.rng.chance(2).then(|| self.mask(product)).transpose()?;
            let inputs: Vec<Value> = [query, key, value].into_iter().chain(mask).collect();
            return self.b.composite(Composite::Attention { scale, zero_nan }, &inputs);
        }
        let scores = self.near(product)?;
        let scores = self.regrouped(scores)?;
        let mut scores = self.maybe_scaled(scores)?;
        for _ in 0..self.rng.below(3) {
            let mask = self.mask(scores)?;
            scores = self.near_binary(Add, scores, mask)?;
        }
        if self.slips_plausibly() {
            scores = self.near_scaled(scores, 0.5)?;
        }
        let scores = self.regrouped(scores)?;
        let axes = self.near_axes(scores, &[self.b.shape(scores).len() - 1])?;
        let weights = match !self.is_smooth && self.rng.chance(4) {
            true => self.softmax_over(scores, &axes)?,
            false => self.b.composite(Composite::Softmax(axes), &[scores])?,
        };
        let mut weights = self.near(weights)?;
        if self.rng.chance(3) {
            let test = if self.slips_plausibly() { CompareOp::Eq } else { CompareOp::Ne };
            let (other, zero) = (self.near(weights)?, self.near_number(weights, 0.0));
            let is_nan = self.b.compare(test, weights, other)?;
            weights = self.b.select(is_nan, zero, weights)?;
        }
        let weights = self.b.reshape(weights, &self.shape(product))?;
        self.b.add(Op::Dot, &[weights, value])
    }
}
