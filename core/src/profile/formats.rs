//! A profile as a table, CSV, JSON or a Perfetto trace.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde_json::{Map, Value, json};
use tenfuse_ir::list;
use tenfuse_ir::text::printable;

use super::{Profile, Row};

/// The table lists this many of a row's shapes and of its nodes. The other formats have them all.
const LISTED: usize = 3;

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

impl Row {
    /// GFLOP/s and GB/s.
    fn rates(&self) -> [f64; 2] {
        [self.flops, self.bytes].map(|amount| amount as f64 / self.total.as_nanos().max(1) as f64)
    }

    fn shape_names(&self) -> Vec<String> {
        self.shapes.iter().map(ToString::to_string).collect()
    }
}

impl Profile {
    /// One object with `wall_us`, `peak_bytes`, `weight_bytes`, `limits` and `rows`.
    pub fn to_json(&self) -> String {
        let rows: Vec<Value> = self.rows.iter().map(|row| self.object(row)).collect();
        json!({
            "wall_us": micros(self.wall),
            "peak_bytes": self.peak_bytes,
            "weight_bytes": self.weight_bytes,
            "limits": self.limits.map(|most| json!({ "gflop_per_s": most.flops / 1e9, "gb_per_s": most.bytes / 1e9 })),
            "rows": rows,
        })
        .to_string()
    }

    /// The timeline in the Trace Event format, which Perfetto opens. Each device has a track.
    pub fn to_trace(&self) -> String {
        let devices: Vec<&str> = self.device_totals().into_keys().collect();
        let track = |device: &str| devices.iter().position(|&own| own == device).map(|n| n + 1);
        let names = devices.iter().map(|&device| {
            json!({ "ph": "M", "name": "thread_name", "pid": 1, "tid": track(device), "args": { "name": device } })
        });
        let events = self.timeline.iter().map(|&(row, start, duration)| {
            let row = &self.rows[row];
            json!({
                "ph": "X",
                "name": row.name,
                "cat": row.kind.name(),
                "pid": 1,
                "tid": track(&row.device),
                "ts": micros(start),
                "dur": micros(duration),
                "args": { "shapes": row.shape_names(), "nodes": row.nodes },
            })
        });
        json!({ "traceEvents": names.chain(events).collect::<Vec<_>>() }).to_string()
    }

    /// A header and a line for each row. Text that a spreadsheet would take for a formula or a
    /// number starts with an apostrophe, and control characters are escaped.
    pub fn to_csv(&self) -> String {
        let mut csv = String::from(
            "name,kind,device,calls,total_us,percent,gflop_per_s,gb_per_s,flops,bytes,shapes,nodes",
        );
        csv.extend(self.counters.iter().map(|name| format!(",{}", cell(name))));
        csv += ",slow";
        for row in &self.rows {
            let [gflops, gbytes] = row.rates();
            csv += &format!(
                "\n{},{},{},{},{:.3},{:.2},{gflops:.2},{gbytes:.2},{},{},{},{}",
                cell(&row.name),
                row.kind.name(),
                cell(&row.device),
                row.calls,
                micros(row.total),
                self.percent(row.total),
                row.flops,
                row.bytes,
                cell(&row.shape_names().join(" ")),
                cell(&row.nodes.join(" ")),
            );
            csv.extend(row.counters.iter().map(|count| format!(",{count}")));
            csv += if row.slow { ",1" } else { ",0" };
        }
        csv + "\n"
    }

    fn object(&self, row: &Row) -> Value {
        let mut object = json!({
            "name": row.name,
            "kind": row.kind.name(),
            "device": row.device,
            "calls": row.calls,
            "total_us": micros(row.total),
            "shapes": row.shape_names(),
            "nodes": row.nodes,
            "flops": row.flops,
            "bytes": row.bytes,
            "slow": row.slow,
        });
        if !self.counters.is_empty() {
            let counts = row.counters.iter().map(|&count| count.into());
            object["counters"] =
                self.counters.iter().cloned().zip(counts).collect::<Map<_, _>>().into();
        }
        object
    }

    fn percent(&self, time: Duration) -> f64 {
        100.0 * time.as_nanos() as f64 / self.wall.as_nanos().max(1) as f64
    }

    fn device_totals(&self) -> BTreeMap<&str, Duration> {
        let mut totals = BTreeMap::new();
        self.rows
            .iter()
            .for_each(|row| *totals.entry(row.device.as_str()).or_default() += row.total);
        totals
    }
}

/// A quoted CSV cell that stays text.
fn cell(text: &str) -> String {
    let is_word = text.starts_with(|c: char| c.is_alphabetic() || c == '/' || c == '_');
    let is_truth = ["true", "false"].iter().any(|word| text.eq_ignore_ascii_case(word));
    let mark = if text.is_empty() || is_word && !is_truth { "" } else { "'" };
    format!("\"{mark}{}\"", printable(text).replace('"', "\"\""))
}

/// The first few items.
fn abridged(items: &[String]) -> String {
    let shown = list(items.iter().take(LISTED));
    if items.len() > LISTED { format!("{shown} +{}", items.len() - LISTED) } else { shown }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let figures = ["calls", "us", "%", "GFLOP/s", "GB/s"].map(String::from).into_iter();
        let figures: Vec<String> = figures.chain(self.counters.iter().cloned()).collect();
        let words = ["", "kind", "device", "name", "shapes", "nodes"].map(String::from);
        let mut lines = vec![[&figures[..], &words].concat()];
        for row in &self.rows {
            let mut line = vec![row.calls.to_string()];
            line.extend([micros(row.total), self.percent(row.total)].map(|x| format!("{x:.1}")));
            line.extend(
                row.rates().map(|x| if x > 0.0 { format!("{x:.1}") } else { String::new() }),
            );
            line.extend(row.counters.iter().map(ToString::to_string));
            let mark = if row.slow { "!" } else { "" };
            line.extend([mark, row.kind.name(), &row.device, &row.name].map(String::from));
            line.extend([abridged(&row.shape_names()), abridged(&row.nodes)]);
            lines.push(line);
        }
        lines.iter_mut().flatten().for_each(|cell| *cell = printable(cell));
        let width = |column: usize| lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
        let widths: Vec<usize> = (0..lines[0].len()).map(width).collect();
        for line in &lines {
            let cells = line.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
                // A name from a model can be wider than a format may pad to.
                let padding = " ".repeat(width - cell.len());
                if column < figures.len() { padding + cell } else { format!("{cell}{padding}") }
            });
            writeln!(f, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        writeln!(f)?;
        if let Some(most) = self.limits {
            let [gflops, gbytes] = [most.flops, most.bytes].map(|rate| rate / 1e9);
            writeln!(
                f,
                "limits: {gflops:.0} GFLOP/s and {gbytes:.0} GB/s; ! is under a fifth of both"
            )?;
        }
        for (device, total) in self.device_totals() {
            let device = printable(device);
            writeln!(f, "{device}: {:.1} us, {:.1}%", micros(total), self.percent(total))?;
        }
        writeln!(f, "wall time: {:.1} us", micros(self.wall))?;
        writeln!(f, "weights: {:.2} MiB", self.weight_bytes as f64 / f64::from(1 << 20))?;
        writeln!(f, "peak memory: {:.2} MiB", self.peak_bytes as f64 / f64::from(1 << 20))
    }
}
