//! Making, summing and filling diagonals.

use tenfuse_ops::{create, strided};

use super::prelude::*;

pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "diag" | "diagflat" => |b, n| {
            let (x, offset) = (n.x()?, n.int(1, 0)?);
            if n.name == "diag" && rank(b, x) == 2 {
                return strided::diagonal(b, x, [0, 1], offset);
            }
            flat(b, x).and_then(|x| strided::on_diagonal(b, x, [0, 1], offset))
        },
        "diag_embed" => |b, n| {
            let x = n.x()?;
            let axes = [n.axis("dim1", -2, rank(b, x) + 1)?, n.axis("dim2", -1, rank(b, x) + 1)?];
            strided::on_diagonal(b, x, axes, n.int("offset", 0)?)
        },
        "trace" => |b, n| {
            let x = n.wide(b, 0)?;
            ops::dimensions::<2>(b, x)?;
            let diagonal = strided::diagonal(b, x, [0, 1], 0)?;
            ops::reduced(b, ReduceOp::Sum, diagonal, &[0])
        },
        "fill_diagonal" => |b, n| {
            let (x, fill) = (n.x()?, n.typed(b, "fill_value")?);
            let is_plain = rank(b, x) == 2 && !n.flag("wrap", false)?;
            ensure!(is_plain, Unsupported, "it is supported only for a matrix, without wrapping");
            let is_on = create::eye(b, &ops::dimensions(b, x)?, 0, DType::Bool)?;
            b.select(is_on, fill, x)
        },
        _ => return None,
    })
}
