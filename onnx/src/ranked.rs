//! Tensors whose rank depends on data.

use tenfuse_ir::graph::Span;
use tenfuse_ir::{BinaryOp, Builder, Condition, DType, Op, ReduceOp, Result, Scalar, Size, Value};

use crate::fold::Folder;

const MOST_RANKS: usize = 8;

/// A tensor for each rank that there may be. All but the real one are tiny and mean nothing.
#[derive(Clone)]
pub(crate) struct Ranked {
    /// The real rank, as a rank-0 i64.
    pub rank: Value,
    /// In ascending order of rank.
    pub choices: Vec<Value>,
}

/// 1 if a size is this number, and else 0.
pub(crate) fn is_equal(size: &Size, number: i64) -> Size {
    size.less(number + 1) - size.less(number)
}

impl Ranked {
    /// A tensor that has no choice.
    pub fn of(b: &mut Builder, value: Value) -> Self {
        let rank = b.scalar(Scalar::from_int(DType::I64, b[value].ty.rank() as i128));
        Self { rank, choices: vec![value] }
    }

    pub fn ranks(&self, b: &Builder) -> Vec<usize> {
        self.choices.iter().map(|&value| b[value].ty.rank()).collect()
    }

    /// The real rank.
    pub fn measured(&self, b: &mut Builder, folder: &mut Folder) -> Result<Size> {
        Ok(folder.sizes(b, self.rank)?.remove(0))
    }

    /// Keeps the lowest few ranks, since a loop may add an axis in every iteration.
    pub fn limit(&mut self, b: &mut Builder, folder: &mut Folder) -> Result<()> {
        if self.choices.len() <= MOST_RANKS {
            return Ok(());
        }
        self.choices.truncate(MOST_RANKS);
        let fits = Condition::at_most(self.measured(b, folder)?, self.ranks(b)[MOST_RANKS - 1]);
        b.require(fits, "a rank that changes in a loop is too high")
    }

    /// The choice with the usual rank, or else the highest, unless nothing may be presumed.
    pub fn presumed(
        &self,
        b: &mut Builder,
        folder: &mut Folder,
        usual: Option<usize>,
    ) -> Result<Option<Value>> {
        let ranks = self.ranks(b);
        let at = ranks.iter().position(|&rank| Some(rank) == usual).unwrap_or(ranks.len() - 1);
        let is_usual = Condition::equal(self.measured(b, folder)?, ranks[at]);
        let holds = folder.presume_rank_if_allowed(b, is_usual, "a tensor has another rank")?;
        Ok((holds == Some(true)).then_some(self.choices[at]))
    }

    /// The real tensor's elements and its shape, each as a vector.
    pub fn flattened(&self, b: &mut Builder, folder: &mut Folder) -> Result<[Value; 2]> {
        let (rank, mut parts) = (self.measured(b, folder)?, [Vec::new(), Vec::new()]);
        for &choice in &self.choices {
            let ty = b[choice].ty.clone();
            let is_real = is_equal(&rank, ty.rank() as i64);
            let vectors =
                [b.reshape(choice, &[ty.count()])?, b.add(Op::Sizes(ty.shape.to_vec()), &[])?];
            for (parts, vector) in parts.iter_mut().zip(vectors) {
                parts.push(b.slice(vector, 0, Span::new(0, b[vector].ty.count() * &is_real))?);
            }
        }
        Ok([b.concat(&parts[0], 0)?, b.concat(&parts[1], 0)?])
    }

    /// Completes what a loop has collected, where `rank` is that of each iteration.
    pub fn stacked(&mut self, b: &mut Builder) -> Result<()> {
        let lowest = self.ranks(b)[0] as f64 - 1.0;
        let highest = b.reduce(ReduceOp::Max, self.rank, &[0])?;
        let highest = b.reshape(highest, &[])?;
        let highest = b.binary_with(BinaryOp::Max, highest, lowest)?;
        self.rank = b.binary_with(BinaryOp::Add, highest, 1.0)?;
        Ok(())
    }
}
