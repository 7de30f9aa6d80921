//! Computing only those rows of a product that are read.

use cranelift_entity::SecondaryMap;
use tenfuse_ir::graph::{Lookup, Span};
use tenfuse_ir::{Builder, Composite, DType, Graph, Op, Result, Scalar, Size, Value};

use crate::rewrite::rewrite;
use crate::views::is_steady;

/// Moves a slice of a product's rows ahead of the product, and ahead of the work on single rows
/// around it, as far as nothing else reads the other rows. So a language model whose caller wants
/// the last token's logits computes no others.
///
/// ```text
/// n = rms_normalize x; p = dot n, w; y = slice p, rows
///     =>   s = slice x, rows; n = rms_normalize s; y = dot n, w
/// ```
pub(crate) fn hoist_slices(graph: &Graph) -> Result<Graph> {
    // Where there is no product, fusion already skips what a slice leaves out. And a pick must be
    // made somewhere, even if all rows are equal, since it may be out of range.
    let (possible, mut reaches) = (parts(graph, |_| true), SecondaryMap::<Value, [bool; 2]>::new());
    for (value, node) in graph.nodes() {
        let Some(Narrowing { operands, .. }) = &possible[value] else { continue };
        let narrow = || node.inputs.iter().zip(operands).filter(|(_, part)| part.is_some());
        let product = is_product(&node.op) || narrow().any(|(&x, _)| reaches[x][0]);
        reaches[value] = [product, narrow().any(|(&x, _)| possible[x].is_none() || reaches[x][1])];
    }
    if !reaches.values().any(|&both| both == [true; 2]) {
        return Ok(graph.clone());
    }
    let (parts, mut narrowed) = (parts(graph, |x| reaches[x] == [true; 2]), SecondaryMap::new());
    rewrite(graph, |b, site| {
        let node = site.node;
        let Some(Narrowing { part, operands }) = &parts[site.value] else {
            let picked = node.inputs.first().and_then(|&input| narrowed[input]);
            return picked.map(|picked| b.reshape(picked, &node.ty.shape)).transpose();
        };
        let mut inputs = site.inputs.to_vec();
        for ((input, &old), wanted) in inputs.iter_mut().zip(&node.inputs).zip(operands) {
            if let Some(wanted) = wanted {
                *input = narrowed[old].map_or_else(|| wanted.take(b, graph, *input), Ok)?;
            }
        }
        let shape = part.shape(&node.ty.shape);
        narrowed[site.value] = Some(match node.op {
            Op::Reshape(_) => b.reshape(inputs[0], &shape),
            Op::Broadcast(_) => b.broadcast_to(inputs[0], &shape),
            _ => b.add(node.op.clone(), &inputs),
        }?);
        Ok(None)
    })
}

/// The positions that are read along an axis.
#[derive(Clone, PartialEq)]
enum Pick {
    Span(Span),
    /// One that is not known to be in range, or that counts from the end.
    Index(i64),
}

/// Part of a value. Reshapes may have merged the picked axis with its neighbours, so `axis` stands
/// for three, of these `sizes`, and the pick is from the middle one.
#[derive(Clone, PartialEq)]
struct Part {
    axis: usize,
    sizes: [Size; 3],
    pick: Pick,
    /// The node that picks it.
    reader: Value,
}

