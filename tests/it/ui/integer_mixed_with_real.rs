use opforge::op;

#[op]
fn f<T: Float>(x: [T; [L]]) -> [T; [L]] {
    |i| x[[i]] * 2
}

fn main() {}
