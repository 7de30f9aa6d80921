//! Tuning. Choices are tested on a target whose clock is made up, so no test depends on real time.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tenfuse::extend::kernel::{Choice, Kernel};
use tenfuse::extend::{Address, Claim, Device, Fault, Launch, Memory, PackJob, Queue, Target};
use tenfuse::{CompileOptions, ErrorKind, Graph, Module, Result, Tensor, TuneOptions};
use tenfuse_backend_cranelift::CpuTarget;

use crate::cli::tenfuse_with;
use crate::{ENCODER, cpu, graph};

/// The seconds of each launch of a candidate, in a cycle.
type Script = &'static [(&'static str, &'static [u64])];

const DEFAULT: Script = &[("default", &[100])];

/// The CPU, with scripted candidates. `wrong` computes nothing, and `broken` cannot be launched.
#[derive(Clone)]
struct Scripted {
    cpu: CpuTarget,
    machine: &'static str,
    script: Script,
    log: Arc<Mutex<Log>>,
}

#[derive(Default)]
struct Log {
    /// The candidate of each contraction that was launched, and its buffers.
    launches: Vec<(String, Vec<Address>)>,
    timings: usize,
    clock: u64,
}

impl Scripted {
    fn new(script: Script) -> Self {
        Self { cpu: CpuTarget::new(Some(1)).unwrap(), machine: "one", script, log: Arc::default() }
    }

    fn options(&self) -> CompileOptions {
        CompileOptions::new().custom_target(Arc::new(self.clone()))
    }

    fn tune(&self, graph: &Graph, how: &TuneOptions) -> Module {
        tenfuse::compile(graph, &self.options().tune_with(how)).unwrap()
    }

    /// The candidates that a call with this many rows uses.
    fn used(&self, module: &Module, rows: usize) -> Vec<String> {
        self.log.lock().unwrap().launches.clear();
        module.run(&[("x", Tensor::new(&[rows, 8], vec![0.5f32; rows * 8]).unwrap())]).unwrap();
        self.log.lock().unwrap().launches.drain(..).map(|(name, _)| name).collect()
    }
}

/// A device or a queue of the CPU, with the kernels as tenfuse gave them.
struct Watched<T>(T, Scripted, Arc<[Kernel]>);

// SAFETY: the CPU's target does the work.
unsafe impl Target for Scripted {
    fn name(&self) -> &str {
        "scripted"
    }

    fn claims(&self, claim: Claim) -> bool {
        self.cpu.claims(claim)
    }

    fn packs(&self, kernel: &Kernel, buffer: usize) -> bool {
        self.cpu.packs(kernel, buffer)
    }

    fn pack(&self, jobs: &[PackJob<'_>]) -> Result<Vec<Tensor>> {
        self.cpu.pack(jobs)
    }

    fn candidates(&self, _: &Kernel) -> Vec<String> {
        self.script.iter().map(|(name, _)| name.to_string()).collect()
    }

    fn machine(&self) -> String {
        self.machine.into()
    }

    fn load(&self, kernels: &[Kernel]) -> Result<Box<dyn Device>> {
        Ok(Box::new(Watched(self.cpu.load(kernels)?, self.clone(), kernels.into())))
    }
}

// SAFETY: the CPU's device does the work.
unsafe impl Device for Watched<Box<dyn Device>> {
    fn name(&self) -> &str {
        "scripted"
    }

    fn is_host(&self) -> bool {
        true
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.0.allocate(bytes)
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Watched(self.0.queue()?, self.1.clone(), self.2.clone())))
    }
}

impl Queue for Watched<Box<dyn Queue>> {
    unsafe fn write(&mut self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.0.write(to, from) }
    }

    unsafe fn read(&mut self, to: &mut [u8], from: Address) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.0.read(to, from) }
    }

    unsafe fn launch(&mut self, launch: Launch<'_>) -> Result<()> {
        let Kernel { anchor, choices, .. } = &self.2[launch.kernel];
        let chosen = Choice::nearest(choices, launch.sizes);
        let name = chosen.and_then(|at| choices[at].candidate.as_deref()).unwrap_or("default");
        if anchor.is_some() {
            let mut log = self.1.log.lock().unwrap();
            let cycle = self.1.script.iter().chain(DEFAULT).find(|x| x.0 == name);
            let cycle = cycle.expect("a name that the target listed").1;
            let earlier = log.launches.iter().filter(|(other, _)| other == name).count();
            log.clock += cycle[earlier % cycle.len()];
            log.launches.push((name.into(), launch.buffers.into()));
        }
        match name {
            "wrong" => Ok(()),
            "broken" => Err(tenfuse::Error::new(ErrorKind::Device, "too many blocks")),
            // SAFETY: the contracts are the same.
            _ => unsafe { self.0.launch(launch) },
        }
    }

    fn finish(&mut self) -> Result<Option<Fault>> {
        self.0.finish()
    }

    fn time(&mut self, work: &mut dyn FnMut(&mut dyn Queue) -> Result<()>) -> Result<Duration> {
        let start = self.1.log.lock().unwrap().clock;
        work(self)?;
        let mut log = self.1.log.lock().unwrap();
        log.timings += 1;
        Ok(Duration::from_secs(log.clock - start))
    }
}

