//! What bindings for another language need: forms whose numbers of values are known only at run
//! time, and errors at once. None of it is stable.

use tenfuse_ir::Result;
pub use tenfuse_ir::Size;

pub use crate::layers::recurrent::recurrent_parameters;
use crate::layers::{Module, Parameter, Visitor};
pub use crate::module::members;
pub use crate::ops::control::{checkpoint_any, cond_any, while_loop_any};
pub use crate::ops::custom::{custom_gradient_any, scan_any};
pub use crate::ops::notation::over_any;
pub use crate::ops::recurrent::{Recurrence, RecurrentKind};
use crate::state::with_trace;
pub use crate::trace::{trace_any, trace_in};

/// Runs operations as if they were called from this line. If one fails, the error is returned, and
/// the trace can go on.
pub fn at<T>(file: String, line: u32, work: impl FnOnce() -> T) -> Result<T> {
    let outer = with_trace(|trace| Ok(trace.step.site.replace((file, line))))?;
    let result = work();
    with_trace(|trace| {
        trace.step.site = outer;
        trace.failure.take().map_or(Ok(result), Err)
    })
}

/// Parameters under their paths, as a module.
#[derive(Debug)]
pub struct Members(pub Vec<(String, Parameter)>);

impl Module for Members {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.iter().for_each(|(name, member)| visitor.child(name, member));
    }
}
