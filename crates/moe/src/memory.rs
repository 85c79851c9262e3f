//! Where a layer's tensors lie in the two buffers that the caller gives it, and each pass's views of them.

use fusewire_core::kernel::Call;
use fusewire_core::{
    Buffer, BufferMut, DType, Direction, Grouping, Layout, Part, Quantized, Result, Scaling, Shape, Shaped,
    Tensor, TensorMut,
};
use fusewire_grouped_gemm::{Operand, Swiglu};

use crate::arena::{Arena, Bound, Home, Place};

/// What the tensors' sizes depend on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extents {
    pub rows: usize,
    pub experts: usize,
    pub hidden: usize,
    pub inner: usize,
    /// Of everything that is not FP8.
    pub dtype: DType,
    pub fp8: bool,
}

/// The FP8 form of some routed rows, if the layer has one.
pub(crate) type Codes<'a> = Option<Quantized<TensorMut<'a>>>;

/// What the forward pass writes: as places, or as views of them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Forward<T, C = Quantized<T>> {
    pub x_codes: Option<C>,
    /// What enters the SwiGLU, and what leaves it.
    pub product: T,
    pub units: T,
    pub unit_codes: Option<C>,
    pub y_rows: T,
}

/// What the backward pass writes, likewise. It all lies in the workspace.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backward<T, C = Quantized<T>> {
    pub dy_codes: Option<C>,
    pub dproduct: T,
    pub dproduct_codes: Option<C>,
    pub dgate_parts: T,
    pub dx_rows: T,
}

/// What the backward pass reads of the forward pass. Codes are columnwise only, which is what wgrad reads.
pub(crate) struct Saved<'a> {
    pub x_codes: Option<Operand<'a>>,
    pub product: Tensor<'a>,
    pub units: Operand<'a>,
}

/// The places of a quantized tensor's data and scales.
#[derive(Clone, Copy, Debug)]
struct CodePlaces {
    layout: Layout,
    rowwise: [Place; 2],
    columnwise: [Place; 2],
}

/// The place of every tensor. Those of one pass do not overlap, and the two passes overlay the workspace.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory {
    forward: Forward<Place, CodePlaces>,
    backward: Backward<Place, CodePlaces>,
    pub saved_len: usize,
    pub workspace_len: usize,
}

impl Memory {
    pub fn new(extents: &Extents) -> Result<Self> {
        let (mut saved, workspace) = (Arena::new(Home::Saved), Arena::new(Home::Workspace));
        let [mut of_forward, mut of_backward] = [workspace; 2];
        let forward = extents.place_forward(&mut saved, &mut of_forward)?;
        let backward = extents.place_backward(&mut of_backward)?;
        let workspace_len = of_forward.end().max(of_backward.end());
        Ok(Self { forward, backward, saved_len: saved.end(), workspace_len })
    }

    /// Binds the buffers for the forward pass. The views may be used while `call` lasts.
    pub fn forward<'a>(
        &self,
        call: &mut Call<'a>,
        saved: BufferMut<'a, u8>,
        workspace: BufferMut<'a, u8>,
    ) -> Result<Forward<TensorMut<'a>>> {
        let saved = call.write_buffer("saved", saved, self.saved_len)?;
        let bound = Bound::new(saved, call.write_buffer("workspace", workspace, self.workspace_len)?)?;
        // SAFETY: both buffers are bound for writing and hold every place. The forward pass's places are disjoint,
        // and each gets one view.
        let write = |place| unsafe { bound.write(place) };
        let Forward { x_codes, product, units, unit_codes, y_rows } = self.forward;
        Ok(Forward {
            x_codes: x_codes.map(|codes| codes.view(Direction::BOTH, write)).transpose()?,
            product: write(product)?,
            units: write(units)?,
            unit_codes: unit_codes.map(|codes| codes.view(Direction::BOTH, write)).transpose()?,
            y_rows: write(y_rows)?,
        })
    }

    /// Binds the buffers for the backward pass, likewise.
    pub fn backward<'a>(
        &self,
        call: &mut Call<'a>,
        saved: Buffer<'a, u8>,
        workspace: BufferMut<'a, u8>,
    ) -> Result<(Saved<'a>, Backward<TensorMut<'a>>)> {
        let saved = call.read_buffer("saved", saved, self.saved_len)?;
        let bound = Bound::new(saved, call.write_buffer("workspace", workspace, self.workspace_len)?)?;

        // SAFETY: the places that are read lie in `saved`, which is bound and holds them, and which nothing writes.
        let read = |place| unsafe { bound.read(place) };
        let columns = |codes: CodePlaces| codes.view(&[Direction::Columnwise], read).map(Operand::from);
        let Forward { x_codes, product, units, unit_codes, .. } = self.forward;
        let saved = Saved {
            x_codes: x_codes.map(columns).transpose()?,
            product: read(product)?,
            units: unit_codes.map_or_else(|| read(units).map(Operand::from), columns)?,
        };

        // SAFETY: the backward pass's places lie in the workspace, which is bound for writing and holds them. They are
        // disjoint, and each gets one view.
        let write = |place| unsafe { bound.write(place) };
        let Backward { dy_codes, dproduct, dproduct_codes, dgate_parts, dx_rows } = self.backward;
        let written = Backward {
            dy_codes: dy_codes.map(|codes| codes.view(Direction::BOTH, write)).transpose()?,
            dproduct: write(dproduct)?,
            dproduct_codes: dproduct_codes.map(|codes| codes.view(Direction::BOTH, write)).transpose()?,
            dgate_parts: write(dgate_parts)?,
            dx_rows: write(dx_rows)?,
        };
        Ok((saved, written))
    }
}

