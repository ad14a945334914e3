use opforge::op;

#[op]
const K: usize = 3;

fn main() {}
