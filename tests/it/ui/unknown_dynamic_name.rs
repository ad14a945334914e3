use opforge::op;

#[op(dynamic(offset))]
fn f<T: Float>(x: [T; [L]]) -> [T; [L]] {
    x
}

fn main() {}
