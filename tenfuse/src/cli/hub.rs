//! `hf:` models: downloading from the Hugging Face Hub into the cache.

use std::env;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::Graph;
use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

const PATIENCE: Duration = Duration::from_secs(300);

/// Opens `OWNER/REPO/PATH`, after fetching it and its external data unless they are in the cache.
pub fn load(name: &str) -> Result<Graph> {
    let parts: Vec<&str> = name.split('/').collect();
    let plain = parts.iter().all(|part| !["", ".", ".."].contains(part) && !part.contains('\\'));
    ensure!(parts.len() >= 3 && plain, "'hf:{name}' is not of the form hf:OWNER/REPO/PATH");
    let (repo, file) = (parts[..2].join("/"), parts[2..].join("/"));

    // Without a cache the files go once they are mapped, and the mappings keep their contents.
    let scratch;
    let root = match tenfuse_ir::cache_folder() {
        Some(cache) => cache.join("hub"),
        None => {
            scratch = tempfile::tempdir().context("making a folder for the download")?;
            scratch.path().into()
        }
    };
    let hub = Hub { agent: agent(), folder: root.join(&repo), repo };
    let model = hub.fetch(&file)?;
    let opened = crate::external_files(&model).inspect_err(|_| {
        // What is not a model, such as a proxy's error page, must not stay in the cache.
        let _ = fs::remove_file(&model);
    });
    let beside = file.rsplit_once('/').map_or(String::new(), |(folder, _)| format!("{folder}/"));
    for data in opened? {
        hub.fetch(&format!("{beside}{data}"))?;
    }
    Ok(crate::load(model)?)
}

#[allow(deprecated, reason = "the post-quantum provider adds minutes of C to every build")]
fn agent() -> Agent {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("tenfuse/", env!("CARGO_PKG_VERSION")))
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_recv_response(Some(PATIENCE));
    config.build().into()
}

struct Hub {
    agent: Agent,
    repo: String,
    folder: PathBuf,
}

impl Hub {
    fn fetch(&self, file: &str) -> Result<PathBuf> {
        let path = self.folder.join(file);
        if !path.is_file() {
            let downloaded = self.download(file, &path);
            downloaded.with_context(|| format!("downloading hf:{}/{file}", self.repo))?;
        }
        Ok(path)
    }

    fn download(&self, file: &str, path: &Path) -> Result<()> {
        let endpoint = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
        let endpoint = endpoint.trim_end_matches('/');
        let url = format!("{endpoint}/{}/resolve/main/{}", escape(&self.repo), escape(file));
        let mut request = self.agent.get(url);
        if let Ok(token) = env::var("HF_TOKEN") {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let body = match request.call() {
            Err(ureq::Error::StatusCode(code @ (401 | 403 | 404))) => {
                bail!("not found (HTTP {code}); check the name, and set HF_TOKEN if it is private")
            }
            response => response?.into_body(),
        };
        let style = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
        let bar = body.content_length().map_or_else(ProgressBar::no_length, ProgressBar::new);
        let bar =
            bar.with_style(ProgressStyle::with_template(style)?).with_message(file.to_string());

        let folder = path.parent().unwrap_or(&self.folder);
        fs::create_dir_all(folder).with_context(|| format!("making {}", folder.display()))?;
        let mut partial = tempfile::NamedTempFile::new_in(folder)?;
        io::copy(&mut bar.wrap_read(body.into_reader()), &mut partial)?;
        bar.finish();
        partial.as_file().sync_all()?;
        partial.persist(path)?;
        Ok(())
    }
}

fn escape(path: &str) -> String {
    let escaped = path.bytes().map(|byte| match byte {
        _ if byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) => char::from(byte).into(),
        _ => format!("%{byte:02X}"),
    });
    escaped.collect::<Vec<String>>().concat()
}
