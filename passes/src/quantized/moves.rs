//! Moving codes, in place of the floats that they stand for.

use cranelift_entity::SecondaryMap;
use tenfuse_ir::{
    BinaryOp, Builder, Composite, DType, Graph, Op, ReduceOp, Result, UnaryOp, Value,
};

use super::{dequantized, is_byte};
use crate::pattern::Pattern;
use crate::rewrite::{Site, rewrite, users};

/// How many steps a quantisation is moved back through.
const MOST_STEPS: usize = 12;

/// Quantises ahead of what only moves or picks elements, where that cancels a dequantisation or
/// lets a concat hold bytes. No result changes, since quantising keeps the order of numbers.
///
/// ```text
/// y = quantize(max(window(dequantize x)))   =>   y = max(window x)
/// y = quantize(concat a, b)                 =>   y = concat quantize(a), quantize(b)
/// ```
pub(crate) fn move_codes(graph: &Graph) -> Result<Graph> {
    let mut readers = None;
    rewrite(graph, |b, site| {
        let Some((x, code)) = quantized(graph, site.value) else { return Ok(None) };
        let users = readers.get_or_insert_with(|| users(graph));
        Mover { graph, users, site, code }.codes(b, x, MOST_STEPS, true)
    })
}

/// One way to stand for floats by 8-bit integers.
#[derive(Clone, Copy, PartialEq)]
struct Code {
    dtype: DType,
    scale: f64,
    zero: f64,
}

/// The number that fills a value, which may be a cast of an 8-bit one.
fn number(graph: &Graph, value: Value) -> Option<f64> {
    let node = &graph[graph.base(value)];
    let widens =
        matches!(node.op, Op::Cast(DType::I32 | DType::F32)) && is_byte(graph, node.inputs[0]);
    graph.splat(if widens { node.inputs[0] } else { value }).map(|number| number.to_f64())
}

/// The f32 value that this one is the codes of.
fn quantized(graph: &Graph, value: Value) -> Option<(Value, Code)> {
    let Op::Cast(dtype @ (DType::U8 | DType::I8)) = graph[value].op else { return None };
    let (steps, zero) = graph.binary_of(graph[value].inputs[0], BinaryOp::Add)?;
    let (x, scale) = graph.binary_of(graph.unary_of(steps, UnaryOp::Round)?, BinaryOp::Div)?;
    let code = Code { dtype, scale: graph.float(scale)?, zero: number(graph, zero)? };
    // Any step times such a scale is a normal number, and dividing by it again gives the step.
    let is_sound = (1e-30..1e30).contains(&code.scale) && graph.dtype(x) == DType::F32;
    is_sound.then_some((x, code))
}

/// The codes that this value is computed from.
fn codes_of(graph: &Graph, value: Value) -> Option<(Value, Code)> {
    let (steps, scale) = dequantized(graph, value).filter(|_| !graph[value].op.is_view())?;
    let (wide, zero) = match graph.binary_of(steps, BinaryOp::Sub) {
        Some((wide, zero)) => (wide, number(graph, zero)?),
        None => (steps, 0.0),
    };
    let is_cast = |x: &Value| graph[wide].op == Op::Cast(DType::I32) && is_byte(graph, *x);
    let codes = graph[wide].inputs.first().copied().filter(is_cast)?;
    let code = Code { dtype: graph.dtype(codes), scale: graph.float(scale)?, zero };
    (zero.abs() < 256.0).then_some((codes, code))
}

struct Mover<'a> {
    graph: &'a Graph,
    users: &'a SecondaryMap<Value, u32>,
    site: &'a Site<'a>,
    code: Code,
}

impl Mover<'_> {
    /// The codes of a value of the old graph, if they can be had without computing its floats.
    /// Beneath a maximum `takes_any` is false: quantising first would lose a NaN that the maximum
    /// must pass on, and only dequantised values are known to have none.
    fn codes(
        &self,
        b: &mut Builder,
        value: Value,
        steps: usize,
        takes_any: bool,
    ) -> Result<Option<Value>> {
        let (graph, node) = (self.graph, &self.graph[value]);
        if let Some((codes, code)) = codes_of(graph, value) {
            return Ok((code == self.code).then(|| self.site.copy_of(codes)));
        }
        let picks = matches!(
            node.op,
            Op::Composite(Composite::FirstMax(_)) | Op::Reduce(ReduceOp::Max | ReduceOp::Min, _)
        );
        let moves = match node.op {
            Op::Concat(_) => takes_any,
            Op::Pad(_) => {
                takes_any || graph.float(node.inputs[1]).is_some_and(|fill| !fill.is_nan())
            }
            Op::Gather(_) => true,
            _ => picks || node.op.is_view(),
        };
        if !moves || steps == 0 || self.users[value] > 1 {
            return Ok(None);
        }
        let mut inputs = Vec::new();
        for (position, &input) in node.inputs.iter().enumerate() {
            inputs.push(match (&node.op, position) {
                (Op::Concat(_), _) => match self.codes(b, input, 0, true)? {
                    Some(codes) => codes,
                    None => self.quantize(b, input)?,
                },
                (_, 0) => match self.codes(b, input, steps - 1, takes_any && !picks)? {
                    Some(codes) => codes,
                    None => return Ok(None),
                },
                (Op::Pad(_), _) => self.quantize(b, input)?,
                _ => self.site.copy_of(input),
            });
        }
        b.set_origin(node.origin.clone());
        b.add(node.op.clone(), &inputs).map(Some)
    }

    fn quantize(&self, b: &mut Builder, value: Value) -> Result<Value> {
        b.set_origin(self.site.node.origin.clone());
        let steps = b.binary_with(BinaryOp::Div, self.site.copy_of(value), self.code.scale)?;
        let steps = b.unary(UnaryOp::Round, steps)?;
        let codes = b.binary_with(BinaryOp::Add, steps, self.code.zero)?;
        b.cast(codes, self.code.dtype)
    }
}
