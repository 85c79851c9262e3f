//! The workload file, whose format the peer scripts share.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fusewire_core::{DType, MAX_EXTENT};
use serde::Deserialize;

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    routings: HashMap<String, Vec<usize>>,
    workloads: Vec<Workload>,
}

/// One operation at one shape. Which fields it needs depends on `op`.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Workload {
    /// What results call it.
    pub name: String,
    /// The operation.
    pub op: String,
    /// That of `fprop`, `dgrad` or `wgrad`, if it is not BF16.
    pub format: Option<Format>,
    routing: Option<String>,
    /// What the routing's sizes are multiplied by.
    times: Option<usize>,
    /// How many groups each of the routing's becomes. They share its rows evenly.
    split: Option<usize>,
    #[serde(skip)]
    sizes: Option<Vec<usize>>,
    /// The sides of square tensors, in place of a routing.
    pub squares: Option<Vec<usize>>,
    /// The type of the output that a GEMM adds to, if it does.
    accumulate: Option<String>,
    #[serde(flatten)]
    numbers: HashMap<String, serde_json::Value>,
}

/// What is quantized in a product, and how.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// The weights alone, to MXFP4.
    Mxfp4Weights,
    /// The weights alone, to NVFP4.
    Nvfp4Weights,
    /// Both inputs, to NVFP4.
    Nvfp4,
    /// Both inputs, to MXFP8.
    Mxfp8,
}

impl Format {
    /// The bits of an element of the first input, and of the second.
    pub fn bits(self) -> [usize; 2] {
        match self {
            Self::Mxfp4Weights | Self::Nvfp4Weights => [16, 4],
            Self::Nvfp4 => [4; 2],
            Self::Mxfp8 => [8; 2],
        }
    }
}

/// The workloads in `file`, or the project's own.
pub fn load(file: Option<&Path>) -> Result<Vec<Workload>> {
    let Some(path) = file else { return parse(include_str!("../peers/workloads.json")) };
    let text = std::fs::read_to_string(path).map_err(anyhow::Error::from);
    text.and_then(|text| parse(&text))
        .with_context(|| format!("cannot read the workloads in {}", path.display()))
}

fn parse(text: &str) -> Result<Vec<Workload>> {
    let File { routings, mut workloads } = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    for workload in &mut workloads {
        let sizes = workload.routing.as_ref().and_then(|name| routings.get(name));
        let times = workload.times.unwrap_or(1);
        let parts = workload.split.unwrap_or(1);
        workload.sizes = sizes
            .map(|sizes| sizes.iter().flat_map(|size| split(size.saturating_mul(times), parts)).collect());
    }
    Ok(workloads)
}

fn split(rows: usize, parts: usize) -> impl Iterator<Item = usize> {
    (0..parts).map(move |part| rows / parts + usize::from(part < rows % parts))
}

impl Workload {
    /// A field such as `rows`, `cols`, `n` or `k`.
    pub fn number(&self, field: &str) -> Result<usize> {
        let value = self.numbers.get(field).with_context(|| format!("it has no \"{field}\""))?;
        let number = value.as_u64().filter(|&number| number <= MAX_EXTENT as u64);
        Ok(number.with_context(|| {
            format!("\"{field}\" is {value}, but must be a whole number up to {MAX_EXTENT}")
        })? as usize)
    }

    /// The same, for a field that may be absent.
    pub fn optional_number(&self, field: &str) -> Result<Option<usize>> {
        self.numbers.contains_key(field).then(|| self.number(field)).transpose()
    }

    /// Whether all rows of a 16-bit GEMM start at multiples of 16 bytes, as CUTLASS needs.
    pub fn is_aligned(&self) -> bool {
        ["n", "k", "shift"].iter().all(|field| self.number(field).unwrap_or(0).is_multiple_of(8))
    }

    /// The input type of a cast: BF16, unless `dtype` names F16 or F32.
    pub fn dtype(&self) -> Result<DType> {
        let Some(name) = self.numbers.get("dtype") else { return Ok(DType::BF16) };
        let named = DType::WIDE.iter().find(|dtype| *name == dtype.to_string());
        named.copied().with_context(|| format!("\"dtype\" is {name}, but must be one of {:?}", DType::WIDE))
    }

    /// Whether a layer's experts have gpt-oss's `form`, and are not plain SwiGLU.
    pub fn is_gpt_oss(&self) -> Result<bool> {
        let Some(form) = self.numbers.get("form") else { return Ok(false) };
        ensure!(form == "gpt_oss", "\"form\" is {form}, but must be \"gpt_oss\" or absent");
        Ok(true)
    }

