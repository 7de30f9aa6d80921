//! Describing an operand to the templates, as a `tf_view`.

use tenfuse_ir::Size;
use tenfuse_ir::kernel::{Axis, Operand};

use crate::code::{Code, memory_type, put};

/// Variables for positions, each with its extent.
pub(super) type Coordinates = Vec<(String, Size)>;

/// Names the positions along batch axes.
pub(super) fn batch_coordinates(axes: &[Axis]) -> Coordinates {
    axes.iter().enumerate().map(|(at, axis)| (format!("z{at}"), axis.extent.clone())).collect()
}

/// The product of the extents.
pub(super) fn count(coordinates: &[(String, Size)]) -> Size {
    coordinates.iter().map(|(_, extent)| extent).product()
}

/// Whether a size is a multiple of `factor` at any arguments.
pub(super) fn is_multiple(size: &Size, factor: i64) -> bool {
    size.offset() % factor == 0 && size.terms().iter().all(|term| term.coefficient % factor == 0)
}

/// The index of an operand's element, given an `i64` operand for each of its positions.
pub(super) fn index<'a>(
    code: &mut Code,
    operand: &Operand,
    positions: impl IntoIterator<Item = &'a str>,
) -> String {
    let steps = positions.into_iter().zip(&operand.strides).filter(|(_, stride)| **stride != 0);
    let mut terms: Vec<String> = steps
        .map(|(position, stride)| match stride.as_const() {
            Some(1) => position.into(),
            _ => format!("{position} * {}", code.size(stride)),
        })
        .collect();
    if operand.offset != 0 || terms.is_empty() {
        terms.push(code.size(&operand.offset));
    }
    terms.join(" + ")
}

/// An operand as a matrix of lines by depth: see `view.cu`.
#[derive(Clone)]
pub(super) struct View {
    pub operand: Operand,
    /// For each axis of the operand, the position in terms of `line`, `k` and the batch.
    pub positions: Vec<String>,
    /// The axis along which chunks run.
    pub fastest: usize,
    /// How many elements in a row lie along that axis.
    pub run: Size,
    /// Whether that axis is a part of the depth.
    pub deep: bool,
    pub lines: Size,
    pub depth: Size,
}

impl View {
    /// A view of an operand whose axes are the batch and then `line` and `k`, in the order of
    /// `names`.
    pub fn matrix(
        operand: Operand,
        batch: &Coordinates,
        names: [&str; 2],
        lines: Size,
        depth: Size,
    ) -> Self {
        let positions = batch.iter().map(|(name, _)| name.as_str()).chain(names);
        let line = batch.len() + usize::from(names[1] == "line");
        let k = batch.len() + usize::from(names[1] == "k");
        let deep = operand.strides[k] == 1 || operand.strides[line] != 1;
        let (fastest, run) = if deep { (k, depth.clone()) } else { (line, lines.clone()) };
        let positions = positions.map(String::from).collect();
        Self { operand, positions, fastest, run, deep, lines, depth }
    }

    /// Declares the view as a variable.
    pub fn declare(&self, code: &mut Code, name: &str) {
        self.declare_with(code, name, |_| Vec::new());
    }

    /// As [`Self::declare`]. `locate` declares what the positions need, and gives any further
    /// conditions for an element to be inside.
    pub fn declare_with(
        &self,
        code: &mut Code,
        name: &str,
        locate: impl FnOnce(&mut Code) -> Vec<String>,
    ) {
        let buffer = self.operand.buffer;
        let dtype = code.kernel.buffers[buffer].dtype;
        let (element, chunked) =
            (memory_type(dtype), self.chunked(code, 16 / dtype.bytes() as i64));
        let deep = self.deep;
        put!(
            code,
            "const auto {name} = tf_operand<{element}, {deep}>({chunked}, [=](i64 line, i64 k) {{"
        );
        let mut inside = vec![
            format!("(line < {})", code.size(&self.lines)),
            format!("(k < {})", code.size(&self.depth)),
        ];
        inside.extend(locate(code));
        let index = index(code, &self.operand, self.positions.iter().map(String::as_str));
        put!(
            code,
            "return tf_source<{element}>{{b{buffer} + ({index}), bool({})}};",
            inside.join(" & ")
        );
        code.line("});");
    }

    /// The condition for moving `chunk` elements at a time. It is a constant wherever it can be, so
    /// that only one way of copying is compiled.
    fn chunked(&self, code: &mut Code, chunk: i64) -> String {
        let Operand { offset, strides, .. } = &self.operand;
        let others = strides.iter().enumerate().filter(|(axis, _)| *axis != self.fastest);
        let sizes = others.map(|(_, stride)| stride).chain([offset, &self.run]);
        let doubtful: Vec<&Size> = sizes.filter(|size| !is_multiple(size, chunk)).collect();
        if strides[self.fastest] != 1 || doubtful.iter().any(|size| size.as_const().is_some()) {
            return "false".into();
        }
        let mut sizes: Vec<String> = doubtful.into_iter().map(|size| code.size(size)).collect();
        sizes.sort();
        sizes.dedup();
        if sizes.is_empty() {
            "true".into()
        } else {
            format!("({}) % {chunk} == 0", sizes.join(" | "))
        }
    }
}
