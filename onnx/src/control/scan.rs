//! Scan and SequenceMap, which run a body for each position of their operands.

use tenfuse_ir::graph::Span;
use tenfuse_ir::limits;
use tenfuse_ir::{Builder, Condition, DType, Result, Size, Value, bail, error};
use tenfuse_ops::ragged::{Packed, Ranks};
use tenfuse_ops::{axis, reversed, single, zeros};

use crate::call::required;
use crate::import::{Importer, Named};
use crate::inputs::tensor_type;
use crate::item::{Item, Sequence};
use crate::{proto, tensor};

impl<'a> Importer<'a> {
    /// Imports the body once for each position in the sequences.
    pub(super) fn map_sequences(
        &mut self,
        node: &'a proto::Node,
        named: Named<'a>,
    ) -> Result<Vec<Item>> {
        let (body, operands) = self.read(node, |_, n| {
            let operands = (0..node.input.len().max(1)).map(|index| n.item(index));
            let operands: Vec<Item> = operands.collect::<Result<_>>()?;
            Ok((n.graph("body")?, operands))
        })?;
        let len = match &operands[0] {
            Item::Sequence(Sequence::Listed(_, values)) if !values.is_empty() => values.len(),
            Item::Sequence(_) => return self.map_in_loop(body, operands, named),
            _ => bail!(Model, "operand 0 is not a sequence"),
        };
        if operands.iter().any(|item| matches!(item, Item::Sequence(Sequence::Packed(_)))) {
            return self.map_in_loop(body, operands, named);
        }
        let mut results = vec![Vec::new(); body.output.len()];
        for position in 0..len {
            let before = self.spent;
            let arguments = operands.iter().map(|operand| match operand {
                Item::Sequence(Sequence::Listed(_, all)) if all.len() == len => {
                    Ok(Item::Tensor(all[position]))
                }
                Item::Sequence(_) => bail!(Model, "the sequences differ in length"),
                other => Ok(other.clone()),
            });
            let given = self.subgraph(body, arguments.collect::<Result<_>>()?, named.clone())?;
            // A list cannot hold a tensor whose rank depends on data.
            if given.iter().any(|item| matches!(item, Item::Ranked(_))) {
                return self.map_in_loop(body, operands, named);
            }
            for (all, item) in results.iter_mut().zip(given) {
                all.push(item.tensor()?);
            }
            // The other positions take as many nodes, so there is no need to make them to find out.
            limits::check_nodes(before + (self.spent - before) * (len - position))?;
        }
        let listed = |all: Vec<Value>| Sequence::Listed(self.builder.dtype(all[0]), all);
        Ok(results.into_iter().map(listed).map(Item::Sequence).collect())
    }

    /// As [`Importer::map_sequences`], where the positions are not known at import.
    fn map_in_loop(
        &mut self,
        body: &'a proto::Graph,
        operands: Vec<Item>,
        mut named: Named<'a>,
    ) -> Result<Vec<Item>> {
        let (b, count, mut len) = (&mut self.builder, operands.len(), None::<Size>);
        for item in operands {
            if let Item::Sequence(sequence) = &item {
                let own = sequence.len(b);
                let agrees = Condition::equal(len.get_or_insert(own.clone()).clone(), own);
                b.require(agrees, "the sequences differ in length")?;
            }
            named.push(("", item));
        }
        let empty = body.output.iter().map(|output| {
            let declared = tensor_type(output).map(|ty| ty.elem_type.into());
            let dtype = tensor::dtype(required("the type of the body's output", declared)?)?;
            Ok(Item::Sequence(Sequence::Listed(dtype, Vec::new())))
        });
        let (empty, len) = (empty.collect::<Result<_>>()?, len.unwrap_or_default());
        if len == 0 {
            return Ok(empty);
        }
        let trips = b.size_value(&len, DType::I64)?;
        self.iterate(Some(trips), None, empty, named, &|this, mut step| {
            let b = &mut this.builder;
            let position = this.folder.sizes(b, step.counter)?.remove(0);
            let own = step.captured.split_off(step.captured.len() - count).into_iter();
            let own = own.map(|(_, item)| match item {
                Item::Sequence(sequence) => sequence.packed(b)?.at(b, &position).map(Item::from),
                other => Ok(other),
            });
            let own = own.collect::<Result<_>>()?;
            let given = this.subgraph(body, own, step.captured)?;
            let grown = step.carried.iter().zip(given).map(|(so_far, item)| {
                let b = &mut this.builder;
                let Item::Sequence(so_far) = so_far else { bail!(Internal, "not a sequence") };
                let new = match item {
                    Item::Ranked(ranked) => {
                        let vectors = ranked.flattened(b, &mut this.folder)?;
                        Packed::of_one(b, vectors, Ranks::of(b, &ranked.choices))?
                    }
                    item => item.tensor().and_then(|x| Packed::of(b, b.dtype(x), &[x]))?,
                };
                let end = so_far.len(b);
                let all = so_far.packed(b)?.splice(b, [end.clone(), end], &new)?;
                Ok(Item::Sequence(Sequence::Packed(all)))
            });
            Ok((None, grown.collect::<Result<_>>()?))
        })
    }