const FAST: Script = &[("slow", &[300]), ("fast", &[80])];

const PRODUCT: &str = "%x = input : f32[n, 8]
    %w = weight uniform(1, -1, 1) : f32[8, 24]
    %y = dot %x, %w
    output %y";

/// The second product has five times the work of the first.
const TWO_PRODUCTS: &str = "%x = input : f32[n, 8]
    %v = weight uniform(1, -1, 1) : f32[8, 24]
    %w = weight uniform(2, -1, 1) : f32[24, 40]
    %h = dot %x, %v
    %y = dot %h, %w
    output %y";

fn unhurried() -> TuneOptions {
    TuneOptions::new().budget(Duration::from_secs(1 << 40)).cache(false)
}

fn report(module: &Module) -> Value {
    serde_json::from_str(&module.tuning().unwrap().to_json()).unwrap()
}

fn each(report: &Value, field: &str) -> Value {
    report["contractions"].as_array().unwrap().iter().map(|entry| entry[field].clone()).collect()
}

#[test]
fn only_a_right_candidate_that_wins_clearly_is_taken() {
    let cases: [(Script, &str); 6] = [
        (&[("slow", &[300]), ("fast", &[80]), ("faster", &[60]), ("equal", &[100])], "faster"),
        (&[("wrong", &[1]), ("broken", &[1]), ("fast", &[80])], "fast"),
        (&[("barely", &[99])], "default"),
        (&[("erratic", &[50, 50, 50, 120])], "default"),
        (&[("lucky", &[110, 10, 110, 110, 110, 110, 110]), ("steady", &[90])], "steady"),
        (&[("once delayed", &[80, 80, 80, 80, 80, 80, 80, 80, 80, 80, 80, 900])], "once delayed"),
    ];
    for (script, winner) in cases {
        let target = Scripted::new(script);
        let module = target.tune(&graph(PRODUCT), &unhurried());
        assert_eq!(each(&report(&module), "chosen"), json!([winner]));
        assert_eq!(target.used(&module, 1), [winner]);
    }
}

#[test]
fn the_report_gives_every_time_and_names_wrong_answers() {
    let target = Scripted::new(&[("wrong", &[1]), ("fast", &[80])]);
    let module = target.tune(&graph(PRODUCT), &unhurried().sizes(&[("n", 5)]));
    let times = json!([
        {"name": "default", "us": 100e6}, {"name": "wrong", "us": null}, {"name": "fast", "us": 80e6},
    ]);
    assert_eq!(report(&module)["contractions"][0]["candidates"], times);
    let summary = module.tuning().unwrap().to_string();
    let line = "k0 matmul f32[5, 24] by 8: fast takes 0.80 of the time; another answer from wrong";
    assert!(summary.contains(" at n=5 ") && summary.ends_with(line), "{summary}");
}

#[test]
fn nothing_is_timed_unasked() {
    let target = Scripted::new(FAST);
    let module = tenfuse::compile(&graph(PRODUCT), &target.options().tune(false)).unwrap();
    assert_eq!(target.used(&module, 1), ["default"]);
    assert!(module.tuning().is_none() && target.log.lock().unwrap().timings == 0);
}

#[test]
fn the_budget_goes_to_the_most_work_first() {
    // A trial takes 3,740 seconds: one timing to gauge the launches, the heats and the final.
    for (seconds, outcomes, used) in [
        (0, ["out of time"; 2], ["default"; 2]),
        (3000, ["out of time"; 2], ["default"; 2]),
        (5000, ["timed", "out of time"], ["default", "fast"]),
        (8000, ["timed"; 2], ["fast"; 2]),
    ] {
        let target = Scripted::new(FAST);
        let module =
            target.tune(&graph(TWO_PRODUCTS), &unhurried().budget(Duration::from_secs(seconds)));
        assert_eq!(each(&report(&module), "outcome"), json!(outcomes));
        assert!(report(&module)["seconds"].as_f64().unwrap() <= seconds as f64 + 300.0);
        assert_eq!(target.used(&module, 1), used);
    }
}

