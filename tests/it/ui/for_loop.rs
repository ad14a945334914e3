use opforge::op;

#[op]
fn f<T: Float>(x: [T; [R, D]]) -> [T; [R]] {
    |r| {
        let mut total = 0.0;
        for d in 0..D {
            total += x[[r, d]];
        }
        total
    }
}

fn main() {}
