//! Offering *plain* products to cuBLASLt: those of two strided matrices of one float type.
//!
//! The functions do not depend on whether the library is installed, so a saved model runs with it or
//! without. The library stores the result itself if that is all that the epilogue does. Otherwise it
//! leaves f32 sums in scratch memory, for the function that joins a split depth.

use tenfuse_ir::kernel::{Choice, Expr, Kernel, StoreMode};
use tenfuse_ir::{DType, Size};

use super::product::Product;
use super::schedule::{LARGE, USUAL_PROCESSORS, join};
use super::tiling::{Shape, Tiling};
use super::{Hardware, start};
use crate::code::{Function, Reach, Scope, from_memory, put, to_memory};
use crate::gemm::{ALIGNMENT, Axes, Gemm, Offer, Start, layout, merged};
use crate::plan::{Call, Generated, Step, ceil_div};

/// The candidates for tuning. Any other that is chosen also goes without the library.
const WITH: &str = "cuBLASLt";
const WITHOUT: &str = "no cuBLASLt";

/// How many times as fast as our tiles the library is taken to be, on the tensor cores.
const GAIN: f64 = 2.0;
/// In the unit of [`Tiling::time`], for half types: moving a byte, and the 10 µs that it costs to cut a
/// graph in two and call the library. With TF32 a multiplication takes twice as long.
const BYTE: f64 = 64.0;
const CALL: f64 = 7e6;
/// A shallower product waits for memory, whoever multiplies it.
const LEAST_DEPTH: i64 = 256;
/// The most matrices that every kernel of the library takes in a batch.
const MOST_BATCH: i64 = 65_535;
/// How many elements the check works out again.
const CHECKED: i64 = 2048;

/// A batch of matrices in a buffer. Its batch and its two other axes may each be made of several.
struct Strided {
    buffer: usize,
    dtype: DType,
    offset: Size,
    axes: [Vec<(Size, Size)>; 3],
}

impl Strided {
    /// Its start and its merged axes, at the sizes of a launch.
    fn at(&self, sizes: &[i64]) -> Option<(Start, [(i64, i64); 3])> {
        let value = |size: &Size| size.evaluate_params(sizes);
        let [batch, first, last] = self.axes.each_ref().map(|axes| {
            let axes = axes.iter().map(|(extent, stride)| Some((value(extent)?, value(stride)?)));
            merged(&axes.collect::<Option<Axes>>()?)
        });
        let offset = value(&self.offset)?.checked_mul(self.dtype.bytes() as i64)?;
        let start = Start { buffer: Some(self.buffer), offset };
        (offset >= 0 && offset % ALIGNMENT == 0).then_some((start, [batch?, first?, last?]))
    }
}

/// A product that the library may be able to do.
pub(super) struct Plain {
    hardware: Hardware,
    sizes: [Size; 4],
    /// Each as lines by depth.
    operands: [Strided; 2],
    /// As rows by columns, if the epilogue is only a store.
    result: Option<Strided>,
    /// Sizes that are positive unless a convolution reads padding.
    margins: Vec<Size>,
    choices: Vec<Choice>,
}

impl Plain {
    pub fn of(hardware: Hardware, product: &Product) -> Option<Self> {
        let (kernel, a, b) = (product.kernel, &product.a.operand, &product.b.operand);
        let dtype = kernel.buffers[a.buffer].dtype;
        let is_plain = dtype.is_float() && kernel.buffers[b.buffer].dtype == dtype;
        // A decoder's one graph for every step is worth more.
        (is_plain && !kernel.usage.grows).then_some(())?;
        let sizes = product.shape();
        let [_, rows, columns, depth] = sizes.clone();
        let pairs = |extents: &[Size], strides: &[Size]| {
            Vec::from_iter(extents.iter().cloned().zip(strides.iter().cloned()))
        };
        let batch = Vec::from_iter(product.batch.iter().map(|(_, extent)| extent.clone()));
        let domain = Vec::from_iter(kernel.axes.iter().map(|axis| axis.extent.clone()));
        let (rank, mut margins) = (batch.len(), Vec::new());
        let (lines, inner) = match product.conv {
            None => {
                let ([row, k], [down, column]) = (a.strides.last_chunk()?, b.strides.last_chunk()?);
                ([vec![(rows, row.clone())], vec![(columns.clone(), column.clone())]], [k, down])
            }
            Some(conv) => {
                let is_one_tap = conv.window.iter().all(|taps| *taps == 1);
                (is_one_tap && conv.padding.iter().all(|before| *before == 0)).then_some(())?;
                let [y, x] = [0, 1].map(|axis| {
                    margins.push(&conv.image[axis] - (&domain[1 + axis] - 1) * conv.strides[axis]);
                    &a.strides[2 + axis] * conv.strides[axis]
                });
                let pixels = pairs(&domain[..3], &[a.strides[1].clone(), y, x]);
                let filters = vec![(columns.clone(), b.strides[1].clone())];
                ([pixels, filters], [&a.strides[4], &b.strides[2]])
            }
        };
        let operands = [0, 1].map(|at| {
            let (operand, depth) = ([a, b][at], vec![(depth.clone(), inner[at].clone())]);
            let axes = [pairs(&batch, &operand.strides), lines[at].clone(), depth];
            Strided { buffer: operand.buffer, dtype, offset: operand.offset.clone(), axes }
        });
        let result = only_store(kernel, dtype).and_then(|(buffer, offset, strides)| {
            let (across, outer) = strides.split_last()?;
            let [batch, rows] = match product.conv {
                None => [pairs(&batch, outer), pairs(&domain[rank..], &outer[rank..])],
                Some(_) => [pairs(&batch, &[across * &columns]), pairs(&domain, outer)],
            };
            let axes = [batch, rows, vec![(columns, across.clone())]];
            Some(Strided { buffer, dtype: kernel.buffers[buffer].dtype, offset, axes })
        });
        let choices = kernel.choices.clone();
        let plain = Self { hardware, sizes, operands, result, margins, choices };
        (kernel.params > 0 || plain.gemm(&[]).is_some()).then_some(plain)
    }

