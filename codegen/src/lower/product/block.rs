//! Which part of a product a block computes.

use crate::ir::{Graph, Id, IntOp, Substitution, Var, ceil_div};
use crate::kernel::{Place, Space};
use crate::lower::builder::Builder;
use crate::schedule::product::{Address, Order, Outlet, Tiles};

pub struct Block<'a> {
    pub tiles: &'a Tiles,
    /// The values of the batch variables, and of the split.
    pub batch: Vec<(Var, Id)>,
    /// Which tile of the rows, and of the columns.
    pub numbers: [Id; 2],
    /// Its steps of the sum, as a range.
    pub steps: [Id; 2],
}

impl<'a> Block<'a> {
    pub fn new(b: &mut Builder, tiles: &'a Tiles) -> Self {
        let (blocking, product) = (&tiles.blocking, &tiles.product);
        b.walks(b.block);
        let g = &mut b.g;
        // Neighbouring blocks share a tile of the larger operand, which is then read from memory once.
        let counts = blocking.tiles();
        let larger =
            usize::from(blocking.operands[1].outer.size() > blocking.operands[0].outer.size());
        let batch = Order::of(g, &product.batch);
        let phases = product.phase.map_or(1, |phase| g.extent(phase));
        let sizes = [
            blocking.splits,
            batch.size(),
            counts[larger],
            counts[1 - larger],
            phases,
        ];
        let parts = g.unflatten(b.block, &sizes);
        let phase = Vec::from_iter(product.phase.map(|phase| (phase, parts[4])));

        let steps = g.int(blocking.steps());
        let end = Block::steps_of(g, tiles, parts[1], &phase).unwrap_or(steps);
        let numbers = [parts[2 + larger], parts[3 - larger]];
        let mut block = Block::at_tile(g, tiles, [parts[0], parts[1]], numbers, end);
        block.batch.extend(phase);
        let end = block.end_at_lengths(b, block.steps[1]);
        block.steps[1] = b.lowered(end);
        block
    }

    /// The steps of one matrix of the batch, if not all have the same.
    pub fn steps_of(g: &mut Graph, tiles: &Tiles, matrix: Id, phase: &[(Var, Id)]) -> Option<Id> {
        let (blocking, (taps, _)) = (&tiles.blocking, tiles.product.taps?);
        let batch = Order::of(g, &tiles.product.batch).at(g, matrix);
        let taps = g.substitute(taps, &[phase, &batch].concat());
        let per_tap = blocking.summed.size() / blocking.summed.0[0].1;
        let terms = g.linear(&[(taps, per_tap)], blocking.tile.depth - 1);
        Some(g.div_by(terms, blocking.tile.depth))
    }

    /// One split of a tile of one matrix of the batch, whose whole sum has so many `steps`.
    pub fn at_tile(
        g: &mut Graph,
        tiles: &'a Tiles,
        [split, matrix]: [Id; 2],
        numbers: [Id; 2],
        steps: Id,
    ) -> Self {
        let mut batch = Order::of(g, &tiles.product.batch).at(g, matrix);
        batch.extend(tiles.split.map(|var| (var, split)));
        let per_split = ceil_div(tiles.blocking.steps(), tiles.blocking.splits);
        let first = g.scale(split, per_split);
        let next = g.offset(first, per_split);
        Block {
            tiles,
            batch,
            numbers,
            steps: [first, g.int_op(IntOp::Min, next, steps)],
        }
    }

    /// How many steps it takes; none, if this is negative.
    pub fn count(&self, g: &mut Graph) -> Id {
        g.sub(self.steps[1], self.steps[0])
    }

    /// Where it stands among all values of some batch variables.
    pub fn place_in(&self, g: &mut Graph, vars: &[Var]) -> Id {
        let position = g.flatten_vars(vars);
        g.substitute(position, &self.batch)
    }

