use opforge::ops::{Conv2d, conv2d, upsample_nearest};

/// The mean of every k×k block of an image.
#[op]
fn shrink<T: Float>(img: [T; [C, H, W]], k: usize) -> [T; [C, H / k, W / k]] {
    |c, y, x| sum(0..k, 0..k, |i, j| img[[c, y * k + i, x * k + j]]) / (k * k) as real
}

#[op]
fn gate<T: Float>(x: [T; [..B, D]], gain: [T; [D]], bias: Option<[T; [D]]>) -> [T; [..B, D]] {
    |..b, d| {
        let z = x[[..b, d]] * gain[[d]];
        if let Some(bias) = bias {
            (z + bias[[d]]).tanh()
        } else {
            z.tanh()
        }
    }
}

#[op]
fn moments<T: Float>(x: [T; [R, D]]) -> ([T; [R]], [i64; [R]], [T; [R]]) {
    (
        |r| sum(0..D, |d| x[[r, d]].sin()),
        |r| argmax(0..D, |d| x[[r, d]]),
        |r| sum(0..D, |d| x[[r, d]].powi(3)),
    )
}

#[op]
fn copy<E: Element>(x: [E; [..B]]) -> [E; [..B]] {
    |..b| x[[..b]]
}

#[op]
fn convert<S: Float, T: Float>(x: [S; [..B]]) -> [T; [..B]] {
    |..b| x[[..b]]
}

#[op]
fn ramp<T: Float>(len: usize, step: f64) -> [T; [len]] {
    |i| i as real * step
}

#[op]
fn pass<T: Float>(x: [T; [N]], from: [i64; [E]], to: [i64; [E]]) -> [T; [N]] {
    scatter_sum(0..E, |e| ([to[[e]]], x[[from[[e]]]]))
}

#[op]
fn linear<T: Float>(x: [T; [M, K]], w: [T; [N, K]]) -> [T; [M, N]] {
    |m, n| sum(0..K, |k| x[[m, k]] * w[[n, k]])
}

enum Edge {
    Zero,
    Clamp,
}

#[op]
struct Slice {
    len: usize,
    #[default([0, 1])]
    walk: [i64; 2],
    #[default(Edge::Zero)]
    edge: Edge,
    #[default(false)]
    negate: bool,
    scale: Option<f32>,
}

#[op]
fn slice<T: Float>(#[options] part: Slice, x: [T; [L]]) -> [T; [part.len]] {
    |i| {
        let at = part.walk[0] + i * part.walk[1];
        let value = match part.edge {
            Edge::Zero => x.get([at]).unwrap_or(0.0),
            Edge::Clamp => x[[at.clamp(0, L - 1)]],
        };
        part.scale.unwrap_or(1.0) * if part.negate { -value } else { value }
    }
}

/// Its result's sizes come only from its callees.
#[op]
fn decode<T: Float>(x: [T; [N, C, H, W]], filters: [T; [O, C, 3, 3]]) -> [T; [N, O, OH, OW]] {
    let first = filters[[0, 0, 0, 0]];
    let wide: [T; [N, O, OH, OW]] = conv2d(
        upsample_nearest(x, 3, 1.0),
        filters,
        None,
        Conv2d::new().stride([2, 1]),
    );
    |n, o, y, z| wide[[n, o, y, z]] * first
}

/// No formula of symbolic sizes gives its result's.
#[op]
fn head<T: Float>(x: [T; [L]]) -> [T; [(L as real).sqrt() as i64]] {
    |i| x[[i]]
}

mod inner {
    #[op]
    pub fn copy(x: [f32; [L]], device: f32) -> [f32; [L]] {
        |i| x[[i]] + device
    }
}
