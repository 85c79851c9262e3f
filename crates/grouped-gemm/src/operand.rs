//! The forms that inputs and outputs can take, and what a kernel sees of each.

use fusewire_core::kernel::{Call, Matrix, QuantizedRecord, Side, StoredRecord, TILE, Table, TensorMap};
use fusewire_core::{
    Buffer, DType, Direction, Error, Layout, List, Quantized, Result, Rule, Scaling, Shape, Shaped,
    StoredWeights, Tensor, TensorMut,
};

use crate::plan::Obstacle;
use crate::variant::{OperandRecord, Storage};

/// An input of a [`GroupedGemm`](crate::GroupedGemm). Each form converts into it.
///
/// Tokens and their gradients are one buffer that [`Groups`](fusewire_core::Groups) split, or a list. Weights are
/// one buffer with the groups' matrices on top of each other, or a list. In FP8, one buffer has a `Routed` or
/// `Stacked` layout, and listed tensors are `Whole`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Operand<'a> {
    /// BF16 or F16.
    Tensor(Tensor<'a>),
    /// BF16 or F16 tokens that are read by index: see [`gather`](Self::gather).
    Gathered(Tensor<'a>, Buffer<'a, i32>),
    /// FP8, MXFP8 or NVFP4.
    Quantized(Quantized<Tensor<'a>>),
    /// BF16 or F16, one for each group.
    List(&'a List<Tensor<'a>>),
    /// Those, one for each group.
    QuantizedList(&'a List<Quantized<Tensor<'a>>>),
    /// Quantized weights as a checkpoint stores them.
    Stored(StoredWeights<Tensor<'a>>),
    /// Quantized weights as a checkpoint stores them, one for each group.
    StoredList(&'a List<StoredWeights<Tensor<'a>>>),
}

/// An output of a [`GroupedGemm`](crate::GroupedGemm). Each form converts into it.
#[derive(Debug)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "a box would allocate on the warm path")]
pub enum Output<'a, 'list> {
    /// One buffer for all groups.
    Tensor(TensorMut<'a>),
    /// One for each group.
    List(&'a mut List<TensorMut<'list>>),
    /// FP8, for a product of FP8 inputs with a [`swiglu`](crate::GroupedGemm::swiglu): E4M3 in 1x128 blocks and `Routed`
    /// groups. These are the bytes of the BF16 output after a cast with power-of-two scales that propagates infinity,
    /// but the scales' padding is not written. The forward pass writes only rowwise codes.
    ///
    /// Only the Hopper kernel's epilogue can do this, so ask [`Plan::can_quantize`](crate::Plan::can_quantize) first.
    Quantized(Quantized<TensorMut<'a>>),
}

impl<'a> From<Quantized<TensorMut<'a>>> for Output<'a, '_> {
    fn from(codes: Quantized<TensorMut<'a>>) -> Self {
        Self::Quantized(codes)
    }
}

impl<'a> From<Tensor<'a>> for Operand<'a> {
    fn from(tensor: Tensor<'a>) -> Self {
        Self::Tensor(tensor)
    }
}

impl<'a> From<Quantized<Tensor<'a>>> for Operand<'a> {
    fn from(tensor: Quantized<Tensor<'a>>) -> Self {
        Self::Quantized(tensor)
    }
}

impl<'a> From<&'a List<Tensor<'a>>> for Operand<'a> {
    fn from(list: &'a List<Tensor<'a>>) -> Self {
        Self::List(list)
    }
}

impl<'a> From<&'a List<Quantized<Tensor<'a>>>> for Operand<'a> {
    fn from(list: &'a List<Quantized<Tensor<'a>>>) -> Self {
        Self::QuantizedList(list)
    }
}

impl<'a> From<StoredWeights<Tensor<'a>>> for Operand<'a> {
    fn from(weights: StoredWeights<Tensor<'a>>) -> Self {
        Self::Stored(weights)
    }
}

impl<'a> From<&'a List<StoredWeights<Tensor<'a>>>> for Operand<'a> {
    fn from(list: &'a List<StoredWeights<Tensor<'a>>>) -> Self {
        Self::StoredList(list)
    }
}

impl<'a> From<TensorMut<'a>> for Output<'a, '_> {
    fn from(tensor: TensorMut<'a>) -> Self {
        Self::Tensor(tensor)
    }
}

impl<'a, 'list> From<&'a mut List<TensorMut<'list>>> for Output<'a, 'list> {
    fn from(list: &'a mut List<TensorMut<'list>>) -> Self {
        Self::List(list)
    }
}

/// The shapes of an input or output, whatever its form.
pub(crate) trait Described {
    /// Its tensors, if it is a list.
    fn listed(&self) -> Option<usize>;

    /// The shape of a listed tensor, or of the one buffer.
    fn shape(&self, index: usize) -> Shape;
}

impl Described for Operand<'_> {
    fn listed(&self) -> Option<usize> {
        match self {
            Self::List(list) => Some(list.items().len()),
            Self::QuantizedList(list) => Some(list.items().len()),
            Self::StoredList(list) => Some(list.items().len()),
            Self::Tensor(_) | Self::Gathered(..) | Self::Quantized(_) | Self::Stored(_) => None,
        }
    }

    fn shape(&self, index: usize) -> Shape {
        match self {
            Self::Tensor(tensor) => tensor.shape(),
            Self::Gathered(source, rows) => Shape { rows: rows.len(), ..source.shape() },
            Self::Quantized(tensor) => tensor.layout().shape(),
            Self::List(list) => list.items()[index].shape(),
            Self::QuantizedList(list) => list.items()[index].layout().shape(),
            Self::Stored(weights) => weights.shape(),
            Self::StoredList(list) => list.items()[index].shape(),
        }
    }
}

