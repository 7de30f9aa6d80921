//! Assembling the program: launches, and the checks, sizes and memory that come before them.

use cranelift_entity::SecondaryMap;
use tenfuse_ir::program::{Action, BufferId, Call, Instr, SizeReg, Storage};
use tenfuse_ir::{Origin, Size, Value};

use super::body::Draft;
use super::{Lowered, Lowering, axes};
use crate::memory::plan_slots;
use crate::views::typical;

/// The most operations that a kernel's name lists.
const NAMED_OPS: usize = 4;

impl Lowering<'_> {
    pub(super) fn emit(&mut self, name: &str, origin: Origin, action: Action) {
        self.program.code.push(Instr { name: name.into(), origin, action });
    }

    fn register(&mut self, size: Size) -> SizeReg {
        *self.registers.entry(size.clone()).or_insert_with(|| self.program.sizes.push(size))
    }

    pub(super) fn launch(&mut self, draft: Draft) {
        let Draft { mut kernel, arguments: mut buffers, mut nodes, mut checks, .. } = draft;
        if kernel.anchor.is_none() {
            axes::arrange(&mut kernel);
        }
        let params = axes::parametrize(&mut kernel);
        let sizes = params.into_iter().map(|size| self.register(size)).collect();
        self.pack_operands(&mut kernel, &mut buffers);
        let kernel = *self.kernels.entry(kernel).or_insert_with_key(|kernel| {
            self.program.kernels.push(kernel.clone());
            self.program.kernels.len() - 1
        });
        checks.dedup_by_key(|(reg, _)| *reg);
        nodes.sort_unstable();
        nodes.dedup();
        let origin = Origin::merge(nodes.iter().map(|&node| &self.plan.graph[node].origin));
        let name = self.name(&nodes);
        self.emit(&name, origin, Action::Launch(Call { kernel, buffers, sizes, checks }));
    }

    /// The first few distinct operations among the nodes, such as `dot_add_erf`.
    fn name(&self, nodes: &[Value]) -> String {
        let mut names: Vec<&str> = Vec::new();
        for op in nodes.iter().map(|&node| &self.plan.graph[node].op) {
            if !op.is_view() && !names.contains(&op.name()) && names.len() < NAMED_OPS {
                names.push(op.name());
            }
        }
        if names.is_empty() { "copy".into() } else { names.join("_") }
    }

    /// A constant that is only read packed must not also be kept, or uploaded, as it came.
    fn drop_unused_buffers(&mut self) {
        let old = std::mem::take(&mut self.program.buffers);
        let mut constants: Vec<_> = self.constants.drain(..).map(Some).collect();
        let mut renamed = SecondaryMap::<BufferId, Option<BufferId>>::new();
        let used = self.program.code.iter_mut().flat_map(|instr| instr.action.buffers_mut());
        for id in used.chain(&mut self.program.results) {
            let mut buffer = old[*id].clone();
            *id = *renamed[*id].get_or_insert_with(|| {
                if let Storage::Constant(position) = buffer.storage {
                    buffer.storage = Storage::Constant(self.constants.len());
                    self.constants.extend(constants[position].take());
                }
                self.program.buffers.push(buffer)
            });
        }
    }

    pub(super) fn finish(mut self) -> Lowered {
        self.drop_unused_buffers();
        let graph = self.plan.graph;
        let mut writers = SecondaryMap::<BufferId, Option<Origin>>::new();
        for instr in &self.program.code {
            for buffer in instr.action.buffers() {
                writers[buffer].get_or_insert_with(|| instr.origin.clone());
            }
        }
        let mut slots = plan_slots(&self.program);
        let work = std::mem::take(&mut self.program.code);
        let sized = |this: &mut Self, id: BufferId| {
            (id, this.register(this.program.buffers[id].ty.bytes()))
        };

        // A failure to allocate is best explained by the node with the largest result.
        let size_of = |&&id: &&BufferId| typical(&self.program.buffers[id].ty.bytes());
        let largest =
            slots.iter().flatten().max_by_key(size_of).and_then(|&id| writers[id].clone());
        let slots =
            slots.drain(..).map(|slot| slot.into_iter().map(|id| sized(&mut self, id)).collect());
        let slots: Vec<_> = slots.collect();
        let mut results = self.program.results.clone();
        results.sort_unstable();
        results.dedup();
        let results: Vec<_> = results.into_iter().map(|id| sized(&mut self, id)).collect();

        if !graph.guards().is_empty() {
            let origin = Origin::merge(graph.guards().iter().map(|guard| &guard.origin));
            self.emit("check sizes", origin, Action::Check(graph.guards().to_vec()));
        }
        let registers = self.program.sizes.keys().collect();
        let inputs = Origin::merge(graph.inputs().iter().map(|input| &graph[input.value].origin));
        self.emit("evaluate sizes", inputs, Action::Evaluate(registers));
        if let Some(origin) = largest {
            self.emit("reserve arena", origin, Action::Reserve(slots));
        }
        for (buffer, bytes) in results {
            let origin = writers[buffer].clone().unwrap_or_default();
            self.emit("allocate output", origin, Action::Allocate(buffer, bytes));
        }
        self.program.code.extend(work);
        self.program.inputs = graph.input_ports();
        self.program.outputs = graph.output_ports();
        Lowered { program: self.program, constants: self.constants }
    }
}
