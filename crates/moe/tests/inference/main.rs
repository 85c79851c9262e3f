//! Serving: its sizes and refusals, and its kernels against the reference.

mod checkpoints;
#[expect(dead_code, reason = "its main")]
#[path = "../../examples/serve/main.rs"]
mod example;
mod gpu;
mod model;

use fusewire_moe::*;
use fusewire_testkit::compare::assert_refused;

/// A tensor that is described and never read.
fn unread(dtype: DType, rows: usize, cols: usize) -> Tensor<'static> {
    // SAFETY: it reaches no launch.
    unsafe { Tensor::from_raw(256, Shape::new(dtype, rows, cols), cols) }.unwrap()
}

fn qwen3() -> Experts<'static> {
    Experts::new(unread(DType::BF16, 128 * 1536, 2048), unread(DType::BF16, 128 * 2048, 768))
}

#[test]
fn qwen3s_workspace_is_what_the_manual_says() {
    let fp8 = |rows: usize, cols: usize| {
        let (codes, scales) = (unread(DType::E4M3, rows, cols), unread(DType::F32, rows / 128, cols / 128));
        StoredWeights::fp8_blocks(codes, scales, 128).unwrap()
    };
    let mib = |experts| Inference::new(experts, 128, 8, 8192).unwrap().workspace_len().div_ceil(1 << 20);
    assert_eq!([qwen3(), Experts::new(fp8(128 * 1536, 2048), fp8(128 * 2048, 768))].map(mib), [353, 375]);
}

#[test]
fn the_workspace_never_shrinks_as_the_capacity_grows() {
    let len = |capacity| Inference::new(qwen3(), 128, 8, capacity).unwrap().workspace_len();
    assert!((0..600).map(len).is_sorted());
}

#[test]
fn sizes_that_make_no_layer_are_refused() {
    assert_refused(Inference::new(qwen3(), 128, 0, 16), "top_k", Rule::Value);
    assert_refused(Inference::new(qwen3(), 128, 8, usize::MAX), "tokens", Rule::Limit);
    assert_refused(Inference::new(qwen3(), 64, 8, 16), "up", Rule::Shape);
}
