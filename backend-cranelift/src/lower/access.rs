//! Index expressions, and the loads and stores that they address.

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{InstBuilder, MemFlagsData, Value};
use tenfuse_ir::kernel::{Reg, Store, StoreMode};
use tenfuse_ir::{Atom, DType, Size, unlisted};
use tenfuse_runtime_cpu::{Arguments, Tile};

use super::builder::{MUTABLE, READ_ONLY};
use super::lanes::{Lanes, Pointer};
use super::{Array, Held, Lowering};
use crate::schedule::Nest;
use crate::walk::{MOST_LANES, Walk};

const _: () = assert!(Arguments::ZEROS >= MOST_LANES * size_of::<u64>());

/// The longest stride at which elements are picked out of whole vectors.
const MOST_SPACING: i64 = 4;

impl Lowering<'_> {
    /// The value of an index expression in one lane.
    pub fn index(&mut self, size: &Size, lane: usize) -> Value {
        let terms = self.terms(size, 1, lane);
        let sum = self.b.sum(terms);
        self.b.plus(sum, size.offset())
    }

    /// The terms but the constant one, each times `scale`.
    fn terms(&mut self, size: &Size, scale: i64, lane: usize) -> Vec<Value> {
        let terms = size.terms().iter().map(|term| {
            let mut factors: Vec<Value> = term.factors.iter().map(|f| self.atom(f, lane)).collect();
            factors.sort_by_key(|&factor| self.b.level(factor));
            let coefficient = self.b.int(term.coefficient.wrapping_mul(scale));
            factors.into_iter().fold(coefficient, |product, factor| self.b.mul(product, factor))
        });
        terms.collect()
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    fn atom(&mut self, atom: &Atom, lane: usize) -> Value {
        match atom {
            Atom::Param { index, .. } => {
                let sizes = self.field(self.arguments, offset_of!(Arguments, sizes));
                self.field(sizes, 8 * *index as usize)
            }
            Atom::Axis { index, .. } if *index as usize == self.schedule.lane => {
                self.b.plus(self.positions[*index as usize], self.shift + lane as i64)
            }
            Atom::Axis { index, .. } => self.positions[*index as usize],
            Atom::Checked { reg, .. } => {
                let checked = self.value(Reg::from_u32(*reg));
                self.b.lane(checked, DType::I64, lane)
            }
            Atom::Div(a, b) | Atom::Mod(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => {
                let (x, y) = (self.index(a, lane), self.index(b, lane));
                match (atom, self.b.as_int(y)) {
                    (Atom::Min(..), _) => self.b.min(x, y),
                    (Atom::Max(..), _) => self.b.ins().smax(x, y),
                    (Atom::Div(..), _) => self.b.floor_div(x, y, a.is_nonnegative()),
                    (_, Some(y @ 1..)) if y.count_ones() == 1 => self.b.ins().band_imm_s(x, y - 1),
                    _ => {
                        let quotient = self.b.floor_div(x, y, a.is_nonnegative());
                        let divisor = self.b.at_least_one(y);
                        let whole = self.b.mul(quotient, divisor);
                        self.b.sub(x, whole)
                    }
                }
            }
            Atom::Symbol(_) | Atom::Broadcast(_) | Atom::Overflow => {
                unreachable!("a verified kernel has no {atom:?}")
            }
            other => unlisted(other),
        }
    }

    /// The address of a buffer.
    pub fn buffer(&mut self, buffer: usize) -> Value {
        let buffers = self.field(self.arguments, offset_of!(Arguments, buffers));
        self.field(buffers, 8 * buffer)
    }

    /// The address of a buffer's element in one lane.
    pub fn element(&mut self, buffer: usize, index: &Size, lane: usize) -> Pointer {
        let bytes = self.kernel.buffers[buffer].dtype.bytes() as i64;
        let walk = &self.walks[index];
        let stride = match walk {
            Walk::Even(stride) => Some(*stride),
            Walk::LikelyUnit(_) if self.width > 1 => Some(1),
            _ => None,
        };
        let mut offset = index.offset();
        let mut terms = if let Some(stride) = stride {
            // All lanes and unrolled copies share a base, and differ in the constant.
            let (axis, zero) = (self.schedule.lane, self.b.int(0));
            let position = std::mem::replace(&mut self.positions[axis], zero);
            let shift = std::mem::take(&mut self.shift);
            let rest = self.terms(index, bytes, 0);
            (self.positions[axis], self.shift) = (position, shift);
            offset = offset.wrapping_add(stride.wrapping_mul(shift + lane as i64));
            rest.into_iter().chain([self.b.times(position, stride.wrapping_mul(bytes))]).collect()
        } else if let Some(index) = self.within_vector(index, lane) {
            offset = index.offset();
            let (axis, lanes) = (self.schedule.lane, self.b.int(self.b.lanes as i64));
            let vector = self.b.floor_div(self.positions[axis], lanes, true);
            let position = std::mem::replace(&mut self.positions[axis], vector);
            let shift = std::mem::take(&mut self.shift);
            let terms = self.terms(&index, bytes, 0);
            (self.positions[axis], self.shift) = (position, shift);
            terms
        } else {
            self.terms(index, bytes, lane)
        };
        terms.insert(0, self.buffer(buffer));
        Pointer { base: self.b.sum(terms), offset: offset.wrapping_mul(bytes) }
    }

    /// An index at one lane, with the lane axis counting whole vectors, if that rids it of dividing
    /// the position. Lanes then differ by constants, and those that read one element share its load.
    ///
    /// ```text
    /// i / 2, in lane 5 of 8   =>   4*i + 2
    /// ```
    fn within_vector(&self, index: &Size, lane: usize) -> Option<Size> {
        let (axis, lanes) = (self.schedule.lane as u32, self.b.lanes);
        // Elsewhere a vector may start at any position.
        let is_aligned = self.width > 1 && matches!(self.schedule.nest, Nest::Pointwise { .. });
        let from_data = |atom: &Atom| matches!(atom, Atom::Checked { .. });
        if !is_aligned || index.stride(axis).is_some() || index.any(&mut |atom| from_data(atom)) {
            return None;
        }
        let position = self.kernel.position(axis as usize) * lanes + (self.shift + lane as i64);
        let index = index.substitute(&mut |atom| {
            matches!(atom, Atom::Axis { index, .. } if *index == axis).then(|| position.clone())
        });
        (index.stride(axis).is_some() && !index.overflowed()).then_some(index)
    }

    /// Whether the axes that an index from data refers to have elements, unless that is certain.
    /// A failed check gives position 0, which does not exist on an empty axis.
    pub fn exists(&mut self, index: &Size) -> Option<Value> {
        let mut extents = Vec::new();
        index.visit(&mut |atom| match atom {
            Atom::Checked { extent, .. } if !Size::ONE.at_most(extent) => {
                extents.push(extent.clone());
            }
            _ => {}
        });
        let extents: Vec<Value> = extents.iter().map(|extent| self.index(extent, 0)).collect();
        let least = extents.into_iter().reduce(|a, b| self.b.min(a, b))?;
        Some(self.b.ins().icmp_imm_s(IntCC::SignedGreaterThan, least, 0))
    }

    /// Redirects a pointer to `spare` where the condition fails.
    fn guarded(&mut self, at: Pointer, condition: Option<Value>, spare: Value) -> Pointer {
        let Some(condition) = condition else { return at };
        // A small constant stays outside, so that unrolled copies share the choice.
        let near = (0..=(Arguments::ZEROS - self.b.lanes * 8) as i64).contains(&at.offset);
        let (base, offset) = if near { (at.base, at.offset) } else { (self.b.address(at), 0) };
        Pointer { base: self.b.ins().select(condition, base, spare), offset }
    }

    pub fn load(
        &mut self,
        buffer: usize,
        index: &Size,
        when: Option<Reg>,
        flags: MemFlagsData,
    ) -> Lanes {
        let dtype = self.kernel.buffers[buffer].dtype;
        if let Some(found) = when.is_none().then(|| self.look_up(buffer, index)).flatten() {
            return found;
        }
        let when = when.map(|reg| self.value(reg));
        let exists = self.exists(index);
        let at = |this: &mut Self, lane: usize, when: Option<Value>| {
            let (at, condition) = (this.element(buffer, index, lane), this.b.both(when, exists));
            this.or_zeros(at, condition)
        };
        let takes_masks = self.b.takes_masks(dtype);
        let stride = if self.width == 1 { Some(0) } else { self.walks[index].stride() };
        match (stride, when) {
            (Some(stride @ (0 | 1)), None | Some(Lanes::One(_))) => {
                let when = when.map(|when| self.b.lane(when, DType::Bool, 0));
                let first = at(self, 0, when);
                match stride {
                    0 => self.b.read(dtype, first, 1, flags),
                    _ => self.read_run(dtype, first, flags),
                }
            }
            (Some(1), Some(when)) if takes_masks => {
                let (first, when, live) = (at(self, 0, None), self.b.vector(when), self.live());
                let chosen = live.map_or(when, |live| self.b.ins().band(when, live));
                self.b.read_masked(dtype, first, chosen)
            }
            (Some(stride @ 2..=MOST_SPACING), None)
                if self.b.is_wide() && dtype.bytes() == 4 && exists.is_none() =>
            {
                let first = at(self, 0, None);
                self.read_spaced(dtype, first, stride, flags)
            }
            _ => {
                let each = (0..self.width).map(|lane| {
                    let when = when.map(|when| self.b.lane(when, DType::Bool, lane));
                    let when = self.where_live(lane, when);
                    at(self, lane, when)
                });
                let each: Vec<Pointer> = each.collect();
                self.b.gather(dtype, &each, flags)
            }
        }
    }

    /// Redirects a load to zeros where the condition fails.
    pub fn or_zeros(&mut self, at: Pointer, condition: Option<Value>) -> Pointer {
        if condition.is_none() {
            return at;
        }
        let zeros = self.field(self.arguments, offset_of!(Arguments, zeros));
        self.guarded(at, condition, zeros)
    }

    /// Redirects a store to the stack where the condition fails.
    pub fn or_nowhere(&mut self, at: Pointer, condition: Option<Value>) -> Pointer {
        if condition.is_none() {
            return at;
        }
        let slot = *self.nowhere.get_or_insert_with(|| self.b.stack_slot(Arguments::ZEROS));
        let spare = self.b.ins().stack_addr(I64, slot, 0);
        self.guarded(at, condition, spare)
    }

    pub fn store(&mut self, store: &Store, mut value: Lanes) {
        let dtype = self.kernel.buffers[store.buffer].dtype;
        let exists = self.exists(&store.index);
        let at = |this: &mut Self, lane: usize| {
            let at = this.element(store.buffer, &store.index, lane);
            let condition = this.where_live(lane, exists);
            this.or_nowhere(at, condition)
        };
        let combining = if let StoreMode::Combine(op) = store.mode { Some(op) } else { None };
        if self.width == 1 || self.walks[&store.index].stride() == Some(1) {
            let first = at(self, 0);
            if let Some(op) = combining {
                let old = self.read_run(dtype, first, MUTABLE);
                value = self.binary(op.binary(), dtype.computed(), old, value);
            }
            return self.write_run(dtype, first, value);
        }
        let each: Vec<Pointer> = (0..self.width).map(|lane| at(self, lane)).collect();
        let Some(op) = combining else { return self.b.scatter(dtype, &each, value) };
        for (lane, at) in each.into_iter().enumerate() {
            let value = Lanes::One(self.b.lane(value, dtype.computed(), lane));
            let old = self.b.read(dtype, at, 1, MUTABLE);
            let value = self.binary(op.binary(), dtype.computed(), old, value);
            self.b.write(dtype, at, 1, value);
        }
    }

    /// The anchor's result, from the tile.
    pub fn anchor(&mut self, dtype: DType) -> Lanes {
        let [data, stride, row, column] = [
            offset_of!(Tile, data),
            offset_of!(Tile, stride),
            offset_of!(Tile, row),
            offset_of!(Tile, column),
        ]
        .map(|offset| self.field(self.part, offset));
        let down = self.b.sub(self.positions[1], row);
        let down = self.b.mul(down, stride);
        let origin = self.b.sub(down, column);
        let at = self.along_lanes(data, dtype, origin);
        self.read_run(dtype, at, READ_ONLY)
    }

    /// The address of element `origin + position` of an array, for the first lane.
    fn along_lanes(&mut self, start: Value, dtype: DType, origin: Value) -> Pointer {
        let bytes = dtype.bytes() as i64;
        let [origin, position] =
            [origin, self.positions[self.schedule.lane]].map(|count| self.b.times(count, bytes));
        Pointer { base: self.b.sum(vec![start, origin, position]), offset: self.shift * bytes }
    }

    pub fn start_of(&mut self, array: Array) -> Value {
        self.b.ins().stack_addr(I64, array.slot, 0)
    }

    fn place(&mut self, array: Array, origin: Value) -> Pointer {
        let start = self.start_of(array);
        self.along_lanes(start, array.dtype, origin)
    }

    /// Reads a value of type `dtype` that an earlier loop left.
    pub fn reload(&mut self, held: Held, dtype: DType) -> Lanes {
        let (array, origin) = match held {
            Held::Scalar(value) => return Lanes::One(value),
            Held::Column(array) => (array, self.column_origin),
            Held::Strip(array) => (array, self.strip_origin),
            Held::Output(store) => {
                let store = &self.kernel.stores[store];
                return self.load(store.buffer, &store.index, None, MUTABLE);
            }
        };
        let at = self.place(array, origin);
        let value = match held {
            // The array has room for whole vectors.
            Held::Column(_) => self.b.read(array.dtype, at, self.width, MUTABLE),
            _ => self.read_run(array.dtype, at, MUTABLE),
        };
        self.cast(array.dtype, dtype, value)
    }

    /// Leaves a value of type `dtype` in memory, for a later loop.
    pub fn keep(&mut self, held: Held, dtype: DType, value: Lanes) {
        let (array, origin) = match held {
            Held::Scalar(_) => unreachable!("registers are not written to"),
            Held::Column(array) => (array, self.column_origin),
            Held::Strip(array) => (array, self.strip_origin),
            Held::Output(store) => return self.store(&self.kernel.stores[store], value),
        };
        let value = self.cast(dtype, array.dtype, value);
        let at = self.place(array, origin);
        match held {
            Held::Column(_) => self.b.write(array.dtype, at, self.width, value),
            _ => self.write_run(array.dtype, at, value),
        }
    }
}
