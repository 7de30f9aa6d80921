//! Training over epochs of batches, in a run that can be broken off and resumed.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use tenfuse_ir::{Result, RunOptions, Tensor, ensure};

use super::checkpoint::{self, Checkpoint};
use super::{StepOptions, Trainer};
use crate::Outputs;

/// How long a run goes between two checkpoints, unless it is told a number of steps.
const USUAL_INTERVAL: Duration = Duration::from_secs(300);

/// How to [fit](Trainer::fit). By default that is one epoch, with no checkpoint and no bar.
#[derive(Clone, Debug)]
pub struct FitOptions {
    epochs: u64,
    checkpoint: Option<PathBuf>,
    save_every: Option<u64>,
    shows_progress: bool,
    run: RunOptions,
}

impl Default for FitOptions {
    fn default() -> Self {
        let (checkpoint, save_every, shows_progress, run) = Default::default();
        Self { epochs: 1, checkpoint, save_every, shows_progress, run }
    }
}

impl FitOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how often to go through the batches, counting the epochs of a run that is resumed.
    #[must_use]
    pub fn epochs(self, epochs: u64) -> Self {
        Self { epochs, ..self }
    }

    /// Resumes from this `.safetensors` file if it exists. It is written every five minutes, after
    /// each epoch, and when the run is broken off.
    #[must_use]
    pub fn checkpoint(self, path: impl AsRef<Path>) -> Self {
        Self { checkpoint: Some(path.as_ref().into()), ..self }
    }

    /// Writes the checkpoint after every so many steps, in place of every five minutes.
    #[must_use]
    pub fn save_every(self, steps: u64) -> Self {
        Self { save_every: Some(steps), ..self }
    }

    /// Shows a bar on standard error, if that is a terminal.
    #[must_use]
    pub fn progress(self, shows_progress: bool) -> Self {
        Self { shows_progress, ..self }
    }

    /// Gives a way to cancel the run, or a limit on the memory of a step.
    #[must_use]
    pub fn run_options(self, run: &RunOptions) -> Self {
        Self { run: run.clone(), ..self }
    }
}

/// A run in progress. Rust and Python each loop over their own batches, and tell it what happens.
#[doc(hidden)]
pub struct Course {
    options: FitOptions,
    /// The steps that the trainer had taken at the start of this epoch, had there been no break.
    origin: u64,
    /// The position at the last checkpoint, and its time.
    saved: ([u64; 2], Instant),
}

#[doc(hidden)]
impl Course {
    pub fn begin(trainer: &mut Trainer, options: &FitOptions) -> Result<Self> {
        ensure!(options.save_every != Some(0), Input, "save_every must be at least 1");
        trainer.position = [0; 2];
        if let Some(path) = &options.checkpoint {
            checkpoint::check_name(path)?;
            if path.exists() {
                let (saved, own) = (Checkpoint::read(path)?, trainer.steps);
                ensure!(
                    own <= saved.steps,
                    Input,
                    "{}: going on from its {} steps would undo the trainer's {own}; name another file",
                    path.display(),
                    saved.steps
                );
                trainer.go_on_from(saved, path)?;
            } else {
                // Writing at once shows a path that cannot be written, before any work is lost.
                trainer.save_checkpoint(path)?;
            }
        }
        let origin = trainer.steps.wrapping_sub(trainer.position[1]);
        Ok(Self { options: options.clone(), origin, saved: (trainer.position, Instant::now()) })
    }

    /// The number of the epoch to go on with, and how many of its batches are done.
    pub fn next_epoch(&self, trainer: &Trainer) -> Option<[u64; 2]> {
        Some(trainer.position).filter(|&[epoch, _]| epoch < self.options.epochs)
    }

    /// Writes the checkpoint if it is due.
    pub fn after_step(&mut self, trainer: &mut Trainer) -> Result<()> {
        let is_due = match self.options.save_every {
            Some(steps) => trainer.steps.is_multiple_of(steps),
            None => self.saved.1.elapsed() >= USUAL_INTERVAL,
        };
        if is_due { self.save(trainer) } else { Ok(()) }
    }

    /// Ends an epoch that had this many batches.
    pub fn after_epoch(&mut self, trainer: &mut Trainer, batches: u64) -> Result<()> {
        let (epoch, done) = (trainer.position[0], trainer.steps.wrapping_sub(self.origin));
        ensure!(
            batches > 0,
            Input,
            "epoch {} has no batches; an iterator that is used up cannot serve again",
            epoch + 1
        );
        ensure!(
            batches >= done,
            Input,
            "the checkpoint is {done} batches into an epoch, but there are only {batches}"
        );
        (trainer.position[0], self.origin) = (epoch + 1, trainer.steps);
        self.save(trainer)
    }

    /// Writes the checkpoint, if there is one and the run has moved on.
    pub fn save(&mut self, trainer: &mut Trainer) -> Result<()> {
        trainer.position[1] = trainer.steps.wrapping_sub(self.origin);
        if let Some(path) =
            self.options.checkpoint.as_ref().filter(|_| trainer.position != self.saved.0)
        {
            trainer.save_checkpoint(path)?;
        }
        self.saved = (trainer.position, Instant::now());
        Ok(())
    }
}

impl Trainer {
    /// Takes a step on each batch of each epoch, and gives the losses of the steps that it took.
    ///
    /// `batches` is called with the number of each epoch, from 0. A run that is resumed passes over
    /// the batches that it has done, so an epoch must give the same ones each time it is asked for.
    pub fn fit<Batches, Batch, Name>(
        &mut self,
        mut batches: impl FnMut(u64) -> Batches,
        options: &FitOptions,
    ) -> Result<Vec<f64>>
    where
        Batches: IntoIterator<Item = Batch>,
        Batch: AsRef<[(Name, Tensor)]>,
        Name: AsRef<str>,
    {
        let (mut course, mut losses) = (Course::begin(self, options)?, Vec::new());
        let step = StepOptions::new().run_options(&options.run);
        while let Some([epoch, done]) = course.next_epoch(self) {
            let batches = batches(epoch).into_iter();
            let (bar, mut count) = (bar(options, epoch, batches.size_hint().1), 0);
            for batch in bar.wrap_iter(batches) {
                count += 1;
                if count > done {
                    let outputs = self.step_with(batch.as_ref(), &step);
                    let outputs = outputs.or_else(|error| course.save(self).and(Err(error)))?;
                    let loss = self.loss_in(&outputs)?;
                    bar.set_message(format!("loss {loss:.4}, {} skipped", self.skipped()?));
                    losses.push(loss);
                    course.after_step(self)?;
                }
            }
            course.after_epoch(self, count)?;
        }
        Ok(losses)
    }

    fn loss_in(&self, outputs: &Outputs) -> Result<f64> {
        Ok(outputs.get(&self.model.recipe.loss)?.scalars().map(|x| x.to_f64()).sum())
    }
}

fn bar(options: &FitOptions, epoch: u64, batches: Option<usize>) -> ProgressBar {
    let bar = match batches {
        _ if !options.shows_progress => return ProgressBar::hidden(),
        Some(batches) => ProgressBar::new(batches as u64),
        None => ProgressBar::no_length(),
    };
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} {eta} {msg}");
    bar.with_style(style.expect("the template is valid")).with_prefix(format!(
        "epoch {}/{}",
        epoch + 1,
        options.epochs
    ))
}
