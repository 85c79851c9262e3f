//! The report of a build.

use std::collections::BTreeMap;

use indicatif::HumanBytes;
use serde::Serialize;

use super::plan::Unavailable;
use crate::compile::{Row, table};

#[derive(Serialize)]
pub struct Report<'a> {
    pub nvcc: &'a str,
    pub cutlass: Option<&'a str>,
    pub debug: bool,
    pub kernels: Vec<Row>,
    pub unavailable: Vec<Unavailable>,
}

impl Report<'_> {
    /// A line for each kernel and architecture. Seconds and size are sums over its variants, the rest their worst.
    pub fn table(&self) -> String {
        let mut lines: BTreeMap<(&str, usize, &str), Vec<&Row>> = BTreeMap::new();
        // By its length first, sm_100a comes after sm_90a.
        for row in &self.kernels {
            lines.entry((&row.source, row.arch.len(), &row.arch)).or_default().push(row);
        }
        for Unavailable { source, arch } in &self.unavailable {
            lines.entry((source, arch.len(), arch)).or_default();
        }
        let line = |((source, _, arch), rows): ((&str, _, &str), Vec<&Row>)| {
            [vec![source.into(), arch.into()], figures(&rows)].concat()
        };
        let heads = ["variants", "seconds", "slowest", "registers", "shared", "spills", "size"];
        table(&heads, lines.into_iter().map(line))
    }
}

fn figures(rows: &[&Row]) -> Vec<String> {
    if rows.is_empty() {
        return vec!["unavailable".into()];
    }
    let most = |figure: fn(&Row) -> u32| rows.iter().map(|row| figure(row)).max().unwrap_or(0).to_string();
    let seconds = rows.iter().map(|row| row.seconds);
    let mut cells = vec![
        rows.len().to_string(),
        format!("{:.1}", seconds.clone().sum::<f64>()),
        format!("{:.1}", seconds.fold(0.0, f64::max)),
        most(|row| row.registers),
        most(|row| row.shared_bytes),
        most(|row| row.spill_bytes),
        HumanBytes(rows.iter().map(|row| row.code_bytes as u64).sum()).to_string(),
    ];
    cells.extend(rows.iter().any(|row| row.serialised_wgmma).then(|| "wgmma serialised".into()));
    cells
}
