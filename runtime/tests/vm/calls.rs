//! Running instructions: control flow, refusals, limits and traces.

use tenfuse_ir::program::Action;
use tenfuse_ir::{CancelToken, ErrorKind, Result, RunOptions, Tensor};
use tenfuse_runtime::{Collector, Request, Trace};

use crate::device::{PLACES, Place};
use crate::harness::{Compiled, floats, integers};

/// Appends a row to a list so many times, collects each new row, and keeps the list's first half.
const GROWING: &str = "
    %list = input : f32[n, 2]
    %count = input : i64[]
    %row = constant [0.5, -1] : f32[1, 2]
    %any = gt %count, 0
    %ran = loop %any, %count, %list, step, carried=2 : i64[], f32[m, 2], f32[k, 1, 2]
    %grown = result %ran, 1
    %rows = result %ran, 2
    %length = sizes [m]
    %halved = div %length, 2
    %measured = measure %halved, [half]
    %first = slice %grown, len=[half, 2]
    %y = add %first, %row
    output %y
    output %rows
    function step
    %left = input : i64[]
    %list = input : f32[len, 2]
    %most = reduce %list, max, [0]
    %row = add %most, 1
    %longer = concat %list, %row, 0
    %fewer = sub %left, 1
    %again = gt %fewer, 0
    output %again
    output %fewer
    output %longer
    output %row";

/// The sum of the numbers from 1 to `%i`, by recursion.
const TRIANGLE: &str = "
    %i = input : i64[]
    %called = call %i, triangle : i64[]
    %y = result %called, 0
    output %y
    function triangle
    %i = input : i64[]
    %more = gt %i, 0
    %chosen = if %more, %i, deeper, bottom : i64[]
    %y = result %chosen, 0
    output %y
    function deeper
    %i = input : i64[]
    %less = sub %i, 1
    %called = call %less, triangle : i64[]
    %rest = result %called, 0
    %y = add %rest, %i
    output %y
    function bottom
    %i = input : i64[]
    output %i";

const LOOKUP: &str = r#"
    %ids = input : i64[n]
    %shift = input : f32[n, 2]
    guard n <= 4, "too many rows"
    %table = constant [1, 2, 3, 4, 5, 6] : f32[3, 2]
    %rows = take %table, %ids, 0
    %y = add %rows, %shift
    output %y"#;

fn growing(rows: usize, count: i64) -> [Tensor; 2] {
    [floats(count as u64, &[rows, 2]), integers(&[], &[count])]
}

#[test]
fn one_machine_serves_loops_and_measured_sizes_of_any_length() {
    let compiled = Compiled::new(GROWING);
    for place in PLACES {
        let subject = compiled.load(place);
        for (rows, count) in [(1, 3), (5, 0), (2, 70), (300, 1), (1, 0), (1, 2)] {
            subject.check(&growing(rows, count));
        }
    }
}

#[test]
fn concurrent_calls_do_not_meet() {
    let compiled = Compiled::new(GROWING);
    for place in PLACES {
        let subject = &compiled.load(place);
        std::thread::scope(|scope| {
            for rows in 1..5 {
                scope.spawn(move || (0..10).for_each(|count| subject.check(&growing(rows, count))));
            }
        });
    }
}

#[test]
fn recursion_is_bounded_by_the_depth_limit_and_not_by_the_native_stack() {
    let subject = Compiled::new(TRIANGLE).load(Place::Host);
    let triangle = |i: i64, depth: usize| {
        subject.run_with(&[integers(&[], &[i])], &RunOptions::new().depth_limit(depth), None)
    };
    // Each step is a call and a branch.
    let error = triangle(3, 7).unwrap_err().to_string();
    assert!(error.contains("deeper than the limit of 7"), "{error}");
    assert_eq!(triangle(3, 8).unwrap(), [integers(&[], &[6])]);
    assert_eq!(triangle(5000, 20_000).unwrap(), [integers(&[], &[5000 * 5001 / 2])]);
}

