//! Served batches against the reference, against each other, and in graphs.

use std::process::Command;
use std::{env, fs};

use fusewire_core::Device;
use fusewire_core::jit::Arch;
use fusewire_moe::DType::{BF16, E4M3, E8M0, F16, F32};
use fusewire_moe::WeightFormat::{Fp8Block, Fp8Row, Fp8Tensor, Mxfp4, Nvfp4};
use fusewire_moe::*;
use fusewire_testkit::compare::{assert_refused, identical, rows_within};
use fusewire_testkit::{Guarded, Placement, capture, gpu, kernels_in};

use crate::model::{Model, Storage, Stream};

fn has_decode(stream: &Stream) -> bool {
    Device::of(stream.context()).unwrap().arch == Arch::HOPPER
}

/// Widths that end inside a tile and inside a k-block, with rows of scales that start at odd bytes.
fn swiglu() -> ExpertsConfig {
    ExpertsConfig::new(12, 416, 352, BF16)
}

/// Widths that the GEMM's fused epilogues take.
fn whole_swiglu() -> ExpertsConfig {
    ExpertsConfig::new(24, 1280, 256, BF16)
}

fn gpt_oss() -> ExpertsConfig {
    let mut config = ExpertsConfig::new(16, 832, 320, BF16);
    config.nonlinearity = Nonlinearity::ClampedSwiglu(Clamp::new(1.5));
    (config.gate_up, config.up_bias, config.down_bias) = (GateUp::Interleaved, true, true);
    config
}

/// Where most of these experts are chosen, four-bit weights take the wider tiles on an H100.
fn many_tiles(config: ExpertsConfig) -> ExpertsConfig {
    with(config, |c| (c.count, c.hidden, c.inner) = (16, 1120, 608))
}

fn with(mut config: ExpertsConfig, change: impl FnOnce(&mut ExpertsConfig)) -> ExpertsConfig {
    change(&mut config);
    config
}