impl Part {
    /// The part of its first operand that a node consists of, if it picks along one axis.
    fn read_by(graph: &Graph, reader: Value) -> Option<Self> {
        let node = &graph[reader];
        let shape = graph.shape(*node.inputs.first()?);
        let (axis, pick) = match &node.op {
            Op::Slice(spans) => {
                let mut partial =
                    (0..spans.len()).filter(|&at| spans[at] != Span::new(0, &shape[at]));
                let axis = partial.next().filter(|_| partial.next().is_none())?;
                (axis, Pick::Span(spans[axis].clone()))
            }
            Op::Gather(lookups) if node.inputs.len() == 2 => {
                let axis = lookups.iter().position(|&lookup| lookup == Lookup::Indexed)?;
                let added = (node.ty.rank() + 1).checked_sub(shape.len())?;
                let ones = vec![Size::ONE; added];
                let is_row = node.ty.shape == [&shape[..axis], &ones, &shape[axis + 1..]].concat()
                    && (0..axis).all(|at| lookups[at] == Lookup::Along(at))
                    && (axis + 1..shape.len())
                        .all(|at| lookups[at] == Lookup::Along(at + added - 1));
                let index = graph.splat(node.inputs[1]).filter(|_| is_row)?.to_int()?;
                (axis, Pick::Index(index.try_into().ok()?))
            }
            _ => return None,
        };
        Some(Self { axis, sizes: [Size::ONE, shape[axis].clone(), Size::ONE], pick, reader })
    }

    /// Its shape, given that of the whole.
    fn shape(&self, whole: &[Size]) -> Vec<Size> {
        let (mut shape, [before, _, after]) = (whole.to_vec(), &self.sizes);
        shape[self.axis] = match &self.pick {
            Pick::Span(span) => before * &span.len * after,
            Pick::Index(_) => before * after,
        };
        shape
    }

    /// The same elements of a value that was reshaped `from` one shape `to` the part's.
    fn before_reshape(&self, from: &[Size], to: &[Size]) -> Option<Self> {
        let count = |sizes: &[Size]| sizes.iter().product::<Size>();
        let [before, length, after] = &self.sizes;
        let (outer, inner) =
            (count(&to[..self.axis]) * before, count(&to[self.axis + 1..]) * after);
        (0..from.len()).find_map(|axis| {
            let before = outer.exact_div(&count(&from[..axis]))?;
            let after = inner.exact_div(&count(&from[axis + 1..]))?;
            let fits = &before * length * &after == from[axis];
            fits.then(|| Self { axis, sizes: [before, length.clone(), after], ..self.clone() })
        })
    }

    /// Picks this part from the whole value. A broadcast along another axis stays a broadcast,
    /// since a target may need zero points in that form.
    fn take(&self, b: &mut Builder, graph: &Graph, mut whole: Value) -> Result<Value> {
        let shape = b.shape(whole).to_vec();
        for axis in (0..shape.len()).filter(|&axis| axis != self.axis) {
            if Size::from(2).at_most(&shape[axis]) && is_steady(b, whole, &[axis]) {
                whole = b.slice(whole, axis, Span::new(0, 1))?;
            }
        }
        let picked = self.pick_from(b, graph, whole)?;
        b.broadcast_to(picked, &self.shape(&shape))
    }

    fn pick_from(&self, b: &mut Builder, graph: &Graph, whole: Value) -> Result<Value> {
        let (shape, origin) = (b.shape(whole).to_vec(), b.origin().clone());
        let mut split = shape.clone();
        let [before, after] =
            [0, 2].map(|at| Some(self.sizes[at].clone()).filter(|size| *size != 1));
        let axis = self.axis + usize::from(before.is_some());
        split.splice(
            self.axis..=self.axis,
            before.into_iter().chain([self.sizes[1].clone()]).chain(after),
        );
        // A position out of range is still the fault of the node that asked for it.
        b.set_origin(graph[self.reader].origin.clone());
        let split = b.reshape(whole, &split)?;
        let picked = match &self.pick {
            Pick::Span(span) => b.slice(split, axis, span.clone()),
            &Pick::Index(index) => {
                let index = b.scalar(Scalar::from_int(DType::I64, index.into()));
                b.take(split, index, axis)
            }
        }?;
        b.set_origin(origin);
        b.reshape(picked, &self.shape(&shape))
    }
}

/// The only part of a node that is read, and the part of each operand that it is made from. Any
/// other operand is needed whole.
#[derive(Clone)]
struct Narrowing {
    part: Part,
    operands: Vec<Option<Part>>,
}

