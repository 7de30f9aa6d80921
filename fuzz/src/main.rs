//! Long runs: `cargo xtask fuzz -- --help`.
//!
//! Graphs are checked in child processes, so that a crash or a hang is a finding like any other.

use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, ValueEnum};
use tenfuse::Graph;
use tenfuse_fuzz::{Backend, Tally, check, generate, shrink};

/// A graph that takes this many seconds has hung, and its process is ended.
const PATIENCE: u32 = 300;
/// How long a failure is shrunk for.
const SHRINKING: Duration = Duration::from_secs(60);
/// How many seeds a child process takes at most.
const BATCH: u64 = 500;

/// Checks random graphs against the interpreter, and saves each failure as a small .tfir file.
#[derive(Parser)]
#[command(name = "cargo xtask fuzz")]
struct Options {
    /// What to check
    #[arg(long, value_enum, default_value = "cpu")]
    target: Backend,
    /// The seeds, as FIRST..END or one alone [default: 0..100000, or 0..1000 for cuda]
    #[arg(long, value_parser = parse_seeds)]
    seeds: Option<Range<u64>>,
    /// How many graphs to check at once [default: one for each core]
    #[arg(long)]
    jobs: Option<usize>,
    /// Stop after this many failures
    #[arg(long, default_value_t = 10)]
    failures: usize,
    /// Where to save them
    #[arg(long, default_value = "target/fuzz-failures")]
    out: PathBuf,
    /// Check this saved graph with each seed's inputs, in this process
    #[arg(long, value_name = "FILE")]
    replay: Option<PathBuf>,
    /// Check the seeds in this process, and print a tally for each
    #[arg(long, hide = true)]
    child: bool,
}

fn parse_seeds(text: &str) -> Result<Range<u64>> {
    Ok(match text.split_once("..") {
        Some((first, end)) => first.parse()?..end.parse()?,
        None => text.parse().map(|seed: u64| seed..seed.saturating_add(1))?,
    })
}

fn main() -> Result<()> {
    let options = Options::parse();
    let usual = if options.target == Backend::Cuda { 0..1_000 } else { 0..100_000 };
    let seeds = options.seeds.clone().unwrap_or(usual);
    if !options.child && options.replay.is_none() {
        return Campaign {
            options,
            progress: Mutex::new(Progress { seeds, ..Progress::default() }),
        }
        .run();
    }
    let saved = options.replay.as_ref().map(tenfuse::load).transpose()?;
    for seed in seeds {
        // SAFETY: this only sets a timer, whose signal ends the process.
        unsafe { libc::alarm(PATIENCE) };
        let graph = saved.clone().map_or_else(|| generate(seed), Ok)?;
        let tally = check(&graph, seed, options.target).map_err(|fault| anyhow!(fault))?;
        if options.child {
            let Tally { calls, refused, elements, not_finite, excused } = tally;
            println!("{calls} {refused} {elements} {not_finite} {excused}");
        }
    }
    Ok(())
}

struct Campaign {
    options: Options,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// Those that no job has taken.
    seeds: Range<u64>,
    passed: usize,
    failed: usize,
    tally: Tally,
}

impl Campaign {
    fn progress(&self) -> std::sync::MutexGuard<'_, Progress> {
        self.progress.lock().expect("no job panics")
    }

    fn run(&self) -> Result<()> {
        let cores = || thread::available_parallelism().map_or(1, usize::from);
        let jobs = self.options.jobs.unwrap_or_else(cores).max(1);
        thread::scope(|scope| {
            let running: Vec<_> =
                (0..jobs).map(|_| scope.spawn(|| self.job(jobs as u64))).collect();
            running.into_iter().try_for_each(|job| job.join().expect("no job panics"))
        })?;
        let Progress { passed, failed, tally, .. } = *self.progress();
        let share = |part: usize, whole: usize| 100.0 * part as f64 / whole.max(1) as f64;
        println!(
            "{passed} graphs passed and {failed} failed. Of {} calls, {:.1}% were rightly refused. \
             Of {} elements, {:.1}% were NaN or infinite, and {:.3}% were let off as unstable.",
            tally.calls,
            share(tally.refused, tally.calls),
            tally.elements,
            share(tally.not_finite, tally.elements),
            share(tally.excused, tally.elements),
        );
        ensure!(failed == 0, "the failures are in {}", self.options.out.display());
        Ok(())
    }

    fn job(&self, jobs: u64) -> Result<()> {
        let mut batch = 0..0;
        loop {
            let mut progress = self.progress();
            if batch.is_empty() {
                let Range { start, end } = progress.seeds;
                progress.seeds.start += end.saturating_sub(start).div_ceil(4 * jobs).min(BATCH);
                batch = start..progress.seeds.start;
            }
            if batch.is_empty() || progress.failed >= self.options.failures {
                return Ok(());
            }
            eprintln!("{} passed, {} failed; starting {batch:?}", progress.passed, progress.failed);
            drop(progress);
            let mut child = self.child(batch.clone())?.stdout(Stdio::piped()).spawn()?;
            for line in BufReader::new(child.stdout.take().context("no pipe")?).lines() {
                let numbers: Vec<usize> = line?.split(' ').flat_map(str::parse).collect();
                let [calls, refused, elements, not_finite, excused] = numbers[..] else { continue };
                let mut progress = self.progress();
                progress.tally += Tally { calls, refused, elements, not_finite, excused };
                progress.passed += 1;
                batch.start += 1;
            }
            let status = child.wait()?;
            if !status.success() {
                self.progress().failed += 1;
                self.report(batch.start, status)?;
                batch.start += 1;
            }
        }
    }

    fn child(&self, seeds: Range<u64>) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        let target = self.options.target.to_possible_value().context("a target has a name")?;
        command.args(["--child", "--target", target.get_name(), "--seeds", &format!("{seeds:?}")]);
        Ok(command)
    }

    /// Shrinks a seed's graph while its process ends in the same way, and saves it.
    fn report(&self, seed: u64, status: ExitStatus) -> Result<()> {
        let Ok(Ok(graph)) = std::panic::catch_unwind(|| generate(seed)) else {
            println!("seed {seed} cannot be generated");
            return Ok(());
        };
        let replay = |graph: &Graph, path: &Path| -> Result<_> {
            tenfuse::save(graph, path)?;
            Ok(self
                .child(seed..seed + 1)?
                .arg("--replay")
                .arg(path)
                .env("RUST_BACKTRACE", "0")
                .output()?)
        };
        let (scratch, start) = (tempfile::tempdir()?, Instant::now());
        let small = shrink(&graph, |graph| {
            start.elapsed() < SHRINKING
                && replay(graph, &scratch.path().join("graph.tfir"))
                    .is_ok_and(|x| x.status == status)
        });
        fs::create_dir_all(&self.options.out)?;
        let path = self.options.out.join(format!("{seed}.tfir"));
        let said = String::from_utf8_lossy(&replay(&small, &path)?.stderr).into_owned();
        let (before, after) = (graph.nodes().len(), small.nodes().len());
        println!(
            "seed {seed} ({status}): {}, with {after} of {before} nodes\n{said}",
            path.display()
        );
        Ok(())
    }
}
