//! Loop, and the iteration that Scan shares with it.

use tenfuse_ir::graph::Control;
use tenfuse_ir::limits::LOOP_DEPTH;
use tenfuse_ir::{
    BinaryOp, Builder, Condition, DType, Result, Scalar, Size, TensorType, Value, ensure,
};
use tenfuse_ops::{single, steps};

use crate::import::{Importer, Named};
use crate::inputs::declared_shape;
use crate::item::{Form, Item, truth};
use crate::proto;

/// What a loop's body is given in one iteration.
pub(super) struct Iteration<'a> {
    pub counter: Value,
    pub condition: Value,
    pub carried: Vec<Item>,
    pub captured: Named<'a>,
}

/// The condition for going on, if the body has one, the carried items, and then the collected ones.
pub(super) type Body<'a, 'b> =
    &'b dyn Fn(&mut Importer<'a>, Iteration<'a>) -> Result<(Option<Value>, Vec<Item>)>;

impl<'a> Importer<'a> {
    pub(super) fn repeat(&mut self, node: &'a proto::Node, named: Named<'a>) -> Result<Vec<Item>> {
        let (body, trips, condition, initial) = self.read(node, |b, n| {
            let [trips, condition] =
                [0, 1].map(|index| n.optional(index).map(|x| single(b, x)).transpose());
            let initial =
                (2..node.input.len()).map(|index| n.item(index)).collect::<Result<_>>()?;
            Ok((n.graph("body")?, trips?, condition?, initial))
        })?;
        // With a count and no condition, the specification has the body's condition ignored.
        let heeds_condition = condition.is_some() || trips.is_none();
        let kept = Vec::len(&initial);
        let declared = || body.output.iter().skip(1 + kept).map(declared_shape);
        let mut items = self.iterate(trips, condition, initial, named, &|this, step| {
            let mut arguments = Vec::new();
            for (value, declared) in [step.counter, step.condition].into_iter().zip(&body.input) {
                let rank = declared_shape(declared).map_or(0, <[_]>::len);
                arguments.push(Item::Tensor(this.builder.reshape(value, &vec![Size::ONE; rank])?));
            }
            arguments.extend(step.carried);
            let mut results = this.subgraph(body, arguments, step.captured)?;
            ensure!(!results.is_empty(), Model, "the body gives no condition");
            let again = match results.remove(0) {
                Item::Ranked(ranked) => ranked.flattened(&mut this.builder, &mut this.folder)?[0],
                again => again.tensor()?,
            };
            let again = single(&mut this.builder, again)?;
            for (item, shape) in results.iter_mut().skip(kept).zip(declared()) {
                if let (Item::Ranked(ranked), Some(shape)) = (&item, shape)
                    && let Some(value) =
                        ranked.presumed(&mut this.builder, &mut this.folder, Some(shape.len()))?
                {
                    *item = Item::Tensor(value);
                }
            }
            Ok((heeds_condition.then_some(again), results))
        })?;
        for (item, shape) in items.iter_mut().skip(kept).zip(declared()) {
            if let (Item::Tensor(stack), Some(shape)) = (item, shape) {
                *stack = self.declared_if_empty(*stack, shape)?;
            }
        }
        Ok(items)
    }

    /// What a loop has collected. In no iterations, a size that only those could decide is as the
    /// body declares it.
    fn declared_if_empty(&mut self, stack: Value, declared: &[proto::Dimension]) -> Result<Value> {
        let mut shape = self.builder.shape(stack).to_vec();
        if shape.len() != declared.len() + 1 {
            return Ok(stack);
        }
        let none = Size::ONE - shape[0].minimum(1);
        for (size, declared) in shape[1..].iter_mut().zip(declared) {
            if let Some(fixed @ 1..) = declared.dim_value.and_then(|size| i32::try_from(size).ok())
                && !self.folder.follows_from_inputs(size)
            {
                *size = &*size + (Size::from(fixed) - &*size) * &none;
            }
        }
        self.builder.reshape(stack, &shape)
    }

