//! Reading a filetest: a graph, with directives in comments of the form `#! key: value`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tenfuse_ir::{DType, Graph, text};

/// What a file says of the step that it is about.
#[derive(Debug, PartialEq)]
pub enum Expectation {
    /// The step changes the result.
    Fires(String),
    /// The graph is a near miss, which the step must leave as it is.
    Declines(String),
    /// The file is about no one step, and every pass runs.
    Whole,
}

pub struct Filetest {
    /// Its folder and file, for messages.
    pub name: String,
    pub path: PathBuf,
    pub graph: Graph,
    pub expects: Expectation,
    /// Further passes to run, such as `dce` to remove what the tested one has replaced.
    pub with: Vec<String>,
    /// The stages in the snapshot.
    pub stages: Vec<String>,
    /// Whether the stages are for CUDA, and not for the CPU.
    pub for_cuda: bool,
    pub precision: Option<DType>,
    /// The value of each symbol in each call, or nothing if any sizes will do.
    pub calls: Vec<BTreeMap<String, i64>>,
    /// The error allowed in a float, relative to its size if that is over 1.
    pub tolerance: f64,
}

impl Filetest {
    pub fn all() -> Vec<Self> {
        let entries = |folder: &Path| fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/filetests");
        let files = entries(&root).filter(|path| path.is_dir()).flat_map(|folder| entries(&folder));
        let is_test = |path: &PathBuf| path.extension().is_some_and(|ending| ending == "tfir");
        let mut paths: Vec<PathBuf> = files.filter(is_test).collect();
        paths.sort();
        paths.iter().map(|path| Self::read(&root, path)).collect()
    }

    fn read(root: &Path, path: &Path) -> Self {
        let name = path.strip_prefix(root).unwrap().display().to_string();
        let source = fs::read_to_string(path).unwrap();
        let mut test = Self {
            graph: text::parse(&source, &name, &mut |_| None).unwrap_or_else(|e| panic!("{e}")),
            name,
            path: path.into(),
            expects: Expectation::Whole,
            with: Vec::new(),
            stages: vec!["optimized".into()],
            for_cuda: false,
            precision: None,
            calls: Vec::new(),
            tolerance: 1e-5,
        };
        for directive in source.lines().filter_map(|line| line.strip_prefix("#!")) {
            let understood = test.obey(directive).is_some();
            assert!(understood, "{}: cannot understand `#!{directive}`", test.name);
        }
        assert!(test.calls.len() != 1, "{}: give sizes for more than one call", test.name);
        test
    }

    fn obey(&mut self, directive: &str) -> Option<()> {
        let (key, value) = directive.split_once(':')?;
        let items = value.split(',').map(str::trim);
        let is_first = self.expects == Expectation::Whole;
        match (key.trim(), value.trim()) {
            ("fires", step) if is_first => self.expects = Expectation::Fires(step.into()),
            ("declines", step) if is_first => self.expects = Expectation::Declines(step.into()),
            ("with", _) => self.with.extend(items.map(String::from)),
            ("stages", _) => self.stages = items.map(String::from).collect(),
            ("target", "cuda") => self.for_cuda = true,
            ("precision", "f16") => self.precision = Some(DType::F16),
            ("precision", "bf16") => self.precision = Some(DType::BF16),
            ("tolerance", number) => self.tolerance = number.parse().ok()?,
            ("sizes", _) => {
                let sizes = items.map(|item| {
                    let (symbol, size) = item.split_once('=')?;
                    Some((symbol.into(), size.parse().ok()?))
                });
                self.calls.push(sizes.collect::<Option<_>>()?);
            }
            _ => return None,
        }
        Some(())
    }

    /// Whether the file asks for a step by name.
    pub fn names(&self, step: &str) -> bool {
        self.with.iter().any(|name| name == step)
            || matches!(&self.expects, Expectation::Fires(own) | Expectation::Declines(own) if own == step)
    }

    /// Whether any of its stages is no longer a graph.
    pub fn is_lowered(&self) -> bool {
        self.stages.iter().any(|stage| !matches!(stage.as_str(), "optimized" | "legal"))
    }
}
