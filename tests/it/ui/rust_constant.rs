use opforge::op;

#[op]
fn f<T: Float>(x: [T; [L]]) -> [T; [L]] {
    |i| x[[i]] * std::f32::consts::PI
}

fn main() {}