impl Described for Output<'_, '_> {
    fn listed(&self) -> Option<usize> {
        match self {
            Self::Tensor(_) | Self::Quantized(_) => None,
            Self::List(list) => Some(list.items().len()),
        }
    }

    fn shape(&self, index: usize) -> Shape {
        match self {
            Self::Tensor(tensor) => tensor.shape(),
            Self::List(list) => list.items()[index].shape(),
            Self::Quantized(codes) => crate::codes::source_of(codes),
        }
    }
}

/// One buffer that exists only inside a kernel, or as a part of another.
impl Described for Shape {
    fn listed(&self) -> Option<usize> {
        None
    }

    fn shape(&self, _: usize) -> Shape {
        *self
    }
}

/// What an input or output is to the layer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Tokens,
    /// The weights of this many groups, or their gradients.
    Weights(usize),
}

/// What an input is to its pass.
#[derive(Clone, Copy)]
pub(crate) struct Input {
    pub name: &'static str,
    pub role: Role,
    /// The part that is read if it is quantized.
    pub direction: Direction,
}

/// An input or output that is bound to a call.
#[derive(Clone, Copy)]
pub(crate) struct Bound {
    pub record: OperandRecord,
    pub storage: Storage,
    /// What keeps the Hopper kernel from moving it in chunks of 16 bytes, given its name.
    flaw: Option<fn(&'static str) -> Obstacle>,
    /// The largest power of two up to 32 that divides the columns of all its matrices.
    cols_divisor: usize,
}

impl<'a> Operand<'a> {
    /// The tokens whose row `m` is row `rows[m]` of `source`, with no copy. An index that is out of range gives a row
    /// of zeros and raises the groups' flag. In FP8, the cast does the gathering.
    pub fn gather(source: Tensor<'a>, rows: impl Into<Buffer<'a, i32>>) -> Self {
        Self::Gathered(source, rows.into())
    }

    pub(crate) fn is_gathered(&self) -> bool {
        matches!(self, Self::Gathered(..))
    }

    /// Its quantized tensors.
    pub(crate) fn quantized(&self) -> &[Quantized<Tensor<'a>>] {
        match self {
            Self::Quantized(tensor) => std::slice::from_ref(tensor),
            Self::QuantizedList(list) => list.items(),
            _ => &[],
        }
    }

    /// Its weights from a checkpoint.
    pub(crate) fn stored(&self) -> &[StoredWeights<Tensor<'a>>] {
        match self {
            Self::Stored(weights) => std::slice::from_ref(weights),
            Self::StoredList(list) => list.items(),
            _ => &[],
        }
    }

