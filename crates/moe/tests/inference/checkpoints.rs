//! Small checkpoints in each published form, written to a folder and opened by the example `serve`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use fusewire_moe::DType::{BF16, E2M1, E4M3, E8M0, F32};
use fusewire_moe::WeightFormat::{Fp8Block, Fp8Row, Fp8Tensor, Mxfp4, Nvfp4};
use fusewire_moe::{DType, HostTensor, Shape, Shaped, WeightFormat};
use fusewire_testkit::{gpu, normal, quantize_stored};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::example::block::Block;
use crate::example::folder::Folder;
use crate::example::{on_the_cpu, on_the_gpu};

const COUNT: usize = 4;
const HIDDEN: usize = 256;
/// Gate and up then have as many blocks apart as they would have together.
const INNER: usize = 96;

/// A format, and the type of its scales.
type Storage = Option<(WeightFormat, DType)>;

struct Checkpoint {
    config: Value,
    tensors: BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
    /// The values of gate and up, and of down, as stacks.
    values: [Vec<f32>; 2],
}

impl Checkpoint {
    fn new(model_type: &str, router: &str, storage: Storage) -> Self {
        let mut config = json!({
            "model_type": model_type, "num_experts_per_tok": 2, "norm_topk_prob": true,
            "routed_scaling_factor": 2.5, "n_group": 2, "topk_group": 1,
        });
        if let Some((Fp8Block, _)) = storage {
            config["quantization_config"] = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
        }
        let mut checkpoint = Self { config, tensors: BTreeMap::new(), values: Default::default() };
        checkpoint.add_random(router, &[COUNT, HIDDEN]);
        checkpoint
    }

    fn apart(model_type: &str, block: &str, modules: [&str; 3], storage: Storage) -> Self {
        let mut checkpoint = Self::new(model_type, &format!("{block}.gate.weight"), storage);
        for (expert, index) in (0..COUNT).flat_map(|expert| [0, 1, 2].map(|index| (expert, index))) {
            let dims = if index < 2 { [INNER, HIDDEN] } else { [HIDDEN, INNER] };
            let name = format!("{block}.experts.{expert}.{}.weight", modules[index]);
            checkpoint.add_weights(index / 2, &name, &dims, storage);
        }
        checkpoint
    }

