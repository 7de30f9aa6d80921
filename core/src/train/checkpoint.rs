//! The files from which training resumes: safetensors, with a few integers beside the state.

use std::collections::BTreeMap;
use std::path::Path;

use tenfuse_ir::{DType, Result, Scalar, Tensor, ensure, error};

use crate::files;

/// Version 1 has no checksum.
const VERSION: u64 = 2;
/// The names of the format's version, the steps taken and the seed.
const FIELDS: [&str; 3] = ["tenfuse.checkpoint", "tenfuse.steps", "tenfuse.seed"];
/// The epochs that `fit` has finished, and the batches of the next. They are left out if both are 0.
const POSITION: [&str; 2] = ["tenfuse.epoch", "tenfuse.batch"];
const CHECKSUM: &str = "tenfuse.checksum";

pub(super) type Tensors = BTreeMap<String, Tensor>;

/// All that a run depends on, besides its model and its settings.
pub(super) struct Checkpoint {
    pub version: u64,
    pub steps: u64,
    pub seed: u64,
    pub position: [u64; 2],
    pub state: Tensors,
}

pub(super) fn check_name(path: &Path) -> Result<()> {
    let fits = files::extension(path) == "safetensors";
    ensure!(fits, Input, "{}: a checkpoint's name must end in .safetensors", path.display());
    Ok(())
}

fn integer(value: u64) -> Tensor {
    Scalar::from_bits(DType::U64, value).into()
}

fn field(tensors: &Tensors, name: &str) -> Result<u64> {
    let field = tensors.get(name).filter(|x| x.dtype() == DType::U64 && x.len() == 1);
    let field = field.and_then(|field| field.scalars().next()).map(Scalar::bits);
    field.ok_or_else(|| error!(Input, "not a checkpoint, or a damaged one: it has no {name}"))
}

/// It covers all that the header says of each tensor, as well as the elements. `docs/training.md`
/// specifies it.
fn checksum(tensors: &Tensors) -> u64 {
    let mut crc = crc32fast::Hasher::new();
    for (name, tensor) in tensors {
        let shape = tensor.shape().iter().flat_map(|&size| (size as u64).to_le_bytes());
        let shape: Vec<u8> = shape.collect();
        for part in [name.as_bytes(), tensor.dtype().name().as_bytes(), &shape, tensor.bytes()] {
            crc.update(&(part.len() as u64).to_le_bytes());
            crc.update(part);
        }
    }
    crc.finalize().into()
}

impl Checkpoint {
    pub fn new(steps: u64, seed: u64, position: [u64; 2], state: Tensors) -> Self {
        Self { version: VERSION, steps, seed, position, state }
    }

    pub fn write(self, path: &Path) -> Result<()> {
        check_name(path)?;
        let Self { version, steps, seed, position, state: mut tensors } = self;
        if let Some(name) =
            FIELDS.into_iter().chain(POSITION).chain([CHECKSUM]).find(|&x| tensors.contains_key(x))
        {
            return Err(error!(
                Input,
                "{}: a checkpoint reserves the name '{name}'",
                path.display()
            ));
        }
        tensors
            .extend(FIELDS.map(String::from).into_iter().zip([version, steps, seed].map(integer)));
        if position != [0; 2] {
            tensors.extend(POSITION.map(String::from).into_iter().zip(position.map(integer)));
        }
        let sum = integer(checksum(&tensors));
        tensors.insert(CHECKSUM.into(), sum);
        files::write_tensors(path, tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)))
    }

    pub fn read(path: &Path) -> Result<Self> {
        if files::extension(path) != "json" {
            check_name(path)?;
        }
        let tensors = files::read_tensors(path)?.into_iter().collect();
        Self::from_tensors(tensors).map_err(|error| error.at(path.display()))
    }

    fn from_tensors(mut state: Tensors) -> Result<Self> {
        let [version, steps, seed] = FIELDS.map(|name| field(&state, name));
        let version = version?;
        ensure!(
            (1..=VERSION).contains(&version),
            Unsupported,
            "the checkpoint has format version {version}, and this tenfuse reads 1 to {VERSION}"
        );
        if version > 1 || state.contains_key(CHECKSUM) {
            let recorded = field(&state, CHECKSUM)?;
            state.remove(CHECKSUM);
            let is_whole = recorded == checksum(&state);
            ensure!(is_whole, Input, "the checkpoint is damaged: its checksum does not match");
        }
        let (steps, seed) = (steps?, seed?);
        ensure!(i64::try_from(steps).is_ok(), Input, "the checkpoint has taken too many steps");
        let position = match state.contains_key(POSITION[0]) {
            true => [field(&state, POSITION[0])?, field(&state, POSITION[1])?],
            false => [0; 2],
        };
        state.retain(|name, _| !FIELDS.iter().chain(&POSITION).any(|own| own == name));
        Ok(Self { version, steps, seed, position, state })
    }
}
