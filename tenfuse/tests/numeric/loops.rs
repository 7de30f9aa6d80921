//! Loops: what they change in place, what is taken out of them, and what their gradients keep.

use tenfuse::{CompileOptions, ErrorKind, Graph, Module, Profile};

use crate::harness::{Draw, Inputs, Rng, Subject, graph, seeds, targets};

/// A loop over the rows of `%xs` that carries `%h`, has the fixed `%w`, and collects `%seen`.
/// The body gives `%next` and `%seen`. The types are those of `%h` in the body, and of the results.
fn over_rows(start: &str, [within, last, seen]: [&str; 3], body: &str) -> String {
    format!(
        "%xs = input : f32[n, 4]\n%w = input : f32[4, m]\n{start}
         %zero = constant 0 : i64[]\n%lens = sizes [n]\n%count = reshape %lens, []
         %any = lt %zero, %count
         %ran = loop %any, %zero, %h, %xs, %w, %count, step, carried=2 : i64[], {last}, {seen}
         %last = result %ran, 1\n%all = result %ran, 2\noutput %last\noutput %all
         function step [n, m]
         %i = input : i64[]\n%h = input : {within}\n%xs = input : f32[n, 4]
         %w = input : f32[4, m]\n%count = input : i64[]
         %row = take %xs, %i, 0\n%j = add %i, 1\n%again = lt %j, %count
         {body}"
    )
}

const GIVE: &str = "output %again\noutput %j\noutput next = %next\noutput seen = %seen";

/// A loop that carries a table with a row for each iteration, and collects rows.
fn filling(body: &str, functions: &str) -> Graph {
    let types = ["f32[n, 4]", "f32[n, 4]", "f32[n, 4]"];
    let body = format!("%at = broadcast %i, [4]\n{body}\n{GIVE}\n{functions}");
    graph(&over_rows("%h = input : f32[n, 4]", types, &body))
}

/// A loop that carries a list.
fn appending(body: &str, functions: &str) -> Graph {
    let types = ["f32[len]", "f32[k]", "f32[n, 4]"];
    graph(&over_rows("%h = input : f32[m]", types, &format!("{body}\n{GIVE}\n{functions}")))
}

/// A loop that carries and collects a state.
fn recurring(body: &str) -> String {
    let body = format!("{body}\n%seen = neg %next\n{GIVE}");
    over_rows("%h = input : f32[m]", ["f32[m]", "f32[m]", "f32[n, m]"], &body)
}

fn call(graph: &Graph, n: i64, m: i64) -> Inputs {
    Rng(n as u64).inputs(graph, &[("n", n), ("m", m)])
}

/// Checks a graph at several lengths. Each call is made twice, and so must leave its inputs alone.
fn checked(graph: Graph) -> Subject {
    let subject = Subject::new(graph, if targets() == ["cpu"] { &[0, 3] } else { &[3] });
    for n in [5, 0, 1, 2, 19, 3] {
        let inputs = call(&subject.graph, n, 3);
        for _ in 0..2 {
            subject.check(&inputs).unwrap();
            assert_eq!(inputs, call(&subject.graph, n, 3));
        }
    }
    subject
}

fn profile(module: &Module, graph: &Graph, n: i64) -> Profile {
    module.profile(&call(graph, n, 3)).unwrap()
}

/// Checks the results, and whether ten times the iterations move at most 13 times the bytes.
#[track_caller]
fn is_linear(graph: Graph) -> bool {
    let subject = checked(graph);
    let optimized = subject.modules.iter().filter(|(name, _)| name.ends_with("-O3"));
    let mut each = optimized.map(|(_, module)| {
        let [short, long] = [20, 200].map(|n| {
            let rows = profile(module, &subject.graph, n).rows;
            rows.iter().map(|row| row.bytes).sum::<u64>()
        });
        long <= 13 * short
    });
    each.all(|linear| linear)
}

/// How many nodes of an operation the optimised bodies have.
fn within(graph: &Graph, op: &str) -> usize {
    let optimized = tenfuse::emit(graph, "optimized", &CompileOptions::new()).unwrap();
    let (_, functions) = optimized.split_once("\nfunction").unwrap();
    functions.matches(&format!("= {op} ")).count()
}

const WRITE: &str = "%seen = tanh %row\n%next = scatter %h, %seen, %at, [index, 0]";

