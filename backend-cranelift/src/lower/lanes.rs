//! The values of one instruction at the points that a pass of a loop handles together.

use cranelift_codegen::ir::types::{I8, I8X16, I16, I32, I32X4, I64X2};
use cranelift_codegen::ir::{InstBuilder, InstructionData, MemFlagsData, Opcode, Type, Value};
use tenfuse_ir::DType;

use super::arith::scalar_type;
use super::builder::{Builder, MUTABLE};
use crate::walk::MOST_LANES;

/// A value for each lane.
#[derive(Clone, Copy, Debug)]
pub enum Lanes {
    /// A scalar: all lanes agree, or there is only one.
    One(Value),
    /// A vector.
    Vector(Value),
    /// A scalar for each lane, and then filler.
    Each([Value; MOST_LANES]),
}

impl Lanes {
    pub fn each(lanes: usize, mut compute: impl FnMut(usize) -> Value) -> Self {
        let mut values = [compute(0); MOST_LANES];
        (1..lanes).for_each(|lane| values[lane] = compute(lane));
        Self::Each(values)
    }
}

/// A place in memory, as a register and a constant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pointer {
    pub base: Value,
    pub offset: i64,
}

impl Pointer {
    #[must_use]
    pub fn plus(self, bytes: i64) -> Self {
        Self { offset: self.offset.wrapping_add(bytes), ..self }
    }

    /// The places of `count` adjacent elements from here on.
    pub fn run(self, dtype: DType, count: usize) -> Vec<Self> {
        (0..count).map(|at| self.plus((at * dtype.bytes()) as i64)).collect()
    }
}

impl From<Value> for Pointer {
    fn from(base: Value) -> Self {
        Self { base, offset: 0 }
    }
}

/// The integer that holds an element in memory, if it has under 32 bits.
fn narrow_type(dtype: DType) -> Option<Type> {
    [I8, I16].into_iter().find(|ty| ty.bytes() as usize == dtype.bytes())
}

impl Builder {
    /// The value in one lane.
    pub fn lane(&mut self, value: Lanes, dtype: DType, lane: usize) -> Value {
        match value {
            Lanes::One(value) => value,
            Lanes::Each(values) => values[lane],
            Lanes::Vector(vector) => {
                // Reading an element again is cheaper than taking it out of a wide vector.
                if let Some((base, offset, flags)) = self.source(vector).filter(|_| self.is_wide())
                {
                    let ty = self.ty(vector).lane_type();
                    let at = Pointer { base, offset: offset.into() };
                    let (base, offset) = self.operand(at.plus(lane as i64 * i64::from(ty.bytes())));
                    return self.ins().load(ty, flags, base, offset);
                }
                let element = self.ins().extractlane(vector, lane as u8);
                if dtype == DType::Bool { self.cast(DType::I32, dtype, element) } else { element }
            }
        }
    }

    /// The value as a vector, for a type that has one.
    pub fn vector(&mut self, value: Lanes) -> Value {
        let element = |b: &mut Self, value| match b.ty(value) {
            I8 => b.ins().bmask(I32, value),
            _ => value,
        };
        match value {
            Lanes::Vector(vector) => vector,
            Lanes::One(value) => {
                let ty = self.vector_of(self.ty(value));
                match self.as_bits(value) {
                    Some(truth) if self.ty(value) == I8 => self.literal(ty, truth.wrapping_neg()),
                    Some(bits) => self.literal(ty, bits),
                    None => {
                        let value = element(self, value);
                        self.ins().splat(ty, value)
                    }
                }
            }
            Lanes::Each(values) => {
                let (ty, first) = (self.vector_of(self.ty(values[0])), element(self, values[0]));
                let start = self.ins().scalar_to_vector(ty, first);
                (1..self.lanes).fold(start, |vector, lane| {
                    let value = element(self, values[lane]);
                    self.ins().insertlane(vector, value, lane as u8)
                })
            }
        }
    }

    /// Applies `op` to operands of the given types: to vectors if `wide` and the types allow it,
    /// and otherwise lane by lane.
    pub fn map(
        &mut self,
        result: DType,
        operands: &[(Lanes, DType)],
        wide: bool,
        op: &dyn Fn(&mut Self, &[Value]) -> Value,
    ) -> Lanes {
        let at = |b: &mut Self, lane| {
            let values: Vec<Value> = operands.iter().map(|&(v, of)| b.lane(v, of, lane)).collect();
            op(b, &values)
        };
        if operands.iter().all(|(value, _)| matches!(value, Lanes::One(_))) {
            return Lanes::One(at(self, 0));
        }
        let fits = operands.iter().map(|(_, of)| *of).chain([result]).all(|of| of.bytes() <= 4);
        // Conditions and 64-bit values that start out as scalars often end up in addresses.
        let packed = operands.iter().any(|(value, _)| matches!(value, Lanes::Vector(_)));
        if wide && (fits && result != DType::Bool || packed && (fits || self.is_wide())) {
            let vectors: Vec<Value> = operands.iter().map(|&(v, _)| self.vector(v)).collect();
            return Lanes::Vector(op(self, &vectors));
        }
        Lanes::each(self.lanes, |lane| at(self, lane))
    }

