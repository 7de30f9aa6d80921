//! Runs a small model through a pass and on a target that tenfuse knows nothing of.

mod pass;
mod target;

use std::sync::Arc;

use tenfuse::{CompileOptions, Result, Tensor};

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/model.tfir");

fn options() -> CompileOptions {
    // Level 3 would fold the division into the weights before our pass could see it.
    let options = CompileOptions::new().opt_level(2);
    options.custom_pass(pass::reciprocals).custom_target(Arc::new(target::Wide))
}

fn inputs(batch: usize) -> Result<[(&'static str, Tensor); 1]> {
    Ok([("x", Tensor::new(&[batch, 3], (0..3 * batch).map(|i| i as f32).collect())?)])
}

fn main() -> Result<()> {
    let graph = tenfuse::load(MODEL)?;
    println!("{}", tenfuse::emit(&graph, "optimized", &options())?);
    let module = tenfuse::compile(&graph, &options())?;
    println!("{:?} on {}", module.run(&inputs(2)?)?, module.device());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pass_replaces_the_division() -> Result<()> {
        let graph = tenfuse::load(MODEL)?;
        let text = |options| tenfuse::emit(&graph, "optimized", &options);
        assert!(text(CompileOptions::new().opt_level(2))?.contains("= div"));
        assert!(!text(options())?.contains("= div"));
        Ok(())
    }

    #[test]
    fn the_target_agrees_with_the_interpreter() -> Result<()> {
        let graph = tenfuse::load(MODEL)?;
        assert_eq!(tenfuse::compile(&graph, &options())?.device(), "wide");
        for batch in [0, 1, 7] {
            let comparison = tenfuse::check(&graph, &inputs(batch)?, &options())?;
            assert!(comparison.divergence.is_none(), "{comparison:?}");
        }
        Ok(())
    }
}
