//! Attention: on tiles for many queries, and with a block for each query when they are few.

use tenfuse_ir::kernel::{Attention, Kernel};
use tenfuse_ir::{DType, Result, Scalar, Size, bail};

use super::view::{Coordinates, View, batch_coordinates, count, index};
use super::{Hardware, start};
use crate::code::{Code, Function, Reach, literal, put};
use crate::plan::{Call, Generated, LaunchPlan, Step, ceil_div};

/// The widest head.
pub(super) const WIDEST: usize = 256;
/// The most columns of the output that a warp has registers for, in its 16 rows. A wider one is cut
/// into parts, each of whose blocks computes the scores.
const MOST_COLUMNS: i64 = 128;
/// Room for a function's static shared memory, in bytes.
const STATIC_SHARED: i64 = 64;
/// The most queries that get a block each.
const FEW_QUERIES: i64 = 4;
/// The fewest keys that are worth a block of their own and a second launch. It is a multiple of
/// the keys that `tf_attend_single` takes at a time.
const LEAST_SPAN: i64 = 512;

const TEMPLATES: &str = include_str!("attention.cu");

/// An attention anchor, with what its functions have in common.
struct Heads<'a> {
    hardware: Hardware,
    kernel: &'a Kernel,
    attention: &'a Attention,
    batch: Coordinates,
    queries: Size,
    depth: i64,
    width: i64,
    /// The query, the key and the value.
    views: [View; 3],
}

/// Writes the functions of an attention kernel. Their names start with `name`.
pub(super) fn generate(
    hardware: Hardware,
    name: &str,
    kernel: &Kernel,
    attention: &Attention,
) -> Result<Generated> {
    let heads = Heads::new(hardware, kernel, attention)?;
    let (batch, queries, keys) =
        (count(&heads.batch), heads.queries.clone(), attention.keys.clone());
    let mut functions = Vec::new();
    let mut add = |function| {
        functions.push(function);
        functions.len() - 1
    };
    let reach = Reach::of(kernel);
    let tiled = (!queries.at_most(FEW_QUERIES)).then(|| heads.tiled(name, reach.is_short(true)));
    // Tiles can serve few queries too.
    let is_short = reach.is_short(tiled.is_none());
    let tiled = tiled.map(|function| (function.threads, function.shared, add(function)));
    let may_be_few = queries.as_const().is_none_or(|queries| queries <= FEW_QUERIES);
    let may_split = may_be_few && !keys.at_most(2 * LEAST_SPAN - 1);
    let single =
        if may_be_few { add(heads.single(name, may_split, is_short)) } else { Default::default() };
    let join = may_split.then(|| add(heads.join(name, is_short)));

    let (record_bytes, parts) = (4 * (2 + heads.width), heads.parts());
    let planner = Box::new(move |call: &Call| {
        let (batch, queries, keys) = (call.size(&batch)?, call.size(&queries)?, call.size(&keys)?);
        let needs_tiles = |_: &_| queries > FEW_QUERIES || !reach.allows(call.sizes);
        if let Some((threads, shared, at)) = tiled.filter(needs_tiles) {
            let blocks = batch * ceil_div(queries, i64::from(threads) / 2) * parts;
            return Ok(Step { shared, ..Step::new(at, blocks, threads) }.into());
        }
        let blocks = batch * queries;
        let mut plan = LaunchPlan::from(Step::new(single, blocks, 256));
        let Some(join) = join else { return Ok(plan) };
        let splits = (2 * call.processors / blocks).min(keys / LEAST_SPAN).max(1);
        let span = ceil_div(keys, splits * LEAST_SPAN).max(1) * LEAST_SPAN;
        let splits = ceil_div(keys, span).max(1);
        plan.steps[0].grid[1] = splits;
        plan.steps[0].arguments.push(span);
        if splits > 1 {
            plan.steps.push(Step::new(join, blocks, WIDEST as u32));
            plan.steps[1].arguments.push(splits);
            plan.scratch = (blocks * splits * record_bytes) as usize;
        }
        Ok(plan)
    });
    Ok(Generated { functions, planner })
}

