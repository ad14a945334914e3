//! Every kernel of the model. `N` counts the tokens of a step: the prompt's, and then 1.

use opforge::op;
use opforge::ops::{Quantization, linear, quantized_linear, random, rms_norm, swiglu};

#[op(dynamic(N))]
pub fn embed<T: Float>(table: [T; [V, W]], tokens: [u32; [N]]) -> [T; [N, W]] {
    |n, w| table[[tokens[[n]], w]]
}

#[op(dynamic(N))]
pub fn norm<T: Float>(x: [T; [N, W]], gain: [T; [W]], eps: f64) -> [T; [N, W]] {
    rms_norm(x, Some(gain), eps)
}

/// `x` times the transposed `weight`, which is added `onto` the residual stream if that is given.
#[op(dynamic(N))]
pub fn project<T: Float>(
    x: [T; [N, K]],
    weight: [T; [M, K]],
    onto: Option<[T; [N, M]]>,
) -> [T; [N, M]] {
    plus(linear(x, weight, None), onto)
}

#[op(dynamic(N))]
pub fn project4<T: Float>(
    x: [T; [N, K]],
    codes: [u8; [M, R]],
    scales: [T; [M, G]],
    zeros: [u8; [M, G]],
    onto: Option<[T; [N, M]]>,
) -> [T; [N, M]] {
    plus(
        quantized_linear(
            x,
            codes,
            Quantization::Grouped4,
            Some(scales),
            Some(zeros),
            None,
        ),
        onto,
    )
}

#[op]
fn plus<T: Float>(x: [T; [N, M]], other: Option<[T; [N, M]]>) -> [T; [N, M]] {
    if let Some(other) = other {
        |n, m| x[[n, m]] + other[[n, m]]
    } else {
        x
    }
}

/// Rounds each `group` weights to 16 even steps that span them and 0, as [`project4()`] takes them.
#[op]
pub fn quantize<T: Float>(
    weight: [T; [M, (G, group)]],
    group: usize,
) -> ([u8; [M, G * group / 2]], [T; [M, G]], [u8; [M, G]]) {
    let least = |m, g| min(0..group, |k| weight[[m, (g, k)]]).min(0.0);
    let most = |m, g| max(0..group, |k| weight[[m, (g, k)]]).max(0.0);
    let scales: [T; [M, G]] = |m, g| ((most(m, g) - least(m, g)) / 15.0).max(1e-7);
    let zeros: [u8; [M, G]] = |m, g| ((-least(m, g) / scales[[m, g]]).round() as i64).clamp(0, 15);
    let code = |m, k| {
        let steps = (weight[[m, k]] / scales[[m, k / group]])
            .round()
            .clamp(-15.0, 15.0);
        (steps as i64 + zeros[[m, k / group]]).clamp(0, 15)
    };
    (
        |m, r| code(m, 2 * r) | code(m, 2 * r + 1) << 4,
        scales,
        zeros,
    )
}

#[op(dynamic(N))]
pub fn gate<T: Float>(both: [T; [N, (2, F)]]) -> [T; [N, F]] {
    swiglu(both)
}

/// One kernel, which multiplies by both halves of `weight` and stores neither product.
#[op(dynamic(N))]
pub fn project_and_gate<T: Float>(x: [T; [N, K]], weight: [T; [(2, F), K]]) -> [T; [N, F]] {
    |n, f| {
        let half = |which| sum(0..K, |k| x[[n, k]] * weight[[(which, f), k]]);
        half(0) * half(0).sigmoid() * half(1)
    }
}

/// How all layers turn the heads of `count` tokens from `start`: the factor of each element, and
/// that of its partner half a head away.
#[op(dynamic(count))]
pub fn turns(start: [u32; []], frequencies: [f32; [F]], count: usize) -> [f32; [count, 2, 2 * F]] {
    |n, which, d| {
        let angle = (start[[]] + n) as real * frequencies[[d % F]];
        let sign = if d < F { -1.0 } else { 1.0 };
        if which == 0 {
            angle.cos()
        } else {
            sign * angle.sin()
        }
    }
}

