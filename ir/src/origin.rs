//! Where a node came from, for errors and profiles.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A node of the model that the user gave.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Source {
    /// Its name, or that of its first result if it has none.
    pub name: Arc<str>,
    /// Its operator, as the model spells it.
    pub op: Arc<str>,
}

/// The source nodes that something was made from. Cloning is cheap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Origin(Arc<[Source]>);

impl Origin {
    /// The origin of a single source node.
    pub fn new(name: &str, op: &str) -> Self {
        Self(Arc::new([Source { name: name.into(), op: op.into() }]))
    }

    /// The source nodes, without repeats.
    pub fn sources(&self) -> &[Source] {
        &self.0
    }

    /// All the sources of several origins, in order of first appearance.
    pub fn merge<'a>(origins: impl IntoIterator<Item = &'a Origin>) -> Self {
        let mut seen = rustc_hash::FxHashSet::default();
        let sources = origins.into_iter().flat_map(Origin::sources);
        Self(sources.filter(|&source| seen.insert(source)).cloned().collect())
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.sources() {
            [] => f.write_str("a generated node"),
            [Source { name, op }] => write!(f, "node '{name}' ({op})"),
            [Source { name, op }, rest @ ..] => {
                write!(f, "node '{name}' ({op}) and {} more", rest.len())
            }
        }
    }
}
