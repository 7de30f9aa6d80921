//! Looking bytes up in a table of 256, which wide code holds in registers.

use cranelift_codegen::ir::{InstBuilder, Value};
use tenfuse_ir::kernel::{Expr, Reg};
use tenfuse_ir::{Atom, DType, Size};

use super::Lowering;
use super::builder::READ_ONLY;
use super::lanes::{Lanes, Pointer};

const ENTRIES: usize = 256;

impl Lowering<'_> {
    /// The u8 that a check's index is a cast of, if every such index is in range.
    pub fn checked_byte(&self, check: Reg) -> Option<Reg> {
        let body = &self.kernel.body;
        let Expr::Check { index, ref extent, when: None } = body[check].expr else { return None };
        let Expr::Cast(byte) = body[index].expr else { return None };
        (body[byte].dtype == DType::U8 && Size::from(ENTRIES).at_most(extent)).then_some(byte)
    }

    /// A vector of a buffer's bytes, if the index is itself a byte.
    pub fn look_up(&mut self, buffer: usize, index: &Size) -> Option<Lanes> {
        let dtype = self.kernel.buffers[buffer].dtype;
        let &Atom::Checked { reg, .. } = index.as_atom()? else { return None };
        let byte = self.checked_byte(Reg::from_u32(reg))?;
        if !self.b.is_wide() || !matches!(dtype, DType::U8 | DType::I8) {
            return None;
        }
        let Lanes::Vector(bytes) = self.value(byte) else { return None };
        let (table, lanes) = (Pointer::from(self.buffer(buffer)), self.b.lanes);

        // Each register of the table offers a word. The index's high bits choose among those, and
        // its low ones within the word.
        let positions = self.b.shift_right(bytes, 2);
        let offers = (0..ENTRIES).step_by(4 * lanes).map(|start| {
            let words = self.b.read(DType::U32, table.plus(start as i64), lanes, READ_ONLY);
            let words = self.b.vector(words);
            self.b.ins().rotr(words, positions)
        });
        let mut offers: Vec<Value> = offers.collect();
        for bit in (4 * lanes).ilog2()..ENTRIES.ilog2() {
            let [up, down] = [31 - bit, 31].map(|count| self.b.int(count.into()));
            let raised = self.b.ins().ishl(bytes, up);
            let is_set = self.b.ins().sshr(raised, down);
            offers = offers.chunks(2).map(|pair| self.b.choose(is_set, pair[1], pair[0])).collect();
        }
        let (within, three) = (self.b.mask(bytes, 3), self.b.int(3));
        let bits = self.b.ins().ishl(within, three);
        let lowest = self.b.ins().ushr(offers[0], bits);
        Some(Lanes::Vector(self.b.cast(DType::U32, dtype, lowest)))
    }
}