#[test]
fn a_winner_is_used_only_near_the_sizes_that_it_won_at() {
    let target = Scripted::new(FAST);
    let module =
        target.tune(&graph(PRODUCT), &unhurried().sizes(&[("n", 10)]).sizes(&[("n", 100)]));
    let used = [1, 7, 15, 16, 100, 151].map(|rows| target.used(&module, rows).remove(0));
    assert_eq!(used, ["default", "fast", "fast", "default", "fast", "default"]);
}

#[test]
fn launches_take_turns_among_copies_of_weights_as_large_as_the_models() {
    let target = Scripted::new(FAST);
    target.tune(&graph(TWO_PRODUCTS), &unhurried());
    // The small product is timed last, and its weights are a fifth of the large one's.
    let log = target.log.lock().unwrap();
    let mut weights = Vec::from_iter(log.launches.iter().rev().take(20).map(|(_, all)| all[1]));
    weights.sort_unstable();
    weights.dedup();
    assert!((4..=7).contains(&weights.len()), "{weights:?}");
}

#[test]
fn a_file_keeps_the_winners_for_each_machine_and_uses_only_those_that_fit() {
    let one = Scripted::new(FAST);
    let saved = one.tune(&graph(PRODUCT), &unhurried()).save_to_bytes().unwrap();
    let used = |target: &Scripted, saved: &[u8]| {
        let (graph, before) =
            (tenfuse::load_bytes(saved.to_vec()).unwrap(), target.log.lock().unwrap().timings);
        let used = target.used(&tenfuse::compile(&graph, &target.options()).unwrap(), 1);
        assert_eq!(target.log.lock().unwrap().timings, before);
        used
    };
    assert_eq!(used(&one, &saved), ["fast"]);
    let two = Scripted { machine: "two", ..Scripted::new(&[("fast", &[200]), ("other", &[70])]) };
    assert_eq!(used(&two, &saved), ["default"]);
    assert_eq!(used(&Scripted::new(&[("renamed", &[1])]), &saved), ["default"]);

    let opened = tenfuse::load_bytes(saved).unwrap();
    assert_eq!(each(&report(&one.tune(&opened, &unhurried())), "outcome"), json!(["remembered"]));
    let both = two.tune(&opened, &unhurried()).save_to_bytes().unwrap();
    assert_eq!([used(&one, &both), used(&two, &both)], [["fast"], ["other"]]);
}

#[test]
fn sizes_that_the_model_refuses_are_an_error() {
    let bounded = graph("%x = input : f32[n]\n%y = reshape %x, [1000]\noutput %y");
    for (name, words) in
        [("n", "the sizes to tune for: "), ("m", "no size 'm' to tune for; it has n")]
    {
        let options = cpu().tune_with(&unhurried().sizes(&[(name, 7)]));
        let error = tenfuse::compile(&bounded, &options).unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(words), "{error}");
    }
    let guessed = tenfuse::compile(&bounded, &cpu().tune_with(&unhurried())).unwrap();
    assert_eq!(report(&guessed)["sizes"], json!([{"n": 1000}]));
}

#[test]
fn a_model_with_a_cache_is_tuned_for_decoding_and_for_a_prompt() {
    let decoder = graph(
        "%x = input : f32[n, 1, 8]
         %past = input : f32[batch, p, 8]
         %new = input : f32[batch, t, 8]
         %mask = input : f32[batch, total, 8]
         %present = concat %past, %new, 1
         %fitted = reshape %mask, [batch, p + t, 8]
         %y = mul %present, %fitted
         output %y
         output %present",
    );
    let module = tenfuse::compile(&decoder, &cpu().tune_with(&unhurried())).unwrap();
    let sizes = json!([
        {"n": 1, "batch": 1, "p": 256, "t": 1, "total": 257},
        {"n": 1, "batch": 1, "p": 0, "t": 64, "total": 64},
    ]);
    assert_eq!(report(&module)["sizes"], sizes);
}

