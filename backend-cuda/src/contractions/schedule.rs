//! The functions of a [`Product`], and the choice among them at each launch.
//!
//! Every function costs compile time. So a product of constant sizes gets only the one that suits
//! it, and any other at most a matrix-vector function, the smallest tile and one large tile.
//! Tuning may add any of the [`candidates`].

use tenfuse_ir::graph::BlockSpec;
use tenfuse_ir::kernel::Choice;
use tenfuse_ir::{Result, Size};

use super::blocks::{self, Blocks};
use super::product::Product;
use super::tiling::{LEAST_SPAN, Shape, Tiling};
use super::view::is_multiple;
use super::{Hardware, start};
use crate::code::{Code, Function, Reach, put};
use crate::loops::Epilogue;
use crate::plan::{Call, Generated, LaunchPlan, Step, ceil_div};

/// The most rows that the matrix-vector functions take.
const VECTOR_ROWS: i64 = 4;
/// The multiprocessors that constant sizes are tiled for: an A100's.
pub(super) const USUAL_PROCESSORS: i64 = 108;
/// What stands for a size that is not a constant, when the large tile is chosen.
pub(super) const LARGE: i64 = 1 << 18;
/// Up to this depth a product is mostly loads and stores, and one middling tile serves any size.
const SHALLOW: i64 = 128;
/// Up to this many elements a matrix is read in about the time of a launch, by any method.
const SMALL_MATRIX: i64 = 1 << 16;
/// The least depth of a part that tuning tries.
const SHORTEST_PART: i64 = 128;

/// What a function does with a product.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    /// `tf_vector_deep` or `tf_vector_wide`.
    Vector {
        deep: bool,
    },
    /// `tf_vector_blocks`, in which a thread has `loads` pieces of `count` codes at a time.
    VectorOfBlocks {
        loads: i64,
        count: i64,
    },
    Tiled(Tiling),
}

/// How one launch cuts up a product.
struct Cut {
    blocks: i64,
    /// The parts of the depth.
    splits: i64,
    /// What the length of a part must be a multiple of.
    grain: i64,
    /// The argument of `tf_vector_deep`.
    shift: Option<i64>,
}

impl Method {
    /// The method for few rows.
    fn vector(product: &Product) -> Self {
        let Some(Blocks { spec, .. }) = &product.blocks else {
            return Self::Vector { deep: product.b.deep };
        };
        // A piece has one scale.
        let count = 1 << spec.block.trailing_zeros().min(5);
        // Rows that are not rounded take four times the shared memory.
        let most = if spec.rounds { 4 } else { 2 };
        let loads =
            ceil_div(product.a.depth.as_const().unwrap_or(LARGE), 16 * count).clamp(1, most);
        Self::VectorOfBlocks { loads, count }
    }

    fn cut(self, hardware: Hardware, shape: Shape, processors: i64) -> Cut {
        let (columns, grain, shift) = match self {
            Self::Tiled(tiling) => {
                let (blocks, splits) = (tiling.blocks(shape), tiling.splits(shape, processors));
                return Cut { blocks, splits, grain: tiling.depth(hardware), shift: None };
            }
            Self::Vector { deep: true } => {
                let loads = ceil_div(shape.depth, 4 * hardware.chunk()).clamp(4, 256);
                let team = (loads as u64).next_power_of_two() as i64;
                (256 / team, 4 * team * hardware.chunk(), Some(team.ilog2().into()))
            }
            Self::Vector { deep: false } => (8 * hardware.chunk(), 128, None),
            Self::VectorOfBlocks { loads, count } => (16, 16 * loads * count, None),
        };
        // Memory runs at full speed only with a few blocks on every multiprocessor.
        let blocks = shape.batch * ceil_div(shape.columns, columns);
        let splits = (4 * processors / blocks.max(1)).min(shape.depth / grain);
        Cut {
            blocks,
            splits: if blocks < processors && splits > 2 { splits } else { 1 },
            grain,
            shift,
        }
    }
}

