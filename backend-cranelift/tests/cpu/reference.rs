//! The meaning of a kernel, one point at a time. Floats are computed in f64 and then rounded.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};

use tenfuse_ir::kernel::{Anchor, Dependence, Expr, Operand, Reg, StoreMode};
use tenfuse_ir::{Atom, BinaryOp, CompareOp, DType, ReduceOp, Scalar, Size, UnaryOp, unlisted};

use crate::build::Case;

/// The buffers after a launch, and every check that failed with the index that it met.
pub fn evaluate(case: &Case) -> (Vec<Vec<Scalar>>, BTreeSet<(Reg, i64)>) {
    let kernel = &case.kernel;
    let extents = |reduced: bool| -> Vec<i64> {
        let axes = kernel.axes.iter().filter(|axis| axis.reduced == reduced);
        axes.map(|axis| axis.extent.evaluate_params(&case.sizes).unwrap()).collect()
    };
    let (dependences, reduced) = (kernel.dependences(), kernel.reduced_axes());
    let (mut buffers, faults) = (case.buffers.clone(), RefCell::default());
    let within = points(&extents(true));
    for row in points(&extents(false)) {
        let all: Vec<Vec<i64>> = within.iter().map(|point| [&row[..], point].concat()).collect();
        let this = Row { case, points: &all, totals: RefCell::default(), faults: &faults };
        let places =
            |axes: u64| if axes & reduced == 0 { std::slice::from_ref(&row) } else { &all };
        for (reg, _) in kernel.body.iter().filter(|(_, i)| matches!(i.expr, Expr::Check { .. })) {
            places(dependences[reg].axes).iter().for_each(|at| _ = this.value(reg, at));
        }
        for store in &kernel.stores {
            for at in places(Dependence::of_index(&store.index, &dependences).axes) {
                let index = this.index(&store.index, at) as usize;
                let (mut value, place) = (this.value(store.value, at), &mut buffers[store.buffer]);
                if let StoreMode::Combine(op) = store.mode {
                    value = binary(op.binary(), place[index].cast(value.dtype()), value);
                }
                place[index] = value.cast(place[index].dtype());
            }
        }
    }
    (buffers, faults.into_inner())
}

fn points(extents: &[i64]) -> Vec<Vec<i64>> {
    extents.iter().fold(vec![Vec::new()], |all, &extent| {
        all.iter().flat_map(|outer| (0..extent).map(|i| [&outer[..], &[i]].concat())).collect()
    })
}

struct Row<'a> {
    case: &'a Case,
    points: &'a [Vec<i64>],
    totals: RefCell<HashMap<Reg, Scalar>>,
    faults: &'a RefCell<BTreeSet<(Reg, i64)>>,
}

fn int(value: Scalar) -> i64 {
    value.to_int().unwrap() as i64
}

