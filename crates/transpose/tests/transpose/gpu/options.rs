//! The state that a cast reads and keeps, and the calls that it refuses.

use fusewire_testkit::compare::{self, Judge, assert_refused};
use fusewire_testkit::*;
use fusewire_transpose::*;

use crate::recipe::{Recipe, Scale};

const SHAPE: Shape = Shape::new(DType::BF16, 40, 48);

fn layout(dtype: DType, scaling: Scaling) -> Layout {
    Layout::new(Shape { dtype, ..SHAPE }, scaling).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn an_amax_is_merged_or_replaced_as_asked() {
    let stream = gpu();
    let [large, small] = [1000.0, 1.0]
        .map(|value| DeviceTensor::upload(&stream, &HostTensor::from_fn(SHAPE, |_, _| -value)).unwrap());
    let mut out =
        Quantized::zeros(&stream, layout(DType::E4M3, Scaling::PerTensor), Direction::BOTH).unwrap();
    let mut amax = Guarded::floats(&stream, &[0.0]);

    Cast::new(large.view()).current_scaling(&mut amax).run(&stream, out.view_mut()).unwrap();
    Cast::new(small.view()).merge_amax(&mut amax).run(&stream, out.view_mut()).unwrap();
    assert_eq!(amax.values(), [1000.0]);
    Cast::new(small.view()).current_scaling(&mut amax).run(&stream, out.view_mut()).unwrap();
    assert_eq!(amax.values(), [1.0]);
}

#[test]
#[ignore = "needs a GPU"]
fn current_scaling_can_be_split_around_a_reduction() {
    let (stream, x) = (gpu(), normal(SHAPE, 1));
    let wanted =
        Recipe { scale: Scale::Current, ..Recipe::new(DType::E5M2, Scaling::PerTensor) }.on_cpu(&x, None).out;
    let (input, mut amax) = (DeviceTensor::upload(&stream, &x).unwrap(), Guarded::floats(&stream, &[1e9]));
    let mut out = Quantized::zeros(&stream, wanted.layout(), Direction::BOTH).unwrap();
    Cast::new(input.view()).amax(&mut amax).run(&stream, Quantized::new(wanted.layout())).unwrap();
    Cast::new(input.view()).scale_from_amax(&amax).run(&stream, out.view_mut()).unwrap();
    compare::same_quantized(&out.download(&stream).unwrap(), &wanted).in_case("split");
}

#[test]
#[ignore = "needs a GPU"]
fn the_noop_flag_stops_every_write() {
    let stream = gpu();
    let x = DeviceTensor::upload(&stream, &normal(SHAPE, 2)).unwrap();
    for (scaling, flag) in
        [Scaling::PerTensor, Scaling::Block128x128].into_iter().flat_map(|s| [(s, 1.0), (s, 0.0), (s, 2.0)])
    {
        let blank = poisoned_quantized(layout(DType::E4M3, scaling), Direction::BOTH);
        let (noop, mut amax) = (Guarded::floats(&stream, &[flag]), Guarded::floats(&stream, &[77.0]));
        let (mut out, mut workspace) = (
            GuardedQuantized::new(&stream, &blank, Placement::Dense),
            dbias_workspace(&stream, &blank.layout()).unwrap(),
        );
        let [mut dbias, mut transposed] = [Shape { rows: 1, ..SHAPE }, SHAPE.transposed()]
            .map(|shape| Guarded::poisoned(&stream, shape, Placement::Dense));

        let cast = Cast::new(x.view()).skip_if(&noop).dbias(dbias.view_mut(), &mut workspace);
        let cast = if scaling == Scaling::PerTensor { cast.current_scaling(&mut amax) } else { cast };
        cast.run(&stream, out.view_mut()).unwrap();
        Transpose::new(x.view()).skip_if(&noop).run(&stream, transposed.view_mut()).unwrap();
        let untouched =
            [out.download() == blank, dbias.values()[0].is_nan(), transposed.values()[0].is_nan()];
        assert_eq!(untouched, [flag == 1.0; 3]);
        assert_eq!(amax.values() == [77.0], flag == 1.0 || scaling != Scaling::PerTensor);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn bad_input_is_refused_with_the_output_untouched() {
    let stream = gpu();
    let tensor = |dtype, rows, cols| DeviceTensor::zeros(&stream, Shape::new(dtype, rows, cols)).unwrap();
    let (x, odd, codes) =
        (tensor(DType::BF16, 40, 48), tensor(DType::BF16, 40, 97), tensor(DType::E4M3, 40, 48));
    let (mut dbias, mut tall) = (tensor(DType::BF16, 1, 48), tensor(DType::BF16, 2, 48));
    let (groups, indices) =
        (Groups::from_sizes(&stream, &[40]).unwrap(), stream.alloc_zeros::<i32>(40).unwrap());
    let [empty, mut one, mut other, mut enough] =
        [0, 1, 1, 48].map(|len| Guarded::floats(&stream, &vec![5.0; len]));
    let refuse = |scaling, cast: Cast, argument, rule| {
        let blank = poisoned_quantized(layout(DType::E4M3, scaling), Direction::BOTH);
        let mut out = GuardedQuantized::new(&stream, &blank, Placement::Dense);
        assert_refused(cast.run(&stream, out.view_mut()), argument, rule);
        assert_eq!(out.download(), blank);
    };
    let (cast, whole, blocks) = (|| Cast::new(x.view()), Scaling::PerTensor, Scaling::Block1x128);
    let wide = tensor(DType::BF16, 40, 96);
    let glu = || Cast::new(wide.view()).forward(Nonlinearity::Gated(Activation::Sigmoid));

    refuse(whole, Cast::new(codes.view()), "x", Rule::DType);
    refuse(whole, Cast::new(odd.view()), "out", Rule::Shape);
    refuse(whole, Cast::new(odd.view()).forward(Nonlinearity::Gated(Activation::Silu)), "x", Rule::Shape);
    refuse(whole, cast().backward(Activation::Gelu, odd.view()), "dy", Rule::Shape);
    refuse(whole, cast().forward(Nonlinearity::ClampedSwiglu(Clamp::new(f32::NAN))), "clamp", Rule::Value);
    refuse(whole, cast().interleaved(8), "interleaved", Rule::Value);
    refuse(whole, cast().forward(Activation::Silu).row_scales(&enough), "row_scales", Rule::Value);
    refuse(whole, glu().interleaved(5), "interleaved", Rule::Value);
    refuse(whole, glu().row_scales(&one), "row_scales", Rule::Shape);
    refuse(whole, glu().row_scale_grads(tall.view_mut()), "row_scale_grads", Rule::Value);
    refuse(whole, cast().groups(&groups), "groups", Rule::Shape);
    refuse(whole, cast().gather(&indices), "gather", Rule::Value);
    refuse(whole, cast().scale(&empty), "scale", Rule::Shape);
    refuse(whole, cast().scale(&one).propagate_infinity(true), "propagate_infinity", Rule::Value);
    refuse(whole, cast().epsilon(-1.0), "epsilon", Rule::Value);
    refuse(whole, cast().current_scaling(&mut one).amax(&mut other), "amax", Rule::Value);
    refuse(whole, cast().amax(&mut other).dbias(dbias.view_mut(), &mut one), "workspace", Rule::Shape);
    refuse(whole, cast().dbias(tall.view_mut(), &mut enough), "dbias", Rule::Shape);
    refuse(blocks, cast().scale(&one), "scale", Rule::Value);
    refuse(blocks, cast().amax(&mut one), "amax", Rule::Value);
    refuse(Scaling::Mxfp8, cast().power_of_two(false), "power_of_two", Rule::Value);
    assert_refused(cast().run(&stream, Quantized::new(layout(DType::E4M3, whole))), "out", Rule::Value);
    assert_refused(Transpose::new(x.view()).run(&stream, tall.view_mut()), "out", Rule::Shape);
    assert_refused(swap_leading(&stream, x.view(), 7, tall.view_mut()), "outer", Rule::Shape);
    assert_eq!([one.values(), other.values()], [[5.0]; 2]);
}