    fn qwen3(storage: Storage) -> Self {
        Self::apart("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"], storage)
    }

    fn stacked(model_type: &str, router: &str, [up, down]: [&str; 2], storage: Storage) -> Self {
        let mut checkpoint = Self::new(model_type, router, storage);
        let is_gpt_oss = model_type == "gpt_oss";
        for (side, name, out, depth) in [(0, up, 2 * INNER, HIDDEN), (1, down, HIDDEN, INNER)] {
            let dims =
                if is_gpt_oss && storage.is_none() { [COUNT, depth, out] } else { [COUNT, out, depth] };
            checkpoint.add_weights(side, name, &dims, storage);
            if is_gpt_oss {
                checkpoint.add_random(&format!("{name}_bias"), &[COUNT, out]);
            }
        }
        checkpoint
    }

    fn add(&mut self, name: &str, dims: Vec<usize>, tensor: &HostTensor) {
        let dtype = match tensor.shape().dtype {
            F32 => Dtype::F32,
            BF16 => Dtype::BF16,
            E4M3 => Dtype::F8_E4M3,
            _ => Dtype::U8,
        };
        self.tensors.insert(format!("model.layers.3.{name}"), (dtype, dims, tensor.bytes().to_vec()));
    }

    fn random(&self, dims: &[usize]) -> HostTensor {
        let (cols, rows) = dims.split_last().unwrap();
        let shape = Shape::new(BF16, rows.iter().product(), *cols);
        let draws = normal(shape, self.tensors.len() as u64);
        HostTensor::from_fn(shape, |row, col| draws.get(row, col) / 16.0)
    }

    fn add_random(&mut self, name: &str, dims: &[usize]) {
        self.add(name, dims.to_vec(), &self.random(dims));
    }

    fn add_weights(&mut self, side: usize, name: &str, dims: &[usize], storage: Storage) {
        let (values, (stack, &[rows, cols])) = (self.random(dims), dims.split_last_chunk().unwrap());
        let Some((format, scale_type)) = storage else {
            self.values[side].extend(values.values());
            return self.add(name, dims.to_vec(), &values);
        };
        let stored = quantize_stored(&values, format, stack.iter().product(), scale_type);
        self.values[side].extend(stored.dequantize().values());
        let (codes, scales): ((_, &[usize]), (_, &[usize])) = match format {
            Fp8Block => (("", &[rows, cols]), ("_scale_inv", &[rows.div_ceil(128), cols.div_ceil(128)])),
            Fp8Row => (("", &[rows, cols]), ("_scale", &[rows, 1])),
            Fp8Tensor => (("", &[rows, cols]), ("_scale", &[])),
            Mxfp4 => (("_blocks", &[rows, cols / 32, 16]), ("_scales", &[rows, cols / 32])),
            _ => (("", &[rows, cols / 2]), ("_scale", &[rows, cols / 16])),
        };
        let mut add =
            |(suffix, dims), tensor| self.add(&format!("{name}{suffix}"), [stack, dims].concat(), tensor);
        add(codes, stored.codes());
        add(scales, stored.scales());
        stored.tensor_scales().into_iter().for_each(|scales| add(("_scale_2", &[]), scales));
    }

    /// Shards get the tensors in turn, so weights and their scales lie in different files.
    fn write(&self, shards: usize) -> TempDir {
        let folder = TempDir::with_prefix("a model ").unwrap();
        let file = |index: usize| match shards {
            1 => "model.safetensors".to_owned(),
            _ => format!("model-{:05}-of-{shards:05}.safetensors", index % shards + 1),
        };
        for shard in 0..shards {
            let own = self.tensors.iter().skip(shard).step_by(shards);
            let views = own.map(|(name, (dtype, dims, bytes))| {
                (name, TensorView::new(*dtype, dims.clone(), bytes).unwrap())
            });
            safetensors::serialize_to_file(views, None, &folder.path().join(file(shard))).unwrap();
        }
        if shards > 1 {
            let files: BTreeMap<_, _> = self.tensors.keys().zip((0..).map(file)).collect();
            let index = json!({"weight_map": files}).to_string();
            fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
        }
        fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        folder
    }
}

fn every_form() -> Vec<Checkpoint> {
    let stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"];
    let granite = ["block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"];
    let mut deepseek = Checkpoint::qwen3(Some((Fp8Block, F32)));
    deepseek.config["model_type"] = json!("deepseek_v3");
    deepseek.add_random("mlp.gate.e_score_correction_bias", &[COUNT]);
    let mut compressed = Checkpoint::qwen3(Some((Fp8Block, BF16)));
    let groups = json!({"group_0": {"weights": {"block_structure": [128, 128]}}});
    compressed.config["quantization_config"] =
        json!({"quant_method": "compressed-tensors", "config_groups": groups});
    compressed.tensors =
        compressed.tensors.into_iter().map(|(name, tensor)| (name.replace("_inv", ""), tensor)).collect();
    vec![
        deepseek,
        compressed,
        Checkpoint::qwen3(None),
        Checkpoint::qwen3(Some((Fp8Row, BF16))),
        Checkpoint::qwen3(Some((Nvfp4, E4M3))),
        Checkpoint::apart("mixtral", "block_sparse_moe", ["w1", "w3", "w2"], Some((Fp8Tensor, F32))),
        Checkpoint::stacked("qwen3_moe", "mlp.gate.weight", stacks, Some((Fp8Block, F32))),
        Checkpoint::stacked("granitemoe", "block_sparse_moe.router.layer.weight", granite, None),
        Checkpoint::stacked("gpt_oss", "mlp.router.weight", stacks, None),
        Checkpoint::stacked("gpt_oss", "mlp.router.weight", stacks, Some((Mxfp4, E8M0))),
    ]
}

