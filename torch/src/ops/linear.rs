//! Products. Their operands are cast to the type of the result, which is what autocast does.

use tenfuse_ops::linear::gemm;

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
            let (equation, dtype) = (n.text("equation")?.unwrap_or_default(), n.dtype()?);
            let operands =
                n.list("tensors")?.iter().map(|x| x.to(b, dtype)).collect::<Result<Vec<_>>>()?;
            n.ignore(&["path"]);
            ops::einsum::einsum(b, equation, &operands)
        },
        "_cdist_forward" | "cdist" => |b, n| {
            let both = [n.wide(b, 0)?, n.wide(b, 1)?];
            n.ignore(&["compute_mode"]);
            ops::distance::between_rows(b, both, n.float("p", 2.0)?)
        },
        "_pdist_forward" | "pdist" => |b, n| {
            let x = n.wide(b, 0)?;
            ops::distance::among_rows(b, x, n.float("p", 2.0)?)
        },
        _ => return None,
    })
}