#[test]
fn a_bad_call_is_explained_and_the_next_one_works() {
    let call = |ids: &[i64], rows| vec![integers(&[ids.len()], ids), floats(1, &[rows, 2])];
    let compiled = Compiled::new(LOOKUP);
    for place in PLACES {
        let subject = compiled.load(place);
        for (inputs, words) in [
            (vec![integers(&[1], &[0])], &["takes 2 inputs"][..]),
            (call(&[0, 1], 3), &["input 'shift' must be f32[n, 2], not f32[3, 2]"]),
            (call(&[0; 5], 5), &["too many rows"]),
            (call(&[0, 7], 2), &["node 'rows'", "7"]),
        ] {
            let error = subject.run(&inputs).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Input, "{error}");
            assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
            subject.check(&call(&[2, 0, 1], 3));
        }
        let (ids, options) = (integers(&[1], &[0]), &RunOptions::new());
        let request = Request { inputs: &[Some(&ids), None], options, carried: None, trace: None };
        assert_eq!(subject.machine.run(request).unwrap_err().to_string(), "missing input 'shift'");
    }
}

#[test]
fn a_damaged_program_is_not_loaded() {
    let refusal = |compiled: Compiled| compiled.try_load(Place::Host, 1).err().unwrap();
    let mut compiled = Compiled::new(LOOKUP);
    compiled.constants.pop();
    assert!(refusal(compiled).to_string().contains("a constant is missing"));

    let mut compiled = Compiled::new(LOOKUP);
    let code = &mut compiled.program.functions[0].code;
    code.retain(|instr| !matches!(instr.action, Action::Allocate(..)));
    assert_eq!(refusal(compiled).kind(), ErrorKind::Internal);
}

/// Counts how often it is read, and cancels the call at one of those times.
struct Reads {
    count: u64,
    cancels: Option<(u64, CancelToken)>,
}

impl Collector for Reads {
    fn counters(&self) -> Vec<String> {
        vec!["reads".into()]
    }

    fn read(&mut self, totals: &mut [u64]) -> Result<()> {
        self.count += 1;
        totals[0] = self.count;
        self.cancels.iter().filter(|(at, _)| *at == self.count).for_each(|(_, it)| it.cancel());
        Ok(())
    }
}

#[test]
fn a_trace_has_every_instruction_with_its_copies_and_counters() {
    let compiled = Compiled::new(LOOKUP);
    // Three indices and their rows go to the device, and as many rows come back.
    for (place, copied) in [(Place::Host, 0), (Place::Apart, 3 * (8 + 8 + 8))] {
        let mut reads = Reads { count: 0, cancels: None };
        let mut trace = Trace::new(vec![&mut reads], 0).unwrap();
        let inputs = [integers(&[3], &[2, 0, 1]), floats(1, &[3, 2])];
        compiled.load(place).run_with(&inputs, &RunOptions::new(), Some(&mut trace)).unwrap();
        let sites = (0..compiled.program.main().code.len()).map(|position| (0, position));
        assert!(trace.events.iter().map(|event| event.site).eq(sites), "{:?}", trace.events);
        assert!(trace.events.iter().all(|event| event.counters == [1]));
        assert_eq!(trace.events.iter().map(|event| event.copied).sum::<usize>(), copied);
    }
}

#[test]
fn a_cancelled_loop_runs_no_further_instruction() {
    let (subject, token) = (Compiled::new(GROWING).load(Place::Apart), CancelToken::new());
    let mut reads = Reads { count: 0, cancels: Some((100, token.clone())) };
    let mut trace = Trace::new(vec![&mut reads], 0).unwrap();
    let options = RunOptions::new().cancel_token(&token);
    let error = subject.run_with(&growing(1, 1000), &options, Some(&mut trace)).unwrap_err();
    // The first read comes before any instruction.
    assert_eq!((error.kind(), trace.events.len()), (ErrorKind::Cancelled, 99));
    subject.check(&growing(1, 3));
}
