//! Values that the import cannot go on without.

use tenfuse_ir::graph::Key;
use tenfuse_ir::{Atom, Builder, Condition, Result, Scalar, Size, Tensor, Value};

use super::folder::{Folder, Want};
use super::ratio::{Known, whole};

impl Folder {
    /// A value's elements, if constants and the assumed keys give them. If not, it is wanted.
    pub fn demand(&mut self, b: &mut Builder, value: Value) -> Result<Option<Tensor>> {
        let ratios = match self.known(b, value)? {
            Some(Known::Constant(tensor)) => return Ok(Some(tensor)),
            Some(Known::Symbolic(ratios)) => ratios,
            None => {
                self.wants.push(Want::Value(value));
                return Ok(None);
            }
        };
        let (ty, mut elements) = (b[value].ty.clone(), Vec::new());
        for ratio in ratios.iter() {
            let element = self.demand_size(b, &whole(ratio)?)?;
            elements.push(element.map(|element| Scalar::from_int(ty.dtype, element.into())));
        }
        let known = elements.into_iter().collect::<Option<Vec<_>>>().zip(ty.static_shape());
        known.map(|(elements, shape)| Tensor::from_scalars(ty.dtype, &shape, elements)).transpose()
    }

    /// Whether the shapes of the model's inputs decide a size.
    pub fn follows_from_inputs(&self, size: &Size) -> bool {
        !size.any(&mut |atom| matches!(atom, Atom::Symbol(s) if !self.input_symbols.contains(s)))
    }

    /// As [`Folder::demand`], for a size.
    pub fn demand_size(&mut self, b: &mut Builder, size: &Size) -> Result<Option<i64>> {
        let key = Key::Size(size.clone());
        let assumed = self.assumed.iter().find(|(own, _)| *own == key);
        let assumed = assumed.and_then(|(_, value)| value.scalars().next()?.to_int());
        let known = size.as_const().or(assumed.map(|value| value as i64));
        match known {
            Some(value) => b.require(Condition::equal(size, value), "it was specialised")?,
            None => self.wants.push(Want::Size(size.clone())),
        }
        Ok(known)
    }
}
