//! Vectors of which only some lanes count: the last of a row, and those at the edge of padding.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I32};
use cranelift_codegen::ir::{InstBuilder, MemFlagsData, Type, Value};
use tenfuse_ir::{DType, Size};

use super::Lowering;
use super::builder::Builder;
use super::lanes::{Lanes, Pointer};
use crate::walk::{MOST_LANES, Walk};

/// Sums of two positions of up to this size fit in an i32.
const SMALL: i64 = 1 << 29;

/// Whether every value of an expression is small.
pub fn is_small(size: &Size) -> bool {
    size.at_most(SMALL) && Size::from(-SMALL).at_most(size)
}

impl Builder {
    /// Whether both hold, where `None` always does.
    pub fn both(&mut self, a: Option<Value>, b: Option<Value>) -> Option<Value> {
        a.into_iter().chain(b).reduce(|a, b| self.ins().band(a, b))
    }

    /// Whether loads and stores of a type can be masked. Narrow elements need AVX-512.
    pub fn takes_masks(&self, dtype: DType) -> bool {
        self.is_wide() && (dtype.bytes() >= 4 || self.lanes == MOST_LANES)
    }

    /// A vector with the number of each lane, times `step`.
    fn steps(&mut self, element: Type, step: i64) -> Value {
        self.by_lanes(self.packed(element), |lane| (lane * step) as u64)
    }

    /// A position in every lane, cut down to the type of `element`.
    fn spread(&mut self, element: Type, position: Value) -> Value {
        let ty = self.packed(element);
        if let Some(bits) = self.as_bits(position) {
            return self.literal(ty, bits);
        }
        let is_wider = self.ty(position) != element;
        let scalar = if is_wider { self.ins().ireduce(element, position) } else { position };
        self.ins().splat(ty, scalar)
    }
}

