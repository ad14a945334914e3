//! Joining accesses to neighbouring elements into aligned vectors.

use super::Lowering;
use crate::ir::{Graph, Id, IntOp, gcd};
use crate::kernel::{Place, Space};
use crate::target::VECTOR_BYTES;

/// One access. Only a read may have gaps.
pub struct Vector {
    pub place: Place,
    pub elements: Vec<Option<Id>>,
}

/// Covers `accesses`, which differ only in offset and are sorted by it, with few vectors.
pub fn join(lowering: &Lowering, g: &Graph, accesses: &[(Place, Id)], gaps: bool) -> Vec<Vector> {
    let first = accesses[0].0;
    let (size, alignment, len) = match first.space {
        Space::Global(tensor) => (
            g.tensor(tensor).dtype.size() as i64,
            lowering.memory.layout(g, tensor).alignment as i64,
            match lowering.memory.ends_at_lengths(tensor) {
                // Nothing is known to divide the length of this memory.
                true => 1,
                false => lowering.memory.span(g, tensor),
            },
        ),
        Space::Shared(array) => {
            let array = lowering.shared[array];
            (array.dtype.size() as i64, VECTOR_BYTES, array.len)
        }
    };
    let widest = (alignment.min(VECTOR_BYTES) / size).max(1);
    let widest = divisor_of(g, first.base, widest);
    let mut vectors = Vec::new();
    cover(accesses, widest, gaps.then_some(len), &mut vectors);
    vectors
}

/// The largest divisor of `width` that is known to divide `base`.
fn divisor_of(g: &Graph, base: Id, width: i64) -> i64 {
    let terms = g.as_linear(base).terms;
    let plain = terms.iter().fold(width, |width, &(_, k)| gcd(width, k));
    // k·(y mod c) ≡ k·y, modulo any divisor of k·c.
    let mut residues: Vec<(Option<Id>, i64)> = Vec::new();
    for &(term, k) in terms.iter() {
        match g.as_by_constant(IntOp::Mod, term) {
            Some((y, modulus)) if modulus % width * (k % width) % width == 0 => {
                let y = g.as_linear(y);
                let parts = y.terms.iter().map(|&(part, j)| (Some(part), j));
                let parts = parts.chain([(None, y.constant)]);
                residues.extend(parts.map(|(part, j)| (part, j % width * (k % width))));
            }
            _ => residues.push((Some(term), k % width)),
        }
    }
    residues.sort_unstable();
    let sums = residues.chunk_by(|a, b| a.0 == b.0);
    let sums = sums.map(|like| like.iter().map(|&(_, k)| k).sum());
    plain.max(sums.fold(width, gcd))
}

/// `readable` is the length of the memory, if a vector may include elements that nobody wants.
fn cover(accesses: &[(Place, Id)], width: i64, readable: Option<i64>, vectors: &mut Vec<Vector>) {
    let number = |access: &(Place, Id), width: i64| access.0.offset.div_euclid(width);
    for run in accesses.chunk_by(|a, b| number(a, width) == number(b, width)) {
        let (first, last) = (&run[0], &run[run.len() - 1]);
        let start = number(first, width) * width;
        let mut elements = vec![None; width as usize];
        for (place, id) in run {
            elements[(place.offset - start) as usize] = Some(*id);
        }
        let fits = match readable {
            _ if width == 1 => true,
            _ if number(first, width / 2) == number(last, width / 2) => false,
            // An aligned vector with one element inside the memory is wholly inside it.
            Some(len) => len % width == 0 || last.0.offset == start + width - 1,
            None => elements.iter().all(Option::is_some),
        };
        if fits {
            let place = Place {
                offset: start,
                ..first.0
            };
            vectors.push(Vector { place, elements });
        } else {
            cover(run, width / 2, readable, vectors);
        }
    }
}
