//! What tuning has chosen: as JSON, in the cache folder, and applied to kernels.
//!
//! Nothing in a record is trusted. It only ever selects one of the candidates that the target lists
//! for a kernel, and each of those is right at any size. So a bad record costs at most some speed.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Value, from_value, json};
use tenfuse_ir::Target;
use tenfuse_ir::graph::Record;
use tenfuse_ir::kernel::{Choice, Kernel};

/// Each launch searches its kernel's choices, so they are few.
const MOST_CHOICES: usize = 64;
/// The cache forgets the oldest records beyond this many, which take about 1 MiB.
const MOST_CACHED: usize = 10_000;
const MOST_CACHE_BYTES: u64 = 16 << 20;

/// What a target's records are filed under.
pub(crate) fn machine(target: &dyn Target) -> Arc<str> {
    let (version, source) = (env!("CARGO_PKG_VERSION"), tenfuse_ir::FINGERPRINT);
    format!("{}: {}; tenfuse {version}+{source}", target.name(), target.machine()).into()
}

/// The hash of a kernel that has no choices yet.
pub(super) fn key(kernel: &Kernel) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(kernel)
}

/// What a record is about.
pub(super) fn place(record: &Record) -> (u64, &[(usize, i64)], &str) {
    (record.kernel, &record.choice.sizes, &record.machine)
}

pub(super) fn is_known(record: &Record, candidates: &[String]) -> bool {
    record.choice.candidate.as_ref().is_none_or(|name| candidates.contains(name))
}

/// Adds a record, in place of any that is about the same thing.
pub(super) fn insert(records: &mut Vec<Record>, record: Record) {
    records.retain(|other| place(other) != place(&record));
    records.push(record);
}

/// The kernels with the choices that were made on the target's machine, if any differs from the default.
pub(crate) fn applied(
    records: &[Record],
    kernels: &[Kernel],
    target: &dyn Target,
) -> Option<Vec<Kernel>> {
    (!records.is_empty()).then(|| applied_as(&machine(target), records, kernels, target))?
}

/// As [`applied`], for the choices that were made on some machine.
pub(crate) fn applied_as(
    machine: &str,
    records: &[Record],
    kernels: &[Kernel],
    target: &dyn Target,
) -> Option<Vec<Kernel>> {
    let mut by_kernel = FxHashMap::<u64, Vec<&Record>>::default();
    for record in records.iter().filter(|record| *record.machine == *machine) {
        by_kernel.entry(record.kernel).or_default().push(record);
    }
    let mut tuned = kernels.to_vec();
    for kernel in tuned.iter_mut().filter(|kernel| kernel.anchor.is_some()) {
        let Some(records) = by_kernel.get(&key(kernel)) else { continue };
        let candidates = target.candidates(kernel);
        let fits = |record: &&&Record| {
            let sizes = &record.choice.sizes;
            is_known(record, &candidates)
                && sizes.len() <= kernel.params
                && sizes.iter().all(|&(position, _)| position < kernel.params)
        };
        let latest = records.iter().rev().filter(fits).take(MOST_CHOICES);
        let mut choices = Vec::from_iter(latest.map(|record| record.choice.clone()));
        // The order settles ties, so it must not depend on which records came from the cache.
        choices.sort_by(|a, b| a.sizes.cmp(&b.sizes));
        if choices.iter().any(|choice| choice.candidate.is_some()) {
            kernel.choices = choices;
        }
    }
    tuned.iter().any(|kernel| !kernel.choices.is_empty()).then_some(tuned)
}

/// Spells records as `docs/format.md` says, in their order.
pub(crate) fn to_json(records: &[Record]) -> Value {
    let runs = records.chunk_by(|a, b| a.machine == b.machine).map(|run| {
        let choices = run.iter().map(|Record { kernel, choice, .. }| {
            let (kernel, Choice { candidate, sizes, .. }) = (format!("{kernel:016x}"), choice);
            json!({"kernel": kernel, "sizes": sizes, "candidate": candidate})
        });
        json!({"machine": *run[0].machine, "choices": Vec::from_iter(choices)})
    });
    runs.collect()
}

/// The records that are well formed.
pub(crate) fn from_json(runs: &Value) -> Vec<Record> {
    let run = |run: &Value| {
        let machine: Arc<str> = run["machine"].as_str()?.into();
        let records = run["choices"].as_array()?.iter().filter_map(|entry| {
            let kernel = u64::from_str_radix(entry["kernel"].as_str()?, 16).ok()?;
            let candidate = from_value(entry.get("candidate")?.clone()).ok()?;
            let choice = Choice::new(candidate, from_value(entry["sizes"].clone()).ok()?);
            Some(Record { machine: machine.clone(), kernel, choice })
        });
        Some(Vec::from_iter(records))
    };
    runs.as_array().into_iter().flatten().filter_map(run).flatten().collect()
}

fn cache_file() -> Option<PathBuf> {
    Some(tenfuse_host::cache_folder()?.join("tuning.json"))
}

/// The records in the cache, the oldest first.
pub(super) fn cached() -> Vec<Record> {
    let read = || {
        let file = File::open(cache_file().filter(|path| path.is_file())?).ok()?;
        serde_json::from_reader(io::BufReader::new(file.take(MOST_CACHE_BYTES))).ok()
    };
    read().as_ref().map(from_json).unwrap_or_default()
}

/// Adds records to the cache. The file is replaced by a rename, so processes need no lock. Of two
/// that write at once one may lose its records, which, like a failure, only means timing again.
pub(super) fn remember(new: Vec<Record>) {
    let Some(path) = cache_file().filter(|_| !new.is_empty()) else { return };
    let (mut all, replaced) = (cached(), FxHashSet::from_iter(new.iter().map(place)));
    all.retain(|record| !replaced.contains(&place(record)));
    all.extend_from_slice(&new);
    let _ = replace(&path, &to_json(&all[all.len().saturating_sub(MOST_CACHED)..]).to_string());
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.persist(path)?;
    Ok(())
}
