//! The copy engine and its signals, as the PTX ISA defines them.

use super::block::Block;
use super::signals::{Name, Progress};
use crate::ir::{Type, Value};
use crate::kernel::{Bulk, Corner, Place, Space, Statement, swizzled};
use crate::target::{LINE_BYTES, SWIZZLE_BYTES, VECTOR_BYTES, WARP};

impl Block<'_, '_> {
    /// The signal at a place, unless that is guarded off.
    fn signal(&self, place: &Place, thread: usize) -> Result<Option<Name>, String> {
        let (array, mut covered) = self.in_shared(place, 1, thread)?;
        Ok(covered.next().map(|at| (array, at)))
    }

    pub(super) fn must_wait(
        &mut self,
        statement: &Statement,
        active: &[usize],
    ) -> Result<bool, String> {
        let Statement::Bulk(Bulk::Await { signal, parity }) = statement else {
            return Ok(false);
        };
        let Some(name) = self.signal(signal, active[0])? else {
            return Ok(false);
        };
        let (parity, rank) = (self.get(*parity, active[0]).int(), self.crew.rank);
        let signal = self.all_shared[rank].signal(name)?;
        let waits = i64::from(signal.phase % 2) == parity;
        if !waits {
            let knowledge = &mut self.crew.knowledge;
            knowledge.join(&signal.knowledge);
            knowledge.learn(Progress::Phases(rank, name), signal.phase);
        }
        Ok(waits)
    }

    pub(super) fn bulk(&mut self, bulk: &Bulk, active: &[usize]) -> Result<(), String> {
        let mut leaders = active.iter().copied().step_by(WARP as usize);
        let rank = self.crew.rank;
        match *bulk {
            Bulk::Prime { signals, arrivals } => {
                if let Space::Shared(array) = signals {
                    self.shared().prime(array, arrivals);
                }
            }
            Bulk::Arrive(ref signal) => {
                let own = Progress::Arrivals(self.crew.number);
                let knowledge = &mut self.crew.knowledge;
                knowledge.learn(own, knowledge.of(own) + 1);
                for thread in leaders {
                    if let Some(name) = self.signal(signal, thread)? {
                        for shared in &mut self.all_shared {
                            shared.signal(name)?.arrive(&self.crew.knowledge, 0);
                        }
                    }
                }
            }
            Bulk::Expect { ref signal, bytes } => {
                for &thread in active {
                    if let Some(name) = self.signal(signal, thread)? {
                        let signal = self.all_shared[rank].signal(name)?;
                        signal.arrive(&self.crew.knowledge, bytes);
                    }
                }
            }
            Bulk::Await { .. } => {}
            Bulk::Fetch {
                ref from,
                ref to,
                ref signal,
                for_all,
            } => {
                let peers = 0..self.all_shared.len();
                for peer in peers.filter(|&peer| for_all || peer == rank) {
                    for &thread in active {
                        self.fetch(from, [to, signal], peer, thread)?;
                    }
                }
            }
            Bulk::Store { ref from, ref to } => {
                self.shared().stores += 1;
                leaders.try_for_each(|thread| self.store(from, to, thread))?;
            }
            Bulk::AwaitStores { pending } => self.shared().await_stores(pending as u32),
        }
        Ok(())
    }

    fn fetch(
        &mut self,
        from: &Corner,
        [to, signal]: [&Place; 2],
        peer: usize,
        thread: usize,
    ) -> Result<(), String> {
        let name = self.signal(signal, thread)?;
        let name = name.ok_or("a fetch has no signal")?;
        let (array, elements) = self.box_at(from, to, thread)?;
        let (shared, tensor) = (&mut self.all_shared[peer], from.window.tensor);
        let phase = shared.signal(name)?.phase;
        let ty = Type::of(self.kernel.dtype(to.space));
        let rubbish = if ty == Type::Int {
            Value::Int(99)
        } else {
            Value::Real(f64::NAN)
        };
        for (at, address) in elements {
            // Scratch beyond its lengths holds anything, and must not reach a result.
            let value = address.map_or(Value::zero(ty), |address| {
                let value = self.machine.tensors[&tensor][address].value;
                value.unwrap_or(rubbish)
            });
            shared.deliver((array, at), value, (name, phase), &self.crew)?;
        }
        let bytes = from.window.lines * LINE_BYTES;
        shared.signal(name)?.deliver(bytes);
        Ok(())
    }

    fn store(&mut self, from: &Place, to: &Corner, thread: usize) -> Result<(), String> {
        let (array, elements) = self.box_at(to, from, thread)?;
        for (at, address) in elements {
            let value = self.shared().read_for_store(array, at, thread)?;
            if let Some(address) = address {
                self.machine.write(to.window.tensor, address, value)?;
            }
        }
        Ok(())
    }

    /// The array of a box, and each element's place there with its address in the tensor, if any.
    fn box_at(&self, corner: &Corner, place: &Place, thread: usize) -> Result<Placed, String> {
        let (window, ints) = (&corner.window, &self.machine.arguments.ints);
        let size = self.kernel.dtype(place.space).size() as i64;
        let line = LINE_BYTES / size;
        let (array, covered) = self.in_shared(place, 1, thread)?;
        let (origin, first) = (self.kernel.shared[array].start, covered.start as i64);
        let at = Vec::from_iter(corner.at.iter().map(|&id| self.get(id, thread).int()));
        let layout = (self.machine.memory).layout(&self.kernel.graph, window.tensor);
        let is_aligned = (origin + first * size) % SWIZZLE_BYTES == 0
            && at[0] * size % VECTOR_BYTES == 0
            && layout.alignment as i64 >= VECTOR_BYTES;
        if !is_aligned || first + window.lines * line > self.kernel.shared[array].len {
            return Err("a box is misaligned, or outside shared memory".into());
        }
        let room = self.machine.tensors[&window.tensor].len() as i64;
        let element = |number: i64| {
            let shifts = [number % line, number / line].into_iter().chain([0; 3]);
            let mut address = Some(window.start);
            for ((dimension, at), shift) in window.dimensions.iter().zip(&at).zip(shifts) {
                let inside = (0..dimension.size_at(ints)).contains(&(at + shift));
                address = address.filter(|_| inside);
                address = address.map(|so_far| so_far + (at + shift) * dimension.stride);
            }
            if address.is_some_and(|address| !(0..room).contains(&address)) {
                return Err(format!("a box is outside {}", window.tensor));
            }
            let byte = swizzled(origin + (first + number) * size);
            let place = ((byte - origin) / size) as usize;
            Ok((place, address.map(|address| address as usize)))
        };
        let elements = (0..window.lines * line).map(element);
        Ok((array, elements.collect::<Result<_, _>>()?))
    }
}

type Placed = (usize, Vec<(usize, Option<usize>)>);
