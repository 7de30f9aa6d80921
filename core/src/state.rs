//! Sequences of calls that carry values from each to the next.

use std::cell::OnceCell;
use std::fmt;

use rustc_hash::FxHashSet;
use tenfuse_ir::{ErrorKind, Result, RunOptions, Tensor, bail, ensure, error};
use tenfuse_runtime::{Carried, Request};

use crate::{DeviceOptions, DeviceTensor, Module, Outputs, Profile, ProfileOptions};

/// A module with outputs that feed the next call's inputs, made by [`Module::carry`].
///
/// The first call gives the carried inputs. Later calls leave them out, or give one to start it
/// afresh. An output that is its input with more joined on, as a key/value cache is, grows in
/// place. A call that fails leaves the state as it was.
pub struct State {
    /// Before the module, since device memory must go first.
    values: Values,
    /// The positions of each output and of the input that it feeds.
    pairs: Vec<(usize, usize)>,
    module: Module,
}

enum Values {
    Device(Carried),
    /// Values that are kept on the host, by input. This serves the interpreter, and a graph
    /// with variants, where each call may run another program.
    Host(Vec<Option<Tensor>>),
}

impl State {
    pub(crate) fn new(module: Module, pairs: Vec<(usize, usize)>) -> Result<Self> {
        let (mut sources, mut sinks) = (FxHashSet::default(), FxHashSet::default());
        for &(output, input) in &pairs {
            let (from, to) = (&module.outputs()[output], &module.inputs()[input]);
            let (source, sink) = (&from.name, &to.name);
            let repeated = !sources.insert(output) || !sinks.insert(input);
            ensure!(!repeated, Input, "output '{source}' or input '{sink}' is carried twice");
            // The outputs of a deferred graph are only declared. The next call checks the real ones.
            ensure!(
                Carried::fits(&from.ty, &to.ty) || module.is_deferred(),
                Input,
                "output '{source}' is {}, but input '{sink}' is {}",
                from.ty,
                to.ty
            );
        }
        Ok(Self { values: Values::new(&module, &pairs), pairs, module })
    }