/// Whether a decoding step runs other kernels in its launch. Timing it alone would not see what that
/// saves, so with few rows it keeps the default.
fn has_chains(product: &Product) -> bool {
    !product.kernel.usage.chains.is_empty()
}

/// The methods that tuning may time, each with its name and the parts that it cuts the depth into.
fn candidates(hardware: Hardware, product: &Product) -> Vec<(String, Method, i64)> {
    let ([_, rows, _, depth], vector) = (product.shape(), Method::vector(product));
    let mut all = methods(hardware, product);
    all.retain(|it| *it == vector && !has_chains(product));
    all.extend(Tiling::fitting(hardware).filter(|_| !rows.at_most(VECTOR_ROWS)).map(Method::Tiled));
    let cuts = all.into_iter().flat_map(|method| {
        let (name, most) = match method {
            Method::Tiled(it) => {
                (format!("{}x{}", it.rows, it.columns), if it == Tiling::SMALL { 8 } else { 4 })
            }
            _ => ("matvec".into(), 8),
        };
        let most = (depth.as_const().unwrap_or(LARGE) / SHORTEST_PART).clamp(1, most);
        (0..=most.ilog2()).map(move |power| match 1 << power {
            1 => (name.clone(), method, 1),
            splits => (format!("{name} split {splits}"), method, splits),
        })
    });
    cuts.collect()
}

pub(super) fn candidate_names(hardware: Hardware, product: &Product) -> Vec<String> {
    candidates(hardware, product).into_iter().map(|(name, ..)| name).collect()
}

/// Adds the methods that tuning chose. Gives how many of the methods are the default's, and for each
/// choice the position of its method and its parts.
fn add_chosen(
    hardware: Hardware,
    product: &Product,
    reach: &Reach,
    methods: &mut Vec<(Method, bool)>,
) -> (usize, Vec<Option<(usize, i64)>>) {
    let choices = &product.kernel.choices;
    let named = Vec::from_iter(choices.iter().map(|choice| {
        let name = choice.candidate.as_ref()?;
        candidates(hardware, product).into_iter().find(|it| it.0 == *name)
    }));
    // A tile that is chosen for every size leaves the default only the launches that need 64 bits.
    let is_alone = matches!(named[..], [Some((_, Method::Tiled(_), _))]);
    if is_alone && choices[0].sizes.is_empty() && !has_chains(product) {
        methods.drain(..methods.len() - usize::from(!reach.is_always_short()));
    }
    let usual = methods.len();
    let chosen = named.into_iter().map(|found| {
        let (_, method, splits) = found?;
        let wanted = (method, splits > 1);
        // The default's last function may have 64-bit indices, so no choice shares one of those.
        let at = (usual..methods.len()).find(|&at| methods[at] == wanted).unwrap_or(methods.len());
        methods.extend((at == methods.len()).then_some(wanted));
        Some((at, splits))
    });
    (usual, chosen.collect())
}

/// Writes the functions of a product. Their names start with `name`.
pub(super) fn generate(hardware: Hardware, name: &str, product: Product) -> Generated {
    let sizes = product.shape();
    let methods = methods(hardware, &product);
    // A function can split the depth if it would at the fewest outputs that the kernel may have.
    let [batch, rows, columns] = [0, 1, 2].map(|at| sizes[at].as_const().unwrap_or(1));
    let thinnest =
        Shape { batch, rows, columns, depth: sizes[3].as_const().unwrap_or(64 * LEAST_SPAN) };
    let may_split = |method: &Method| method.cut(hardware, thinnest, USUAL_PROCESSORS).splits > 1;
    let mut methods: Vec<(Method, bool)> = methods.iter().map(|it| (*it, may_split(it))).collect();
    let reach = Reach::of(product.kernel);
    let (usual, chosen) = add_chosen(hardware, &product, &reach, &mut methods);

    let write = |(at, &(method, split)): (usize, &(Method, bool))| {
        let is_short = reach.is_short(at + 1 == usual);
        let name = &at.checked_sub(usual).map_or(name.into(), |at| format!("{name}_tuned{at}"));
        match method {
            Method::Tiled(tiling) => tiled(hardware, name, &product, tiling, split, is_short),
            _ => vector(hardware, name, &product, method, split, is_short),
        }
    };
    let mut functions: Vec<Function> = methods.iter().enumerate().map(write).collect();
    if methods.iter().any(|(_, split)| *split) {
        functions.push(join(name, &product, reach.is_always_short()));
    }
    let has_tiles = methods.iter().any(|(method, _)| matches!(method, Method::Tiled(_)));
    let rounder = product.blocks.as_ref().filter(|it| it.spec.rounds && has_tiles).map(|blocks| {
        functions.push(blocks.rounder(hardware, name, product.kernel, &product.a));
        (functions.len() - 1, blocks.spec)
    });
    let blocks = functions.iter().map(|function| (function.threads, function.shared)).collect();
    let (choices, has_chains) = (product.kernel.choices.clone(), has_chains(&product));
    let planner = Planner {
        hardware,
        sizes,
        methods,
        usual,
        choices,
        chosen,
        has_chains,
        blocks,
        rounder,
        reach,
    };
    Generated { functions, planner: Box::new(move |call| planner.plan(call)) }
}

