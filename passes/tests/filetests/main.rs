//! Filetests. Each `.tfir` file in the folders here names the passes to run on it, and has a snapshot
//! of the result beside it. docs/testing.md says how to add one.

mod compile;
mod file;
mod numbers;
#[allow(dead_code, reason = "the fuzzer uses the rest")]
#[path = "../../../fuzz/src/rng.rs"]
mod rng;

use std::panic::{AssertUnwindSafe, catch_unwind};

use tenfuse_ir::{Graph, text};
use tenfuse_passes::Pipeline;

use self::compile::{Compiled, TRANSFORMS, compile, pipeline_steps};
use self::file::{Expectation, Filetest};

/// Runs a check on every file, and names all those that fail it.
fn each_file(check: impl Fn(&Filetest)) {
    let fails = |test: &Filetest| {
        println!("{}", test.name);
        catch_unwind(AssertUnwindSafe(|| check(test))).is_err()
    };
    let failed: Vec<_> = Filetest::all().into_iter().filter(fails).map(|test| test.name).collect();
    assert!(failed.is_empty(), "these filetests failed: {failed:#?}");
}

#[test]
fn each_result_matches_its_snapshot_and_the_interpreter() {
    each_file(|test| {
        let compiled = compile(test, None);
        numbers::check(test, &compiled);
        // Where a pass leaves the graph as it is, the file is its own snapshot.
        if matches!(test.expects, Expectation::Declines(_)) && !test.is_lowered() {
            return;
        }
        let mut settings = insta::Settings::clone_current();
        settings.set_snapshot_path(test.path.parent().unwrap());
        settings.set_prepend_module_to_snapshot(false);
        settings.set_omit_expression(true);
        let name = test.path.file_stem().unwrap().to_str().unwrap();
        settings.bind(|| insta::assert_snapshot!(name, compiled.listing));
    });
}

/// The listing with the pass on is the snapshot, so the test above would fail with the pass off.
#[test]
fn disabling_a_pass_changes_the_result_of_each_file_that_it_fires_on() {
    each_file(|test| {
        let Expectation::Fires(step) = &test.expects else { return };
        let (with, without) = (compile(test, None), compile(test, Some(step)));
        assert!(with.listing != without.listing, "{step} does not fire:\n{}", with.listing);
    });
}

#[test]
fn a_near_miss_is_left_as_it_is() {
    let contents = |graph: &Graph| (graph.to_string(), text::external_tensors(graph));
    // Fusion notes its refusals on lines of their own, and has none when it is off.
    let decisions = |compiled: &Compiled| -> Vec<String> {
        let lines = compiled.listing.lines().filter(|line| !line.trim_start().starts_with('#'));
        lines.map(String::from).collect()
    };
    each_file(|test| {
        let Expectation::Declines(step) = &test.expects else { return };
        let (with, without) = (compile(test, None), compile(test, Some(step)));
        assert!(
            with.steps.contains(&step.as_str()),
            "{step} does not run for this stage and target"
        );
        let result = with.graphs.last().unwrap();
        assert!(contents(result) == contents(&test.graph), "{step} fires:\n{result}");
        assert_eq!(decisions(&with), decisions(&without), "{step} fires");
    });
}

#[test]
fn every_pass_has_a_file_that_it_fires_on_and_a_near_miss() {
    let tests = Filetest::all();
    let require = |wanted: Expectation| {
        assert!(tests.iter().any(|test| test.expects == wanted), "no filetest says {wanted:?}");
    };
    for step in Pipeline::pass_names().into_iter().chain(pipeline_steps(&tests)) {
        require(Expectation::Fires(step.into()));
        require(Expectation::Declines(step.into()));
    }
    TRANSFORMS.into_iter().for_each(|step| require(Expectation::Fires(step.into())));
}
