use opforge::op;

#[op]
fn f<T: Element>(x: [T; [L]]) -> [T; [L]] {
    |i| i as T
}

fn main() {}