    /// Runs `body` at most `trips` times, and while the condition holds.
    pub(super) fn iterate(
        &mut self,
        trips: Option<Value>,
        condition: Option<Value>,
        initial: Vec<Item>,
        named: Named<'a>,
        body: Body<'a, '_>,
    ) -> Result<Vec<Item>> {
        let fits = self.loops < LOOP_DEPTH;
        ensure!(fits, Unsupported, "loops nest deeper than the limit of {LOOP_DEPTH}");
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
            for (form, item) in forms.iter().zip(&initial) {
                form.flatten(&mut self.builder, Some(item), &mut first)?;
            }
            let operands = [&[entered], &first[..], &[trips], &captures.passed].concat();
            let mut types: Vec<TensorType> =
                operands[1..=first.len() + 1].iter().map(|&x| self.builder[x].ty.clone()).collect();
            let mut inner = self.builder.function();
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
            let (joined, collected, outputs) = match traced {
                Ok(traced) => traced,
                // The first iteration's sizes, such as an empty list's, may be what it objects to.
                Err(_) if !std::mem::replace(&mut all_change, true) => continue,
                Err(error) => return Err(error),
            };
            if joined != forms {
                (forms, changing) = (joined, Vec::new());
                continue;
            }
            let given = Vec::from_iter(outputs[1..].iter().map(|&x| part.builder[x].ty.clone()));
            let before = changing.len();
            for (position, (from, to)) in types.iter().zip(&given).take(first.len()).enumerate() {
                let differing = (0..from.rank()).filter(|&axis| from.shape[axis] != to.shape[axis]);
                let new = differing.map(|axis| (position, axis));
                changing.extend(Vec::from_iter(new.filter(|at| !changing.contains(at))));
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
            let mut results: Vec<TensorType> = results.collect();
            // Only the body checks that what it collects has sizes, and it may never run.
            for size in results[first.len()..].iter_mut().flat_map(|ty| &mut ty.shape) {
                let (b, usual) = (&mut self.builder, Condition::at_most(0, &*size));
                if self.folder.presume(b, usual, "a collected size is negative")? != Some(true) {
                    *size = Size::symbol(&b.fresh_symbol());
                }
            }
            let body = self.builder.close("body", part.builder, &outputs)?;
            let control = Control::Loop { body, carried: first.len() };
            let mut results =
                self.builder.control(control, &operands, results)?.into_iter().skip(1);
            let items = forms.iter().chain(&collected).map(|form| form.assemble(&mut results));
            let mut items: Vec<Item> = items.collect::<Result<_>>()?;
            for item in &mut items[forms.len()..] {
                if let Item::Ranked(ranked) = item {
                    ranked.stacked(&mut self.builder)?;
                }
            }
            return Ok(items);
        }
    }

    /// Imports a body whose inputs are the counter, the carried tensors and the limit on the counter.
    /// Returns the forms that would hold both what it takes and what it gives, those of what it
    /// collects, and its outputs.
    fn iteration(
        &mut self,
        forms: &[Form],
        inputs: &[Value],
        captured: Named<'a>,
        body: Body<'a, '_>,
    ) -> Result<(Vec<Form>, Vec<Form>, Vec<Value>)> {
        let mut rest = inputs[1..].iter().copied();
        let carried = forms.iter().map(|form| form.assemble(&mut rest)).collect::<Result<_>>()?;
        let (counter, condition) = (inputs[0], truth(&mut self.builder, true));
        let draw = self.folder.draw.map(|draw| self.builder.subdraw(draw, counter));
        self.folder.draw = draw.transpose()?;
        let (again, mut items) = body(self, Iteration { counter, condition, carried, captured })?;
        let fits = items.len() >= forms.len();
        ensure!(fits, Model, "the body gives back fewer values than it takes");
        let b = &mut self.builder;
        // A rank that may change hardly ever does.
        for (position, item) in items.iter_mut().enumerate() {
            let Item::Ranked(ranked) = item else { continue };
            ranked.limit(b, &mut self.folder)?;
            let usual = match forms.get(position) {
                Some(Form::Tensor(_, rank)) if ranked.ranks(b).contains(rank) => Some(*rank),
                Some(_) => continue,
                None => None,
            };
            if let Some(value) = ranked.presumed(b, &mut self.folder, usual)? {
                *item = Item::Tensor(value);
            }
        }
        let next = steps::next(b, counter)?;
        let mut outputs =
            vec![goes_on(b, next, inputs[inputs.len() - 1], again.unwrap_or(condition))?, next];
        let mut joined = Vec::new();
        for (form, item) in forms.iter().zip(&items) {
            let form = form.join(&item.form(b)?)?;
            form.flatten(b, Some(item), &mut outputs)?;
            joined.push(form);
        }
        let mut collected = Vec::new();
        for item in &items[forms.len()..] {
            let form = item.form(b)?;
            ensure!(form.ranks().is_some(), Model, "a loop can collect only tensors");
            form.flatten(b, Some(item), &mut outputs)?;
            collected.push(form);
        }
        Ok((joined, collected, outputs))
    }
}

fn goes_on(b: &mut Builder, counter: Value, trips: Value, condition: Value) -> Result<Value> {
    let within = steps::goes_on(b, counter, trips)?;
    b.binary(BinaryOp::And, within, condition)
}