#[test]
fn contractions_in_functions_are_found_and_made_up_indices_do_no_harm() {
    let calling = graph(
        "%x = input : f32[n, 8]
         %call = call %x, \"f\" : f32[n, 24]
         %y = result %call, 0
         output %y
         function \"f\"
         %a = input : f32[n, 8]
         %w = weight uniform(1, -1, 1) : f32[8, 24]
         %table = weight uniform(2, -1, 1) : f32[3]
         %p = dot %a, %w
         %large = mul %p, 1000
         %index = cast %large, i64
         %y = gather %table, %index, [index]
         output %y",
    );
    let module = Scripted::new(FAST).tune(&calling, &unhurried());
    assert_eq!(each(&report(&module), "chosen"), json!(["fast"]));
}

/// Runs a command on the CPU with a cache in `folder`, and gives what it prints.
fn command(folder: &Path, arguments: &[&str]) -> (String, String) {
    let arguments = [arguments, &["--target", "cpu", "--threads", "2"]].concat();
    let ran = tenfuse_with(folder, &[("TENFUSE_CACHE", "cache")], &arguments);
    assert_eq!(ran.status, 0, "{}", ran.err);
    (ran.out, ran.err)
}

#[test]
fn every_candidate_of_the_cpu_agrees_with_the_default() {
    let folder = tempfile::tempdir().unwrap();
    let tune = ["--dim", "length=9", "--tune", "--tune-seconds", "1e6", "--tune-report", "r.json"];
    command(folder.path(), &[&["check", ENCODER][..], &tune].concat());
    let reports: Value =
        serde_json::from_slice(&fs::read(folder.path().join("r.json")).unwrap()).unwrap();
    assert_eq!(reports[0]["sizes"], json!([{"batch": 1, "length": 9}]));
    let lists = each(&reports[0], "candidates");
    let timings =
        Vec::from_iter(lists.as_array().unwrap().iter().flat_map(|x| x.as_array().unwrap()));
    assert!(timings.len() > 100 && timings.iter().all(|timing| timing["us"].is_f64()), "{lists}");
}

#[test]
fn the_cache_serves_only_when_asked_and_any_damage_costs_only_the_default() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, cache) = (folder.path(), folder.path().join("cache/tuning.json"));
    fs::write(folder.join("m.tfir"), format!("tfir 1\n{PRODUCT}")).unwrap();
    let timed =
        command(folder, &["run", "m.tfir", "--dim", "n=9", "--tune", "--tune-seconds", "1e6"]);
    assert!(timed.1.contains("1 timed"), "{}", timed.1);
    let mut records: Value = serde_json::from_slice(&fs::read(&cache).unwrap()).unwrap();
    records[0]["choices"][0]["candidate"] = json!("depth/2");
    fs::write(&cache, records.to_string()).unwrap();

    let remembered = ["--dim", "n=9", "--tune", "--tune-seconds", "0"];
    let is_tuned = |model: &str, more: &[&str]| {
        let listing = command(folder, &[&["compile", model, "--emit", "kernels"], more].concat()).0;
        assert_eq!(listing.contains("tuned"), listing.contains("tuned depth/2 near p0 = 9"));
        listing.contains("tuned")
    };
    assert!(is_tuned("m.tfir", &remembered) && !is_tuned("m.tfir", &[]));
    command(folder, &[&["compile", "m.tfir", "-o", "m.tfx"][..], &remembered].concat());
    let objects = [&[][..], &remembered].map(|more| {
        let object = ["compile", "m.tfir", "--emit", "object", "--cpu", "native", "-o", "m.o"];
        command(folder, &[&object, more].concat());
        fs::read(folder.join("m.o")).unwrap().windows(7).any(|bytes| bytes == b"depth/2")
    });
    assert_eq!(objects, [false, true]);

    let whole = records.to_string();
    let mut damaged = vec![whole[..whole.len() / 2].into(), "[".repeat(100_000), "{}".into()];
    for (place, value) in [
        ("/0/machine", json!("another")),
        ("/0/choices", json!(7)),
        ("/0/choices/0/kernel", json!("12")),
        ("/0/choices/0/candidate", json!("depth*1024\u{1b}")),
        ("/0/choices/0/sizes", json!([[u64::MAX, i64::MIN]])),
    ] {
        let mut changed = records.clone();
        *changed.pointer_mut(place).unwrap() = value;
        damaged.push(changed.to_string());
    }
    for text in damaged {
        fs::write(&cache, text).unwrap();
        assert!(!is_tuned("m.tfir", &remembered));
    }
    assert!(is_tuned("m.tfx", &[]));
}