impl Row<'_> {
    fn index(&self, size: &Size, at: &[i64]) -> i64 {
        let leaf = |atom: &Atom| match atom {
            Atom::Param { index, .. } => Some(self.case.sizes[*index as usize]),
            Atom::Axis { index, .. } => Some(at[*index as usize]),
            Atom::Checked { reg, .. } => Some(int(self.value(Reg::from_u32(*reg), at))),
            _ => None,
        };
        size.evaluate(&leaf).unwrap()
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    fn value(&self, reg: Reg, at: &[i64]) -> Scalar {
        let inst = &self.case.kernel.body[reg];
        let of = |reg: &Reg| self.value(*reg, at);
        let skipped = |when: &Option<Reg>| when.is_some_and(|when| int(of(&when)) == 0);
        let exactly = |value: i64| Scalar::from_int(inst.dtype, value.into());
        match &inst.expr {
            Expr::Const(value) => *value,
            Expr::Index(index) => exactly(self.index(index, at)),
            Expr::Within { index, extent } => {
                exactly((0..self.index(extent, at)).contains(&self.index(index, at)).into())
            }
            Expr::Load { when, .. } | Expr::Check { when, .. } if skipped(when) => exactly(0),
            Expr::Load { buffer, index, .. } => {
                self.case.buffers[*buffer][self.index(index, at) as usize].cast(inst.dtype)
            }
            Expr::Check { index, extent, .. } => {
                let (index, extent) = (int(of(index)), self.index(extent, at));
                if (-extent..extent).contains(&index) {
                    return exactly(index.rem_euclid(extent));
                }
                self.faults.borrow_mut().insert((reg, index));
                exactly(0)
            }
            Expr::Unary(op, a) => unary(*op, of(a)),
            Expr::Binary(op, a, b) => binary(*op, of(a), of(b)),
            Expr::Compare(op, a, b) => exactly(compare(*op, of(a), of(b)).into()),
            Expr::Select(condition, a, b) => of(if int(of(condition)) == 1 { a } else { b }),
            Expr::Cast(a) => of(a).cast(inst.dtype),
            Expr::Narrow(half, a) => of(a).cast(*half).cast(inst.dtype),
            Expr::Reduce(op, a) => self.total(reg, *op, *a),
            Expr::Anchor => Scalar::from_f64(inst.dtype, self.anchor(at)),
            other => unlisted(other),
        }
    }

    fn total(&self, reg: Reg, op: ReduceOp, operand: Reg) -> Scalar {
        if let Some(total) = self.totals.borrow().get(&reg) {
            return *total;
        }
        let dtype = self.case.dtype(reg);
        let wide = if dtype.is_float() { DType::F64 } else { dtype };
        let terms = self.points.iter().map(|at| self.value(operand, at).cast(wide));
        let total = terms.fold(op.identity(wide), |a, b| binary(op.binary(), a, b)).cast(dtype);
        self.totals.borrow_mut().insert(reg, total);
        total
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    fn anchor(&self, at: &[i64]) -> f64 {
        let size = |size: &Size| self.index(size, at);
        let get = |operand: &Operand, outer: &[i64], inner: [i64; 2]| {
            let steps = outer.iter().chain(&inner).zip(&operand.strides);
            let index = size(&operand.offset) + steps.map(|(i, by)| i * size(by)).sum::<i64>();
            self.case.buffers[operand.buffer][index as usize].to_f64()
        };
        let (batch, &[i, j]) = at.split_last_chunk().unwrap();
        match self.case.kernel.anchor.as_ref().unwrap() {
            Anchor::MatMul(op) => (0..size(&op.depth))
                .map(|k| get(&op.a, batch, [i, k]) * get(&op.b, batch, [k, j]))
                .sum(),
            Anchor::Conv(op) => {
                let depth = size(&op.channels) / op.groups as i64;
                let group = j / (size(&self.case.kernel.axes[3].extent) / op.groups as i64);
                let term = |tap: &Vec<i64>| {
                    let [y, x] = [0, 1].map(|a| {
                        at[1 + a] * op.strides[a] as i64 + tap[1 + a] * op.dilations[a] as i64
                            - size(&op.padding[a])
                    });
                    if !(0..size(&op.image[0])).contains(&y)
                        || !(0..size(&op.image[1])).contains(&x)
                    {
                        return 0.0;
                    }
                    get(&op.input, &[at[0], y], [x, group * depth + tap[0]])
                        * get(&op.weights, &[j, tap[0]], [tap[1], tap[2]])
                };
                points(&[depth, size(&op.window[0]), size(&op.window[1])]).iter().map(term).sum()
            }
            Anchor::Attention(op) => {
                let weight = |key: i64| {
                    let term = |k| get(&op.query, batch, [i, k]) * get(&op.key, batch, [key, k]);
                    let mask = op.mask.as_ref().map_or(0.0, |mask| get(mask, batch, [i, key]));
                    (op.scale.0 * (0..size(&op.depth)).map(term).sum::<f64>() + mask).exp()
                };
                let keys = || 0..size(&op.keys);
                keys().map(|key| weight(key) * get(&op.value, batch, [key, j])).sum::<f64>()
                    / keys().map(weight).sum::<f64>()
            }
            Anchor::AttentionGradient(_) | Anchor::Scan(_) | Anchor::Sort(_) => {
                unreachable!("the numeric tests cover it")
            }
            other => unlisted(other),
        }
    }
}

#[deny(clippy::wildcard_enum_match_arm)]
pub fn real_unary(op: UnaryOp, x: f64) -> f64 {
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Abs => x.abs(),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Exp => x.exp(),
        UnaryOp::Expm1 => x.exp_m1(),
        UnaryOp::Log => x.ln(),
        UnaryOp::Log1p => x.ln_1p(),
        UnaryOp::Sin => x.sin(),
        UnaryOp::Cos => x.cos(),
        UnaryOp::Tanh => x.tanh(),
        UnaryOp::Erf => libm::erf(x),
        UnaryOp::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        UnaryOp::Floor => x.floor(),
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Round => x.round_ties_even(),
        UnaryOp::Not => panic!("not of a float"),
        other => unlisted(other),
    }
}

