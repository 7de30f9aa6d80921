//! The positions that sort each line, or the first few of them.
//!
//! Blocks sort segments of a line in shared memory, and keep only as much of each as could be
//! listed. If that is little, what they keep is sorted again in the same way. Otherwise the sorted
//! runs are merged in pairs, and again cut short. So the best `k` of `n` cost `n log² k`.

use tenfuse_ir::{DType, Result, Scalar, ensure};

use super::{Lines, bits, scratch_bytes};
use crate::code::{Code, Function, literal, put};
use crate::plan::{Call, Generated, LaunchPlan, Step, ceil_div};

const TEMPLATES: &str = include_str!("sort.cu");
/// The entries in a block's shared memory.
const TILE_BITS: i64 = 11;
const TILE: i64 = 1 << TILE_BITS;
/// Runs of up to this many entries are better sorted again than merged.
const FEW: i64 = TILE / 4;
const TILE_THREADS: u32 = 512;
const MERGE_THREADS: u32 = 256;
/// The entries that a thread merges.
const ITEMS: i64 = 8;
/// The places of the functions.
const SORTS: usize = 0;
const MERGES: usize = 1;
/// In place of a position in scratch memory: the kernel's input, or its output.
const OUTSIDE: i64 = -1;

pub(super) fn generate(name: &str, lines: &Lines, descending: bool) -> Generated {
    let mut functions = vec![tile(name, lines, descending)];
    if !lines.length.at_most(TILE) && !lines.listed.at_most(FEW) {
        functions.push(merge(name, lines));
    }
    let (dtype, sizes) =
        (lines.dtype, [&lines.count, &lines.length, &lines.listed].map(Clone::clone));
    let planner = move |call: &Call| {
        let [count, length, listed] = sizes.each_ref().map(|size| call.size(size));
        plan(dtype, [count?, length?, listed?], call.processors)
    };
    Generated { functions, planner: Box::new(planner) }
}

fn plan(dtype: DType, [lines, length, listed]: [i64; 3], processors: i64) -> Result<LaunchPlan> {
    // An entry of 8 bytes gives the position what the rank leaves.
    let (bytes, position_bits) =
        if dtype.bytes() == 8 { (16, 62) } else { (8, 64 - 8 * dtype.bytes()) };
    ensure!(
        length >> position_bits == 0,
        Unsupported,
        "a GPU sorts lines of fewer than 2^{position_bits} {dtype} elements, not {length}"
    );
    let (mut plan, wanted_bits) = (LaunchPlan::default(), bits(listed.min(length)));
    // Steps write to two areas of scratch memory in turn. None keeps more than the one before.
    let (mut from, mut second, mut count) = (OUTSIDE, 0, length);
    let mut sorted_bits = None;
    while count > 0 {
        let (mut step, keep_bits, kept) = match sorted_bits {
            None => sort_step(lines, count, wanted_bits, processors),
            Some(run_bits) => merge_step(lines, count, run_bits, wanted_bits),
        };
        let is_last = kept <= 1 << keep_bits;
        let to = if is_last {
            OUTSIDE
        } else if from == 0 {
            second
        } else {
            0
        };
        step.arguments.insert_many(0, [from, count, to, kept, keep_bits]);
        plan.steps.push(step);
        if is_last {
            break;
        }
        let area = scratch_bytes(lines, kept.saturating_mul(bytes))?;
        plan.scratch = plan.scratch.max(area.saturating_add((to * bytes) as usize));
        if from == OUTSIDE {
            second = lines * kept;
        }
        (from, count, sorted_bits) = (to, kept, Some(keep_bits).filter(|bits| 1 << bits > FEW));
    }
    Ok(plan)
}

/// A step with its own arguments, the bits of the runs that it leaves, and the entries in a line of
/// those.
type Pass = (Step, i64, i64);

fn sort_step(lines: i64, count: i64, wanted_bits: i64, processors: i64) -> Pass {
    let segment_bits = bits(count).min(TILE_BITS);
    let (segments, keep_bits) = (ceil_div(count, 1 << segment_bits), wanted_bits.min(segment_bits));
    // Short lines share a block, though few of them are spread more thinly.
    let least = (i64::from(TILE_THREADS) >> segment_bits).max(1);
    let together = (lines / processors).clamp(least, TILE >> segment_bits).min(lines);
    let threads = (32 * ceil_div(together << segment_bits, 64) as u32).min(TILE_THREADS);
    let mut step = Step::new(SORTS, ceil_div(lines, together).saturating_mul(segments), threads);
    step.arguments.extend([segments, together, segment_bits]);
    (step, keep_bits, segments << keep_bits)
}