fn methods(hardware: Hardware, product: &Product) -> Vec<Method> {
    let sizes = product.shape();
    let vector = Method::vector(product);
    if sizes[1].at_most(VECTOR_ROWS) {
        return vec![vector];
    }
    let [batch, rows, columns, depth] =
        sizes.each_ref().map(|size| size.as_const().unwrap_or(LARGE));
    let shape = Shape { batch, rows, columns, depth };
    let varies = sizes[..3].iter().any(|size| size.as_const().is_none());
    let tilings = match Tiling::best(hardware, shape, USUAL_PROCESSORS) {
        best if !varies || best == Tiling::SMALL => vec![best],
        _ if depth <= SHALLOW => vec![if columns <= 32 { Tiling::NARROW } else { Tiling::MEDIUM }],
        best => vec![Tiling::SMALL, best],
    };
    let mut methods: Vec<Method> = tilings.into_iter().map(Method::Tiled).collect();
    // Where a tile needs its rows rounded first, the other function saves a launch.
    let pays = columns * depth > SMALL_MATRIX || product.rounds();
    if product.conv.is_none() && sizes[1].as_const().is_none() && pays {
        methods.insert(0, vector);
    }
    methods
}

struct Planner {
    hardware: Hardware,
    sizes: [Size; 4],
    /// What each function does, and whether it can split the depth. The one that joins is next.
    methods: Vec<(Method, bool)>,
    /// How many of those the default picks among.
    usual: usize,
    choices: Vec<Choice>,
    /// For each choice, its function and the parts of the depth.
    chosen: Vec<Option<(usize, i64)>>,
    has_chains: bool,
    /// The threads and the shared memory of each function.
    blocks: Vec<(u32, u32)>,
    /// The function that rounds the left operand for a tile, and the format that asks for that.
    rounder: Option<(usize, BlockSpec)>,
    reach: Reach,
}

