use opforge_codegen::DType::{F16, F32, F64};
use opforge_codegen::ir::Value;

use super::harness::Case;

const MATMUL: &str = "fn matmul<T: Float>(a: [T; [B, M, K]], b: [T; [B, K, N]]) -> [T; [B, M, N]] {
    |batch, m, n| sum(0..K, |k| a[[batch, m, k]] * b[[batch, k, n]])
}";

#[test]
fn blocks_and_tails_along_each_side() {
    for (dtype, [batch, rows, terms, columns]) in [
        (F32, [2, 17, 19, 23]),
        (F32, [1, 300, 5, 4]),
        (F64, [1, 3, 5, 801]),
        (F16, [1, 4, 401, 5]),
        (F32, [1, 3, 3500, 3]),
    ] {
        let case = Case::new(MATMUL).reals(dtype, &[batch, rows, terms]);
        let case = case.reals(dtype, &[batch, terms, columns]);
        assert_eq!(case.check().products(), 1);
    }
}

#[test]
fn convolutions_and_their_gradients() {
    let conv = "fn conv<T: Float>(
        img: [T; [N, C, H, W]], w: [T; [O, CG, 3, 3]], bias: [T; [O]], s: usize,
    ) -> [T; [N, O, H / s, W / s]] {
        let G = C / CG;
        |n, (g, o): (G, _), y, x| {
            bias[[g * (O / G) + o]] + sum(0..CG, 0..3, 0..3, |c, i, j| {
                let pixel = img.get([n, g * CG + c, y * s + i - 1, x * s + j - 1]).unwrap_or(0.0);
                w[[g * (O / G) + o, c, i, j]] * pixel
            })
        }
    }";
    for (image, filters, stride) in [([2, 3, 5, 7], 4, 1), ([1, 6, 10, 22], 8, 2)] {
        let case = Case::new(conv).f32(&image).f32(&[filters, 3, 3, 3]);
        let case = case.f32(&[filters]).int(stride);
        assert_eq!(case.products(), 1);
        case.check_with_gradients();
    }
}

#[test]
fn a_term_that_is_guarded_out_cannot_spoil_a_sum() {
    let transposed = "fn f(x: [f32; [C, L]], w: [f32; [C, O, 4]]) -> [f32; [O, 2 * L - 1]] {
        |o, t| sum(0..C, 0..4, |c, i| {
            if (t - i) % 2 == 0 && t >= i { w[[c, o, i]] * x[[c, (t - i) / 2]] } else { 0.0 }
        })
    }";
    for odd_one in [1.0, f64::INFINITY] {
        let weight = |at: usize| Value::Real(if at == 3 { odd_one } else { at as f64 % 5.0 });
        let case = Case::new(transposed)
            .f32(&[8, 60])
            .tensor(F32, &[8, 5, 4], weight);
        assert_eq!(case.check().products(), 1);
    }
}

#[test]
fn a_long_stride_with_one_channel_is_one_product() {
    let overlap_add =
        "fn f(x: [f32; [C, L]], w: [f32; [C, K]], hop: usize) -> [f32; [(L - 1) * hop + K]] {
        scatter_sum(0..C, 0..L, 0..K, |c, l, k| ([l * hop + k], x[[c, l]] * w[[c, k]]))
    }";
    for (kernel, hop) in [(50, 20), (170, 67), (30, 70)] {
        let case = Case::new(overlap_add).f32(&[8, 9]).f32(&[8, kernel]);
        assert_eq!(case.int(hop).check().products(), 1);
    }
}
