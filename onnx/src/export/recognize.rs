//! Finding operators that were spelled in primitives.
//!
//! The longer spellings are not repeated here. A few steps of one give a guess at its operands, the
//! function of `ops` is called on those, and the operator is found if that builds the same nodes.

use rustc_hash::FxHashSet;
use tenfuse_ir::BinaryOp::{self, Add, Mul};
use tenfuse_ir::graph::Lookup;
use tenfuse_ir::{Builder, DType, Op, Real, Result, Size, Tensor, Value};
use tenfuse_ops::resize::{Mapping, Method, Mode, Rounding, Stretch};
use tenfuse_ops::{activation, elementary};

use super::net::{Attribute, Id};
use super::scope::Scope;

const MAPPINGS: [(Mapping, &str); 4] = [
    (Mapping::HalfPixel, "half_pixel"),
    (Mapping::PytorchHalfPixel, "pytorch_half_pixel"),
    (Mapping::AlignCorners, "align_corners"),
    (Mapping::Asymmetric, "asymmetric"),
];

type Spelling = fn(&mut Builder, Value) -> Result<Value>;

/// Functions of one operand, which every front end names much as ONNX does.
const FUNCTIONS: [(&str, Spelling); 12] = [
    ("Acos", elementary::acos),
    ("Acosh", elementary::acosh),
    ("Asin", elementary::asin),
    ("Asinh", elementary::asinh),
    ("Atan", elementary::atan),
    ("Atanh", elementary::atanh),
    ("Cosh", elementary::cosh),
    ("Elu", |b, x| activation::elu(b, x, 1.0, 1.0, 1.0)),
    ("Sinh", elementary::sinh),
    ("Softplus", activation::softplus),
    ("Softsign", activation::softsign),
    ("Tan", elementary::tan),
];

