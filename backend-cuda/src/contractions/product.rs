//! Matrix products and convolutions in one form: a batch of `[rows, depth] x [depth, columns]`.
//!
//! A convolution is a batch of groups. Its rows are the output's pixels, and its depth runs over
//! the window and then a group's channels. The matrix of patches exists only as addresses.

use tenfuse_ir::Size;
use tenfuse_ir::kernel::{Coding, Conv, Kernel, MatMul, Operand};

use super::Hardware;
use super::blocks::Blocks;
use super::pack::packed;
use super::view::{Coordinates, View, batch_coordinates, count};
use crate::code::{Code, put};

/// A kernel's anchor as a batched matrix product.
pub(super) struct Product<'a> {
    pub kernel: &'a Kernel,
    pub batch: Coordinates,
    pub a: View,
    pub b: View,
    pub conv: Option<&'a Conv>,
    /// Whether `b` needs its depth taken apart into a place in the window and a channel.
    b_by_taps: bool,
    /// The zero points of `a` and `b`, if those are integers. Only their first depth is read.
    zeros: Option<[View; 2]>,
    /// The weights, if they are in blocks. Then `b` is their bytes.
    pub blocks: Option<Blocks>,
}

impl<'a> Product<'a> {
    pub fn matmul(kernel: &'a Kernel, matmul: &MatMul) -> Self {
        let (batch, matrix) = kernel.axes.split_at(kernel.axes.len() - 2);
        let (batch, depth) = (batch_coordinates(batch), &matmul.depth);
        let [rows, columns] = [0, 1].map(|axis| matrix[axis].extent.clone());
        let mut a = View::matrix(matmul.a.clone(), &batch, ["line", "k"], rows, depth.clone());
        let (b, depth) = match packed(kernel) {
            Some(b) => (b.clone(), b.strides[batch.len() + 1].clone()),
            None => (matmul.b.clone(), depth.clone()),
        };
        let coding = matmul.coding.as_deref();
        let blocks = coding.and_then(|coding| Blocks::of(coding, &b, &columns, &depth));
        let mut b = View::matrix(b, &batch, ["k", "line"], columns, depth);
        let zeros = zero_points(coding).map(|[p, q]| {
            [(p, ["line", "k"], &a), (q, ["k", "line"], &b)].map(|(zero, names, of)| {
                View::matrix(zero.clone(), &batch, names, of.lines.clone(), matmul.depth.clone())
            })
        });
        if zeros.is_some() {
            (a, b) = (a.deepened(), b.deepened());
        } else if let Some(blocks) = &blocks {
            b = blocks.codes.clone();
        }
        Self { kernel, batch, a, b, conv: None, b_by_taps: false, zeros, blocks }
    }

    pub fn conv(kernel: &'a Kernel, conv: &'a Conv) -> Self {
        let (taps, columns) = (taps(conv), kernel.axes[3].extent.floor_div(conv.groups));
        let (channels, depth) = (taps[2].1.clone(), count(&taps));
        let batch = vec![("group".to_string(), Size::from(conv.groups))];
        // The group is a further axis in front, which steps over its share of another.
        let grouped = |operand: &Operand, axis: usize, share: &Size| {
            let step = if conv.groups > 1 { &operand.strides[axis] * share } else { Size::ZERO };
            let strides = [&[step], &operand.strides[..]].concat();
            Operand::new(operand.buffer, operand.offset.clone(), strides)
        };
        let by_taps = |operand, positions: [&str; 5], fastest, lines| View {
            operand,
            positions: positions.map(String::from).into(),
            fastest,
            run: channels.clone(),
            deep: true,
            lines,
            depth: depth.clone(),
            pointer: None,
            padding: None,
        };
        let input = grouped(&conv.input, 3, &channels);
        let mut a =
            by_taps(input, ["group", "image", "y", "x", "channel"], 4, count(&pixels(kernel)));
        let zeros = zero_points(conv.coding.as_deref()).map(|[p, q]| {
            let view = |mut zero: Operand, lines: &Size| {
                zero.strides.splice(2.., [Size::ZERO]);
                View::matrix(zero, &batch, ["line", "k"], lines.clone(), depth.clone())
            };
            let everywhere = Operand::new(p.buffer, p.offset.clone(), vec![Size::ZERO; 2]);
            [view(everywhere, &a.lines), view(grouped(q, 0, &columns), &columns)]
        });
        a.padding = zeros.is_some().then_some("padding");

        let packed = packed(kernel);
        let mut weights = grouped(packed.as_ref().unwrap_or(&conv.weights), 0, &columns);
        let strides = [3, 4, 2].map(|axis| weights.strides[axis].clone());
        let b_by_taps = !is_row_major(&taps, &strides, &Size::ONE);
        let b = if b_by_taps {
            by_taps(weights, ["group", "line", "channel", "tap_y", "tap_x"], 2, columns)
        } else {
            weights.strides.splice(2.., [Size::ONE]);
            let depth = if packed.is_some() { weights.strides[1].clone() } else { depth.clone() };
            View::matrix(weights, &batch, ["line", "k"], columns, depth)
        };
        Self { kernel, batch, a, b, conv: Some(conv), b_by_taps, zeros, blocks: None }
    }

    /// The batch, the rows, the columns and the depth.
    pub fn shape(&self) -> [Size; 4] {
        [count(&self.batch), self.a.lines.clone(), self.b.lines.clone(), self.a.depth.clone()]
    }

    /// Whether the operands are bytes with zero points, whose products are summed exactly.
    pub fn is_integer(&self) -> bool {
        self.zeros.is_some()
    }

    /// Whether the left operand is rounded to 8 bits.
    pub fn rounds(&self) -> bool {
        self.blocks.as_ref().is_some_and(|blocks| blocks.spec.rounds)
    }