#[test]
fn every_form_opens_with_the_values_that_were_written() -> Result<()> {
    for (index, checkpoint) in every_form().into_iter().enumerate() {
        let written = checkpoint.write(1 + index % 3);
        let folder = Folder::open(written.path())?;
        let block = Block::open(&folder, 3)?;
        for experts in [0..COUNT, 2..3] {
            for (weights, values) in block.load(experts.clone())?.weights.into_iter().zip(&checkpoint.values)
            {
                let each = values.len() / COUNT;
                let wanted = values[experts.start * each..experts.end * each].iter().copied();
                assert!(weights.into_values().values().eq(wanted), "form {index}, experts {experts:?}");
            }
        }
        assert!(on_the_cpu(&block)?.iter().all(|value| value.is_normal()), "form {index}");
    }
    Ok(())
}

#[test]
fn what_is_missing_or_unknown_is_named() {
    let complaint = |spoil: &dyn Fn(&mut Checkpoint), afterwards: &dyn Fn(&Path), wanted: &str| {
        let mut checkpoint = Checkpoint::qwen3(Some((Fp8Block, F32)));
        spoil(&mut checkpoint);
        let written = checkpoint.write(2);
        afterwards(written.path());
        let load = || Block::open(&Folder::open(written.path())?, 3)?.load(0..COUNT).map(drop);
        let error = format!("{:#}", load().unwrap_err());
        assert!(error.contains(wanted), "{error}");
    };
    for missing in ["gate.weight", "experts.2.up_proj.weight", "experts.0.down_proj.weight_scale_inv"] {
        let name = format!("model.layers.3.mlp.{missing}");
        complaint(
            &|checkpoint| drop(checkpoint.tensors.remove(&name)),
            &|_| (),
            &format!("no tensor {name}"),
        );
    }
    let to_integers = |checkpoint: &mut Checkpoint| {
        let codes = checkpoint.tensors.values_mut().filter(|(dtype, ..)| *dtype == Dtype::F8_E4M3);
        codes.for_each(|(dtype, ..)| *dtype = Dtype::I8);
    };
    complaint(&to_integers, &|_| (), "experts.0.gate_proj.weight has the type I8");
    let codes = HostTensor::zeros(Shape::new(E2M1, HIDDEN, 2 * INNER));
    let as_bytes = |c: &mut Checkpoint| c.add("mlp.experts.1.down_proj.weight", vec![HIDDEN, INNER], &codes);
    complaint(&as_bytes, &|_| (), "experts.1.down_proj.weight is (U8");
    complaint(&|c| c.config["quantization_config"]["quant_method"] = json!("gptq"), &|_| (), "\"gptq\"");
    complaint(
        &|c| c.config["quantization_config"]["weight_block_size"] = json!([64, 64]),
        &|_| (),
        "[64,64]",
    );
    complaint(
        &|c| c.config["quantization_config"] = Value::Null,
        &|_| (),
        "weight_scale_inv has no scale for each",
    );
    complaint(&|c| c.config["hidden_act"] = json!("gelu"), &|_| (), "\"gelu\"");
    complaint(&|c| c.config["model_type"] = json!("llama"), &|_| (), "\"llama\"");

    let shard = "model-00001-of-00002.safetensors";
    complaint(&|_| (), &|folder| fs::remove_file(folder.join(shard)).unwrap(), shard);
    let cut_short =
        |folder: &Path| fs::write(folder.join(shard), &fs::read(folder.join(shard)).unwrap()[..9999]);
    complaint(&|_| (), &|folder| cut_short(folder).unwrap(), "it has 9999 bytes");
}

mod gpu {
    use rayon::prelude::*;

    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn every_form_is_served() -> Result<()> {
        every_form().into_par_iter().enumerate().try_for_each(|(index, checkpoint)| {
            let written = checkpoint.write(2);
            let folder = Folder::open(written.path())?;
            let block = Block::open(&folder, 3)?;
            on_the_gpu(&gpu(), &block, &[5], &on_the_cpu(&block)?).with_context(|| format!("form {index}"))
        })
    }
}
