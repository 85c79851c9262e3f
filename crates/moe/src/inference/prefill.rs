//! The general path: a sort into the workspace, and a layer's forward pass behind it.

use std::sync::Arc;

use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::{BufferMut, Result, Shaped};

use super::plan::size_class;
use super::{Batch, Inference};
use crate::memory::{Home, Purpose};
use crate::{ExpertId, ExpertsConfig, Layer, Routing};

pub(super) fn workspace_len(config: &ExpertsConfig, tokens: usize, top_k: usize) -> Result<usize> {
    let of_layer = config.buffer_len(Home::Workspace, tokens * top_k, Purpose::Inference)?;
    Ok(Routing::raw_len(tokens, top_k, config.count)?.saturating_add(of_layer))
}

pub(super) fn run<I: ExpertId>(
    inference: &Inference<'_>,
    stream: &Arc<CudaStream>,
    batch: Batch<'_, I>,
) -> Result<()> {
    let Batch { x, ids, gates, y, workspace } = batch;
    let (tokens, top_k, count) = (x.shape().rows, inference.top_k, inference.config.count);
    let routing_len = Routing::raw_len(tokens, top_k, count)?;
    let layer_len = inference.workspace_len - routing_len;
    // SAFETY: the workspace is bound, and these are its two parts. The routing is updated before anything reads it.
    let (routing, nothing_saved, of_layer) = unsafe {
        (
            Routing::from_raw(stream, workspace, tokens, top_k, count)?,
            BufferMut::from_raw(workspace, 0),
            BufferMut::from_raw(workspace + routing_len as u64, layer_len),
        )
    };
    let mut routing = routing.expecting_rows(size_class(tokens) * top_k);
    routing.update_from(stream, ids, gates)?;
    let layer = Layer::with_experts(&routing, inference.experts)?.for_inference(inference.batch_invariant);
    layer.sm_budget(inference.sm_budget).forward(stream, x, y, nothing_saved, of_layer)
}
