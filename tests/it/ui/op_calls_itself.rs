use opforge::op;

#[op]
fn f<T: Float>(x: [T; [L]]) -> [T; [L]] {
    f(x)
}

fn main() {}
