use opforge::op;

#[op]
fn f<T: Float>(x: [T; [L]]) -> [T; [M]] {
    |i| x[[i]]
}

fn main() {}
