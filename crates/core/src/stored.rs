//! Quantized weights as checkpoints store them. The device twin is `stored.cuh`.

use bytemuck::{Pod, Zeroable};

use crate::kernel::{Call, Matrix};
use crate::{DType, HostTensor, Result, Shape, Shaped, Tensor, View, ensure, mirror};

/// The codes of [`StoredWeights`], and which of them share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WeightFormat {
    /// FP8, with one scale for a matrix.
    Fp8Tensor,
    /// FP8, with one scale for a row.
    Fp8Row,
    /// FP8, with one scale for 128 x 128 codes. Blocks start anew with every matrix.
    Fp8Block,
    /// E2M1, with one E8M0 scale for 32 codes of a row.
    Mxfp4,
    /// E2M1, with one E4M3 scale for 16 codes of a row, under one F32 scale for a matrix.
    Nvfp4,
}

impl WeightFormat {
    /// The rows and columns that share a scale, unless their matrix ends first.
    const fn block(self) -> (usize, usize) {
        match self {
            Self::Fp8Tensor => (usize::MAX, usize::MAX),
            Self::Fp8Row => (1, usize::MAX),
            Self::Fp8Block => (128, 128),
            Self::Mxfp4 => (1, 32),
            Self::Nvfp4 => (1, 16),
        }
    }

    /// The types that the codes and the scales can have.
    const fn dtypes(self) -> (&'static [DType], &'static [DType]) {
        use DType::{BF16, E2M1, E4M3, E8M0, F16, F32};
        match self {
            Self::Fp8Tensor | Self::Fp8Row | Self::Fp8Block => (DType::FP8, &[F32, BF16, F16, E8M0]),
            Self::Mxfp4 => (&[E2M1], &[E8M0]),
            Self::Nvfp4 => (&[E2M1], &[E4M3]),
        }
    }

    /// Whether the scales are a plain run, whose count matters and whose shape does not.
    const fn has_flat_scales(self) -> bool {
        matches!(self, Self::Fp8Tensor | Self::Fp8Row)
    }
}

/// Quantized weights in a checkpoint's own layout, which products read with no copy.
///
/// The codes are `[out, in]`: one expert, or all experts on top of each other. A *matrix* is a run of their rows that
/// was quantized on its own, which is an expert, or the gate or the up half of one. A weight is its code times its
/// scales. FP8 scales are F32, BF16, F16 or E8M0.
///
/// `T` is what holds the buffers: [`Tensor`] for an input, [`DeviceTensor`](crate::DeviceTensor) to own them, or
/// [`HostTensor`] for the CPU references.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredWeights<T> {
    format: WeightFormat,
    matrices: usize,
    codes: T,
    scales: T,
    tensor_scales: Option<T>,
}

impl<T: Shaped> StoredWeights<T> {
    /// FP8 with a scale for every 128 x 128 codes of each of `matrices`, like DeepSeek's and Qwen's
    /// `weight_scale_inv`. Each matrix has `ceil(rows / 128)` rows of `ceil(in / 128)` scales.
    ///
    /// `matrices` is the number of experts, or twice that where gate and up were quantized apart. The shapes cannot
    /// always tell: 192 rows and twice 96 rows both have two rows of scales.
    pub fn fp8_blocks(codes: T, scales: T, matrices: usize) -> Result<Self> {
        Self { format: WeightFormat::Fp8Block, matrices, codes, scales, tensor_scales: None }.checked()
    }

    /// FP8 with a scale for every row. `scales` is dense, and of any shape.
    pub fn fp8_rows(codes: T, scales: T) -> Result<Self> {
        Self { format: WeightFormat::Fp8Row, matrices: 1, codes, scales, tensor_scales: None }.checked()
    }

    /// FP8 with a scale for every matrix: one in all, one for each expert, or two for each. `scales` is dense, and of
    /// any shape.
    pub fn fp8_tensors(codes: T, scales: T) -> Result<Self> {
        let matrices = count(&scales);
        Self { format: WeightFormat::Fp8Tensor, matrices, codes, scales, tensor_scales: None }.checked()
    }

    /// MXFP4, like gpt-oss's `blocks` and `scales`: E2M1 `[rows, in]`, and E8M0 `[rows, ceil(in / 32)]`.
    pub fn mxfp4(codes: T, scales: T) -> Result<Self> {
        Self { format: WeightFormat::Mxfp4, matrices: 1, codes, scales, tensor_scales: None }.checked()
    }

