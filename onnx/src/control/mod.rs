//! Operators with subgraphs. Each subgraph becomes a function, to which what it captures is passed.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::Control;
use tenfuse_ir::limits::{self, LOOP_DEPTH};
use tenfuse_ir::{
    Atom, BinaryOp, Builder, CompareOp, Condition, DType, Op, Result, Scalar, Size, TensorType,
    Value, bail, ensure, error,
};

use crate::call::{self, Call, required};
use crate::fold::Folder;
use crate::import::{Importer, Named};
use crate::item::{Form, Item, Sequence, truth};
use crate::keys::{self, Want};
use crate::{ops, order, proto};

/// A function under construction, while another has the importer's attention.
struct Part {
    builder: Builder,
    folder: Folder,
    /// The outer value of each input that is a capture.
    origins: FxHashMap<Value, Value>,
}

/// The outer values that subgraphs read.
struct Captures<'a> {
    named: Named<'a>,
    /// Those that are passed as arguments. The others are constants, and are copied.
    passed: Vec<Value>,
}

/// What a loop's body is given in one iteration.
struct Iteration<'a> {
    counter: Value,
    condition: Value,
    carried: Vec<Item>,
    captured: Named<'a>,
}

/// The condition for going on, if the body has one, the carried items, and then the collected ones.
type Body<'a, 'b> =
    &'b dyn Fn(&mut Importer<'a>, Iteration<'a>) -> Result<(Option<Value>, Vec<Item>)>;

/// Whether this is an operator with subgraphs.
pub(crate) fn is_control(operator: &str) -> bool {
    matches!(operator, "If" | "Loop" | "Scan" | "SequenceMap")
}

/// The views and casts that lead from a constant or sizes to a value, if that is all it is.
fn constant_chain(b: &Builder, value: Value) -> Option<Vec<Value>> {
    let mut chain = vec![value];
    loop {
        let node = &b[*chain.last()?];
        match node.op {
            Op::Constant(_) | Op::Weight { .. } | Op::Sizes(_) | Op::Iota(_) => return Some(chain),
            _ if node.op.is_view() || matches!(node.op, Op::Cast(_)) => chain.push(node.inputs[0]),
            _ => return None,
        }
    }
}

/// A copy, within a function, of an outer value that has a [`constant_chain`].
pub(crate) fn copy_constant(
    outer: &Builder,
    value: Value,
    into: &mut Builder,
) -> Result<Option<Value>> {
    let mut chain = constant_chain(outer, value).unwrap_or_default().into_iter().rev();
    chain.try_fold(None, |operand: Option<Value>, step| {
        into.add(outer[step].op.clone(), operand.as_slice()).map(Some)
    })
}

impl<'a> Importer<'a> {
    pub(crate) fn control(&mut self, node: &'a proto::Node) -> Result<Vec<Item>> {
        let graphs = node.attribute.iter().filter_map(|attribute| attribute.g.as_deref());
        for graph in graphs.clone() {
            if self.functions.operators(&graph.node)?.into_iter().any(ops::may_draw) {
                self.folder.draw(&mut self.builder)?;
            }
        }
        let mut names: Vec<&str> = graphs.flat_map(order::captured).collect();
        names.sort_unstable();
        names.dedup();
        let named: Named = names
            .into_iter()
            .filter_map(|name| Some((name, self.values.get(name)?.clone())))
            .collect();
        match node.op_type.as_str() {
            "If" => self.branch(node, named),
            "Loop" => self.repeat(node, named),
            "SequenceMap" => self.map_sequences(node, named),
            _ if self.opset < 9 => self.scan_batches(node, named),
            _ => self.scan(node, named),
        }
    }

    /// Reads a node's operands and attributes.
    fn read<T>(
        &mut self,
        node: &'a proto::Node,
        read: impl FnOnce(&mut Builder, &mut Call<'_, 'a>) -> Result<T>,
    ) -> Result<T> {
        let (b, mut call) = self.call(node);
        let parts = read(b, &mut call)?;
        call.check_read().map(|()| parts)
    }