#[test]
fn rows_are_written_in_place() {
    assert!(is_linear(filling(WRITE, "")));
    let twice = "%seen = neg %row\n%first = scatter %h, %row, %at, [index, 0]\n%back = neg %at
                 %next = scatter %first, %seen, %back, [index, 0], op=sum";
    assert!(is_linear(filling(twice, "")));
}

#[test]
fn a_row_may_be_made_from_the_table_and_the_old_table_be_read() {
    let mirrored = "%before = sub %i, 1\n%earlier = take %h, %before, 0\n%own = take %h, %i, 0
                    %turned = slice %own, start=[3], len=[4], step=[-1]\n%new = add %turned, %earlier
                    %next = scatter %h, %new, %at, [index, 0]\n%seen = take %h, %i, 0";
    assert!(is_linear(filling(mirrored, "")));
}

#[test]
fn a_table_that_is_needed_after_its_change_is_copied() {
    let both = "%next = scatter %h, %row, %at, [index, 0]\n%change = sub %next, %h
                %sums = reduce %change, sum, [0]\n%seen = reshape %sums, [4]";
    assert!(!is_linear(filling(both, "")));
    let forks = "%a = scatter %h, %row, %at, [index, 0]\n%back = neg %at
                 %b = scatter %h, %row, %back, [index, 0]\n%next = sub %a, %b\n%seen = neg %row";
    checked(filling(forks, ""));
}

#[test]
fn lists_grow_in_place() {
    assert!(is_linear(appending("%seen = relu %row\n%next = concat %h, %seen, 0", "")));
    let recalled = "%longer = concat %h, %row, 0\n%next = concat %longer, %row, 0
                    %end = slice %h, start=[len - 1], len=[1]\n%seen = mul %row, %end";
    assert!(is_linear(appending(recalled, "")));
    assert!(!is_linear(appending("%seen = relu %row\n%next = concat %seen, %h, 0", "")));
}

#[test]
fn a_list_that_has_grown_is_not_overwritten_while_the_old_one_is_read() {
    let body =
        "%longer = concat %h, %row, 0\n%at = iota 4\n%next = scatter %longer, %row, %at, [index]
                %new = slice %next, len=[1]\n%old = slice %h, len=[1]\n%change = sub %new, %old
                %seen = mul %row, %change";
    checked(appending(body, ""));
}

#[test]
fn branches_and_calls_change_what_a_loop_lends_them() {
    let functions = "function grow\n%h = input : f32[a]\n%row = input : f32[4]
                     %y = concat %h, %row, 0\noutput %y
                     function stay\n%h = input : f32[a]\n%row = input : f32[4]\noutput y = %h";
    let body = "%third = rem %i, 3\n%grows = ne %third, 0\n%seen = neg %row
                %chosen = if %grows, %h, %row, grow, stay : f32[b]\n%next = result %chosen, 0";
    assert!(is_linear(appending(body, functions)));

    let put = "function put\n%h = input : f32[a, 4]\n%row = input : f32[4]\n%at = input : i64[4]
               %y = scatter %h, %row, %at, [index, 0]\noutput %y";
    let called = "%called = call %h, %row, %at, put : f32[n, 4]\n%next = result %called, 0";
    assert!(is_linear(filling(&format!("{called}\n%seen = take %next, %i, 0"), put)));
    assert!(!is_linear(filling(&format!("{called}\n%seen = take %h, %i, 0"), put)));
}

#[test]
fn a_fixed_value_or_one_passed_twice_is_not_changed() {
    let put = "function put\n%a = input : f32[k, 4]\n%b = input : f32[k, 4]\n%at = input : i64[4]
               %zeros = constant 0 : f32[4]\n%y = scatter %a, %zeros, %at, [index, 0]
               %z = sub %y, %b\noutput %z";
    for operands in ["%h, %h", "%xs, %h"] {
        let body = format!(
            "%called = call {operands}, %at, put : f32[n, 4]\n%next = result %called, 0
             %seen = take %next, %i, 0"
        );
        checked(filling(&body, put));
    }
}

