//! Slices that move ahead of products.

use tenfuse::CompileOptions;

use crate::harness::{Draw, Rng, Subject, graph};

/// A layer with attention and a residual, then a norm and a head, whose result is `%logits`.
const MODEL: &str = "%x = input : f32[b, n, 8]\n%v = constant normal(1, 0.3) : f32[8, 8]
    %w = constant normal(2, 0.3) : f32[8, 11]\n%gain = constant normal(3, 1) : f32[8]
    %mask = input : f32[b, n, n]\n%mixed = attention %x, %x, %x, %mask, scale=0.5
    %flat = reshape %mixed, [b * n, 8]\n%product = matmul %flat, %v
    %update = reshape %product, [b, n, 8]\n%h = add %update, %mixed
    %normal = rms_norm %h, %gain, [2]\n%logits = matmul %normal, %w";

/// Checks the results, and gives the types of the products that remain.
fn products(ending: &str) -> Vec<String> {
    let text = format!("{MODEL}\n{ending}\noutput %y");
    let (subject, mut rng) = (Subject::new(graph(&text), &[3]), Rng(0));
    for (b, n) in [(1, 5), (3, 4), (2, 1), (2, 0)] {
        // A position that is out of range fails alike on both sides.
        let _ = subject.check(&rng.inputs(&subject.graph, &[("b", b), ("n", n)]));
    }
    let optimized = tenfuse::emit(&subject.graph, "optimized", &CompileOptions::new()).unwrap();
    let lines =
        optimized.lines().filter(|line| line.contains("= dot") || line.contains("= attention"));
    let ty = |line: &str| {
        format!("{}]", line.split(" : f32").nth(1).unwrap().split(']').next().unwrap())
    };
    lines.map(ty).collect()
}

#[test]
fn only_the_rows_that_are_read_are_computed() {
    let last = ["[b, 1, 8]", "[b, 8]", "[b, 1, 11]"];
    assert_eq!(products("%y = slice %logits, [b, 1, 11], start=[0, n - 1, 0]"), last);
    assert_eq!(products("%i = constant -1 : i64[]\n%y = take %logits, %i, 1"), last);
    let odd = products("%y = slice %logits, [b, 2, 11], start=[0, 3, 0], step=[1, -2, 1]");
    assert_eq!(odd, ["[b, 2, 8]", "[2*b, 8]", "[b, 2, 11]"]);
    assert_eq!(products("%y = slice %logits, [1, n, 11]"), ["[1, n, 8]", "[n, 8]", "[1, n, 11]"]);
}

#[test]
fn a_slice_stops_where_other_rows_matter() {
    let first = "%y = slice %logits, [b, 1, 11]";
    assert_eq!(products(&format!("{first}\noutput %h")), ["[b, n, 8]", "[b*n, 8]", "[b, 1, 11]"]);
    let whole = ["[b, n, 8]", "[b*n, 8]", "[b, n, 11]"];
    assert_eq!(products("%p = softmax %logits, [1]\n%y = slice %p, [b, 1, 11]"), whole);
    assert_eq!(products("%y = slice %logits, [b, n, 3]"), whole);
}
