//! Running totals, and the sort of bools, which is a running count.

use tenfuse_ir::{DType, ReduceOp, Scalar};

use super::{Lines, bits, scratch_bytes};
use crate::code::{Code, binary, from_memory, literal, put, value_type};
use crate::plan::{Call, Generated, LaunchPlan, Step, ceil_div};

const TEMPLATES: [&str; 2] = [include_str!("../loops/reduce.cu"), include_str!("scan.cu")];
const THREAD_BITS: i64 = 8;
const THREADS: u32 = 1 << THREAD_BITS;
const WARP_BITS: i64 = 5;
/// The neighbouring elements that a thread takes at once.
const ITEMS: i64 = 4;
/// The blocks that keep a multiprocessor busy.
const BLOCKS_EACH: i64 = 4;
/// A part of a line takes about two to this power of trips or more, or the second launch
/// would cost more than it saves.
const TRIP_BITS: i64 = 2;

/// A scan. Sums and products of floats are kept in f64, as they are on the host.
pub(super) fn totals(name: &str, lines: &Lines, op: ReduceOp) -> Generated {
    let rounds = lines.dtype.is_float() && matches!(op, ReduceOp::Sum | ReduceOp::Prod);
    let dtype = if rounds { DType::F64 } else { lines.dtype.computed() };
    // Adding 0 would turn a total of -0 into 0.
    let none = match op {
        ReduceOp::Sum if rounds => Scalar::from_f64(dtype, -0.0),
        _ => op.identity(dtype),
    };
    let (mut code, total) = (lines.start(&TEMPLATES), value_type(dtype));
    lines.open_read(&mut code, &total);
    put!(code, "return {};\n}};", from_memory(lines.dtype, "element"));
    put!(code, "const auto take = [&](i64 line, i64 at, {total}, {total} total, {total}) {{");
    put!(code, "write(line, at, ({})total);\n}};", value_type(lines.dtype));
    finish(format!("{name}_scan"), lines, code, (op, none), false)
}

/// Lists the positions of the bools that equal `first`, and then those of the others.
pub(super) fn partition(name: &str, lines: &Lines, first: bool) -> Generated {
    let mut code = lines.start(&TEMPLATES);
    lines.open_read(&mut code, "i64");
    put!(code, "return (element != 0) == {first};\n}};");
    code.line(
        "const auto take = [&](i64 line, i64 at, i64 is_first, i64 count, i64 all) {
           const i64 rank = is_first ? count - 1 : all + at - count;
           if (rank < listed) write(line, rank, at);
         };",
    );
    let count = (ReduceOp::Sum, ReduceOp::Sum.identity(DType::I64));
    finish(format!("{name}_partition"), lines, code, count, true)
}

/// Ends a function that has the lambdas `read` and `take`, given the operation and its identity.
fn finish(
    name: String,
    lines: &Lines,
    mut code: Code,
    (op, none): (ReduceOp, Scalar),
    needs_all: bool,
) -> Generated {
    let total = value_type(none.dtype());
    ["low", "team_bits", "part_bits", "only_adds"].into_iter().for_each(|name| code.argument(name));
    code.scratch(&total);
    put!(code, "__shared__ {total} slots[{THREADS}];");
    let combined = binary(op.binary(), none.dtype(), "a", "b");
    put!(
        code,
        "const auto combine = []({total} a, {total} b) -> {total} {{ return {combined}; }};"
    );
    put!(
        code,
        "tf_scan<{ITEMS}, {needs_all}, {total}>(lines, {}, low, team_bits, part_bits, only_adds, {}, \
         slots, scratch, read, combine, take);",
        code.size(&lines.length),
        literal(none)
    );
    let mut function = code.finish(name, THREADS);
    function.cost += 80;

    let sizes = [&lines.count, &lines.length, &lines.inner].map(Clone::clone);
    let planner = move |call: &Call| {
        let [count, length, inner] = sizes.each_ref().map(|size| call.size(size));
        let (count, groups) = (count?, ceil_div(length?, ITEMS));
        let wanted = BLOCKS_EACH * call.processors;
        // Neighbouring threads take lines that lie side by side, or else neighbours in one line.
        let low = bits(inner?).min(WARP_BITS);
        let are_plenty = low == WARP_BITS && count >> THREAD_BITS >= wanted;
        let team_bits = if are_plenty { 0 } else { bits(groups).min(THREAD_BITS - low) };
        let blocks = ceil_div(count, 1 << (THREAD_BITS - team_bits));
        let most_parts = (bits(groups) - team_bits - TRIP_BITS).max(0);
        let part_bits = bits(wanted / blocks.max(1)).min(most_parts);
        let mut plan = LaunchPlan::default();
        for only_adds in (0..=i64::from(part_bits > 0)).rev() {
            let mut step = Step::new(0, blocks, THREADS);
            step.grid[1] = 1 << part_bits;
            step.arguments.extend([low, team_bits, part_bits, only_adds]);
            plan.steps.push(step);
        }
        if part_bits > 0 {
            plan.scratch = scratch_bytes(count, 8 << part_bits)?;
        }
        Ok(plan)
    };
    Generated { functions: vec![function], planner: Box::new(planner) }
}
