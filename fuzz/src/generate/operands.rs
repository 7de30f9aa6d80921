//! Sizes, types, axes and further operands for a step.

use tenfuse_ir::{BinaryOp, DType, Op, Result, Scalar, Size, TensorType, Value, ensure};

use super::Generator;
use crate::data::{N_OR_1, tensor};

impl Generator {
    pub(super) fn dtype(&mut self) -> DType {
        if self.rng.chance(3) { self.float } else { self.rng.pick(DType::ALL) }
    }

    /// A constant size, often just off a multiple of a vector or a tile.
    pub(super) fn extent(&mut self) -> usize {
        match self.rng.below(60) {
            0 if !self.is_smooth => 0,
            0..36 if self.is_large => {
                self.rng.pick(&[15, 16, 24, 31, 32, 48, 64, 65, 96, 130, 257, 520])
            }
            0..10 => self.rng.pick(&[12, 16, 17, 24, 33]),
            _ => self.rng.pick(&[1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8]),
        }
    }

    pub(super) fn size(&mut self) -> Size {
        match self.rng.below(20) {
            0..4 => "n".into(),
            4..6 => "m".into(),
            6 => Size::symbol("n") * (1 + self.rng.below(3)) + self.rng.below(3),
            _ => self.extent().into(),
        }
    }

    /// A shape that leaves later steps room to grow.
    pub(super) fn any_shape(&mut self) -> Vec<Size> {
        loop {
            let rank = self.rng.pick(&[0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 4, 4, 4, 4, 4, 5]);
            let shape: Vec<Size> = (0..rank).map(|_| self.size()).collect();
            let share = if self.is_large { 1 } else { 3 };
            if self.bound(&shape.iter().product()) <= self.most_elements() / share {
                return shape;
            }
        }
    }

    pub(super) fn shape(&self, x: Value) -> Vec<Size> {
        self.b.shape(x).to_vec()
    }

    pub(super) fn axis(&mut self, x: Value) -> Result<usize> {
        let rank = self.b.shape(x).len();
        ensure!(rank > 0, Model, "a scalar has no axis");
        Ok(self.rng.below(rank))
    }

    /// Some axes: often the last alone, as in most models.
    pub(super) fn axes(&mut self, x: Value) -> Result<Vec<usize>> {
        let (forced, rank) = (self.axis(x)?, self.b.shape(x).len());
        Ok(match self.rng.below(6) {
            0 | 1 => vec![rank - 1],
            2 => (forced..rank).collect(),
            _ => (0..rank).filter(|&axis| axis == forced || self.rng.chance(3)).collect(),
        })
    }

    pub(super) fn as_float(&mut self, x: Value) -> Result<Value> {
        if self.b.dtype(x).is_float() { Ok(x) } else { self.b.cast(x, self.float) }
    }

    /// `x` with this many axes: the first are merged, or some of size 1 are added.
    pub(super) fn with_rank(&mut self, x: Value, rank: usize) -> Result<Value> {
        let mut shape = self.shape(x);
        while shape.len() < rank {
            shape.insert(0, Size::ONE);
        }
        let merged = shape.drain(..shape.len() + 1 - rank).product();
        shape.insert(0, merged);
        self.b.reshape(x, &shape)
    }

    /// A constant or a weight.
    pub(super) fn constant(&mut self, dtype: DType, shape: &[usize]) -> Result<Value> {
        ensure!(
            shape.iter().product::<usize>() as i64 <= self.most_elements(),
            Memory,
            "too large"
        );
        let hostile = !self.is_smooth && self.rng.chance(24);
        let tensor = tensor(&mut self.rng, dtype, shape, hostile)?;
        self.named += 1;
        let name = format!("w{}", self.named);
        let is_weight = self.rng.chance(4);
        self.b
            .add(if is_weight { Op::weight(name, tensor, true) } else { Op::Constant(tensor) }, &[])
    }

    /// New elements: a constant or an input where the shape allows, and else a formula of positions.
    pub(super) fn fresh(&mut self, dtype: DType, shape: &[Size]) -> Result<Value> {
        let (ty, is_outermost) = (TensorType::new(dtype, shape), self.scope.depth == 0);
        ensure!(self.bound(&ty.count()) <= self.most_elements(), Memory, "too large");
        if let Some(shape) = ty.static_shape().filter(|_| !is_outermost || !self.rng.chance(3)) {
            return self.constant(dtype, &shape);
        }
        let name = format!("x{}", self.b.inputs().len());
        if is_outermost && let Ok(input) = self.b.input(&name, ty.clone(), None) {
            return Ok(input);
        }
        let positions = self.b.add(Op::Iota(ty.count()), &[])?;
        let positions = self.b.reshape(positions, shape)?;
        let spread =
            self.b.binary_with(BinaryOp::Mul, positions, 1.0 + self.rng.below(10) as f64)?;
        let spread = self.b.binary_with(BinaryOp::Rem, spread, 11.0)?;
        let centred = self.b.binary_with(BinaryOp::Sub, spread, 5.0)?;
        let cast = self.b.cast(centred, dtype)?;
        if dtype.is_float() { self.b.binary_with(BinaryOp::Mul, cast, 0.375) } else { Ok(cast) }
    }

