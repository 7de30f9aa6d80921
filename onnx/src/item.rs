//! The values of an ONNX graph. Sequences and optionals exist only here, as tuples of tensors.

use std::collections::BTreeSet;

use tenfuse_ir::{Builder, DType, Result, Scalar, Size, Value, bail, error};
use tenfuse_ops::minifloat::Minifloat;
use tenfuse_ops::ragged::{Element, Packed, Ranks};
use tenfuse_ops::zeros;

use crate::ranked::Ranked;

/// What a name in the model stands for.
#[derive(Clone)]
pub(crate) enum Item {
    Tensor(Value),
    /// Integers of four bits, each held in an i8 or a u8.
    Nibbles(Value),
    /// Floats of eight bits, each held exactly in an f16.
    Minifloats(Value, Minifloat),
    Ranked(Ranked),
    Sequence(Sequence),
    /// A rank-0 bool that tells whether there is a value, and the value unless there never is.
    Optional(Value, Option<Box<Item>>),
}

/// An element type that the graph lacks. Its tensors can be moved, cast and dequantised.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Narrow {
    Nibbles,
    Floats(Minifloat),
}

impl Narrow {
    /// The one with this number in `TensorProto.DataType`.
    pub fn of(code: i64) -> Option<Self> {
        Some(match code {
            17 => Self::Floats(Minifloat::E4M3FN),
            18 => Self::Floats(Minifloat::E4M3FNUZ),
            19 => Self::Floats(Minifloat::E5M2),
            20 => Self::Floats(Minifloat::E5M2FNUZ),
            21 | 22 => Self::Nibbles,
            _ => return None,
        })
    }
}

#[derive(Clone)]
pub(crate) enum Sequence {
    /// Its length is known, so each element is a value of its own and costs nothing.
    Listed(DType, Vec<Value>),
    Packed(Packed),
}

/// What must stay the same about an item that crosses a branch or goes round a loop.
#[derive(Clone, PartialEq)]
pub(crate) enum Form {
    Tensor(DType, usize),
    /// The form of the tensor that holds narrow elements.
    Narrow(Box<Form>, Narrow),
    /// Two or more ranks, in ascending order.
    Ranked(DType, Vec<usize>),
    Sequence(DType, Ranks),
    Optional(Option<Box<Form>>),
}

pub(crate) fn truth(b: &mut Builder, holds: bool) -> Value {
    b.scalar(Scalar::from_int(DType::Bool, holds.into()))
}

impl Sequence {
    pub fn dtype(&self, b: &Builder) -> DType {
        match self {
            Self::Listed(dtype, _) => *dtype,
            Self::Packed(packed) => b.dtype(packed.data),
        }
    }

    pub fn len(&self, b: &Builder) -> Size {
        match self {
            Self::Listed(_, values) => values.len().into(),
            Self::Packed(packed) => b.shape(packed.counts)[0].clone(),
        }
    }

    fn ranks(&self, b: &Builder) -> Ranks {
        match self {
            Self::Listed(_, values) => Ranks::of(b, values),
            Self::Packed(packed) => packed.ranks,
        }
    }

    pub fn packed(&self, b: &mut Builder) -> Result<Packed> {
        match self {
            Self::Listed(dtype, values) => Packed::of(b, *dtype, values),
            Self::Packed(packed) => Ok(*packed),
        }
    }
}

impl From<Element> for Item {
    fn from(element: Element) -> Self {
        match element {
            Element::Plain(value) => Self::Tensor(value),
            Element::Choice(rank, choices) => Self::Ranked(Ranked { rank, choices }),
        }
    }
}

impl Item {
    /// A tensor, or what it holds if its elements are of a narrow type.
    pub fn holding(value: Value, narrow: Option<Narrow>) -> Self {
        match narrow {
            Some(Narrow::Nibbles) => Self::Nibbles(value),
            Some(Narrow::Floats(format)) => Self::Minifloats(value, format),
            None => Self::Tensor(value),
        }
    }

