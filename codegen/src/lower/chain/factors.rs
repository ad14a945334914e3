//! Where a chain's factors are: those of the rows for the whole kernel, and the columns' by stage.

use super::rows::Columns;
use super::{Block, row_of};
use crate::DType;
use crate::ir::{Graph, Id, Var};
use crate::kernel::{Lines, Place, Registers, SharedTile, Space};
use crate::lower::builder::Builder;
use crate::lower::matrix::Operand;
use crate::lower::pipeline::copy;
use crate::schedule::chain::Shape;
use crate::schedule::product::{Address, Order};
use crate::target::{Engine, LINE_BYTES, Spread, VECTOR_BYTES};
use crate::transform::chain::{Vector, within_span};

pub struct Factors<'a> {
    block: &'a Block<'a>,
    /// By inner product.
    pub of_rows: Vec<Operand>,
    /// The stages of each of the pass's vectors.
    vectors: Vec<(Space, Lines)>,
    scalars: Vec<Space>,
}

/// Lines along a vector, for so many rows or columns.
fn lines(shape: &Shape, count: i64, len: i64) -> Lines {
    let dtype = shape.matrix.element;
    let (length, room) = (shape.line(), shape.room(len));
    if shape.matrix.engine == Engine::Scalar {
        return Lines::padded(dtype, [count, room], 1, shape.pitch(len) - room);
    }
    Lines {
        dtype,
        size: [count, room],
        along: 1,
        length,
        pitch: length,
        swizzle: [1, 0],
    }
}

impl<'a> Factors<'a> {
    /// Starts the copies of the rows' factors, which arrive with those of the first step.
    pub fn new(b: &mut Builder, block: &'a Block) -> Self {
        let (pass, shape) = (block.pass, &block.pass.shape);
        let is_long = pass.chain.is_long(&b.g);
        let staged = |(vector, _): &(Vector, Id)| {
            let len = if is_long {
                shape.line()
            } else {
                b.g.extent(vector.along)
            };
            let lines = lines(shape, shape.step(), len);
            (b.shared(lines.dtype, shape.stages * lines.len()), lines)
        };
        let mut factors = Factors {
            block,
            vectors: pass.vectors.iter().map(staged).collect(),
            of_rows: Vec::new(),
            scalars: Vec::new(),
        };
        for inner in &pass.chain.inner {
            let operand = match shape.rows_in_registers {
                _ if is_long => Operand::Shared(factors.new_tile(b, shape.line(), shape.stages)),
                true => Operand::Registers(factors.in_registers(b, inner.factors[0])),
                false => Operand::Shared(factors.in_shared_memory(b, inner.factors[0])),
            };
            factors.of_rows.push(operand);
        }
        let staged = |_| b.shared(DType::F32, shape.stages * shape.step());
        factors.scalars = pass.scalars.iter().map(staged).collect();
        factors
    }

    /// How the block holds so many terms of its rows' factor.
    pub fn spread(&self, terms: i64) -> Spread {
        let Shape { matrix, rows, .. } = self.block.pass.shape;
        let [at_once, _, depth] = matrix.shape;
        (matrix.factor(0).over_registers(1, terms / depth, depth)).over_threads(
            0,
            rows / at_once,
            at_once,
        )
    }

    fn in_registers(&self, b: &mut Builder, vector: Vector) -> Registers {
        let len = b.g.extent(vector.along);
        let spread = self.spread(self.block.pass.shape.terms(len));
        let element = |register: i64| {
            let number = b.g.int(register);
            let [_, term] = self.block.multipliers.place(b, &spread, number);
            let row = &self.block.rows.own[row_of(register as usize)];
            let value = element(&mut b.g, vector, &row.pairs, term);
            b.lowered(value)
        };
        let values = Vec::from_iter((0..spread.len()).map(element));
        b.compute(&values);
        Registers { spread, values }
    }

    /// The first of so many tiles of the rows' vectors.
    fn new_tile(&self, b: &mut Builder, len: i64, count: i64) -> SharedTile {
        let shape = &self.block.pass.shape;
        let lines = lines(shape, shape.rows, len);
        SharedTile {
            space: b.shared(lines.dtype, count * lines.len()),
            start: b.g.int(0),
            lines,
        }
    }

    fn in_shared_memory(&self, b: &mut Builder, vector: Vector) -> SharedTile {
        let (tile, start) = (self.new_tile(b, b.g.extent(vector.along), 1), b.g.int(0));
        self.copy_rows(b, (vector, start), &tile);
        tile
    }

    fn copy_rows(&self, b: &mut Builder, from: (Vector, Id), to: &SharedTile) {
        self.copy_lines(b, from, to, &|g, line| {
            (self.block.rows.at(g, line).pairs, g.bool(true))
        });
    }

    /// One stage of both factors of a long product.
    pub fn pieces(&self, b: &mut Builder, stage: Id) -> [SharedTile; 2] {
        let [Operand::Shared(mut of_rows)] = self.of_rows[..] else {
            unreachable!("a long product is its chain's only one");
        };
        of_rows.start = b.g.scale(stage, of_rows.lines.len());
        [
            of_rows,
            self.tile(b, self.block.pass.vectors[0].0, stage, 0),
        ]
    }

    pub fn fill_pieces(&self, b: &mut Builder, stage: Id, columns: &Columns, piece: Id) {
        let (pass, [of_rows, _]) = (self.block.pass, self.pieces(b, stage));
        let start = b.g.scale(piece, pass.shape.line());
        self.copy_rows(b, (pass.chain.inner[0].factors[0], start), &of_rows);
        self.fill(b, stage, columns, start);
    }

