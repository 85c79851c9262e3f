//! Bad input is refused before any launch, in words that name the argument and both shapes.

mod gpu {
    use std::fmt::Debug;
    use std::sync::Arc;

    use fusewire_moe::cudarc::driver::CudaStream;
    use fusewire_moe::*;
    use fusewire_testkit::compare::assert_refused;
    use fusewire_testkit::*;

    const TOKENS: usize = 4;
    const HIDDEN: usize = 16;
    const INNER: usize = 32;

    /// Two experts, which every token chooses.
    struct Setup {
        stream: Arc<CudaStream>,
        routing: Routing,
    }

    impl Setup {
        fn new() -> Self {
            let stream = gpu();
            Self { routing: Routing::new(&stream, TOKENS, 2, 2).unwrap(), stream }
        }

        fn tensor(&self, dtype: DType, rows: usize, cols: usize) -> DeviceTensor {
            DeviceTensor::zeros(&self.stream, Shape::new(dtype, rows, cols)).unwrap()
        }

        fn bf16(&self, rows: usize, cols: usize) -> DeviceTensor {
            self.tensor(DType::BF16, rows, cols)
        }

        fn weights(&self) -> [DeviceTensor; 2] {
            [self.bf16(2 * 2 * INNER, HIDDEN), self.bf16(2 * HIDDEN, INNER)]
        }

        fn codes(&self, stack: &DeviceTensor, directions: &[Direction]) -> Quantized<DeviceTensor> {
            Quantized::zeros(&self.stream, weights_layout(stack.shape(), 2).unwrap(), directions).unwrap()
        }
    }

