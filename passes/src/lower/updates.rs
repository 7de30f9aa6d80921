//! Letting an output take over the memory of an input, as an optimiser's step does.

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use tenfuse_ir::kernel::{Expr, Kernel, StoreMode};
use tenfuse_ir::program::{Action, BufferId, Call, Instr, Program, Storage};

/// Marks those of the named pairs of an output and an input that may be one buffer.
///
/// One elementwise kernel must write the output, and read the input only where it writes, and
/// nothing may read the input later. Nothing that can fail may follow either, so that a failed call
/// still changes nothing. An [`Action::Commit`] goes before the first such kernel.
pub fn update_in_place(program: &mut Program, pairs: &[(String, String)]) {
    let Program { kernels, functions } = program;
    let main = &mut functions[0];
    let mut uses = SecondaryMap::<BufferId, Vec<usize>>::new();
    for (time, instr) in main.code.iter().enumerate() {
        instr.action.buffers().into_iter().for_each(|buffer| uses[buffer].push(time));
    }
    let inputs = main.buffers.iter().filter_map(|(id, buffer)| match buffer.storage {
        Storage::Input(position) => Some((position, id)),
        _ => None,
    });
    let inputs: FxHashMap<usize, BufferId> = inputs.collect();
    let last_risk = main.code.iter().rposition(|instr| match &instr.action {
        Action::Launch(call) => !call.checks.is_empty(),
        action => !matches!(action, Action::Download),
    });

    let [output_at, input_at] = [&main.outputs, &main.inputs].map(|ports| {
        ports.iter().map(|port| port.name.as_str()).zip(0..).collect::<FxHashMap<_, usize>>()
    });
    let pairs = pairs.iter().filter_map(|(output, input)| {
        Some((*output_at.get(output.as_str())?, *input_at.get(input.as_str())?))
    });

    let mut first = None::<usize>;
    for (output, input) in pairs {
        let (new, Some(&old)) = (main.results[output], inputs.get(&input)) else { continue };
        let Some(&time) = uses[new].first().filter(|&&time| Some(time) > last_risk) else {
            continue;
        };
        let Action::Launch(call) = &main.code[time].action else { continue };
        let alone = uses[new].len() == 1 && uses[old].last() <= Some(&time);
        let kernel = &mut kernels[call.kernel];
        if alone && main.buffers[old].ty == main.buffers[new].ty && fits(kernel, call, old, new) {
            kernel.in_place = true;
            main.updates.push((output, input));
            first = Some(first.map_or(time, |first| first.min(time)));
        }
    }
    if let Some(time) = first {
        let origin = main.code[time].origin.clone();
        main.code.insert(time, Instr { name: "commit".into(), origin, action: Action::Commit });
    }
}

fn fits(kernel: &Kernel, call: &Call, old: BufferId, new: BufferId) -> bool {
    let mut stores = kernel.stores.iter().filter(|store| call.buffers[store.buffer] == new);
    let (Some(store), None) = (stores.next(), stores.next()) else { return false };
    let reads_own = kernel.body.values().all(|inst| match &inst.expr {
        Expr::Load { buffer, index, .. } => call.buffers[*buffer] != old || *index == store.index,
        _ => true,
    });
    let is_elementwise = kernel.anchor.is_none() && kernel.reduced_axes() == 0;
    is_elementwise && store.mode == StoreMode::Unique && reads_own
}
