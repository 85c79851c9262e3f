//! One expert layer of a model: what `config.json` says of it, and where its tensors are.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use fusewire_moe::{Clamp, ExpertsBase, HostTensor, Nonlinearity, Router, Shaped};
use serde_json::{Value, json};

use super::folder::Folder;
use super::weights::{Source, Weights, block_size};

/// The names of a router's weights, after that of its layer. Its block is the first part.
const ROUTERS: &[&str] = &[
    "mlp.gate.weight",
    "mlp.router.weight",
    "block_sparse_moe.gate.weight",
    "block_sparse_moe.router.weight",
    "block_sparse_moe.router.layer.weight",
];

/// The names of all experts' gate and up, and of their down.
const STACKS: &[[&str; 2]] =
    &[["experts.gate_up_proj", "experts.down_proj"], ["input_linear.weight", "output_linear.weight"]];

/// The names of one expert's gate, up and down.
const MODULES: &[[&str; 3]] = &[["gate_proj", "up_proj", "down_proj"], ["w1", "w3", "w2"]];

/// The routed experts of a layer, and their router. Shared experts are dense, and no part of it.
pub struct Block<'a> {
    folder: &'a Folder,
    /// What its tensors' names start with.
    prefix: String,
    pub router: Router,
    /// A row for each expert.
    pub router_weights: HostTensor,
    /// What is added to the logits, and what is added to the scores for the choice alone.
    logit_bias: Option<HostTensor>,
    pub selection_bias: Option<Vec<f32>>,
}

/// Some experts' tensors, on the host.
pub struct Tensors {
    pub weights: [Weights<HostTensor>; 2],
    pub biases: Option<[HostTensor; 2]>,
    pub form: Form,
}

#[derive(Clone, Copy)]
pub enum Form {
    Swiglu,
    /// Its 16-bit weights are `[in, out]`, and its MXFP4 ones are not.
    GptOss {
        limit: f32,
        transposed: bool,
    },
}

impl<'a> Block<'a> {
    pub fn open(folder: &'a Folder, layer: usize) -> Result<Self> {
        check_quantization(&folder.config["quantization_config"])?;
        let (router, layer) = (router(&folder.config)?, format!("model.layers.{layer}."));
        let name = folder.any_of(&layer, ROUTERS)?;
        let (module, block) = (name.trim_end_matches("weight"), name[layer.len()..].split('.').next());
        let bias = |name: String| folder.has(&name).then(|| folder.matrix(&name)).transpose();
        let router_weights = folder.matrix(&name)?;
        let (logit_bias, selection_bias) =
            (bias(format!("{module}bias"))?, bias(format!("{module}e_score_correction_bias"))?);
        let count = router_weights.shape().rows;
        ensure!(count > 0, "{name} has no rows");
        ensure!(
            logit_bias.as_ref().is_none_or(|bias| bias.shape().cols == count),
            "{module}bias needs an element for each of {count} experts"
        );
        Ok(Self {
            folder,
            prefix: format!("{layer}{}.", block.unwrap_or_default()),
            router,
            router_weights,
            logit_bias,
            selection_bias: selection_bias.map(|bias| bias.values().collect()),
        })
    }

    pub fn count(&self) -> usize {
        self.router_weights.shape().rows
    }

    /// The router's dense product for one expert. An engine has its own kernel for that.
    pub fn logit(&self, x: &HostTensor, token: usize, expert: usize) -> f32 {
        let terms = (0..x.shape().cols).map(|col| x.get(token, col) * self.router_weights.get(expert, col));
        terms.sum::<f32>() + self.logit_bias.as_ref().map_or(0.0, |bias| bias.get(0, expert))
    }

