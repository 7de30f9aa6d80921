//! Fitting the declared inputs to a call.
//!
//! ONNX Runtime holds a call to less than a model declares. It lets sizes with one name differ, and
//! takes any shape for a scalar. Such a call gets a graph whose inputs have symbols of their own.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::{Given, Key, Scope};
use tenfuse_ir::{Atom, Port, Size, Tensor};

use crate::inputs::{Input, any_shape};

/// The value of each symbol.
pub(crate) type Sizes = FxHashMap<Arc<str>, i64>;

pub(crate) fn evaluate(size: &Size, sizes: &Sizes) -> Option<i64> {
    size.evaluate(&|atom| match atom {
        Atom::Symbol(symbol) => sizes.get(symbol).copied(),
        _ => None,
    })
}

impl Input {
    /// What a graph needs to know of it, and `given` does not tell.
    pub fn open_key(&self, given: &Given<'_>) -> Option<Key> {
        let name = self.port.name.clone();
        match given.tensor(&name) {
            Some(_) => None,
            None if self.is_absent(given) => None,
            None if self.port.ty == any_shape(self.port.ty.dtype) => Some(Key::Rank(name)),
            None => self.may_be_absent().then_some(Key::Presence(name)),
        }
    }

    pub fn may_be_absent(&self) -> bool {
        self.is_optional && self.default.is_none()
    }

    fn is_absent(&self, given: &Given<'_>) -> bool {
        self.may_be_absent()
            && given.scope != Scope::Partial
            && given.tensor(&self.port.name).is_none()
    }
}

/// The given inputs, and in a call the defaults of the others.
pub(crate) fn with_defaults<'a>(inputs: &'a [Input], given: &Given<'a>) -> Given<'a> {
    let defaults = inputs.iter().filter(|_| given.scope != Scope::Partial);
    let defaults = defaults.filter_map(|x| Some((x.port.name.as_str(), x.default.as_ref()?)));
    // A search finds the first tensor with a name.
    Given { tensors: given.tensors.iter().copied().chain(defaults).collect(), scope: given.scope }
}

/// The ports of a graph that takes these inputs. One that is wrong in its type, its rank or a fixed
/// size keeps its declaration, which then refuses it.
pub(crate) fn ports(inputs: &[Input], given: &Given<'_>) -> Vec<Port> {
    let declared = || inputs.iter().flat_map(|input| &input.port.ty.shape);
    let mut invented = FxHashSet::default();
    let mut own_symbol = |input: &str, axis: usize| {
        let mut name = format!("{input}_{axis}");
        while declared().any(|size| size.as_symbol().is_some_and(|own| **own == name))
            || !invented.insert(name.clone())
        {
            name.push('_');
        }
        Size::symbol(&name)
    };
    let present = Vec::from_iter(inputs.iter().filter(|input| !input.is_absent(given)));
    let mut ports = Vec::from_iter(present.iter().map(|input| input.port.clone()));
    let sizes = given.sizes(&ports);
    for (input, Port { name, ty, .. }) in present.iter().zip(&mut ports) {
        let Some(shape) = given.tensor(name).map(Tensor::shape) else { continue };
        if input.is_loose {
            if ty.static_shape().is_none_or(|own| own[..] != *shape) {
                // A scalar that comes in a vector is still known to be one number.
                let is_one = ty.rank() == 0 && shape.iter().all(|&size| size == 1);
                let size = |axis| if is_one { Size::ONE } else { own_symbol(name, axis) };
                ty.shape = (0..shape.len()).map(size).collect();
            }
        } else if ty.rank() == shape.len() {
            for (axis, (size, &value)) in ty.shape.iter_mut().zip(shape).enumerate() {
                let differs = evaluate(size, &sizes).is_some_and(|own| own != value as i64);
                if differs && size.as_const().is_none() {
                    *size = own_symbol(name, axis);
                }
            }
        }
    }
    // An expression may name a size that only an absent input has.
    let bound = ports.iter().flat_map(|port| &port.ty.shape).filter_map(Size::as_symbol);
    let bound: FxHashSet<Arc<str>> = bound.cloned().collect();
    for Port { name, ty, .. } in &mut ports {
        for (axis, size) in ty.shape.iter_mut().enumerate() {
            if size.any(&mut |atom| matches!(atom, Atom::Symbol(own) if !bound.contains(own))) {
                *size = own_symbol(name, axis);
            }
        }
    }
    ports
}

/// The ports with a symbol of its own for each variable size, and the first size that was tied to
/// another, if any was.
pub(crate) fn untied(ports: &[Port]) -> Option<(Vec<Port>, Size)> {
    let (mut ports, mut seen, mut tied) = (ports.to_vec(), FxHashSet::default(), None);
    let sizes = ports.iter_mut().flat_map(|port| &mut port.ty.shape);
    for (at, size) in sizes.filter(|size| size.as_const().is_none()).enumerate() {
        let old = std::mem::replace(size, Size::symbol(&format!("untied{at}")));
        if old.as_symbol().is_none_or(|symbol| !seen.insert(symbol.clone())) {
            tied.get_or_insert(old);
        }
    }
    Some((ports, tied?))
}

/// The ports, with this rank for each that declares none.
pub(crate) fn of_rank(ports: &[Port], rank: usize) -> Vec<Port> {
    let mut ports = ports.to_vec();
    for Port { name, ty, .. } in ports.iter_mut().filter(|x| x.ty == any_shape(x.ty.dtype)) {
        ty.shape = (0..rank).map(|axis| Size::symbol(&format!("{name}_{axis}"))).collect();
    }
    ports
}
