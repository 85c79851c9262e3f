//! A step through any experts, with the options that only some layers read.

use fusewire_moe::*;
use fusewire_testkit::*;

use crate::problem::Problem;

impl Problem {
    /// The results of a step through `experts`, on guarded buffers. A frozen layer leaves the last two poison.
    pub fn through(
        &self,
        experts: Experts<'_>,
        Options { frozen, rht, state }: Options,
    ) -> Result<[HostTensor; 5]> {
        let (stream, Self { ids, gates, x, dy, up, down, .. }) = (gpu(), self);
        let mut routing = Routing::new(&stream, x.shape().rows, self.top_k, self.experts)?;
        routing.update(&stream, &stream.clone_htod(ids)?, &stream.clone_htod(gates)?)?;
        let state = state.map(|state| stream.clone_htod(&state)).transpose()?;
        let layer = Layer::with_experts(&routing, experts)?.frozen(frozen).rht(rht);
        let layer = state.iter().fold(layer, Layer::stochastic);

        let output = |like: &HostTensor| {
            Guarded::poisoned(&stream, Shape { dtype: x.shape().dtype, ..like.shape() }, Placement::Dense)
        };
        let dgates = Guarded::floats(&stream, &vec![f32::NAN; ids.len()]);
        let mut outputs = [output(x), output(x), dgates, output(up), output(down)];
        let [y, dx, dgates, dup, ddown] = &mut outputs;
        let [x, dy] = [x, dy].map(|tokens| Guarded::new(&stream, tokens, Placement::Dense));
        let mut bytes = [layer.saved_len(), layer.workspace_len(), layer.workspace_len()]
            .map(|len| Guarded::bytes(&stream, len));
        let [saved, first, second] = &mut bytes;
        layer.forward(&stream, x.view(), y.view_mut(), &mut saved.bytes_mut(), &mut first.bytes_mut())?;

        let dgates = TensorMut::from_buffer::<f32>(
            dgates.into(),
            Shape::new(DType::F32, routing.tokens(), self.top_k),
            self.top_k,
        )?;
        let gradients = Gradients::none().dx(dx.view_mut()).dgates(dgates);
        let gradients =
            if frozen { gradients } else { gradients.dup(dup.view_mut()).ddown(ddown.view_mut()) };
        layer.backward(
            &stream,
            x.view(),
            dy.view(),
            gradients,
            &saved.bytes_view(),
            &mut second.bytes_mut(),
        )?;
        bytes.iter().for_each(|bytes| drop(bytes.download()));
        Ok(outputs.each_ref().map(Guarded::download))
    }
}

/// Those of [`Layer`] with the same names.
#[derive(Clone, Copy)]
pub struct Options {
    pub frozen: bool,
    pub rht: Option<u16>,
    pub state: Option<[u64; 4]>,
}

impl Options {
    pub const TRAINED: Self =
        Self { frozen: false, rht: Some(fusewire_hadamard::DEFAULT_SIGNS), state: None };
}
