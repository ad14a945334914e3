use opforge::op;

#[op]
fn f<T: Float>(x: [T; [L]]) -> [T; []] {
    || x.iter().sum::<f32>()
}

fn main() {}