    pub(crate) fn is_quantized(&self) -> bool {
        !self.quantized().is_empty() || !self.stored().is_empty()
    }

    /// Whether the lines of one tile can differ in their scales.
    pub(crate) fn has_line_scales(&self, groups: usize) -> bool {
        let groups = if self.listed().is_some() { 1 } else { groups };
        self.layout().is_some_and(|layout| layout.scaling() == Scaling::Block1x128)
            || self.stored().iter().any(|weights| !weights.shares_scales(groups, TILE))
    }

    pub(crate) fn layout(&self) -> Option<Layout> {
        self.quantized().first().map(Quantized::layout)
    }

    pub(crate) fn bind(self, call: &mut Call<'a>, input: Input) -> Result<Bound> {
        let Input { name: argument, role, direction } = input;
        let mut bound = match self {
            Self::Tensor(tensor) => Bound::buffer(call.read(argument, tensor)?, role),
            Self::Gathered(source, rows) => {
                Bound::gathered(call.read(argument, source)?, call.read_buffer(argument, rows, 0)?)
            }
            Self::List(list) => Bound::list(&call.read_list(argument, list)?, |matrix| matrix),
            Self::Quantized(tensor) => {
                let side = call.read_side(argument, &tensor, direction)?;
                let mut bound = match direction {
                    Direction::Rowwise => Bound::buffer(side.data, role),
                    Direction::Columnwise => Bound::columnwise(side.data, role, tensor.layout()),
                };
                bound.record.side = Side { data: bound.record.side.data, ..side };
                bound
            }
            Self::QuantizedList(list) => {
                let (table, side) = (call.read_list(argument, list)?, direction as usize);
                let record = OperandRecord {
                    list: table.address + (side * size_of::<Side>()) as u64,
                    maps: table.maps + (side * size_of::<TensorMap>()) as u64,
                    list_stride: size_of::<QuantizedRecord>() as u32,
                    maps_stride: 2,
                    ..OperandRecord::default()
                };
                Bound::listed(record, table.records.iter().map(|record| &record.sides[side].data))
            }
            Self::Stored(weights) => {
                let groups = if let Role::Weights(groups) = role { groups } else { 1 };
                let StoredRecord { codes, scales } = call.read_stored(argument, &weights, groups)?;
                let mut bound = Bound::buffer(codes, role);
                bound.record.stored = scales;
                bound
            }
            Self::StoredList(list) => Bound::list(&call.read_list(argument, list)?, |record| &record.codes),
        };
        bound.record.scaling = self.layout().map_or(0, |layout| layout.scaling() as u32);
        bound.record.axis = direction as u32;
        Ok(bound)
    }
}

impl<'a> Output<'a, '_> {
    pub(crate) fn as_tensor(&mut self) -> Option<&mut TensorMut<'a>> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    pub(crate) fn bind(self, call: &mut Call<'a>, argument: &'static str, role: Role) -> Result<Bound> {
        match self {
            Self::Tensor(tensor) => Ok(Bound::buffer(call.write(argument, tensor)?, role)),
            Self::List(list) => Ok(Bound::list(&call.write_list(argument, list)?, |matrix| matrix)),
            Self::Quantized(_) => {
                Err(Error::invalid(argument, Rule::DType, "is FP8, but only a swiglu's can be".into()))
            }
        }
    }
}

impl Bound {
    fn new(storage: Storage, data: Matrix, slab: u64) -> Self {
        let record =
            OperandRecord { side: Side { data, ..Side::default() }, slab, ..OperandRecord::default() };
        let flaw: Option<fn(_) -> _> = match TensorMap::can_describe(&data) && slab < 1 << 40 {
            true => None,
            false if data.rows == 0 || data.cols == 0 => Some(Obstacle::Empty),
            false => Some(Obstacle::Unaligned),
        };
        // Padded rows end in zeros.
        let cols = if storage == Storage::Padded { 0 } else { data.cols };
        Self { record, storage, flaw, cols_divisor: divisor_of(cols) }
    }

    /// Whether every row of every group starts at a multiple of 16 bytes.
    pub fn is_aligned(&self) -> bool {
        self.flaw.is_none()
    }