    /// The names of the choices that tuning has, given the library.
    pub fn candidates(&self) -> impl Iterator<Item = String> + use<> {
        [WITH].into_iter().chain(self.may_win().then_some(WITHOUT)).map(String::from)
    }

    /// The functions `join` and `check`, if any launch may be offered.
    pub fn functions(&self, name: &str, product: &Product) -> Option<[Function; 2]> {
        let is_chosen = self.choices.iter().any(|it| it.candidate.as_deref() == Some(WITH));
        let is_settled =
            self.choices.iter().any(|it| it.candidate.is_some() && it.sizes.is_empty());
        (is_chosen || !is_settled && self.may_win()).then(|| {
            let is_short = Reach::of(product.kernel).is_always_short();
            [join(name, product, is_short), self.check(name, product)]
        })
    }

    /// Adds those functions to the product's own, and offers to the plans that should have them.
    pub fn add(self, more: [Function; 2], own: Generated) -> Generated {
        let Generated { mut functions, planner } = own;
        let [join, check] = more.map(|function| {
            functions.iter().position(|known| known.name == function.name).unwrap_or_else(|| {
                functions.push(function);
                functions.len() - 1
            })
        });
        let planner = Box::new(move |call: &Call| {
            let mut plan = planner(call)?;
            plan.offer = self.offer(call, join, check).map(Box::new);
            Ok(plan)
        });
        Generated { functions, planner }
    }

    fn may_win(&self) -> bool {
        let [batch, rows, columns, depth] =
            self.sizes.each_ref().map(|size| size.as_const().unwrap_or(LARGE));
        self.wins(Shape { batch, rows, columns, depth }, self.result.is_some(), USUAL_PROCESSORS)
    }

    /// Whether the library should be faster, even with a pass of its own for the epilogue.
    fn wins(&self, shape: Shape, is_direct: bool, processors: i64) -> bool {
        let hardware = self.hardware;
        let own = || Tiling::best(hardware, shape, processors).time(hardware, shape, processors);
        let outputs = shape.batch as f64 * shape.rows as f64 * shape.columns as f64;
        let pass = if is_direct { 0.0 } else { 8.0 * BYTE * outputs / processors as f64 };
        let extra = (CALL + pass) * 2.0 / hardware.dtype.bytes() as f64;
        hardware.tensor_cores && shape.depth >= LEAST_DEPTH && own() * (1.0 - 1.0 / GAIN) > extra
    }

    /// The product at the sizes of a launch, if the library takes it.
    fn gemm(&self, sizes: &[i64]) -> Option<(Shape, Gemm, [Start; 3])> {
        let is_positive = |size: &Size| size.evaluate_params(sizes).is_some_and(|n| n > 0);
        self.margins.iter().all(is_positive).then_some(())?;
        let [batch, rows, columns, depth] =
            self.sizes.each_ref().map(|it| it.evaluate_params(sizes));
        let shape = Shape { batch: batch?, rows: rows?, columns: columns?, depth: depth? };
        let placed = |it: &Strided| {
            let (start, axes) = it.at(sizes)?;
            Some((start, layout(it.dtype, axes)?))
        };
        let in_scratch = || {
            let Shape { batch, rows, columns, .. } = shape;
            let axes =
                [merged(&[(batch, rows.checked_mul(columns)?)])?, (rows, columns), (columns, 1)];
            Some((Start { buffer: None, offset: 0 }, layout(DType::F32, axes)?))
        };
        // The library says nothing of results whose matrices are interleaved.
        let direct = self.result.as_ref().and_then(placed);
        let direct = direct.filter(|(_, (d, _))| shape.batch == 1 || d.step >= d.runs * d.pitch);
        let (to, (d, by_rows)) = direct.or_else(in_scratch)?;
        // A result whose rows are its runs is, to the library, the transposed product.
        let [a, b] = [placed(&self.operands[0])?, placed(&self.operands[1])?];
        let [(first, (x, x_deep)), (second, (y, y_deep))] = if by_rows { [b, a] } else { [a, b] };
        let tf32 = self.hardware.tensor_cores && x.dtype == DType::F32;
        let gemm =
            Gemm { batch: shape.batch, layouts: [x, y, d], transposed: [x_deep, !y_deep], tf32 };
        (1..=MOST_BATCH).contains(&shape.batch).then_some((shape, gemm, [first, second, to]))
    }