    /// The C type of the sums.
    pub fn sum_type(&self) -> &'static str {
        if self.is_integer() { "u32" } else { "float" }
    }

    /// Declares the operands `a` and `b`, where the batch's coordinates are known. If `a` is
    /// `rounded`, it is what an earlier step left in scratch memory.
    pub fn declare_operands(&self, code: &mut Code, hardware: Hardware, rounded: bool) {
        if let Some(blocks) = &self.blocks {
            if rounded {
                blocks.rounded(code, &self.a.lines).declare(code, "a", hardware);
            } else {
                self.a.declare(code, "a");
            }
            return blocks.declare(code, "b", hardware);
        }
        let Some([p, q]) = &self.zeros else { return self.declare_views(code, ["a", "b"]) };
        code.require(include_str!("integers.cu"));
        p.declare(code, "a_zero");
        q.declare(code, "b_zero");
        if let Some(padding) = self.a.padding {
            put!(code, "const u32 {padding} = (u8)tf_element(a_zero, 0, 0) * TF_ONES;");
        }
        self.declare_views(code, ["a_codes", "b_codes"]);
        code.line("const auto a = tf_less(a_codes, a_zero);");
        code.line("const auto b = tf_less(b_codes, b_zero);");
    }

    fn declare_views(&self, code: &mut Code, [a, b]: [&str; 2]) {
        let Some(conv) = self.conv else {
            self.a.declare(code, a);
            return self.b.declare(code, b);
        };
        self.a.declare_with(code, a, |code| {
            code.unflatten("line", &pixels(self.kernel));
            code.unflatten("k", &taps(conv));
            (0..2).map(|axis| locate_tap(code, conv, axis)).collect()
        });
        self.b.declare_with(code, b, |code| {
            if self.b_by_taps {
                code.unflatten("k", &taps(conv));
            }
            Vec::new()
        });
    }

    /// The stride of the first store from one row to the next, and from one column to the next.
    pub fn store_strides(&self) -> [Option<Size>; 2] {
        let rank = self.kernel.axes.len() as u32;
        [rank - 2, rank - 1].map(|axis| self.kernel.stores.first()?.index.stride(axis))
    }

    /// The positions in the kernel's domain of the sum at `row` and `column`.
    pub fn positions(&self, code: &mut Code) -> Vec<String> {
        let mut positions: Vec<String> = Vec::new();
        if let Some(conv) = self.conv {
            positions.extend(pixel_positions(code, "row"));
            positions.push(match conv.groups {
                1 => "column".into(),
                _ => format!("group * {} + column", code.size(&self.b.lines)),
            });
        } else {
            positions.extend(self.batch.iter().map(|(name, _)| name.clone()));
            positions.extend(["row".into(), "column".into()]);
        }
        positions
    }
}

/// The zero points of both operands, if they are integers.
pub(super) fn zero_points(coding: Option<&Coding>) -> Option<&[Operand; 2]> {
    match coding? {
        Coding::Integers { zeros, .. } => Some(zeros),
        _ => None,
    }
}

/// The coordinates of a convolution's output pixel.
pub(super) fn pixels(kernel: &Kernel) -> Coordinates {
    let names = ["image", "out_y", "out_x"].into_iter().zip(&kernel.axes);
    names.map(|(name, axis)| (name.into(), axis.extent.clone())).collect()
}

/// The coordinates of a term in a convolution's sum.
fn taps(conv: &Conv) -> Coordinates {
    let [height, width] = conv.window.clone();
    let channels = conv.channels.floor_div(conv.groups);
    vec![("tap_y".into(), height), ("tap_x".into(), width), ("channel".into(), channels)]
}

/// Declares `y` or `x`, the input's position under a tap, and gives the test that it is not padding.
pub(super) fn locate_tap(code: &mut Code, conv: &Conv, axis: usize) -> String {
    let (name, stride, dilation) = (["y", "x"][axis], conv.strides[axis], conv.dilations[axis]);
    let (padding, int, unsigned) = (code.size(&conv.padding[axis]), code.int(), code.unsigned());
    put!(code, "const {int} {name} = out_{name} * {stride} - {padding} + tap_{name} * {dilation};");
    format!("(({unsigned}){name} < ({unsigned}){})", code.size(&conv.image[axis]))
}

/// Whether these strides step by `unit` from each row-major position to the next.
fn is_row_major(coordinates: &Coordinates, strides: &[Size], unit: &Size) -> bool {
    (0..coordinates.len())
        .all(|at| coordinates[at].1 == 1 || strides[at] == unit * &count(&coordinates[at + 1..]))
}

/// The epilogue's positions for the pixel numbered `flat`. If all its indices step evenly from one
/// pixel to the next, one axis can stand for all three, which saves two divisions.
fn pixel_positions(code: &mut Code, flat: &str) -> Vec<String> {
    let (kernel, pixels) = (code.kernel, pixels(code.kernel));
    let last = pixels.iter().rposition(|(_, extent)| *extent != 1).unwrap_or(0);
    let is_even = |index: &Size| {
        let strides: Option<Vec<Size>> = (0..3).map(|axis| index.stride(axis)).collect();
        strides.is_some_and(|strides| is_row_major(&pixels, &strides, &strides[last]))
    };
    let loads = kernel.body.values().flat_map(|inst| inst.expr.sizes());
    if loads.chain(kernel.stores.iter().map(|store| &store.index)).all(is_even) {
        return (0..3).map(|axis| if axis == last { flat } else { "0" }.into()).collect();
    }
    code.unflatten(flat, &pixels);
    pixels.into_iter().map(|(name, _)| name).collect()
}
