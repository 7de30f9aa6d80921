//! The nodes that are not kernels, and what crosses a function's boundary.

use std::sync::Arc;

use tenfuse_ir::graph::Control;
use tenfuse_ir::program::{Action, Append, BufferId, Dense, Storage};
use tenfuse_ir::{Atom, Op, Size, TensorType, Value};

use super::Lowering;
use crate::fuse::is_given;
use crate::layout::row_major;
use crate::views::{address, is_invertible, positions, pull_to_base};

impl Lowering<'_> {
    /// Gives room to grow to each output that is an input with more joined on, and to that input.
    pub(super) fn find_appends(&mut self) {
        let (graph, binders) = (self.fusion.graph, self.fusion.graph.binders());
        for (output, value) in graph.outputs().iter().map(|output| output.value).enumerate() {
            let node = &graph[value];
            let Op::Concat(axis) = node.op else { continue };
            let Op::Input(input) = graph[node.inputs[0]].op else { continue };
            let known_on_entry = !node.ty.shape[axis]
                .any(&mut |atom| matches!(atom, Atom::Symbol(symbol) if binders[symbol].is_some()));
            let grows = graph.shape(node.inputs[0])[axis].as_const().is_none();
            let lies = |order: &[usize]| address(&node.ty.shape, order, &positions(&node.ty.shape));
            let dense = lies(&self.orders[value]) == lies(&row_major(node.ty.rank()));
            if !known_on_entry || !grows || !dense || self.buffers[node.inputs[0]].is_some() {
                continue;
            }
            let ends = [(node.inputs[0], Storage::Input(input)), (value, Storage::Arena)];
            let capacities = ends.map(|(end, storage)| {
                let mut name = format!("capacity{}", self.function.buffers.len());
                while binders.contains_key(&Arc::from(name.as_str())) {
                    name.push('_');
                }
                let mut ty = graph[end].ty.clone();
                ty.shape[axis] = Size::symbol(&name);
                self.buffers[end] = Some(self.buffer(&ty, storage));
                name.into()
            });
            self.function.appends.push(Append { input, output, axis, capacities });
        }
    }

    /// Whether a concat is one of the appends.
    pub(super) fn appends(&self, value: Value) -> bool {
        self.function
            .appends
            .iter()
            .any(|append| self.fusion.graph.outputs()[append.output].value == value)
    }

    pub(super) fn measure(&mut self, value: Value, symbols: &[Arc<str>]) {
        let node = &self.fusion.graph[value];
        let vector = self.fetched(value, node.inputs[0]).buffer;
        self.emit("measure", node.origin.clone(), Action::Measure(vector, symbols.into()));
    }

    pub(super) fn invoke(&mut self, value: Value, control: &Control, types: &[TensorType]) {
        let node = &self.fusion.graph[value];
        let operands = node.inputs.iter().map(|&input| self.dense(input)).collect();
        let results: Vec<_> = types.iter().map(|ty| self.buffer(ty, Storage::Returned)).collect();
        self.returned.insert(value, results.clone());
        let control = control.map(|name| self.function_positions[name]);
        self.emit(
            node.op.name(),
            node.origin.clone(),
            Action::Invoke { control, operands, results, spent: Vec::new() },
        );
    }

    fn fetched(&mut self, reader: Value, value: Value) -> Dense {
        let dense = self.dense(value);
        self.emit(
            "copy to host",
            self.fusion.graph[reader].origin.clone(),
            Action::Fetch(dense.buffer),
        );
        dense
    }

    /// A value in row-major order, copied if it does not lie so.
    pub(super) fn dense(&mut self, value: Value) -> Dense {
        let ty = self.fusion.graph[value].ty.clone();
        let found = self.row_major_buffer(value);
        let buffer =
            found.unwrap_or_else(|| self.copy(value, &row_major(ty.rank()), Storage::Arena).buffer);
        Dense { buffer, ty }
    }

    /// The buffer that holds exactly the elements of `value`, in row-major order, if there is one.
    pub(super) fn row_major_buffer(&mut self, value: Value) -> Option<BufferId> {
        self.buffer_in_order(value, &row_major(self.fusion.graph[value].ty.rank()))
    }

    /// The same for any order of its axes.
    pub(super) fn buffer_in_order(&mut self, value: Value, order: &[usize]) -> Option<BufferId> {
        let graph = self.fusion.graph;
        let mut base = value;
        while is_invertible(&graph[base].op) {
            base = graph[base].inputs[0];
        }
        (self.fusion.home[base].is_some() || is_given(graph, base)).then_some(())?;
        let (shape, place) = (graph.shape(value), self.place(base));
        let at = positions(shape);
        let wanted = address(shape, order, &at);
        let same = place.address(&pull_to_base(graph, value, at).1) == wanted;
        (same && place.ty == graph[base].ty).then_some(place.buffer)
    }

    /// The buffer that the caller gets for the output at a position.
    pub(super) fn result(&mut self, position: usize) -> BufferId {
        let value = self.fusion.graph.outputs()[position].value;
        let appended = self.function.appends.iter().any(|append| append.output == position);
        let own = if appended { self.buffers[value] } else { self.row_major_buffer(value) };
        let Some(buffer) = own.filter(|&b| self.function.buffers[b].storage == Storage::Arena)
        else {
            let order = row_major(self.fusion.graph[value].ty.rank());
            let place = self.copy(value, &order, Storage::Result);
            self.note_start(value, &place, false);
            return place.buffer;
        };
        self.function.buffers[buffer].storage = Storage::Result;
        buffer
    }
}
