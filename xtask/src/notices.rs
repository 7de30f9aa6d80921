//! The licences of the crates that a release contains.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{self, cargo};

const SHIPPED: [&str; 3] = ["tenfuse", "tenfuse-rt", "tenfuse-python"];
const PLATFORMS: [&str; 4] = [
    "x86_64-unknown-linux-gnu",
    "aarch64-unknown-linux-gnu",
    "aarch64-apple-darwin",
    "x86_64-pc-windows-msvc",
];

/// A list of the crates for any of the platforms, and then each distinct notice that they carry.
pub fn text() -> Result<String> {
    let mut metadata = cargo(&["metadata", "--format-version=1", "--locked", "--all-features"]);
    metadata.args(PLATFORMS.map(|triple| format!("--filter-platform={triple}")));
    let metadata: Value = serde_json::from_str(&shell::output(&mut metadata)?)?;
    let mut text = String::from(
        "tenfuse contains Rust's standard library (MIT OR Apache-2.0) and these crates, unchanged.\n\
         The source of each is at https://crates.io/crates/NAME/VERSION.\n\
         One that has no notice below is used under the terms in LICENSE-APACHE.\n\n",
    );
    let mut notices = BTreeMap::<String, BTreeSet<&str>>::new();
    for package in shipped(&metadata) {
        let [name, version, licence, manifest] =
            ["name", "version", "license", "manifest_path"].map(|key| string(&package[key]));
        writeln!(text, "{name} {version}: {licence}")?;
        let folder = Path::new(manifest).parent().context("it is in a folder")?;
        let mut own = notices_in(folder)?;
        if own.is_empty() && !licence.contains("Apache-2.0") {
            ensure!(licence == "MIT", "{name} has no file with its licence, {licence}");
            own.push(mit_notice(folder).with_context(|| format!("the notice of {name}"))?);
        }
        for notice in own {
            notices.entry(notice).or_default().insert(name);
        }
    }
    for (notice, names) in notices {
        write!(text, "\n{:=<80}\n{}\n\n{notice}\n", "", Vec::from_iter(names).join(", "))?;
    }
    Ok(text)
}

/// The packages of others that ours link. Those for tests and build scripts are left out.
fn shipped(metadata: &Value) -> impl Iterator<Item = &Value> {
    let nodes = list(&metadata["resolve"]["nodes"]).map(|node| (string(&node["id"]), node));
    let nodes = BTreeMap::from_iter(nodes);
    let roots = list(&metadata["packages"]).filter(|it| SHIPPED.contains(&string(&it["name"])));
    let mut waiting = Vec::from_iter(roots.map(|package| string(&package["id"])));
    let mut reached = BTreeSet::new();
    while let Some(id) = waiting.pop() {
        let is_linked = |used: &&Value| list(&used["dep_kinds"]).any(|it| it["kind"].is_null());
        let used = list(&nodes[id]["deps"]).filter(is_linked).map(|used| string(&used["pkg"]));
        waiting.extend(used.filter(|id| reached.insert(*id)));
    }
    let is_foreign = |package: &&Value| !package["source"].is_null();
    list(&metadata["packages"])
        .filter(is_foreign)
        .filter(move |it| reached.contains(string(&it["id"])))
}

/// Folders are searched too, since a crate may bundle a C library that has its own.
fn notices_in(folder: &Path) -> Result<Vec<String>> {
    const STARTS: [&str; 5] = ["LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE"];
    let mut notices = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_uppercase();
        if entry.file_type()?.is_dir() {
            notices.extend(notices_in(&entry.path())?);
        } else if STARTS.iter().any(|start| name.starts_with(start)) && !name.ends_with(".RS") {
            let notice = String::from_utf8_lossy(&fs::read(entry.path())?).replace('\r', "");
            notices.push(notice.trim_end().into());
        }
    }
    Ok(notices)
}

/// For a crate that is published without its licence file: the holder in its source, and the terms.
fn mit_notice(folder: &Path) -> Result<String> {
    let source = fs::read_to_string(folder.join("src/lib.rs"))?;
    let holder = source.lines().find_map(|line| line.strip_prefix("// Copyright"));
    let ours = fs::read_to_string(shell::root().join("LICENSE-MIT"))?;
    let terms = &ours[ours.find("Permission").context("LICENSE-MIT has no terms")?..];
    Ok(format!("Copyright{}\n\n{}", holder.context("it names no holder")?, terms.trim_end()))
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_crate_without_a_licence_file_still_has_its_notice() {
        let text = super::text().unwrap();
        let (_, notice) = text.split_once("=\niced-x86\n\n").unwrap();
        let lines = Vec::from_iter(notice.lines().take(3));
        assert!(
            lines[0].contains("iced project") && lines[2].starts_with("Permission"),
            "{lines:?}"
        );
    }
}
