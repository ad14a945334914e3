use opforge::op;

enum Side {
    Left,
}

mod other {
    pub enum Side {
        Left,
    }
}

#[op]
fn is_left(side: Side) -> bool {
    side == other::Side::Left
}

fn main() {}
