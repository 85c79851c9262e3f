//! The program that made `fixtures/recording.txt` on an H100. `needs-today.txt` is what it records now, and a test of
//! xtask checks that `build-kernels --recorded` makes all of that from the old recording.

use fusewire_moe::*;

/// One training step of the layer in BF16, and one in FP8.
fn program() -> Result<()> {
    let (tokens, top_k, experts, hidden, inner) = (768, 8, 8, 1024, 512);
    let stream = open_gpu(0)?.default_stream();
    let bf16 = |rows, cols| DeviceTensor::zeros(&stream, Shape::new(DType::BF16, rows, cols));
    let (x, dy) = (bf16(tokens, hidden)?, bf16(tokens, hidden)?);
    let (up, down) = (bf16(experts * 2 * inner, hidden)?, bf16(experts * hidden, inner)?);
    let like = |tensor: &DeviceTensor| DeviceTensor::zeros(&stream, tensor.shape());
    let (mut y, mut dx, mut dup, mut ddown) = (like(&x)?, like(&x)?, like(&up)?, like(&down)?);
    let ids = stream.clone_htod(&Vec::from_iter(0..top_k as i32).repeat(tokens))?;
    let gates = stream.clone_htod(&vec![0.125f32; tokens * top_k])?;
    let mut dgates = gates.clone();

    let mut routing = Routing::new(&stream, tokens, top_k, experts)?;
    routing.update(&stream, &ids, &gates)?;
    let quantize = |stack: &DeviceTensor| {
        let mut codes = Quantized::zeros(&stream, weights_layout(stack.shape(), experts)?, Direction::BOTH)?;
        quantize_weights(&stream, stack.view(), codes.view_mut()).map(|()| codes)
    };
    let (up_codes, down_codes) = (quantize(&up)?, quantize(&down)?);
    let in_bf16 = Layer::new(&routing, up.view(), down.view())?;
    let in_fp8 = Layer::new(&routing, up_codes.view(), down_codes.view())?;
    for layer in [in_bf16, in_fp8] {
        let (mut saved, mut workspace) = (layer.saved(&stream)?, layer.workspace(&stream)?);
        layer.forward(&stream, x.view(), y.view_mut(), &mut saved, &mut workspace)?;
        let gradients = Gradients::new(dx.view_mut(), &mut dgates, dup.view_mut(), ddown.view_mut());
        layer.backward(&stream, x.view(), dy.view(), gradients, &saved, &mut workspace)?;
    }
    Ok(stream.synchronize()?)
}

mod gpu {
    use std::collections::BTreeSet;
    use std::process::Command;
    use std::{env, fs, thread};

    use fusewire_core::Device;
    use fusewire_core::jit::Arch;

    use super::*;

    const ROLE: &str = "FUSEWIRE_TEST_CHILD";

    /// A process records a variant only at its first use, so the program runs in a child.
    #[test]
    #[ignore = "needs a GPU"]
    fn the_program_needs_what_is_listed() {
        if env::var_os(ROLE).is_some() {
            return program().unwrap();
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut child = Command::new(env::current_exe().unwrap());
        child.args([thread::current().name().unwrap(), "--exact", "--include-ignored"]);
        assert!(child.env(ROLE, "1").env("FUSEWIRE_RECORD", file.path()).status().unwrap().success());

        let device = Device::of(&open_gpu(0).unwrap()).unwrap();
        if (device.arch, device.multiprocessors) != (Arch::HOPPER, 132) {
            return println!("the program ran; its variants are not compared, as {device:?} is no H100 SXM");
        }
        let recorded = fs::read_to_string(file.path()).unwrap();
        let [asked, listed] =
            [&recorded, include_str!("needs-today.txt")].map(|text| BTreeSet::from_iter(text.lines()));
        assert!(asked == listed, "needs-today.txt should now read:\n{recorded}");
    }
}
