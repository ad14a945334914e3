//! Decoding blocks of a packed factor with vector instructions: into a panel, or into dot products.

use std::array::from_fn;

use bytemuck::{cast_slice, cast_slice_mut};
use opforge_codegen::DType;
use opforge_codegen::ir::{Graph, Id, TensorId, Var};

use super::Product;
use super::format::{Bits, CODES, Format, Piece};
use crate::cpu::flatten::{self, Strides};
use crate::cpu::lanes::vectorized;
use crate::cpu::machine::{Arguments, Machine};
use crate::cpu::stage::{Sink, Stage};
use crate::cpu::{Buffer, Failure};

/// Sums that are under way at once, to hide the latency of each addition.
const CHAINS: usize = 4;

/// Its stages take the numbers of a block of the product, as a panel's does.
pub struct Decoder {
    lanes: usize,
    pieces: Vec<Piece>,
    /// The rows and the format's blocks in one block of the product.
    size: [usize; 2],
    /// Computes the numbers that vary. The constant ones follow those.
    numbers: Option<Stage>,
    varying: usize,
    constants: Vec<f32>,
    /// For each source, its tensor, the stride of its blocks, and what finds the starts of its rows.
    sources: Vec<(TensorId, usize, Stage)>,
    table: Option<Stage>,
}

impl Decoder {
    /// `pairs` place a block of the product, within which `rows` and `block` run.
    pub fn new(
        graph: &mut Graph,
        strides: &Strides,
        format: &Format,
        pairs: &[(Var, Id)],
        rows: &[Var],
        block: Var,
    ) -> Decoder {
        let mut values = format.numbers.clone();
        values.sort_by_key(|&id| graph.as_real(id).is_some());
        let mut pieces = format.pieces.clone();
        for number in pieces.iter_mut().flat_map(|piece| &mut piece.numbers) {
            *number = values
                .iter()
                .take_while(|&&id| id != format.numbers[*number])
                .count();
        }
        let constants = Vec::from_iter(
            values
                .iter()
                .filter_map(|&id| Some(graph.as_real(id)? as f32)),
        );
        values.truncate(values.len() - constants.len());
        flatten::substitute(graph, &mut values, pairs);
        let vars = [rows, &[block]].concat();
        let stored = |graph: &mut Graph, dtype: DType, vars: &[Var], value: Id| {
            let sink = Sink::Store {
                tensor: graph.new_map("part of a format", dtype, vec![vars.to_vec()], value),
                index: &[graph.flatten_vars(vars)],
                accumulate: false,
            };
            Stage::new(graph, strides, vars, value, sink, true)
        };
        let sources = format.sources.iter().map(|source| {
            let (mut start, first) = ([source.start], graph.int(0));
            flatten::substitute(graph, &mut start, pairs);
            flatten::substitute(graph, &mut start, &[(block, first)]);
            (
                source.tensor,
                source.stride,
                stored(graph, DType::I64, rows, start[0]),
            )
        });
        Decoder {
            sources: sources.collect(),
            lanes: format.lanes,
            pieces,
            size: [graph.points(rows), graph.extent(block)].map(|n| n as usize),
            numbers: (!values.is_empty())
                .then(|| Stage::of_several(graph, strides, &vars, &values)),
            varying: values.len(),
            constants,
            table: format
                .table
                .map(|(code, meaning)| stored(graph, DType::F32, &[code], meaning)),
        }
    }

    fn stages(&self) -> impl Iterator<Item = &Stage> {
        let starts = self.sources.iter().map(|source| &source.2);
        self.numbers.iter().chain(&self.table).chain(starts)
    }

    /// The terms of one of the format's blocks.
    fn period(&self) -> usize {
        self.lanes * self.pieces.len()
    }
}

/// What one thread holds of a block.
pub struct Decoding<'a> {
    decoder: &'a Decoder,
    machines: Vec<Machine<'a>>,
    numbers: Buffer,
    table: [f32; CODES],
    starts: Vec<Vec<i64>>,
    /// Stands for a row that lies outside its tensor.
    zeros: Vec<u8>,
}

