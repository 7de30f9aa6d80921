//! Optimisers, with PyTorch's formulas and defaults.

use tenfuse_ir::formula::{Term, formula};
use tenfuse_ir::{Builder, DType, Op, Result, UnaryOp, Value, ensure};

pub use super::schedule::Schedule;

/// Stochastic gradient descent.
#[derive(Clone, Debug)]
pub struct Sgd {
    learning_rate: f64,
    momentum: f64,
    nesterov: bool,
    weight_decay: f64,
}

impl Sgd {
    /// Without momentum or weight decay.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, momentum: 0.0, nesterov: false, weight_decay: 0.0 }
    }

    /// Sets how much of the last step's direction each step keeps.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Uses Nesterov's form of momentum.
    #[must_use]
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// Adds this multiple of each parameter to its gradient.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

/// Adam, and AdamW.
#[derive(Clone, Debug)]
pub struct Adam {
    learning_rate: f64,
    betas: [f64; 2],
    epsilon: f64,
    weight_decay: f64,
    decoupled: bool,
}

impl Adam {
    /// Adam, with betas of 0.9 and 0.999, an epsilon of 1e-8 and no weight decay. Any decay is
    /// added to the gradient.
    pub fn new(learning_rate: f64) -> Self {
        Self {
            learning_rate,
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            weight_decay: 0.0,
            decoupled: false,
        }
    }

    /// AdamW, whose weight decay, 0.01 by default, shrinks the parameters directly.
    pub fn adamw(learning_rate: f64) -> Self {
        Self { weight_decay: 0.01, decoupled: true, ..Self::new(learning_rate) }
    }

    /// Sets how much the running means of the gradient and of its square keep at each step.
    #[must_use]
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// Sets what is added to the denominator.
    #[must_use]
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets the weight decay.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

/// Parameters with a learning rate or a weight decay of their own.
#[derive(Clone, Debug)]
pub struct Group {
    pub(super) parameters: Vec<String>,
    learning_rate: Option<f64>,
    weight_decay: Option<f64>,
}

impl Group {
    /// The parameters that fit these patterns, with the optimiser's settings.
    pub fn new(parameters: &[impl AsRef<str>]) -> Self {
        let parameters = parameters.iter().map(|name| name.as_ref().into()).collect();
        Self { parameters, learning_rate: None, weight_decay: None }
    }

    /// Sets their learning rate.
    #[must_use]
    pub fn learning_rate(self, rate: f64) -> Self {
        Self { learning_rate: Some(rate), ..self }
    }

    /// Sets their weight decay.
    #[must_use]
    pub fn weight_decay(self, decay: f64) -> Self {
        Self { weight_decay: Some(decay), ..self }
    }
}

/// Any of the optimisers.
#[derive(Clone, Debug)]
pub struct Optimizer(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Sgd(Sgd),
    Adam(Adam),
}

impl From<Sgd> for Optimizer {
    fn from(sgd: Sgd) -> Self {
        Self(Kind::Sgd(sgd))
    }
}

impl From<Adam> for Optimizer {
    fn from(adam: Adam) -> Self {
        Self(Kind::Adam(adam))
    }
}

/// How many numbers a step's formula takes that are the same for every element.
pub(super) const FACTORS: usize = 3;

pub(super) fn check_amount(name: &str, value: f64) -> Result<()> {
    let valid = value.is_finite() && value >= 0.0;
    ensure!(valid, Input, "the {name} must be finite and not negative, but is {value}");
    Ok(())
}

/// The bounds that keep what decays from becoming subnormal, which CPUs are many times slower on.
/// They lie above the subnormal numbers by enough that a step's products are normal too.
#[derive(Clone, Copy)]
struct Floors {
    /// A direction of descent below this is 0: 2^-100 in f32.
    direction: f64,
    /// A gradient is raised to this before it is squared: 2^-56 in f32. Making the second moment 0
    /// instead would divide by zero if epsilon is 0.
    root: f64,
}

impl Floors {
    fn of(dtype: DType) -> Self {
        let normal = if dtype == DType::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
        Self { direction: normal * f64::from(1 << 26), root: normal.sqrt() * f64::from(1 << 7) }
    }

    fn flush(self, direction: Term<'_>) -> Term<'_> {
        direction.unless(direction.map(UnaryOp::Abs).below(self.direction), 0.0)
    }
}

impl Optimizer {
    pub(super) fn check(&self) -> Result<()> {
        check_amount("learning rate", self.learning_rate())?;
        match self.0 {
            Kind::Sgd(Sgd { momentum, nesterov, weight_decay, .. }) => {
                check_amount("momentum", momentum)?;
                ensure!(!nesterov || momentum > 0.0, Input, "Nesterov's method needs a momentum");
                check_amount("weight decay", weight_decay)
            }
            Kind::Adam(Adam { betas, epsilon, weight_decay, .. }) => {
                let valid = betas.iter().all(|beta| (0.0..1.0).contains(beta));
                ensure!(valid, Input, "the betas must be from 0 to below 1, but are {betas:?}");
                check_amount("epsilon", epsilon)?;
                check_amount("weight decay", weight_decay)
            }
        }
    }

