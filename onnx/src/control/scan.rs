//! Scan and SequenceMap, which run a body for each position of their operands.

use tenfuse_ir::limits;
use tenfuse_ir::{Builder, Condition, DType, Result, Size, Value, bail, ensure, error};
use tenfuse_ops::{axis, reversed};

use crate::import::{Importer, Named};
use crate::item::{Item, Sequence};
use crate::proto;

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
    pub(super) fn scan_batches(
        &mut self,
        node: &'a proto::Node,
        mut named: Named<'a>,
    ) -> Result<Vec<Item>> {
        let (body, operands, directions, count) = self.read(node, |_, n| {
            ensure!(n.optional(0).is_none(), Unsupported, "sequence_lens is not supported");
            let operands = (1..node.input.len().max(2)).map(|index| n.operand(index));
            let operands: Vec<Value> = operands.collect::<Result<_>>()?;
            let count = n.required_count("num_scan_inputs")?;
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
            let (b, stack) = (&mut self.builder, item.tensor()?);
            let shape = [std::slice::from_ref(&len), &b.shape(stack)[1..]].concat();
            let stack = b.conform(stack, &shape, "the scan did not run to the end")?;
            let stack = if entry(3, position) == 0 { stack } else { reversed(b, stack, 0)? };
            let mut order: Vec<usize> = (0..shape.len()).collect();
            order[..=axis(entry(2, position), shape.len())?].rotate_left(1);
            *item = Item::Tensor(b.permute(stack, &order)?);
        }
        Ok(results)
    }
}