#[test]
fn a_call_that_fails_within_a_loop_changes_nothing() {
    let body =
        "%far = mul %at, %at\n%seen = tanh %row\n%next = scatter %h, %seen, %far, [index, 0]";
    let subject = Subject::new(filling(body, ""), &[3]);
    for (name, module) in subject.everything() {
        let mut state = module.carry(&[("last", "h")]).unwrap();
        let mut inputs = call(&subject.graph, 5, 3);
        state.run(&call(&subject.graph, 2, 3)).unwrap();
        let before = state.get("h").unwrap();
        assert_eq!(state.run(&inputs).unwrap_err().kind(), ErrorKind::Input, "{name}");
        assert_eq!(inputs, call(&subject.graph, 5, 3), "{name}");
        assert_eq!(state.get("h").unwrap(), before, "{name}");
        inputs = call(&subject.graph, 2, 3);
        subject.check(&inputs).unwrap();
    }
}

#[test]
fn a_value_that_never_changes_is_not_carried() {
    let text = |gives: &str| {
        format!(
            "%h = input : f32[1, m]\n%w = input : f32[m, m]\n%left = constant 5 : i64[]
             %go = constant true : bool[]
             %ran = loop %go, %w, %left, %h, step, carried=3 : f32[m, m], i64[], f32[1, m]
             %same = result %ran, 0\n%y = result %ran, 2\noutput %same\noutput %y
             function step
             %w = input : f32[m, m]\n%left = input : i64[]\n%h = input : f32[1, m]
             %sums = dot %h, %w\n%next = sin %sums\n%less = sub %left, 1\n%again = gt %less, 0
             %turned = transpose %w
             output %again\noutput kept = {gives}\noutput %less\noutput %next"
        )
    };
    for (gives, carried) in [("%w", "carried=2"), ("%turned", "carried=3")] {
        let subject = checked(graph(&text(gives)));
        let optimized = tenfuse::emit(&subject.graph, "optimized", &CompileOptions::new());
        assert!(optimized.unwrap().contains(carried));
    }
}

#[test]
fn invariants_are_computed_once() {
    let body = "%bent = exp %w\n%sums = reduce %bent, sum, [0]\n%scale = reshape %sums, [m]
                %scaled = add %h, %scale\n%next = sin %scaled";
    let subject = checked(graph(&recurring(body)));
    assert_eq!(["exp", "reduce", "sin"].map(|op| within(&subject.graph, op)), [0, 0, 1]);
}

#[test]
fn an_invariant_that_could_fail_waits_for_the_first_iteration() {
    let far = "%far = constant 3 : i64[]\n%one = take %xs, %far, 0\n%bent = exp %one
               %sum = reduce %bent, sum, [0]\n%next = mul %h, %sum";
    let long = "%part = slice %w, len=[4, 9]\n%bent = exp %part\n%sums = reduce %bent, sum, [0, 1]
                %sum = reshape %sums, [1]\n%next = mul %h, %sum";
    let huge = "%a = iota 100000*m\n%b = reshape %a, [100000*m, 1]\n%c = mul %a, %b
                %most = reduce %c, max, [0, 1]\n%one = reshape %most, [1]\n%real = cast %one, f32
                %bent = exp %real\n%next = mul %h, %bent";
    for body in [far, long, huge] {
        let subject = Subject::new(graph(&recurring(body)), &[3]);
        assert_eq!(within(&subject.graph, "exp"), 1);
        subject.check(&call(&subject.graph, 0, 3)).unwrap();
        if body != huge {
            subject.check(&call(&subject.graph, 2, 3)).unwrap_err();
            subject.check(&call(&subject.graph, 4, 9)).unwrap();
        }
    }
}

#[test]
fn a_size_that_changes_is_no_invariant() {
    let body = "%lens = sizes [len]\n%real = cast %lens, f32\n%bent = sqrt %real
                %seen = mul %row, %bent\n%next = concat %h, %seen, 0";
    assert_eq!(within(&checked(appending(body, "")).graph, "sqrt"), 1);
}

