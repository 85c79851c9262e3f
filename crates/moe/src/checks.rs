//! The checks of shapes that the operations and their references share. A refusal gives both shapes, and what the right
//! one stands for.

use std::fmt::Display;

use fusewire_core::{DType, Result, Shape, ensure};

use crate::ExpertsConfig;

/// Refuses any shape but `wanted`.
pub(crate) fn shape(argument: &'static str, got: Shape, wanted: Shape, meaning: impl Display) -> Result<()> {
    ensure!(got.dtype == wanted.dtype, DType, argument, "is {got}, but must be {wanted}: {meaning}");
    ensure!(got == wanted, Shape, argument, "is {got}, but must be {wanted}: {meaning}");
    Ok(())
}

/// Returns the shape of their routed rows.
pub(crate) fn tokens(x: Shape, tokens: usize, top_k: usize) -> Result<Shape> {
    x.must_hold("x", DType::WIDE)?;
    shape("x", x, Shape { rows: tokens, ..x }, "a row for each token of the routing")?;
    Ok(Shape { rows: tokens * top_k, ..x })
}

pub(crate) fn dispatch(x: Shape, out: Shape, count: usize, top_k: usize) -> Result<()> {
    shape("out", out, tokens(x, count, top_k)?, "like x, with a row for each choice of each token")
}

/// Returns the shape of their tokens.
pub(crate) fn rows(y: Shape, tokens: usize, top_k: usize) -> Result<Shape> {
    y.must_hold("y", DType::WIDE)?;
    let meaning = format_args!("a row for each of the {top_k} choices of {tokens} tokens");
    shape("y", y, Shape { rows: tokens * top_k, ..y }, meaning)?;
    Ok(Shape { rows: tokens, ..y })
}

/// For the gates and their gradients.
pub(crate) fn gates(argument: &'static str, gates: Shape, tokens: usize, top_k: usize) -> Result<()> {
    gates.must_hold(argument, DType::WIDE)?;
    shape(argument, gates, Shape::new(gates.dtype, tokens, top_k), "the routing's tokens by their choices")
}

/// For a flat buffer with an element for each choice.
pub(crate) fn choices(argument: &'static str, len: usize, tokens: usize, top_k: usize) -> Result<()> {
    let pairs = tokens * top_k;
    ensure!(
        len == pairs,
        Shape,
        argument,
        "has {len} elements, but {tokens} tokens with {top_k} choices have {pairs}"
    );
    Ok(())
}

/// For a layer's tokens, its outputs, and the gradients of both.
pub(crate) fn layer_tokens(
    tensors: impl IntoIterator<Item = (&'static str, Shape)>,
    wanted: Shape,
) -> Result<()> {
    let meaning = "the routing's tokens by the weights' hidden size";
    tensors.into_iter().try_for_each(|(name, got)| shape(name, got, wanted, meaning))
}

/// Returns `hidden` and `inner`. `holds_both` is whether `up` has the gate projection too.
pub(crate) fn stacks(
    up: Shape,
    down: Shape,
    experts: usize,
    holds_both: bool,
    transposed: bool,
) -> Result<(usize, usize)> {
    ensure!(down.dtype == up.dtype, DType, "down", "is {down}, but up is {up}: they have one type");
    let per_unit = 1 + usize::from(holds_both);
    let is_even = !transposed || up.cols.is_multiple_of(per_unit);
    ensure!(is_even, Shape, "up", "is {up}, but needs as many columns for the gate as for the up projection");
    let (hidden, inner) = if transposed { (down.cols, up.cols / per_unit) } else { (up.cols, down.cols) };
    let (up_rows, down_rows) = if transposed { (hidden, inner) } else { (per_unit * inner, hidden) };

    let rows = if holds_both && !transposed { "two rows" } else { "a row" };
    let meaning =
        format_args!("for each of {experts} experts, {rows} for each column of down, which is {down}");
    shape("up", up, Shape { rows: experts.saturating_mul(up_rows), ..up }, meaning)?;
    let columns = if holds_both && transposed { "pair of columns" } else { "column" };
    let meaning =
        format_args!("for each of {experts} experts, a row for each {columns} of up, which is {up}");
    shape("down", down, Shape { rows: experts.saturating_mul(down_rows), ..down }, meaning)?;
    Ok((hidden, inner))
}

/// For the first product's bias, and its gradient.
pub(crate) fn up_bias(argument: &'static str, got: Shape, config: &ExpertsConfig) -> Result<()> {
    got.must_hold(argument, DType::WIDE)?;
    let features = if config.nonlinearity.is_gated() { "the gate and up projections" } else { "up" };
    let wanted = Shape::new(got.dtype, config.count, config.width());
    shape(argument, got, wanted, format_args!("the experts by the features of {features}"))
}

/// For the second product's bias, and its gradient.
pub(crate) fn down_bias(argument: &'static str, got: Shape, config: &ExpertsConfig) -> Result<()> {
    got.must_hold(argument, DType::WIDE)?;
    let wanted = Shape::new(got.dtype, config.count, config.hidden);
    shape(argument, got, wanted, "the experts by the weights' hidden size")
}