/// One piece of each block of a row.
struct Run<'a> {
    /// For each of its bits, the bytes from the first block's on, and the stride of the blocks.
    bits: [(Bits, &'a [u8], usize); 2],
    numbers: [&'a [f32]; 3],
    table: &'a [f32; CODES],
}

impl<'a> Decoding<'a> {
    pub fn new(decoder: &'a Decoder) -> Result<Self, Failure> {
        let [rows, blocks] = decoder.size;
        let count = decoder.varying + decoder.constants.len();
        let mut numbers = Buffer::zeroed(count * rows * blocks * size_of::<f32>())?;
        let each = cast_slice_mut::<u8, f32>(numbers.bytes_mut()).chunks_mut(rows * blocks);
        (each.skip(decoder.varying).zip(&decoder.constants))
            .for_each(|(all, &value)| all.fill(value));
        let bits = decoder.pieces.iter().flat_map(|piece| &piece.bits);
        let reach = bits.map(|bits| bits.first + decoder.lanes).max();
        Ok(Decoding {
            machines: decoder
                .stages()
                .map(Stage::machine)
                .collect::<Result<_, _>>()?,
            decoder,
            numbers,
            table: [0.0; CODES],
            starts: vec![vec![0; rows]; decoder.sources.len()],
            zeros: vec![0; reach.unwrap_or(0)],
        })
    }

    /// Computes all but the codes of the block with these `numbers`.
    pub fn start(&mut self, product: &Product, arguments: Arguments, numbers: &[i64; 3]) {
        let decoder = self.decoder;
        let varying = decoder.numbers.as_ref().map(|_| self.numbers.bytes_mut());
        let table = decoder
            .table
            .as_ref()
            .map(|_| cast_slice_mut(&mut self.table));
        let starts = self.starts.iter_mut().map(|starts| cast_slice_mut(starts));
        let targets = varying.into_iter().chain(table).chain(starts);
        for ((stage, machine), target) in decoder.stages().zip(&mut self.machines).zip(targets) {
            let tensors = &product.tensors_for(stage, arguments, cast_slice(numbers));
            stage.run_alone(
                machine,
                Arguments {
                    tensors,
                    ..arguments
                },
                target,
            );
        }
    }

    /// Writes so many rows and terms, each row from the start of a row of the panel.
    pub fn fill(
        &self,
        product: &Product,
        arguments: Arguments,
        sizes: [usize; 2],
        panel: &mut [f32],
    ) {
        let pitch = self.decoder.size[1] * self.decoder.period();
        self.each_row(product, arguments, sizes, Fill { panel, pitch });
    }

    /// The sum over so many terms of each of so many rows, times the `vector`.
    pub fn dot(
        &self,
        product: &Product,
        arguments: Arguments,
        terms: usize,
        vector: &[f32],
        sums: &mut [f32],
    ) {
        self.each_row(
            product,
            arguments,
            [sums.len(), terms],
            Dot { vector, sums },
        );
    }

    fn each_row(
        &self,
        product: &Product,
        arguments: Arguments,
        sizes: [usize; 2],
        mut taker: impl Taker,
    ) {
        let sources = self.decoder.sources.iter();
        let memories = Vec::from_iter(sources.map(|source| product.argument(arguments, source.0)));
        vectorized(
            #[inline(always)]
            || match self.decoder.lanes {
                16 => self.rows::<16>(&memories, sizes, &mut taker),
                _ => self.rows::<8>(&memories, sizes, &mut taker),
            },
        );
    }

    #[inline(always)]
    fn rows<const L: usize>(
        &self,
        memories: &[&[u8]],
        [rows, terms]: [usize; 2],
        taker: &mut impl Taker,
    ) {
        let (decoder, numbers) = (self.decoder, cast_slice::<u8, f32>(self.numbers.bytes()));
        let ([all_rows, all_blocks], period) = (decoder.size, decoder.period());
        let blocks = terms / period;
        for row in 0..rows {
            let mut sums = [[0.0; L]; CHAINS];
            for (number, piece) in decoder.pieces.iter().enumerate() {
                let bytes = |bits: Bits| match usize::try_from(self.starts[bits.source][row]) {
                    Ok(start) => (
                        bits,
                        &memories[bits.source][start + bits.first..],
                        decoder.sources[bits.source].1,
                    ),
                    Err(_) => (bits, &self.zeros[..], 0),
                };
                let of_row = |at: usize| {
                    &numbers[(piece.numbers[at] * all_rows + row) * all_blocks..][..blocks]
                };
                let run = Run {
                    bits: [
                        bytes(piece.bits[0]),
                        bytes(piece.bits[piece.bits.len() - 1]),
                    ],
                    numbers: [of_row(0), of_row(1), of_row(2)],
                    table: &self.table,
                };
                let place = [row, number * L, period];
                match (piece.bits.len(), decoder.table.is_some()) {
                    (1, false) => taker.take::<L, false, false>(&run, place, &mut sums),
                    (1, true) => taker.take::<L, false, true>(&run, place, &mut sums),
                    (_, false) => taker.take::<L, true, false>(&run, place, &mut sums),
                    (_, true) => taker.take::<L, true, true>(&run, place, &mut sums),
                }
            }
            taker.end(row, &sums);
        }
    }
}

impl Run<'_> {
    fn blocks(&self) -> usize {
        self.numbers[0].len()
    }

    #[inline(always)]
    fn codes<const L: usize>(&self, which: usize, block: usize) -> [u32; L] {
        let (bits, bytes, stride) = self.bits[which];
        let (bytes, mut codes) = (&bytes[block * stride..][..L], [0; L]);
        for lane in 0..L {
            codes[lane] =
                (u32::from(bytes[lane]) >> bits.shift & bits.mask ^ bits.flip) << bits.weight;
        }
        codes
    }

    #[inline(always)]
    fn values<const L: usize, const TWO: bool, const TABLE: bool>(&self, block: usize) -> [f32; L] {
        let (low, high) = (
            self.codes::<L>(0, block),
            if TWO { self.codes(1, block) } else { [0; L] },
        );
        let [scale, zero, offset] = [
            self.numbers[0][block],
            self.numbers[1][block],
            self.numbers[2][block],
        ];
        let mut values = [0.0; L];
        for lane in 0..L {
            let code = low[lane] + high[lane];
            let meaning = if TABLE {
                self.table[code as usize % CODES]
            } else {
                code as i32 as f32 + zero
            };
            values[lane] = meaning.mul_add(scale, offset);
        }
        values
    }
}

/// What becomes of the decoded values.
trait Taker {
    /// `place` has the row, the run's first term and the terms of a block.
    fn take<const L: usize, const TWO: bool, const TABLE: bool>(
        &mut self,
        run: &Run,
        place: [usize; 3],
        sums: &mut [[f32; L]; CHAINS],
    );

    fn end<const L: usize>(&mut self, _row: usize, _sums: &[[f32; L]; CHAINS]) {}
}

struct Fill<'a> {
    panel: &'a mut [f32],
    pitch: usize,
}

