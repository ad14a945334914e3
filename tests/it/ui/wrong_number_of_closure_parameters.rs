use opforge::op;

#[op]
fn f<T: Float>(x: [T; [L]]) -> [T; [L]] {
    |i, j| x[[i]]
}

fn main() {}