    /// NVFP4, like ModelOpt's `weight`, `weight_scale` and `weight_scale_2`: E2M1 `[rows, in]`, E4M3
    /// `[rows, ceil(in / 16)]`, and an F32 scale for every matrix, as in [`fp8_tensors`](Self::fp8_tensors).
    pub fn nvfp4(codes: T, scales: T, tensor_scales: T) -> Result<Self> {
        let (matrices, tensor_scales) = (count(&tensor_scales), Some(tensor_scales));
        Self { format: WeightFormat::Nvfp4, matrices, codes, scales, tensor_scales }.checked()
    }

    /// Its format.
    pub fn format(&self) -> WeightFormat {
        self.format
    }

    /// The type of the codes, and the extents of the weights that they stand for.
    pub fn shape(&self) -> Shape {
        self.codes.shape()
    }

    /// How many matrices it holds. It is 1 where every row has only scales of its own.
    pub fn matrices(&self) -> usize {
        self.matrices
    }

    /// The codes.
    pub fn codes(&self) -> &T {
        &self.codes
    }

    /// What the codes are multiplied by.
    pub fn scales(&self) -> &T {
        &self.scales
    }

    /// What NVFP4's scales are multiplied by.
    pub fn tensor_scales(&self) -> Option<&T> {
        self.tensor_scales.as_ref()
    }

    /// The same weights with every buffer passed through `convert`, which must keep its shape.
    pub fn try_map<'a, U: Shaped>(
        &'a self,
        mut convert: impl FnMut(&'a T) -> Result<U>,
    ) -> Result<StoredWeights<U>> {
        let (codes, scales) = (convert(&self.codes)?, convert(&self.scales)?);
        let tensor_scales = self.tensor_scales.as_ref().map(convert).transpose()?;
        StoredWeights { format: self.format, matrices: self.matrices, codes, scales, tensor_scales }.checked()
    }

    /// Refuses matrices that are not those of `groups` experts.
    #[doc(hidden)]
    pub fn check_groups(&self, argument: &'static str, groups: usize) -> Result<()> {
        let (shape, matrices) = (self.shape(), self.matrices);
        let spans_groups = matrices == 1 && self.format != WeightFormat::Fp8Block;
        ensure!(
            spans_groups || matrices == groups || matrices == 2 * groups,
            Shape,
            argument,
            "is {shape}, quantized as {matrices} matrices, but {groups} groups need one or two each"
        );
        ensure!(
            shape.rows.is_multiple_of(groups),
            Shape,
            argument,
            "is {shape}, which is no stack of {groups} groups"
        );
        Ok(())
    }

    /// Whether a group's rows, taken `lines` at a time, have the same scales. `lines` divides 128.
    #[doc(hidden)]
    pub fn shares_scales(&self, groups: usize, lines: usize) -> bool {
        let has_halves = self.matrices > groups;
        self.format.block().0 >= lines && (!has_halves || self.matrix_rows().is_multiple_of(lines))
    }

    fn matrix_rows(&self) -> usize {
        self.shape().rows.checked_div(self.matrices).unwrap_or(0)
    }

    /// The rows and columns of the scales of one matrix.
    fn matrix_scales(&self) -> (usize, usize) {
        let (rows, cols, (height, length)) = (self.matrix_rows(), self.shape().cols, self.format.block());
        match self.format {
            WeightFormat::Fp8Tensor => (1, 1),
            WeightFormat::Fp8Row => (rows, 1),
            _ => (rows.div_ceil(height), cols.div_ceil(length)),
        }
    }

    fn checked(self) -> Result<Self> {
        let (codes, scales, format, matrices) =
            (self.shape(), self.scales.shape(), self.format, self.matrices);
        codes.must_hold("codes", format.dtypes().0)?;
        scales.must_hold("scales", format.dtypes().1)?;
        ensure!(
            codes.rows.is_multiple_of(matrices) && matrices <= crate::MAX_EXTENT,
            Shape,
            "codes",
            "is {codes}, which is no stack of the {matrices} matrices that have scales"
        );

        let (rows, cols) = self.matrix_scales();
        let wanted = Shape::new(scales.dtype, matrices * rows, cols);
        ensure!(
            if format.has_flat_scales() { count(&self.scales) == wanted.rows } else { scales == wanted },
            Shape,
            "scales",
            "is {scales}, but {format:?} codes {codes} in {matrices} matrices need {wanted}"
        );
        if let Some(tensor_scales) = self.tensor_scales.as_ref().map(T::shape) {
            tensor_scales.must_hold("tensor_scales", &[DType::F32])?;
            ensure!(
                tensor_scales.rows * tensor_scales.cols == matrices,
                Shape,
                "tensor_scales",
                "is {tensor_scales}, but there are {matrices} matrices"
            );
        }
        Ok(self)
    }
}

