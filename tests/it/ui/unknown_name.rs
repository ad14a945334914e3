use opforge::op;

#[op]
fn f<T: Float>(x: [T; [L]]) -> [T; [L]] {
    |i| x[[j]]
}

fn main() {}