    /// The address as one value.
    pub fn address(&mut self, at: Pointer) -> Value {
        self.plus(at.base, at.offset)
    }

    fn operand(&mut self, at: Pointer) -> (Value, i32) {
        i32::try_from(at.offset).map_or_else(|_| (self.address(at), 0), |offset| (at.base, offset))
    }

    /// Reads `width` adjacent elements that memory holds as `dtype`.
    pub fn read(&mut self, dtype: DType, at: Pointer, width: usize, flags: MemFlagsData) -> Lanes {
        if width == 1 {
            let stored = self.read_one(dtype, at, flags);
            return Lanes::One(self.decode(dtype, stored));
        }
        let Some(ty) = self.vector_type(dtype) else {
            return self.gather(dtype, &at.run(dtype, width), flags);
        };
        let (base, offset) = self.operand(at);
        let stored = match (dtype.bytes(), dtype.is_signed()) {
            (4.., _) => self.ins().load(ty, flags, base, offset),
            _ if self.is_wide() => self.read_wide(dtype, at, flags).0,
            (2, true) => self.ins().sload16x4(flags, base, offset),
            (2, false) => self.ins().uload16x4(flags, base, offset),
            (_, signed) => {
                let word = self.ins().load(I32, flags, base, offset);
                let word = self.ins().scalar_to_vector(I32X4, word);
                let bytes = self.reinterpret(I8X16, word);
                (0..2).fold(bytes, |narrow, _| match signed {
                    true => self.ins().swiden_low(narrow),
                    false => self.ins().uwiden_low(narrow),
                })
            }
        };
        Lanes::Vector(self.decode(dtype, stored))
    }

    /// Reads an element for each lane.
    pub fn gather(&mut self, dtype: DType, at: &[Pointer], flags: MemFlagsData) -> Lanes {
        if dtype.bytes() == 8 {
            return Lanes::each(self.lanes, |lane| self.read_one(dtype, at[lane], flags));
        }
        let ty = self.vector_of(if dtype.is_half() { I32 } else { scalar_type(dtype) });
        let firsts: Vec<usize> = (0..self.lanes).filter(|&l| !at[..l].contains(&at[l])).collect();
        if 2 * firsts.len() <= self.lanes {
            // An element that several lanes read goes into all of them at once.
            let mut stored = None;
            for first in firsts {
                let value = self.read_one(dtype, at[first], flags);
                let all = self.ins().splat(ty, value);
                let chosen = |lane: i64| if at[lane as usize] == at[first] { u64::MAX } else { 0 };
                stored = Some(stored.map_or(all, |rest| {
                    let chosen = self.by_lanes(self.packed(I32), chosen);
                    self.choose(chosen, all, rest)
                }));
            }
            return Lanes::Vector(self.decode(dtype, stored.expect("a vector has a lane")));
        }
        // Each load comes right before its use, where Cranelift can merge the two.
        let first = self.read_one(dtype, at[0], flags);
        let start = self.ins().scalar_to_vector(ty, first);
        let stored = (1..self.lanes).fold(start, |vector, lane| {
            let value = self.read_one(dtype, at[lane], flags);
            self.ins().insertlane(vector, value, lane as u8)
        });
        Lanes::Vector(self.decode(dtype, stored))
    }

    fn read_one(&mut self, dtype: DType, at: Pointer, flags: MemFlagsData) -> Value {
        let (base, offset) = self.operand(at);
        match (dtype.bytes(), dtype.is_signed()) {
            (1, true) => self.ins().sload8(I32, flags, base, offset),
            (1, false) => self.ins().uload8(I32, flags, base, offset),
            (2, true) => self.ins().sload16(I32, flags, base, offset),
            (2, false) => self.ins().uload16(I32, flags, base, offset),
            _ => self.ins().load(scalar_type(dtype), flags, base, offset),
        }
    }