fn count(tensor: &impl Shaped) -> usize {
    tensor.shape().rows * tensor.shape().cols
}

impl<T: View> StoredWeights<T> {
    /// Lends it as an input.
    pub fn view(&self) -> StoredWeights<Tensor<'_>> {
        StoredWeights {
            format: self.format,
            matrices: self.matrices,
            codes: self.codes.view(),
            scales: self.scales.view(),
            tensor_scales: self.tensor_scales.as_ref().map(T::view),
        }
    }
}

impl StoredWeights<HostTensor> {
    /// The weights in F32: each code times its scale, and then times the scale of its matrix.
    pub fn dequantize(&self) -> HostTensor {
        let nth =
            |run: &HostTensor, index: usize| run.get(index / run.shape().cols, index % run.shape().cols);
        let ((height, length), (scale_rows, scale_cols)) = (self.format.block(), self.matrix_scales());
        let matrix_rows = self.matrix_rows();
        HostTensor::from_fn(Shape { dtype: DType::F32, ..self.shape() }, |row, col| {
            let (matrix, line) = (row / matrix_rows, row % matrix_rows);
            let scale = nth(&self.scales, (matrix * scale_rows + line / height) * scale_cols + col / length);
            let tensor_scale = self.tensor_scales.as_ref().map_or(1.0, |scales| nth(scales, matrix));
            self.codes.get(row, col) * scale * tensor_scale
        })
    }
}

/// `StoredScales` in `stored.cuh`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct StoredScalesRecord {
    /// The address of the first scale.
    pub address: u64,
    /// The address of NVFP4's scales of whole matrices, or 0.
    pub tensor_scales: u64,
    /// Elements from one row of scales to the next.
    pub line_stride: u32,
    /// The rows of codes in a matrix.
    pub matrix_lines: u32,
    /// The matrices of a group: 1 or 2, or 0 where one spans all groups.
    pub group_matrices: u32,
    /// The [`WeightFormat`].
    pub format: u32,
}

mirror!(StoredScalesRecord { address as data, tensor_scales, line_stride, matrix_lines, group_matrices, format });

/// `StoredWeights` in `stored.cuh`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct StoredRecord {
    /// The codes of all groups.
    pub codes: Matrix,
    /// What they are multiplied by.
    pub scales: StoredScalesRecord,
}

mirror!(StoredRecord { codes, scales });

impl<'a> Call<'a> {
    /// Binds the weights of `groups` experts. A listed tensor is one group.
    pub fn read_stored(
        &mut self,
        argument: &'static str,
        weights: &StoredWeights<Tensor<'a>>,
        groups: usize,
    ) -> Result<StoredRecord> {
        weights.check_groups(argument, groups)?;
        let (scales, is_flat) = (weights.scales, weights.format.has_flat_scales());
        for Tensor { shape, pitch, .. } in is_flat.then_some(scales).into_iter().chain(weights.tensor_scales)
        {
            let dense = shape.row_bytes();
            ensure!(
                pitch == dense,
                Shape,
                argument,
                "has scales {shape} with rows {pitch} bytes apart, not {dense}"
            );
        }
        let line_stride = if is_flat { 1 } else { scales.pitch / scales.shape.dtype.bytes(1) };
        let span = if is_flat { count(&scales) } else { scales.shape.rows.saturating_mul(line_stride) };
        ensure!(
            span < 1 << 32,
            Limit,
            argument,
            "has scales that span {span} elements, but the limit is 2^32"
        );

        let tensor_scales = weights.tensor_scales.map(|scales| self.read(argument, scales)).transpose()?;
        let scales = StoredScalesRecord {
            address: self.read(argument, scales)?.address,
            tensor_scales: tensor_scales.map_or(0, |scales| scales.address),
            line_stride: line_stride as u32,
            matrix_lines: weights.matrix_rows() as u32,
            group_matrices: weights.matrices.checked_div(groups).unwrap_or(0) as u32,
            format: weights.format as u32,
        };
        Ok(StoredRecord { codes: self.read(argument, weights.codes)?, scales })
    }
}