    /// Reads only these `experts`, as one of several GPUs would.
    pub fn load(&self, experts: Range<usize>) -> Result<Tensors> {
        let ([up, down], config) = (self.sources(experts)?, &self.folder.config);
        let weights = [up.weights()?, down.weights()?];
        if config["model_type"] != "gpt_oss" {
            let name = &config["hidden_act"];
            ensure!(
                name.is_null() || name == "silu",
                "config.json has the hidden_act {name}, but only \"silu\" is known"
            );
            return Ok(Tensors { weights, biases: None, form: Form::Swiglu });
        }
        let biases = Some([up.read("_bias")?.into_numbers()?, down.read("_bias")?.into_numbers()?]);
        let limit = config["swiglu_limit"].as_f64().unwrap_or(7.0) as f32;
        let form = Form::GptOss { limit, transposed: matches!(weights[0], Weights::Plain(_)) };
        Ok(Tensors { weights, biases, form })
    }

    /// Gate and up, and down. A tensor for each expert is stacked as it is read, with an expert's gate above its up.
    fn sources(&self, experts: Range<usize>) -> Result<[Source<'a>; 2]> {
        let Self { folder, prefix, .. } = self;
        for names in STACKS {
            let sources = names.map(|name| Source {
                folder,
                names: vec![format!("{prefix}{name}")],
                part: Some(experts.clone()),
            });
            if sources.iter().any(|source| source.has("") || source.has("_blocks")) {
                return Ok(sources);
            }
        }
        let name = |expert: usize, module: &str| format!("{prefix}experts.{expert}.{module}.weight");
        let is_used = |modules: &&[&str; 3]| modules.iter().any(|module| folder.has(&name(0, module)));
        let modules = MODULES.iter().find(is_used).with_context(|| {
            format!("the checkpoint has no tensor {} or {prefix}{}", name(0, MODULES[0][0]), STACKS[0][0])
        })?;
        Ok([&modules[..2], &modules[2..]].map(|modules| {
            let of_expert = |expert| modules.iter().map(move |module| name(expert, module));
            Source { folder, names: experts.clone().flat_map(of_expert).collect(), part: None }
        }))
    }
}

impl Form {
    /// The same description serves the GPU and the reference.
    pub fn describe<W, B>(self, [up, down]: [W; 2], biases: Option<[B; 2]>) -> ExpertsBase<W, B> {
        let mut experts = ExpertsBase::new(up, down);
        if let Some([up_bias, down_bias]) = biases {
            experts = experts.up_bias(up_bias).down_bias(down_bias);
        }
        let Self::GptOss { limit, transposed } = self else { return experts };
        experts
            .nonlinearity(Nonlinearity::ClampedSwiglu(Clamp::new(limit)))
            .interleaved(true)
            .transposed(transposed)
    }
}

fn router(config: &Value) -> Result<Router> {
    let number =
        |key: &str| config[key].as_f64().with_context(|| format!("config.json has no number \"{key}\""));
    let (top_k, renormalize) = (number("num_experts_per_tok")? as usize, config["norm_topk_prob"] == true);
    Ok(match config["model_type"].as_str().unwrap_or_default() {
        "mixtral" => Router::softmax(top_k).renormalize(true),
        "gpt_oss" | "granitemoe" => Router::softmax_after_top_k(top_k),
        "qwen2_moe" | "qwen3_moe" | "olmoe" => Router::softmax(top_k).renormalize(renormalize),
        "deepseek_v3" => Router::sigmoid(top_k)
            .renormalize(renormalize)
            .scale(number("routed_scaling_factor")? as f32)
            .group_limit(number("n_group")? as usize, number("topk_group")? as usize),
        other => bail!("config.json has the model_type \"{other}\", whose router this example does not know"),
    })
}

/// Other methods have tensors of the same names and types, with another meaning.
fn check_quantization(config: &Value) -> Result<()> {
    let (method, blocks) = (&config["quant_method"], block_size(config));
    let is_known = ["fp8", "mxfp4", "modelopt", "compressed-tensors"].iter().any(|known| method == known);
    ensure!(
        method.is_null() || is_known,
        "config.json has the quant_method {method}, which is no known format"
    );
    ensure!(
        blocks.is_null() || *blocks == json!([128, 128]),
        "config.json has blocks of {blocks}, but only [128, 128] is known"
    );
    Ok(())
}
