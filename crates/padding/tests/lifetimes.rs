//! Buffers that are used on another stream than their own, with cudarc's event tracking on. Making such streams
//! waits for the whole context, which would break a capture, so these have a process to themselves.

mod gpu {
    use std::ffi::c_void;
    use std::sync::Arc;
    use std::time::Duration;
    use std::{ptr, thread};

    use fusewire_padding::cudarc::driver::{CudaSlice, CudaStream, DevicePtr, result};
    use fusewire_padding::{
        DType, DeviceTensor, Groups, HostTensor, List, Result, Shape, Tensor, TensorMut, ViewMut, open_gpu,
        pad, pad_list, unpad_groups, warm_up,
    };
    use fusewire_testkit::gpu;

    type Stream = Arc<CudaStream>;

    const ROWS: usize = 64;
    const COLS: usize = 256;
    const LEN: usize = ROWS * COLS;
    const SHAPE: Shape = Shape::new(DType::F32, ROWS, COLS);

    /// The stream that buffers are allocated on, and the one that uses them.
    type Streams = fn() -> Result<(Stream, Stream)>;

    /// cudarc stops ordering frees when the last stream that it made is gone.
    fn the_only_new_stream() -> Result<(Stream, Stream)> {
        let context = open_gpu(0)?;
        Ok((context.default_stream(), context.new_stream()?))
    }

    /// Two `CudaContext`s of one GPU share their memory, but not their tracking.
    fn a_new_stream_of_a_second_context() -> Result<(Stream, Stream)> {
        Ok((open_gpu(0)?.default_stream(), open_gpu(0)?.new_stream()?))
    }

    fn the_default_stream_of_a_second_context() -> Result<(Stream, Stream)> {
        Ok((open_gpu(0)?.new_stream()?, open_gpu(0)?.default_stream()))
    }

    const ACROSS_CONTEXTS: [Streams; 2] =
        [a_new_stream_of_a_second_context, the_default_stream_of_a_second_context];

    /// Holds up later work on `stream` for long enough that whatever does not wait for it gets ahead.
    fn delay(stream: &CudaStream) -> Result<()> {
        unsafe extern "C" fn sleep(_: *mut c_void) {
            thread::sleep(Duration::from_millis(40));
        }
        // SAFETY: the function reads no argument and calls nothing of CUDA's.
        Ok(unsafe { result::stream::launch_host_function(stream.cu_stream(), sleep, ptr::null_mut()) }?)
    }

    /// Runs `calls` late. Loading a kernel may wait for the GPU, so that comes first.
    fn delayed(stream: &CudaStream, mut calls: impl FnMut() -> Result<()>) -> Result<()> {
        warm_up(&mut calls)?;
        delay(stream)?;
        calls()
    }

    /// Memory that cudarc does not track, so that it adds no order to a call.
    struct Untracked(CudaSlice<f32>);

    impl Untracked {
        fn filled(value: f32) -> Result<Self> {
            let slice = gpu().clone_htod(&vec![value; LEN])?;
            slice.stream().synchronize()?;
            Ok(Self(slice))
        }

        fn view(&self) -> Result<Tensor<'_>> {
            Tensor::new(&self.0, ROWS, COLS)
        }

