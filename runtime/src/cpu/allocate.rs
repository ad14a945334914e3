//! Places registers in one file. Those that are not live together share their room.

use rustc_hash::FxHashMap;

use super::code::{ALIGNMENT, Instruction, Register};

pub struct Allocator {
    height: usize,
    width: usize,
    pub offsets: Vec<Option<usize>>,
    /// Unused room, by size.
    free: FxHashMap<usize, Vec<usize>>,
    pub bytes: usize,
}

impl Allocator {
    pub fn of(blocks: &[Vec<Instruction>; 4], height: usize, width: usize) -> Allocator {
        let mut allocator = Allocator {
            height,
            width,
            offsets: Vec::new(),
            free: FxHashMap::default(),
            bytes: 0,
        };
        // The blocks run in no fixed order, so what one hands to another keeps its room.
        let mut first_block = FxHashMap::default();
        for (block, instructions) in blocks.iter().enumerate() {
            for instruction in instructions {
                instruction.visit_registers(&mut |register| {
                    if *first_block.entry(register.id).or_insert(block) != block {
                        allocator.place(register);
                    }
                });
                // So does what one step hands to the next.
                instruction.visit(&mut |each| {
                    if let Instruction::LoadAhead { stretches, .. }
                    | Instruction::StoreBehind { stretches, .. } = each
                    {
                        allocator.place(stretches.buffer);
                    }
                });
            }
        }
        blocks.iter().for_each(|block| allocator.assign(block));
        allocator
    }

    fn room(&self, register: Register) -> usize {
        let (rows, width) = register.shape.within(self.height, self.width);
        (rows * width * register.size).next_multiple_of(ALIGNMENT)
    }

    /// Gives the register room, and says whether it had none before.
    fn place(&mut self, register: Register) -> bool {
        if self.offsets.len() <= register.id {
            self.offsets.resize(register.id + 1, None);
        }
        if self.offsets[register.id].is_some() {
            return false;
        }
        let room = self.room(register);
        let reused = self.free.get_mut(&room).and_then(Vec::pop);
        self.offsets[register.id] = Some(reused.unwrap_or(self.bytes));
        if reused.is_none() {
            self.bytes += room;
        }
        true
    }

    fn assign(&mut self, block: &[Instruction]) {
        let mut last_use = FxHashMap::default();
        for (at, instruction) in block.iter().enumerate() {
            instruction.visit_registers(&mut |register| {
                last_use.insert(register.id, at);
            });
        }
        let mut dying = vec![Vec::new(); block.len()];
        for (at, instruction) in block.iter().enumerate() {
            for register in instruction.registers() {
                if self.place(register) {
                    dying[last_use[&register.id]].push(register);
                }
            }
            self.assign(instruction.body());
            for &register in &dying[at] {
                let free = self.free.entry(self.room(register)).or_default();
                free.extend(self.offsets[register.id]);
            }
        }
    }
}
