use opforge::op;

#[op]
fn f<T: Float>(x: [T; [L]]) -> [T; [L]] {
    |i| x[[x[[i]]]]
}

fn main() {}