    /// The inverse of [`Item::holding`], for a narrow type.
    pub fn narrow(&self) -> Option<(Value, Narrow)> {
        match *self {
            Self::Nibbles(value) => Some((value, Narrow::Nibbles)),
            Self::Minifloats(value, format) => Some((value, Narrow::Floats(format))),
            _ => None,
        }
    }

    pub fn tensor(&self) -> Result<Value> {
        match self {
            Self::Tensor(value) => Ok(*value),
            Self::Nibbles(_) => {
                bail!(Unsupported, "4-bit elements can only be moved, cast or dequantised")
            }
            Self::Minifloats(..) => {
                bail!(Unsupported, "8-bit floats can only be moved, cast or dequantised")
            }
            Self::Ranked(_) => bail!(Unsupported, "a rank cannot depend on data here"),
            _ => bail!(Unsupported, "a sequence or an optional stands where a tensor is needed"),
        }
    }

    /// Replaces each of its tensors.
    pub fn map(&self, with: &mut dyn FnMut(Value) -> Result<Value>) -> Result<Self> {
        Ok(match self {
            Self::Tensor(value) => Self::Tensor(with(*value)?),
            Self::Nibbles(value) => Self::Nibbles(with(*value)?),
            Self::Minifloats(value, format) => Self::Minifloats(with(*value)?, *format),
            Self::Ranked(Ranked { rank, choices }) => Self::Ranked(Ranked {
                rank: with(*rank)?,
                choices: choices.iter().map(|&value| with(value)).collect::<Result<_>>()?,
            }),
            Self::Sequence(Sequence::Listed(dtype, values)) => {
                let values = values.iter().map(|&value| with(value)).collect::<Result<_>>()?;
                Self::Sequence(Sequence::Listed(*dtype, values))
            }
            &Self::Sequence(Sequence::Packed(Packed { data, shapes, counts, ranks })) => {
                let packed = Packed {
                    data: with(data)?,
                    shapes: with(shapes)?,
                    counts: with(counts)?,
                    ranks,
                };
                Self::Sequence(Sequence::Packed(packed))
            }
            Self::Optional(present, inner) => Self::Optional(
                with(*present)?,
                inner.as_ref().map(|x| x.map(with)).transpose()?.map(Box::new),
            ),
        })
    }

    pub fn form(&self, b: &Builder) -> Result<Form> {
        Ok(match self {
            Self::Tensor(value) => Form::Tensor(b.dtype(*value), b[*value].ty.rank()),
            &Self::Nibbles(value) => {
                Form::Narrow(Self::Tensor(value).form(b)?.into(), Narrow::Nibbles)
            }
            &Self::Minifloats(value, format) => {
                Form::Narrow(Self::Tensor(value).form(b)?.into(), Narrow::Floats(format))
            }
            Self::Ranked(ranked) => Form::Ranked(b.dtype(ranked.choices[0]), ranked.ranks(b)),
            Self::Sequence(sequence) => Form::Sequence(sequence.dtype(b), sequence.ranks(b)),
            Self::Optional(_, inner) => {
                Form::Optional(inner.as_ref().map(|x| x.form(b)).transpose()?.map(Box::new))
            }
        })
    }
}

impl Form {
    /// The form that can stand for both.
    pub fn join(&self, other: &Self) -> Result<Self> {
        let inner = |form: &Self| match form {
            Self::Optional(inner) => inner.clone(),
            _ => Some(Box::new(form.clone())),
        };
        Ok(match (self, other) {
            _ if self == other => self.clone(),
            (Self::Sequence(a, x), Self::Sequence(b, y)) if a == b => Self::Sequence(*a, x.or(*y)),
            (Self::Optional(_), _) | (_, Self::Optional(_)) => {
                Self::Optional(match (inner(self), inner(other)) {
                    (Some(a), Some(b)) => Some(Box::new(a.join(&b)?)),
                    (a, b) => a.or(b),
                })
            }
            (Self::Narrow(..), _) | (_, Self::Narrow(..)) => bail!(
                Unsupported,
                "the type or the rank of narrow elements depends on control flow"
            ),
            _ => {
                let both = self.ranks().zip(other.ranks()).filter(|((a, _), (b, _))| a == b);
                let Some(((dtype, ours), (_, theirs))) = both else {
                    bail!(Model, "a value's type depends on control flow")
                };
                let ranks = BTreeSet::from_iter(ours.iter().chain(theirs).copied());
                Self::Ranked(dtype, ranks.into_iter().collect())
            }
        })
    }

