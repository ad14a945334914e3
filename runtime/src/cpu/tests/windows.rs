use opforge_codegen::DType::{F16, F32, F64, I8};

use super::harness::Case;

fn count(case: &Case, name: &str) -> usize {
    case.labels()
        .iter()
        .filter(|label| label.starts_with(name))
        .count()
}

#[test]
fn taps_of_a_padded_copy_in_strips_of_each_width() {
    let stencil = "fn f<T: Float>(x: [T; [C, H, W]], w: [T; [C, K, K]]) -> [T; [C, H, W]] {
        |c, y, z| sum(0..K, 0..K, |i, j| w[[c, i, j]] * x.get([c, y + i - K / 2, z + j - K / 2]).unwrap_or(0.0))
    }";
    // Thirteen by thirteen taps are more than one block of a sum.
    for (dtype, shape, taps) in [
        (F32, [2, 9, 127], 3),
        (F16, [2, 27, 55], 5),
        (F32, [1, 14, 93], 13),
        (F32, [1, 30, 70], 3),
        (F32, [1, 90, 16], 3),
        (F32, [1, 90, 21], 3),
        (F64, [3, 6, 20], 3),
    ] {
        let case = Case::new(stencil)
            .reals(dtype, &shape)
            .reals(dtype, &[shape[0], taps, taps]);
        assert_eq!(count(case.check(), "`padded`"), 1);
    }
}

#[test]
fn channels_share_the_places_that_an_image_samples() {
    let sample = "fn f(x: [f32; [N, C, L]], at: [f32; [N, P]]) -> [f32; [N, C, P]] {
        |n, c, p| {
            let place = 8.0 * at[[n, p]];
            let weight = |i| 1.0 - (place - place.floor() - i as real).abs();
            sum(0..2, |i| weight(i) * x.get([n, c, place.floor() as i64 + i]).unwrap_or(0.0))
        }
    }";
    Case::new(sample)
        .f32(&[3, 37, 14])
        .f32(&[3, 150])
        .check_with_gradients();
}

#[test]
fn a_map_is_cut_where_its_formula_changes() {
    let joined = "fn f(a: [f32; [R, A]], b: [f32; [R, B]]) -> [f32; [R, A + B]] {
        |r, c| if c < A { 2.0 * a[[r, c]] } else { b[[r, c - A]].abs() }
    }";
    assert_eq!(
        count(
            Case::new(joined).f32(&[70, 190]).f32(&[70, 45]).check(),
            "`f`"
        ),
        2
    );
}

#[test]
fn rows_that_walk_either_way_with_a_short_last_stretch() {
    let running =
        "fn f<T: Float>(x: [T; [R, L]]) -> [T; [R, L]] { |r, i| sum(0..i + 1, |j| x[[r, j]]) }";
    for (dtype, shape) in [(F32, [75, 37]), (F16, [9, 16]), (F64, [1, 50])] {
        Case::new(running)
            .reals(dtype, &shape)
            .check_with_gradients();
    }
}

#[test]
fn a_product_of_integers_is_exact_beyond_what_f32_counts() {
    let product = "fn f(a: [i8; [M, K]], b: [i8; [N, K]]) -> [i32; [M, N]] {
        |m, n| sum(0..K, |k| a[[m, k]] * b[[n, k]])
    }";
    let case = Case::new(product).ints(I8, &[4, 1500], |at| 127 - (at % 7 == 0) as i64);
    assert_eq!(
        case.ints(I8, &[5, 1500], |at| (at % 11 == 0) as i64 - 127)
            .check()
            .products(),
        1
    );
}