    /// Where the result at a place in the tile goes.
    pub fn destination(&self, b: &mut Builder, address: &Address, place: [Id; 2]) -> Place {
        let g = &mut b.g;
        let position = self.position(g, place);
        let (mut here, real) = self.at(g, position);
        let inside = here.apply(g, address.guard);
        // Where positions step evenly, they need not be taken apart and put together again.
        let (mut rest, mut terms) = (address.offset, Vec::new());
        for (operand, position) in self.tiles.blocking.operands.iter().zip(position) {
            if let Some(stride) = address.stride_through(g, &operand.outer) {
                let declared = operand.outer.position(g);
                rest = g.linear(&[(rest, 1), (declared, -stride)], 0);
                terms.push((position, stride));
            }
        }
        terms.push((here.apply(g, rest), 1));
        let [offset, valid] = [g.linear(&terms, 0), g.and(real, inside)];
        let [offset, valid] = [offset, valid].map(|id| b.lowered(id));
        Place::new(&mut b.g, Space::Global(address.tensor), offset, valid)
    }

    /// An outlet's value at a place in the tile, given the sums there.
    pub fn result(&self, b: &mut Builder, outlet: &Outlet, place: [Id; 2], sums: &[Id]) -> Id {
        let g = &mut b.g;
        let (value, position) = (
            self.tiles.company.value(g, outlet, sums),
            self.position(g, place),
        );
        let value = self.at(g, position).0.apply(g, value);
        b.lowered(value)
    }

    /// `end`, less the steps whose terms all lie beyond the lengths; none if all results do.
    fn end_at_lengths(&self, b: &mut Builder, mut end: Id) -> Id {
        let (blocking, g) = (&self.tiles.blocking, &mut b.g);
        let product = &self.tiles.product;
        if !g.tensor(product.tensor).has_lengths()
            && !product.factors.iter().any(|&id| g.has_lengths(id))
        {
            return end;
        }
        let of_block = g.free_vars(b.block).to_vec();
        let of_block = |var: Var| of_block.contains(&var);
        let (size, depth) = (blocking.part().size, blocking.tile.depth);
        let vars = [size[0], size[1], blocking.steps(), depth].map(|extent| g.new_var(extent));
        let [row, column, step, term] = vars.map(|var| g.var(var));
        let position = self.position(g, [row, column]);
        let mut here = self.at(g, position).0;

        let term = g.linear(&[(step, depth), (term, 1)], 0);
        let summed = blocking.summed.at(g, term);
        let limits = product.factors.map(|factor| {
            let guard = g.as_guarded(factor).0;
            let guard = g.substitute(guard, &summed);
            let guard = here.apply(g, guard);
            g.limit(guard, vars[2], &of_block)
        });
        if let [Some(left), Some(right)] = limits {
            let last = g.int_op(IntOp::Max, left, right);
            end = g.int_op(IntOp::Min, end, last);
        }
        let stored = product.output(g, b.memory).guard;
        let stored = here.apply(g, stored);
        let needed = g.implied_by_lengths(stored, &of_block);
        g.guarded(needed, end)
    }

    /// The number among all runs of `width` rows (0) or columns (1) of one of the tile's.
    pub fn run(&self, g: &mut Graph, side: usize, width: i64, run: Id) -> Id {
        let runs = self.tiles.blocking.part().size[side] / width;
        g.linear(&[(self.numbers[side], runs), (run, 1)], 0)
    }

    /// The position among all rows and columns of a place in the tile.
    pub fn position(&self, g: &mut Graph, place: [Id; 2]) -> [Id; 2] {
        [0, 1].map(|side| self.run(g, side, 1, place[side]))
    }

    /// The output variables at a position, and whether there is such an element.
    pub fn at(&self, g: &mut Graph, position: [Id; 2]) -> (Substitution, Id) {
        let (mut pairs, mut real) = (self.batch.clone(), Vec::new());
        for (operand, position) in self.tiles.blocking.operands.iter().zip(position) {
            pairs.extend(operand.outer.at(g, position));
            real.push(operand.outer.holds(g, position));
        }
        (Substitution::new(pairs), g.all(real))
    }
}