impl Planner {
    fn plan(&self, call: &Call) -> Result<LaunchPlan> {
        let [batch, rows, columns, depth] = self.sizes.each_ref().map(|size| call.size(size));
        let shape = Shape { batch: batch?, rows: rows?, columns: columns?, depth: depth? };
        let time = |at: usize| match self.methods[at].0 {
            Method::Tiled(tiling) => tiling.time(self.hardware, shape, call.processors),
            _ if shape.rows <= VECTOR_ROWS => 0.0,
            _ => f64::INFINITY,
        };
        let chosen = Choice::nearest(&self.choices, call.sizes).and_then(|at| self.chosen[at]);
        let chosen = chosen.filter(|&(at, _)| {
            let is_chained = self.has_chains && shape.rows <= VECTOR_ROWS;
            time(at).is_finite() && !is_chained && self.reach.allows(call.sizes)
        });
        let general = self.usual.saturating_sub(1);
        let fastest = (0..self.usual).min_by(|&a, &b| time(a).total_cmp(&time(b)));
        let at = fastest.filter(|&at| at == general || self.reach.allows(call.sizes));
        let at = chosen.map(|(at, _)| at).or(at).unwrap_or(general);
        let ((method, may_split), (threads, shared)) = (self.methods[at], self.blocks[at]);
        let mut cut = method.cut(self.hardware, shape, call.processors);
        cut.splits = chosen.map_or(cut.splits, |(_, splits)| splits);
        let span = ceil_div(shape.depth, cut.splits * cut.grain).max(1) * cut.grain;
        let splits = if may_split { ceil_div(shape.depth, span).max(1) } else { 1 };
        let outputs = shape.batch * shape.rows * shape.columns;
        let mut plan = LaunchPlan::default();
        let mut scratch = if splits > 1 { ceil_div(4 * splits * outputs, 16) * 16 } else { 0 };

        let mut step = Step { shared, ..Step::new(at, cut.blocks, threads) };
        step.grid[1] = splits;
        step.arguments.extend(cut.shift);
        if let (Some((function, spec)), Method::Tiled(_)) = (self.rounder, method) {
            let (blocks, bytes) = blocks::rounding(spec, shape.rows, shape.depth);
            let mut round = Step::new(function, blocks, 256);
            round.arguments.push(scratch);
            plan.steps.push(round);
            step.arguments.push(scratch);
            scratch += bytes;
        }
        step.arguments.extend(may_split.then_some(span));
        plan.steps.push(step);
        if splits > 1 {
            let mut join = Step::new(self.methods.len(), ceil_div(outputs, 256), 256);
            join.arguments.push(splits);
            plan.steps.push(join);
        }
        plan.scratch = scratch as usize;
        Ok(plan)
    }
}

/// Declares the bounds `first` and `last` of the block's depth, and the lambda `finish`, where the
/// batch's coordinates are known.
fn describe(code: &mut Code, product: &Product, epilogue: &Epilogue, split: bool) {
    let [batch, rows, columns, depth] = product.shape().map(|size| code.size(&size));
    let (sum, int) = (product.sum_type(), code.int());
    if split {
        code.argument("span");
        code.scratch(sum);
        put!(
            code,
            "const {int} first = blockIdx.y * span, last = min(first + ({int})span, ({int}){depth});"
        );
    } else {
        put!(code, "const {int} first = 0, last = {depth};");
    }
    let lanes = epilogue.lanes();
    put!(code, "const auto finish = [=]({int} row, {int} column, const {sum}* sums) {{");
    if split {
        put!(
            code,
            "if (gridDim.y > 1) {{
               const i64 at = (((i64)blockIdx.y * {batch} + batch) * {rows} + row) * {columns} + column;
               #pragma unroll
               for (int lane = 0; lane < {lanes}; ++lane) {{
                 scratch[at + lane] = sums[lane];
               }}
               return;
             }}"
        );
    }
    let positions = product.positions(code);
    epilogue.write(code, &positions);
    code.line("};");
}

fn tiled(
    hardware: Hardware,
    name: &str,
    product: &Product,
    tiling: Tiling,
    split: bool,
    is_short: bool,
) -> Function {
    let mut code = start(hardware, product.kernel, include_str!("tiled.cu"), is_short);
    let Tiling { rows, columns, warp_rows, slices, .. } = tiling;
    let [down, across] = product.store_strides().map(|stride| stride == Some(Size::ONE));
    let turned = down && !across;
    let in_fours = is_multiple(&product.b.lines, 4) && !turned;
    let epilogue = if in_fours { Epilogue::widest(product.kernel) } else { Epilogue::single() };
    let lanes = epilogue.lanes();
    // Where the epilogue is a large share of the time, its loads must not wait for each other.
    let unroll = if lanes == 1 || hardware.tensor_cores && slices == 1 { 4 } else { 1 };
    let shared = tiling.shared(hardware, [product.a.deep || product.rounds(), product.b.deep]);
    let (m, n) = (code.size(&product.a.lines), code.size(&product.b.lines));
    let (arithmetic, depth, stages) =
        (hardware.arithmetic(), tiling.depth(hardware), Tiling::stages(hardware));
    let (sum, int) = (product.sum_type(), code.int());
    put!(
        code,
        "typedef tf_tiled<{arithmetic}, {sum}, {int}, {rows}, {columns}, {depth}, {warp_rows}, {slices}, {stages}, {shared}> Tiled;
         const tf_place place = tf_locate(({m} + {}) / {rows}, ({n} + {}) / {columns});
         const {int} batch = place.batch, top = ({int})place.row * {rows}, left = ({int})place.column * {columns};",
        rows - 1,
        columns - 1
    );
    code.unflatten("batch", &product.batch);
    product.declare_operands(&mut code, hardware, product.rounds());
    describe(&mut code, product, &epilogue, split);
    code.line("Tiled::multiply(a, top, b, left, first, last);");
    put!(code, "Tiled::drain<{lanes}, {turned}, {unroll}>(top, {m}, left, {n}, finish);");
    let kind = if product.conv.is_some() { "conv" } else { "matmul" };
    let function = code.finish(format!("{name}_{kind}_{rows}x{columns}"), tiling.threads());
    Function { shared: shared as u32, cost: 40 + warp_rows as u32, ..function }
}

