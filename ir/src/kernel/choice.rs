//! What tuning has chosen for a kernel.

use serde::{Deserialize, Serialize};

/// The way to run an anchor that was fastest at some sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Choice {
    /// One of the kernel's [candidates](crate::Target::candidates), or `None` for the default.
    pub candidate: Option<String>,
    /// The size arguments that it was timed at, each after its position. Those that do not change
    /// the amount of work are left out, so a choice that lists none holds for every launch.
    pub sizes: Vec<(usize, i64)>,
}

impl Choice {
    /// The most that a size may differ from the one that was timed, as a factor.
    const REACH: f64 = 1.5;

    #[doc(hidden)]
    pub fn new(candidate: Option<String>, sizes: Vec<(usize, i64)>) -> Self {
        Self { candidate, sizes }
    }

    /// The position of the choice that holds for a launch with these size arguments: the nearest,
    /// unless none is near. A winner says little about sizes far from its own.
    pub fn nearest(choices: &[Self], sizes: &[i64]) -> Option<usize> {
        let distance = |choice: &Self| {
            choice.sizes.iter().try_fold(1.0, |farthest: f64, &(position, timed)| {
                let [a, b] = [timed, *sizes.get(position)?].map(|size| size.max(1) as f64);
                Some(farthest.max(a / b).max(b / a)).filter(|&factor| factor <= Self::REACH)
            })
        };
        let near = choices.iter().enumerate().filter_map(|(at, it)| Some((at, distance(it)?)));
        near.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(at, _)| at)
    }
}

#[cfg(test)]
mod tests {
    use super::Choice;

    #[test]
    fn a_choice_holds_only_near_its_sizes() {
        let choices = [100, 140, i64::MIN].map(|size| Choice::new(None, vec![(1, size)]));
        let at = |size| Choice::nearest(&choices, &[7, size]);
        assert_eq!([66, 67, 118, 119].map(at), [None, Some(0), Some(0), Some(1)]);
        assert_eq!([210, 211, i64::MAX].map(at), [Some(1), None, None]);
        assert_eq!(Choice::nearest(&choices, &[100]), None);
        assert_eq!(Choice::nearest(&[Choice::new(None, Vec::new())], &[5]), Some(0));
    }
}
