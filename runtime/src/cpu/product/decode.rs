//! Decoding one block of a product's packed factor: into a panel, or into dot products.

use std::array::from_fn;

use bytemuck::{cast_slice, cast_slice_mut};
use opforge_codegen::DType;
use opforge_codegen::ir::{Graph, Id, TensorId, Var};

use super::Product;
use super::format::{CODES, Format, LANES, Piece};
use super::vectors::{ROWS, Rows, Use, VECTORS};
use crate::cpu::flatten::{self, Strides};
use crate::cpu::machine::{Arguments, Machine};
use crate::cpu::stage::{Sink, Stage};
use crate::cpu::{Buffer, Failure};

/// Its stages take the numbers of a block of the product, as a panel's does.
pub struct Decoder {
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
        LANES * self.pieces.len()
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

impl<'a> Decoding<'a> {
    pub fn new(decoder: &'a Decoder) -> Result<Self, Failure> {
        let [rows, blocks] = decoder.size;
        let count = decoder.varying + decoder.constants.len();
        let mut numbers = Buffer::zeroed((count * rows + ROWS) * blocks * size_of::<f32>())?;
        let each = cast_slice_mut::<u8, f32>(numbers.bytes_mut()).chunks_mut(rows * blocks);
        (each.skip(decoder.varying).zip(&decoder.constants))
            .for_each(|(all, &value)| all.fill(value));
        let bits = decoder.pieces.iter().flat_map(|piece| &piece.bits);
        let reach = bits
            .map(|bits| bits.first + LANES + blocks * decoder.sources[bits.source].1)
            .max();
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

    /// Writes so many rows and terms, each row from the start of a row of the panel. That must have
    /// room for whole groups of rows.
    pub fn fill(
        &self,
        product: &Product,
        arguments: Arguments,
        sizes: [usize; 2],
        panel: &mut [f32],
    ) {
        let pitch = self.decoder.size[1] * self.decoder.period();
        self.each_group(product, arguments, sizes, |first, rows| {
            let panel = &mut panel[first * pitch..];
            rows.decode(Use::Store { panel, pitch });
        });
    }

    /// Gives `take` each vector's number, a row, and their dot product.
    pub fn dot(
        &self,
        product: &Product,
        arguments: Arguments,
        sizes: [usize; 2],
        vectors: &[&[f32]],
        mut take: impl FnMut(usize, usize, f32),
    ) {
        self.each_group(product, arguments, sizes, |first, rows| {
            for (number, some) in vectors.chunks(VECTORS).enumerate() {
                let (vectors, count) = (from_fn(|at| some[at % some.len()]), some.len());
                let mut sums = [[0.0; ROWS]; VECTORS];
                rows.decode(Use::Dot {
                    vectors,
                    count,
                    sums: &mut sums,
                });
                for (vector, sums) in sums.iter().enumerate().take(count) {
                    for (row, &sum) in (first..sizes[0]).zip(sums) {
                        take(number * VECTORS + vector, row, sum);
                    }
                }
            }
        });
    }

    /// The last group may reach past the rows, into what stands for those outside a tensor.
    fn each_group(
        &self,
        product: &Product,
        arguments: Arguments,
        [rows, terms]: [usize; 2],
        mut visit: impl FnMut(usize, &Rows),
    ) {
        let (decoder, mut sources) = (self.decoder, Vec::new());
        let memories = Vec::from_iter(
            decoder
                .sources
                .iter()
                .map(|source| product.argument(arguments, source.0)),
        );
        let [all_rows, all_blocks] = decoder.size;
        for first in (0..rows).step_by(ROWS) {
            sources.clear();
            for ((starts, memory), source) in
                self.starts.iter().zip(&memories).zip(&decoder.sources)
            {
                let start = |row: usize| usize::try_from(*starts[..rows].get(row)?).ok();
                let bytes =
                    from_fn(|row| start(first + row).map_or(&self.zeros[..], |at| &memory[at..]));
                sources.push((bytes, source.1));
            }
            let group = Rows {
                pieces: &decoder.pieces,
                blocks: terms / decoder.period(),
                sources: &sources,
                numbers: &cast_slice(self.numbers.bytes())[first * all_blocks..],
                strides: [all_rows * all_blocks, all_blocks],
                table: decoder.table.as_ref().map(|_| &self.table),
            };
            visit(first, &group);
        }
    }
}