    /// One stage of a vector, by column and then along the vector, from the column `first` on.
    pub fn tile(&self, b: &mut Builder, vector: Vector, stage: Id, first: i64) -> SharedTile {
        let mut known = self.block.pass.vectors.iter();
        let place = known.position(|each| each.0 == vector);
        let (space, lines) = self.vectors[place.expect("a pass lists its vectors")];
        let start = b.g.linear(&[(stage, lines.len())], first * lines.pitch);
        SharedTile {
            space,
            start,
            lines,
        }
    }

    /// Where one of the pass's scalars is, for a column of a stage.
    pub fn scalar(&self, g: &mut Graph, number: usize, stage: Id, column: Id) -> Place {
        let (at, always) = (
            g.linear(&[(stage, self.block.pass.shape.step()), (column, 1)], 0),
            g.bool(true),
        );
        Place::new(g, self.scalars[number], at, always)
    }

    /// Copies the columns' vectors from their element `start` on, and their scalars.
    pub fn fill(&self, b: &mut Builder, stage: Id, columns: &Columns, start: Id) {
        let (pass, rows) = (self.block.pass, &self.block.rows);
        let (
            var,
            &Columns {
                ref pairs, first, ..
            },
        ) = (pass.chain.column(), columns);
        let column = |g: &mut Graph, line: Id| {
            let column = g.add(first, line);
            let counts = match pass.chain.is_guarded {
                true => within_span(g, rows.some, column),
                false => g.below(column, g.extent(var)),
            };
            ([&pairs[..], &[(var, column)]].concat(), counts)
        };
        for &(vector, value) in &pass.vectors {
            let tile = self.tile(b, vector, stage, 0);
            self.copy_lines(b, (Vector { value, ..vector }, start), &tile, &column);
        }
        let count = b.g.int(pass.shape.step());
        if !pass.scalars.is_empty() {
            b.within(b.thread, count, |b, line| {
                let (pairs, counts) = column(&mut b.g, line);
                for (number, &(_, read)) in pass.scalars.iter().enumerate() {
                    let (read, to) = (
                        b.g.substitute(read, &pairs),
                        self.scalar(&mut b.g, number, stage, line),
                    );
                    let from = source(b, read, counts).expect("a scalar is a read");
                    copy(b, [from, to], 1, true, self.block.target);
                }
            });
        }
    }

    /// Threads take the runs of a line side by side. `line` gives the variables' values for one, and
    /// whether it is to be read at all.
    fn copy_lines(
        &self,
        b: &mut Builder,
        (vector, start): (Vector, Id),
        to: &SharedTile,
        line: &Line,
    ) {
        let (width, [count, room]) = (to.lines.chunk(), to.lines.size);
        let (len, in_panel) = (b.g.extent(vector.along), LINE_BYTES / VECTOR_BYTES);
        let order = Order::ending_with(&b.g, &[], vector.along, width);
        let in_runs = Address::of(&mut b.g, b.memory, vector.value).is_some_and(|address| {
            // A vector that was written out first has zeros up to a whole run.
            let is_padded = b.g.tensor(address.tensor).shape.last() == Some(&order.size())
                && self.is_packed(vector.value);
            b.g.tensor(address.tensor).dtype == to.lines.dtype
                && (is_padded || address.runs_along(&b.g, &order, width))
        });
        let at_once = b.threads() / in_panel;
        let (own_line, run) = (
            b.g.div_by(b.thread, in_panel),
            b.g.mod_by(b.thread, in_panel),
        );
        let (mut copies, mut writes) = (Vec::new(), Vec::new());
        for first in (0..count).step_by(at_once as usize) {
            let number = b.g.offset(own_line, first);
            let (exists, (pairs, counts)) = (b.g.below(number, count), line(&mut b.g, number));
            for panel in (0..room).step_by((in_panel * width) as usize) {
                let term = b.g.linear(&[(run, width)], panel);
                let place = to.element_if(&mut b.g, [number, term], exists);
                let term = b.g.add(start, term);
                if in_runs {
                    let read = b.g.substitute(
                        vector.value,
                        &[&pairs[..], &[(vector.along, term)]].concat(),
                    );
                    let inside = b.g.below(term, len);
                    let counts = b.g.and(counts, inside);
                    if let Some(from) = source(b, read, counts) {
                        copies.push([from, place]);
                        continue;
                    }
                }
                for offset in 0..width {
                    let term = b.g.offset(term, offset);
                    let value = element(&mut b.g, vector, &pairs, term);
                    let value = b.g.guarded(counts, value);
                    writes.push((place.shifted(offset), b.lowered(value)));
                }
            }
        }
        // Addresses that are looked up are then all in flight at once.
        b.compute(&Vec::from_iter(
            copies.iter().flat_map(|[from, _]| [from.base, from.guard]),
        ));
        for places in copies {
            copy(b, places, width, false, self.block.target);
        }
        b.write(&writes);
    }

    fn is_packed(&self, read: Id) -> bool {
        let mut vectors = self.block.pass.vectors.iter();
        vectors.any(|&(vector, own)| own == read && own != vector.value)
    }
}

type Line<'f> = dyn Fn(&mut Graph, Id) -> (Vec<(Var, Id)>, Id) + 'f;

/// One element of a vector, or zero past its end.
fn element(g: &mut Graph, vector: Vector, pairs: &[(Var, Id)], term: Id) -> Id {
    let value = g.substitute(vector.value, &[pairs, &[(vector.along, term)]].concat());
    let exists = g.below(term, g.extent(vector.along));
    g.guarded(exists, value)
}

/// The place of a guarded read, which is made only where it `counts`.
fn source(b: &mut Builder, read: Id, counts: Id) -> Option<Place> {
    let (guard, read) = b.g.as_guarded(read);
    let guard = b.g.and(guard, counts);
    b.place_of(read, guard)
}