#[test]
fn the_products_of_all_rows_are_one_product() {
    let products = |input: &str| {
        let text = recurring(&format!("{input}\n%sum = add %h, %input\n%next = tanh %sum"));
        let text = text.replace("[n, m]\n         %i", "[n]\n%i").replace(" m]", " 3]");
        within(&checked(graph(&text.replace("[m]", "[3]"))).graph, "dot")
    };
    assert_eq!(products("%bent = sin %row\n%input = matmul %bent, %w"), 0);
    assert_eq!(products("%turned = transpose %w\n%input = matmul %turned, %row"), 0);
    let backwards = "%left = sub %count, %j\n%other = take %xs, %left, 0";
    assert_eq!(products(&format!("{backwards}\n%input = matmul %other, %w")), 0);
    // These read two rows, or the state, or a table that is not gone through.
    let both = "%both = mul %row, %other\n%input = matmul %both, %w";
    assert_eq!(products(&format!("{backwards}\n{both}")), 1);
    let fed = "%most = reduce %h, max, [0]\n%fed = mul %row, %most\n%input = matmul %fed, %w";
    assert_eq!(products(fed), 1);
    let table = "%table = weight normal(1, 1) : f32[50, 4]\n%entry = take %table, %i, 0";
    assert_eq!(products(&format!("{table}\n%input = matmul %entry, %w")), 1);
}

#[test]
fn a_body_that_two_loops_run_serves_both() {
    let second = "%other = loop %any, %zero, %last, %xs, %v, %count, step, carried=2 : i64[], f32[m], f32[n, m]
                  %later = result %other, 1\noutput %later\noutput %last";
    let body =
        "%bent = exp %w\n%input = matmul %row, %bent\n%sum = add %h, %input\n%next = sin %sum";
    checked(graph(&recurring(body).replace("output %last", &format!("%v = neg %w\n{second}"))));
}

#[test]
fn a_gradient_runs_a_loop_once_each_way_and_sums_weights_in_one_product() {
    let body = "%input = matmul %row, %w\n%turned = transpose %w\n%inner = matmul %h, %turned
                %bent = tanh %inner\n%outer = matmul %bent, %w\n%sum = add %outer, %input
                %next = sin %sum";
    let both = tenfuse::grad(&graph(&recurring(body)), "all", &["xs", "w", "h"]).unwrap();
    let subject = Subject::new(both, &[3]);
    for n in [0, 1, 3] {
        subject.check(&call(&subject.graph, n, 3)).unwrap();
    }
    for (name, module) in &subject.modules {
        let rows = profile(module, &subject.graph, 50).rows;
        let products = rows.iter().filter(|row| row.name.contains("dot") && row.calls > 1);
        // Three forwards, and for each of those one backwards.
        assert!(products.map(|row| row.calls).sum::<u64>() <= 6 * 50, "{name}: {rows:#?}");
        assert_eq!(rows.iter().filter(|row| row.name == "loop").count(), 2, "{name}");
    }
}

/// A loop that joins a piece to each row of what it carries.
fn widening(body: &str) -> Graph {
    let types = ["f32[2, len]", "f32[2, k]", "f32[n, 4]"];
    graph(&over_rows("%h = input : f32[2, m]", types, &format!("{body}\n{GIVE}")))
}

const WIDEN: &str = "%seen = sin %row\n%piece = reshape %seen, [2, 2]\n%more = mul %piece, %piece";

#[test]
fn pieces_along_an_inner_axis_are_joined_once() {
    assert!(is_linear(widening(&format!("{WIDEN}\n%next = concat %h, %piece, %more, 1"))));
    // These read the value, or its length, or put the piece first.
    for rest in [
        "%most = reduce %h, max, [1]\n%next = concat %h, %most, 1",
        "%long = sizes [len]\n%real = cast %long, f32\n%sum = add %piece, %real
         %next = concat %h, %sum, 1",
        "%next = concat %piece, %h, 1",
    ] {
        assert!(!is_linear(widening(&format!("{WIDEN}\n{rest}"))));
    }
}

#[test]
fn the_gradients_of_writing_rows_and_of_appending_take_linear_time() {
    for forward in [
        filling(WRITE, ""),
        appending("%seen = sin %row\n%next = concat %h, %seen, 0", ""),
        widening(&format!("{WIDEN}\n%next = concat %h, %more, 1")),
    ] {
        assert!(is_linear(tenfuse::grad(&forward, "last", &["xs", "h"]).unwrap()));
    }
}

