//! The files from which training resumes: safetensors, with three integers beside the state.

use std::path::Path;

use rustc_hash::FxHashMap;
use tenfuse_ir::{DType, Result, Scalar, Tensor, ensure, error, list};

use crate::files;

const VERSION: u64 = 1;
/// The names of the format's version, the steps taken and the seed.
const FIELDS: [&str; 3] = ["tenfuse.checkpoint", "tenfuse.steps", "tenfuse.seed"];

/// All that a run depends on, besides its model and its settings.
pub(super) struct Checkpoint {
    pub steps: u64,
    pub seed: u64,
    pub state: Vec<(String, Tensor)>,
}

fn check_name(path: &Path) -> Result<()> {
    let fits = files::extension(path) == "safetensors";
    ensure!(fits, Input, "{}: a checkpoint's name must end in .safetensors", path.display());
    Ok(())
}

impl Checkpoint {
    pub fn write(&self, path: &Path) -> Result<()> {
        check_name(path)?;
        let fields = [VERSION, self.steps, self.seed];
        let fields = fields.map(|field| Tensor::from(Scalar::from_bits(DType::U64, field)));
        let state = self.state.iter().map(|(name, tensor)| (name.as_str(), tensor));
        files::write_tensors(path, FIELDS.into_iter().zip(&fields).chain(state))
    }

    /// Reads a checkpoint that has exactly these tensors, and gives them in this order.
    pub fn read(path: &Path, expected: &[tenfuse_ir::Port]) -> Result<Self> {
        check_name(path)?;
        let found = files::read_tensors(path)?.into_iter().collect();
        Self::from_tensors(found, expected).map_err(|error| error.at(path.display()))
    }

    fn from_tensors(
        mut found: FxHashMap<String, Tensor>,
        expected: &[tenfuse_ir::Port],
    ) -> Result<Self> {
        let [version, steps, seed] = FIELDS.map(|name| {
            let field = found.remove(name).filter(|x| x.dtype() == DType::U64 && x.len() == 1);
            let field = field.and_then(|field| field.scalars().next());
            field
                .map(Scalar::bits)
                .ok_or_else(|| error!(Input, "not a checkpoint: it has no {name}"))
        });
        let version = version?;
        ensure!(
            version == VERSION,
            Unsupported,
            "the checkpoint has format version {version}, and this tenfuse reads version {VERSION}"
        );
        let (mut state, mut faults) = (Vec::new(), Vec::new());
        for port in expected {
            match found.remove(&port.name) {
                Some(tensor) if tensor.ty() == port.ty => state.push((port.name.clone(), tensor)),
                Some(tensor) => {
                    faults.push(format!("'{}' is {}, not {}", port.name, tensor.ty(), port.ty));
                }
                None => faults.push(format!("'{}' is missing", port.name)),
            }
        }
        let mut extra: Vec<String> = found.into_keys().collect();
        extra.sort_unstable();
        faults.extend(extra.iter().map(|name| format!("'{name}' is not expected")));
        ensure!(
            faults.is_empty(),
            Input,
            "the checkpoint is of another model, optimiser or choice of parameters: {}",
            list(faults)
        );
        Ok(Self { steps: steps?, seed: seed?, state })
    }
}
