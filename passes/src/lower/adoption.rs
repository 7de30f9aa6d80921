//! Changing a function's argument in place.
//!
//! A scatter, a concat and an output that is passed through all start with a copy. Where that is of
//! a whole argument or returned value, it becomes an [`Adoption`], so that an iteration which writes
//! a row or appends one takes no time for the other rows.

use cranelift_entity::SecondaryMap;
use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::Control;
use tenfuse_ir::program::{Action, Adoption, BufferId, Storage};
use tenfuse_ir::{Op, Value};

use super::body::Draft;
use super::{Lowering, Place};
use crate::fuse::{GroupId, Kind};
use crate::layout::row_major;
use crate::views::{address, positions};

/// A launch that copies all of one buffer to the start of another.
pub(super) struct Start {
    time: usize,
    source: BufferId,
    buffer: BufferId,
    /// Whether some of what it copies is then overwritten.
    overwrites: bool,
}

impl Lowering<'_> {
    /// Emits the groups and the results. A function's scatters that only its caller reads come last,
    /// after all else that reads their data. Callers take the first `handed` outputs.
    pub(super) fn work(&mut self, handed: usize) {
        let (fusion, graph) = (self.fusion, self.fusion.graph);
        let mut is_last = SecondaryMap::<Value, bool>::new();
        if self.starts.is_some() {
            for (value, node) in graph.nodes() {
                is_last[value] = matches!(node.op, Op::Scatter(..));
                node.inputs.iter().for_each(|&input| is_last[input] = false);
            }
        }
        let waits = |id: GroupId| {
            fusion.groups[id].kind == Kind::Alone && is_last[fusion.groups[id].members[0].0]
        };
        let (schedule, mut results) = (fusion.schedule(), vec![None; graph.outputs().len()]);
        for last in [false, true] {
            if last {
                let waiting = schedule.iter().filter(|&&id| waits(id));
                self.set_updates_aside(&Vec::from_iter(
                    waiting.map(|&id| fusion.groups[id].members[0].0),
                ));
            }
            schedule.iter().filter(|&&id| waits(id) == last).for_each(|&id| self.group(id));
            for (position, output) in graph.outputs().iter().enumerate() {
                if is_last[output.value] == last {
                    let lent = if position < handed { None } else { self.lasting(output.value) };
                    results[position] = Some(lent.unwrap_or_else(|| self.result(position)));
                }
            }
        }
        self.function.results = results.into_iter().flatten().collect();
    }

    /// Computes those updates of some scatters that are made from data which one may overwrite.
    pub(super) fn set_updates_aside(&mut self, scatters: &[Value]) {
        let (graph, mut changing) = (self.fusion.graph, FxHashSet::default());
        for &scatter in scatters {
            let place = self.place(scatter);
            changing.extend(self.adoptable(graph[scatter].inputs[0], &place));
        }
        for &scatter in scatters {
            if changing.is_empty() || self.set_aside.contains_key(&scatter) {
                continue;
            }
            let updates = graph[scatter].inputs[1];
            let (shape, mut trial) = (graph.shape(updates), Draft::over(graph.shape(updates)));
            self.element(&mut trial, updates, positions(shape), None);
            if trial.arguments.iter().any(|buffer| changing.contains(buffer)) {
                let copy = self.copy(updates, &row_major(shape.len()), Storage::Arena);
                self.set_aside.insert(scatter, copy);
            }
        }
    }

    /// A buffer that holds a value until the function has returned, if there is one already.
    fn lasting(&mut self, value: Value) -> Option<BufferId> {
        let buffer = self.row_major_buffer(value)?;
        (self.function.buffers[buffer].storage != Storage::Arena).then_some(buffer)
    }

    /// The buffer of `value`, if writing that at the start of `place` moves no element.
    fn adoptable(&mut self, value: Value, place: &Place) -> Option<BufferId> {
        self.starts.as_ref()?;
        let shape = self.fusion.graph.shape(value);
        let at = positions(shape);
        let stays = place.address(&at) == address(shape, &row_major(shape.len()), &at);
        let source = self.row_major_buffer(value).filter(|_| stays)?;
        let (buffer, ty) = (&self.function.buffers[source], &self.fusion.graph[value].ty);
        let is_constant = matches!(buffer.storage, Storage::Constant(_));
        (!is_constant && buffer.ty.bytes() == ty.bytes()).then_some(source)
    }

    /// Notes that the last launch wrote `value` at the start of `place`.
    pub(super) fn note_start(&mut self, value: Value, place: &Place, overwrites: bool) {
        if let (Some(source), Some(starts)) = (self.adoptable(value, place), &mut self.starts) {
            let time = self.function.code.len() - 1;
            starts.push(Start { time, source, buffer: place.buffer, overwrites });
        }
    }

    /// Replaces copies by adoptions, and marks the operands that callees may adopt.
    pub(super) fn adopt(&mut self) {
        let mut code = std::mem::take(&mut self.function.code);
        let mut last_use = SecondaryMap::<BufferId, usize>::new();
        for (time, instr) in code.iter().enumerate() {
            instr.action.buffers().into_iter().for_each(|buffer| last_use[buffer] = time);
        }
        // The buffers whose memory is spoken for.
        let mut taken = SecondaryMap::<BufferId, bool>::new();
        for &result in &self.function.results {
            (taken[result], last_use[result]) = (true, code.len());
        }
        // The time from which a buffer's memory is no longer read as that of its source.
        let mut alone_from = SecondaryMap::<BufferId, usize>::new();
        let is_main = self.starts.is_none();
        let mut starts = self.starts.take().unwrap_or_default().into_iter().peekable();
        for (time, instr) in code.iter_mut().enumerate() {
            let is_free = |buffer: BufferId| match self.function.buffers[buffer].storage {
                Storage::Input(_) => !is_main && !taken[buffer],
                storage => storage == Storage::Returned && !taken[buffer],
            };
            let is_done = |buffer: BufferId| last_use[buffer].max(alone_from[buffer]) <= time;
            if let Action::Invoke { control, operands, spent, .. } = &mut instr.action {
                let end = match control {
                    Control::Loop { carried, .. } => 1 + *carried,
                    _ => operands.len(),
                };
                let mut counts = FxHashMap::<BufferId, usize>::default();
                operands.iter().for_each(|x| *counts.entry(x.buffer).or_default() += 1);
                spent.extend((control.conditions()..end).filter(|&position| {
                    let buffer = operands[position].buffer;
                    counts[&buffer] == 1 && is_free(buffer) && is_done(buffer)
                }));
                spent.iter().for_each(|&position| taken[operands[position].buffer] = true);
            } else if let Some(Start { source, buffer, overwrites, .. }) =
                starts.next_if(|start| start.time == time)
                && is_free(source)
                && (!overwrites || is_done(source))
            {
                taken[source] = true;
                alone_from[buffer] = alone_from[source].max(last_use[source] + 1);
                self.function.buffers[buffer].storage = Storage::Returned;
                let [bytes, kept] =
                    [buffer, source].map(|id| self.register(self.function.buffers[id].ty.bytes()));
                instr.name = "adopt".into();
                instr.action = Action::Adopt(Adoption { buffer, bytes, source, kept });
            }
        }
        self.function.code = code;
    }
}
