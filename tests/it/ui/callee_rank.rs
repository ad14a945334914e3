use opforge::op;

#[op]
fn row<T: Float>(x: [T; [L]]) -> [T; [L]] {
    x
}

#[op]
fn f<T: Float>(x: [T; [L, D]]) -> [T; [L]] {
    row(x)
}

fn main() {}