    /// The type and the possible ranks of a tensor.
    pub fn ranks(&self) -> Option<(DType, &[usize])> {
        match self {
            Self::Tensor(dtype, rank) => Some((*dtype, std::slice::from_ref(rank))),
            Self::Ranked(dtype, ranks) => Some((*dtype, ranks)),
            Self::Narrow(held, _) => held.ranks(),
            Self::Sequence(..) | Self::Optional(_) => None,
        }
    }

    /// Adds the tensors that stand for an item in this form, or for an absent one.
    pub fn flatten(
        &self,
        b: &mut Builder,
        item: Option<&Item>,
        into: &mut Vec<Value>,
    ) -> Result<()> {
        match (self, item) {
            (Self::Tensor(dtype, rank), None) => {
                into.push(zeros(b, *dtype, &vec![Size::ONE; *rank])?)
            }
            (Self::Tensor(..), Some(item)) => into.push(item.tensor()?),
            (Self::Narrow(held, _), item) => {
                let item = item.and_then(Item::narrow).map(|(value, _)| Item::Tensor(value));
                held.flatten(b, item.as_ref(), into)?;
            }
            (Self::Ranked(dtype, ranks), item) => {
                let Ranked { rank, choices } = match item {
                    Some(Item::Ranked(ranked)) => ranked.clone(),
                    Some(item) => Ranked::of(b, item.tensor()?),
                    None => {
                        let absent = zeros(b, *dtype, &vec![Size::ONE; ranks[0]])?;
                        Ranked::of(b, absent)
                    }
                };
                into.push(rank);
                for &rank in ranks {
                    let own = choices.iter().find(|&&value| b[value].ty.rank() == rank);
                    let own = own.copied().map(Item::Tensor);
                    Self::Tensor(*dtype, rank).flatten(b, own.as_ref(), into)?;
                }
            }
            (Self::Sequence(dtype, ranks), item) => {
                let packed = match item {
                    Some(Item::Sequence(sequence)) => sequence.packed(b)?,
                    _ => Sequence::Listed(*dtype, Vec::new()).packed(b)?,
                };
                let packed = packed.widened(b, *ranks)?;
                into.extend([packed.data, packed.shapes, packed.counts]);
            }
            (Self::Optional(form), item) => {
                let (present, inner) = match item {
                    Some(Item::Optional(present, inner)) => (*present, inner.as_deref()),
                    _ => (truth(b, item.is_some()), item),
                };
                into.push(present);
                form.iter().try_for_each(|form| form.flatten(b, inner, into))?;
            }
        }
        Ok(())
    }

    /// The inverse of [`Form::flatten`].
    pub fn assemble(&self, values: &mut dyn Iterator<Item = Value>) -> Result<Item> {
        let mut next = || values.next().ok_or_else(|| error!(Internal, "a tuple is too short"));
        Ok(match self {
            Self::Tensor(..) => Item::Tensor(next()?),
            Self::Narrow(_, narrow) => Item::holding(next()?, Some(*narrow)),
            Self::Ranked(_, ranks) => Item::Ranked(Ranked {
                rank: next()?,
                choices: ranks.iter().map(|_| next()).collect::<Result<_>>()?,
            }),
            &Self::Sequence(_, ranks) => Item::Sequence(Sequence::Packed(Packed {
                data: next()?,
                shapes: next()?,
                counts: next()?,
                ranks,
            })),
            Self::Optional(form) => Item::Optional(
                next()?,
                form.as_ref().map(|f| f.assemble(values)).transpose()?.map(Box::new),
            ),
        })
    }
}