impl Taker for Fill<'_> {
    #[inline(always)]
    fn take<const L: usize, const TWO: bool, const TABLE: bool>(
        &mut self,
        run: &Run,
        [row, first, period]: [usize; 3],
        _: &mut [[f32; L]; CHAINS],
    ) {
        let row = &mut self.panel[row * self.pitch + first..];
        for block in 0..run.blocks() {
            row[block * period..][..L].copy_from_slice(&run.values::<L, TWO, TABLE>(block));
        }
    }
}

struct Dot<'a> {
    vector: &'a [f32],
    sums: &'a mut [f32],
}

impl Taker for Dot<'_> {
    #[inline(always)]
    fn take<const L: usize, const TWO: bool, const TABLE: bool>(
        &mut self,
        run: &Run,
        [_, first, period]: [usize; 3],
        sums: &mut [[f32; L]; CHAINS],
    ) {
        let vector = &self.vector[first..];
        for block in 0..run.blocks() {
            let (values, terms) = (
                run.values::<L, TWO, TABLE>(block),
                &vector[block * period..][..L],
            );
            let mut sum = sums[0];
            for lane in 0..L {
                sum[lane] = values[lane].mul_add(terms[lane], sum[lane]);
            }
            *sums = [sums[1], sums[2], sums[3], sum];
        }
    }

    #[inline(always)]
    fn end<const L: usize>(&mut self, row: usize, [a, b, c, d]: &[[f32; L]; CHAINS]) {
        let lanes: [f32; L] = from_fn(|lane| (a[lane] + b[lane]) + (c[lane] + d[lane]));
        self.sums[row] = lanes.iter().sum();
    }
}
