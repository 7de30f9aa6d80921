//! Sizes that depend on data, control flow, limits, and carried state.

use tenfuse::{CancelToken, DType, ErrorKind, ProfileOptions, RowKind, RunOptions, Tensor};

use crate::harness::{Draw, Inputs, Rng, Subject, agrees, graph, tensor};

fn named<const N: usize>(inputs: [(&str, Tensor); N]) -> Inputs {
    inputs.map(|(name, tensor)| (name.to_string(), tensor)).into()
}

fn integer(value: f64) -> Tensor {
    tensor(DType::I64, &[], &[value])
}

fn printed(subject: &Subject, inputs: &Inputs) -> String {
    format!("{:?}", subject.check(inputs).unwrap())
}

/// Checks that the interpreter and every module fail with these words.
fn all_fail(
    subject: &Subject,
    inputs: &Inputs,
    options: &RunOptions,
    kind: ErrorKind,
    words: &str,
) {
    for (name, module) in subject.everything() {
        let error = module.run_with(inputs, options).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{name}: {error}");
    }
}

const POSITIVES: &str = "
    %x = input : f32[n]
    %positive = gt %x, 0
    %ones = cast %positive, i64
    %count = reduce %ones, sum, [0]
    %measured = measure %count, [k]
    %order = argsort %ones, 0, descending=true
    %places = slice %order, len=[k]
    %picked = take %x, %places, 0
    %y = softmax %picked, [0]
    %total = reduce %picked, sum, [0]
    output %y
    output %total";

#[test]
fn a_measured_size_may_be_anything_from_none_to_all() {
    agrees(POSITIVES, ["n"], &[[0], [1], [2], [50], [3], [700]]);
}

#[test]
fn a_measured_size_is_checked_before_it_is_used() {
    let text = "%x = input : f32[6]
                %len = input : i64[1]
                %size = measure %len, [k]
                %part = slice %x, len=[k]
                output %part";
    let subject = Subject::new(graph(text), &[3]);
    let call = |len| {
        named([("x", Rng(1).tensor(DType::F32, &[6])), ("len", tensor(DType::I64, &[1], &[len]))])
    };
    let plain = RunOptions::new();
    all_fail(
        &subject,
        &call(-1.0),
        &plain,
        ErrorKind::Input,
        "node 'size' (measure): a size cannot be -1",
    );
    all_fail(
        &subject,
        &call(7.0),
        &plain,
        ErrorKind::Input,
        "node 'part' (slice): a slice is out of range",
    );
    all_fail(&subject, &call(9e18), &plain, ErrorKind::Memory, "too large");
    assert_eq!(subject.check(&call(6.0)).unwrap().get("part").unwrap().shape(), [6]);
}

#[test]
fn only_the_branch_taken_runs_and_branches_may_differ_in_size() {
    let text = "%flag = input : bool[]
                %x = input : f32[n, 2]
                %turned = transpose %x
                %choice = if %flag, %turned, twice, fourth : f32[2, m]
                %chosen = result %choice, 0
                %y = neg %chosen
                output %y

                function twice [n]
                %x = input : f32[2, n]
                %y = concat %x, %x, 1
                output %y

                function fourth
                %x = input : f32[2, len]
                %position = constant [3] : i64[1]
                %y = take %x, %position, 1
                output %y";
    let subject = Subject::new(graph(text), &[0, 3]);
    let call = |flag, n| {
        named([
            ("flag", tensor(DType::Bool, &[], &[flag])),
            ("x", Rng(1).tensor(DType::F32, &[n, 2])),
        ])
    };
    for (flag, n, m) in [(1.0, 2, 4), (0.0, 5, 1), (1.0, 0, 0), (1.0, 300, 600)] {
        assert_eq!(subject.check(&call(flag, n)).unwrap().get("y").unwrap().shape(), [2, m]);
    }
    let words = "node 'y' (take): index 3 is out of range for an axis of size 2";
    all_fail(&subject, &call(0.0, 2), &RunOptions::new(), ErrorKind::Input, words);
}

/// Appends each counter to a list, and collects its square. It never ends if `end` is negative.
const COUNTING: &str = "
    %end = input : i64[]
    %list = input : i64[n]
    %zero = constant 0 : i64[]
    %any = ne %end, 0
    %counting = loop %any, %zero, %list, %end, step, carried=2 : i64[], i64[m], i64[trips, 1]
    %grown = result %counting, 1
    %squares = result %counting, 2
    %last = reduce %grown, max, [0]
    %shifted = add %squares, %last
    output %grown
    output %shifted

    function step
    %i = input : i64[]
    %list = input : i64[len]
    %end = input : i64[]
    %next = add %i, 1
    %more = ne %next, %end
    %item = reshape %i, [1]
    %grown = concat %list, %item, 0
    %square = mul %item, %item
    output %more
    output %next
    output %grown
    output %square";

