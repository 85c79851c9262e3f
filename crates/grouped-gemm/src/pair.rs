//! Weights that are two tensors of one shape, such as a gate and an up projection, whose output features follow each other.
//!
//! The Hopper kernel reads both in one launch where it can. Otherwise each is a product of its own, on half of the
//! columns of `y` or `dy`.

use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::{Matrix, TILE, TensorMap};
use fusewire_core::{DType, Direction, Result, Scaling, Shape, ViewMut, ensure};

use crate::operand::{Bound, Described, Output, Role};
use crate::plan::Choice;
use crate::variant::Storage;
use crate::{GroupedGemm, Operand, Pass};

/// How the weights cover the output features.
#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "a box would allocate on the warm path")]
pub(crate) enum Features<'a> {
    All,
    /// The first half, and these weights the second.
    Pair(Operand<'a>),
    /// The half with this index. The other takes no part.
    Half(usize),
}

impl<'a, 'list> GroupedGemm<'a, 'list> {
    /// Forward and dgrad: `second` is like the weights, and has the second half of the output features. The tokens are one
    /// buffer. Where this takes two launches, only a warm-up ensures that a failure leaves the output alone.
    #[doc(hidden)]
    pub fn second_weights(self, second: Operand<'a>) -> Self {
        Self { features: Features::Pair(second), ..self }
    }

    /// The weights, or their gradient, have only the first or the second half of the output features.
    #[doc(hidden)]
    pub fn half(self, is_second: bool) -> Self {
        Self { features: Features::Half(is_second.into()), ..self }
    }

    /// Checks the options against the features. Returns the shape of what one tensor of weights sees of `y` or `dy`, unless
    /// that is all of it.
    pub(crate) fn check_features(&self, (name, y): (&'static str, &dyn Described)) -> Result<Option<Shape>> {
        if let Features::All = self.features {
            return Ok(None);
        }
        let whole = y.shape(0);
        let half = Shape { cols: whole.cols / 2, ..whole };
        let has_halves = y.listed().is_none() && whole.cols.is_multiple_of(2);
        ensure!(has_halves, Shape, name, "is {whole}, but must be one buffer with two equal halves");
        let is_plain = self.gelu.is_none()
            && self.dbias.is_none()
            && (self.swiglu.is_none() || self.pass == Pass::Forward);
        ensure!(
            is_plain,
            Value,
            "weights",
            "have half the features, which rules out gelu, dbias and Swiglu::backward"
        );

        let is_widened = self.a.is_quantized() && self.expansion().is_some();
        ensure!(
            !is_widened,
            Value,
            "weights",
            "have half the features, which MXFP8 and NVFP4 tokens rule out"
        );
        if let Some(layout) = self.a.layout().filter(|_| self.pass != Pass::Forward) {
            let splits = layout.scaling() == Scaling::Block1x128
                && (self.pass == Pass::Wgrad || half.cols.is_multiple_of(TILE));
            ensure!(splits, Shape, name, "is {layout}, but each half needs 1x128 blocks of its own");
        }
        if let Features::Pair(second) = &self.features {
            let kind = |weights: &Operand<'a>| (std::mem::discriminant(weights), weights.listed());
            ensure!(
                self.pass != Pass::Wgrad && kind(second) == kind(&self.b),
                Value,
                "second_weights",
                "are not kept like the weights of a forward pass or a dgrad"
            );
        }
        Ok(Some(half))
    }

    pub(crate) fn run_pair(
        mut self,
        second: Operand<'a>,
        stream: &CudaStream,
        mut out: Output<'_, '_>,
    ) -> Result<()> {
        self.check_with_output(&out)?;
        if let Output::Quantized(_) = out {
            return self.run_once(stream, out);
        }
        let (pair, first_half) = (self.product_alone(), self.product_alone().half(false));
        let product = match &mut self.swiglu {
            Some(swiglu) => swiglu.product().map(ViewMut::view_mut),
            None => out.as_tensor().map(ViewMut::view_mut),
        };
        if let Some(mut product) = product
            && pair.plan(stream, product.view_mut())?.kernel == Choice::Halves
        {
            first_half.run(stream, product)?;
            (self.b, self.features) = (second, Features::Half(1));
            self.accumulate |= self.pass == Pass::Dgrad;
        }
        self.run_once(stream, out)
    }

    /// The same product, with nothing that it would write beside its output.
    fn product_alone(&self) -> Self {
        Self {
            gelu: None,
            swiglu: None,
            dbias: None,
            workspace: None,
            #[cfg(feature = "cutlass")]
            cutlass: None,
            ..*self
        }
    }
}

/// The columns of one half of a matrix of `dtype`.
pub(crate) fn half_of(matrix: Matrix, dtype: DType, half: usize) -> Matrix {
    let cols = matrix.cols / 2;
    Matrix { address: matrix.address + dtype.bytes(half * cols as usize) as u64, cols, ..matrix }
}

impl Bound {
    /// The TMA descriptor of the second of a pair, if TMA can load it.
    pub fn map_if_aligned(&self, dtype: DType, groups: u32) -> Option<TensorMap> {
        self.is_aligned().then(|| self.map(dtype, groups, false, TensorMap::BOX_ROWS).ok())?
    }

    /// One half of the features of tokens that are one buffer of `dtype`.
    pub fn half(self, dtype: DType, half: usize) -> Self {
        let (data, mut scales) = (self.record.side.data, self.record.side.scales);
        let (mut narrowed, skipped_scales) = match self.storage {
            Storage::Gathered => (Self::gathered(half_of(data, dtype, half), self.record.list), 0),
            // Columnwise codes have a row for each feature.
            Storage::Padded => {
                let rows = data.rows / 2;
                let skipped = half as u64 * u64::from(rows);
                let data = Matrix { address: data.address + skipped * data.pitch, rows, ..data };
                (Self::tokens(data, Direction::Columnwise), skipped)
            }
            _ => {
                let blocks = (half * data.cols as usize / 2 / TILE) as u64;
                (
                    Self::buffer(half_of(data, dtype, half), Role::Tokens),
                    blocks * u64::from(scales.padded_lines),
                )
            }
        };
        scales.address += skipped_scales * size_of::<f32>() as u64;
        narrowed.record.side.scales = scales;
        (narrowed.record.scaling, narrowed.record.axis) = (self.record.scaling, self.record.axis);
        narrowed
    }
}