impl<'a> Heads<'a> {
    fn new(hardware: Hardware, kernel: &'a Kernel, attention: &'a Attention) -> Result<Self> {
        let (batch, matrix) = kernel.axes.split_at(kernel.axes.len() - 2);
        let (batch, queries) = (batch_coordinates(batch), matrix[0].extent.clone());
        let Attention { query, key, value, keys, .. } = attention.clone();
        let (Some(depth), Some(width)) = (attention.depth.as_const(), matrix[1].extent.as_const())
        else {
            bail!(Internal, "the CUDA target did not claim attention with heads of varying width");
        };
        let views = [
            View::matrix(query, &batch, ["line", "k"], queries.clone(), depth.into()),
            View::matrix(key, &batch, ["line", "k"], keys.clone(), depth.into()),
            View::matrix(value, &batch, ["k", "line"], width.into(), keys),
        ];
        Ok(Self { hardware, kernel, attention, batch, queries, depth, width, views })
    }

    /// The parts that tiles cut the output's width into.
    fn parts(&self) -> i64 {
        ceil_div(self.width, MOST_COLUMNS)
    }

    fn scale(&self) -> String {
        literal(Scalar::from_f64(DType::F32, self.attention.scale.0))
    }

    fn batch_names(&self) -> impl Iterator<Item = &str> {
        self.batch.iter().map(|(name, _)| name.as_str())
    }

    /// Declares the three views and the lambdas `mask` and `score`.
    fn declare_operands(&self, code: &mut Code) {
        for (view, name) in self.views.iter().zip(["query", "key", "value"]) {
            view.declare(code, name);
        }
        let mask = self.attention.mask.as_ref().map_or("0.0f".into(), |mask| {
            let at = index(code, mask, self.batch_names().chain(["row", "column"]));
            format!("tf_widen(b{}[{at}])", mask.buffer)
        });
        let scale = self.scale();
        let int = code.int();
        put!(code, "const auto mask = [=]({int} row, {int} column) {{ return {mask}; }};");
        put!(
            code,
            "const auto score = [=](float product, {int} row, {int} column, float& total) {{"
        );
        let score = if self.attention.mask.is_some() {
            format!("fmaf(product, {scale}, mask(row, column))")
        } else {
            // The product is rounded here. If it fused into the subtraction of the maximum, the
            // highest score less the maximum would not be exactly 0.
            format!("__fmul_rn(product, {scale})")
        };
        if self.attention.zero_nan {
            put!(code, "return tf_screen({score}, total);");
        } else {
            put!(code, "return {score};");
        }
        code.line("};");
    }

    /// Whether a row without weights gives 0, as it always does when there are no keys.
    fn zero_nan(&self, code: &mut Code) -> String {
        if self.attention.zero_nan {
            "true".into()
        } else {
            format!("{} == 0", code.size(&self.attention.keys))
        }
    }

    /// Stores `result` at `row` and `column`.
    fn store(&self, code: &mut Code, result: &str) {
        let positions = self.batch_names().chain(["row", "column"]).map(String::from);
        code.epilogue(&positions.collect::<Vec<_>>(), result);
    }

    /// Stores the `tf_partial` called `all`, which covers every key.
    fn store_partial(&self, code: &mut Code) {
        let result = format!("tf_normalizer(all.total, {})(all.value)", self.zero_nan(code));
        self.store(code, &result);
    }

