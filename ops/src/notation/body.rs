//! A traced body, and what can be told of its indices before it is lifted.

use rustc_hash::FxHashMap;
use tenfuse_ir::{CompareOp, Graph};

use super::indices::Indices;
use crate::prelude::*;

/// The most nodes of a condition that are searched for comparisons.
const LONGEST_CONDITION: usize = 256;
/// More ways than this count as one, with the conditions that they share.
const MOST_WAYS: usize = 8;

/// What an input of the body stands for, unless it is a value from outside.
pub(super) enum Leaf {
    Index(usize),
    /// The tensor of an element's values over some indices, or what they reduce to.
    Over {
        indices: Vec<usize>,
        element: Value,
        op: Option<ReduceOp>,
    },
}

/// The indices of a body, and the tensors and reductions over them.
#[derive(Default)]
pub struct Notation {
    pub(super) indices: Indices,
    pub(super) leaves: FxHashMap<Value, Leaf>,
}

impl Notation {
    fn leaf(&mut self, body: &mut Builder, ty: TensorType, leaf: Leaf) -> Result {
        let value = body.input(&format!("leaf{}", self.leaves.len()), ty, None)?;
        self.leaves.insert(value, leaf);
        Ok(value)
    }

    /// A new index, which runs from 0 up to `extent`.
    pub fn index(&mut self, body: &mut Builder, extent: &Size) -> Result {
        body.require(Condition::at_most(0, extent), "a size is negative")?;
        let index = Leaf::Index(self.indices.add(extent.clone()));
        self.leaf(body, TensorType::new::<Size>(DType::I64, []), index)
    }

    /// The tensor of a rank-0 element's values, with an axis for each of these indices, or with `op`
    /// the rank-0 reduction of them.
    pub fn over(
        &mut self,
        body: &mut Builder,
        indices: &[Value],
        element: Value,
        op: Option<ReduceOp>,
    ) -> Result {
        let ty = &body[element].ty;
        ensure!(ty.rank() == 0, Model, "the function must give one element, not {ty}");
        let indices = indices.iter().filter_map(|value| match self.leaves.get(value) {
            Some(&Leaf::Index(index)) => Some(index),
            _ => None,
        });
        let indices: Vec<usize> = indices.collect();
        let shape = if op.is_none() { self.indices.extents(&indices) } else { Vec::new() };
        self.leaf(body, TensorType::new(ty.dtype, shape), Leaf::Over { indices, element, op })
    }
}

/// The conditions of the selects between a value and the result, each with the truth that chooses it.
pub(super) type Way = Vec<(Value, bool)>;

/// What is known of the values of a body.
pub(super) struct Analysis<'a> {
    notation: &'a Notation,
    body: &'a Graph,
    /// The i64 values whose elements are all one polynomial of indices and sizes.
    pub sizes: FxHashMap<Value, Size>,
    /// For each value that the result needs, the ways by which it reaches the result.
    pub ways: FxHashMap<Value, Vec<Way>>,
}

impl<'a> Analysis<'a> {
    pub fn new(notation: &'a Notation, body: &'a Graph, result: Value) -> Self {
        let (sizes, ways) = Default::default();
        let mut this = Self { notation, body, sizes, ways };
        for (value, _) in body.nodes() {
            let size = this.size(value).filter(|size| !size.overflowed());
            this.sizes.extend(size.map(|size| (value, size)));
        }
        this.ways.insert(result, vec![Way::new()]);
        body.nodes().rev().for_each(|(value, _)| this.pass_ways(value));
        this
    }