    /// Runs the model, and returns the outputs that are not carried.
    pub fn run(&mut self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Outputs> {
        self.run_with(inputs, &RunOptions::new())
    }

    /// As [`State::run`], with a way to cancel the call or a limit on its memory.
    pub fn run_with(
        &mut self,
        inputs: &[(impl AsRef<str>, Tensor)],
        options: &RunOptions,
    ) -> Result<Outputs> {
        let call = |module: &Module, inputs: &[Option<&Tensor>], carried: Option<&mut Carried>| {
            Ok((module.call(Request { inputs, options, carried, trace: None })?, ()))
        };
        self.step(inputs, call).map(|(outputs, ())| outputs)
    }

    /// As [`Module::run_on_device`]. It always waits for its work.
    pub fn run_on_device(
        &mut self,
        inputs: &[(impl AsRef<str>, DeviceTensor)],
        options: &DeviceOptions,
    ) -> Result<Outputs<DeviceTensor>> {
        if let Values::Device(carried) = &mut self.values
            && let Some(outputs) = self.module.run_resident(inputs, options, Some(carried))?
        {
            return Ok(outputs);
        }
        self.module.clone().by_way_of_host(inputs, options, |x| self.run_with(x, &options.run))
    }

    /// As [`State::run`], and shows where the time went. There is no warm-up.
    pub fn profile(
        &mut self,
        inputs: &[(impl AsRef<str>, Tensor)],
        mut options: ProfileOptions<'_>,
    ) -> Result<(Outputs, Profile)> {
        self.step(inputs, |module, inputs, carried| {
            Profile::take(module, inputs, carried, &mut options)
        })
    }

    fn step<T>(
        &mut self,
        inputs: &[(impl AsRef<str>, Tensor)],
        mut call: impl FnMut(&Module, &[Option<&Tensor>], Option<&mut Carried>) -> Result<(Outputs, T)>,
    ) -> Result<(Outputs, T)> {
        let draw = OnceCell::new();
        let mut inputs = self.module.arrange(inputs, &draw, |input| self.values.holds(input))?;
        let (mut failure, mut downloaded) = (None, Vec::new());
        if let Values::Device(carried) = &mut self.values {
            match call(&self.module, &inputs, Some(carried)) {
                Err(error) if error.kind() == ErrorKind::Input => failure = Some(error),
                done => return done,
            }
            // A variant may serve the call, but it cannot share this module's memory.
            let has_variants = self.module.graph().source().is_some();
            let each = self.module.inputs().iter().enumerate().map(|(at, port)| {
                (has_variants && self.values.holds(at)).then(|| self.get(&port.name)).transpose()
            });
            downloaded = each.collect::<Result<_>>()?;
        }
        let mut held =
            if let Values::Host(held) = &self.values { held.clone() } else { downloaded };
        inputs.iter_mut().zip(&held).for_each(|(given, held)| *given = given.or(held.as_ref()));
        let run = |module: &Module, inputs: &[Option<&Tensor>]| call(module, inputs, None);
        let (mut outputs, more) = match failure {
            Some(_) => self.module.reroute(failure, &inputs, run)?,
            None => self.module.route(&inputs, run)?,
        };
        self.pairs.iter().for_each(|&(output, input)| held[input] = outputs.tensors[output].take());
        self.values = Values::Host(held);
        Ok((outputs, more))
    }

    /// A copy of what the next call would take for a carried input.
    pub fn get(&self, input: &str) -> Result<Tensor> {
        let position = self.module.input_position(input)?;
        let value = match (&self.values, self.module.machine()) {
            (Values::Device(carried), Some(machine)) => {
                // SAFETY: the values were made by this module's machine.
                unsafe { carried.download(machine, position) }?
            }
            (Values::Host(held), _) => held[position].clone(),
            (Values::Device(_), None) => None,
        };
        value.ok_or_else(|| error!(Input, "no value is being carried for input '{input}'"))
    }

    /// Gives carried inputs values, which must have their types. If it fails, nothing has changed.
    pub(crate) fn set(&mut self, values: &[(String, Tensor)]) -> Result<()> {
        let values = values.iter().map(|(name, x)| Ok((self.module.input_position(name)?, x)));
        let values: Vec<(usize, &Tensor)> = values.collect::<Result<_>>()?;
        match (&mut self.values, self.module.machine()) {
            (Values::Device(carried), Some(machine)) => {
                // SAFETY: the values are for this module's machine.
                unsafe { carried.upload(machine, &values) }?
            }
            (Values::Host(held), _) => {
                let copies: Vec<Tensor> =
                    values.iter().map(|(_, x)| x.copied()).collect::<Result<_>>()?;
                values.iter().zip(copies).for_each(|(&(input, _), x)| held[input] = Some(x));
            }
            (Values::Device(_), None) => {}
        }
        Ok(())
    }

    /// A state with copies of the carried values, which goes on independently of this one.
    pub fn fork(&self) -> Result<Self> {
        let mut fork = Self::new(self.module.clone(), self.pairs.clone())?;
        if let Values::Host(held) = &self.values {
            fork.values = Values::Host(held.clone());
            return Ok(fork);
        }
        for &(_, input) in self.pairs.iter().filter(|&&(_, input)| self.values.holds(input)) {
            let name = &self.module.inputs()[input].name;
            fork.set(&[(name.clone(), self.get(name)?)])?;
        }
        Ok(fork)
    }

    /// Keeps the first `length` positions of each carried value, along the axis on which it grows,
    /// as if the later tokens had never been given. A value that grows in place is not copied.
    ///
    /// It fails, and changes nothing, if a value is shorter than that or does not grow.
    pub fn truncate(&mut self, length: usize) -> Result<()> {
        if let Values::Device(carried) = &mut self.values
            && carried.truncate(length)
        {
            return Ok(());
        }
        let shortened = self.pairs.iter().map(|&(output, input)| {
            let (from, to) = (&self.module.outputs()[output], &self.module.inputs()[input]);
            let (name, value) = (&to.name, self.get(&to.name)?);
            let sizes = from.ty.shape.iter().zip(&to.ty.shape).zip(value.shape()).enumerate();
            let growing =
                sizes.filter(|(_, ((new, old), _))| new != old && old.as_const().is_none());
            let [(axis, (_, &own))] = Vec::from_iter(growing)[..] else {
                bail!(Input, "'{name}' cannot be truncated, since it does not grow along one axis");
            };
            ensure!(length <= own, Input, "'{name}' has {own} positions, not {length}");
            Ok((name.clone(), start_of(&value, axis, length)?))
        });
        let shortened: Vec<_> = shortened.collect::<Result<_>>()?;
        self.set(&shortened)
    }

    /// Says how long the growing values will get, so that they move once at most, and take no
    /// more room than that.
    #[cfg(feature = "generate")]
    pub(crate) fn expect(&mut self, length: usize) {
        if let Values::Device(carried) = &mut self.values {
            carried.expect(length);
        }
    }

    /// Forgets the carried values, so that the next call must give them again.
    pub fn reset(&mut self) {
        match &mut self.values {
            Values::Device(carried) => carried.clear(),
            Values::Host(_) => self.values = Values::new(&self.module, &self.pairs),
        }
    }
}

/// The first `length` positions along an axis.
fn start_of(value: &Tensor, axis: usize, length: usize) -> Result<Tensor> {
    let mut shape = value.shape().to_vec();
    let step = shape[axis + 1..].iter().product::<usize>() * value.dtype().bytes();
    let whole = std::mem::replace(&mut shape[axis], length) * step;
    Tensor::from_fill(value.dtype(), &shape, |bytes| {
        let runs = bytes.chunks_mut((length * step).max(1)).zip(value.bytes().chunks(whole.max(1)));
        runs.for_each(|(to, from)| to.copy_from_slice(&from[..to.len()]));
        Ok(())
    })
}

impl Values {
    fn new(module: &Module, pairs: &[(usize, usize)]) -> Self {
        match module.machine() {
            Some(machine) => Self::Device(Carried::new(machine, pairs)),
            None => Self::Host(vec![None; module.inputs().len()]),
        }
    }

    fn holds(&self, input: usize) -> bool {
        match self {
            Self::Device(carried) => carried.holds(input),
            Self::Host(held) => held[input].is_some(),
        }
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (inputs, outputs) = (self.module.inputs(), self.module.outputs());
        let named = self.pairs.iter().map(|&(from, to)| (&outputs[from].name, &inputs[to].name));
        f.write_str("State ")?;
        f.debug_map().entries(named).finish()
    }
}
