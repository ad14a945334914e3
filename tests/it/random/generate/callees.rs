//! Calls of other ops, whose signatures have what a random one lacks: groups of axes, product axes,
//! option structs and `Element`.

use super::reals::{literal, read};
use super::reductions::reduce;
use super::tensors::{Body, map};
use super::{Tensor, Writer};
use crate::random::reference::{Int, Loop};

const CENTRE: &str = "#[op]
fn centre<T: Float>(x: [T; [..A[axis], L, ..B]], axis: i64) -> [T; [..A, L, ..B]] {
    |..a, i, ..b| x[[..a, i, ..b]] - 0.5 * sum(0..L, |k| x[[..a, k, ..b]]) / L as real
}";

const POOL: &str = "#[op]
fn pool<T: Float>(x: [T; [..B, (L, k)]], k: usize) -> [T; [..B, L]] {
    |..b, i| max(0..k, |j| x[[..b, (i, j)]])
}";

const TOTAL: &str = "#[op]
fn total<T: Float>(x: [T; [..B, L]]) -> [T; [L]] { |i| sum(..B, |..b| x[[..b, i]]) }";

const SLICE: &str = "#[op]
struct Slice { len: usize, #[default(0)] start: i64, #[default(1)] step: usize }
#[op]
fn slice<E: Element>(x: [E; [..B, L]], #[options] part: Slice) -> [E; [..B, part.len]] {
    let Slice { start, step, .. } = part;
    |..b, i| x.get([..b, start + i * step]).unwrap_or(0)
}";

impl Writer<'_> {
    /// Names the result of a call on one of the inputs.
    pub fn call(&mut self) -> Tensor {
        let x = self.tensors[self.rng.int(0, 1) as usize].clone();
        self.unread.retain(|tensor| tensor.slot != x.slot);
        let (name, last) = (&x.name, x.shape.len() - 1);
        let length = x.shape[last].low;
        let mut loops: Vec<Loop> = x
            .shape
            .iter()
            .map(|size| self.new_loop(0, size.low))
            .collect();
        let index: Vec<Int> = loops.iter().map(Loop::var).collect();
        let with = |axis: usize, at: Int| {
            let mut index = index.clone();
            index[axis] = at;
            read(&x, index, Some(literal(0.0)))
        };
        let (item, text, value) = match self.rng.int(0, 3) {
            0 => {
                let axis = self.rng.int(0, last as i64) as usize;
                let (size, mut others) = (x.shape[axis].low, index.clone());
                let own = others.remove(axis);
                let k = self.new_loop(0, size);
                let sum = reduce("sum", vec![k.clone()], with(axis, k.var()));
                let part = literal(0.5).times(sum.shared(self.new_name(), others));
                let value = with(axis, own).minus(part.over(literal(size as f64)));
                let axis = axis as i64 - self.rng.pick(&[0, last as i64 + 1]);
                (CENTRE, format!("centre({name}, {axis})"), value)
            }
            1 => {
                let k = (1..=4).rfind(|k| length % k == 0).unwrap();
                let j = self.new_loop(0, k);
                loops[last].end = (length / k).into();
                let term = with(last, index[last].clone().times(k).plus(j.var()));
                (
                    POOL,
                    format!("pool({name}, {k})"),
                    reduce("max", vec![j], term),
                )
            }
            2 => {
                let batch = loops.drain(..last).collect();
                let sum = reduce("sum", batch, with(last, index[last].clone()));
                (TOTAL, format!("total::<{}>({name})", x.elem), sum)
            }
            _ => {
                let (start, step) = (self.rng.int(-1, 0), self.rng.int(1, 2));
                let len = length / step + 1;
                loops[last].end = len.into();
                let text = format!("slice({name}, Slice::new({len}).start({start}).step({step}))");
                (
                    SLICE,
                    text,
                    with(last, index[last].clone().times(step).plus(start)),
                )
            }
        };
        self.items.insert(item);
        let shape = loops.iter().map(|each| each.end.clone()).collect();
        let tensor = self.new_tensor((&x.elem, x.dtype), shape);
        self.name(tensor, map(text, loops, Body::Real(value), x.dtype))
    }
}
