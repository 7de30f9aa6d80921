//! `hf:` models: fetching from the Hugging Face Hub into its standard cache.

use std::cell::OnceCell;
use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{env, fs, iter, panic, thread};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, HFResult, RepoTypeModel};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tenfuse_ir::text::printable;
use tenfuse_ir::{Error, Result, bail, ensure, error};

use crate::files::io_error;

const AGENT: &str = concat!("tenfuse/", env!("CARGO_PKG_VERSION"));

/// The path of `OWNER/REPO/PATH` in the cache, with its external data from the same commit beside it.
///
/// `revision` is a branch, a tag or a commit, and `main` by default. With `progress`, a terminal on
/// standard error shows a bar. The client runs on its own threads, so any thread may call this.
pub(crate) fn fetch(name: &str, revision: Option<&str>, progress: bool) -> Result<PathBuf> {
    let (owner, repo, file) = match name.splitn(3, '/').collect::<Vec<_>>()[..] {
        [owner, repo, file] if is_plain(name) => (owner, repo, file),
        _ => bail!(Input, "'hf:{name}' is not of the form hf:OWNER/REPO/PATH"),
    };
    Repository::new(owner, repo, revision, progress)?.model(file)?
}

/// A file, or the error that says that the repository has no such file.
pub(crate) type Found = Result<PathBuf>;

/// The files of one commit, which is the one that the first file comes from.
pub(crate) struct Repository {
    hub: Hub,
    name: String,
    revision: String,
    commit: OnceCell<String>,
}

impl Repository {
    pub fn new(owner: &str, repo: &str, revision: Option<&str>, progress: bool) -> Result<Self> {
        let (name, revision) = (format!("{owner}/{repo}"), revision.unwrap_or("main"));
        ensure!(is_plain(&name), Input, "'{name}' is not the name of a repository");
        ensure!(is_plain(revision), Input, "'{revision}' is not a branch, a tag or a commit");
        let hub = Hub::new(owner, repo, progress).map_err(|cause| explain(&cause))?;
        Ok(Self { hub, name, revision: revision.into(), commit: OnceCell::new() })
    }

    /// The path of a file in the cache.
    pub fn file(&self, file: &str) -> Result<Found> {
        ensure!(is_plain(file), Input, "'{file}' is not the name of a file in a repository");
        let revision = self.commit.get().unwrap_or(&self.revision);
        let place = format!("downloading hf:{}/{file} at {revision}", self.name);
        let found = self.hub.download(file, revision).map_err(|error| error.at(&place))?;
        if let Ok(path) = &found {
            let snapshot = path.ancestors().nth(file.split('/').count()).and_then(Path::file_name);
            self.commit.get_or_init(|| snapshot.unwrap_or_default().to_string_lossy().into());
        }
        Ok(found.map_err(|error| error.at(place)))
    }

    /// As [`Repository::file`], with a model's external data beside it.
    pub fn model(&self, file: &str) -> Result<Found> {
        let found = self.file(file)?;
        if let Ok(model) = &found {
            let folder = file.rfind('/').map_or("", |slash| &file[..=slash]);
            for data in crate::external_files(model)? {
                self.file(&format!("{folder}{data}"))??;
            }
        }
        Ok(found)
    }
}

/// Whether a name stays within the folder that the cache joins it to.
fn is_plain(name: &str) -> bool {
    !name.contains('\\') && name.split('/').all(|part| !["", ".", ".."].contains(&part))
}

/// The client, and the settings that it leaves to its caller.
struct Hub {
    repo: HFRepositorySync<RepoTypeModel>,
    offline: bool,
    patience: Duration,
    progress: bool,
}

