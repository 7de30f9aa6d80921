//! Assembling a function: its work, and the checks, sizes and memory that come before each stage.
//!
//! A *stage* runs from one barrier to the next. All its sizes are known when it starts.

use cranelift_entity::SecondaryMap;
use tenfuse_ir::program::{Action, BufferId, Call, Function, Instr, SizeReg, Storage};
use tenfuse_ir::{Claim, Guard, Origin, Size, Value};

use super::body::Draft;
use super::{Lowering, axes, usage};
use crate::memory::plan_slots;
use crate::views::typical;

/// The most operations that a kernel's name lists.
const NAMED_OPS: usize = 4;

impl Lowering<'_> {
    pub(super) fn emit(&mut self, name: &str, origin: Origin, action: Action) {
        self.function.code.push(Instr { name: name.into(), origin, action });
    }

    pub(super) fn register(&mut self, size: Size) -> SizeReg {
        *self.registers.entry(size.clone()).or_insert_with(|| self.function.sizes.push(size))
    }

    pub(super) fn launch(&mut self, draft: Draft) {
        let Draft {
            mut kernel, arguments: mut buffers, mut nodes, checks, moves, unplaced, ..
        } = draft;
        if kernel.anchor.is_none() {
            axes::arrange(&mut kernel);
        }
        let params = axes::parametrize(&mut kernel);
        let sizes = params.into_iter().map(|size| self.register(size)).collect();
        self.place_constants(&mut kernel, &mut buffers, &unplaced);
        let kernel = self.shared.kernel(kernel);
        nodes.sort_unstable();
        nodes.dedup();
        let origin = Origin::merge(nodes.iter().map(|&node| &self.fusion.graph[node].origin));
        let name = if moves { "move".into() } else { self.name(&nodes) };
        self.emit(&name, origin, Action::Launch(Call { kernel, buffers, sizes, checks, moves }));
    }

    /// The first few distinct operations among the nodes, such as `dot_add_erf`.
    fn name(&self, nodes: &[Value]) -> String {
        let mut names: Vec<&str> = Vec::new();
        for op in nodes.iter().map(|&node| &self.fusion.graph[node].op) {
            if !op.is_view() && !names.contains(&op.name()) && names.len() < NAMED_OPS {
                names.push(op.name());
            }
        }
        if names.is_empty() { "copy".into() } else { names.join("_") }
    }

    pub(super) fn finish(mut self, is_main: bool) -> Function {
        let graph = self.fusion.graph;
        let work = std::mem::take(&mut self.function.code);
        let mut last_use = SecondaryMap::<BufferId, usize>::new();
        for (time, instr) in work.iter().enumerate() {
            instr.action.buffers().into_iter().for_each(|buffer| last_use[buffer] = time);
        }
        self.function.inherited = graph.inherited().into();
        self.function.inputs = graph.input_ports();
        self.function.outputs = graph.output_ports();
        // With other functions, launches could meet in a queue that are not neighbours here.
        let is_decoder = !self.function.appends.is_empty() && self.function_positions.is_empty();
        if is_decoder && self.target.claims(Claim::Chains) {
            for chain in usage::note(&mut self.shared.kernels, &self.function, &work) {
                for buffer in work[chain.clone()].iter().flat_map(|instr| instr.action.buffers()) {
                    last_use[buffer] = last_use[buffer].max(chain.end - 1);
                }
            }
        }
        let origin = |values: &mut dyn Iterator<Item = Value>| {
            Origin::merge(values.map(|v| &graph[v].origin))
        };
        let inputs = origin(&mut graph.inputs().iter().map(|input| input.value));
        let outputs = origin(&mut graph.outputs().iter().map(|output| output.value));
        if is_main {
            // A model without inputs has only its outputs to name.
            let served = if inputs.sources().is_empty() { &outputs } else { &inputs };
            self.emit("bind inputs", served.clone(), Action::Bind);
            self.emit("upload inputs", served.clone(), Action::Upload);
        }
        let mut guards = graph.staged_guards();
        let barriers = graph.nodes().filter(|(_, node)| node.op.is_barrier());
        let mut stages = work.split_inclusive(|instr| instr.action.is_barrier());
        let (mut start, mut placed) = (0, SecondaryMap::new());
        for (arena, barrier) in [None].into_iter().chain(barriers.map(|(v, _)| Some(v))).enumerate()
        {
            self.check(guards.remove(&barrier).unwrap_or_default());
            let stage = stages.next().unwrap_or_default();
            let ends = |buffer: BufferId| last_use[buffer] - start;
            self.prepare(arena, stage, &ends, &mut placed);
            self.function.code.extend_from_slice(stage);
            start += stage.len();
        }
        if is_main {
            self.emit("download outputs", outputs, Action::Download);
        }
        self.function
    }

    fn check(&mut self, guards: Vec<&Guard>) {
        if !guards.is_empty() {
            let origin = Origin::merge(guards.iter().map(|guard| &guard.origin));
            self.emit("check sizes", origin, Action::Check(guards.into_iter().cloned().collect()));
        }
    }

    /// Evaluates a stage's sizes, and finds memory for the buffers that it is the first to use.
    fn prepare(
        &mut self,
        arena: usize,
        stage: &[Instr],
        last_use: &dyn Fn(BufferId) -> usize,
        placed: &mut SecondaryMap<BufferId, bool>,
    ) {
        let (mut temporaries, mut results) = (Vec::new(), Vec::new());
        let mut sized: Vec<(SizeReg, &Origin)> = Vec::new();
        for (time, instr) in stage.iter().enumerate() {
            let regs = match &instr.action {
                Action::Launch(call) => &call.sizes[..],
                Action::Adopt(adoption) => &[adoption.bytes, adoption.kept],
                _ => &[],
            };
            sized.extend(regs.iter().map(|&reg| (reg, &instr.origin)));
            for buffer in instr.action.buffers() {
                let list = match self.function.buffers[buffer].storage {
                    Storage::Arena if !placed[buffer] => &mut temporaries,
                    Storage::Result if !placed[buffer] => &mut results,
                    _ => continue,
                };
                placed[buffer] = true;
                let bytes = self.register(self.function.buffers[buffer].ty.bytes());
                sized.push((bytes, &instr.origin));
                list.push((buffer, bytes, time));
            }
        }
        if !sized.is_empty() {
            // Each size is attributed, in errors and profiles, to the first node that needs it.
            sized.sort_by_key(|&(reg, _)| reg);
            sized.dedup_by_key(|&mut (reg, _)| reg);
            let origin = Origin::merge(sized.iter().map(|&(_, origin)| origin));
            self.emit(
                "evaluate sizes",
                origin,
                Action::Evaluate(sized.iter().map(|s| s.0).collect()),
            );
        }
        let size = |bytes: SizeReg| typical(&self.function.sizes[bytes]);
        // A failure to allocate is best explained by the node with the largest result.
        if let Some(&(_, _, time)) = temporaries.iter().max_by_key(|&&(_, bytes, _)| size(bytes)) {
            let lives =
                temporaries.iter().map(|&(id, bytes, time)| (size(bytes), time..=last_use(id)));
            let slots = plan_slots(&lives.collect::<Vec<_>>()).into_iter().map(|slot| {
                slot.into_iter()
                    .map(|tenant| (temporaries[tenant].0, temporaries[tenant].1))
                    .collect()
            });
            let action = Action::Reserve(arena, slots.collect());
            self.emit("reserve arena", stage[time].origin.clone(), action);
        }
        for (buffer, bytes, time) in results {
            self.emit(
                "allocate output",
                stage[time].origin.clone(),
                Action::Allocate(buffer, bytes),
            );
        }
    }
}
