//! The rules for the shapes and types of a call.

use fusewire_core::{
    DType, Direction, Grouping, Groups, Result, Scaling, Shape, Shaped, StoredWeights, Tensor, ensure,
};

use crate::operand::{Described, Input, Operand, Role};

/// An input or output, and its name in errors.
pub(crate) type Named<'a> = (&'static str, &'a dyn Described);

/// The three matrices of the layer. A pass reads two and writes the third, or their gradients.
pub(crate) struct Layer<'a> {
    /// `[M, K]`.
    pub x: Named<'a>,
    /// `[N, K]`.
    pub w: Named<'a>,
    /// `[M, N]`.
    pub y: Named<'a>,
    /// Whether `w` is `[K, N]` instead.
    pub transposed: bool,
}

/// The extents of a layer whose shapes agree.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extents {
    pub groups: usize,
    /// The tokens of all groups.
    pub rows: usize,
    /// The largest of any group.
    pub n: usize,
    pub k: usize,
}

impl Layer<'_> {
    pub fn check(&self, groups: Option<&Groups>) -> Result<Extents> {
        let Self { x: (x_name, x), w: (w_name, w), y: (y_name, y), transposed } = *self;
        let count = match (x.listed(), groups) {
            (Some(count), None) => count,
            (None, Some(groups)) => groups.count(),
            (_, groups) => {
                let problem = if groups.is_some() {
                    "are given, but only split one buffer:"
                } else {
                    "are missing, but must split the tokens:"
                };
                return Err(fusewire_core::Error::invalid(
                    "groups",
                    fusewire_core::Rule::Value,
                    format!("{problem} {x_name} is {}", form(x)),
                ));
            }
        };
        ensure!(y.listed() == x.listed(), Shape, y_name, "is {}, but {x_name} is {}", form(y), form(x));
        ensure!(
            w.listed().is_none_or(|len| len == count),
            Shape,
            w_name,
            "is {}, but there are {count} groups",
            form(w)
        );

        let mut extents = Extents { groups: count, ..Extents::default() };
        for index in 0..x.listed().or(w.listed()).unwrap_or(1) {
            let [xs, ws, ys] = [x, w, y].map(|tensor| tensor.shape(index));
            xs.within_limits(x_name)?;
            let (rows, n, k) = (xs.rows, ys.cols, xs.cols);
            let place = |tensor: &dyn Described| {
                tensor.listed().map(|_| format!("tensor {index} ")).unwrap_or_default()
            };
            ensure!(
                ys.rows == rows,
                Shape,
                y_name,
                "{}is {ys}, but {x_name} is {xs}: their rows must agree",
                place(y)
            );
            let (w_rows, w_cols) = if transposed { (k, n) } else { (n, k) };
            let wanted =
                Shape::new(ws.dtype, if w.listed().is_some() { w_rows } else { count * w_rows }, w_cols);
            ensure!(
                ws == wanted,
                Shape,
                w_name,
                "{}is {ws}, but {count} groups of {x_name} {xs} and {y_name} {ys} need {wanted}",
                place(w)
            );
            for ((name, tensor), shape) in [(self.x, xs), (self.w, ws), (self.y, ys)] {
                let dtype = tensor.shape(0).dtype;
                ensure!(
                    shape.dtype == dtype,
                    DType,
                    name,
                    "{}is {shape}, but a list has one type: {dtype}",
                    place(tensor)
                );
            }
            extents.rows = if x.listed().is_some() { extents.rows + rows } else { rows };
            (extents.n, extents.k) = (extents.n.max(n), extents.k.max(k));
        }
        Ok(extents)
    }
}

fn form(tensor: &dyn Described) -> String {
    tensor
        .listed()
        .map_or_else(|| format!("one buffer, {}", tensor.shape(0)), |len| format!("a list of {len}"))
}

/// Checks the types of the two inputs and the output, of which there is at least one group.
pub(crate) fn types([(a_name, a), (b_name, b)]: [(&'static str, &Operand<'_>); 2], out: Shape) -> Result<()> {
    let (a_shape, b_shape) = (a.shape(0), b.shape(0));
    match (a.is_quantized(), b.is_quantized()) {
        (false, false) => {
            a_shape.must_hold(a_name, &[DType::BF16, DType::F16])?;
            b_shape.must_hold(b_name, &[a_shape.dtype])?;
            out.must_hold("out", &[a_shape.dtype, DType::F32])
        }
        (a_quantized, b_quantized) => {
            ensure!(a_quantized, DType, a_name, "is not quantized, but {b_name} is");
            ensure!(b_quantized, DType, b_name, "is not quantized, but {a_name} is");
            a_shape.must_hold(a_name, DType::FP8)?;
            b_shape.must_hold(b_name, DType::FP8)?;
            let is_mxfp8 = b.layout().is_some_and(|layout| layout.scaling().is_mxfp8());
            ensure!(!is_mxfp8, Value, b_name, "is MXFP8, but {a_name} has F32 scales");
            let tiled = [a.layout(), b.layout()].map(|layout| layout.map(|layout| layout.scaling()))
                == [Some(Scaling::Block128x128); 2];
            ensure!(!tiled, Value, a_name, "and {b_name} both have 128x128 scales, but one needs 1x128");
            out.must_hold("out", DType::WIDE)
        }
    }
}

/// Checks that every quantized tensor of an input suits its role, and has the part that the pass reads.
pub(crate) fn layouts(
    Input { name, role, direction }: Input,
    operand: &Operand<'_>,
    groups: usize,
) -> Result<()> {
    let wanted = match role {
        _ if operand.listed().is_some() => Grouping::Whole,
        Role::Tokens => Grouping::Routed(groups),
        Role::Weights(_) => Grouping::Stacked(groups),
    };
    for tensor in operand.quantized() {
        let (grouping, scaling) = (tensor.layout().grouping(), tensor.layout().scaling());
        ensure!(grouping == wanted, Shape, name, "is {grouping:?}, but must be {wanted:?}");
        let first = operand.quantized()[0].layout().scaling();
        ensure!(
            scaling == first,
            Value,
            name,
            "mixes {first:?} and {scaling:?} scales, but a list has one kind"
        );
        tensor.required(name, direction)?;
    }
    Ok(())
}

/// Checks that a checkpoint's weights are read as weights, along their rows, and that a list has one format.
pub(crate) fn stored(
    Input { name, role, direction }: Input,
    operand: &Operand<'_>,
    groups: usize,
) -> Result<()> {
    let Some(first) = operand.stored().first() else { return Ok(()) };
    ensure!(role != Role::Tokens, Value, name, "is StoredWeights, but must be tokens");
    ensure!(
        direction == Direction::Rowwise,
        Value,
        name,
        "is StoredWeights, which dgrad reads only under a 16-bit dy"
    );
    let kind = |weights: &StoredWeights<Tensor<'_>>| (weights.format(), weights.scales().shape().dtype);
    for (index, weights) in operand.stored().iter().enumerate() {
        let (own, wanted) = (kind(weights), kind(first));
        ensure!(
            own == wanted,
            Value,
            name,
            "tensor {index} has {own:?} scales, but a list has one kind: {wanted:?}"
        );
        weights.check_groups(name, if operand.listed().is_some() { 1 } else { groups })?;
    }
    Ok(())
}
