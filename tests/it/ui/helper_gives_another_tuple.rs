use opforge::op;

#[op]
fn polar(x: real, y: real) -> (real, real) {
    (x.hypot(y), y.atan2(x))
}

#[op]
fn f<T: Float>(x: [T; [L]]) -> [T; [L]] {
    |i| {
        let (radius, _, _) = polar(x[[i]], 1.0);
        radius
    }
}

fn main() {}
