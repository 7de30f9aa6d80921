//! Scans and sorts, along the middle axis of `[outer, length, inner]`.
//!
//! The algorithms are templates in the `.cu` files here. A generated function gives one of them
//! lambdas that read and write position `at` of a `line`. No block waits for another: what crosses
//! blocks goes through scratch memory, from one step to the next.

mod scan;
mod sort;

use tenfuse_ir::kernel::{Anchor, Kernel, Operand};
use tenfuse_ir::{Claim, DType, Result, Size, error};

use crate::code::{Code, memory_type, put, to_memory, value_type};
use crate::plan::Generated;

/// As [`tenfuse_ir::Target::claims`].
pub(crate) fn claims(claim: Claim) -> bool {
    matches!(claim, Claim::Scan(_) | Claim::Sort(_))
}

/// Writes the functions of a kernel, if it is a scan or a sort. Their names start with `name`.
pub(crate) fn generate(name: &str, kernel: &Kernel) -> Option<Generated> {
    Some(match kernel.anchor.as_ref()? {
        Anchor::Scan(scan) => {
            scan::totals(name, &Lines::new(kernel, &scan.input, &kernel.axes[1].extent), scan.op)
        }
        Anchor::Sort(sort) => {
            let lines = Lines::new(kernel, &sort.input, &sort.length);
            let write = if lines.dtype == DType::Bool { scan::partition } else { sort::generate };
            write(name, &lines, sort.descending)
        }
        _ => return None,
    })
}

/// The lines that a kernel reads. Those with neighbouring numbers lie side by side, `inner` at a time.
struct Lines<'a> {
    kernel: &'a Kernel,
    input: &'a Operand,
    dtype: DType,
    count: Size,
    inner: Size,
    length: Size,
    /// The length of a line of the result.
    listed: Size,
}

impl<'a> Lines<'a> {
    fn new(kernel: &'a Kernel, input: &'a Operand, length: &Size) -> Self {
        let [outer, listed, inner] = [0, 1, 2].map(|axis| kernel.axes[axis].extent.clone());
        let (dtype, length) = (kernel.buffers[input.buffer].dtype, length.clone());
        Self { kernel, input, dtype, count: outer * &inner, inner, length, listed }
    }

    /// Starts a function that uses these templates. It declares `lines` and `listed`, and the lambda
    /// `write`.
    fn start(&self, templates: &[&'static str]) -> Code<'a> {
        let (mut code, store) = (Code::new(self.kernel), &self.kernel.stores[0]);
        code.least_blocks(1);
        templates.iter().for_each(|support| code.require(support));
        put!(code, "const i64 lines = {};", code.size(&self.count));
        put!(code, "const i64 listed = {};", code.size(&self.listed));
        let dtype = self.kernel.buffers[store.buffer].dtype;
        put!(code, "const auto write = [&](i64 line, i64 at, {} value) {{", value_type(dtype));
        let index = self.locate(&mut code, &store.index);
        put!(code, "b{}[{index}] = {};\n}};", store.buffer, to_memory(dtype, "value"));
        code
    }

    /// Starts the lambda `read`, as far as the `element` as it is in memory.
    fn open_read(&self, code: &mut Code, result: &str) {
        let extents = [&self.kernel.axes[0].extent, &self.length, &self.inner];
        let steps = (0..).zip(extents).zip(&self.input.strides);
        let steps = steps.map(|((axis, extent), stride)| Size::axis(axis, extent.clone()) * stride);
        put!(code, "const auto read = [&](i64 line, i64 at) -> {result} {{");
        let index = self.locate(code, &(steps.sum::<Size>() + &self.input.offset));
        put!(code, "const {} element = b{}[{index}];", memory_type(self.dtype), self.input.buffer);
    }

    /// An index at position `at` of `line`.
    fn locate(&self, code: &mut Code, index: &Size) -> String {
        let axes = [0, 2].map(|at| (format!("x{at}"), self.kernel.axes[at].extent.clone()));
        code.unflatten("line", &axes);
        code.index(index, &["x0", "at", "x2"].map(String::from))
    }
}

/// The least number of bits that can tell `count` things apart.
fn bits(count: i64) -> i64 {
    (count.max(1) as u64).next_power_of_two().ilog2().into()
}

/// The size of scratch memory that has so many bytes for each line.
fn scratch_bytes(lines: i64, each: i64) -> Result<usize> {
    let bytes = (lines as usize).checked_mul(each as usize);
    bytes.ok_or_else(|| error!(Memory, "{lines} lines are too many"))
}