    fn offer(&self, call: &Call, join: usize, check: usize) -> Option<Offer> {
        let (shape, gemm, starts) = self.gemm(call.sizes)?;
        let is_direct = starts[2].buffer.is_some();
        let choice = Choice::nearest(&self.choices, call.sizes).map(|at| &self.choices[at]);
        let is_wanted = match choice.and_then(|choice| choice.candidate.as_deref()) {
            Some(name) => name == WITH,
            None => self.wins(shape, is_direct, call.processors),
        };
        let outputs = shape.batch * shape.rows * shape.columns;
        let step = |function, threads, argument: i64| Step {
            arguments: [argument].into_iter().collect(),
            ..Step::new(function, ceil_div(threads, 256), 256)
        };
        is_wanted.then(|| Offer {
            gemm,
            starts,
            join: (!is_direct).then(|| step(join, outputs, 1)),
            check: step(check, CHECKED, is_direct.into()),
            checked: CHECKED as u32,
        })
    }

    /// Writes the function of [`Offer::check`]. It finds the operands as the tiles do, and a stored
    /// result as the epilogue does, so it shares no mistake with what the library is told.
    fn check(&self, name: &str, product: &Product) -> Function {
        let mut code = start(self.hardware, product.kernel, "", false);
        let [batch, rows, columns, depth] = product.shape();
        let (outputs, depth) = (code.size(&(&batch * &rows * &columns)), code.size(&depth));
        code.argument("direct");
        code.argument("count");
        code.scratch("float");
        // The step is a prime, so the elements are scattered. They start from the last.
        put!(
            code,
            "const i64 at = {outputs} - 1 - (blockIdx.x * 256ll + threadIdx.x) * 2654435761ll % ({outputs});"
        );
        let matrix = [("row".into(), rows), ("column".into(), columns)];
        code.unflatten("at", &[&product.batch[..], &matrix].concat());
        product.declare_operands(&mut code, self.hardware, false);
        put!(
            code,
            "float sum = 0;
             #pragma unroll 1
             for (i64 k = 0; k < {depth}; ++k) sum += tf_element(a, row, k) * tf_element(b, column, k);
             bool agrees = !direct && scratch[at] == sum;"
        );
        if let Some(Strided { buffer, dtype, .. }) = self.result {
            let (positions, mut scope) = (product.positions(&mut code), Scope::new(product.kernel));
            for (name, position) in scope.positions.iter().zip(positions) {
                put!(code, "const i64 {name} = {position};");
            }
            let index = scope.index(&mut code, &product.kernel.stores[0].index);
            let stored = from_memory(dtype, &format!("b{buffer}[{index}]"));
            put!(
                code,
                "if (direct) agrees = {stored} == {};",
                from_memory(dtype, &to_memory(dtype, "sum"))
            );
        }
        code.line("if (agrees) atomicAdd((u32*)scratch + count, 1u);");
        code.finish(format!("{name}_check"), 256)
    }
}

/// The buffer, the offset and the strides of the store, if the epilogue does nothing else, and the
/// library can make its type from operands of `dtype`.
fn only_store(kernel: &Kernel, dtype: DType) -> Option<(usize, Size, Vec<Size>)> {
    let [store] = &kernel.stores[..] else { return None };
    let stored = kernel.buffers[store.buffer].dtype;
    let is_idle = |expr: &Expr| {
        matches!(expr, Expr::Anchor) || matches!(expr, Expr::Narrow(to, _) if *to == stored)
    };
    let is_bare = kernel.body.values().all(|inst| is_idle(&inst.expr));
    (is_bare && store.mode == StoreMode::Unique && [dtype, DType::F32].contains(&stored))
        .then_some(())?;
    let axes = 0..kernel.axes.len();
    let strides: Vec<Size> =
        axes.map(|axis| store.index.stride(axis as u32)).collect::<Option<_>>()?;
    let offset = store.index.substitute(&mut |atom| atom.is_position().then_some(Size::ZERO));
    Some((store.buffer, offset, strides))
}