    /// The Scan of opset 8, which is a scan for each sample along the first axis of every operand.
    pub(super) fn scan_batches(
        &mut self,
        node: &'a proto::Node,
        mut named: Named<'a>,
    ) -> Result<Vec<Item>> {
        let (body, mut operands, directions, count, lens) = self.read(node, |_, n| {
            let operands = (1..node.input.len().max(2)).map(|index| n.operand(index));
            let operands: Vec<Value> = operands.collect::<Result<_>>()?;
            let count = n.required_count("num_scan_inputs")?;
            let directions = n.ints("directions")?.unwrap_or_default();
            Ok((n.graph("body")?, operands, directions, count, n.optional(0)))
        })?;
        let kept = operands.len().saturating_sub(count);
        operands.extend(lens);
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
            let mut own: Vec<Value> = own.collect::<Result<_>>()?;
            let Some(len) = own.pop_if(|_| lens.is_some()) else {
                return Ok((None, this.scan_along(body, own, &lists, count, step.captured)?));
            };
            // A sample is scanned up to its length, and zeros fill the rest of its results.
            let b = &mut this.builder;
            let len = single(b, len)?;
            let (len, mut whole) = (this.folder.sizes(b, len)?.remove(0), Size::ZERO);
            for x in &mut own[kept..] {
                whole = b.shape(*x).first().cloned().unwrap_or_default();
                *x = b.slice(*x, 0, Span::new(0, &len))?;
            }
            let mut results = this.scan_along(body, own, &lists, count, step.captured)?;
            for item in &mut results[kept..] {
                let (b, x) = (&mut this.builder, item.tensor()?);
                let rest = [&[&whole - &len], &b.shape(x)[1..]].concat();
                let rest = zeros(b, b.dtype(x), &rest)?;
                *item = Item::Tensor(b.concat(&[x, rest], 0)?);
            }
            Ok((None, results))
        })?;
        results
            .iter()
            .map(|x| with_batch(&mut self.builder, x.tensor()?).map(Item::Tensor))
            .collect()
    }

    pub(super) fn scan(&mut self, node: &'a proto::Node, named: Named<'a>) -> Result<Vec<Item>> {
        let (body, states, lists, count) = self.read(node, |_, n| {
            let lists = ["input_axes", "input_directions", "output_axes", "output_directions"];
            let lists = lists.map(|name| Ok(n.ints(&format!("scan_{name}"))?.unwrap_or_default()));
            let lists: Vec<Vec<i64>> = lists.into_iter().collect::<Result<_>>()?;
            Ok((n.graph("body")?, n.variadic()?, lists, n.required_count("num_scan_inputs")?))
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
            order[..=axis(entry(0, position), rank)?].rotate_right(1);
            let x = b.permute(x, &order)?;
            let own = b.shape(x)[0].clone();
            let agrees = Condition::equal(len.get_or_insert(own.clone()).clone(), own);
            b.require(agrees, "the inputs differ in length")?;
            let x = if entry(1, position) == 0 { x } else { reversed(b, x, 0)? };
            // No value has the empty name, so these cannot hide one that the body reads.
            named.push(("", Item::Tensor(x)));
        }
        let len = len.unwrap_or_default();
        let (trips, states) =
            (b.size_value(&len, DType::I64)?, states.into_iter().map(Item::Tensor).collect());
        let mut results = self.iterate(Some(trips), None, states, named, &|this, mut step| {
            for (_, scanned) in step.captured.split_off(step.captured.len() - count) {
                let slice = this.builder.take(scanned.tensor()?, step.counter, 0)?;
                step.carried.push(Item::Tensor(slice));
            }
            Ok((None, this.subgraph(body, step.carried, step.captured)?))
        })?;
        for (position, item) in results[kept..].iter_mut().enumerate() {
            let b = &mut self.builder;
            let stacks = match item {
                Item::Ranked(ranked) => &mut ranked.choices[..],
                Item::Tensor(stack) => std::slice::from_mut(stack),
                _ => bail!(Internal, "a loop collected what is not a tensor"),
            };
            for result in stacks {
                let stack = *result;
                let shape = [std::slice::from_ref(&len), &b.shape(stack)[1..]].concat();
                let stack = b.conform(stack, &shape, "the scan did not run to the end")?;
                let stack = if entry(3, position) == 0 { stack } else { reversed(b, stack, 0)? };
                let mut order: Vec<usize> = (0..shape.len()).collect();
                order[..=axis(entry(2, position), shape.len())?].rotate_left(1);
                *result = b.permute(stack, &order)?;
            }
        }
        Ok(results)
    }
}
