//! An FP8 step as a chain of the families' CPU references, with every rounding that a GPU makes.

use fusewire_core::Direction::{Columnwise, Rowwise};
use fusewire_core::{DType, Direction, HostTensor, Layout, Quantized, Result, Scaling, Shape, Shaped};
use fusewire_grouped_gemm::Pass;
use fusewire_grouped_gemm::reference::{Product, gather, swiglu, swiglu_backward};
use fusewire_transpose::reference::{Quantize, dequantize};

use super::{Experts, Routing};
use crate::{Recipe, checks};

/// The output and the gradients of plain SwiGLU experts in FP8. It is the specification of a [`Recipe`]. A GPU differs
/// only in how it sums a product, and in the last bits of the activation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Fp8Step {
    /// `[tokens, hidden]`.
    pub y: HostTensor,
    /// `[tokens, hidden]`.
    pub dx: HostTensor,
    /// `[tokens, top_k]`, in F32.
    pub dgates: HostTensor,
    /// Like `up`.
    pub dup: HostTensor,
    /// Like `down`.
    pub ddown: HostTensor,
}

impl Fp8Step {
    /// All four tensors are BF16. The weights are as they were before [`quantize_weights`](crate::quantize_weights).
    pub fn new(
        recipe: Recipe,
        routing: &Routing,
        up: &HostTensor,
        down: &HostTensor,
        x: &HostTensor,
        dy: &HostTensor,
    ) -> Result<Self> {
        let config = Experts::new(up, down).config(routing.sizes.len())?;
        up.shape().must_hold("up", &[DType::BF16])?;
        let of_tokens = Shape::new(DType::BF16, routing.tokens(), config.hidden);
        checks::layer_tokens([("x", x.shape()), ("dy", dy.shape())], of_tokens)?;

        let of_rows = Shape { rows: routing.choice_rows.len(), ..of_tokens };
        let [mut y, mut dx, mut dup, mut ddown] =
            [of_rows, of_rows, up.shape(), down.shape()].map(HostTensor::zeros);
        let mut row_dgates: Vec<f32> = Vec::new();
        for (expert, &size) in routing.sizes.iter().enumerate() {
            let rows = row_dgates.len()..row_dgates.len() + size;
            let [of_up, of_down] =
                [config.width(), config.hidden].map(|each| expert * each..(expert + 1) * each);
            let [x, dy] = [x, dy].map(|tokens| gather(tokens, &routing.row_tokens[rows.clone()]));
            let (up, down) = (up.rows(of_up.clone()), down.rows(of_down.clone()));
            let gates = Some(&routing.row_gates[rows.clone()]);

            let saved = product(recipe, Pass::Forward, &x, &up)?;
            let units = swiglu(&saved, gates)?;
            let (dsaved, parts) = swiglu_backward(&saved, &product(recipe, Pass::Dgrad, &dy, &down)?, gates)?;
            row_dgates.extend((0..size).map(|row| parts.rows(row..row + 1).values().sum::<f32>()));
            for (out, rows, pass, first, second) in [
                (&mut y, rows.clone(), Pass::Forward, &units, &down),
                (&mut dx, rows, Pass::Dgrad, &dsaved, &up),
                (&mut dup, of_up, Pass::Wgrad, &dsaved, &x),
                (&mut ddown, of_down, Pass::Wgrad, &dy, &units),
            ] {
                out.row_bytes_mut(rows).copy_from_slice(product(recipe, pass, first, second)?.bytes());
            }
        }
        let dgates =
            HostTensor::from_fn(Shape::new(DType::F32, of_tokens.rows, routing.top_k), |token, choice| {
                usize::try_from(routing.choice_rows[token * routing.top_k + choice])
                    .map_or(0.0, |row| row_dgates[row])
            });
        Ok(Self { y: routing.combine(&y, false)?, dx: routing.combine(&dx, false)?, dgates, dup, ddown })
    }
}

/// One expert's product of two inputs that are cast first.
fn product(recipe: Recipe, pass: Pass, first: &HostTensor, second: &HostTensor) -> Result<HostTensor> {
    let (of_second, direction) = match pass {
        Pass::Wgrad => (recipe.wgrad_scaling(), Columnwise),
        Pass::Forward | Pass::Dgrad => (Scaling::Block128x128, Rowwise),
    };
    let first = through_fp8(first, Scaling::Block1x128, direction)?;
    Ok(Product::new(pass, &first, &through_fp8(second, of_second, direction)?)?.rounded(DType::BF16))
}

fn through_fp8(values: &HostTensor, scaling: Scaling, direction: Direction) -> Result<HostTensor> {
    let layout = Layout::new(Shape { dtype: DType::E4M3, ..values.shape() }, scaling)?;
    let mut codes = Quantized::from_fn(layout, &[direction], |shape| Ok(HostTensor::zeros(shape)))?;
    Quantize::new(values, DType::BF16).propagate_infinity(true).run(&mut codes)?;
    dequantize(&codes, direction, None, DType::F32)
}
