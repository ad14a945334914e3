//! From a streamed tile's sums to its outlets, with the epilogue in registers.
//!
//! Each warp puts its results into boxes of its own, which the copy engine stores while the next
//! tile is multiplied. Threads store whatever does not make a whole box.

use std::collections::BTreeMap;

use super::block::Block;
use crate::DType;
use crate::ir::{Id, Node};
use crate::kernel::{Bulk, Lines, Place, Registers, SharedTile, Space, Statement};
use crate::lower::builder::Builder;
use crate::lower::matrix::Multipliers;
use crate::schedule::product::{Address, Order, Outlet, Stream, Tiles, View};
use crate::target::{LINE_BYTES, Spread, WARP};

/// The columns that a warp finishes at a time: one box of 16-bit results.
const PIECE_COLUMNS: i64 = 64;
/// The registers that the loop and one piece's work take, beside the sums.
const WORKING_REGISTERS: i64 = 56;

/// Each warp's boxes, seen as each type that is stored through them.
pub struct Buffers {
    count: i64,
    spaces: Vec<(DType, Space)>,
}

impl Buffers {
    pub fn new(b: &mut Builder, tiles: &Tiles, stream: Stream) -> Buffers {
        let bytes = tiles.blocking.tile.threads() / WARP * stream.buffers * Stream::BOX_BYTES;
        let mut spaces: Vec<(DType, Space)> = Vec::new();
        for outlet in &tiles.company.outlets {
            let dtype = b.g.tensor(outlet.tensor).dtype;
            let is_new = spaces.iter().all(|each| each.0 != dtype);
            if is_new && bytes > 0 && matches!(dtype.size(), 2 | 4) {
                let len = bytes / dtype.size() as i64;
                let space = match spaces.first() {
                    Some(&(_, first)) => b.shared_over(first, dtype, len),
                    None => b.shared(dtype, len),
                };
                spaces.push((dtype, space));
            }
        }
        let count = stream.buffers;
        Buffers { count, spaces }
    }
}

/// The registers of one sum that hold some rows and columns of a warp's.
struct Piece {
    /// Counted from the warp's first.
    corner: [i64; 2],
    registers: Vec<i64>,
    /// What the epilogue reads for them, and the registers that this takes.
    reads: Vec<Id>,
    words: i64,
}

pub struct Delivery<'a> {
    block: &'a Block<'a>,
    multipliers: Multipliers,
    buffers: &'a Buffers,
    /// Of one sum.
    spread: Spread,
    pieces: Vec<Piece>,
    /// How many pieces' reads have been issued, and the registers that are left for more.
    read: usize,
    room: i64,
    boxes_stored: i64,
}

impl<'a> Delivery<'a> {
    pub fn new(
        b: &mut Builder,
        block: &'a Block,
        multipliers: Multipliers,
        buffers: &'a Buffers,
    ) -> Self {
        let (blocking, company) = (&block.tiles.blocking, &block.tiles.company);
        let spread = blocking.one_sum();
        let mut by_corner: BTreeMap<[i64; 2], Vec<i64>> = BTreeMap::new();
        for register in 0..spread.len() {
            let [row, column] = spread.at(0, register);
            let corner = [
                row - row % Stream::BOX_LINES,
                column - column % PIECE_COLUMNS,
            ];
            by_corner.entry(corner).or_default().push(register);
        }
        let mut loads = company.epilogue(&b.g);
        loads.retain(|&id| {
            let is_early = || !(b.g.reachable(&[id]).iter()).any(|id| company.sums().contains(id));
            matches!(b.g.node(id), Node::Load(..)) && is_early()
        });
        let piece = |(corner, registers): ([i64; 2], Vec<i64>)| {
            let mut reads = BTreeMap::new();
            for &register in registers.iter().filter(|_| !loads.is_empty()) {
                let register = b.g.int(register);
                let place = multipliers.place(b, &spread, register);
                let position = block.position(&mut b.g, place);
                let mut here = block.at(&mut b.g, position).0;
                for &load in &loads {
                    let tensor = b.g.tensors_read(&[load]).pop().expect("a load reads");
                    let read = here.apply(&mut b.g, load);
                    reads.insert(b.lowered(read), b.g.tensor(tensor).dtype.size() as i64);
                }
            }
            Piece {
                corner,
                registers,
                words: reads.values().sum::<i64>() / 4,
                reads: reads.into_keys().collect(),
            }
        };
        Delivery {
            block,
            multipliers,
            buffers,
            pieces: by_corner.into_iter().map(piece).collect(),
            spread,
            read: 0,
            room: blocking.tile.spare_registers() - WORKING_REGISTERS,
            boxes_stored: 0,
        }
    }

    /// Issues as many of the epilogue's reads as there are registers for.
    pub fn read_ahead(&mut self, b: &mut Builder) {
        while let Some(piece) = self.pieces.get(self.read)
            && piece.words <= self.room
        {
            b.compute(&piece.reads);
            (self.read, self.room) = (self.read + 1, self.room - piece.words);
        }
    }

