//! Streams that are dropped with work still queued. A failure here is a hang, so these have a process to themselves.

mod gpu {
    use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

    use fusewire_grouped_gemm::cudarc::driver::CudaStream;
    use fusewire_grouped_gemm::{
        DType, DeviceTensor, GroupedGemm, Groups, HostTensor, Result, Shape, Shaped, View, ViewMut,
    };
    use fusewire_testkit::{capture, device_normal, gpu, poison, tracked_gpu};

    const STREAMS: usize = 10_000;
    const LAUNCHES: usize = 50;

    type Launch = dyn Fn(&CudaStream, &mut DeviceTensor) -> Result<()>;

    /// One operation with its buffers, which outlive every stream but `home`.
    struct Operation {
        home: Arc<CudaStream>,
        launch: Box<Launch>,
        out: DeviceTensor,
        wanted: HostTensor,
        /// Waiting for the whole context would break a capture in another test.
        _turn: MutexGuard<'static, ()>,
    }

    impl Operation {
        fn padding(home: fn() -> Arc<CudaStream>) -> Result<Self> {
            let (turn, home) = (take_turn(), home());
            let x = device_normal(&home, 1000, 2048)?;
            Self::new(turn, home, Shape::new(DType::BF16, 1024, 2048), move |stream, out| {
                fusewire_padding::pad(stream, x.view(), out.view_mut())
            })
        }

        fn gemm(home: fn() -> Arc<CudaStream>) -> Result<Self> {
            let (turn, home) = (take_turn(), home());
            let groups = Groups::from_sizes(&home, &[130, 0, 65])?;
            let (x, weights) = (device_normal(&home, 195, 128)?, device_normal(&home, 3 * 256, 128)?);
            Self::new(turn, home, Shape::new(DType::BF16, 195, 256), move |stream, out| {
                GroupedGemm::forward(x.view(), weights.view()).groups(&groups).run(stream, out.view_mut())
            })
        }

        fn new(
            _turn: MutexGuard<'static, ()>,
            home: Arc<CudaStream>,
            shape: Shape,
            launch: impl Fn(&CudaStream, &mut DeviceTensor) -> Result<()> + 'static,
        ) -> Result<Self> {
            let mut out = DeviceTensor::zeros(&home, shape)?;
            launch(&home, &mut out)?;
            let wanted = out.download(&home)?;
            out = DeviceTensor::upload(&home, &poison(wanted.shape()))?;
            home.synchronize()?;
            Ok(Self { home, launch: Box::new(launch), out, wanted, _turn })
        }

        /// Every launch writes the same bytes, so streams need no order among them.
        fn queue(&mut self, stream: &CudaStream) -> Result<()> {
            (0..LAUNCHES).try_for_each(|_| (self.launch)(stream, &mut self.out))
        }

        /// Gives `work` one new stream after another, and waits only at the end.
        fn on_new_streams(
            mut self,
            streams: usize,
            work: impl Fn(&mut Self, &Arc<CudaStream>) -> Result<()>,
        ) -> Result<()> {
            let context = self.home.context().clone();
            (0..streams).try_for_each(|_| work(&mut self, &context.new_stream()?))?;
            context.synchronize()?;
            assert!(self.out.download(&self.home)? == self.wanted);
            Ok(())
        }
    }

    fn take_turn() -> MutexGuard<'static, ()> {
        static TURN: Mutex<()> = Mutex::new(());
        TURN.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn padding_with_tracking_off() -> Result<()> {
        Operation::padding(gpu)?.on_new_streams(STREAMS, |operation, stream| operation.queue(stream))
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn padding_with_tracking_on() -> Result<()> {
        Operation::padding(tracked_gpu)?.on_new_streams(STREAMS, |operation, stream| operation.queue(stream))
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gemm_with_tracking_off() -> Result<()> {
        Operation::gemm(gpu)?.on_new_streams(STREAMS, |operation, stream| operation.queue(stream))
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gemm_with_tracking_on() -> Result<()> {
        Operation::gemm(tracked_gpu)?.on_new_streams(STREAMS, |operation, stream| operation.queue(stream))
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn graphs_keep_dependent_launches_and_may_be_dropped_with_their_streams() -> Result<()> {
        Operation::padding(gpu)?.on_new_streams(STREAMS / 10, |operation, stream| {
            Ok(capture(stream, || operation.queue(stream))?.launch()?)
        })
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_default_stream_keeps_dependent_launches_among_dropped_streams() -> Result<()> {
        Operation::padding(gpu)?.on_new_streams(STREAMS / 10, |operation, stream| {
            operation.queue(&stream.context().default_stream())?;
            operation.queue(stream)
        })
    }
}
