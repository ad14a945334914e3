use opforge::op;

fn half(value: f32) -> f32 {
    value / 2.0
}

#[op]
fn f<T: Float>(x: [T; [L]]) -> [T; [L]] {
    |i| half(x[[i]])
}

fn main() {}
