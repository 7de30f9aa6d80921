//! From logits to scores: what the rules have decided for one step, as data.

use std::collections::BTreeMap;

/// What becomes of one logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edit {
    /// The score is this.
    Set(f32),
    /// The logit is moved, and then made smaller.
    Adjust {
        /// What is added.
        bias: f32,
        /// What a negative sum is multiplied by, and any other is divided by. It is positive.
        penalty: f32,
    },
}

impl Edit {
    /// The score is the logit.
    pub const KEEP: Self = Self::Adjust { bias: 0.0, penalty: 1.0 };
    const BAN: Self = Self::Set(f32::NEG_INFINITY);

    fn apply(self, logit: f32) -> f32 {
        match self {
            Self::Set(score) => score,
            Self::Adjust { bias, penalty } if logit + bias < 0.0 => (logit + bias) * penalty,
            Self::Adjust { bias, penalty } => (logit + bias) / penalty,
        }
    }
}

/// What becomes of all the logits of one step.
#[derive(Clone, Debug, PartialEq)]
pub struct Edits {
    /// Each for another token, which may be one that has no logit.
    pub listed: Vec<(u32, Edit)>,
    /// For every other token.
    pub rest: Edit,
}

/// The tokens that the rules single out. A token may recur in a list.
pub(crate) enum Scoring<'a> {
    /// These get this edit, and all others are ruled out.
    Only(&'a [u32], Edit),
    Adjusted {
        biases: Vec<(u32, f32)>,
        penalized: &'a [u32],
        penalty: f32,
        banned: Vec<u32>,
    },
}

impl Scoring<'_> {
    /// Sets `scores` to the edited logits. Unlike [`Self::edits`], it need not sort the history.
    pub fn score(&self, logits: &[f32], scores: &mut Vec<f32>) {
        logits.clone_into(scores);
        if let Self::Only(..) = self {
            scores.fill(f32::NEG_INFINITY);
        }
        for (token, edit) in self.in_turn() {
            if let Some(score) = scores.get_mut(token as usize) {
                *score = edit.apply(logits[token as usize]);
            }
        }
    }

    pub fn edits(&self) -> Edits {
        let mut listed = self.in_turn();
        listed.reverse();
        listed.sort_by_key(|&(token, _)| token);
        listed.dedup_by_key(|&mut (token, _)| token);
        Edits { listed, rest: if let Self::Only(..) = self { Edit::BAN } else { Edit::KEEP } }
    }

    /// Edits of logits, of which the last for a token is the one that counts.
    fn in_turn(&self) -> Vec<(u32, Edit)> {
        let (biases, penalized, penalty, banned) = match self {
            Self::Only(tokens, edit) => {
                return tokens.iter().map(|&token| (token, *edit)).collect();
            }
            Self::Adjusted { biases, penalized, penalty, banned } => {
                (biases, penalized, *penalty, banned)
            }
        };
        let mut sums = BTreeMap::<u32, f32>::new();
        biases.iter().for_each(|&(token, bias)| *sums.entry(token).or_default() += bias);
        let adjust = |token: u32, penalty: f32| {
            (token, Edit::Adjust { bias: sums.get(&token).copied().unwrap_or(0.0), penalty })
        };
        let biased = sums.keys().map(|&token| adjust(token, 1.0));
        let adjusted = biased.chain(penalized.iter().map(|&token| adjust(token, penalty)));
        adjusted.chain(banned.iter().map(|&token| (token, Edit::BAN))).collect()
    }
}
