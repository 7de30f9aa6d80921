//! From a line's operation and arguments to nodes.

use super::arguments::Arguments;
use super::expression::{Expr, Form};
use super::syntax::Definition;
use super::{Fault, Parsed, Scope};
use crate::graph::{BlockSpec, Control, ConvSpec, Lookup, Span, WindowSpec};
use crate::{
    BinaryOp, Builder, CompareOp, Composite, DType, Op, Real, ReduceOp, Size, TensorType, UnaryOp,
    Value,
};

const DEFAULT_EPSILON: f64 = 1e-5;

pub(super) fn add(
    b: &mut Builder,
    scope: &Scope,
    definition: &Definition,
    arguments: &mut Arguments,
) -> Parsed<Value> {
    let (name, located) = (definition.op, Fault::at(&arguments.span));
    if let Some(op) = elementwise(name) {
        let mut operands = operands(b, scope, name, &arguments.operands(true))?;
        if matches!(name, "gt" | "ge") {
            operands.reverse();
        }
        return b.broadcasting(op, &operands).map_err(located);
    }
    let operands = operands(b, scope, name, &arguments.operands(matches!(name, "clip" | "pad")))?;
    let rank = operands.first().map_or(0, |&first| b[first].ty.rank());
    let mut attributes = Attributes { arguments, rank };
    match (name, &operands[..]) {
        ("matmul", &[x, y]) => b.matmul(x, y),
        ("take", &[x, indices]) => b.take(x, indices, attributes.axis()?),
        ("transpose", &[x]) => b.transpose(x),
        ("mean", &[x]) => b.mean(x, &attributes.axes()?),
        ("matmul" | "take" | "transpose" | "mean", _) => {
            let message = format!("{name} does not take {} operands", operands.len());
            return Err(Fault::new(&arguments.span, message));
        }
        _ => match (attributes.op(name)?, &operands[..]) {
            (Some(Op::Concat(axis)), [_, _, ..]) => b.concat(&operands, axis),
            (Some(Op::Broadcast(shape)), &[x]) if shape.len() > rank => b.broadcast_to(x, &shape),
            (Some(op), _) => b.add(op, &operands),
            (None, _) => {
                return Err(Fault::new(&definition.op_span, format!("unknown operation `{name}`")));
            }
        },
    }
    .map_err(located)
}

/// Adds a `call`, `if` or `loop`.
pub(super) fn control(
    b: &mut Builder,
    scope: &Scope,
    name: &str,
    arguments: &mut Arguments,
    results: Vec<TensorType>,
) -> Parsed<Value> {
    let operands = operands(b, scope, name, &arguments.operands(false))?;
    let mut function = |key: &str| Ok(arguments.required(key)?.text()?.into());
    let control = match name {
        "call" => Control::Call(function("function")?),
        "custom_gradient" => Control::CustomGradient(function("function")?),
        "if" => Control::If(function("then")?, function("else")?),
        _ => Control::Loop {
            body: function("body")?,
            carried: arguments.required("carried")?.count()?,
        },
    };
    b.add(Op::Control(control, results), &operands).map_err(Fault::at(&arguments.span))
}

fn elementwise(name: &str) -> Option<Op> {
    match name {
        "select" => Some(Op::Select),
        "gt" => Some(Op::Compare(CompareOp::Lt)),
        "ge" => Some(Op::Compare(CompareOp::Le)),
        _ => UnaryOp::from_name(name)
            .map(Op::Unary)
            .or_else(|| BinaryOp::from_name(name).map(Op::Binary))
            .or_else(|| CompareOp::from_name(name).map(Op::Compare)),
    }
}

/// Numbers among the operands take the element type of the first value, a condition aside.
fn operands(b: &mut Builder, scope: &Scope, op: &str, written: &[&Expr]) -> Parsed<Vec<Value>> {
    let is_value = |operand: &Expr| matches!(operand.form, Form::Value(_));
    let typed = written.iter().skip((op == "select").into()).find(|operand| is_value(operand));
    let dtype = typed.map(|operand| operand.value(scope)).transpose()?.map(|value| b.dtype(value));
    let operands = written.iter().map(|operand| match dtype {
        Some(dtype) if !is_value(operand) => Ok(b.scalar(operand.scalar(dtype)?)),
        _ => operand.value(scope),
    });
    operands.collect()
}

