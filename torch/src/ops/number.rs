//! Arithmetic on Python's numbers, the sizes of tensors, and assertions.

use tenfuse_ir::CompareOp;

use super::Aliasing;
use super::prelude::*;

pub(super) fn find(space: &str, name: &str) -> Option<(Import, Aliasing)> {
    let import: Import = match (space, name) {
        ("aten", "sym_stride" | "sym_storage_offset" | "sym_is_contiguous") => {
            return Some((layout, Aliasing::Layout));
        }
        ("aten", "sym_size") => |b, n| {
            let shape = b.shape(n.x()?);
            let size = shape[n.axis("dim", 0, shape.len())?].clone();
            n.give_any([Arg::Int(size)])
        },
        ("aten", "sym_numel") => |b, n| {
            let count = b[n.x()?].ty.count();
            n.give_any([Arg::Int(count)])
        },
        ("aten", "item" | "_local_scalar_dense") => |b, n| {
            let x = ops::single(b, n.x()?)?;
            let dtype = b.dtype(x);
            let wide = if dtype.is_float() {
                DType::F64
            } else if dtype.is_integer() {
                DType::I64
            } else {
                dtype
            };
            n.give_any([Arg::Number(b.cast(x, wide)?)])
        },
        ("aten", "_assert_scalar" | "_assert_async") => |b, n| {
            let holds = match n.arg(0)? {
                Arg::Tensor(x) => Arg::Number(b.cast(x, DType::Bool)?),
                other => other,
            };
            let (holds, complaint) = (holds.size(b)?, n.text("assert_msg")?);
            b.require(Condition::equal(holds, 1), complaint.unwrap_or("an assertion fails"))?;
            n.give_any([])
        },
        ("aten", "sym_constrain_range" | "sym_constrain_range_for_size") => |b, n| {
            let size = n.size(b, 0)?;
            let low = n.size_if_given(b, "min")?.map(|low| Condition::at_most(low, &size));
            let high = n.size_if_given(b, "max")?.map(|high| Condition::at_most(&size, high));
            low.into_iter()
                .chain(high)
                .try_for_each(|x| b.require(x, "a number is out of range"))?;
            n.give_any([])
        },
        // Types are static, so what this asserts was checked when the graph was traced.
        ("aten", "_assert_tensor_metadata") => |_, n| {
            n.ignore(&["a", "size", "stride"]);
            n.give_any([])
        },
        (
            "_operator",
            "add" | "sub" | "mul" | "floordiv" | "mod" | "pow" | "truediv" | "and_" | "or_",
        )
        | ("_operator", "eq" | "ne" | "lt" | "le" | "gt" | "ge")
        | ("torch", "sym_max" | "sym_min") => binary,
        ("_operator", "neg" | "pos" | "abs")
        | ("torch", "sym_not" | "sym_int" | "sym_float" | "_sym_sqrt" | "sym_sqrt")
        | ("math", "trunc" | "floor" | "ceil" | "sqrt") => unary,
        ("torch", "sym_sum") => |b, n| {
            let sum = n.sizes(b, 0)?.into_iter().sum();
            n.give_any([Arg::Int(sum)])
        },
        ("torch", "sym_ite") => |b, n| {
            let (holds, yes, no) = (n.size(b, 0)?, n.size(b, 1)?, n.size(b, 2)?);
            n.give_any([Arg::Int(&holds * yes + (Size::ONE - &holds) * no)])
        },
        _ => return None,
    };
    Some((import, Aliasing::Never))
}

fn layout(b: &mut Builder, n: &mut Call) -> Result {
    let (x, strides, offset) = (n.x()?, n.sizes(b, "own_strides")?, n.size(b, "own_offset")?);
    let result = match n.name {
        "sym_stride" => Arg::Int(strides[n.axis("dim", 0, strides.len())?].clone()),
        "sym_storage_offset" => Arg::Int(offset),
        _ => {
            ensure!(
                n.optional("memory_format").is_none(),
                Unsupported,
                "a memory format is not supported"
            );
            let order = ops::strided::dense_order(b.shape(x), &strides);
            Arg::Bool(i64::from(order.is_some_and(|order| order.is_sorted())).into())
        }
    };
    n.give_any([result])
}

