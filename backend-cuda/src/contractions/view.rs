//! Describing an operand to the templates, as a `tf_view`.

use tenfuse_ir::kernel::{Axis, Operand};
use tenfuse_ir::{DType, Size};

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

/// The index of an operand's element, given an operand for each of its positions.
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
    /// A variable to read in place of the operand's buffer, and the type that it points to.
    pub pointer: Option<(&'static str, DType)>,
    /// A word of what an element reads as where [`Self::declare_with`] finds it to be padding.
    pub padding: Option<&'static str>,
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
        Self { operand, positions, fastest, run, deep, lines, depth, pointer: None, padding: None }
    }

    /// A [`Self::matrix`] with chunks along the depth, however it lies in memory. The tensor cores
    /// take bytes in no other way.
    pub fn deepened(self) -> Self {
        let fastest = self.positions.iter().position(|name| name == "k").unwrap_or(self.fastest);
        Self { fastest, run: self.depth.clone(), deep: true, ..self }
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
        let (pointer, dtype) = match self.pointer {
            Some((pointer, dtype)) => (pointer.into(), dtype),
            None => (format!("b{buffer}"), code.kernel.buffers[buffer].dtype),
        };
        let (element, chunk) = (memory_type(dtype), 16 / dtype.bytes() as i64);
        let (chunked, deep) = (self.chunked(code, chunk), self.deep);
        let int = code.int();
        // Less than a word moves by elements.
        let mut grains = [16, 8, 4].into_iter().map(|bytes| bytes * chunk / 16);
        let grain = grains.find(|&grain| self.doubts(grain) == Some(Vec::new())).unwrap_or(1);
        put!(
            code,
            "const auto {name} = \
             tf_operand<{element}, {deep}, {grain}, {int}>({chunked}, [=]({int} line, {int} k) {{"
        );
        let within =
            format!("(line < {}) & (k < {})", code.size(&self.lines), code.size(&self.depth));
        let inside = [vec![within.clone()], locate(code)].concat().join(" & ");
        let index = index(code, &self.operand, self.positions.iter().map(String::as_str));
        let padding = self.padding.map_or(String::new(), |word| format!(", {within} ? {word} : 0"));
        put!(
            code,
            "return tf_source<{element}>{{{pointer} + ({index}), bool({inside}){padding}}};"
        );
        code.line("});");
    }

    /// The sizes that must be multiples of `count` for so many elements to move at a time, and are
    /// not known to be. There are none if that is never possible.
    fn doubts(&self, count: i64) -> Option<Vec<&Size>> {
        let Operand { offset, strides, .. } = &self.operand;
        let others = strides.iter().enumerate().filter(|(axis, _)| *axis != self.fastest);
        let sizes = others.map(|(_, stride)| stride).chain([offset, &self.run]);
        let doubtful: Vec<&Size> = sizes.filter(|size| !is_multiple(size, count)).collect();
        let varies = doubtful.iter().all(|size| size.as_const().is_none());
        (strides[self.fastest] == 1 && varies).then_some(doubtful)
    }

    /// The condition for moving `chunk` elements at a time. It is a constant wherever it can be, so
    /// that only one way of copying is compiled.
    fn chunked(&self, code: &mut Code, chunk: i64) -> String {
        let Some(doubtful) = self.doubts(chunk) else { return "false".into() };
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