fn vector(
    hardware: Hardware,
    name: &str,
    product: &Product,
    method: Method,
    split: bool,
    is_short: bool,
) -> Function {
    let mut code = start(hardware, product.kernel, include_str!("vector.cu"), is_short);
    let int = code.int();
    let most = product.a.lines.as_const().unwrap_or(VECTOR_ROWS);
    let (m, n) = (code.size(&product.a.lines), code.size(&product.b.lines));
    let whole = format!("({n} - 1) / width + 1");
    let (template, width, tiles, shift) = match (method, &product.blocks) {
        (Method::VectorOfBlocks { loads, count }, Some(Blocks { spec, .. })) => {
            let (rows, block) = (if spec.rounds { "rounded" } else { "exact" }, spec.block);
            let template = format!("blocks<tf_{rows}_rows, {most}, {loads}, {count}, {block}");
            (template, "16".into(), whole, "")
        }
        (Method::Vector { deep: true }, _) => {
            code.argument("shift");
            let dot = if product.is_integer() { "integer" } else { "float" };
            let tiles = format!("(({n} - 1) >> (8 - shift)) + 1");
            (format!("deep<tf_{dot}_dot, {most}"), "256 >> shift".into(), tiles, " shift,")
        }
        _ => (format!("wide<{most}"), (8 * hardware.chunk()).to_string(), whole, ""),
    };
    put!(
        code,
        "const {int} width = {width};
         const u32 tiles = {tiles};
         const {int} batch = blockIdx.x / tiles, left = blockIdx.x % tiles * width;"
    );
    code.unflatten("batch", &product.batch);
    product.declare_operands(&mut code, hardware, false);
    describe(&mut code, product, &Epilogue::single(), split);
    put!(code, "tf_vector_{template}, {int}>(a, {m}, b, left, {n},{shift} first, last, finish);");
    let function = code.finish(format!("{name}_matvec"), 256);
    Function { cost: 50, ..function }
}

/// Adds up the parts of a split depth, in a fixed order, and runs the epilogue.
pub(super) fn join(name: &str, product: &Product, is_short: bool) -> Function {
    let mut code = Code::new(product.kernel).with_short_indices(is_short);
    let int = code.int();
    let [batch, rows, columns, _] = product.shape();
    let outputs = code.size(&(&batch * &rows * &columns));
    let sum = product.sum_type();
    code.argument("splits");
    code.scratch(sum);
    put!(
        code,
        "const {int} at = ({int})blockIdx.x * 256 + threadIdx.x;
         if (at >= {outputs}) return;
         {sum} sum = 0;
         #pragma unroll 4
         for (int split = 0; split < (int)splits; ++split) sum += scratch[at + (i64)split * {outputs}];"
    );
    let matrix = [("row".into(), rows), ("column".into(), columns)];
    code.unflatten("at", &[&product.batch[..], &matrix].concat());
    let positions = product.positions(&mut code);
    code.epilogue(&positions, "sum");
    code.finish(format!("{name}_join"), 256)
}