impl Extents {
    fn place_forward(&self, saved: &mut Arena, workspace: &mut Arena) -> Result<Forward<Place, CodePlaces>> {
        let mut codes = |cols| {
            self.place_codes(cols, |direction, shape| match direction {
                Direction::Rowwise => workspace.take(shape),
                Direction::Columnwise => saved.take(shape),
            })
        };
        Ok(Forward {
            x_codes: codes(self.hidden)?,
            unit_codes: codes(self.inner)?,
            product: saved.take(self.shape(2 * self.inner)),
            units: if self.fp8 { &mut *workspace } else { saved }.take(self.shape(self.inner)),
            y_rows: workspace.take(self.shape(self.hidden)),
        })
    }

    fn place_backward(&self, workspace: &mut Arena) -> Result<Backward<Place, CodePlaces>> {
        Ok(Backward {
            dy_codes: self.place_codes(self.hidden, |_, shape| workspace.take(shape))?,
            dproduct: workspace.take(self.shape(2 * self.inner)),
            dproduct_codes: self.place_codes(2 * self.inner, |_, shape| workspace.take(shape))?,
            dgate_parts: workspace.take(Shape::new(
                DType::F32,
                self.rows,
                self.inner.div_ceil(Swiglu::BLOCK),
            )),
            dx_rows: workspace.take(self.shape(self.hidden)),
        })
    }

    fn place_codes(
        &self,
        cols: usize,
        mut take: impl FnMut(Direction, Shape) -> Place,
    ) -> Result<Option<CodePlaces>> {
        if !self.fp8 {
            return Ok(None);
        }
        let shape = Shape::new(DType::E4M3, self.rows, cols);
        let layout = Layout::grouped(shape, Scaling::Block1x128, Grouping::Routed(self.experts))?;
        let [rowwise, columnwise] = [Direction::Rowwise, Direction::Columnwise].map(|direction| {
            [layout.data_shape(direction), layout.scale_shape(direction)].map(|shape| take(direction, shape))
        });
        Ok(Some(CodePlaces { layout, rowwise, columnwise }))
    }

    fn shape(&self, cols: usize) -> Shape {
        Shape::new(self.dtype, self.rows, cols)
    }
}

impl CodePlaces {
    fn view<T: Shaped>(
        self,
        directions: &[Direction],
        view: impl Fn(Place) -> Result<T>,
    ) -> Result<Quantized<T>> {
        directions.iter().try_fold(Quantized::new(self.layout), |codes, &direction| {
            let [data, scales] = match direction {
                Direction::Rowwise => self.rowwise,
                Direction::Columnwise => self.columnwise,
            };
            codes.with(direction, Part::new(view(data)?).with_scale_inv(view(scales)?))
        })
    }
}

#[cfg(test)]
mod tests {
    use fusewire_testkit::seeded;
    use proptest::prelude::*;

    use super::*;

    fn places<const N: usize>(tensors: [Place; N], codes: [Option<CodePlaces>; 2]) -> Vec<Place> {
        let codes = codes.into_iter().flatten().flat_map(|codes| [codes.rowwise, codes.columnwise]).flatten();
        tensors.into_iter().chain(codes).collect()
    }

    proptest! {
        #![proptest_config(seeded())]

        /// What the views' safety rests on.
        #[test]
        fn the_places_of_a_pass_are_disjoint_and_in_their_buffers(
            rows in 0..999usize, experts in 1..9usize, hidden in 0..300usize, inner in 0..300usize, fp8: bool,
        ) {
            let memory = Memory::new(&Extents { rows, experts, hidden, inner, dtype: DType::BF16, fp8 }).unwrap();
            let Forward { x_codes, product, units, unit_codes, y_rows } = memory.forward;
            let Backward { dy_codes, dproduct, dproduct_codes, dgate_parts, dx_rows } = memory.backward;
            let forward = places([product, units, y_rows], [x_codes, unit_codes]);
            let backward = places([dproduct, dgate_parts, dx_rows], [dy_codes, dproduct_codes]);
            let codes = [x_codes, unit_codes].into_iter().flatten().flat_map(|codes| codes.columnwise);
            let mut saved = codes.chain([product]).chain((!fp8).then_some(units));
            prop_assert!(saved.all(|place| place.home == Home::Saved));
            prop_assert!(backward.iter().all(|place| place.home == Home::Workspace));

            for pass in [forward, backward] {
                for (home, len) in [(Home::Saved, memory.saved_len), (Home::Workspace, memory.workspace_len)] {
                    let mut spans: Vec<_> = pass.iter().filter(|place| place.home == home).map(Place::bytes).collect();
                    spans.sort_by_key(|span| (span.start, span.end));
                    prop_assert!(spans.windows(2).all(|pair| pair[0].end <= pair[1].start));
                    prop_assert!(spans.iter().all(|span| span.end <= len));
                }
            }
        }
    }
}