    /// How many elements past an aligned address the inputs of a 16-bit GEMM start, if any.
    pub fn shift(&self) -> Result<Option<usize>> {
        let shift = self.optional_number("shift")?;
        ensure!(shift.is_none() || !self.op.ends_with("_fp8"), "\"shift\" is only for 16-bit inputs");
        Ok(shift)
    }

    /// The type of the output that a GEMM adds to: BF16 or F32. There is none if it overwrites.
    pub fn accumulates_in(&self) -> Result<Option<DType>> {
        match self.accumulate.as_deref() {
            None => Ok(None),
            Some("BF16") => Ok(Some(DType::BF16)),
            Some("F32") => Ok(Some(DType::F32)),
            Some(other) => bail!("\"accumulate\" is {other}, but must be BF16 or F32"),
        }
    }

    /// Whether it names a routing.
    pub fn is_routed(&self) -> bool {
        self.routing.is_some()
    }

    /// The rows of each group.
    pub fn sizes(&self) -> Result<&[usize]> {
        let name = self.routing.as_ref().context("it has no \"routing\"")?;
        let sizes = self.sizes.as_deref().with_context(|| format!("the file has no routing \"{name}\""))?;
        ensure!(
            sizes.iter().all(|&size| size <= MAX_EXTENT),
            "routing \"{name}\" has a group of over {MAX_EXTENT} rows"
        );
        Ok(sizes)
    }

    /// What groups are padded to a multiple of.
    pub fn align(&self) -> Result<usize> {
        let align = if self.numbers.contains_key("align") { self.number("align")? } else { 128 };
        ensure!(align > 0, "\"align\" is 0");
        Ok(align)
    }

    /// The rows of each group after padding.
    pub fn padded_sizes(&self) -> Result<Vec<usize>> {
        let align = self.align()?;
        Ok(self.sizes()?.iter().map(|size| size.next_multiple_of(align)).collect())
    }

    /// The bytes that the operation must read plus write, as the peers count them: without scales and bias gradients.
    pub fn least_bytes(&self) -> Result<usize> {
        if let Some(sides) = &self.squares {
            let extra = self.number("extra_rows")?;
            return Ok(sides.iter().map(|side| 2 * side * (2 * side + extra)).sum());
        }
        if self.is_exchange() {
            let (fan_out, top_k, cols) =
                (self.number("fan_out")?, self.number("top_k")?, self.number("cols")?);
            let each = match self.op.as_str() {
                "exchange_plan" => 12 * top_k,
                "exchange_pack_fp8" => (2 + fan_out) * cols,
                "exchange_unpack_fp8" => 3 * fan_out * cols,
                _ => 2 * (1 + fan_out) * cols,
            };
            return Ok(self.number("rows")?.saturating_mul(each));
        }
        if !self.is_routed() {
            let each = match self.op.as_str() {
                "transpose" | "rht16_amax" | "router" | "router_grouped" => 2,
                "nvfp4_rht" => 3,
                "current_scaling" | "dbias_dgelu" => 6,
                "dswiglu" => 10,
                _ => 4,
            };
            // In a wider or narrower type, the one or two inputs change.
            let inputs = if self.op == "dbias_dgelu" { 2 } else { 1 };
            let each = each + inputs * self.dtype()?.bytes(1) - inputs * 2;
            return Ok((self.number("rows")? * self.number("cols")?).saturating_mul(each));
        }
        let (rows, padded): (usize, usize) = (self.sizes()?.iter().sum(), self.padded_sizes()?.iter().sum());
        if let Some(bits) = self.served_bits() {
            let (hidden, tokens) = (self.number("hidden")?, rows / self.number("top_k")?.max(1));
            let weights =
                3 * self.sizes()?.iter().filter(|&&size| size > 0).count() * self.number("inner")?;
            return Ok((hidden as f64 * (weights as f64 * bits / 8.0 + 4.0 * tokens as f64)) as usize);
        }
        if self.is_layer() {
            let (hidden, tokens) = (self.number("hidden")?, rows / self.number("top_k")?.max(1));
            return Ok(hidden.saturating_mul(12 * self.sizes()?.len() * self.number("inner")? + 8 * tokens));
        }
        if let Some([first, second]) = self.format.map(Format::bits) {
            let (n, k) = (self.number("n")?, self.number("k")?);
            let (x, weights, y) = (rows * k, self.sizes()?.len() * n * k, rows * n);
            let [a, b, out] = match self.op.as_str() {
                "fprop" => [x, weights, y],
                "dgrad" => [y, weights, x],
                _ => [y, x, weights],
            };
            return Ok((first * a + second * b) / 8 + 2 * out);
        }
        if self.is_gemm() {
            let (n, k, used) = (
                self.number("n")?,
                self.number("k")?,
                self.sizes()?.iter().filter(|&&size| size > 0).count(),
            );
            let (x, weights, y) = (rows * k, used * k * n, rows * n);
            let out = match self.op.trim_end_matches("_fp8") {
                "fprop" => y,
                "dgrad" => x,
                _ => weights,
            };
            let of_input = if self.op.ends_with("_fp8") { 1 } else { 2 };
            let of_output = self.accumulates_in()?.map_or(2, |dtype| dtype.bytes(2));
            return Ok(of_input * (x + weights + y - out) + of_output * out);
        }
        let each_col = match self.op.as_str() {
            "unpad" => 4 * rows,
            "multi_cast_transpose" => 4 * padded,
            "nvfp4_rht" => 3 * padded,
            _ => 2 * (rows + padded),
        };
        Ok(self.number("cols")?.saturating_mul(each_col))
    }

