//! Which launches are programmatic dependent launches.

mod gpu {
    use fusewire_core::cudarc::driver::CudaStream;
    use fusewire_core::kernel::Call;
    use fusewire_core::{Device, Result, with_dependent_launches};
    use fusewire_testkit::{capture, gpu};

    use crate::child::{is_child, log_of, start};

    /// The places where they are.
    fn dependent_places() -> Result<Vec<&'static str>> {
        let (stream, mut places) = (gpu(), Vec::new());
        let mut look = |place, stream: &CudaStream| -> Result<()> {
            places.extend(Call::new(stream)?.launches_are_dependent().then_some(place));
            Ok(())
        };
        look("default stream", &stream.context().default_stream())?;
        capture(&stream, || look("capture", &stream))?;
        // SAFETY: nothing is launched.
        unsafe { with_dependent_launches(|| look("opt-in", &stream)) }?;
        look("new stream", &stream)?;
        look("per-thread stream", &stream.context().per_thread_stream())?;
        Ok(places)
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn only_streams_that_last_have_them_and_one_setting_ends_them() -> Result<()> {
        if is_child() {
            println!("{:?}", dependent_places());
            return Ok(());
        }
        let lasting = ["default stream", "capture", "opt-in"];
        let has_them = Device::of(gpu().context())?.dependent_launch;
        assert_eq!(dependent_places()?, if has_them { &lasting[..] } else { &[] });

        let [off, bad] =
            ["0", "maybe"].map(|value| start(&[("FUSEWIRE_DEPENDENT_LAUNCH", value)])).map(log_of);
        assert!(off.contains("Ok([])"), "{off}");
        assert!(bad.contains("FUSEWIRE_DEPENDENT_LAUNCH") && bad.contains("must be 0 or 1"), "{bad}");
        Ok(())
    }
}