    pub fn deliver(&mut self, b: &mut Builder, sums: &Registers) {
        let tiles = self.block.tiles;
        let exit = |outlet| {
            let address = tiles.address(&mut b.g, b.memory, outlet);
            let boxed = self.view(b, &address);
            (outlet, address, boxed)
        };
        let exits = Vec::from_iter(tiles.company.outlets.iter().map(exit));
        for number in 0..self.pieces.len() {
            for (outlet, address, boxed) in &exits {
                let mut left = self.results(b, number, outlet, sums);
                if let Some((view, space)) = boxed {
                    self.store_boxes(b, number, view, *space, &mut left);
                }
                let write = |(register, value): (i64, Id)| {
                    let register = b.g.int(register);
                    let place = self.multipliers.place(b, &self.spread, register);
                    (self.block.destination(b, address, place), value)
                };
                let writes = Vec::from_iter(left.into_iter().map(write));
                b.write(&writes);
            }
            let piece = &self.pieces[number];
            self.room += piece.registers.len() as i64 * tiles.company.sums().len() as i64;
            self.room += if number < self.read { piece.words } else { 0 };
            self.read = self.read.max(number + 1);
            self.read_ahead(b);
        }
    }

    /// The outlet's window and its buffers, if boxes can be stored to it.
    fn view(&self, b: &mut Builder, address: &Address) -> Option<(View, Space)> {
        let (tiles, dtype) = (self.block.tiles, b.g.tensor(address.tensor).dtype);
        let &(_, space) = self.buffers.spaces.iter().find(|each| each.0 == dtype)?;
        let [rows, columns] = tiles.blocking.operands.each_ref().map(|each| &each.outer);
        let batch = Order::of(&b.g, &tiles.matrices());
        let view = View::of(&mut b.g, b.memory, address, [columns, rows, &batch], &[])?;
        let [along, across] = view.grain();
        let fits = along % tiles.blocking.part().size[1] == 0 && across % Stream::BOX_LINES == 0;
        let is_replaced = !b.memory.accumulates(address.tensor);
        (fits && is_replaced && view.ends_aligned(&b.g)).then_some((view, space))
    }

    /// The outlet's value for each register of a piece.
    fn results(
        &self,
        b: &mut Builder,
        piece: usize,
        outlet: &Outlet,
        sums: &Registers,
    ) -> Vec<(i64, Id)> {
        let result = |&register: &i64| {
            let totals = sums.values.iter().skip(register as usize);
            let totals = Vec::from_iter(totals.step_by(self.spread.len() as usize).copied());
            let number = b.g.int(register);
            let place = self.multipliers.place(b, &self.spread, number);
            (register, self.block.result(b, outlet, place, &totals))
        };
        self.pieces[piece].registers.iter().map(result).collect()
    }

    /// Takes from `results` those that make whole boxes.
    fn store_boxes(
        &mut self,
        b: &mut Builder,
        piece: usize,
        view: &View,
        space: Space,
        results: &mut Vec<(i64, Id)>,
    ) {
        let dtype = b.array(space).dtype;
        let width = LINE_BYTES / dtype.size() as i64;
        let lines = Lines {
            swizzle: [1, 0],
            ..Lines::padded(dtype, [Stream::BOX_LINES, width], 1, 0)
        };
        let [row, first] = self.pieces[piece].corner;
        let end = (first + PIECE_COLUMNS).min(self.block.tiles.blocking.part().own[1]);
        for column in (first..=end - width).step_by(width as usize) {
            let buffer = self.boxes_stored % self.buffers.count;
            let warp = self.multipliers.warp(b);
            let start = b.g.linear(
                &[(warp, self.buffers.count * lines.len())],
                buffer * lines.len(),
            );
            let tile = SharedTile {
                space,
                start,
                lines,
            };
            let is_inside = |each: &mut (i64, Id)| self.spread.at(0, each.0)[1] < column + width;
            let write = |(register, value): (i64, Id)| {
                let (lane, register) = (b.lane(), b.g.int(register));
                let place = self.spread.place(&mut b.g, lane, register);
                let place = [b.g.offset(place[0], -row), b.g.offset(place[1], -column)];
                (tile.element(&mut b.g, place), value)
            };
            let writes: Vec<(Place, Id)> = results.extract_if(.., is_inside).map(write).collect();
            b.compute(&Vec::from_iter(writes.iter().map(|each| each.1)));
            self.await_buffer(b);
            b.write(&writes);
            b.push(Statement::Publish);
            b.push(Statement::WarpBarrier);

            let [top, left] = self.multipliers.corner_of_warp(b, &self.spread);
            let g = &mut b.g;
            let place = [g.offset(top, row), g.offset(left, column)];
            let [across, along] = self.block.position(g, place);
            let matrix = self.block.place_in(g, &self.block.tiles.matrices());
            let (to, always) = (
                view.corner(g, [along, across, matrix], Stream::BOX_LINES),
                g.bool(true),
            );
            let from = Place::new(g, space, start, always);
            b.push(Statement::Bulk(Bulk::Store { from, to }));
            self.boxes_stored += 1;
        }
    }

    /// A tile starts with all buffers free, so that each of its boxes has the same one every time.
    fn await_buffer(&self, b: &mut Builder) {
        let pending = match self.boxes_stored {
            0 => 0,
            stored if stored < self.buffers.count => return,
            _ => self.buffers.count - 1,
        };
        b.push(Statement::Bulk(Bulk::AwaitStores { pending }));
        b.push(Statement::WarpBarrier);
    }
}