impl Scope<'_> {
    pub fn binary_of(&self, value: Value, op: BinaryOp) -> Option<[Value; 2]> {
        let node = &self.b[value];
        (node.op == Op::Binary(op)).then(|| [node.inputs[0], node.inputs[1]])
    }

    pub fn cast_of(&self, value: Value) -> Option<Value> {
        matches!(self.b[value].op, Op::Cast(_)).then(|| self.b[value].inputs[0])
    }

    /// The operator that ends in this elementwise value, if there is one.
    pub fn recognize(&mut self, value: Value) -> Result<Option<Id>> {
        let mut found = self
            .average_pool(value)
            .or_else(|| self.mean(value))
            .or_else(|| self.activation(value))
            .or_else(|| self.function(value));
        for find in [Self::biased_conv, Self::quantize, Self::dequantize, Self::bilinear] {
            if found.is_none() {
                found = find(self, value)?;
            }
        }
        Ok(found)
    }

    /// Whether `spell` builds the nodes that give a value.
    pub fn is_spelled(
        &mut self,
        value: Value,
        spell: impl FnOnce(&mut Builder) -> Result<Value>,
    ) -> bool {
        let Ok(other) = spell(&mut self.b) else { return false };
        let (mut pairs, mut seen) = (vec![(value, other)], FxHashSet::default());
        while let Some((a, b)) = pairs.pop() {
            if a != b && seen.insert((a, b)) {
                let (a, b) = (&self.b[a], &self.b[b]);
                if a.op != b.op || a.inputs.len() != b.inputs.len() {
                    return false;
                }
                pairs.extend(a.inputs.iter().copied().zip(b.inputs.iter().copied()));
            }
        }
        true
    }

    /// The operand and the number, if a value is this function of the two.
    fn with_number(&self, value: Value, op: BinaryOp) -> Option<(Value, f64)> {
        let [x, number] = self.binary_of(value, op)?;
        Some((x, self.b.splat(number)?.to_f64()))
    }

    /// One of the [`FUNCTIONS`]. Its source node suggests which, and where its nodes begin.
    fn function(&mut self, value: Value) -> Option<Id> {
        let origin = self.b[value].origin.clone();
        let source = origin.sources().first().filter(|_| self.b.dtype(value) == DType::F32)?;
        let is_named =
            |op: &str| source.op.split(['.', ':']).any(|word| word.eq_ignore_ascii_case(op));
        let (op, spell) = FUNCTIONS.into_iter().find(|(op, _)| is_named(op))?;
        let (mut x, mut pending, mut seen) = (value, Vec::new(), FxHashSet::default());
        while self.b[x].origin == origin {
            pending.extend(self.b[x].inputs.iter().filter(|&&input| seen.insert(input)));
            x = pending.pop()?;
        }
        self.is_spelled(value, |b| spell(b, x)).then(|| self.n.op(op, &[self.full(x)]))
    }

    fn activation(&mut self, value: Value) -> Option<Id> {
        let node = self.b[value].clone();
        let float = |x| Attribute::Float(Real(x));
        let (op, x, attributes) = match (&node.op, &node.inputs[..]) {
            _ if node.ty.dtype != DType::F32 => return None,
            (Op::Binary(Mul), &[x, gate]) if self.b[gate].op == Op::Select => self
                .is_spelled(value, |b| activation::hardswish(b, x))
                .then(|| ("HardSwish", x, vec![]))?,
            (Op::Select, &[_, x, other]) if let Some((_, slope)) = self.with_number(other, Mul) => {
                self.is_spelled(value, |b| activation::leaky_relu(b, x, slope))
                    .then(|| ("LeakyRelu", x, vec![("alpha", float(slope))]))?
            }
            (Op::Select, &[_, _, raised]) => {
                let (scaled, offset) = self.with_number(*self.b[raised].inputs.first()?, Add)?;
                let (x, slope) = self.with_number(scaled, Mul)?;
                self.is_spelled(value, |b| activation::ramp(b, x, slope, offset)).then(|| {
                    ("HardSigmoid", x, vec![("alpha", float(slope)), ("beta", float(offset))])
                })?
            }
            _ => return None,
        };
        Some(self.n.op_with(op, &[self.full(x)], &attributes))
    }

    /// A reshape that ends the enlarging of an image by repeating each pixel.
    pub fn repeated(&self, value: Value) -> Result<Option<Id>> {
        let (shape, grown) = (self.b.shape(value), self.b[value].inputs[0]);
        let split = self.unbroadcast(grown);
        if split == grown
            || !matches!(self.b[split].op, Op::Reshape(_))
            || self.b.dtype(value) != DType::F32
        {
            return Ok(None);
        }
        let x = self.b[split].inputs[0];
        let ([n, c, h, w], [_, _, _, down, _, across]) = (self.b.shape(x), self.b.shape(grown))
        else {
            return Ok(None);
        };
        let spread = |down: &Size, across: &Size| [n, c, h, down, w, across].map(Size::clone);
        let fits = self.b.shape(split) == spread(&Size::ONE, &Size::ONE)
            && self.b.shape(grown) == spread(down, across)
            && shape == [n.clone(), c.clone(), h * down, w * across];
        let (Some(down), Some(across), true) = (down.as_const(), across.as_const(), fits) else {
            return Ok(None);
        };
        let scales =
            self.n.constant(&Tensor::new(&[4], vec![1.0, 1.0, down as f32, across as f32])?);
        let attributes = [
            ("coordinate_transformation_mode", Attribute::Text("asymmetric")),
            ("nearest_mode", Attribute::Text("floor")),
        ];
        Ok(Some(self.n.op_with("Resize", &[self.full(x), Id::ABSENT, scales], &attributes)))
    }

    /// Linear interpolation along both axes of an image.
    fn bilinear(&mut self, value: Value) -> Result<Option<Id>> {
        let source = |value: Value, axis: usize| {
            let [samples, _] = self.binary_of(self.binary_of(value, Add)?[0], Mul)?;
            let Op::Gather(lookups) = &self.b[samples].op else { return None };
            (lookups.len() == 4 && lookups[axis] == Lookup::Indexed)
                .then(|| self.b[samples].inputs[0])
        };
        let (x, ty) = (source(value, 2).and_then(|wide| source(wide, 3)), self.b[value].ty.clone());
        let Some(x) = x.filter(|_| ty.dtype == DType::F32 && ty.rank() == 4) else {
            return Ok(None);
        };
        for (mapping, name) in MAPPINGS {
            let method = Method {
                mode: Mode::Linear,
                mapping,
                rounding: Rounding::Down,
                cubic: 0.0,
                exclude_outside: false,
                antialias: false,
                extrapolation: 0.0,
            };
            // A scale may have been given, or worked out from the sizes.
            for is_given in [false, true] {
                let stretches = [2, 3].map(|axis| {
                    let stretch = Stretch::to_size(&self.b, x, axis, ty.shape[axis].clone());
                    match stretch.to.exact_div(&stretch.from).filter(|_| is_given) {
                        Some(factor) => Stretch { scale: (factor, Size::ONE), ..stretch },
                        None => stretch,
                    }
                });
                if self.is_spelled(value, |b| method.apply(b, x, stretches.into())) {
                    let attributes = [
                        ("mode", Attribute::Text("linear")),
                        ("coordinate_transformation_mode", Attribute::Text(name)),
                    ];
                    let operands = [self.full(x), Id::ABSENT, Id::ABSENT, self.sizes(&ty.shape)?];
                    return Ok(Some(self.n.op_with("Resize", &operands, &attributes)));
                }
            }
        }
        Ok(None)
    }
}