    /// The same optimiser with a group's settings.
    pub(super) fn within(&self, group: &Group) -> Self {
        let mut own = self.clone();
        let (Kind::Sgd(Sgd { learning_rate, weight_decay, .. })
        | Kind::Adam(Adam { learning_rate, weight_decay, .. })) = &mut own.0;
        *learning_rate = group.learning_rate.unwrap_or(*learning_rate);
        *weight_decay = group.weight_decay.unwrap_or(*weight_decay);
        own
    }

    pub(super) fn learning_rate(&self) -> f64 {
        match &self.0 {
            Kind::Sgd(sgd) => sgd.learning_rate,
            Kind::Adam(adam) => adam.learning_rate,
        }
    }

    /// The names of the tensors that it keeps for each parameter. They start as zeros.
    pub(super) fn slots(&self) -> &'static [&'static str] {
        match &self.0 {
            Kind::Sgd(sgd) if sgd.momentum == 0.0 => &[],
            Kind::Sgd(_) => &["momentum_buffer"],
            Kind::Adam(_) => &["exp_avg", "exp_avg_sq"],
        }
    }

    /// What changes from update to update, given how many have been `made`. All are f64.
    pub(super) fn factors(
        &self,
        b: &mut Builder,
        made: Value,
        rate: Value,
    ) -> Result<[Value; FACTORS]> {
        let one = b.number(rate, 1.0);
        let mut factors = [rate, one, one];
        if let Kind::Adam(adam) = &self.0 {
            let [first, second] = adam
                .betas
                .map(|beta| formula(b, [made], |[made]| 1.0 - made.like(beta).pow(made + 1.0)));
            let decay = if adam.decoupled { adam.weight_decay } else { 0.0 };
            factors = [
                formula(b, [rate, first?], |[rate, first]| rate / first)?,
                formula(b, [second?], |[second]| 1.0 / second.map(UnaryOp::Sqrt))?,
                formula(b, [rate], |[rate]| 1.0 - rate * decay)?,
            ];
        }
        // They are computed once, and not in the kernel of each parameter.
        for factor in &mut factors {
            *factor = b.add(Op::Recall, &[*factor])?;
        }
        Ok(factors)
    }

    /// Adds a step, and gives the new parameter. It replaces the values of the slots.
    pub(super) fn update(
        &self,
        b: &mut Builder,
        [p, mut g]: [Value; 2],
        slots: &mut [Value],
        factors: [Value; FACTORS],
    ) -> Result<Value> {
        let [rate, unbias, kept] = factors.map(|factor| b.cast(factor, b.dtype(p)));
        let (rate, unbias, kept) = (rate?, unbias?, kept?);
        let floors = Floors::of(b.dtype(p));
        let added_decay = match &self.0 {
            Kind::Sgd(sgd) => sgd.weight_decay,
            Kind::Adam(adam) if adam.decoupled => 0.0,
            Kind::Adam(adam) => adam.weight_decay,
        };
        if added_decay != 0.0 {
            g = formula(b, [g, p], |[g, p]| floors.flush(g + p * added_decay))?;
        }
        match self.0 {
            Kind::Sgd(Sgd { momentum, nesterov, .. }) => {
                if let [velocity] = slots {
                    *velocity =
                        formula(b, [*velocity, g], |[v, g]| floors.flush(v * momentum + g))?;
                    g = formula(b, [*velocity, g], |[v, g]| match nesterov {
                        true => g + v * momentum,
                        false => v,
                    })?;
                }
                formula(b, [p, g, rate], |[p, g, rate]| p - g * rate)
            }
            Kind::Adam(Adam { betas: [first, second], epsilon, .. }) => {
                slots[0] =
                    formula(b, [slots[0], g], |[m, g]| floors.flush(m + (g - m) * (1.0 - first)))?;
                slots[1] = formula(b, [slots[1], g], |[v, g]| {
                    let g = g.map(UnaryOp::Abs).max(floors.root);
                    v * second + g * g * (1.0 - second)
                })?;
                let operands = [p, slots[0], slots[1], rate, unbias, kept];
                formula(b, operands, |[p, m, v, rate, unbias, kept]| {
                    p * kept - m * rate / (v.map(UnaryOp::Sqrt) * unbias + epsilon)
                })
            }
        }
    }
}
