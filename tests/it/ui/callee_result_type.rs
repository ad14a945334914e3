use opforge::op;

#[op]
fn next(i: i64) -> i64 {
    i + 1
}

#[op]
fn f<T: Float>(x: [T; [L]]) -> [T; [L]] {
    |i| next(i)
}

fn main() {}
