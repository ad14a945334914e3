use opforge::op;

#[op]
fn f<T>(x: [T; [L]]) -> [T; [L]] {
    x
}

fn main() {}
