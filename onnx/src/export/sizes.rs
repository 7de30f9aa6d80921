//! Symbolic sizes, as arithmetic on the results of Shape. Each is an i64 vector of one element.

use tenfuse_ir::{Atom, DType, Result, Size, bail};

use super::net::{Attribute, Id};
use super::scope::{Scope, Want};

impl Scope<'_> {
    pub fn dimension(&self, x: Id, axis: usize) -> Id {
        let range = [("start", Attribute::int(axis)), ("end", Attribute::int(axis + 1))];
        self.n.node("Shape", &[x], &range, &[DType::I64])[0]
    }

    /// Several sizes as one vector.
    pub fn sizes(&self, sizes: &[Size]) -> Result<Id> {
        if let Some(constants) = sizes.iter().map(Size::as_const).collect::<Option<Vec<_>>>() {
            return Ok(self.n.ints(constants));
        }
        let parts: Vec<Id> = sizes.iter().map(|size| self.size(size)).collect::<Result<_>>()?;
        Ok(match parts[..] {
            [only] => only,
            _ => self.n.op_with("Concat", &parts, &[("axis", Attribute::Int(0))]),
        })
    }

    pub fn size(&self, size: &Size) -> Result<Id> {
        let mut terms = Vec::new();
        for term in size.terms() {
            let factors = term.factors.iter().map(|atom| self.atom(atom));
            let mut factors: Vec<Id> = factors.collect::<Result<_>>()?;
            factors.extend((term.coefficient != 1).then(|| self.n.ints([term.coefficient])));
            terms.extend(factors.into_iter().reduce(|a, b| self.n.op("Mul", &[a, b])));
        }
        terms.extend((size.offset() != 0).then(|| self.n.ints([size.offset()])));
        let sum = terms.into_iter().reduce(|a, b| self.n.op("Add", &[a, b]));
        Ok(sum.unwrap_or_else(|| self.n.ints([0])))
    }

    fn atom(&self, atom: &Atom) -> Result<Id> {
        let n = &self.n;
        let divisor = |size: &Size| match Size::ONE.at_most(size) {
            true => self.size(size),
            false => Ok(n.op("Max", &[self.size(size)?, n.ints([1])])),
        };
        Ok(match atom {
            Atom::Symbol(name) => self.want(Want::Symbol(name.clone()), DType::I64),
            Atom::Div(a, b) if a.is_nonnegative() => n.op("Div", &[self.size(a)?, divisor(b)?]),
            // Div rounds toward zero, but Mod takes the divisor's sign.
            Atom::Div(a, b) => {
                let (a, b) = (self.size(a)?, divisor(b)?);
                n.op("Div", &[n.op("Sub", &[a, n.op("Mod", &[a, b])]), b])
            }
            Atom::Mod(a, b) => n.op("Mod", &[self.size(a)?, divisor(b)?]),
            Atom::Min(a, b) => n.op("Min", &[self.size(a)?, self.size(b)?]),
            Atom::Max(a, b) => n.op("Max", &[self.size(a)?, self.size(b)?]),
            Atom::Broadcast(sizes) => {
                let sizes: Vec<Id> =
                    sizes.iter().map(|size| self.size(size)).collect::<Result<_>>()?;
                let first =
                    |later, own| n.op("Where", &[n.op("Equal", &[own, n.ints([1])]), later, own]);
                sizes.into_iter().rev().reduce(first).unwrap_or_else(|| n.ints([1]))
            }
            _ => bail!(Unsupported, "ONNX cannot express the size {}", Size::from(atom.clone())),
        })
    }

    pub fn iota(&self, len: &Size) -> Result<Id> {
        let len = self.n.op("Squeeze", &[self.size(len)?, self.n.ints([0])]);
        Ok(self.n.op("Range", &[self.n.number(len, 0.0), len, self.n.number(len, 1.0)]))
    }
}