    /// Starts a function with a block for each query.
    fn start_by_query(&self, is_short: bool) -> Code<'a> {
        let mut code = start(self.hardware, self.kernel, TEMPLATES, is_short);
        put!(code, "const {} block = blockIdx.x;", code.int());
        code.unflatten(
            "block",
            &[&self.batch[..], &[("row".into(), self.queries.clone())]].concat(),
        );
        code
    }

    fn tiled(&self, name: &str, is_short: bool) -> Function {
        let hardware = self.hardware;
        let depth = ceil_div(self.depth, 16) * 16;
        let grain = if hardware.tensor_cores { 16 } else { 32 };
        let parts = self.parts();
        let width = ceil_div(self.width, parts * grain) * grain;
        let direct = hardware.tensor_cores && hardware.dtype.is_half();
        let bytes = |(warps, keys): (i64, i64)| {
            hardware.tile_bytes(16 * warps, depth, true)
                + hardware.tile_bytes(keys, depth, self.views[1].deep || keys == 16)
                + hardware.tile_bytes(width, keys, self.views[2].deep)
                + if direct { 0 } else { 16 * warps * (keys + 4) * 4 }
        };
        // Wide heads of f32 leave neither the registers nor the shared memory for 64 keys.
        let keys = if depth.max(width) > 16 * hardware.chunk() { 32 } else { 64 };
        let fits = |shape: &(i64, i64)| bytes(*shape) + STATIC_SHARED <= hardware.shared;
        // Two warps that copy 32 long keys would spill the addresses.
        let smaller = if depth > MOST_COLUMNS { (4, 16) } else { (2, 32) };
        let mut shapes = [(4, keys), (4, 32), smaller].into_iter();
        let shape @ (warps, keys) = shapes.find(fits).unwrap_or((2, 16));
        let (rows, shared) = (16 * warps, bytes(shape));

        let mut code = start(hardware, self.kernel, TEMPLATES, is_short);
        let int = code.int();
        let (queries, count) = (code.size(&self.queries), code.size(&self.attention.keys));
        put!(
            code,
            "const u32 tiles = ({queries} + {}) / {rows}, tile = blockIdx.x / {parts};
             const {int} batch = tile / tiles, top = ({int})(tile % tiles) * {rows};
             const {int} left = blockIdx.x % {parts} * {width};",
            rows - 1
        );
        code.unflatten("batch", &self.batch);
        self.declare_operands(&mut code);
        put!(code, "const auto finish = [=]({int} row, {int} column, float result) {{");
        self.store(&mut code, "result");
        let (arithmetic, zero_nan) = (hardware.arithmetic(), self.zero_nan(&mut code));
        let (masked, scale) = (self.attention.mask.is_some(), self.scale());
        put!(
            code,
            "}};
             tf_attend_tiled<{arithmetic}, {warps}, {keys}, {depth}, {width}, {shared}, {masked}, {int}>\
             (query, key, value, mask, {scale}, score, top, {queries}, {count}, left, {}, {zero_nan}, finish);",
            self.width
        );
        let function = code.finish(format!("{name}_attention"), 32 * warps as u32);
        Function { shared: shared as u32, cost: 200, ..function }
    }

    fn single(&self, name: &str, split: bool, is_short: bool) -> Function {
        let mut code = self.start_by_query(is_short);
        let int = code.int();
        // A team is at most a warp.
        let (widest, chunk) = (self.depth.max(self.width), self.hardware.chunk());
        let size = ceil_div(widest, 32 * chunk) * chunk;
        let chunks = ceil_div(widest, size);
        let (team, width) = ((chunks as u64).next_power_of_two().max(4), self.width);
        let keys = code.size(&self.attention.keys);
        self.declare_operands(&mut code);
        put!(code, "const auto finish = [=]({int} column, tf_partial all) {{");
        let bounds = if split {
            code.argument("span");
            code.scratch("float");
            put!(
                code,
                "if (gridDim.y > 1) {{
                   float* const record = scratch + ((i64)block * gridDim.y + blockIdx.y) * {};
                   if (column == 0) record[0] = all.most, record[1] = all.total;
                   record[2 + column] = all.value;
                   return;
                 }}",
                2 + width
            );
            format!("first = blockIdx.y * span, last = min(first + ({int})span, ({int}){keys})")
        } else {
            format!("first = 0, last = {keys}")
        };
        self.store_partial(&mut code);
        put!(
            code,
            "}};
             const {int} {bounds};
             tf_attend_single<{team}, {size}, {int}>(query, key, value, score, row, first, last, {width}, finish);"
        );
        let function = code.finish(format!("{name}_attention_single"), 256);
        Function { cost: 60, ..function }
    }

    /// Combines what [`Self::single`] made of each span of the keys.
    fn join(&self, name: &str, is_short: bool) -> Function {
        let (mut code, width) = (self.start_by_query(is_short), self.width);
        let int = code.int();
        code.argument("splits");
        code.scratch("float");
        put!(
            code,
            "const {int} column = threadIdx.x, pitch = 2 + {width};
             if (column >= {width}) return;
             const tf_partial all = tf_merge(scratch + block * splits * pitch, splits, pitch, column);"
        );
        self.store_partial(&mut code);
        code.finish(format!("{name}_attention_join"), WIDEST as u32)
    }
}
