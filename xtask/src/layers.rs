//! Which crates may use which. The table in `docs/architecture.md` is the rule.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{self, cargo};

/// What a program that runs an object file links.
const RUNTIMES: [&str; 4] = ["host", "runtime", "runtime-cpu", "runtime-c"];
const COMPILER: &str = "cranelift-codegen";

/// Crates, each with those that it uses. Ours go by their folders, and others by their names.
type Uses = BTreeMap<String, BTreeSet<String>>;

pub fn check() -> Result<()> {
    let page = std::fs::read_to_string(shell::root().join("docs/architecture.md"))?;
    let (members, uses) = workspace()?;
    let faults = faults(&rules(&page), &members, &uses);
    ensure!(faults.is_empty(), "the crates break docs/architecture.md:\n  {}", faults.join("\n  "));
    Ok(())
}

/// Reads the first and third columns of the table of crates.
fn rules(page: &str) -> Uses {
    let quoted = |cell: &str| cell.split('`').skip(1).step_by(2).map(String::from).collect();
    let table = page.lines().skip_while(|line| !line.starts_with("| Folder |"));
    let mut rules = Uses::new();
    for row in table.take_while(|line| line.starts_with('|')) {
        let cells: Vec<BTreeSet<String>> = row.split('|').map(quoted).collect();
        rules.extend(cells[1].iter().map(|folder| (folder.clone(), cells[3].clone())));
    }
    rules
}

/// The workspace's members, and what every crate needs in order to build. Tests may use more.
fn workspace() -> Result<(Vec<String>, Uses)> {
    let mut metadata = cargo(&["metadata", "--format-version=1", "--locked", "--all-features"]);
    let output = metadata.args(["--filter-platform", "host-tuple"]).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout)?;
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();

    let (ours, root) = (list(&metadata["workspace_members"]), text(&metadata["workspace_root"]));
    let mut names = BTreeMap::new();
    for package in list(&metadata["packages"]) {
        let name = if ours.contains(&package["id"]) {
            let manifest = text(&package["manifest_path"]);
            let folder = Path::new(&manifest).strip_prefix(&root)?.parent();
            folder.context("a manifest is in a folder")?.display().to_string()
        } else {
            text(&package["name"])
        };
        names.insert(text(&package["id"]), name);
    }
    let name = |id: &Value| names[&text(id)].clone();
    let mut uses = Uses::new();
    for node in list(&metadata["resolve"]["nodes"]) {
        let is_needed = |used: &Value| list(&used["dep_kinds"]).iter().any(|x| x["kind"] != "dev");
        let needed = list(&node["deps"]).into_iter().filter(is_needed);
        uses.entry(name(&node["id"])).or_default().extend(needed.map(|used| name(&used["pkg"])));
    }
    Ok((ours.iter().map(name).collect(), uses))
}

fn faults(rules: &Uses, members: &[String], uses: &Uses) -> Vec<String> {
    let mut faults = Vec::new();
    for member in members {
        let family = member.split('/').next().unwrap_or(member);
        let Some(allowed) = rules.get(family) else {
            faults.push(format!("{member} has no row"));
            continue;
        };
        let strays = uses[member].difference(allowed).filter(|used| members.contains(used));
        faults.extend(strays.map(|used| format!("{member} may not use {used}")));
    }
    let compiling = RUNTIMES.iter().filter(|runtime| reaches(uses, runtime, COMPILER));
    faults.extend(compiling.map(|runtime| format!("{runtime} contains {COMPILER}")));
    faults
}

fn reaches(uses: &Uses, from: &str, to: &str) -> bool {
    let (mut seen, mut waiting) = (BTreeSet::new(), vec![from]);
    while let Some(next) = waiting.pop() {
        let used = uses.get(next).into_iter().flatten().map(String::as_str);
        waiting.extend(used.filter(|&used| seen.insert(used)));
    }
    seen.contains(to)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_breach_is_found() -> Result<()> {
        let rules = rules(include_str!("../../docs/architecture.md"));
        let (mut members, mut uses) = workspace()?;
        assert_eq!(faults(&rules, &members, &uses), [""; 0]);

        members.push("newcomer".into());
        for (user, used) in [("passes", "backend-cuda"), ("runtime", "cranelift-jit")] {
            uses.entry(user.into()).or_default().insert(used.into());
        }
        let expected = [
            "passes may not use backend-cuda",
            "newcomer has no row",
            "runtime contains cranelift-codegen",
            "runtime-c contains cranelift-codegen",
        ];
        assert_eq!(faults(&rules, &members, &uses), expected);
        Ok(())
    }
}