/// Reports every batch that fails.
fn for_each_batch(sizes: &[usize], check: impl Fn(usize) -> std::result::Result<(), String>) {
    let failure = |&tokens: &usize| check(tokens).err().map(|error| format!("{tokens} tokens, {error}"));
    let failures: Vec<String> = sizes.iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{failures:#?}");
}

/// Serves batches on both paths. That of 60 has an expert with more rows than a tile.
fn agrees_with_the_reference(config: ExpertsConfig, storage: Storage) {
    let stream = gpu();
    let model = Model::new(&stream, config, 3, storage);
    let inference = model.inference(400);
    for_each_batch(&[1, 14, 60, 400], |tokens| {
        let (batch, plan) = (model.batch(tokens, tokens as u64), inference.plan(&stream, tokens).unwrap());
        assert_eq!(plan.is_decode(), has_decode(&stream) && tokens < 400, "{plan}");
        let y = batch.serve(&stream, &inference, Placement::Strided);
        rows_within(&y, &model.exact(&batch), model.bound())
            .map(drop)
            .map_err(|error| format!("{plan}: {error}"))
    });
}

/// Parts of these sizes have the bits that they have in a batch of `whole`.
fn parts_have_the_same_bits(config: ExpertsConfig, storage: Storage, whole: usize, sizes: &[usize]) {
    let stream = gpu();
    let model = Model::new(&stream, config, 3, storage);
    let (inference, batch) = (model.inference(whole).batch_invariant(true), model.batch(whole, 7));
    let all = batch.serve(&stream, &inference, Placement::Dense);
    rows_within(&all.rows(0..8), &model.exact(&batch.part(0..8)), model.bound()).unwrap();
    for_each_batch(sizes, |tokens| {
        let first = (tokens % 97).min(whole - tokens);
        let y = batch.part(first..first + tokens).serve(&stream, &inference, Placement::Dense);
        let plan = inference.plan(&stream, tokens).unwrap();
        identical(&y, &all.rows(first..first + tokens)).map_err(|error| format!("{plan}: {error}"))
    });
}

/// With tiles of every height on both paths.
fn is_invariant_up_to_8192(config: ExpertsConfig, storage: Storage) {
    let sizes = [1, 2, 7, 16, 17, 60, 128, 170, 257, 513, 700, 1025, 2048, 4096, 8191];
    parts_have_the_same_bits(config, storage, 8192, &sizes);
}

fn decodes_with_the_bits_of_prefill(config: ExpertsConfig, storage: Storage) {
    parts_have_the_same_bits(config, storage, 400, &[1, 14, 399]);
}

macro_rules! for_each_form {
    ($test:ident: $($name:ident: $config:expr, $storage:expr;)*) => {
        mod $test {
            use super::*;

            $(#[test]
            #[ignore = "needs a GPU"]
            fn $name() {
                $test($config, $storage);
            })*
        }
    };
}

for_each_form! { agrees_with_the_reference:
    bf16: swiglu(), Storage::Plain;
    f16_with_a_gate_of_its_own: with(swiglu(), |c| (c.dtype, c.gate_up) = (F16, GateUp::Separate)), Storage::Plain;
    no_gate: with(swiglu(), |c| (c.nonlinearity, c.up_bias) = (Activation::SquaredRelu.into(), true)), Storage::Plain;
    gpt_oss_transposed: with(gpt_oss(), |c| c.transposed = true), Storage::Plain;
    fp8_cast: whole_swiglu(), Storage::Cast;
    fp8_blocks: swiglu(), Storage::Stored(Fp8Block, BF16);
    fp8_rows: swiglu(), Storage::Stored(Fp8Row, F32);
    fp8_tensors: swiglu(), Storage::Stored(Fp8Tensor, F32);
    mxfp4: many_tiles(gpt_oss()), Storage::Stored(Mxfp4, E8M0);
    nvfp4: many_tiles(swiglu()), Storage::Stored(Nvfp4, E4M3);
}

for_each_form! { is_invariant_up_to_8192:
    bf16: whole_swiglu(), Storage::Plain;
    fp8_blocks: whole_swiglu(), Storage::Stored(Fp8Block, F32);
}

for_each_form! { decodes_with_the_bits_of_prefill:
    f16_with_a_gate_of_its_own: with(swiglu(), |c| (c.dtype, c.gate_up) = (F16, GateUp::Separate)), Storage::Plain;
    gpt_oss_transposed: with(gpt_oss(), |c| c.transposed = true), Storage::Plain;
    fp8_blocks: swiglu(), Storage::Stored(Fp8Block, BF16);
    fp8_rows_with_biases: gpt_oss(), Storage::Stored(Fp8Row, F32);
    mxfp4: many_tiles(gpt_oss()), Storage::Stored(Mxfp4, E8M0);
    nvfp4: many_tiles(swiglu()), Storage::Stored(Nvfp4, E4M3);
}

#[test]
#[ignore = "needs a GPU"]
fn odd_widths_and_unaligned_tokens_take_the_general_path() {
    let stream = gpu();
    for (config, placement) in
        [(ExpertsConfig::new(5, 37, 19, BF16), Placement::Dense), (swiglu(), Placement::Shifted)]
    {
        let model = Model::new(&stream, config, 2, Storage::Plain);
        let batch = model.batch(3, 0);
        let y = batch.serve(&stream, &model.inference(3), placement);
        rows_within(&y, &model.exact(&batch), model.bound()).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_most_experts_and_pairs_that_decode_takes() {
    let stream = gpu();
    let model = Model::new(&stream, ExpertsConfig::new(512, 64, 32, BF16), 8, Storage::Plain);
    let (inference, mut batch) = (model.inference(128), model.batch(128, 0));
    assert_eq!(inference.plan(&stream, 128).unwrap().is_decode(), has_decode(&stream));
    for (same, sms) in [(None, usize::MAX), (None, 3), (Some(511), usize::MAX), (Some(-1), usize::MAX)] {
        batch.ids.iter_mut().for_each(|id| *id = same.unwrap_or(*id));
        let y = batch.serve(&stream, &inference.sm_budget(sms), Placement::Dense);
        rows_within(&y, &model.exact(&batch), model.bound()).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_follows_its_ids_and_calls_in_it_share_a_workspace() {
    let stream = gpu();
    let model = Model::new(&stream, swiglu(), 3, Storage::Plain);
    let inference = model.inference(8192);
    let mut workspace = inference.workspace(&stream).unwrap();
    for tokens in [0, 5, 400] {
        let first = model.batch(tokens, 0);
        let [x, gates] = [&first.x, &first.gates].map(|host| Guarded::new(&stream, host, Placement::Dense));
        let mut ids = stream.alloc_zeros::<i32>(first.ids.len()).unwrap();
        let [mut between, mut y] =
            [(); 2].map(|()| Guarded::poisoned(&stream, first.x.shape(), Placement::Dense));
        let mut two_layers = || {
            inference.run(&stream, x.view(), &ids, gates.view(), between.view_mut(), &mut workspace)?;
            inference.run(&stream, between.view(), &ids, gates.view(), y.view_mut(), &mut workspace)
        };
        warm_up(&mut two_layers).unwrap();
        let graph = capture(&stream, two_layers).unwrap();
        match tokens {
            0 => assert_eq!(kernels_in(&graph).unwrap(), 0),
            5 if has_decode(&stream) => assert_eq!(kernels_in(&graph).unwrap(), 2 * 3),
            _ => {}
        }

        for seed in (1..4).filter(|_| tokens > 0) {
            let mut batch = model.batch(tokens, 0);
            batch.ids = model.batch(tokens, seed).ids.iter().map(|&id| i64::from(id as i32)).collect();
            stream.memcpy_htod(&batch.ids.iter().map(|&id| id as i32).collect::<Vec<_>>(), &mut ids).unwrap();
            graph.launch().unwrap();
            for output in [&between, &y] {
                let output = output.download();
                rows_within(&output, &model.exact(&batch), model.bound()).unwrap();
                batch.x = output;
            }
        }
    }
}

/// A recording notes each kernel as the process first needs it, so this runs again in a process that records.
#[test]
#[ignore = "needs a GPU"]
fn no_batch_needs_a_kernel_that_warm_up_did_not_record() {
    let Some(recording) = env::var_os("FUSEWIRE_RECORD") else {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--ignored", "that_warm_up_did_not_record"]).env("FUSEWIRE_RECORD", file.path());
        assert!(child.status().unwrap().success() && fs::read_to_string(&file).unwrap().contains("route.cu"));
        return;
    };
    let (stream, capacity) = (gpu(), 3000);
    for storage in [Storage::Plain, Storage::Stored(Fp8Block, F32)] {
        let model = Model::new(&stream, whole_swiglu(), 6, storage);
        let inference = model.inference(capacity).batch_invariant(true);
        inference.warm_up(&stream).unwrap();
        let warmed = fs::read_to_string(&recording).unwrap();

        let zeros = || stream.alloc_zeros::<half::bf16>(capacity * 1280).unwrap();
        let (x, mut y, ids) = (zeros(), zeros(), stream.alloc_zeros::<i64>(capacity * 6).unwrap());
        let mut workspace = inference.workspace(&stream).unwrap();
        for tokens in 0..=capacity {
            let [x, gates] = [1280, 6].map(|cols| Tensor::new(&x, tokens, cols).unwrap());
            let (ids, y) = (ids.slice(..tokens * 6), TensorMut::new(&mut y, tokens, 1280).unwrap());
            warm_up(|| inference.run(&stream, x, &ids, gates, y, &mut workspace)).unwrap();
        }
        assert_eq!(fs::read_to_string(&recording).unwrap(), warmed);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn bad_batches_are_refused_by_name() {
    let stream = gpu();
    let model = Model::new(&stream, swiglu(), 3, Storage::Plain);
    let inference = model.inference(4);
    let run = |[x, gates, y]: [(DType, usize, usize); 3], ids: usize, short: usize| {
        let [x, gates, mut y] = [x, gates, y]
            .map(|(dtype, rows, cols)| DeviceTensor::zeros(&stream, Shape::new(dtype, rows, cols)).unwrap());
        let (ids, mut workspace) = (stream.alloc_zeros::<i32>(ids)?, inference.workspace(&stream)?);
        inference.run(&stream, x.view(), &ids, gates.view(), y.view_mut(), &mut workspace.slice_mut(short..))
    };
    let (tokens, gates) = ((BF16, 2, 416), (F32, 2, 3));
    assert_refused(run([(BF16, 5, 416), (F32, 5, 3), (BF16, 5, 416)], 15, 0), "x", Rule::Limit);
    assert_refused(run([(F16, 2, 416), gates, tokens], 6, 0), "x", Rule::DType);
    assert_refused(run([tokens, gates, (BF16, 3, 416)], 6, 0), "y", Rule::Shape);
    assert_refused(run([tokens, gates, tokens], 5, 0), "ids", Rule::Shape);
    assert_refused(run([tokens, (F32, 2, 4), tokens], 6, 0), "gates", Rule::Shape);
    assert_refused(run([tokens, gates, tokens], 6, 16), "workspace", Rule::Shape);
}