#[test]
fn a_loop_carries_values_that_grow_and_collects_others() {
    let subject = Subject::new(graph(COUNTING), &[0, 3]);
    let call = |end| named([("end", integer(end)), ("list", tensor(DType::I64, &[1], &[-7.0]))]);
    let expected = r#"{"grown": i64[4] [-7, 0, 1, 2], "shifted": i64[3, 1] [2, 3, 6]}"#;
    assert_eq!(printed(&subject, &call(3.0)), expected);
    assert_eq!(printed(&subject, &call(0.0)), r#"{"grown": i64[1] [-7], "shifted": i64[0, 1] []}"#);
    subject.check(&call(70.0)).unwrap();
    assert_eq!(printed(&subject, &call(3.0)), expected);
}

#[test]
fn a_loop_cannot_collect_values_of_changing_shape() {
    let text = COUNTING
        .replace("output %square", "output all = %grown")
        .replace("[trips, 1]", "[trips, w]");
    let call = named([("end", integer(2.0)), ("list", tensor(DType::I64, &[0], &[]))]);
    let words = "node 'counting' (loop): the loop collects shape [1] and later [2]";
    all_fail(&Subject::new(graph(&text), &[3]), &call, &RunOptions::new(), ErrorKind::Input, words);
}

#[test]
fn an_endless_loop_is_stopped_by_a_memory_limit_or_by_cancelling() {
    let subject = Subject::new(graph(COUNTING), &[3]);
    let call = |end| named([("end", integer(end)), ("list", tensor(DType::I64, &[0], &[]))]);
    let limited = RunOptions::new().memory_limit(4000);
    all_fail(&subject, &call(-1.0), &limited, ErrorKind::Memory, "over the limit of 4000");
    for (name, module) in subject.everything() {
        let token = CancelToken::new();
        let options = RunOptions::new().cancel_token(&token);
        let error = std::thread::scope(|scope| {
            let running = scope.spawn(|| module.run_with(&call(-1.0), &options));
            // Another call on the same module ends meanwhile.
            module.run_with(&call(5.0), &limited).unwrap();
            token.cancel();
            running.join().unwrap().unwrap_err()
        });
        assert_eq!(error.kind(), ErrorKind::Cancelled, "{name}");
    }
    subject.check(&call(4.0)).unwrap();
}

#[test]
fn recursion_has_a_depth_limit() {
    let text = "%n = input : i64[]
                %sum = call %n, triangle : i64[]
                %y = result %sum, 0
                output %y

                function triangle
                %n = input : i64[]
                %done = eq %n, 0
                %branch = if %done, %n, same, deeper : i64[]
                %y = result %branch, 0
                output %y

                function same
                %n = input : i64[]
                output y = %n

                function deeper
                %n = input : i64[]
                %less = sub %n, 1
                %inner = call %less, triangle : i64[]
                %rest = result %inner, 0
                %y = add %rest, %n
                output %y";
    let subject = Subject::new(graph(text), &[3]);
    let call = |n| named([("n", integer(n))]);
    assert_eq!(printed(&subject, &call(499.0)), r#"{"y": i64[] [124750]}"#);
    all_fail(
        &subject,
        &call(-1.0),
        &RunOptions::new(),
        ErrorKind::Input,
        "deeper than the limit of 1000",
    );
    all_fail(
        &subject,
        &call(2.0),
        &RunOptions::new().depth_limit(5),
        ErrorKind::Input,
        "limit of 5",
    );
    assert_eq!(printed(&subject, &call(4.0)), r#"{"y": i64[] [10]}"#);
}

#[test]
fn suppression_keeps_the_best_of_boxes_that_overlap() {
    let text = "%low = input : f32[2, n, 2]
                %scores = input : f32[2, 3, n]
                %high = add %low, 1
                %boxes = concat %low, %high, 2
                %most = constant 6 : i64[]
                %overlap = constant 0.2 : f32[]
                %floor = constant -1 : f32[]
                %y = suppress %boxes, %scores, %most, %overlap, %floor
                output %y";
    agrees(text, ["n"], &[[0], [1], [9], [60]]);
    let low = tensor(DType::F32, &[2, 3, 2], &[0.0, 0.0, 0.0, 0.5, 5.0, 5.0].repeat(2));
    let call = named([
        ("low", low),
        ("scores", tensor(DType::F32, &[2, 3, 3], &[0.5, 0.9, 0.1].repeat(6))),
    ]);
    assert_eq!(
        printed(&Subject::new(graph(text), &[3]), &call),
        r#"{"y": i64[2, 3, 3] [1, 2, -1, 1, 2, -1, ...]}"#
    );
}

/// One attention layer with a cache, and a running total that is replaced on each call.
const DECODER: &str = "
    %ids = input : i64[s]
    %past = input : f32[2, p, 8]
    %total = input : f32[2, 1, 8]
    %table = weight normal(1, 1) : f32[2, 10, 8]
    %new = take %table, %ids, 1
    %present = concat %past, %new, 1
    %y = attention %new, %present, %present, 0.25
    %sum = reduce %y, sum, [1]
    %next = add %total, %sum
    output %y
    output %present
    output %next";

const PAIRS: [(&str, &str); 2] = [("present", "past"), ("next", "total")];

fn ids(values: &[f64]) -> (&'static str, Tensor) {
    ("ids", tensor(DType::I64, &[values.len()], values))
}

fn first_call() -> Inputs {
    let (past, total) =
        (Rng(1).tensor(DType::F32, &[2, 0, 8]), Rng(2).tensor(DType::F32, &[2, 1, 8]));
    named([ids(&[1.0, 2.0, 3.0]), ("past", past), ("total", total)])
}

#[test]
fn carried_state_gives_what_feeding_outputs_back_does() {
    let subject = Subject::new(graph(DECODER), &[0, 3]);
    for (name, module) in subject.everything() {
        let (mut state, mut call) = (module.carry(&PAIRS).unwrap(), first_call());
        for step in 0..45 {
            let plain = module.run(&call).unwrap();
            let carried = state.run(if step == 0 { &call } else { &call[..1] }).unwrap();
            assert_eq!(
                carried.iter().collect::<Vec<_>>(),
                [("y", plain.get("y").unwrap())],
                "{name}"
            );
            let fed = PAIRS.map(|(output, input)| (input, plain.get(output).unwrap().clone()));
            assert!(fed.iter().all(|(input, value)| state.get(input).unwrap() == *value), "{name}");
            let [past, total] = fed;
            call = named([ids(&[f64::from(step % 10)]), past, total]);
        }
        subject.check(&call).unwrap();
    }
}

#[test]
fn a_cache_is_copied_only_to_grow_it() {
    for (name, module) in &Subject::new(graph(DECODER), &[3]).modules {
        let mut state = module.carry(&PAIRS).unwrap();
        state.run(&first_call()).unwrap();
        let copying = (4..100).filter(|_| {
            let (_, profile) = state.profile(&[ids(&[4.0])], ProfileOptions::new()).unwrap();
            // One position of the cache is 64 bytes, and so is the output.
            profile.rows.iter().any(|row| row.kind == RowKind::Copy && row.bytes > 64)
        });
        assert_eq!(copying.collect::<Vec<_>>(), [36, 73], "{name}");
    }
}

#[test]
fn a_failed_call_leaves_the_state_as_it_was() {
    let subject = Subject::new(graph(DECODER), &[3]);
    for (name, module) in subject.everything() {
        let (mut state, mut control) =
            (module.carry(&PAIRS).unwrap(), module.carry(&PAIRS).unwrap());
        assert!(
            state.run(&[ids(&[1.0])]).unwrap_err().to_string().contains("missing input 'past'")
        );
        for state in [&mut state, &mut control] {
            state.run(&first_call()).unwrap();
        }
        // The first would fit in place, and the second would have to grow.
        state.run(&[ids(&[5.0, 10.0])]).unwrap_err();
        state.run(&[ids(&[10.0; 99])]).unwrap_err();
        state.run_with(&[ids(&[5.0])], &RunOptions::new().memory_limit(1)).unwrap_err();
        let [after, expected] = [&mut state, &mut control].map(|state| {
            let y = state.run(&[ids(&[7.0])]).unwrap().get("y").unwrap().clone();
            [y, state.get("past").unwrap(), state.get("total").unwrap()]
        });
        assert_eq!(after, expected, "{name}");
        state.run(&first_call()).unwrap();
        assert_eq!(state.get("past").unwrap().shape(), [2, 3, 8]);
        state.reset();
        state.get("past").unwrap_err();
    }
}

#[test]
fn the_profile_shows_sizes_copies_and_control_flow() {
    for (name, module) in &Subject::new(graph(POSITIVES), &[3]).modules {
        let profile =
            module.profile(&[("x", tensor(DType::F32, &[3], &[1.0, -1.0, 2.0]))]).unwrap();
        let row = |name: &str, node: &str| {
            profile.rows.iter().find(|r| r.name == name && r.nodes == [node]).unwrap()
        };
        assert_eq!(row("measure", "measured").kind, RowKind::Shape);
        let sort = profile.rows.iter().find(|row| row.name.starts_with("argsort")).unwrap();
        assert_eq!((sort.kind, &*sort.device), (RowKind::Kernel, module.device()));
        // Only the count leaves a GPU.
        let copies = profile.rows.iter().filter(|row| row.name.starts_with("copy to"));
        let moved = if module.device() == "cpu" { 0 } else { 8 };
        assert_eq!(row("copy to host", "measured").bytes, moved, "{name}");
        assert_eq!(copies.map(|row| row.bytes).sum::<u64>(), moved, "{name}");
    }
    for (name, module) in &Subject::new(graph(COUNTING), &[3]).modules {
        let call = named([("end", integer(5.0)), ("list", tensor(DType::I64, &[0], &[]))]);
        let rows = module.profile(&call).unwrap().rows;
        let calls = |kind, node: &str| {
            let own = rows
                .iter()
                .filter(|row| row.kind == kind && row.nodes.iter().any(|own| own == node));
            own.map(|row| row.calls).sum::<u64>()
        };
        assert_eq!(
            (calls(RowKind::Control, "counting"), calls(RowKind::Kernel, "square")),
            (1, 5),
            "{name}"
        );
        assert!(rows.iter().all(|row| !row.name.is_empty() && !row.nodes.is_empty()), "{rows:?}");
    }
}