/// Turns the queries and keys in `heads`, and puts the keys and values in their pages of the cache.
/// The first token is at `start`. Gives the queries.
#[op(dynamic(N))]
pub fn turn_and_store<T: Float>(
    heads: [T; [N, (A, D)]],
    turns: [f32; [N, 2, D]],
    keys: &mut [T; [PAGES, P, G, D]],
    values: &mut [T; [PAGES, P, G, D]],
    pages: [u32; [M]],
    start: [u32; []],
) -> [T; [N, A - 2 * G, D]] {
    let H = A - 2 * G;
    let turned = |n, head, d| {
        let partner = heads[[n, (head, (d + D / 2) % D)]];
        heads[[n, (head, d)]] * turns[[n, 0, d]] + partner * turns[[n, 1, d]]
    };
    keys.assign(0..N, 0..G, 0..D, |n, g, d| {
        let at = start[[]] + n;
        ([pages[[at / P]], at % P, g, d], turned(n, H + g, d))
    });
    values.assign(0..N, 0..G, 0..D, |n, g, d| {
        let at = start[[]] + n;
        ([pages[[at / P]], at % P, g, d], heads[[n, (H + G + g, d)]])
    });
    |n, h, d| turned(n, h, d)
}

/// Causal attention over the paged cache, as its formula. It compiles to one pass that stores no score.
#[op(dynamic(N))]
pub fn attend<T: Float>(
    queries: [T; [N, H, D]],
    keys: [T; [PAGES, P, G, D]],
    values: [T; [PAGES, P, G, D]],
    pages: [u32; [M]],
    start: [u32; []],
) -> [T; [N, (H, D)]] {
    |n, (h, e): (H, D)| {
        let (g, seen) = (h / (H / G), (start[[]] + n + 1).min(M * P));
        let score = |j| {
            let product = sum(0..D, |d| {
                queries[[n, h, d]] * keys[[pages[[j / P]], j % P, g, d]]
            });
            product / (D as real).sqrt()
        };
        let peak = max(0..seen, |j| score(j));
        let weight = |j| (score(j) - peak).exp();
        sum(0..seen, |j| {
            weight(j) * values[[pages[[j / P]], j % P, g, e]]
        }) / sum(0..seen, |j| weight(j))
    }
}

/// Draws the next `token` from the likeliest `k`, and of those from the fewest that have `top_p` of
/// their probability. Moves `start` past the tokens of this step.
#[op(dynamic(count, seed))]
pub fn sample<T: Float>(
    logits: [T; [1, V]],
    token: &mut [u32; [1]],
    start: &mut [u32; []],
    count: usize,
    k: usize,
    top_p: f64,
    temperature: f64,
    seed: i64,
) {
    let best: [u32; [k]] = |i| {
        if k == 1 {
            argmax(0..V, |v| logits[[0, v]])
        } else {
            argsort_desc(0..V, |v| logits[[0, v]])[i]
        }
    };
    let logit = |i| logits[[0, best[[i]]]];
    let mass: [real; [k]] = |i| sum(0..i + 1, |j| ((logit(j) - logit(0)) / temperature).exp());
    let first_past = |bound| sum(0..k - 1, |i| (mass[[i]] < bound) as i64);
    let kept = mass[[first_past(top_p * mass[[k - 1]])]];
    *start = || start[[]] + count;
    *token = |_| best[[first_past(random(seed, start[[]]) * kept)]];
}

#[op]
pub fn copy<T: Float>(x: [T; [..B]]) -> [T; [..B]] {
    |..b| x[[..b]]
}

/// Even noise of the size that trained weights have.
#[op(dynamic(seed))]
pub fn noise<T: Float>(len: usize, seed: i64) -> [T; [len]] {
    |i| 0.07 * (random(seed, i) - 0.5)
}