/// The arguments after the operands, the first of which has `rank` axes.
struct Attributes<'r, 'd, 'a> {
    arguments: &'r mut Arguments<'d, 'a>,
    rank: usize,
}

impl Attributes<'_, '_, '_> {
    fn op(&mut self, name: &str) -> Parsed<Option<Op>> {
        let rank = self.rank;
        Ok(Some(match name {
            "sizes" => Op::Sizes(self.sizes("sizes")?),
            "iota" => Op::Iota(self.arguments.required("len")?.size()?),
            "cast" => Op::Cast(self.arguments.required("to")?.one_of(DType::ALL)?),
            "reshape" => Op::Reshape(self.sizes("shape")?),
            "broadcast" => Op::Broadcast(self.sizes("shape")?),
            "permute" => Op::Permute(self.arguments.required("order")?.each(|x| x.axis(rank))?),
            "slice" => Op::Slice(self.spans()?),
            "window" => Op::Window(WindowSpec {
                axis: self.axis()?,
                size: self.arguments.required("size")?.size()?,
                stride: self.count_or_one("stride")?,
                dilation: self.count_or_one("dilation")?,
            }),
            "recall" => Op::Recall,
            "pad" => Op::Pad(self.padding(rank)?),
            "concat" => Op::Concat(self.axis()?),
            "gather" => Op::Gather(self.lookups()?),
            "scatter" => {
                let (lookups, op) = (self.lookups()?, self.arguments.optional("op"));
                Op::Scatter(lookups, op.map(|op| op.one_of(ReduceOp::ALL)).transpose()?)
            }
            "reduce" => Op::Reduce(self.combiner()?, self.sorted_axes()?),
            "scan" => Op::Scan(self.combiner()?, self.axis()?),
            "argsort" => Op::Argsort { axis: self.axis()?, descending: self.flag("descending")? },
            "suppress" => Op::Suppress,
            "measure" => Op::Measure(self.arguments.required("sizes")?.each(Expr::symbol)?),
            "result" => Op::Result(self.arguments.required("position")?.count()?),
            "dot" => Op::Dot,
            "conv" => Op::Conv(self.conv()?),
            _ => return Ok(self.composite(name)?.map(Op::Composite)),
        }))
    }

    fn composite(&mut self, name: &str) -> Parsed<Option<Composite>> {
        Ok(Some(match name {
            "relu" => Composite::Relu,
            "clip" => Composite::Clip,
            "gelu" => Composite::Gelu,
            "gelu_tanh" => Composite::GeluTanh,
            "first_max" => Composite::FirstMax(self.axes()?),
            "softmax" => Composite::Softmax(self.axes()?),
            "log_softmax" => Composite::LogSoftmax(self.axes()?),
            "standardize" => Composite::Standardize(self.axes()?, self.epsilon()?),
            "rms_normalize" => Composite::RmsNormalize(self.axes()?, self.epsilon()?),
            "l2_normalize" => Composite::L2Normalize(self.axes()?, self.epsilon()?),
            "attention" => Composite::Attention {
                scale: Real(self.arguments.required("scale")?.real()?),
                zero_nan: self.flag("zero_nan")?,
            },
            "attention_gradient" => Composite::AttentionGradient {
                scale: Real(self.arguments.required("scale")?.real()?),
                zero_nan: self.flag("zero_nan")?,
            },
            "dropout" => Composite::Dropout(self.real_or("ratio", 0.5)?),
            "stop_gradient" => Composite::StopGradient,
            "batch_norm" => Composite::BatchNorm {
                epsilon: self.epsilon()?,
                momentum: self.real_or("momentum", 0.1)?,
            },
            "layer_norm" => Composite::LayerNorm(self.axes()?, self.epsilon()?),
            "rms_norm" => Composite::RmsNorm(self.axes()?, self.epsilon()?),
            "instance_norm" => Composite::InstanceNorm(self.epsilon()?),
            "integer_conv" => Composite::IntegerConv(self.conv()?),
            "integer_dot" => Composite::IntegerDot,
            "block_dot" => Composite::BlockDot(self.arguments.required("block")?.count()?),
            "coded_dot" => {
                let bits = self.arguments.required("bits")?.count()?;
                let spec = BlockSpec::new(bits, self.arguments.required("block")?.count()?);
                Composite::CodedDot(spec.rounding(self.flag("rounds")?))
            }
            "group_norm" => {
                Composite::GroupNorm(self.arguments.required("groups")?.count()?, self.epsilon()?)
            }
            _ => return Ok(None),
        }))
    }

    fn conv(&mut self) -> Parsed<ConvSpec> {
        let image = self.rank.saturating_sub(2);
        Ok(ConvSpec {
            padding: self.padding(image)?,
            strides: self.per_axis("strides", image, 1, |x| x.count())?,
            dilations: self.per_axis("dilations", image, 1, |x| x.count())?,
            groups: self.count_or_one("groups")?,
        })
    }

    fn sizes(&mut self, key: &str) -> Parsed<Vec<Size>> {
        self.arguments.required(key)?.each(Expr::size)
    }

    fn axis(&mut self) -> Parsed<usize> {
        self.arguments.required("axis")?.axis(self.rank)
    }

    fn axes(&mut self) -> Parsed<Vec<usize>> {
        self.arguments.required("axes")?.each(|axis| axis.axis(self.rank))
    }

    fn sorted_axes(&mut self) -> Parsed<Vec<usize>> {
        let mut axes = self.axes()?;
        axes.sort_unstable();
        Ok(axes)
    }

    fn combiner(&mut self) -> Parsed<ReduceOp> {
        self.arguments.required("op")?.one_of(ReduceOp::ALL)
    }

    fn epsilon(&mut self) -> Parsed<Real> {
        self.real_or("epsilon", DEFAULT_EPSILON)
    }

    fn real_or(&mut self, key: &str, default: f64) -> Parsed<Real> {
        self.arguments.keyed(key).map_or(Ok(default), Expr::real).map(Real)
    }

    fn flag(&mut self, key: &str) -> Parsed<bool> {
        self.arguments.keyed(key).map_or(Ok(false), Expr::flag)
    }

    fn count_or_one(&mut self, key: &str) -> Parsed<usize> {
        self.arguments.keyed(key).map_or(Ok(1), Expr::count)
    }

    /// An optional list with an entry for each of `count` axes.
    fn per_axis<T: Clone>(
        &mut self,
        key: &str,
        count: usize,
        default: T,
        meaning: fn(&Expr) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        let Some(list) = self.arguments.keyed(key) else { return Ok(vec![default; count]) };
        let items = list.each(meaning)?;
        if items.len() != count {
            return Err(list.expected(format_args!("{count} entries, one for each axis")));
        }
        Ok(items)
    }

    fn padding(&mut self, count: usize) -> Parsed<Vec<(Size, Size)>> {
        let before = self.per_axis("before", count, Size::ZERO, |x| x.size())?;
        let after = self.per_axis("after", count, Size::ZERO, |x| x.size())?;
        Ok(before.into_iter().zip(after).collect())
    }

    fn spans(&mut self) -> Parsed<Vec<Span>> {
        let lens = self.sizes("len")?;
        let starts = self.per_axis("start", lens.len(), Size::ZERO, |x| x.size())?;
        let steps = self.per_axis("step", lens.len(), 1, |x| x.integer())?;
        let spans = starts.into_iter().zip(steps).zip(lens);
        Ok(spans.map(|((start, step), len)| Span { start, step, len }).collect())
    }

    fn lookups(&mut self) -> Parsed<Vec<Lookup>> {
        self.arguments.required("lookups")?.each(|lookup| match lookup.is_word("index") {
            true => Ok(Lookup::Indexed),
            false => lookup.count().map(Lookup::Along),
        })
    }
}