fn binary(b: &mut Builder, n: &mut Call) -> Result {
    let (x, y) = (n.arg(0)?, n.arg(1)?);
    if x.dtype(b)?.is_float() || y.dtype(b)?.is_float() || n.name == "truediv" {
        let both @ [x, y] = [x.to(b, DType::F64)?, y.to(b, DType::F64)?];
        let result = match n.name {
            "floordiv" => ops::arithmetic::floor_divide(b, both),
            "mod" => ops::arithmetic::remainder(b, both, true),
            "eq" => b.compare(CompareOp::Eq, x, y),
            "ne" => b.compare(CompareOp::Ne, x, y),
            "lt" => b.compare(CompareOp::Lt, x, y),
            "le" => b.compare(CompareOp::Le, x, y),
            "gt" => b.compare(CompareOp::Lt, y, x),
            "ge" => b.compare(CompareOp::Le, y, x),
            "add" => b.binary(Add, x, y),
            "sub" => b.binary(Sub, x, y),
            "mul" => b.binary(Mul, x, y),
            "truediv" => b.binary(Div, x, y),
            "pow" => b.binary(Pow, x, y),
            "sym_max" => b.binary(Max, x, y),
            "sym_min" => b.binary(Min, x, y),
            _ => bail!(Model, "it does not apply to floats"),
        };
        return n.give_any([Arg::Number(result?)]);
    }
    let are_bools = x.dtype(b)? == DType::Bool && y.dtype(b)? == DType::Bool;
    let (x, y) = (x.size(b)?, y.size(b)?);
    // The algebra divides only by what is positive, so both operands lose the divisor's sign.
    let sign = Size::ONE - y.less(0) * 2;
    let divides = matches!(n.name, "floordiv" | "mod");
    let (x, y) = if divides { (x * &sign, y.maximum(-&y)) } else { (x, y) };
    if divides {
        x.check_limits()?;
        b.require(Condition::at_most(1, &y), "an integer is divided by 0")?;
    }
    let differ = || x.less(&y) + y.less(&x);
    let result = match (n.name, y.as_usize()) {
        ("add", _) => Arg::Int(&x + &y),
        ("sub", _) => Arg::Int(&x - &y),
        ("mul", _) => Arg::Int(&x * &y),
        ("floordiv", _) => Arg::Int(x.floor_div(&y)),
        ("mod", _) => Arg::Int(x.modulo(&y) * sign),
        ("pow", Some(power @ ..=8)) if x.terms().len() <= 4 => {
            Arg::Int((0..power).map(|_| &x).product())
        }
        ("sym_max", _) => Arg::Int(x.maximum(&y)),
        ("sym_min", _) => Arg::Int(x.minimum(&y)),
        ("eq", _) => Arg::Bool(Size::ONE - differ()),
        ("ne", _) => Arg::Bool(differ()),
        ("lt", _) => Arg::Bool(x.less(&y)),
        ("gt", _) => Arg::Bool(y.less(&x)),
        ("le", _) => Arg::Bool(Size::ONE - y.less(&x)),
        ("ge", _) => Arg::Bool(Size::ONE - x.less(&y)),
        ("and_", _) if are_bools => Arg::Bool(x.minimum(&y)),
        ("or_", _) if are_bools => Arg::Bool(x.maximum(&y)),
        _ => bail!(Unsupported, "it is not supported for these integers"),
    };
    if let Arg::Int(size) | Arg::Bool(size) = &result {
        size.check_limits()?;
    }
    n.give_any([result])
}

fn unary(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.arg(0)?;
    if !x.dtype(b)?.is_float() && !n.name.ends_with("sqrt") && n.name != "sym_float" {
        let x = x.size(b)?;
        return n.give_any([match n.name {
            "neg" => Arg::Int(-x),
            "abs" => Arg::Int(x.maximum(-&x)),
            "sym_not" => Arg::Bool(Size::ONE - x),
            _ => Arg::Int(x),
        }]);
    }
    let x = x.to(b, DType::F64)?;
    let (op, dtype) = match n.name {
        "neg" => (Some(UnaryOp::Neg), DType::F64),
        "abs" => (Some(UnaryOp::Abs), DType::F64),
        "pos" | "sym_float" => (None, DType::F64),
        "floor" => (Some(UnaryOp::Floor), DType::I64),
        "ceil" => (Some(UnaryOp::Ceil), DType::I64),
        "trunc" | "sym_int" => (None, DType::I64),
        "sym_not" => bail!(Model, "it does not apply to floats"),
        _ => (Some(UnaryOp::Sqrt), DType::F64),
    };
    let result = op.map_or(Ok(x), |op| b.unary(op, x))?;
    n.give_any([Arg::Number(b.cast(result, dtype)?)])
}