fn merge_step(lines: i64, count: i64, run_bits: i64, wanted_bits: i64) -> Pass {
    let (keep_bits, pair) = (wanted_bits.min(run_bits + 1), 2 << run_bits);
    let kept = ((count / pair) << keep_bits) + (count % pair).min(1 << keep_bits);
    let blocks = ceil_div(lines.saturating_mul(kept), ITEMS * i64::from(MERGE_THREADS));
    let mut step = Step::new(MERGES, blocks, MERGE_THREADS);
    step.arguments.push(run_bits);
    (step, keep_bits, kept)
}

/// Starts a function that has these arguments of its own, and declares the lambda `take`.
fn start<'a>(lines: &Lines<'a>, own: &[&str]) -> Code<'a> {
    let (mut code, entry) = (lines.start(&[TEMPLATES]), entry(lines));
    let names = ["from", "count", "to", "kept", "keep_bits"].iter().chain(own);
    names.for_each(|name| code.argument(name));
    code.scratch(&entry);
    put!(
        code,
        "const auto take = [&](i64 line, i64 at, {entry} entry) {{
           if (to != {OUTSIDE}) {{
             scratch[to + line * kept + at] = entry;
           }} else if (at < listed) {{
             write(line, at, entry.position());
           }}
         }};"
    );
    code
}

fn entry(lines: &Lines) -> String {
    format!("tf_entry<{}>", 8 * lines.dtype.bytes())
}

fn tile(name: &str, lines: &Lines, descending: bool) -> Function {
    let (mut code, entry) = (start(lines, &["segments", "together", "segment_bits"]), entry(lines));
    put!(code, "__shared__ {entry} tile[{TILE}];");
    lines.open_read(&mut code, &entry);
    let flip = if descending { "~" } else { "" };
    put!(code, "return {entry}::of({flip}{}, at);\n}};", rank(lines.dtype));
    put!(
        code,
        "const auto fetch = [&](i64 line, i64 at) -> {entry} {{
           return from == {OUTSIDE} ? read(line, at) : scratch[from + line * count + at];
         }};
         tf_sort_tile(lines, count, segments, together, segment_bits, keep_bits, tile, fetch, take);"
    );
    let mut function = code.finish(format!("{name}_sort"), TILE_THREADS);
    function.cost += 50;
    function
}

fn merge(name: &str, lines: &Lines) -> Function {
    let mut code = start(lines, &["run_bits"]);
    put!(code, "tf_merge<{ITEMS}>(lines, count, kept, run_bits, keep_bits, scratch + from, take);");
    let mut function = code.finish(format!("{name}_merge"), MERGE_THREADS);
    function.cost += 30;
    function
}

/// A `u64` whose low bits, as many as `element` has, sort as it does.
fn rank(dtype: DType) -> String {
    let [least, most] = [f64::NEG_INFINITY, f64::INFINITY].map(|end| Scalar::from_f64(dtype, end));
    let bits = match dtype {
        DType::F16 | DType::BF16 => "element.bits",
        DType::F32 => "__float_as_uint(element)",
        DType::F64 => "(u64)__double_as_longlong(element)",
        _ => return format!("((u64)element - (u64){})", literal(least)),
    };
    format!("tf_float_rank({bits}, {:#x}ull, {:#x}ull)", least.bits() ^ most.bits(), most.bits())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_few_take_fewer_steps_and_less_memory_than_a_whole_sort() {
        let cost = |listed| {
            let plan = plan(DType::F32, [1, 150_000, listed], 100).unwrap();
            (plan.steps.len(), plan.scratch >> 10)
        };
        assert_eq!([1, 50, 150_000].map(cost), [(2, 0), (3, 38), (8, 2368)]);
    }

    #[test]
    fn a_line_whose_positions_do_not_fit_an_entry_is_refused() {
        assert!(plan(DType::F16, [1, 1 << 32, 1], 100).is_ok());
        let error = plan(DType::F32, [1, 1 << 32, 1], 100).unwrap_err().to_string();
        assert!(error.contains("fewer than 2^32 f32 elements"), "{error}");
    }
}
