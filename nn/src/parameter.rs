//! Parameters, and their seeded initial values.

use std::cell::Cell;
use std::f64::consts::TAU;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tenfuse_ir::{DType, Result, Scalar, SplitMix, Tensor, TensorType};

thread_local! {
    /// Each new parameter takes its seed from here.
    static SEEDS: Cell<SplitMix> = const { Cell::new(SplitMix(0)) };
}

/// Restarts the initial values of the parameters that this thread makes. A thread starts at seed 0.
pub fn manual_seed(seed: u64) {
    SEEDS.set(SplitMix(seed));
}

/// Uniform between 0 and 1, which are both excluded.
fn inside_unit(random: &mut SplitMix) -> f64 {
    ((random.bits() >> 12) as f64 + 0.5) / (1u64 << 52) as f64
}

/// The distribution of a parameter's initial elements.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// This value throughout.
    Constant(f64),
    /// Uniform between minus and plus this bound.
    Uniform(f64),
    /// Normal about 0, with this standard deviation.
    Normal(f64),
}

impl Init {
    /// An f32 tensor that depends on nothing but the seed.
    #[doc(hidden)]
    pub fn tensor(self, shape: &[usize], seed: u64) -> Result<Tensor> {
        let (count, mut random) = (Tensor::bytes_needed(DType::U8, shape)?, SplitMix(seed));
        let elements = (0..count).map(|_| Scalar::from_f64(DType::F32, self.draw(&mut random)));
        Tensor::from_scalars(DType::F32, shape, elements)
    }

    fn draw(self, random: &mut SplitMix) -> f64 {
        match self {
            Self::Constant(value) => value,
            Self::Uniform(bound) => (2.0 * inside_unit(random) - 1.0) * bound,
            Self::Normal(deviation) => {
                (-2.0 * inside_unit(random).ln()).sqrt()
                    * (TAU * inside_unit(random)).cos()
                    * deviation
            }
        }
    }
}

/// What a [`Parameter`] is to its module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// A parameter that training changes.
    Trainable,
    /// A parameter that training leaves alone.
    Frozen,
    /// State that is saved but has no gradient, such as a running mean.
    Buffer,
    /// A buffer that is neither saved nor loaded.
    Transient,
}

enum Data {
    /// Elements are drawn on first use, since most are replaced by a checkpoint before that.
    Undrawn {
        shape: Vec<usize>,
        init: Init,
        random: SplitMix,
        casts: Vec<DType>,
    },
    Ready(Tensor),
}

/// A tensor that belongs to a module, and becomes a named weight of each graph that uses it.
///
/// A clone is the same parameter, which is how two modules tie their weights. Equality is identity.
#[derive(Clone)]
pub struct Parameter(Arc<Mutex<(Data, Role)>>);

impl Parameter {
    /// A trainable parameter with this value.
    pub fn new(tensor: Tensor) -> Self {
        Self(Arc::new(Mutex::new((Data::Ready(tensor), Role::Trainable))))
    }

    /// A trainable f32 parameter, whose elements follow from [`manual_seed`] and from how many
    /// parameters were initialised since.
    pub fn initialized(shape: &[usize], init: Init) -> Self {
        let mut seeds = SEEDS.get();
        let random = SplitMix(seeds.bits());
        SEEDS.set(seeds);
        let data = Data::Undrawn { shape: shape.into(), init, random, casts: Vec::new() };
        Self(Arc::new(Mutex::new((data, Role::Trainable))))
    }

    fn lock(&self) -> MutexGuard<'_, (Data, Role)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What it is to its module.
    pub fn role(&self) -> Role {
        self.lock().1
    }

    /// Changes what it is to its module.
    pub fn set_role(&self, role: Role) {
        self.lock().1 = role;
    }

    /// Its element type and shape.
    pub fn ty(&self) -> TensorType {
        match &self.lock().0 {
            Data::Undrawn { shape, casts, .. } => {
                TensorType::new(*casts.last().unwrap_or(&DType::F32), shape.iter().copied())
            }
            Data::Ready(tensor) => tensor.ty(),
        }
    }

    /// Its value. This fails only for lack of memory.
    pub fn tensor(&self) -> Result<Tensor> {
        let data = &mut self.lock().0;
        let tensor = match data {
            Data::Ready(tensor) => return Ok(tensor.clone()),
            Data::Undrawn { shape, init, random, casts } => {
                let drawn = init.tensor(shape, random.0)?;
                casts.iter().try_fold(drawn, |tensor, &dtype| converted(&tensor, dtype))?
            }
        };
        *data = Data::Ready(tensor.clone());
        Ok(tensor)
    }

    /// Replaces its value. Graphs that were traced earlier keep the old one.
    pub fn set(&self, tensor: Tensor) {
        self.lock().0 = Data::Ready(tensor);
    }

    pub(crate) fn convert(&self, dtype: DType) -> Result<()> {
        match &mut self.lock().0 {
            Data::Undrawn { casts, .. } => casts.push(dtype),
            Data::Ready(tensor) => *tensor = converted(tensor, dtype)?,
        }
        Ok(())
    }
}

pub(crate) fn converted(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() == dtype {
        return Ok(tensor.clone());
    }
    Tensor::from_scalars(dtype, tensor.shape(), tensor.scalars())
}

impl PartialEq for Parameter {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Parameter {}

impl Hash for Parameter {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Parameter({})", self.ty())
    }
}
