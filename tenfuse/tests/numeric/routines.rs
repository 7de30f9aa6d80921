//! Lowering sorts, scans and scatters. The host routines themselves are tested in `runtime`.

use tenfuse::{CompileOptions, DType, Module, Tensor};

use crate::harness::{Draw, Inputs, Rng, Subject, agrees, graph};

/// A graph whose results on the CPU must have the same bits at any thread count.
struct Threaded {
    subject: Subject,
    modules: [Module; 3],
}

impl Threaded {
    fn new(text: &str) -> Self {
        let subject = Subject::new(graph(text), &[3]);
        let modules = [1, 2, 7].map(|threads| {
            let options = CompileOptions::new().target("cpu").threads(threads);
            tenfuse::compile(&subject.graph, &options).unwrap()
        });
        Self { subject, modules }
    }

    fn check<const N: usize>(&self, inputs: [(&str, Tensor); N]) {
        let inputs: Inputs = inputs.into_iter().map(|(name, x)| (name.into(), x)).collect();
        self.subject.check(&inputs).unwrap();
        let [one, others @ ..] = self.modules.each_ref().map(|module| module.run(&inputs).unwrap());
        for other in others {
            for (name, want) in one.iter() {
                let same = other.get(name).unwrap().bytes() == want.bytes();
                assert!(same, "{name} depends on the threads\n{}", self.subject.graph);
            }
        }
    }
}

#[test]
fn a_sort_lists_all_that_any_reader_takes() {
    let sorted = "%x = input : f32[2, n]
                  %order = argsort %x, axis=1, descending=true
                  %a = slice %order, len=[1, 2]
                  output a = %a\n";
    for reader in [
        "%b = slice %order, start=[1, 0], len=[1, n - 3]",
        "%b = slice %order, start=[0, 2], len=[2, 3]",
        "%b = slice %order, len=[2, 3], step=[1, 2]",
        "%b = neg %order",
        // This length is not known until after the sort.
        "%top = reduce %a, max, axes=[0, 1]
         %flat = reshape %top, [1]
         %measured = measure %flat, [m]
         %b = slice %order, len=[2, m]",
    ] {
        agrees(&format!("{sorted}{reader}\noutput b = %b"), ["n"], &[[5], [90]]);
    }
}

#[test]
fn a_scan_takes_the_layout_of_its_neighbours() {
    let text = "%x = input : f32[1, 4, n, 5]
                %w = weight normal(1, 1) : f32[4, 4, 1, 1]
                %before = conv %x, %w
                %sums = scan %before, sum, axis=2
                %after = conv %sums, %w
                output y = %after";
    let turned = "%x = input : f32[3, n, 5]
                  %in = permute %x, [2, 0, 1]
                  %sums = scan %in, sum, axis=2
                  %out = permute %sums, [1, 2, 0]
                  output y = %out";
    for (text, launches) in [(text, 3), (turned, 0)] {
        agrees(text, ["n"], &[[1], [7]]);
        let options = CompileOptions::new().target("cpu");
        let code = tenfuse::emit(&graph(text), "bytecode", &options).unwrap();
        assert!(code.matches("launch").count() <= launches, "{code}");
    }
}

#[test]
fn threads_keep_the_order_of_a_scatters_updates() {
    for lookups in ["0, index, 2", "index, 1, 2", "0, 1, index", "2, index, 0"] {
        for op in ["", ", sum"] {
            let mut scatter = Threaded::new(&format!(
                "%x = input : f32[a, n, b]
                 %updates = input : f32[a, n, b]
                 %at = input : i64[a, n, b]
                 %y = scatter %x, %updates, %at, [{lookups}]{op}
                 output y = %y"
            ));
            // On a GPU, any of the updates that replace an element may win.
            let modules = &mut scatter.subject.modules;
            modules.retain(|(_, module)| module.device() == "cpu" || !op.is_empty());
            let mut rng = Rng(5);
            let shapes = if lookups.starts_with('2') {
                [[4, 0, 4], [70, 6, 70]]
            } else {
                [[4, 5, 6], [5, 20, 300]]
            };
            for shape in shapes {
                let [x, updates, at] =
                    [DType::F32, DType::F32, DType::I64].map(|ty| rng.tensor(ty, &shape));
                scatter.check([("x", x), ("updates", updates), ("at", at)]);
            }
        }
    }
}
