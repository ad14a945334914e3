//! The kernel of a streamed product. One thread fetches boxes of both factors into a ring of stages,
//! and runs on into the next tile while the others multiply and deliver this one.

use super::block::Block;
use super::deliver::{Buffers, Delivery};
use super::promote::await_step;
use super::tour::Tour;
use super::{Stages, rider};
use crate::ir::{Graph, Id, Type, ceil_div};
use crate::kernel::{Bulk, Kernel, Place, Registers, SharedTile, Statement};
use crate::lower::builder::{Builder, Carried};
use crate::lower::matrix::{Multipliers, Operand};
use crate::lower::ring::Ring;
use crate::schedule::Memory;
use crate::schedule::product::{Stream, Tiles};
use crate::target::{Engine, Target, WARP};

pub fn lower(
    graph: &Graph,
    memory: &Memory,
    tiles: &Tiles,
    stream: Stream,
    target: Target,
) -> Kernel {
    let (blocking, tile) = (&tiles.blocking, &tiles.blocking.tile);
    let multiplying = tile.threads();
    let threads = multiplying + Engine::Wgmma.team();
    let room = (i64::from(target.multiprocessors) / stream.peers).max(1) * stream.peers;
    // As few blocks as take no more rounds: the others would only wait.
    let rounds = ceil_div(blocking.blocks(), room);
    let blocks = ceil_div(blocking.blocks(), rounds * stream.peers) * stream.peers;
    let mut builder = Builder::new(graph, memory, blocks, threads);
    let b = &mut builder;

    let stages = Stages::new(b, blocking);
    let buffers = Buffers::new(b, tiles, stream);
    let riding = tiles.rider.as_ref().map_or(0, |_| rider::THREADS);
    let ring = Ring::new(b, tile.stages, (multiplying + riding) / WARP * stream.peers);
    b.push(Statement::Barrier);
    let tour = Tour::new(b, tiles, stream);
    let start = ring.start(b);

    let registers = tile.registers_by_role();
    b.role(0..multiplying, registers.map(|each| each[0]), |b| {
        let multipliers = Multipliers::new(b, tile.matrix);
        tour.run(b, start, |b, block, turn| {
            let mut delivery = Delivery::new(b, block, multipliers, &buffers);
            delivery.read_ahead(b);
            let (turn, sums) = block.multiply(b, multipliers, &stages, &ring, turn);
            delivery.deliver(b, &sums);
            turn
        });
        b.push(Statement::Bulk(Bulk::AwaitStores { pending: 0 }));
    });
    b.role(multiplying..threads, registers.map(|each| each[1]), |b| {
        b.role(multiplying..multiplying + 1, None, |b| {
            let turn = tour.run(b, start, |b, block, turn| {
                let steps = block.count(&mut b.g);
                b.fold(steps, 1, &[ring.carried(turn)], |b, index, state| {
                    b.walks(index);
                    let step = b.g.add(block.steps[0], index);
                    let (stage, signal) = ring.acquire(b, state[0], tile.stage_bytes());
                    for (side, to) in stages.at(b, stage).iter().enumerate() {
                        block.fetch(b, side, [step, tour.rank], to, signal);
                    }
                    vec![ring.next(b, state[0])]
                })[0]
            });
            if stream.peers > 1 {
                ring.await_all_free(b, turn);
            }
        });
        if let Some(rider) = &tiles.rider {
            b.role(threads - riding..threads, None, |b| {
                tour.run(b, start, |b, block, turn| {
                    block.ride(b, rider, &stages, &ring, turn)
                });
            });
        }
    });
    Kernel {
        peers: stream.peers,
        ..builder.finish(Some(1))
    }
}

impl Block<'_> {
    /// Fetches one step of the factors on `side`. Peers that share them fetch a share each, for all.
    fn fetch(
        &self,
        b: &mut Builder,
        side: usize,
        [step, rank]: [Id; 2],
        to: &SharedTile,
        signal: Place,
    ) {
        let (blocking, product) = (&self.tiles.blocking, &self.tiles.product);
        let (operand, tile) = (&blocking.operands[side], &blocking.tile);
        let (size, depth) = (blocking.part().size[side], tile.depth);
        let sharers = tile.peers_along(1 - side);
        let (boxes, lines) = match operand.along_depth {
            true => (1, size / sharers),
            false => (size / depth, depth / sharers),
        };
        for (part, &factor) in (0..).zip(&self.tiles.factors[side]) {
            let view = operand.view(&mut b.g, b.memory, product, factor, &blocking.summed);
            let view = view.expect("a streamed tile is offered only for factors that have views");
            for panel in 0..boxes {
                let g = &mut b.g;
                let (line, first) = (
                    g.scale(rank, lines * i64::from(sharers > 1)),
                    g.int(panel * depth),
                );
                let positions = [g.scale(step, depth), self.run(g, side, 1, first)];
                let [along, across] = match operand.along_depth {
                    true => positions,
                    false => [positions[1], positions[0]],
                };
                let positions = [along, g.add(across, line), self.place_in(g, &product.batch)];
                let mut from = view.corner(g, positions, lines);
                if from.at.iter().any(|&at| !g.tensors_read(&[at]).is_empty()) {
                    from.at.iter_mut().for_each(|at| *at = b.lowered(*at));
                }
                let g = &mut b.g;
                let earlier = (part * size + panel * depth) * depth;
                let (address, always) = (
                    g.linear(&[(to.start, 1), (line, depth)], earlier),
                    g.bool(true),
                );
                let to = Place::new(g, to.space, address, always);
                b.push(Statement::Bulk(Bulk::Fetch {
                    from,
                    to,
                    signal,
                    for_all: sharers > 1,
                }));
            }
        }
    }

    /// The turn after the tile's steps, and its sums. A step frees the stage before its own, as its
    /// own products are still running, unless it has had to wait for them.
    fn multiply(
        &self,
        b: &mut Builder,
        multipliers: Multipliers,
        stages: &Stages,
        ring: &Ring,
        turn: Id,
    ) -> (Id, Registers) {
        let blocking = &self.tiles.blocking;
        let (spread, steps) = (blocking.sums(), self.count(&mut b.g));
        let total = blocking.tile.total();
        let zeros = vec![Carried::of(total, b.g.zero(Type::of(total))); spread.len() as usize];
        let carried = [vec![ring.carried(turn)], zeros].concat();
        let mut values = b.fold(steps, 1, &carried, |b, index, mut values| {
            b.walks(index);
            let (turn, spread) = (values.remove(0), spread.clone());
            let (step, mut sums) = (b.g.add(self.steps[0], index), Registers { spread, values });
            self.add_step(b, multipliers, step, &mut sums, |b, sums| {
                let stage = ring.await_full(b, turn);
                let factors = stages.at(b, stage).map(Operand::Shared);
                multipliers.multiply(b, &factors, blocking.tile.depth, sums);
                await_step(b, &blocking.tile, 1, sums);
                match blocking.tile.is_promoted {
                    true => ring.free(b, turn),
                    false => ring.free_last_if_any(b, turn, index),
                }
            });
            [vec![ring.next(b, turn)], sums.values].concat()
        });
        let turn = values.remove(0);
        if !blocking.tile.is_promoted {
            b.push(Statement::AwaitProducts {
                pending: 0,
                sums: values.clone(),
            });
            ring.free_last_if_any(b, turn, steps);
        }
        (turn, Registers { spread, values })
    }
}