fn unary(op: UnaryOp, a: Scalar) -> Scalar {
    let Some(x) = a.to_int() else {
        return Scalar::from_f64(a.dtype(), real_unary(op, a.to_f64()));
    };
    let result = match op {
        UnaryOp::Neg => -x,
        UnaryOp::Abs => x.abs(),
        _ if a.dtype() == DType::Bool => 1 - x,
        _ => !x,
    };
    Scalar::from_int(a.dtype(), result)
}

#[deny(clippy::wildcard_enum_match_arm)]
fn binary(op: BinaryOp, a: Scalar, b: Scalar) -> Scalar {
    if let Some((x, y)) = a.to_int().zip(b.to_int()) {
        let result = match op {
            BinaryOp::Add => x + y,
            BinaryOp::Sub => x - y,
            BinaryOp::Mul => x.wrapping_mul(y),
            BinaryOp::Div => x.checked_div(y).unwrap_or(0),
            BinaryOp::Rem => x.checked_rem(y).unwrap_or(0),
            BinaryOp::Pow if y < 0 && x.abs() != 1 => 0,
            BinaryOp::Pow => {
                let (high, low) = ((y.abs() >> 32) as u32, y.unsigned_abs() as u32);
                let power = x.wrapping_pow(high).wrapping_pow(1 << 16).wrapping_pow(1 << 16);
                power.wrapping_mul(x.wrapping_pow(low))
            }
            BinaryOp::Max => x.max(y),
            BinaryOp::Min => x.min(y),
            BinaryOp::And => x & y,
            BinaryOp::Or => x | y,
            BinaryOp::Xor => x ^ y,
            other => unlisted(other),
        };
        return Scalar::from_int(a.dtype(), result);
    }
    let (x, y) = (a.to_f64(), b.to_f64());
    let result = match op {
        BinaryOp::Add => x + y,
        BinaryOp::Sub => x - y,
        BinaryOp::Mul => x * y,
        BinaryOp::Div => x / y,
        BinaryOp::Rem => x % y,
        BinaryOp::Pow => x.powf(y),
        _ if x.is_nan() || y.is_nan() => f64::NAN,
        BinaryOp::Max => x.max(y),
        BinaryOp::Min => x.min(y),
        BinaryOp::And | BinaryOp::Or | BinaryOp::Xor => unreachable!("floats have no {op}"),
        other => unlisted(other),
    };
    Scalar::from_f64(a.dtype(), result)
}

#[deny(clippy::wildcard_enum_match_arm)]
fn compare(op: CompareOp, a: Scalar, b: Scalar) -> bool {
    let exact = a.to_int().map(|x| Some(x).cmp(&b.to_int()));
    let Some(order) = exact.or(a.to_f64().partial_cmp(&b.to_f64())) else {
        return op == CompareOp::Ne;
    };
    match op {
        CompareOp::Eq => order.is_eq(),
        CompareOp::Ne => order.is_ne(),
        CompareOp::Lt => order.is_lt(),
        CompareOp::Le => order.is_le(),
        other => unlisted(other),
    }
}