    fn captures(&self, named: Named<'a>) -> Result<Captures<'a>> {
        let mut passed = Vec::from_iter(self.folder.draw);
        let mut seen = FxHashSet::from_iter(self.folder.draw);
        for (_, item) in &named {
            item.map(&mut |value| {
                if seen.insert(value) && constant_chain(&self.builder, value).is_none() {
                    passed.push(value);
                }
                Ok(value)
            })?;
        }
        Ok(Captures { named, passed })
    }

    /// Starts a function whose inputs have these types and then those of the captures.
    fn open(
        &self,
        mut b: Builder,
        types: &[TensorType],
        captures: &Captures<'a>,
    ) -> Result<(Part, Vec<Value>, Named<'a>)> {
        let outer = &self.builder;
        b.set_origin(outer.origin().clone());
        let mut inputs = Vec::new();
        for ty in types.iter().chain(captures.passed.iter().map(|&value| &outer[value].ty)) {
            inputs.push(b.input(&format!("argument{}", inputs.len()), ty.clone(), None)?);
        }
        let passed: FxHashMap<Value, Value> =
            captures.passed.iter().copied().zip(inputs.split_off(types.len())).collect();
        let mut inside =
            |value| Ok(copy_constant(outer, value, &mut b)?.unwrap_or_else(|| passed[&value]));
        let named = captures.named.iter().map(|(name, item)| Ok((*name, item.map(&mut inside)?)));
        let named = named.collect::<Result<_>>()?;
        let mut folder = self.folder.inner();
        folder.draw = self.folder.draw.map(|draw| passed[&draw]);
        let origins = passed.iter().map(|(&outer, &inner)| (inner, outer)).collect();
        Ok((Part { builder: b, folder, origins }, inputs, named))
    }

    /// Imports into a function. What that fails for want of is wanted here in its turn.
    fn within<T>(
        &mut self,
        part: &mut Part,
        import: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut swap = |this: &mut Self| {
            std::mem::swap(&mut this.builder, &mut part.builder);
            std::mem::swap(&mut this.folder, &mut part.folder);
        };
        swap(self);
        let result = import(self);
        swap(self);
        let wants = keys::sources(&part.builder, std::mem::take(&mut part.folder.wants));
        let outer = wants.into_iter().flatten().map(|want| match want {
            Want::Value(input) => part.origins.get(&input).copied().map(Want::Value),
            size => Some(size),
        });
        self.folder.wants = outer.collect::<Option<_>>().unwrap_or_default();
        result
    }

    fn close(&mut self, mut part: Part, role: &str, outputs: &[Value]) -> Result<Arc<str>> {
        for (position, &value) in outputs.iter().enumerate() {
            part.builder.output(&format!("result{position}"), value)?;
        }
        let name = self.names.function(role);
        self.builder.define(&name, part.builder.finish_function()?)?;
        Ok(name)
    }

    /// A type from within a function as the caller can spell it: with new symbols for the sizes that
    /// only the function knows, or that `other` disagrees about.
    fn outside(&mut self, mut ty: TensorType, other: &TensorType) -> TensorType {
        let known = self.builder.symbols();
        for (size, other) in ty.shape.iter_mut().zip(&other.shape) {
            let is_local =
                |atom: &Atom| matches!(atom, Atom::Symbol(name) if !known.contains(name));
            if size != other || size.any(&mut |atom| is_local(atom)) {
                *size = Size::symbol(&self.builder.fresh_symbol());
            }
        }
        ty
    }

    fn branch(&mut self, node: &'a proto::Node, named: Named<'a>) -> Result<Vec<Item>> {
        let (condition, graphs) = self.read(node, |b, n| {
            let graphs = [n.graph("then_branch")?, n.graph("else_branch")?];
            Ok((ops::single(b, n.operand(0)?)?, graphs))
        })?;
        ensure!(self.builder.dtype(condition) == DType::Bool, Model, "the condition is not a bool");
        // The branches may differ in rank, or one may be invalid for the calls that take the other.
        // Either is no obstacle if the condition can be a key.
        if let Some(known) = self.folder.demand(&mut self.builder, condition)? {
            return self.subgraph(graphs[usize::from(known.bytes() == [0])], Vec::new(), named);
        }
        let wants = std::mem::take(&mut self.folder.wants);
        self.both_branches(condition, graphs, named).inspect_err(|_| {
            if self.folder.wants.is_empty() {
                self.folder.wants = wants;
            }
        })
    }

    fn both_branches(
        &mut self,
        condition: Value,
        graphs: [&'a proto::Graph; 2],
        named: Named<'a>,
    ) -> Result<Vec<Item>> {
        let captures = self.captures(named)?;
        let mut import = |graph| {
            let (mut part, _, named) =
                self.open(Builder::inheriting(self.builder.symbols()), &[], &captures)?;
            let items = self.within(&mut part, |this| this.subgraph(graph, Vec::new(), named))?;
            Ok::<_, tenfuse_ir::Error>((part, items))
        };
        let ((mut then, yes), (mut otherwise, no)) = (import(graphs[0])?, import(graphs[1])?);
        ensure!(yes.len() == no.len(), Model, "the branches have different numbers of results");
        let (mut forms, mut ours, mut theirs) = (Vec::new(), Vec::new(), Vec::new());
        for (yes, no) in yes.iter().zip(&no) {
            let form = yes.form(&then.builder)?.join(&no.form(&otherwise.builder)?)?;
            form.flatten(&mut then.builder, Some(yes), &mut ours)?;
            form.flatten(&mut otherwise.builder, Some(no), &mut theirs)?;
            forms.push(form);
        }
        let types = ours.iter().zip(&theirs);
        let types = types
            .map(|(&a, &b)| self.outside(then.builder[a].ty.clone(), &otherwise.builder[b].ty))
            .collect();
        let control =
            Control::If(self.close(then, "then", &ours)?, self.close(otherwise, "else", &theirs)?);
        let operands = [&[condition], &captures.passed[..]].concat();
        let mut results = self.builder.control(control, &operands, types)?.into_iter();
        forms.iter().map(|form| form.assemble(&mut results)).collect()
    }

    fn repeat(&mut self, node: &'a proto::Node, named: Named<'a>) -> Result<Vec<Item>> {
        let (body, trips, condition, initial) = self.read(node, |b, n| {
            let [trips, condition] =
                [0, 1].map(|index| n.optional(index).map(|x| ops::single(b, x)).transpose());
            let initial =
                (2..node.input.len()).map(|index| n.item(index)).collect::<Result<_>>()?;
            Ok((n.graph("body")?, trips?, condition?, initial))
        })?;
        // With a count and no condition, the specification has the body's condition ignored.
        let heeds_condition = condition.is_some() || trips.is_none();
        self.iterate(trips, condition, initial, named, &|this, step| {
            let mut arguments = Vec::new();
            for (value, declared) in [step.counter, step.condition].into_iter().zip(&body.input) {
                let rank = crate::inputs::declared_shape(declared).map_or(0, <[_]>::len);
                arguments.push(Item::Tensor(this.builder.reshape(value, &vec![Size::ONE; rank])?));
            }
            arguments.extend(step.carried);
            let mut results = this.subgraph(body, arguments, step.captured)?;
            ensure!(!results.is_empty(), Model, "the body gives no condition");
            let again = ops::single(&mut this.builder, results.remove(0).tensor()?)?;
            Ok((heeds_condition.then_some(again), results))
        })
    }

    /// Imports the body once for each position in the sequences.
    fn map_sequences(&mut self, node: &'a proto::Node, named: Named<'a>) -> Result<Vec<Item>> {
        let (body, operands) = self.read(node, |_, n| {
            let operands = (0..node.input.len().max(1)).map(|index| n.item(index));
            let operands: Vec<Item> = operands.collect::<Result<_>>()?;
            Ok((n.graph("body")?, operands))
        })?;
        let len = match &operands[0] {
            Item::Sequence(Sequence::Listed(_, values)) if !values.is_empty() => values.len(),
            _ => bail!(Unsupported, "operand 0 must be a sequence of a fixed length other than 0"),
        };
        let mut results = vec![Vec::new(); body.output.len()];
        for position in 0..len {
            let before = self.spent;
            let arguments = operands.iter().map(|operand| match operand {
                Item::Sequence(Sequence::Listed(_, all)) if all.len() == len => {
                    Ok(Item::Tensor(all[position]))
                }
                Item::Sequence(_) => bail!(Unsupported, "the sequences must have one fixed length"),
                other => Ok(other.clone()),
            });
            let given = self.subgraph(body, arguments.collect::<Result<_>>()?, named.clone())?;
            for (all, item) in results.iter_mut().zip(given) {
                all.push(item.tensor()?);
            }
            // The other positions take as many nodes, so there is no need to make them to find out.
            limits::check_nodes(before + (self.spent - before) * (len - position))?;
        }
        let listed = |all: Vec<Value>| Sequence::Listed(self.builder.dtype(all[0]), all);
        Ok(results.into_iter().map(listed).map(Item::Sequence).collect())
    }

    /// The Scan of opset 8, which is a scan for each sample along the first axis of every operand.
    fn scan_batches(&mut self, node: &'a proto::Node, mut named: Named<'a>) -> Result<Vec<Item>> {
        let (body, operands, directions, count) = self.read(node, |_, n| {
            ensure!(n.optional(0).is_none(), Unsupported, "sequence_lens is not supported");
            let operands = (1..node.input.len().max(2)).map(|index| n.operand(index));
            let operands: Vec<Value> = operands.collect::<Result<_>>()?;
            let count = required("num_scan_inputs", n.count("num_scan_inputs")?)?;
            Ok((n.graph("body")?, operands, n.ints("directions")?.unwrap_or_default(), count))
        })?;
        let batch = self.builder.shape(operands[0]).first().cloned().unwrap_or_default();
        let with_batch = |b: &mut Builder, x: Value| {
            let shape = [std::slice::from_ref(&batch), b.shape(x).get(1..).unwrap_or_default()];
            b.conform(x, &shape.concat(), "the batches differ in size")
        };
        for &x in &operands {
            named.push(("", Item::Tensor(with_batch(&mut self.builder, x)?)));
        }
        let (trips, lists) =
            (self.builder.size_value(&batch, DType::I64)?, [Vec::new(), directions]);
        let results = self.iterate(Some(trips), None, Vec::new(), named, &|this, mut step| {
            let own = step.captured.split_off(step.captured.len() - operands.len());
            let own = own.iter().map(|(_, x)| this.builder.take(x.tensor()?, step.counter, 0));
            let own = own.collect::<Result<_>>()?;
            Ok((None, this.scan_along(body, own, &lists, count, step.captured)?))
        })?;
        results
            .iter()
            .map(|x| with_batch(&mut self.builder, x.tensor()?).map(Item::Tensor))
            .collect()
    }

    fn scan(&mut self, node: &'a proto::Node, named: Named<'a>) -> Result<Vec<Item>> {
        let (body, states, lists, count) = self.read(node, |_, n| {
            let lists = ["input_axes", "input_directions", "output_axes", "output_directions"];
            let lists = lists.map(|name| Ok(n.ints(&format!("scan_{name}"))?.unwrap_or_default()));
            let lists: Vec<Vec<i64>> = lists.into_iter().collect::<Result<_>>()?;
            Ok((
                n.graph("body")?,
                n.variadic()?,
                lists,
                required("num_scan_inputs", n.count("num_scan_inputs")?)?,
            ))
        })?;
        self.scan_along(body, states, &lists, count, named)
    }

    /// Scans the last `count` operands. The lists are the axes and directions of those, and then of
    /// the results, with 0 for what they lack.
    fn scan_along(
        &mut self,
        body: &'a proto::Graph,
        mut states: Vec<Value>,
        lists: &[Vec<i64>],
        count: usize,
        mut named: Named<'a>,
    ) -> Result<Vec<Item>> {
        let entry = |list: usize, position: usize| {
            lists.get(list).and_then(|list| list.get(position)).map_or(0, |&x| x)
        };
        let kept =
            states.len().checked_sub(count).ok_or_else(|| error!(Model, "too few operands"))?;
        let (b, mut len) = (&mut self.builder, None::<Size>);
        for (position, x) in states.split_off(kept).into_iter().enumerate() {
            let rank = b[x].ty.rank();
            let mut order: Vec<usize> = (0..rank).collect();
            order[..=call::axis(entry(0, position), rank)?].rotate_right(1);
            let x = b.permute(x, &order)?;
            let own = b.shape(x)[0].clone();
            b.require(
                Condition::equal(len.get_or_insert(own.clone()).clone(), own),
                "the inputs differ in length",
            )?;
            // No value has the empty name, so these cannot hide one that the body reads.
            named.push((
                "",
                Item::Tensor(if entry(1, position) == 0 { x } else { ops::reversed(b, x, 0)? }),
            ));
        }
        let len = len.unwrap_or_default();
        let (trips, states) =
            (b.size_value(&len, DType::I64)?, states.into_iter().map(Item::Tensor).collect());
        let mut results = self.iterate(Some(trips), None, states, named, &|this, mut step| {
            for (_, scanned) in step.captured.split_off(step.captured.len() - count) {
                step.carried.push(Item::Tensor(this.builder.take(
                    scanned.tensor()?,
                    step.counter,
                    0,
                )?));
            }
            Ok((None, this.subgraph(body, step.carried, step.captured)?))
        })?;
        for (position, item) in results[kept..].iter_mut().enumerate() {
            let (b, stack) = (&mut self.builder, item.tensor()?);
            let shape = [std::slice::from_ref(&len), &b.shape(stack)[1..]].concat();
            let stack = b.conform(stack, &shape, "the scan did not run to the end")?;
            let stack = if entry(3, position) == 0 { stack } else { ops::reversed(b, stack, 0)? };
            let mut order: Vec<usize> = (0..shape.len()).collect();
            order[..=call::axis(entry(2, position), shape.len())?].rotate_left(1);
            *item = Item::Tensor(b.permute(stack, &order)?);
        }
        Ok(results)
    }

    /// Runs `body` at most `trips` times, and while the condition holds.
    fn iterate(
        &mut self,
        trips: Option<Value>,
        condition: Option<Value>,
        initial: Vec<Item>,
        named: Named<'a>,
        body: Body<'a, '_>,
    ) -> Result<Vec<Item>> {
        ensure!(
            self.loops < LOOP_DEPTH,
            Unsupported,
            "loops nest deeper than the limit of {LOOP_DEPTH}"
        );
        let (captures, b) = (self.captures(named)?, &mut self.builder);
        let zero = b.scalar(Scalar::from_int(DType::I64, 0));
        let trips =
            trips.unwrap_or_else(|| b.scalar(Scalar::from_int(DType::I64, i64::MAX.into())));
        let condition = condition.unwrap_or_else(|| truth(b, true));
        let entered = goes_on(b, zero, trips, condition)?;
        let mut forms: Vec<Form> =
            initial.iter().map(|item| item.form(b)).collect::<Result<_>>()?;
        // The positions, among the carried tensors and their axes, of the sizes that change.
        let (mut changing, mut all_change) = (Vec::<(usize, usize)>::new(), false);
        loop {
            let mut first = vec![zero];
            forms
                .iter()
                .zip(&initial)
                .try_for_each(|(f, x)| f.flatten(&mut self.builder, Some(x), &mut first))?;
            let operands = [&[entered], &first[..], &[trips], &captures.passed].concat();
            let mut types: Vec<TensorType> =
                operands[1..=first.len() + 1].iter().map(|&x| self.builder[x].ty.clone()).collect();
            let mut inner = Builder::inheriting(self.builder.symbols());
            for (position, ty) in types.iter_mut().enumerate() {
                let sizes = ty.shape.iter_mut().enumerate();
                let sizes =
                    sizes.filter(|(axis, _)| all_change || changing.contains(&(position, *axis)));
                sizes.for_each(|(_, size)| *size = Size::symbol(&inner.fresh_symbol()));
            }
            let (mut part, inputs, captured) = self.open(inner, &types, &captures)?;
            self.loops += 1;
            let traced =
                self.within(&mut part, |this| this.iteration(&forms, &inputs, captured, body));
            self.loops -= 1;
            let (joined, outputs) = match traced {
                Ok(traced) => traced,
                // The first iteration's sizes, such as an empty list's, may be what it objects to.
                Err(_) if !std::mem::replace(&mut all_change, true) => continue,
                Err(error) => return Err(error),
            };
            if joined != forms {
                (forms, changing) = (joined, Vec::new());
                continue;
            }
            let (given, before): (Vec<TensorType>, _) = (
                outputs[1..].iter().map(|&x| part.builder[x].ty.clone()).collect(),
                changing.len(),
            );
            for (position, (from, to)) in types.iter().zip(&given).take(first.len()).enumerate() {
                let differing = (0..from.rank()).filter(|&axis| from.shape[axis] != to.shape[axis]);
                let new: Vec<_> = differing
                    .map(|axis| (position, axis))
                    .filter(|at| !changing.contains(at))
                    .collect();
                changing.extend(new);
            }
            if changing.len() > before && !all_change {
                continue;
            }
            let count = Size::symbol(&self.builder.fresh_symbol());
            let carried = types[..first.len()].iter().map(|ty| (ty, None));
            let results = carried
                .chain(given[first.len()..].iter().map(|ty| (ty, Some(count.clone()))))
                .map(|(ty, count)| {
                    let mut ty = self.outside(ty.clone(), ty);
                    ty.shape.splice(..0, count);
                    ty
                });
            let results = results.collect();
            let control =
                Control::Loop { body: self.close(part, "body", &outputs)?, carried: first.len() };
            let mut results =
                self.builder.control(control, &operands, results)?.into_iter().skip(1);
            let items: Vec<Item> =
                forms.iter().map(|form| form.assemble(&mut results)).collect::<Result<_>>()?;
            return Ok(items.into_iter().chain(results.map(Item::Tensor)).collect());
        }
    }

    /// Imports a body whose inputs are the counter, the carried tensors and the limit on the counter.
    /// Returns the forms that would hold both what it takes and what it gives, and its outputs.
    fn iteration(
        &mut self,
        forms: &[Form],
        inputs: &[Value],
        captured: Named<'a>,
        body: Body<'a, '_>,
    ) -> Result<(Vec<Form>, Vec<Value>)> {
        let mut rest = inputs[1..].iter().copied();
        let carried = forms.iter().map(|form| form.assemble(&mut rest)).collect::<Result<_>>()?;
        let (counter, condition) = (inputs[0], truth(&mut self.builder, true));
        let draw = self.folder.draw.map(|draw| self.builder.subdraw(draw, counter));
        self.folder.draw = draw.transpose()?;
        let (again, items) = body(self, Iteration { counter, condition, carried, captured })?;
        ensure!(
            items.len() >= forms.len(),
            Model,
            "the body gives back fewer values than it takes"
        );
        let b = &mut self.builder;
        let next = b.binary_with(BinaryOp::Add, counter, 1.0)?;
        let mut outputs =
            vec![goes_on(b, next, inputs[inputs.len() - 1], again.unwrap_or(condition))?, next];
        let mut joined = Vec::new();
        for (form, item) in forms.iter().zip(&items) {
            let form = form.join(&item.form(b)?)?;
            form.flatten(b, Some(item), &mut outputs)?;
            joined.push(form);
        }
        items[forms.len()..]
            .iter()
            .try_for_each(|item| item.tensor().map(|value| outputs.push(value)))?;
        Ok((joined, outputs))
    }
}

fn goes_on(b: &mut Builder, counter: Value, trips: Value, condition: Value) -> Result<Value> {
    let within = b.compare(CompareOp::Lt, counter, trips)?;
    b.binary(BinaryOp::And, within, condition)
}
