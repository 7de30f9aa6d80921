//! Trees of parameters.

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::text::printable;
use tenfuse_ir::{DType, Graph, Result, Tensor, ensure, error, list};

use crate::names::join;
use crate::parameter::{Parameter, Role, converted};
use crate::state::with_trace;
use crate::trace::{IntoOutputs, Spec, trace};
use crate::var::Var;

/// A tree of parameters, named by their dotted paths. [`module!`](crate::module) implements it.
pub trait Module {
    /// Shows `visitor` each parameter and each module that this one holds directly.
    fn visit(&self, visitor: &mut Visitor);

    /// The parameters, without the buffers. One that is tied appears under its first name only.
    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        distinct(members(self), [Role::Trainable, Role::Frozen])
    }

    /// The buffers.
    fn named_buffers(&self) -> Vec<(String, Parameter)> {
        distinct(members(self), [Role::Buffer, Role::Transient])
    }

    /// The values to save, under each of their names.
    fn state_dict(&self) -> Result<Vec<(String, Tensor)>> {
        saved(members(self)).map(|(name, member)| Ok((name, member.tensor()?))).collect()
    }

    /// Gives the parameters and buffers these values, converted to their own element types.
    ///
    /// If any is missing, unexpected or misshapen, the error lists them all and nothing changes. A
    /// tied parameter needs only one of its names.
    fn load_state_dict(&self, state: &[(String, Tensor)]) -> Result<()> {
        load(members(self), state, true).map(drop)
    }

    /// As [`Module::load_state_dict`], but only reports the missing and the unexpected names.
    fn load_partial_state_dict(&self, state: &[(String, Tensor)]) -> Result<Unmatched> {
        load(members(self), state, false)
    }

    /// Converts the floating-point parameters and buffers.
    fn to(&self, dtype: DType) -> Result<()> {
        ensure!(dtype.is_float(), Input, "parameters must have a float type, not {dtype}");
        let members = members(self).into_iter().map(|(_, member)| member);
        members.filter(|x| x.ty().dtype.is_float()).try_for_each(|member| member.convert(dtype))
    }

    /// As [`trace`](crate::trace), with the weights named by their paths in this module.
    fn trace<const N: usize, T: IntoOutputs>(
        &self,
        inputs: [(&str, Spec); N],
        function: impl FnOnce([Var; N]) -> T,
    ) -> Result<Graph>
    where
        Self: Sized,
    {
        trace(inputs, |inputs| {
            let _running = enter("model", self);
            function(inputs)
        })
    }
}

/// A module that maps one tensor to another, and so fits in a [`Sequential`](crate::layers::Sequential).
pub trait Layer: Module {
    /// Applies it, within a trace.
    fn forward(&self, x: &Var) -> Var;
}

/// Collects the parameters of a [`Module`].
#[derive(Default)]
pub struct Visitor {
    path: String,
    members: Vec<(String, Parameter)>,
}

impl Visitor {
    /// Visits a parameter or a module. The name may have dots in it.
    pub fn child(&mut self, name: &str, child: &dyn Module) {
        let path = join(&self.path, name);
        let parent = std::mem::replace(&mut self.path, path);
        child.visit(self);
        self.path = parent;
    }
}

/// Implements [`Module`] for a struct, given the fields that hold parameters or modules:
/// `module!(Block { dense, norm as "output.LayerNorm" })`.
#[macro_export]
macro_rules! module {
    ($type:ident $(<const $constant:ident>)? { $($field:ident $(as $name:literal)?),* $(,)? }) => {
        impl $(<const $constant: usize>)? $crate::layers::Module for $type $(<$constant>)? {
            fn visit(&self, _visitor: &mut $crate::layers::Visitor) {
                $(_visitor.child([$($name,)? stringify!($field)][0], &self.$field);)*
            }
        }
    };
}

impl Module for Parameter {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.members.push((visitor.path.clone(), self.clone()));
    }
}

impl<M: Module> Module for Option<M> {
    fn visit(&self, visitor: &mut Visitor) {
        self.iter().for_each(|module| module.visit(visitor));
    }
}

impl<M: Module + ?Sized> Module for Box<M> {
    fn visit(&self, visitor: &mut Visitor) {
        M::visit(self, visitor);
    }
}