    /// New elements behind a view or a widening, as exporters leave weights.
    pub(super) fn weights(&mut self, dtype: DType, shape: &[Size]) -> Result<Value> {
        let order = self.rng.order(shape.len());
        let shuffled: Vec<Size> = order.iter().map(|&axis| shape[axis].clone()).collect();
        match self.rng.below(10) {
            0 | 1 => {
                let stored = self.weights(dtype, &shuffled)?;
                let back =
                    (0..shape.len()).filter_map(|axis| order.iter().position(|&a| a == axis));
                self.b.permute(stored, &back.collect::<Vec<_>>())
            }
            2 => {
                let stored = self.weights(dtype, &shuffled)?;
                self.b.reshape(stored, shape)
            }
            3 if !shape.is_empty() => {
                let (axis, step) = (order[0], self.rng.pick(&[1, 1, 2, -1]));
                let mut longer = shape.to_vec();
                longer[axis] = &shape[axis] * i64::abs(step) + 2;
                let start = if step > 0 { Size::ONE } else { shape[axis].clone() };
                let stored = self.fresh(dtype, &longer)?;
                self.stepped(stored, axis, start, step, shape[axis].clone())
            }
            4 if dtype == DType::F32 && !self.is_smooth => {
                let half = self.rng.pick(&[DType::F16, DType::BF16]);
                let stored = self.fresh(half, shape)?;
                self.b.cast(stored, dtype)
            }
            _ => self.fresh(dtype, shape),
        }
    }

    /// Something of the type and shape of `x`: an earlier value, or a broadcast of new elements.
    pub(super) fn partner(&mut self, x: Value) -> Result<Value> {
        let (dtype, shape) = (self.b.dtype(x), self.shape(x));
        let fits = |&other: &Value| {
            let own = self.b.shape(other);
            own.len() <= shape.len()
                && own.iter().rev().zip(shape.iter().rev()).all(|(a, b)| a == b || *a == 1)
        };
        let earlier: Vec<Value> = self.scope.pool.iter().copied().filter(fits).collect();
        let others = earlier.iter().filter(|&&other| other != x).count();
        let narrow = if !earlier.is_empty() && self.rng.below(8) < 1 + 2 * others.min(2) {
            let chosen = self.rng.pick(&earlier);
            self.b.cast(chosen, dtype)?
        } else {
            let thinned = shape.iter().map(|size| match self.rng.below(6) {
                0 | 1 => Size::ONE,
                2 if *size == Size::symbol("n") => N_OR_1.into(),
                _ => size.clone(),
            });
            let thinned: Vec<Size> = thinned.collect();
            self.fresh(dtype, &thinned)?
        };
        self.b.broadcast_to(narrow, &shape)
    }

    /// New elements that change along one axis of `x`, in its type and rank.
    pub(super) fn per_channel(&mut self, x: Value, axis: usize) -> Result<Value> {
        let shape = self.shape(x);
        let vector = self.fresh(self.b.dtype(x), &shape[axis..=axis])?;
        self.b.along(vector, axis, shape.len())
    }

    /// An i64 scalar from 0 to `most` that depends on data.
    pub(super) fn count_up_to(&mut self, most: &Size) -> Result<Value> {
        let raw = self.fresh(DType::U8, &[])?;
        let (raw, limit) =
            (self.b.cast(raw, DType::I64)?, self.b.size_value(&(most + 1), DType::I64)?);
        self.b.binary(BinaryOp::Rem, raw, limit)
    }

    /// A scalar that a rewrite might take for a special case.
    pub(super) fn notable(&mut self, dtype: DType) -> Value {
        let numbers = [0.0, -0.0, 1.0, 1.0, -1.0, 2.0, 3.0, 4.0, 0.5, 0.25, 0.1, -2.0, 6.0, 7.0];
        let number = match !self.is_smooth && self.rng.chance(8) {
            true => crate::data::extreme(&mut self.rng, dtype),
            false => Scalar::from_f64(dtype, self.rng.pick(&numbers)),
        };
        self.b.scalar(number)
    }
}
