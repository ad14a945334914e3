//! Cuts one side of a matrix product, a list of variables, into blocks.

use opforge_codegen::ir::{Graph, Id, Var};

use crate::cpu::launch::Numbers;
use crate::cpu::stage::even_part;

/// A block fixes the slow variables, takes a stretch of the next, and takes the fast ones whole.
pub struct Cut {
    /// The slow variables, then the one that is cut, each with its extent.
    outer: Vec<(Var, usize)>,
    /// How many values of each of those there are at a launch.
    counts: Numbers,
    /// How many values of the cut variable a block has.
    stretch: usize,
    /// A variable for the stretch, then the fast variables.
    pub within: Vec<Var>,
    /// The points that the fast variables span.
    fast_points: usize,
}

impl Cut {
    /// Cuts into blocks of at most `most` points.
    pub fn new(graph: &mut Graph, vars: &[Var], most: usize) -> Cut {
        let vars = match vars {
            [] => &[graph.new_var(1)],
            _ => vars,
        };
        let fits = |&at: &usize| graph.points(&vars[at..]) <= most as i64;
        let (outer, fast) = vars.split_at((1..vars.len()).find(fits).unwrap_or(vars.len()));
        let fast_points = graph.points(fast) as usize;
        let extent = |&var: &Var| (var, graph.extent(var) as usize);
        let outer: Vec<_> = outer.iter().map(extent).collect();
        let stretch = even_part(outer[outer.len() - 1].1, most / fast_points);
        Cut {
            counts: Numbers::Fixed(outer.iter().map(|&(_, extent)| extent).collect()),
            outer,
            stretch,
            within: [&[graph.new_var(stretch as i64)], fast].concat(),
            fast_points,
        }
    }

    /// The points in a whole block.
    pub fn size(&self) -> usize {
        self.stretch * self.fast_points
    }

    /// Each variable that a block starts somewhere along, and how many starts it has.
    fn starts(&self) -> impl DoubleEndedIterator<Item = (Var, usize, usize)> {
        let steps = self.outer.iter().enumerate();
        steps.map(|(at, &(var, extent))| {
            let step = if at + 1 == self.outer.len() {
                self.stretch
            } else {
                1
            };
            (var, extent.div_ceil(step), step)
        })
    }

    pub fn blocks(&self) -> usize {
        self.starts().map(|(_, count, _)| count).product()
    }

    /// The value at which a block starts of the slowest variable.
    pub fn first_value(&self, block: usize) -> usize {
        let (_, count, step) = self.starts().next().expect("a cut has a variable");
        block / (self.blocks() / count) * step
    }

    /// Makes the blocks end where `count` says that each variable does.
    pub fn end_at(&mut self, graph: &mut Graph, count: impl Fn(&mut Graph, Var) -> Id) {
        let counts: Vec<Id> = self
            .outer
            .iter()
            .map(|&(var, _)| count(graph, var))
            .collect();
        self.counts = Numbers::new(graph, &counts);
    }

    /// The points that each block has at a launch, which are the first of a whole one.
    pub fn lens(&self, ints: &[i64]) -> Vec<usize> {
        let counts = self.counts.at(ints);
        let len = |mut block: usize| {
            let mut len = self.fast_points;
            for ((_, starts, step), count) in self.starts().rev().zip(counts.iter().rev()) {
                len *= step.min(count.saturating_sub(block % starts * step));
                block /= starts;
            }
            len
        };
        (0..self.blocks()).map(len).collect()
    }

    /// The variables that a block replaces, in terms of its number and [`Cut::within`].
    pub fn replacements(&self, graph: &mut Graph, block: Id) -> Vec<(Var, Id)> {
        let block = graph.clamp(block, 0, self.blocks() as i64 - 1);
        let counts: Vec<i64> = self.starts().map(|(_, count, _)| count as i64).collect();
        let vars = self.outer.iter().map(|&(var, _)| var);
        let mut pairs: Vec<_> = vars.zip(graph.unflatten(block, &counts)).collect();
        let (cut, within) = (&mut pairs[counts.len() - 1].1, graph.var(self.within[0]));
        *cut = graph.linear(&[(*cut, self.stretch as i64), (within, 1)], 0);
        pairs
    }

    /// Where the blocks start, given each variable's stride.
    pub fn spacing(&self, stride: &dyn Fn(Var) -> isize) -> Spacing {
        let starts = self.starts().rev();
        Spacing(
            starts
                .map(|(var, count, step)| (count, step as isize * stride(var)))
                .collect(),
        )
    }

    /// How far each point of a block lies from its first.
    pub fn offsets(&self, graph: &Graph, stride: &dyn Fn(Var) -> isize) -> Vec<isize> {
        let cut = (self.outer[self.outer.len() - 1].0, self.stretch);
        let fast = self.within[1..]
            .iter()
            .map(|&var| (var, graph.extent(var) as usize));
        std::iter::once(cut)
            .chain(fast)
            .fold(vec![0], |slower, (var, extent)| {
                let step = stride(var);
                (slower
                    .into_iter()
                    .flat_map(|first| (0..extent as isize).map(move |at| first + at * step)))
                .collect()
            })
    }
}

/// How many starts each variable of a [`Cut`] has and how far apart they are, the fastest first.
pub struct Spacing(Vec<(usize, isize)>);

impl Spacing {
    pub fn offset(&self, mut block: usize) -> isize {
        let mut offset = 0;
        for &(count, stride) in &self.0 {
            (block, offset) = (block / count, offset + (block % count) as isize * stride);
        }
        offset
    }
}