    fn size(&self, value: Value) -> Option<Size> {
        let node = &self.body[value];
        let operand = |at: usize| self.sizes.get(&node.inputs[at]);
        match (&node.op, self.notation.leaves.get(&value)) {
            _ if node.ty.dtype != DType::I64 => None,
            (_, Some(&Leaf::Index(index))) => Some(self.notation.indices.size(index)),
            (Op::Constant(_), _) => {
                Some(i64::try_from(self.body.splat(value)?.to_int()?).ok()?.into())
            }
            (Op::Sizes(sizes), _) if sizes.len() == 1 => Some(sizes[0].clone()),
            (Op::Unary(UnaryOp::Neg), _) => Some(Size::ZERO - operand(0)?),
            (Op::Binary(BinaryOp::Add), _) => Some(operand(0)? + operand(1)?),
            (Op::Binary(BinaryOp::Sub), _) => Some(operand(0)? - operand(1)?),
            (Op::Binary(BinaryOp::Mul), _) => Some(operand(0)? * operand(1)?),
            (op, _) if op.is_view() => operand(0).cloned(),
            _ => None,
        }
    }

    /// The values that one is computed from.
    pub fn operands(&self, value: Value) -> &'a [Value] {
        match self.notation.leaves.get(&value) {
            Some(Leaf::Over { element, .. }) => std::slice::from_ref(element),
            _ => &self.body[value].inputs,
        }
    }

    fn pass_ways(&mut self, value: Value) {
        let (Some(own), node) = (self.ways.get(&value).cloned(), &self.body[value]) else { return };
        let within = |part: &Way, whole: &Way| part.iter().all(|step| whole.contains(step));
        for (position, &operand) in self.operands(value).iter().enumerate() {
            let step =
                (node.op == Op::Select && position > 0).then(|| (node.inputs[0], position == 1));
            let ways = self.ways.entry(operand).or_default();
            for way in own.iter().map(|way| way.iter().copied().chain(step).collect()) {
                if !ways.iter().any(|other| within(other, &way)) {
                    ways.retain(|other| !within(&way, other));
                    ways.push(way);
                }
            }
            if ways.len() > MOST_WAYS {
                let mut shared = ways.remove(0);
                shared.retain(|step| ways.iter().all(|way| way.contains(step)));
                *ways = vec![shared];
            }
        }
    }

    /// For each way of a value, the expressions that are not negative along it.
    pub fn facts(&self, value: Value) -> Vec<Vec<Size>> {
        let along =
            |way: &Way| way.iter().flat_map(|&(x, truth)| self.implied(x, truth).0).collect();
        self.ways[&value].iter().map(along).collect()
    }

    /// The expressions that are not negative if a condition has this truth, and whether that is all that
    /// it says.
    pub fn implied(&self, condition: Value, truth: bool) -> (Vec<Size>, bool) {
        let (mut pending, mut facts, mut is_all) = (vec![(condition, truth)], Vec::new(), true);
        for _ in 0..LONGEST_CONDITION {
            let Some((value, truth)) = pending.pop() else { return (facts, is_all) };
            let node = &self.body[value];
            match (&node.op, truth) {
                (Op::Binary(BinaryOp::And), true) | (Op::Binary(BinaryOp::Or), false) => {
                    pending.extend(node.inputs.iter().map(|&operand| (operand, truth)));
                }
                (Op::Unary(UnaryOp::Not), _) => pending.push((node.inputs[0], !truth)),
                (op, _) if op.is_view() => pending.push((node.inputs[0], truth)),
                (&Op::Compare(op), _) if let Some(own) = self.compared(op, &node.inputs, truth) => {
                    facts.extend(own);
                }
                _ => is_all = false,
            }
        }
        (facts, false)
    }

    fn compared(&self, op: CompareOp, operands: &[Value], truth: bool) -> Option<Vec<Size>> {
        let rise = self.sizes.get(&operands[1])? - self.sizes.get(&operands[0])?;
        Some(match (op, truth) {
            (CompareOp::Lt, true) => vec![rise - 1],
            (CompareOp::Lt, false) => vec![-rise],
            (CompareOp::Le, true) => vec![rise],
            (CompareOp::Le, false) => vec![-rise - 1],
            (CompareOp::Eq, true) | (CompareOp::Ne, false) => vec![-&rise, rise],
            // To differ is to be beyond, if the other side is out of reach.
            _ => vec![[-&rise, rise].into_iter().find(|x| self.notation.indices.holds(x))? - 1],
        })
    }
}
