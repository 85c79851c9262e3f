//! The checks of shapes that the operations and their references share. A refusal gives both shapes, and what the right
//! one stands for.

use std::fmt::Display;

use fusewire_core::{DType, Result, Shape, ensure};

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

/// Returns `hidden` and `inner`.
pub(crate) fn stacks(up: Shape, down: Shape, experts: usize) -> Result<(usize, usize)> {
    let (hidden, inner) = (up.cols, down.cols);
    ensure!(down.dtype == up.dtype, DType, "down", "is {down}, but up is {up}: they have one type");
    let meaning =
        format_args!("for each of {experts} experts, two rows for each column of down, which is {down}");
    shape("up", up, Shape { rows: experts * 2 * inner, ..up }, meaning)?;
    let meaning = format_args!("for each of {experts} experts, a row for each column of up, which is {up}");
    shape("down", down, Shape { rows: experts * hidden, ..down }, meaning)?;
    Ok((hidden, inner))
}