impl Hub {
    fn new(owner: &str, repo: &str, progress: bool) -> HFResult<Self> {
        let offline = env::var("HF_HUB_OFFLINE").unwrap_or_default().to_ascii_lowercase();
        let offline = ["1", "on", "yes", "true"].contains(&&*offline);
        let seconds = env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|text| text.parse().ok());
        let patience = Duration::from_secs(seconds.unwrap_or(30_u32).into());
        let http = reqwest::Client::builder().user_agent(AGENT).read_timeout(patience).build()?;
        let client = HFClient::builder().user_agent(AGENT).client(http).build_sync()?;
        Ok(Self { repo: client.model(owner, repo), offline, patience, progress })
    }

    fn download(&self, file: &str, revision: &str) -> Result<Found> {
        let (begun, wait) = mpsc::channel();
        let style = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
        let style = ProgressStyle::with_template(style).expect("the template is valid");
        let bar = ProgressBar::hidden().with_style(style).with_message(printable(file));
        let watcher = Watcher { bar, is_shown: self.progress, begun };
        let (repo, offline) = (self.repo.clone(), self.offline);
        let names = (file.to_string(), revision.to_string());
        let call = thread::Builder::new().spawn(move || {
            let request = repo.download_file().filename(names.0).revision(names.1);
            request.local_files_only(offline).progress(watcher).send()
        });
        let call = call.map_err(|cause| error!(Io, "cannot start a thread: {cause}"))?;
        let cached = || {
            let request = self.repo.download_file().filename(file).revision(revision);
            request.local_files_only(true).send()
        };
        // Without an answer, the cache may still know the file, or know that there is none.
        let recall = |unanswered: Error| match cached() {
            Ok(path) => Ok(Ok(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(Err(unanswered)),
            Err(_) => Err(unanswered),
        };
        // The client asks for a file's metadata on a connection that takes no time limit.
        let announced = wait.recv_timeout(self.patience);
        if !offline && announced == Err(RecvTimeoutError::Timeout) {
            return recall(error!(Io, "timed out waiting for the server"));
        }
        let path = match call.join().unwrap_or_else(|cause| panic::resume_unwind(cause)) {
            Ok(path) => path,
            Err(absent @ (HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. })) => {
                return Ok(Err(explain(&absent)));
            }
            Err(failure @ (HFError::MalformedResponse { .. } | HFError::Request { .. })) => {
                return recall(explain(&failure));
            }
            Err(failure) => return Err(explain(&failure)),
        };
        announced.map_or(Ok(()), |len| keep_if_whole(&path, len)).map(|()| Ok(path))
    }
}

/// The client stores whatever answers its request for a file's contents, be it an error page.
fn keep_if_whole(path: &Path, announced: u64) -> Result<()> {
    let blob = fs::canonicalize(path).map_err(io_error)?;
    let len = fs::metadata(&blob).map_err(io_error)?.len();
    // A server that announces no length gets 0.
    if announced == 0 || len == announced {
        return Ok(());
    }
    fs::remove_file(path).map_err(io_error)?;
    let _ = fs::remove_file(blob);
    bail!(
        Io,
        "the server sent {len} bytes in place of {announced}, as an error or a login page would"
    )
}

/// Hears how a download is going.
struct Watcher {
    bar: ProgressBar,
    is_shown: bool,
    /// Takes the length that the server has announced.
    begun: Sender<u64>,
}

impl ProgressHandler for Watcher {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                let _ = self.begun.send(*total_bytes);
                self.bar.set_length(*total_bytes);
                if self.is_shown {
                    self.bar.set_draw_target(ProgressDrawTarget::stderr());
                }
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.bar.set_position(file.bytes_completed));
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.bar.set_position(*bytes_completed);
            }
            DownloadEvent::Complete => self.bar.finish_and_clear(),
        }
    }
}

/// The client's error, with its root cause and what to do about it.
fn explain(failure: &HFError) -> Error {
    let advice = match failure {
        HFError::AuthRequired { .. } => "; check the name, and set HF_TOKEN if it is private",
        HFError::Forbidden { .. } => "; ask for access to the repository, or use another token",
        HFError::EntryNotFound { .. } => "; check the name and the revision",
        HFError::LocalEntryNotFound { .. } => "; unset HF_HUB_OFFLINE to download it",
        HFError::MalformedResponse { .. } => "; a proxy or a login page may have answered",
        _ => "",
    };
    let root = iter::successors(failure.source(), |&cause| cause.source()).last();
    error!(Io, "{failure}{}{advice}", root.map(|root| format!(": {root}")).unwrap_or_default())
}
