//! Writing out a short reduction, such as a pooling window, so that its totals stay in registers.

use tenfuse_ir::kernel::{Dependence, PerReg};
use tenfuse_ir::kernel::{Expr, Inst, Kernel, Reg};
use tenfuse_ir::{Atom, BinaryOp, ReduceOp, Size, UnaryOp, unlisted};

/// The most points of a row.
const MOST_POINTS: usize = 64;
/// The most instructions that all points may come to, where a maths routine counts as several.
const MOST_INSTRUCTIONS: usize = 300;
const ROUTINE: usize = 20;

/// The same kernel without reduced axes, if they are short and its body is small.
///
/// ```text
/// for i < n, sum j < 2: b1[i] = b0[i + j]   =>   for i < n: b1[i] = 0 + b0[i] + b0[i + 1]
/// ```
pub fn unroll(kernel: &Kernel) -> Option<Kernel> {
    let parallel = kernel.axes.iter().filter(|axis| !axis.reduced).count();
    let extents = kernel.axes[parallel..].iter().map(|axis| axis.extent.as_usize());
    let extents: Vec<usize> = extents.collect::<Option<_>>()?;
    let points = extents.iter().try_fold(1usize, |points, &extent| points.checked_mul(extent))?;
    // A fault is reported by the number of its instruction, which unrolling would change.
    let checks = kernel.body.values().any(|inst| matches!(inst.expr, Expr::Check { .. }));
    if parallel == 0 || checks || !(2..=MOST_POINTS).contains(&points) {
        return None;
    }
    let dependences = kernel.dependences();
    let count = |on: Dependence| if on.axes & kernel.reduced_axes() == 0 { 1 } else { points };
    let size = kernel.body.iter().map(|(reg, inst)| count(dependences[reg]) * cost(&inst.expr));
    if size.sum::<usize>() > MOST_INSTRUCTIONS {
        return None;
    }

    let at = |size: &Size, point: usize| {
        size.substitute(&mut |atom| {
            let Atom::Axis { index, .. } = atom else { return None };
            let axis = (*index as usize).checked_sub(parallel)?;
            Some((point / extents[axis + 1..].iter().product::<usize>() % extents[axis]).into())
        })
    };
    let mut result = kernel.clone();
    result.axes.truncate(parallel);
    (result.body, result.stores) = Default::default();
    // For each instruction, what it became at each point, or at all of them.
    let mut copies = PerReg::<Vec<Reg>>::default();
    let copy =
        |copies: &PerReg<Vec<Reg>>, reg: Reg, point: usize| copies[reg][point % copies[reg].len()];
    for (reg, inst) in kernel.body.iter() {
        let mut push = |expr| result.body.push(Inst::new(inst.dtype, expr));
        let made = if let Expr::Reduce(op, operand) = inst.expr {
            // A sum starts from +0, so that a sum of negative zeros is positive.
            let start = (op == ReduceOp::Sum).then(|| push(Expr::Const(op.identity(inst.dtype))));
            let terms = start.into_iter().chain((0..points).map(|at| copy(&copies, operand, at)));
            Vec::from_iter(terms.reduce(|total, term| push(Expr::Binary(op.binary(), total, term))))
        } else {
            let moved = |point| {
                push(mapped(&inst.expr, |reg| copy(&copies, reg, point), |size| at(size, point)))
            };
            (0..count(dependences[reg])).map(moved).collect()
        };
        copies.push(made);
    }
    for store in &kernel.stores {
        let on = Dependence::of_index(&store.index, &dependences).union(dependences[store.value]);
        result.stores.extend((0..count(on)).map(|point| {
            let mut moved = store.clone();
            (moved.index, moved.value) =
                (at(&store.index, point), copy(&copies, store.value, point));
            moved
        }));
    }
    Some(result)
}

fn cost(expr: &Expr) -> usize {
    use UnaryOp::{Abs, Ceil, Floor, Neg, Not, Round, Sqrt};
    match expr {
        Expr::Unary(Abs | Ceil | Floor | Neg | Not | Round | Sqrt, _) => 1,
        Expr::Unary(..) => ROUTINE,
        Expr::Binary(BinaryOp::Pow | BinaryOp::Rem, ..) => ROUTINE / 2,
        _ => 1,
    }
}

#[deny(clippy::wildcard_enum_match_arm)]
fn mapped(expr: &Expr, reg: impl Fn(Reg) -> Reg, size: impl Fn(&Size) -> Size) -> Expr {
    match *expr {
        Expr::Const(_) | Expr::Anchor => expr.clone(),
        Expr::Index(ref index) => Expr::Index(size(index)),
        Expr::Within { ref index, ref extent } => {
            Expr::Within { index: size(index), extent: size(extent) }
        }
        Expr::Load { buffer, ref index, when } => {
            Expr::Load { buffer, index: size(index), when: when.map(reg) }
        }
        Expr::Unary(op, a) => Expr::Unary(op, reg(a)),
        Expr::Binary(op, a, b) => Expr::Binary(op, reg(a), reg(b)),
        Expr::Compare(op, a, b) => Expr::Compare(op, reg(a), reg(b)),
        Expr::Select(a, b, c) => Expr::Select(reg(a), reg(b), reg(c)),
        Expr::Cast(a) => Expr::Cast(reg(a)),
        Expr::Narrow(half, a) => Expr::Narrow(half, reg(a)),
        Expr::Check { .. } | Expr::Reduce(..) => unreachable!("these are not copied"),
        ref other => unlisted(other),
    }
}
