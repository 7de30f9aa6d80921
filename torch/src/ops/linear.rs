//! Products. Their operands are cast to the type of the result, which is what autocast does.

use tenfuse_ops::distance;
use tenfuse_ops::linear::{self, gemm};

use super::loss::operands;
use super::prelude::*;

pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "mm" | "bmm" | "matmul" | "mv" | "dot" | "vdot" | "linalg_matmul" => |b, n| {
            let (x, y) = (n.typed(b, 0)?, n.typed(b, 1)?);
            b.matmul(x, y)
        },
        "addmm" | "baddbmm" | "addmv" => |b, n| {
            let (addend, factors) = (n.typed(b, 0)?, [n.typed(b, 1)?, n.typed(b, 2)?]);
            gemm(b, factors, Some(addend), [n.float("alpha", 1.0)?, n.float("beta", 1.0)?])
        },
        "addbmm" => |b, n| {
            let (addend, both) = (n.typed(b, 0)?, [n.typed(b, 1)?, n.typed(b, 2)?]);
            // The batch joins the axis that is summed.
            let ([batch, rows, depth], [_, _, columns]) =
                (ops::dimensions(b, both[0])?, ops::dimensions(b, both[1])?);
            let (left, inner) = (b.permute(both[0], &[1, 0, 2])?, batch * depth);
            let factors =
                [b.reshape(left, &[rows, inner.clone()])?, b.reshape(both[1], &[inner, columns])?];
            gemm(b, factors, Some(addend), [n.float("alpha", 1.0)?, n.float("beta", 1.0)?])
        },
        "linear" => |b, n| {
            let (x, weight, bias) = (n.typed(b, 0)?, n.typed(b, 1)?, n.typed_if_given(b, "bias")?);
            let weight = if rank(b, weight) == 2 { b.transpose(weight)? } else { weight };
            gemm(b, [x, weight], bias, [1.0, 1.0])
        },
        "outer" | "ger" => |b, n| {
            let (x, y) = (n.typed(b, 0)?, n.typed(b, 1)?);
            let column = b.along(x, 0, 2)?;
            b.binary(Mul, column, y)
        },
        "einsum" => |b, n| {
            let (equation, all) =
                (n.text("equation")?.unwrap_or_default(), n.tensors(b, "tensors")?);
            n.ignore(&["path"]);
            // With one operand and nothing to sum, it only selects.
            let (given, kept) = equation.split_once("->").unwrap_or((equation, ""));
            let is_kept = |label: char| match equation.contains("->") {
                true => label == ' ' || kept.contains(label),
                false => !label.is_alphabetic() || given.matches(label).count() == 1,
            };
            n.gives_views = all.len() == 1 && given.chars().all(is_kept);
            ops::einsum::einsum(b, equation, &all)
        },
        "linalg_multi_dot" => |b, n| {
            let all = n.tensors(b, 0)?;
            all[1..].iter().try_fold(all[0], |product, &next| b.matmul(product, next))
        },
        "tensordot" | "inner" => |b, n| {
            let both = [n.typed(b, 0)?, n.typed(b, 1)?];
            let summed = match n.name {
                "tensordot" => [n.ints(2)?, n.ints(3)?],
                _ if both.iter().any(|&x| rank(b, x) == 0) => Default::default(),
                _ => [vec![-1], vec![-1]],
            };
            let [first, second] = [0, 1].map(|at| ops::axes(&summed[at], rank(b, both[at])));
            linear::tensordot(b, both, [&first?, &second?])
        },
        "bilinear" => |b, n| {
            let all = [n.typed(b, 0)?, n.typed(b, 2)?, n.typed(b, 1)?];
            let (y, bias) = (
                ops::einsum::einsum(b, "...i,oij,...j->...o", &all)?,
                n.typed_if_given(b, "bias")?,
            );
            ops::plus(b, y, bias)
        },
        "kron" => |b, n| {
            let both = [n.wide(b, 0)?, n.wide(b, 1)?];
            linear::kronecker(b, both)
        },
        "linalg_vecdot" => |b, n| {
            let both = operands(b, n)?;
            linear::dot_along(b, both, n.axis("dim", -1, rank(b, both[0]))?)
        },
        "cross" | "linalg_cross" => |b, n| {
            let both = operands(b, n)?;
            let first = b.shape(n.x()?).iter().position(|size| *size == 3);
            let default = first.filter(|_| n.name == "cross").map_or(-1, |axis| axis as i64);
            linear::cross(b, both, n.axis("dim", default, rank(b, both[0]))?)
        },
        "cosine_similarity" => |b, n| {
            let both = operands(b, n)?;
            let [x, y] = both.map(|x| if rank(b, x) == 0 { flat(b, x) } else { Ok(x) });
            let both = [x?, y?];
            distance::cosine(b, both, n.axis("dim", 1, rank(b, both[0]))?, n.float("eps", 1e-8)?)
        },
        "pairwise_distance" => |b, n| {
            let (both, keeps) = (operands(b, n)?, n.flag("keepdim", false)?);
            distance::pairwise(b, both, n.float("p", 2.0)?, n.float("eps", 1e-6)?, keeps)
        },
        "dist" => |b, n| {
            let [x, y] = operands(b, n)?.map(|x| flat(b, x));
            distance::pairwise(b, [x?, y?], n.float("p", 2.0)?, 0.0, false)
        },
        "_cdist_forward" | "cdist" => |b, n| {
            let both = [n.wide(b, 0)?, n.wide(b, 1)?];
            n.ignore(&["compute_mode"]);
            distance::between_rows(b, both, n.float("p", 2.0)?)
        },
        "_pdist_forward" | "pdist" => |b, n| {
            let x = n.wide(b, 0)?;
            distance::among_rows(b, x, n.float("p", 2.0)?)
        },
        _ => return None,
    })
}
