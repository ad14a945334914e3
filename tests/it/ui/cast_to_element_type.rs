use opforge::op;

#[op]
fn f<T: Float>(x: [T; [L]]) -> [T; [L]] {
    |i| i as T
}

fn main() {}