    /// Whether every row is whole, aligned chunks of 16 bytes.
    pub fn has_whole_chunks(&self, dtype: DType) -> bool {
        self.is_aligned() && dtype.bytes(self.cols_divisor).is_multiple_of(16)
    }

    pub fn obstacle(&self, name: &'static str) -> Option<Obstacle> {
        self.flaw.map(|flaw| flaw(name))
    }

    /// One buffer whose groups are ranges of rows.
    pub fn buffer(data: Matrix, role: Role) -> Self {
        let Role::Weights(groups) = role else { return Self::new(Storage::Packed, data, 0) };
        let rows = data.rows / groups as u32;
        Self::new(Storage::Stacked, Matrix { rows, ..data }, u64::from(rows) * data.pitch)
    }

    /// The Hopper kernel copies whole chunks of 16 bytes, and takes the pitch in 32 bits.
    pub fn gathered(source: Matrix, indices: u64) -> Self {
        let packed @ Self { record, flaw, .. } = Self::new(Storage::Gathered, source, 0);
        let whole_chunks = source.cols.is_multiple_of(8) && source.pitch < 1 << 32;
        Self {
            record: OperandRecord { list: indices, ..record },
            flaw: flaw.or((!whole_chunks).then_some(Obstacle::PartialGather)),
            ..packed
        }
    }

    /// Columnwise codes, whose groups are padded ranges of columns, or in MXFP8 of rows.
    fn columnwise(data: Matrix, role: Role, layout: Layout) -> Self {
        let Role::Weights(groups) = role else { return Self::new(Storage::Padded, data, 0) };
        let Shape { dtype, rows, .. } = layout.shape();
        let (own, padded) = ((rows / groups) as u32, (rows / groups).next_multiple_of(TILE));
        match layout.scaling().is_mxfp8() {
            true => Self::new(Storage::Stacked, Matrix { rows: own, ..data }, padded as u64 * data.pitch),
            false => Self::new(Storage::Stacked, Matrix { cols: own, ..data }, dtype.bytes(padded) as u64),
        }
    }

    /// Tokens that are laid out like that part of their codes.
    pub fn tokens(values: Matrix, direction: Direction) -> Self {
        Self::new(if direction == Direction::Rowwise { Storage::Packed } else { Storage::Padded }, values, 0)
    }

    /// Records that start with their one matrix.
    fn list<R>(table: &Table<'_, R>, matrix: fn(&R) -> &Matrix) -> Self {
        let list_stride = size_of::<R>() as u32;
        let record = OperandRecord {
            list: table.address,
            maps: table.maps,
            list_stride,
            maps_stride: 1,
            ..OperandRecord::default()
        };
        Self::listed(record, table.records.iter().map(matrix))
    }

    fn listed<'m>(record: OperandRecord, matrices: impl Iterator<Item = &'m Matrix>) -> Self {
        let mut bound = Self { record, storage: Storage::Listed, flaw: None, cols_divisor: divisor_of(0) };
        for matrix in matrices.filter(|matrix| matrix.rows > 0 && matrix.cols > 0) {
            bound.cols_divisor = bound.cols_divisor.min(divisor_of(matrix.cols));
            if !TensorMap::can_describe(matrix) {
                bound.flaw = Some(Obstacle::Unaligned);
            }
        }
        bound
    }

    /// Its TMA descriptor. With `k_over_rows`, a packed buffer gets the form that `leading_zeros` in
    /// `hopper/tile.cuh` needs.
    pub fn map(&self, dtype: DType, groups: u32, k_over_rows: bool, box_rows: usize) -> Result<TensorMap> {
        let data = &self.record.side.data;
        match self.storage {
            Storage::Listed | Storage::Gathered => Ok(bytemuck::Zeroable::zeroed()),
            Storage::Stacked => TensorMap::stack(data, dtype, groups, self.record.slab),
            Storage::Packed if k_over_rows => TensorMap::stack(data, dtype, data.rows, data.pitch),
            Storage::Packed | Storage::Padded => {
                TensorMap::with_box_rows(data, dtype, 1, data.pitch, box_rows)
            }
        }
    }
}

fn divisor_of(cols: u32) -> usize {
    1 << cols.trailing_zeros().min(5)
}
