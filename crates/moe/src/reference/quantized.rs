//! A step in FP8, MXFP8 or NVFP4 as a chain of the families' CPU references, with every rounding that a GPU makes.

use fusewire_core::Direction::{Columnwise, Rowwise};
use fusewire_core::{
    DType, Direction, Grouping, HostTensor, Layout, Quantized, Result, Scaling, Shape, Shaped,
};
use fusewire_grouped_gemm::Pass;
use fusewire_grouped_gemm::reference::{Product, gather, swiglu, swiglu_backward};
use fusewire_hadamard::reference::{Nvfp4Cast, dequantize_as_stored};
use fusewire_transpose::reference::{Quantize, dequantize};

use super::{Experts, Routing};
use crate::{Quantization, Recipe, checks};

/// The output and the gradients of plain SwiGLU experts whose products all have quantized inputs. It is the
/// specification of a [`Recipe`], and of a [`Quantization`]. A GPU differs
/// only in how it sums a product, and in the last bits of the activation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct QuantizedStep {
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

impl QuantizedStep {
    /// All four tensors are BF16. The weights are as they were before [`quantize_weights`](crate::quantize_weights).
    pub fn fp8(
        recipe: Recipe,
        routing: &Routing,
        up: &HostTensor,
        down: &HostTensor,
        x: &HostTensor,
        dy: &HostTensor,
    ) -> Result<Self> {
        Self::new(routing, [up, down, x, dy], |pass, first, second| fp8_product(recipe, pass, first, second))
    }

    /// Likewise, in MXFP8.
    pub fn mxfp8(
        routing: &Routing,
        up: &HostTensor,
        down: &HostTensor,
        x: &HostTensor,
        dy: &HostTensor,
    ) -> Result<Self> {
        Self::new(routing, [up, down, x, dy], mxfp8_product)
    }

    /// Likewise, in NVFP4 with every rounding to nearest. `rht` is that of [`Layer::rht`](crate::Layer::rht).
    pub fn nvfp4(
        rht: Option<u16>,
        routing: &Routing,
        up: &HostTensor,
        down: &HostTensor,
        x: &HostTensor,
        dy: &HostTensor,
    ) -> Result<Self> {
        Self::new(routing, [up, down, x, dy], |pass, first, second| nvfp4_product(rht, pass, first, second))
    }

    /// `product` is one expert's, of two inputs that it casts first.
    fn new(
        routing: &Routing,
        [up, down, x, dy]: [&HostTensor; 4],
        product: impl Fn(Pass, &HostTensor, &HostTensor) -> Result<HostTensor>,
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

            let saved = product(Pass::Forward, &x, &up)?;
            let units = swiglu(&saved, gates)?;
            let (dsaved, parts) = swiglu_backward(&saved, &product(Pass::Dgrad, &dy, &down)?, gates)?;
            row_dgates.extend((0..size).map(|row| parts.rows(row..row + 1).values().sum::<f32>()));
            for (out, rows, pass, first, second) in [
                (&mut y, rows.clone(), Pass::Forward, &units, &down),
                (&mut dx, rows, Pass::Dgrad, &dsaved, &up),
                (&mut dup, of_up, Pass::Wgrad, &dsaved, &x),
                (&mut ddown, of_down, Pass::Wgrad, &dy, &units),
            ] {
                out.row_bytes_mut(rows).copy_from_slice(product(pass, first, second)?.bytes());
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

fn fp8_product(recipe: Recipe, pass: Pass, first: &HostTensor, second: &HostTensor) -> Result<HostTensor> {
    let (of_second, direction) = match pass {
        Pass::Wgrad => (recipe.wgrad_scaling(), Columnwise),
        Pass::Forward | Pass::Dgrad => (Scaling::Block128x128, Rowwise),
    };
    let first = through_fp8(first, Scaling::Block1x128, direction)?;
    Ok(Product::new(pass, &first, &through_fp8(second, of_second, direction)?)?.rounded(DType::BF16))
}

fn mxfp8_product(pass: Pass, first: &HostTensor, second: &HostTensor) -> Result<HostTensor> {
    let first = through_fp8(first, Scaling::Mxfp8, if pass == Pass::Wgrad { Columnwise } else { Rowwise })?;
    let second =
        through_fp8(second, Scaling::Mxfp8, if pass == Pass::Forward { Rowwise } else { Columnwise })?;
    Ok(Product::new(pass, &first, &second)?.rounded(DType::BF16))
}

fn nvfp4_product(
    rht: Option<u16>,
    pass: Pass,
    first: &HostTensor,
    second: &HostTensor,
) -> Result<HostTensor> {
    // Either direction is stored with its blocks along rows, so wgrad has the form of a forward pass.
    let through = |values: &HostTensor, is_weights: bool| {
        let (direction, cast) =
            (if pass == Pass::Wgrad { Columnwise } else { Rowwise }, Nvfp4Cast::new(values));
        let mut codes = zeros(Quantization::Nvfp4.layout(values.shape(), Grouping::Whole)?, direction)?;
        if is_weights { cast.square_blocks() } else { rht.into_iter().fold(cast, Nvfp4Cast::rht) }
            .run(&mut codes)?;
        dequantize_as_stored(&codes, direction, None, DType::F32)
    };
    let (first, second) = (through(first, false)?, through(second, pass != Pass::Wgrad)?);
    let form = if pass == Pass::Dgrad { Pass::Dgrad } else { Pass::Forward };
    Ok(Product::new(form, &first, &second)?.rounded(DType::BF16))
}

fn zeros(layout: Layout, direction: Direction) -> Result<Quantized<HostTensor>> {
    Quantized::from_fn(layout, &[direction], |shape| Ok(HostTensor::zeros(shape)))
}

fn through_fp8(values: &HostTensor, scaling: Scaling, direction: Direction) -> Result<HostTensor> {
    let layout = Layout::new(Shape { dtype: DType::E4M3, ..values.shape() }, scaling)?;
    let mut codes = zeros(layout, direction)?;
    Quantize::new(values, DType::BF16).propagate_infinity(!scaling.is_mxfp8()).run(&mut codes)?;
    dequantize(&codes, direction, None, DType::F32)
}
