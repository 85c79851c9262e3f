//! The figures of a compilation, for JSON and for tables.

use std::collections::BTreeMap;

use comfy_table::{CellAlignment, Table, presets};
use fusewire_build::{Compiled, Job, Usage};
use serde::Serialize;

/// One variant for one architecture.
#[derive(Serialize)]
pub struct Row {
    pub source: String,
    pub arch: String,
    pub constants: BTreeMap<String, String>,
    /// Of the run that compiled it, which may be an earlier one.
    pub seconds: f64,
    pub registers: u32,
    /// Static and dynamic. CUTLASS chooses its dynamic part itself, so that is left out.
    pub shared_bytes: u32,
    pub spill_bytes: u32,
    pub serialised_wgmma: bool,
    pub code_bytes: usize,
}

impl Row {
    pub fn new(job: &Job, compiled: &Compiled) -> Self {
        let Usage { registers, shared_bytes, spill_bytes, serialised_wgmma } = compiled.usage;
        let constants = BTreeMap::from_iter(job.constants.clone());
        let dynamic_bytes = constants.get("SHARED_BYTES").and_then(|bytes| bytes.parse().ok()).unwrap_or(0);
        Self {
            source: job.source.display().to_string(),
            arch: job.arch.clone(),
            constants,
            seconds: (compiled.seconds * 100.0).round() / 100.0,
            registers,
            shared_bytes: shared_bytes + dynamic_bytes,
            spill_bytes,
            serialised_wgmma,
            code_bytes: compiled.code.len(),
        }
    }
}

/// A plain table: a kernel, an architecture, and then figures.
pub fn table(figures: &[&str], lines: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header([&["kernel", "arch"], figures].concat()).add_rows(lines);
    table.column_iter_mut().skip(2).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt()
}
