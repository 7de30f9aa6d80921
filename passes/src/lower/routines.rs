//! Scans, sorts and suppression: kernels if the target claims them, and else routines of the host.

use tenfuse_ir::kernel::{Anchor, Expr, Inst, Operand, Scan, Sort, StoreMode};
use tenfuse_ir::program::{Action, Dense, Routine, Storage};
use tenfuse_ir::{Atom, Claim, Op, ReduceOp, Size, TensorType, Value};

use super::body::Draft;
use super::{Lowering, Place};
use crate::layout::row_major;
use crate::views::positions;

impl Lowering<'_> {
    /// A scan sees its operand and its result with their axes as they lie in memory.
    pub(super) fn scan(&mut self, value: Value, op: ReduceOp, axis: usize) {
        let (graph, place) = (self.fusion.graph, self.place(value));
        let (operand, order) = (graph[value].inputs[0], &place.order);
        let found = self.buffer_in_order(operand, order);
        let buffer = found.unwrap_or_else(|| self.copy(operand, order, Storage::Arena).buffer);
        let ty = TensorType::new(place.ty.dtype, order.iter().map(|&a| place.ty.shape[a].clone()));
        let axis = order.iter().take_while(|&&other| other != axis).count();
        let input = Dense { buffer, ty: ty.clone() };
        self.routine(
            value,
            Routine::Scan(op, axis),
            vec![input],
            Dense { buffer: place.buffer, ty },
        );
    }

    /// A routine that lists positions along an axis, best first. It lists only as many as are read,
    /// which makes a sort a selection.
    pub(super) fn listing(&mut self, value: Value, routine: Routine, axis: usize) {
        let node = &self.fusion.graph[value];
        let inputs = node.inputs.iter().map(|&input| self.dense(input)).collect();
        let mut ty = node.ty.clone();
        if let Some(len) = self.read_prefix(value, axis) {
            ty.shape[axis] = len;
        }
        let buffer = self.buffer(&ty, Storage::Arena);
        self.buffers[value] = Some(buffer);
        self.routine(value, routine, inputs, Dense { buffer, ty });
    }

    /// How much of the start of an axis is read, if nothing else is, and that is known in time.
    fn read_prefix(&self, value: Value, axis: usize) -> Option<Size> {
        let graph = self.fusion.graph;
        if graph.outputs().iter().any(|output| output.value == value) {
            return None;
        }
        let mut longest: Option<Size> = None;
        for (_, reader) in graph.nodes().filter(|(_, node)| node.inputs.contains(&value)) {
            let Op::Slice(spans) = &reader.op else { return None };
            let span = Some(&spans[axis]).filter(|span| span.start == 0 && span.step == 1)?;
            longest = Some(longest.map_or(span.len.clone(), |len| len.maximum(&span.len)));
        }
        let binders = graph.binders();
        let is_late = &mut |atom: &Atom| matches!(atom, Atom::Symbol(symbol) if binders[symbol].is_some_and(|by| by > value));
        longest.filter(|len| !len.any(is_late))
    }

    fn routine(&mut self, value: Value, routine: Routine, inputs: Vec<Dense>, output: Dense) {
        let (input, target) = (&inputs[0], self.target);
        match routine {
            Routine::Scan(op, axis) if target.claims(Claim::Scan(input.ty.dtype)) => {
                let anchor = |lines, _| Anchor::Scan(Scan::new(lines, op));
                self.along_lines(value, [input, &output], axis, anchor);
            }
            Routine::Argsort { axis, descending } if target.claims(Claim::Sort(input.ty.dtype)) => {
                let anchor = |lines, length| Anchor::Sort(Sort::new(lines, length, descending));
                self.along_lines(value, [input, &output], axis, anchor);
            }
            _ => self.host(value, routine, inputs, output),
        }
    }

    /// Launches an anchor, which is made from the input's lines along `axis` and their length.
    fn along_lines(
        &mut self,
        value: Value,
        ends: [&Dense; 2],
        axis: usize,
        anchor: impl FnOnce(Operand, Size) -> Anchor,
    ) {
        let [input, output] = ends.map(|Dense { buffer, ty }| {
            let (outer, inner) = (&ty.shape[..axis], &ty.shape[axis + 1..]);
            let shape = [outer.iter().product(), ty.shape[axis].clone(), inner.iter().product()];
            Place { buffer: *buffer, ty: TensorType::new(ty.dtype, shape), order: row_major(3) }
        });
        let mut draft = Draft::over(&output.ty.shape);
        draft.nodes.push(value);
        let index = input.address(&positions(&input.ty.shape));
        let strides = (0..3).map(|axis| index.stride(axis).expect("a dense buffer has strides"));
        let buffer = draft.anchor_argument(input.buffer, input.ty.dtype);
        let lines = Operand::new(buffer, Size::ZERO, strides.collect());
        draft.kernel.anchor = Some(anchor(lines, input.ty.shape[1].clone()));
        let result = draft.kernel.body.push(Inst::new(output.ty.dtype.computed(), Expr::Anchor));
        draft.store(&output, &positions(&output.ty.shape), result, StoreMode::Unique);
        self.launch(draft);
    }

    fn host(&mut self, value: Value, routine: Routine, inputs: Vec<Dense>, output: Dense) {
        let node = &self.fusion.graph[value];
        for input in &inputs {
            self.emit("copy to host", node.origin.clone(), Action::Fetch(input.buffer));
        }
        let send = Action::Send(output.buffer);
        self.emit(node.op.name(), node.origin.clone(), Action::Host(routine, inputs, output));
        self.emit("copy to device", node.origin.clone(), send);
    }
}