impl Lowering<'_> {
    /// The lanes that exist, as a vector of bools, unless all do.
    pub fn live(&mut self) -> Option<Value> {
        let count = self.b.spread(I32, self.tail?);
        let lanes = self.b.steps(I32, 1);
        Some(self.b.ins().icmp(IntCC::SignedGreaterThan, count, lanes))
    }

    /// Whether a lane exists and `condition` holds.
    pub fn where_live(&mut self, lane: usize, condition: Option<Value>) -> Option<Value> {
        let Some(count) = self.tail.filter(|_| lane > 0) else { return condition };
        let exists = match self.b.as_int(count) {
            Some(count) if count > lane as i64 => return condition,
            Some(_) => self.b.literal(I8, 0),
            None => self.b.ins().icmp_imm_s(IntCC::SignedGreaterThan, count, lane as i64),
        };
        self.b.both(Some(exists), condition)
    }

    /// Reads an adjacent element for each lane that exists.
    pub fn read_run(&mut self, dtype: DType, at: Pointer, flags: MemFlagsData) -> Lanes {
        match self.live() {
            None => self.b.read(dtype, at, self.width, flags),
            Some(live) if self.b.takes_masks(dtype) => self.b.read_masked(dtype, at, live),
            Some(_) => {
                let each = self.live_places(dtype, at, Self::or_zeros);
                self.b.gather(dtype, &each, flags)
            }
        }
    }

    /// Reads an element of 32 bits for each lane that exists, `stride` apart. It loads the wide
    /// vectors that reach from the first to the last, and picks the elements out of them.
    pub fn read_spaced(
        &mut self,
        dtype: DType,
        first: Pointer,
        stride: i64,
        flags: MemFlagsData,
    ) -> Lanes {
        let (lanes, words) = (self.width as i64, self.b.packed(I32));
        let pieces = (0..stride).map(|piece| {
            // The last vector overlaps the one before it, to end at the last element.
            let start = (piece * lanes).min((lanes - 1) * (stride - 1));
            let at = first.plus(start * dtype.bytes() as i64);
            let Some(count) = self.tail else {
                return (start, self.b.read(dtype, at, self.width, flags));
            };
            let end = self.b.times(count, stride);
            let end = self.b.plus(end, 1 - stride - start);
            let (end, steps) = (self.b.spread(I32, end), self.b.steps(I32, 1));
            let inside = self.b.ins().icmp(IntCC::SignedGreaterThan, end, steps);
            (start, self.b.read_masked(dtype, at, inside))
        });
        let mut found = None;
        for (start, piece) in pieces.collect::<Vec<_>>() {
            let positions = self.b.by_lanes(words, |lane| (lane * stride - start) as u64);
            let piece = self.b.vector(piece);
            let picked = self.b.ins().rotr(piece, positions);
            found = Some(found.map_or(picked, |before| {
                let is_here = |lane: i64| if lane * stride >= start { u64::MAX } else { 0 };
                let is_here = self.b.by_lanes(words, is_here);
                self.b.choose(is_here, picked, before)
            }));
        }
        Lanes::Vector(found.expect("the stride is positive"))
    }

    /// Writes an adjacent element for each lane that exists.
    pub fn write_run(&mut self, dtype: DType, at: Pointer, value: Lanes) {
        match self.live() {
            None => self.b.write(dtype, at, self.width, value),
            Some(live) if self.b.takes_masks(dtype) => self.b.write_masked(dtype, at, value, live),
            Some(_) => {
                let each = self.live_places(dtype, at, Self::or_nowhere);
                self.b.scatter(dtype, &each, value);
            }
        }
    }

    fn live_places(
        &mut self,
        dtype: DType,
        first: Pointer,
        redirect: fn(&mut Self, Pointer, Option<Value>) -> Pointer,
    ) -> Vec<Pointer> {
        let places = first.run(dtype, self.width).into_iter().enumerate();
        let places = places.map(|(lane, at)| {
            let exists = self.where_live(lane, None);
            redirect(self, at, exists)
        });
        places.collect()
    }

    /// How far an index moves from each lane of a wide vector to the next, if it moves evenly.
    pub fn even_step(&self, index: &Size) -> Option<i64> {
        let walk = (self.b.is_wide() && self.width > 1).then(|| self.schedule.walk(index));
        let Some(Walk::Even(step)) = walk else { return None };
        (1..=SMALL as u64 / MOST_LANES as u64).contains(&step.unsigned_abs()).then_some(step)
    }

    /// The values of an index that has an [even step](Self::even_step).
    pub fn ramp(&mut self, index: &Size, step: i64, element: Type) -> Value {
        // Indices that differ by a constant share the rest.
        let rest = self.index(&(index - index.offset()), 0);
        let rest = self.b.spread(element, rest);
        let lane = |lane: i64| index.offset().wrapping_add(lane * step) as u64;
        let offsets = self.b.by_lanes(self.b.packed(element), lane);
        self.b.ins().iadd(rest, offsets)
    }

    /// Whether `0 <= index < extent` in each lane, if that can be told for all at once.
    pub fn within_at_once(&mut self, index: &Size, extent: &Size) -> Option<Value> {
        let step = self.even_step(index).filter(|_| self.schedule.walk(extent) == Walk::Even(0))?;
        let (positions, low, high) = if is_small(index) && is_small(extent) {
            (self.ramp(index, step, I32), self.b.int(0), self.index(extent, 0))
        } else {
            // Only the distance from the first lane matters, so a bound that is far beyond the
            // vector can be clamped to fit an i32.
            let [low, high] = [Size::ZERO - index, extent - index].map(|distance| {
                let (distance, far) = (self.index(&distance, 0), self.b.int(SMALL));
                let (distance, behind) = (self.b.min(distance, far), self.b.int(-SMALL));
                self.b.ins().smax(distance, behind)
            });
            (self.b.steps(I32, step), low, high)
        };
        let [before, high] = [self.b.plus(low, -1), high].map(|bound| self.b.spread(I32, bound));
        let [above, below] = [(positions, before), (high, positions)]
            .map(|(a, b)| self.b.ins().icmp(IntCC::SignedGreaterThan, a, b));
        Some(self.b.ins().band(above, below))
    }
}
