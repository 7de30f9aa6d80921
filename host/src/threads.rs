//! How many threads to use when nobody says.

use std::num::NonZero;

/// More threads than any machine has cores.
pub const MOST_THREADS: usize = 4096;

/// The count in `OMP_NUM_THREADS`, or else the cores that the process may use. The variable may list
/// a count for each level of nesting, of which the first applies. It is meant for other libraries
/// too, so a value that is no count is passed over and is no error.
pub fn default_threads() -> usize {
    let asked = std::env::var("OMP_NUM_THREADS").ok().and_then(|counts| {
        counts.split(',').next()?.trim().parse().ok().filter(|n| (1..=MOST_THREADS).contains(n))
    });
    asked.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get))
}