impl<M: Module> Module for Vec<M> {
    fn visit(&self, visitor: &mut Visitor) {
        self.iter().enumerate().for_each(|(at, module)| visitor.child(&at.to_string(), module));
    }
}

/// Every parameter and buffer, under each of its names.
pub fn members(module: &(impl Module + ?Sized)) -> Vec<(String, Parameter)> {
    let mut visitor = Visitor::default();
    module.visit(&mut visitor);
    visitor.members
}

#[expect(clippy::mutable_key_type, reason = "a parameter hashes by its identity")]
fn distinct(mut members: Vec<(String, Parameter)>, roles: [Role; 2]) -> Vec<(String, Parameter)> {
    let mut seen = FxHashSet::default();
    members.retain(|(_, member)| roles.contains(&member.role()) && seen.insert(member.clone()));
    members
}

fn saved(members: Vec<(String, Parameter)>) -> impl Iterator<Item = (String, Parameter)> {
    members.into_iter().filter(|(_, member)| member.role() != Role::Transient)
}

/// The names that a module and a state dict do not share.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unmatched {
    /// Those of the module, whose values stay as they were.
    pub missing: Vec<String>,
    /// Those of the state dict.
    pub unexpected: Vec<String>,
}

fn load(
    members: Vec<(String, Parameter)>,
    state: &[(String, Tensor)],
    strict: bool,
) -> Result<Unmatched> {
    let members: Vec<_> = saved(members).collect();
    let by_name: FxHashMap<_, _> = members.iter().map(|(name, member)| (name, member)).collect();
    let (mut found, mut unexpected) = (FxHashMap::default(), Vec::new());
    let (mut misshapen, mut conflicting) = (Vec::new(), Vec::new());
    for (name, tensor) in state {
        let Some(&member) = by_name.get(name) else {
            unexpected.push(name.clone());
            continue;
        };
        let (given, wanted) = (tensor.ty().shape, member.ty().shape);
        if given != wanted {
            misshapen.push(format!("{name} is {given:?} but must be {wanted:?}"));
        }
        if let Some((other, earlier)) = found.insert(member, (name, tensor))
            && earlier != tensor
        {
            conflicting.push(format!("{other} and {name}"));
        }
    }
    // Nothing reads a batch norm's count, and PyTorch too does without it.
    let needed = members.iter().filter(|(name, _)| !name.ends_with("num_batches_tracked"));
    let missing = needed.filter(|(_, member)| !found.contains_key(member));
    let missing: Vec<String> = missing.map(|(name, _)| name.clone()).collect();

    let faults = [
        ("missing", &missing, strict),
        ("unexpected", &unexpected, strict),
        ("misshapen", &misshapen, true),
        ("tied but different", &conflicting, true),
    ];
    let faults = faults.into_iter().filter(|(_, names, counts)| *counts && !names.is_empty());
    let lines = faults.map(|(kind, names, _)| format!("  {kind}: {}\n", printable(&list(names))));
    let lines: String = lines.collect();
    if !lines.is_empty() {
        return Err(error!(Input, "the state dict does not fit the module:").with_lines(&lines));
    }

    let values =
        found.iter().map(|(member, (_, x))| Ok((member, converted(x, member.ty().dtype)?)));
    values.collect::<Result<Vec<_>>>()?.into_iter().for_each(|(member, x)| member.set(x));
    Ok(Unmatched { missing, unexpected })
}

/// While this lives, new nodes are said to come from a module.
#[must_use]
pub struct Running(bool);

/// Tells the current trace of a module, so that weights are named by their paths in it, and nodes by
/// its own path for as long as the result is kept.
///
/// Of several modules that hold a parameter, the largest names it. If the names of two such modules
/// clash, each has its `label` put in front.
pub fn enter(label: &str, module: &dyn Module) -> Running {
    let members = members(module);
    let entered = with_trace(|trace| {
        trace.names.declare(label, &members);
        let path = trace.names.path(&members).or_else(|| trace.paths.last().cloned());
        trace.paths.push(path.unwrap_or_default());
        Ok(())
    });
    Running(entered.is_ok())
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.0 {
            with_trace(|trace| Ok(trace.paths.pop())).ok();
        }
    }
}
