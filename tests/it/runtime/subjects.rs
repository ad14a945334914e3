//! Small ops for the runtime's tests, which so depend on no standard op's conventions.

use opforge::op;

#[op]
pub fn scale<T: Float>(x: [T; [..B]], by: f32) -> [T; [..B]] {
    |..b| by * x[[..b]]
}

#[op]
pub fn conv<T: Float>(
    img: [T; [N, C, H, W]],
    filters: [T; [O, C, KH, KW]],
) -> [T; [N, O, H - KH + 1, W - KW + 1]] {
    |n, o, y, x| {
        sum(0..C, 0..KH, 0..KW, |c, i, j| {
            filters[[o, c, i, j]] * img[[n, c, y + i, x + j]]
        })
    }
}

#[op]
pub fn unfold3x3<T: Float>(img: [T; [N, C, H, W]]) -> [T; [N, C * 9, H * W]] {
    let k = 3;
    |n, (c, i, j): (C, k, k), (y, x): (H, W)| img.get([n, c, y + i - 1, x + j - 1]).unwrap_or(0.0)
}

#[op]
pub fn nearest<T: Float>(img: [T; [N, C, H, W]], by: usize) -> [T; [N, C, H * by, W * by]] {
    |n, c, y, x| img[[n, c, y / by, x / by]]
}

#[op]
pub fn lookup<T: Float, I: Int>(table: [T; [V, D]], ids: [I; [L]]) -> [T; [L, D]] {
    |l, d| table[[ids[[l]], d]]
}

#[op]
pub fn quotient(x: [i32; [L]], divisor: [i32; [L]]) -> [i32; [L]] {
    |l| x[[l]] / divisor[[l]]
}

/// Its gradient reads a table.
#[op]
pub fn at_squares<T: Float>(x: [T; [L]]) -> [T; [L]] {
    |l| x[[l * l % L]]
}