    /// Holds that `call` launches nothing, and gives `message`.
    #[track_caller]
    fn refuses<T: Debug>(
        stream: &Arc<CudaStream>,
        call: impl FnOnce() -> Result<T>,
        rule: Rule,
        message: &str,
    ) {
        let mut result = None;
        let graph = capture(stream, || Ok(_ = result.insert(call()))).unwrap();
        let error = result.unwrap().unwrap_err();
        assert_eq!((error.to_string().as_str(), kernels_in(&graph).unwrap()), (message, 0));
        assert_refused(Err::<(), _>(error), message.split(' ').next().unwrap(), rule);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn of_the_routing() {
        let (setup, Setup { stream, mut routing }) = (Setup::new(), Setup::new());
        assert_refused(Routing::new(&stream, usize::MAX, 2, 2), "tokens", Rule::Limit);
        assert_refused(Routing::new(&stream, 4, 2, 0), "experts", Rule::Value);
        let (ids, floats) = (stream.alloc_zeros::<i32>(8).unwrap(), stream.alloc_zeros::<f32>(9).unwrap());
        let (gates, turned, x, mut rows) =
            (setup.bf16(4, 2), setup.bf16(2, 4), setup.bf16(4, 16), setup.bf16(7, 16));

        let message = "ids has 7 elements, but 4 tokens with 2 choices have 8";
        refuses(
            &stream,
            || routing.update_from(&stream, &ids.slice(1..), gates.view()),
            Rule::Shape,
            message,
        );
        let message = "gates has 9 elements, but 4 tokens with 2 choices have 8";
        refuses(&stream, || routing.update(&stream, &ids, &floats), Rule::Shape, message);
        let message = "gates is BF16 [2, 4], but must be BF16 [4, 2]: the routing's tokens by their choices";
        refuses(&stream, || routing.update_from(&stream, &ids, turned.view()), Rule::Shape, message);
        let message =
            "out is BF16 [7, 16], but must be BF16 [8, 16]: like x, with a row for each choice of each token";
        refuses(&stream, || dispatch(&stream, x.view(), &routing, rows.view_mut()), Rule::Shape, message);
        let message =
            "y is BF16 [4, 16], but must be BF16 [8, 16]: a row for each of the 2 choices of 4 tokens";
        refuses(
            &stream,
            || Combine::new(x.view(), &routing).run(&stream, rows.view_mut()),
            Rule::Shape,
            message,
        );
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn of_the_weights() {
        let setup @ Setup { stream, routing } = &Setup::new();
        let ([up, down], short) = (setup.weights(), setup.bf16(HIDDEN, INNER));
        let message = "up is BF16 [128, 16], but must be BF16 [64, 16]: for each of 2 experts, two rows for each \
                       column of down, which is BF16 [128, 16]";
        refuses(stream, || Layer::new(routing, up.view(), up.view()), Rule::Shape, message);
        let message = "down is BF16 [16, 32], but must be BF16 [32, 32]: for each of 2 experts, a row for each \
                       column of up, which is BF16 [128, 16]";
        refuses(stream, || Layer::new(routing, up.view(), short.view()), Rule::Shape, message);

        let up_codes = setup.codes(&up, Direction::BOTH);
        let [f16, bare_codes] = [DType::F16, DType::E4M3].map(|dtype| setup.tensor(dtype, 2 * HIDDEN, INNER));
        assert_refused(Layer::new(routing, up.view(), f16.view()), "down", Rule::DType);
        assert_refused(Layer::new(routing, up_codes.view(), bare_codes.view()), "down", Rule::DType);
        let per_tensor =
            Layout::grouped(bare_codes.shape(), Scaling::PerTensor, Grouping::Stacked(2)).unwrap();
        let mut per_tensor = Quantized::zeros(stream, per_tensor, Direction::BOTH).unwrap();
        assert_refused(quantize_weights(stream, down.view(), per_tensor.view_mut()), "out", Rule::Value);
        let message = "down is E4M3 [32, 32] with PerTensor scales, in a stack of 2, \
                       but must be E4M3 [32, 32] with Block128x128 scales, in a stack of 2";
        refuses(stream, || Layer::new(routing, up_codes.view(), per_tensor.view()), Rule::Value, message);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn of_lists() {
        let setup @ Setup { stream, routing } = &Setup::new();
        let ([up, _], right, wrong) = (setup.weights(), setup.bf16(HIDDEN, INNER), setup.bf16(HIDDEN, 8));
        for (matrices, message) in [
            (vec![&right], "down is a list of 1, but there are 2 experts"),
            (vec![&right, &wrong], "down has BF16 [16, 8] for expert 1, but BF16 [16, 32] for the first"),
        ] {
            let down = List::new(stream, matrices.into_iter().map(View::view)).unwrap();
            refuses(stream, || Layer::new(routing, up.view(), &down), Rule::Shape, message);
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn of_the_forward_pass() {
        let setup @ Setup { stream, routing } = &Setup::new();
        let ([up, down], x, mut y) =
            (setup.weights(), setup.bf16(TOKENS, HIDDEN), setup.bf16(TOKENS, HIDDEN));
        let layer = Layer::new(routing, up.view(), down.view()).unwrap();
        let (len, mut workspace) = (layer.saved_len(), layer.workspace(stream).unwrap());
        let mut saved = stream.alloc_zeros::<u8>(len + 1).unwrap();
        let mut forward = |x: &DeviceTensor, start: usize| {
            layer.forward(stream, x.view(), y.view_mut(), &mut saved.slice_mut(start..), &mut workspace)
        };

        let f16 = setup.tensor(DType::F16, TOKENS, HIDDEN);
        for (x, rule) in [(&up, Rule::Shape), (&f16, Rule::DType)] {
            let wanted = "but must be BF16 [4, 16]: the routing's tokens by the weights' hidden size";
            refuses(stream, || forward(x, 0), rule, &format!("x is {}, {wanted}", x.shape()));
        }
        let message = format!("saved has {} bytes, but the layer's saved_len is {len}", len - 15);
        refuses(stream, || forward(&x, 16), Rule::Shape, &message);
        assert_refused(forward(&x, 1), "saved", Rule::Memory);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn of_the_backward_pass() {
        let setup @ Setup { stream, routing } = &Setup::new();
        let ([up, down], [mut dup, mut ddown]) = (setup.weights(), setup.weights());
        let (up, down) = (setup.codes(&up, &[Direction::Rowwise]), setup.codes(&down, Direction::BOTH));
        let layer = Layer::new(routing, up.view(), down.view()).unwrap();
        let (saved, mut workspace) = (layer.saved(stream).unwrap(), layer.workspace(stream).unwrap());
        let (x, mut dx, mut wrong) =
            (setup.bf16(TOKENS, HIDDEN), setup.bf16(TOKENS, HIDDEN), setup.bf16(3, 5));
        let mut check = |gradients: Gradients<'_>, rule, message: &str| {
            // Each case also asks for a gradient that is right, and whose product comes first.
            let gradients = gradients.ddown(ddown.view_mut());
            refuses(
                stream,
                || layer.backward(stream, x.view(), x.view(), gradients, &saved, &mut workspace),
                rule,
                message,
            );
        };

        let message = "up has no Columnwise codes, which the backward pass reads";
        check(Gradients::none().dx(dx.view_mut()), Rule::Value, message);
        let is_wrong = |name: &str, wanted: &str| format!("{name} is BF16 [3, 5], but must be BF16 {wanted}");
        let message = is_wrong("dx", "[4, 16]: the routing's tokens by the weights' hidden size");
        check(Gradients::none().dx(wrong.view_mut()), Rule::Shape, &message);
        let message = is_wrong("dgates", "[4, 2]: the routing's tokens by their choices");
        check(Gradients::none().dgates(wrong.view_mut()), Rule::Shape, &message);
        let message = is_wrong("dproduct", "[8, 64]: the routing's choices by twice the weights' inner size");
        check(Gradients::none().dproduct(wrong.view_mut()).dup(dup.view_mut()), Rule::Shape, &message);
        let message = is_wrong("dup", "[128, 16]: like up, in the tokens' type or F32");
        check(Gradients::none().dup(wrong.view_mut()), Rule::Shape, &message);
        let is_missing = |name: &str| format!("d{name} is asked for, but the experts have no {name}");
        check(Gradients::none().dgate_proj(dup.view_mut()), Rule::Value, &is_missing("gate_proj"));
        check(Gradients::none().dup_bias(wrong.view_mut()), Rule::Value, &is_missing("up_bias"));
        check(Gradients::none().ddown_bias(wrong.view_mut()), Rule::Value, &is_missing("down_bias"));
    }
}