impl Narrowing {
    fn of(graph: &Graph, value: Value, part: Part) -> Option<Self> {
        let (node, axis) = (&graph[value], part.axis);
        let along = |axis: usize| Some(Part { axis, ..part.clone() });
        let only = |picked: &dyn Fn(usize) -> bool| {
            (0..node.inputs.len()).map(|operand| along(axis).filter(|_| picked(operand))).collect()
        };
        let operands = match &node.op {
            Op::Reshape(to) => vec![Some(part.before_reshape(graph.shape(node.inputs[0]), to)?)],
            Op::Permute(order) => vec![along(order[axis])],
            Op::Broadcast(to) if graph.shape(node.inputs[0])[axis] == to[axis] => only(&|_| true),
            Op::Broadcast(_) if graph.shape(node.inputs[0])[axis] == 1 => only(&|_| false),
            op if is_product(op) => match node.ty.rank() - axis {
                1 => return None,
                2 => only(&|operand| has_rows(op, operand)),
                _ => only(&|_| true),
            },
            op if !mixed_axes(op)?.contains(&axis) => only(&|_| true),
            _ => return None,
        };
        // Picking may split an axis in three.
        let has_room =
            node.inputs.iter().all(|&x| graph[x].ty.rank() + 2 <= tenfuse_ir::limits::AXES);
        has_room.then_some(Self { part, operands })
    }
}

fn is_product(op: &Op) -> bool {
    match op {
        Op::Composite(Composite::IntegerDot | Composite::Attention { .. }) | Op::Dot => true,
        Op::Composite(composite) => composite.blocks().is_some(),
        _ => false,
    }
}

/// Whether an operand of a product has a row for each row of the result.
fn has_rows(product: &Op, operand: usize) -> bool {
    matches!(
        (product, operand),
        (_, 0)
            | (Op::Composite(Composite::IntegerDot), 2)
            | (Op::Composite(Composite::Attention { .. }), 3)
    )
}

/// For an operation that keeps its operands' axes, those along which it combines elements.
fn mixed_axes(op: &Op) -> Option<&[usize]> {
    use Composite::*;
    match op {
        Op::Reduce(_, axes)
        | Op::Composite(
            Softmax(axes)
            | LogSoftmax(axes)
            | Standardize(axes, _)
            | RmsNormalize(axes, _)
            | L2Normalize(axes, _),
        ) => Some(axes),
        Op::Composite(Relu | Gelu | GeluTanh) => Some(&[]),
        _ => op.is_elementwise().then_some(&[]),
    }
}

/// The nodes whose readers all want one part, if picks start at the values that are `chosen`.
fn parts(graph: &Graph, chosen: impl Fn(Value) -> bool) -> SecondaryMap<Value, Option<Narrowing>> {
    // A value that has readers has an entry, which is empty if they need all of it.
    let mut wanted = SecondaryMap::<Value, Option<Option<Part>>>::new();
    graph.outputs().iter().for_each(|output| wanted[output.value] = Some(None));
    let (mut narrowings, mut barrier) = (SecondaryMap::new(), None);
    for (value, node) in graph.nodes().rev() {
        if node.op.is_barrier() {
            (barrier, wanted[value]) = (Some(value), Some(None));
        }
        let Some(part) = wanted[value].take() else { continue };
        // A span may use sizes that a barrier measures.
        let part = part.filter(|part| barrier.is_none_or(|barrier| barrier > part.reader));
        let narrowing = part.and_then(|part| Narrowing::of(graph, value, part));
        for (position, &input) in node.inputs.iter().enumerate() {
            let part = match &narrowing {
                Some(narrowing) => narrowing.operands[position].clone(),
                None if position == 0 && chosen(input) => Part::read_by(graph, value),
                None => None,
            };
            let agrees = wanted[input].as_ref().is_none_or(|others| *others == part);
            wanted[input] = Some(part.filter(|_| agrees));
        }
        narrowings[value] = narrowing;
    }
    narrowings
}
