//! One projection of a layer's experts, in the format that its checkpoint has. No code or scale is converted.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use fusewire_moe::cudarc::driver::CudaStream;
use fusewire_moe::{DType, DeviceTensor, HostTensor, Operand, Shaped, StoredWeights, View};
use safetensors::Dtype;
use serde_json::Value;

use super::folder::{Folder, Stacked};

/// The tensors of one projection of some experts. Scales and biases have the names of their weights, with a suffix.
pub struct Source<'a> {
    pub folder: &'a Folder,
    /// In the order in which they are stacked.
    pub names: Vec<String>,
    /// The experts to take, where one tensor has them all.
    pub part: Option<Range<usize>>,
}

pub enum Weights<T> {
    Plain(T),
    Stored(StoredWeights<T>),
}

/// The FP8 blocks of a `quantization_config`, where DeepSeek or compressed-tensors put them, or null.
pub fn block_size(config: &Value) -> &Value {
    let groups = config["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    let mut sizes = groups.map(|group| &group["weights"]["block_structure"]);
    sizes.find(|size| !size.is_null()).unwrap_or(&config["weight_block_size"])
}

impl Source<'_> {
    pub fn has(&self, suffix: &str) -> bool {
        self.folder.has(&format!("{}{suffix}", self.names[0]))
    }

    pub fn read(&self, suffix: &str) -> Result<Stacked> {
        self.folder.stack(self.names.iter().map(|name| format!("{name}{suffix}")), self.part.clone())
    }

    pub fn weights(&self) -> Result<Weights<HostTensor>> {
        let name = &self.names[0];
        let stored = if self.has("_blocks") {
            let codes = self.read("_blocks")?.into_codes(DType::E2M1, 2)?;
            StoredWeights::mxfp4(codes, self.read("_scales")?.into_codes(DType::E8M0, 1)?)
        } else {
            let weights = self.read("")?;
            match weights.dtype {
                Dtype::BF16 | Dtype::F16 => return Ok(Weights::Plain(weights.into_numbers()?)),
                Dtype::F8_E4M3 | Dtype::F8_E5M2 => self.fp8(weights.into_numbers()?)?,
                Dtype::U8 => {
                    let [scales, tensor_scales] =
                        ["_scale", "_scale_2"].map(|end| self.read(end)?.into_numbers());
                    StoredWeights::nvfp4(weights.into_codes(DType::E2M1, 1)?, scales?, tensor_scales?)
                }
                other => bail!("{name} has the type {other}, which is no known format of weights"),
            }
        };
        Ok(Weights::Stored(stored.with_context(|| format!("{name} does not agree with its scales"))?))
    }

    /// The outer result is that of reading the scales, and the inner one that of their shape.
    fn fp8(&self, codes: HostTensor) -> Result<fusewire_moe::Result<StoredWeights<HostTensor>>> {
        let name = self.folder.any_of(&self.names[0], &["_scale_inv", "_scale"])?;
        let scales = self.read(&name[self.names[0].len()..])?.into_numbers()?;
        let (rows, of_scales) = (codes.shape().rows, scales.shape());
        let has_blocks = block_size(&self.folder.config["quantization_config"]).is_array();
        // Each tensor was quantized on its own. A stack is taken to have one matrix for each expert.
        let (matrices, count) =
            (self.part.as_ref().map_or(self.names.len(), Range::len), of_scales.rows * of_scales.cols);
        Ok(if has_blocks {
            StoredWeights::fp8_blocks(codes, scales, matrices)
        } else if count == rows {
            StoredWeights::fp8_rows(codes, scales)
        } else {
            let is_known = count == 1 || count == matrices || self.part.is_some() && count == 2 * matrices;
            ensure!(is_known, "{name} has no scale for each row or matrix, and config.json gives no blocks");
            StoredWeights::fp8_tensors(codes, scales)
        })
    }
}

impl Weights<HostTensor> {
    pub fn upload(&self, stream: &Arc<CudaStream>) -> Result<Weights<DeviceTensor>> {
        let upload = |host| DeviceTensor::upload(stream, host);
        Ok(match self {
            Self::Plain(values) => Weights::Plain(upload(values)?),
            Self::Stored(stored) => Weights::Stored(stored.try_map(upload)?),
        })
    }

    pub fn into_values(self) -> HostTensor {
        match self {
            Self::Plain(values) => values,
            Self::Stored(stored) => stored.dequantize(),
        }
    }
}

impl Weights<DeviceTensor> {
    pub fn operand(&self) -> Operand<'_> {
        match self {
            Self::Plain(values) => values.view().into(),
            Self::Stored(stored) => stored.view().into(),
        }
    }
}