        fn view_mut(&mut self) -> Result<TensorMut<'_>> {
            TensorMut::new(&mut self.0, ROWS, COLS)
        }

        fn holds(&self, value: f32) -> Result<bool> {
            holds(&self.0, value)
        }
    }

    fn holds(slice: &CudaSlice<f32>, value: f32) -> Result<bool> {
        slice.context().synchronize()?;
        Ok(slice.stream().clone_dtoh(slice)?.iter().all(|&element| element == value))
    }

    /// Zeroed buffers that take the place of those that `home` has just freed, small and large.
    fn newcomers(home: &Stream) -> Result<Vec<CudaSlice<f32>>> {
        Ok([LEN, 8, 8, 8, 8].into_iter().map(|len| home.alloc_zeros(len)).collect::<Result<_, _>>()?)
    }

    /// Enqueues a late copy of ones to `out`. It returns some memory of `home` that the copy needs.
    type Copy = fn(home: &Stream, &Stream, &Untracked, out: &mut Untracked) -> Result<Box<dyn Send>>;

    const COPIES: [(&str, Copy); 3] = [
        ("a tensor", |home, stream, _, out| {
            let x = home.clone_htod(&vec![1.0f32; LEN])?;
            delayed(stream, || pad(stream, Tensor::new(&x, ROWS, COLS)?, out.view_mut()?))?;
            Ok(Box::new(x))
        }),
        ("a tensor in a list", |home, stream, _, out| {
            let (x, tables) = (home.clone_htod(&vec![1.0f32; LEN])?, out.0.stream().clone());
            let inputs = List::new(&tables, [Tensor::new(&x, ROWS, COLS)?])?;
            let mut outputs = List::new(&tables, [out.view_mut()?])?;
            tables.synchronize()?;
            delayed(stream, || pad_list(stream, &inputs, &mut outputs))?;
            // Only the tensor is to be freed.
            std::mem::forget((inputs, outputs));
            Ok(Box::new(x))
        }),
        ("groups", |home, stream, ones, out| {
            let groups = Groups::from_sizes(home, &[ROWS])?;
            delayed(stream, || unpad_groups(stream, ones.view()?, &groups, 1, out.view_mut()?))?;
            Ok(Box::new(groups))
        }),
    ];

    fn nothing_is_freed_before_its_use(streams: Streams) -> Result<()> {
        let (ones, mut early) = (Untracked::filled(1.0)?, Vec::new());
        for (argument, copy) in COPIES {
            let (mut out, (home, stream)) = (Untracked::filled(0.0)?, streams()?);
            let memory = copy(&home, &stream, &ones, &mut out)?;
            drop((stream, memory));
            let _newcomers = newcomers(&home)?;
            early.extend((!out.holds(1.0)?).then_some(argument));
        }

        let (home, stream) = streams()?;
        let mut out = home.alloc_zeros::<f32>(LEN)?;
        delayed(&stream, || pad(&stream, ones.view()?, TensorMut::new(&mut out, ROWS, COLS)?))?;
        drop((stream, out));
        early.extend((!holds(&newcomers(&home)?[0], 0.0)?).then_some("an output"));
        assert!(early.is_empty(), "freed too early: {early:?}");
        Ok(())
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn memory_outlasts_its_use_on_a_stream_that_is_dropped_first() -> Result<()> {
        nothing_is_freed_before_its_use(the_only_new_stream)
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn memory_outlasts_its_use_through_a_second_context() -> Result<()> {
        ACROSS_CONTEXTS.into_iter().try_for_each(nothing_is_freed_before_its_use)
    }

    /// cudarc remembers only the last reader.
    #[test]
    #[ignore = "needs a GPU"]
    fn memory_outlasts_the_slower_of_two_readers() -> Result<()> {
        let (mut late, mut soon) = (Untracked::filled(0.0)?, Untracked::filled(0.0)?);
        let (home, slow) = the_only_new_stream()?;
        let (fast, x) = (home.fork()?, home.clone_htod(&vec![1.0f32; LEN])?);
        delayed(&slow, || pad(&slow, Tensor::new(&x, ROWS, COLS)?, late.view_mut()?))?;
        pad(&fast, Tensor::new(&x, ROWS, COLS)?, soon.view_mut()?)?;
        drop(x);
        let _newcomers = newcomers(&home)?;
        assert!(late.holds(1.0)? && soon.holds(1.0)?);
        Ok(())
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_second_context_waits_for_a_write_and_is_waited_for() -> Result<()> {
        for streams in ACROSS_CONTEXTS {
            let (ones, mut out, (home, stream)) =
                (Untracked::filled(1.0)?, Untracked::filled(0.0)?, streams()?);
            let mut x = home.alloc_zeros::<f32>(LEN)?;
            delayed(&home, || pad(&home, ones.view()?, TensorMut::new(&mut x, ROWS, COLS)?))?;
            pad(&stream, Tensor::new(&x, ROWS, COLS)?, out.view_mut()?)?;
            assert!(out.holds(1.0)?, "a launch did not wait");

            for (writer, reader) in [(&home, &stream), (&stream, &home)] {
                let mut y = DeviceTensor::zeros(&home, SHAPE)?;
                delayed(writer, || pad(writer, ones.view()?, y.view_mut()))?;
                assert!(
                    y.download(reader)? == HostTensor::from_fn(SHAPE, |_, _| 1.0),
                    "a download did not wait"
                );
            }
        }
        Ok(())
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_fault_flag_waits_for_every_stream() -> Result<()> {
        let (ones, mut late, mut soon) =
            (Untracked::filled(1.0)?, Untracked::filled(0.0)?, Untracked::filled(0.0)?);
        let (home, slow) = the_only_new_stream()?;
        let (fast, mut groups) = (home.fork()?, Groups::from_sizes(&home, &[ROWS])?);
        // Only the first call has too few rows for the group.
        delayed(&slow, || {
            unpad_groups(&slow, ones.view()?, &groups, 1, TensorMut::new(&mut late.0, 1, COLS)?)
        })?;
        unpad_groups(&fast, ones.view()?, &groups, 1, soon.view_mut()?)?;
        assert!(groups.take_fault(&fast)? && !groups.take_fault(&slow)?);
        Ok(())
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn foreign_offsets_are_followed_and_never_freed() -> Result<()> {
        let (ones, mut out) = (Untracked::filled(1.0)?, Untracked::filled(0.0)?);
        let stream = open_gpu(0)?.default_stream();
        let offsets = stream.clone_htod(&[0, 0, 0])?;
        // SAFETY: the three offsets outlive the groups.
        let mut groups = unsafe { Groups::from_raw(&stream, offsets.device_ptr(&stream).0, 3) }?;
        groups.set_sizes(&stream, &[24, 40])?;
        unpad_groups(&stream, ones.view()?, &groups, 1, out.view_mut()?)?;
        assert!(out.holds(1.0)? && !groups.take_fault(&stream)?);
        drop(groups);
        let _newcomers = newcomers(&stream)?;
        assert_eq!(stream.clone_dtoh(&offsets)?, [0, 24, 64]);
        Ok(())
    }
}