    /// Whether it is a grouped GEMM.
    pub fn is_gemm(&self) -> bool {
        matches!(self.op.trim_end_matches("_fp8"), "fprop" | "dgrad" | "wgrad")
    }

    /// Whether it is a whole expert layer.
    pub fn is_layer(&self) -> bool {
        matches!(
            self.op.as_str(),
            "moe_layer"
                | "moe_layer_fp8"
                | "moe_layer_fp8_blockwise"
                | "moe_layer_fp8_cast"
                | "moe_layer_nvfp4_cast"
        )
    }

    /// Whether it is a step of an exchange between ranks.
    pub fn is_exchange(&self) -> bool {
        let step = self.op.strip_prefix("exchange_");
        matches!(step, Some("plan" | "pack" | "pack_fp8" | "unpack_fp8" | "sum"))
    }

    /// Whether it is a served layer.
    pub fn is_served(&self) -> bool {
        self.served_bits().is_some()
    }

    /// What a weight of a served layer takes, with its share of a four-bit format's scales.
    fn served_bits(&self) -> Option<f64> {
        let formats = [("serve_bf16", 16.0), ("serve_fp8", 8.0), ("serve_mxfp4", 4.25), ("serve_nvfp4", 4.5)];
        formats.into_iter().find_map(|(op, bits)| (self.op == op).then_some(bits))
    }

    /// The floating-point operations of a GEMM, or of a layer's products.
    pub fn flops(&self) -> Result<f64> {
        let (each, [a, b]) = match () {
            () if self.is_layer() => (18.0, ["hidden", "inner"]),
            () if self.is_served() => (6.0, ["hidden", "inner"]),
            () => (2.0, ["n", "k"]),
        };
        Ok(each
            * self.sizes()?.iter().sum::<usize>() as f64
            * self.number(a)? as f64
            * self.number(b)? as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_counted_as_the_peers_count_them() {
        let workloads = load(None).unwrap();
        let bytes = |name: &str| workloads.iter().find(|w| w.name == name).unwrap().least_bytes().unwrap();
        assert_eq!(bytes("dswiglu/16384x4096"), 10 * 16384 * 4096);
        assert_eq!(bytes("fprop/qwen3"), 2 * (65536 * (2048 + 1536) + 128 * 2048 * 1536));
    }

    #[test]
    fn odd_depths_and_shifted_inputs_are_not_aligned() {
        let workloads = parse(include_str!("../peers/cliffs.json")).unwrap();
        let is_aligned = |name: &str| workloads.iter().find(|w| w.name == name).unwrap().is_aligned();
        assert!(is_aligned("fprop/4096_deep"));
        assert!(!is_aligned("fprop/4100_deep") && !is_aligned("wgrad/shifted"));
    }

    #[test]
    fn a_bad_workload_spoils_only_itself() {
        let text = "\u{feff}{\"workloads\": [\r\n{\"name\": \"a\", \"op\": \"pad\", \"routing\": \"lost\"},\r\n\
                    {\"name\": \"b\", \"op\": \"transpose\", \"rows\": 2, \"cols\": 3, \"k\": -1}]}";
        let workloads = parse(text).unwrap();
        assert_eq!(workloads[0].least_bytes().unwrap_err().to_string(), "the file has no routing \"lost\"");
        assert_eq!(workloads[1].least_bytes().unwrap(), 12);
        assert!(workloads[1].number("k").is_err());
    }
}