    fn decode(&mut self, dtype: DType, stored: Value) -> Value {
        match dtype {
            DType::Bool => self.cast(DType::U8, dtype, stored),
            DType::F16 | DType::BF16 => self.widen_half(dtype, stored),
            _ => stored,
        }
    }

    fn encode(&mut self, dtype: DType, value: Value) -> Value {
        match dtype {
            DType::Bool => self.cast(dtype, DType::U8, value),
            DType::F16 | DType::BF16 => self.narrow_half(dtype, value),
            _ => value,
        }
    }

    /// Writes `width` adjacent elements that memory holds as `dtype`.
    pub fn write(&mut self, dtype: DType, at: Pointer, width: usize, value: Lanes) {
        let bytes = dtype.bytes();
        let is_apart = matches!(value, Lanes::Each(_)) && !dtype.is_half();
        if width == 1 || is_apart || self.vector_type(dtype).is_none() {
            return self.scatter(dtype, &at.run(dtype, width), value);
        }
        let vector = self.vector(value);
        let mut stored = self.encode(dtype, vector);
        if let Some(element) = narrow_type(dtype).filter(|_| self.is_wide()) {
            stored = self.pack(element, stored);
        } else if bytes < 4 {
            let all = self.reinterpret(I8X16, stored);
            let low = std::array::from_fn(|at| ((at / bytes * 4 + at % bytes) % 16) as u8);
            let packed = self.shuffle(all, all, low);
            let words = self.reinterpret(if bytes == 1 { I32X4 } else { I64X2 }, packed);
            stored = self.ins().extractlane(words, 0);
        }
        let (base, offset) = self.operand(at);
        self.ins().store(MUTABLE, stored, base, offset);
    }

    /// The low bits of each lane of a wide vector, side by side.
    pub fn pack(&mut self, element: Type, vector: Value) -> Value {
        let ty = self.packed(element);
        match self.maker(vector) {
            Some((
                _,
                InstructionData::Unary { opcode: Opcode::Uextend | Opcode::Sextend, arg },
            )) if self.ty(arg) == ty => arg,
            _ => self.ins().ireduce(ty, vector),
        }
    }

    /// Reads the adjacent elements that a vector of bools chooses. The others are 0.
    pub fn read_masked(&mut self, dtype: DType, at: Pointer, bools: Value) -> Lanes {
        let mask = self.mask_for(self.vector_of(scalar_type(dtype)), bools);
        let (value, load) = self.read_wide(dtype, at, MUTABLE);
        self.maker(load).into_iter().for_each(|(load, _)| self.limit_to(load, mask));
        Lanes::Vector(self.decode(dtype, value))
    }

    /// Writes such elements.
    pub fn write_masked(&mut self, dtype: DType, at: Pointer, value: Lanes, bools: Value) {
        let (vector, (base, offset)) = (self.vector(value), self.operand(at));
        let mask = self.mask_for(self.ty(vector), bools);
        let mut stored = self.encode(dtype, vector);
        if let Some(element) = narrow_type(dtype) {
            stored = self.pack(element, stored);
        }
        let store = self.ins().store(MUTABLE, stored, base, offset);
        self.limit_to(store, mask);
    }

    /// A wide vector of adjacent elements that are still to be decoded, and the load beneath it.
    fn read_wide(&mut self, dtype: DType, at: Pointer, flags: MemFlagsData) -> (Value, Value) {
        let (ty, (base, offset)) = (self.vector_of(scalar_type(dtype)), self.operand(at));
        let narrow = narrow_type(dtype).map(|element| self.packed(element));
        let loaded = self.ins().load(narrow.unwrap_or(ty), flags, base, offset);
        let value = match narrow {
            None => loaded,
            Some(_) if dtype.is_signed() => self.ins().sextend(ty.as_int(), loaded),
            Some(_) => self.ins().uextend(ty.as_int(), loaded),
        };
        (value, loaded)
    }

    /// Writes each lane to its place, in order.
    pub fn scatter(&mut self, dtype: DType, places: &[Pointer], value: Lanes) {
        let stored = match value {
            Lanes::One(value) => Lanes::One(self.encode(dtype, value)),
            Lanes::Vector(vector) => Lanes::Vector(self.encode(dtype, vector)),
            Lanes::Each(values) => Lanes::Each(values.map(|value| self.encode(dtype, value))),
        };
        for (lane, &at) in places.iter().enumerate() {
            let mut element = self.lane(stored, DType::U32, lane);
            if let Some(narrow) = narrow_type(dtype) {
                element = self.ins().ireduce(narrow, element);
            }
            let (base, offset) = self.operand(at);
            self.ins().store(MUTABLE, element, base, offset);
        }
    }
}
