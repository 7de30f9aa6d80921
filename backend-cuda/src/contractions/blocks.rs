//! Weights in blocks, and rounding the other operand of their product: see `blocks.cu`.

use tenfuse_ir::graph::BlockSpec;
use tenfuse_ir::kernel::{Coding, Kernel, Operand};
use tenfuse_ir::{DType, Size};

use super::hardware::{Hardware, Tiles};
use super::start;
use super::view::View;
use crate::code::{Code, Function, Reach, put};
use crate::plan::ceil_div;

pub(super) const TEMPLATES: &str = include_str!("blocks.cu");

/// The blocks of a row that each 256 threads round.
const ROUNDED_AT_ONCE: i64 = 32;

/// A matrix of lines by depth, in blocks along its lines.
#[derive(Clone)]
pub(super) struct Blocks {
    pub spec: BlockSpec,
    /// Its bytes.
    pub codes: View,
    scale: View,
    zero: Option<View>,
}

impl Blocks {
    /// The right operand of a product, if it is in blocks.
    pub fn of(coding: &Coding, codes: &Operand, columns: &Size, depth: &Size) -> Option<Self> {
        let (Coding::Blocks { scale, zero, .. } | Coding::Codes { scale, zero, .. }) = coding
        else {
            return None;
        };
        let (spec, batch) = (coding.blocks()?, Vec::new());
        let view = |operand: &Operand, each: usize| {
            let depth = depth.floor_div(spec.block) * each;
            View::matrix(operand.clone(), &batch, ["k", "line"], columns.clone(), depth).deepened()
        };
        let (scale, zero) = (view(scale, 1), zero.as_ref().map(|zero| view(zero, 1)));
        Some(Self { spec, codes: view(codes, spec.block * spec.bits / 8), scale, zero })
    }

    /// What [`Self::rounder`] makes of a left operand: codes of 8 bits, in blocks of the same length.
    /// This declares where they are in scratch memory, which takes an argument.
    pub fn rounded(&self, code: &mut Code, rows: &Size) -> Self {
        let (blocks, spec) = (&self.scale.depth, BlockSpec::new(8, self.spec.block));
        let view = |pointer, depth: Size| {
            let operand = Operand::new(0, Size::ZERO, vec![depth.clone(), Size::ONE]);
            let view = View::matrix(operand, &Vec::new(), ["line", "k"], rows.clone(), depth);
            View { pointer: Some(pointer), ..view }
        };
        let codes = view(("rounded", DType::U8), blocks * spec.block);
        code.argument("rounded_at");
        code.scratch("float");
        code.line("u8* const rounded = (u8*)scratch + rounded_at;");
        put!(
            code,
            "float* const steps = (float*)(rounded + {});",
            code.size(&(rows * &codes.depth))
        );
        Self { spec, codes, scale: view(("steps", DType::F32), blocks.clone()), zero: None }
    }

    /// Declares the matrix as a variable.
    pub fn declare(&self, code: &mut Code, name: &str, hardware: Hardware) {
        code.require(TEMPLATES);
        self.codes.declare(code, &format!("{name}_codes"));
        self.scale.declare(code, &format!("{name}_scale"));
        match &self.zero {
            Some(zero) => zero.declare(code, &format!("{name}_zero")),
            None => put!(code, "const tf_middle {name}_zero = {{}};"),
        }
        let (BlockSpec { bits, block, .. }, scaled) = (self.spec, hardware.tiles == Tiles::Scaled);
        put!(
            code,
            "const auto {name} = \
             tf_in_blocks<{bits}, {block}, {scaled}>({name}_codes, {name}_scale, {name}_zero);"
        );
    }

    /// The function that rounds the left operand `a` for tiles, each of which would otherwise round
    /// its rows again.
    pub fn rounder(&self, hardware: Hardware, name: &str, kernel: &Kernel, a: &View) -> Function {
        let mut code = start(hardware, kernel, TEMPLATES, Reach::of(kernel).is_always_short());
        let int = code.int();
        let (rounded, block) = (self.rounded(&mut code, &a.lines), self.spec.block);
        a.declare(&mut code, "a");
        put!(code, "const {int} at = ({int})blockIdx.x * {ROUNDED_AT_ONCE} + threadIdx.x / 8;");
        let blocks = rounded.scale.depth;
        code.unflatten("at", &[("row".into(), a.lines.clone()), ("block".into(), blocks)]);
        let (rows, depth) = (code.size(&a.lines), code.size(&rounded.codes.depth));
        put!(
            code,
            "tf_round<{block}>(a, row, block, [=]({int} k, u32 word, float step) {{
               if (row >= {rows}) return;
               *(u32*)(rounded + row * {depth} + k) = word ^ 128 * TF_ONES;
               if (k == block * {block}) steps[at] = step;
             }});"
        );
        code.finish(format!("{name}_round"), 256)
    }
}

/// The thread blocks of a [`Blocks::rounder`], and the bytes of scratch memory that it fills.
pub(super) fn rounding(spec: BlockSpec, rows: i64, depth: i64) -> (i64, i64) {
    let blocks = rows * (depth / spec.block as i64);
    (ceil_div(blocks, ROUNDED_AT_ONCE), rows * depth + 4 * blocks)
}
