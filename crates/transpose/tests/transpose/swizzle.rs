//! Reordering scales that exist.

use fusewire_testkit::compare::{self, Judge, assert_refused};
use fusewire_testkit::*;
use fusewire_transpose::*;

use crate::recipe::Recipe;

#[test]
fn swizzled_scales_are_those_of_a_swizzled_cast() {
    let x = normal(Shape::new(DType::BF16, 200, 300), 1);
    let [plain, swizzled] = [Scaling::Mxfp8, Scaling::Mxfp8Swizzled]
        .map(|scaling| Recipe::new(DType::E4M3, scaling).on_cpu(&x, None).out);
    for &direction in Direction::BOTH {
        let [scales, reordered] =
            [&plain, &swizzled].map(|out| out.part(direction).unwrap().scale_inv.as_ref().unwrap());
        assert_eq!(&reference::swizzle_scales(&plain.layout(), direction, scales).unwrap(), reordered);
        assert_eq!(&reference::unswizzle_scales(&swizzled.layout(), direction, reordered).unwrap(), scales);
        assert_refused(
            reference::swizzle_scales(&swizzled.layout(), direction, reordered),
            "layout",
            Rule::Value,
        );
        assert_refused(
            reference::unswizzle_scales(&plain.layout(), direction, scales),
            "layout",
            Rule::Value,
        );
        assert_refused(reference::swizzle_scales(&plain.layout(), direction, &x), "scale_inv", Rule::DType);
    }
}

mod gpu {
    use super::*;

    fn round_trip(layouts: [Layout; 2], direction: Direction) {
        let (stream, [plain, swizzled]) = (gpu(), layouts);
        let scales = random_bytes(plain.scale_shape(direction), 2);
        let wanted = reference::swizzle_scales(&plain, direction, &scales).unwrap();
        let input = Guarded::new(&stream, &scales, Placement::Dense);
        let [mut back, mut out] =
            layouts.map(|layout| Guarded::poisoned(&stream, layout.scale_shape(direction), Placement::Dense));

        swizzle_scales(&stream, &plain, direction, input.view(), out.view_mut()).unwrap();
        unswizzle_scales(&stream, &swizzled, direction, out.view(), back.view_mut()).unwrap();
        let case = format!("{direction:?} of {plain:?}");
        compare::identical(&out.download(), &wanted).in_case(&case);
        compare::identical(
            &back.download(),
            &reference::unswizzle_scales(&swizzled, direction, &wanted).unwrap(),
        )
        .in_case(&case);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn both_formats_there_and_back() {
        let formats = [
            (DType::E4M3, [Scaling::Mxfp8, Scaling::Mxfp8Swizzled]),
            (DType::E2M1, [Scaling::Nvfp4, Scaling::Nvfp4Swizzled]),
        ];
        for (dtype, scalings) in formats {
            for (turn, &(rows, cols)) in cases::SHAPES.iter().enumerate() {
                let grouping = [Grouping::Whole, Grouping::Routed(3)][turn % 2];
                let layouts = scalings.map(|scaling| {
                    Layout::grouped(Shape::new(dtype, rows, cols), scaling, grouping).unwrap()
                });
                Direction::BOTH.iter().for_each(|&direction| round_trip(layouts, direction));
            }
        }
    }
}