/// What the random bodies call.
const HELPERS: &str = "
    function put\n%t = input : i64[a, 4]\n%row = input : i64[4]\n%at = input : i64[4]
    %y = scatter %t, %row, %at, [index, 0]\noutput %y
    function same\n%t = input : i64[a, 4]\n%row = input : i64[4]\n%at = input : i64[4]\noutput y = %t
    function grow\n%list = input : i64[a]\n%row = input : i64[4]\n%y = concat %list, %row, 0\noutput %y
    function again\n%t = input : i64[a, 4]\n%left = input : i64[]\n%u = input : i64[a, 4]
    %at = broadcast %left, [4]\n%row = take %u, %left, 0\n%y = scatter %t, %row, %at, [index, 0], op=sum
    %less = sub %left, 1\n%more = ge %less, 0\noutput %more\noutput %y\noutput %less\noutput %row";

/// A loop whose body reads, changes and passes on its tables and lists in any order.
fn random_loop(rng: &mut Rng) -> String {
    let names = |names: &[&str]| names.iter().map(|name| format!("%{name}")).collect::<Vec<_>>();
    let mut pools = [names(&["fixed", "s", "t"]), names(&["k", "l"]), names(&["row"])];
    let pick = |rng: &mut Rng, pool: &[String]| {
        pool[pool.len() - 1 - rng.below(pool.len()).min(rng.below(pool.len()))].clone()
    };
    let mut body = String::new();
    for step in 0..1 + rng.below(9) {
        let [t, list, row] = pools.each_ref().map(|pool| pick(rng, pool));
        let (u, at) = (pick(rng, &pools[0]), ["%here", "%there"][rng.below(2)]);
        let (kind, line) = match rng.below(13) {
            0 | 1 => (0, format!("scatter {t}, {row}, {at}, [index, 0]")),
            2 => (0, format!("sub {t}, {u}")),
            3 => (0, format!("call {t}, {row}, {at}, put : i64[n, 4]")),
            4 => (0, format!("if %odd, {t}, {row}, {at}, put, same : i64[n, 4]")),
            5 => (
                0,
                format!(
                    "loop %odd, {t}, %i, {u}, again, carried=2 : i64[n, 4], i64[], i64[c{step}, 4]"
                ),
            ),
            6 => (1, format!("concat {list}, {row}, 0")),
            7 => (1, format!("scatter {list}, {row}, %four, [index], op=sum")),
            8 => (1, format!("call {list}, {row}, grow : i64[c{step}]")),
            9 => (2, format!("slice {list}, start=[3], len=[4], step=[-1]")),
            10 => (2, format!("add {row}, {}", pick(rng, &pools[2]))),
            _ => (2, format!("gather {t}, {at}, [index, 0]")),
        };
        body += &match line.contains(':') {
            true => format!("%c{step} = {line}\n%v{step} = result %c{step}, 0\n"),
            false => format!("%v{step} = {line}\n"),
        };
        pools[kind].push(format!("%v{step}"));
    }
    for (position, kind) in [0, 0, 1, 1, 2, 0].into_iter().enumerate() {
        body += &format!("output y{position} = {}\n", pick(rng, &pools[kind]));
    }
    let results = (1..7).map(|n| format!("%r{n} = result %ran, {n}\noutput %r{n}\n"));
    format!(
        "%s = input : i64[n, 4]\n%t = input : i64[n, 4]\n%k = input : i64[4]\n%l = input : i64[5]
         %zero = constant 0 : i64[]\n%lens = sizes [n]\n%count = reshape %lens, []\n%any = lt %zero, %count
         %ran = loop %any, %zero, %s, %t, %k, %l, %s, step, carried=5 : i64[], i64[n, 4], i64[n, 4], \
           i64[p], i64[q], i64[n, 4], i64[n, n, 4]\n{}
         function step [n]\n%i = input : i64[]\n%s = input : i64[n, 4]\n%t = input : i64[n, 4]
         %k = input : i64[a]\n%l = input : i64[b]\n%fixed = input : i64[n, 4]\n%row = take %fixed, %i, 0
         %here = broadcast %i, [4]\n%there = neg %here\n%four = iota 4\n%half = rem %i, 2\n%odd = eq %half, 1
         %j = add %i, 1\n%lens = sizes [n]\n%count = reshape %lens, []\n%again = lt %j, %count
         output %again\noutput %j\n{body}{HELPERS}",
        results.collect::<String>()
    )
}

#[test]
fn random_bodies() {
    let usual = if targets() == ["cpu"] { "0..40" } else { "0..2" };
    for seed in seeds("TENFUSE_TEST_LOOP_SEEDS", usual) {
        checked(graph(&random_loop(&mut Rng(seed))));
    }
}
