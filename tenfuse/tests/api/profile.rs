//! The profiler's formats and counters, and `check`.

use serde_json::{Value, json};
use tenfuse::{
    Collector, GroupBy, HardwareCounters, Module, Profile, ProfileOptions, Row, RowKind, Tensor,
};
use tenfuse_ir::{BinaryOp, Composite, Op};

use crate::cli::tenfuse;
use crate::{ENCODER, cpu, graph};

fn dense() -> (Module, [(&'static str, Tensor); 1]) {
    let text = r#"%x = input : f32[n, 16]
                  %w = weight normal(1, 1) : f32[16, 8]
                  %"=SUM(A1),\"x\"" = matmul %x, %w
                  output y = %"=SUM(A1),\"x\"""#;
    let x = Tensor::new(&[5, 16], vec![1.0f32; 80]).unwrap();
    (tenfuse::compile(&graph(text), &cpu()).unwrap(), [("x", x)])
}

#[test]
fn json_has_the_actual_shapes_and_the_work() {
    let (module, inputs) = dense();
    let profile: Value = serde_json::from_str(&module.profile(&inputs).unwrap().to_json()).unwrap();
    assert_eq!(profile["peak_bytes"], 160);
    let rows = profile["rows"].as_array().unwrap();
    assert!(rows.is_sorted_by(|a, b| a["total_us"].as_f64() >= b["total_us"].as_f64()));
    let mut kinds: Vec<&str> = rows.iter().map(|row| row["kind"].as_str().unwrap()).collect();
    kinds.sort_unstable();
    assert_eq!(kinds, ["alloc", "copy", "copy", "kernel", "shape", "shape"]);
    let kernel = rows.iter().find(|row| row["kind"] == "kernel").unwrap();
    let fields = ["name", "device", "calls", "flops", "shapes", "nodes"].map(|key| &kernel[key]);
    let shapes = ["f32[5, 16]", "f32[16, 8]", "f32[5, 8]"];
    assert_eq!(
        json!(fields),
        json!(["dot (k0)", "cpu", 1, 2 * 5 * 16 * 8, shapes, ["=SUM(A1),\"x\""]])
    );
}

#[test]
fn names_stay_text_in_csv() {
    let (module, inputs) = dense();
    let csv = module.profile(&inputs).unwrap().to_csv();
    let line = csv.lines().find(|line| line.starts_with("\"dot")).unwrap();
    let (rest, slow) = line.rsplit_once(',').unwrap();
    assert!(rest.ends_with(r#","'=SUM(A1),""x""""#) && ["0", "1"].contains(&slow), "{line}");
}

#[test]
fn the_command_prints_every_format() {
    let printed =
        |format: &str| tenfuse(&["profile", ENCODER, "--target", "cpu", "--format", format]).out;
    let rows =
        serde_json::from_str::<Value>(&printed("json")).unwrap()["rows"].as_array().unwrap().len();
    assert_eq!(printed("csv").lines().count(), 1 + rows);
    let table = printed("table");
    assert!(table.lines().count() == 1 + rows + 6 && table.contains("\npeak memory: "), "{table}");
    let trace: Value = serde_json::from_str(&printed("trace")).unwrap();
    assert_eq!(
        trace["traceEvents"].as_array().unwrap().iter().filter(|e| e["ph"] == "X").count(),
        rows
    );
}

#[test]
fn rows_add_up_by_kind_operator_and_module() {
    let text = r#"%x = input : f32[n, 16]
                  %w = weight normal(1, 1) : f32[16, 16]
                  %"/net/layer.1/up/MatMul" = matmul %x, %w
                  %"/net/layer.1/act/Relu" = relu %"/net/layer.1/up/MatMul"
                  %"/net/layer.10/MatMul" = matmul %"/net/layer.1/act/Relu", %w
                  %"head.pool@model.py:7" = scan %"/net/layer.10/MatMul", sum, 1
                  %"head.pool.sums" = scan %"head.pool@model.py:7", sum, 0
                  %"model.py:9" = reduce %"head.pool.sums", max, [1]
                  output y = %"model.py:9""#;
    let profile = tenfuse::compile(&graph(text), &cpu()).unwrap().profile(&dense().1).unwrap();
    let totals = |rows: &[Row]| {
        let figures: [fn(&Row) -> u64; 4] =
            [|x| x.calls, |x| x.flops, |x| x.bytes, |x| x.total.as_nanos() as u64];
        figures.map(|figure| rows.iter().map(figure).sum::<u64>())
    };
    for (by, expected) in [
        (GroupBy::Kind, &["matmul 2", "reduction 1", "scan 2"][..]),
        (GroupBy::Operator, &["matmul 1", "matmul+relu 1", "reduce 1", "scan 2"]),
        (GroupBy::Module, &["(model) 1", "/net/layer.1 1", "/net/layer.10 1", "head.pool 2"]),
    ] {
        let grouped = profile.group_by(by);
        let (kernels, rest): (Vec<_>, Vec<_>) =
            grouped.rows.iter().partition(|row| row.kind == RowKind::Kernel);
        let mut names: Vec<_> = kernels.iter().map(|x| format!("{} {}", x.name, x.calls)).collect();
        names.sort();
        assert_eq!(names, expected);
        assert!(rest.len() == 3 && rest.iter().all(|row| row.name == row.kind.name()));
        assert_eq!(totals(&grouped.rows), totals(&profile.rows));
        assert!(grouped.rows.is_sorted_by(|a, b| a.total >= b.total));
        let events = |profile: &Profile| profile.to_trace().matches(r#""cat":"kernel""#).count();
        assert_eq!(events(&grouped), events(&profile));
    }
}

#[test]
fn the_command_groups_rows_and_marks_those_far_from_both_limits() {
    let run = |more: &[&str]| {
        tenfuse(&[&["profile", ENCODER, "--target", "cpu", "--format", "json"], more].concat())
    };
    assert_eq!(run(&["--group-by", "layer"]).status, 2);
    for more in [&[][..], &["--group-by", "kind"]] {
        let profile: Value = serde_json::from_str(&run(more).out).unwrap();
        let rows = profile["rows"].as_array().unwrap();
        assert_eq!(rows.iter().any(|row| row["name"] == "attention"), !more.is_empty());
        for row in rows {
            let shares = [("flops", "gflop_per_s"), ("bytes", "gb_per_s")].map(|(done, limit)| {
                let most = profile["limits"][limit].as_f64().unwrap() * 1e3;
                row[done].as_f64().unwrap() / row["total_us"].as_f64().unwrap() / most
            });
            let share = shares[0].max(shares[1]);
            assert_eq!(row["slow"], share > 0.0 && share < 0.2, "{row}");
        }
    }
}

#[test]
fn a_collector_adds_a_column() {
    struct Reads(u64);
    impl Collector for Reads {
        fn counters(&self) -> Vec<String> {
            vec!["reads".into()]
        }

        fn read(&mut self, totals: &mut [u64]) -> tenfuse::Result<()> {
            self.0 += 3;
            totals[0] = self.0;
            Ok(())
        }
    }
    let (module, inputs) = dense();
    let profile =
        module.profile_with(&inputs, ProfileOptions::new().collector(&mut Reads(100))).unwrap();
    assert!(profile.rows.iter().all(|row| row.counters == [3]));
    assert!(
        profile.to_json().contains(r#""counters":{"reads":3}"#)
            && profile.to_csv().contains(",\"reads\",slow\n")
    );
}

#[test]
fn hardware_counters_count_or_say_why_not() {
    let (module, inputs) = dense();
    match HardwareCounters::new() {
        Ok(mut counters) => {
            let profile = module
                .profile_with(&inputs, ProfileOptions::new().collector(&mut counters))
                .unwrap();
            assert_eq!(profile.counters[..2], ["cycles", "instructions"]);
            assert!(profile.rows.iter().all(|row| row.counters.len() == 4));
        }
        Err(error) => assert!(error.to_string().starts_with("hardware counters are unavailable (")),
    }
}

#[test]
fn check_names_the_node_that_a_faulty_rewrite_spoils() {
    let graph = tenfuse::load(ENCODER).unwrap();
    let inputs = ["input_ids", "attention_mask"]
        .map(|name| (name, Tensor::new(&[1, 4], vec![1i64, 7, 3, 9]).unwrap()));
    assert!(tenfuse::check(&graph, &inputs, &cpu()).unwrap().divergence.is_none());
    type Fault = fn(&Op, &str) -> Option<Op>;
    let faults: [(Fault, &str); 3] = [
        (
            |op, _| {
                (*op == Op::Composite(Composite::Gelu)).then_some(Op::Composite(Composite::Relu))
            },
            "activated",
        ),
        (
            |op, name| {
                (*op == Op::Binary(BinaryOp::Add) && name == "mix")
                    .then_some(Op::Binary(BinaryOp::Sub))
            },
            "mix",
        ),
        // Only the whole pattern is rewritten, so the fault shows where the pattern ends.
        (
            |op, _| {
                let unscaled =
                    Composite::Attention { scale: tenfuse_ir::Real(1.0), zero_nan: false };
                (op.name() == "attention").then_some(Op::Composite(unscaled))
            },
            "context.heads",
        ),
    ];
    for (fault, node) in faults {
        let options = cpu().custom_pass(move |graph| {
            tenfuse_passes::rewrite(graph, |b, site| {
                let op = fault(&site.node.op, &site.node.origin.sources()[0].name);
                op.map(|op| b.add(op, site.inputs)).transpose()
            })
        });
        assert_eq!(
            tenfuse::check(&graph, &inputs, &options).unwrap().divergence.unwrap().node,
            node
        );
    }
}

#[test]
fn the_command_checks_and_times_passes() {
    let checked = tenfuse(&["check", ENCODER, "--target", "cpu"]);
    assert!(
        checked.out.ends_with("every output is within 1e-4 of the interpreter's\n"),
        "{}",
        checked.err
    );
    let timed = tenfuse(&["run", ENCODER, "--time-passes", "--disable-pass", "attention"]).err;
    assert!(timed.contains("ms  recognize\n") && !timed.contains("attention"), "{timed}");
}
