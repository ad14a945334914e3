//! Loads and stores, as whole rows wherever a position is a row's part plus a column's.

use opforge_codegen::DType;
use opforge_codegen::ir::{Id, Node, TensorId, Var};

use super::{Binding, Kind, Lanes, Lowering, Missing, join, placement_after};
use crate::cpu::code::{
    Address, ColumnPart, Guard, Instruction, Memory, Places, Register, STRETCH, Shape, Stretches,
};
use crate::cpu::{columns, lanes};

/// A position in memory, as a part for the row plus a part for the column.
#[derive(Clone, Copy)]
struct Parts {
    whole: Id,
    rows: Id,
    columns: Id,
    /// The step from each column to the next, if that is constant.
    stride: Option<i64>,
}

impl Parts {
    /// The parts that need a register.
    fn operands(self) -> Vec<Id> {
        match self.stride {
            Some(_) => vec![self.rows],
            None => vec![self.rows, self.columns],
        }
    }

    fn address(self, operands: &[Lanes]) -> Address {
        let table = || ColumnPart::Table(operands[1].register);
        Address {
            rows: operands[0].register,
            columns: self.stride.map_or_else(table, ColumnPart::Stride),
        }
    }
}

impl Lowering<'_> {
    /// `None` if the position is the same in all columns, or its column's part varies by row.
    fn separate(&mut self, position: Id) -> Option<Parts> {
        let (rows, columns) = self.split_by_columns(position);
        let stride = self.stride_of(columns);
        (self.shape(columns) == Shape::COLUMNS).then_some(Parts {
            whole: position,
            rows,
            columns,
            stride,
        })
    }

    /// `k`, if the expression is `k` times the position along the columns.
    fn stride_of(&self, columns: Id) -> Option<i64> {
        let terms = self.graph.as_linear(columns).terms;
        let strides = terms.iter().map(|&(term, coefficient)| {
            let Node::Var(var) = *self.graph.node(term) else {
                return None;
            };
            let Kind::Columns { divisor, vars } = self.binding(var).kind else {
                return None;
            };
            (vars == terms.len() && coefficient % divisor == 0).then_some(coefficient / divisor)
        });
        strides.reduce(|a, b| a.filter(|_| a == b))?
    }

    /// The variable of a long loop, its register and the stride, if each row's position walks with it.
    fn walk_of(&self, position: Id) -> Option<(Var, Register, i64)> {
        let (block, shape) = self.placement(position);
        let vars = self.graph.free_vars(position).iter();
        let mut own = vars
            .map(|&var| self.binding(var))
            .filter(|binding| binding.block == block);
        let (
            Binding {
                var,
                kind: Kind::Serial(step),
                ..
            },
            None,
        ) = (own.next()?, own.next())
        else {
            return None;
        };
        let stride = columns::stride_along(self.graph, position, var)?;
        let is_long = self.graph.extent(var) >= STRETCH as i64;
        (shape == Shape::ROWS && stride.unsigned_abs() == 1 && is_long)
            .then_some((var, step, stride))
    }

    fn stretches(
        &mut self,
        (_, step, stride): (Var, Register, i64),
        positions: Lanes,
        dtype: DType,
    ) -> Stretches {
        Stretches {
            buffer: self
                .allocate((positions.block, Shape::ROWS), STRETCH * dtype.size())
                .register,
            step,
            positions: positions.register,
            stride,
        }
    }

    /// Adds `value` to the target at `position`, once for each lane of the tile and each run of `block`.
    pub(super) fn add_in(&mut self, block: usize, dtype: DType, position: Id, value: Id) {
        let whole = |own: &mut Self, lanes: Lanes| match lanes.register.shape {
            Shape::FULL => lanes.register,
            _ => own.copied((block, Shape::FULL), lanes).register,
        };
        let places = match self.separate(position) {
            Some(parts) => {
                let operands = Vec::from_iter(parts.operands().iter().map(|&id| self.value(id)));
                Places::Separable(parts.address(&operands))
            }
            None => {
                let positions = self.value(position);
                Places::Listed(whole(self, positions))
            }
        };
        let lanes = self.value(value);
        let tile = self.encode(dtype, lanes);
        let tile = whole(self, tile);
        self.blocks[block].push(Instruction::Add {
            tile,
            dtype,
            places,
        });
    }

    pub(super) fn load(&mut self, tensor: TensorId, position: Id) -> Result<Lanes, Missing> {
        let (memory, dtype) = (self.memories[&tensor], self.graph.tensor(tensor).dtype);
        let placement = self.placement(position);
        let elements = match self.separate(position) {
            Some(parts) => {
                let address = parts.address(&self.ready(&parts.operands())?);
                self.emit(placement, dtype.size(), |out| Instruction::Load {
                    out,
                    memory,
                    address,
                    guard: None,
                })
            }
            None if let Memory::Read { .. } = memory
                && let Some(walk) = self.walk_of(position) =>
            {
                let stretches = self.stretches(walk, self.ready(&[position])?[0], dtype);
                self.emit(placement, dtype.size(), |out| Instruction::LoadAhead {
                    out,
                    memory,
                    stretches,
                })
            }
            None => {
                let positions = self.ready(&[position])?[0].register;
                self.emit(placement, dtype.size(), |out| Instruction::Gather {
                    out,
                    memory,
                    positions,
                })
            }
        };
        Ok(self.decode(dtype, elements))
    }

    /// `condition ? then : otherwise` as one load that clips its rows, if it is of that form.
    pub(super) fn guarded_load(
        &mut self,
        condition: Id,
        then: Id,
        otherwise: Id,
    ) -> Result<Option<Lanes>, Missing> {
        let Node::Load(tensor, index) = self.graph.node(then).clone() else {
            return Ok(None);
        };
        let (memory, dtype) = (self.memories[&tensor], self.graph.tensor(tensor).dtype);
        let storable = match self.graph.as_constant(otherwise) {
            Some(value) => value.stored(dtype) == value,
            None => dtype == self.lane_type(self.graph.ty(then)),
        };
        let (mut of_rows, mut of_columns) = (Vec::new(), Vec::new());
        for part in self.graph.conjuncts(condition) {
            match self.shape(part) {
                Shape::FULL => return Ok(None),
                Shape::COLUMNS => of_columns.push(part),
                _ => of_rows.push(part),
            }
        }
        let fills = storable && self.shape(otherwise) == Shape::SCALAR;
        let Some(parts) = self.separate(index[0]).filter(|_| fills) else {
            return Ok(None);
        };
        let operands = parts.operands();
        self.ready(&[&operands[..], &of_rows, &of_columns, &[otherwise]].concat())?;

        let fill = self.encode(dtype, self.ready(&[otherwise])?[0]);
        let mut conjunction = |parts: &[Id]| -> Result<_, Missing> {
            let parts = self.ready(parts)?;
            Ok((!parts.is_empty()).then(|| self.all(parts)))
        };
        let (rows, columns) = (conjunction(&of_rows)?, conjunction(&of_columns)?);
        let inputs: Vec<Lanes> = [rows, columns, Some(fill)].into_iter().flatten().collect();
        let (guard_block, guard_shape) = placement_after(&inputs);
        let (block, shape) = self.placement(parts.whole);
        let placement = (join(block, guard_block), shape | guard_shape);
        let address = parts.address(&self.ready(&operands)?);
        let guard = Some(Guard {
            rows: rows.map(|lanes| lanes.register),
            columns: columns.map(|lanes| lanes.register),
            fill: fill.register,
        });
        let elements = self.emit(placement, dtype.size(), |out| Instruction::Load {
            out,
            memory,
            address,
            guard,
        });
        Ok(Some(self.decode(dtype, elements)))
    }

    /// Stores distinct values, once all are computed: a store may take over its value's register.
    pub fn store_all(&mut self, dtype: DType, positions: &[Id], values: &[Id]) {
        for &value in values {
            self.value(value);
        }
        for (&position, &value) in positions.iter().zip(values) {
            self.store(dtype, position, value);
        }
    }

    /// Stores `value` at `position`, which is linear in the variables of the tile.
    pub fn store(&mut self, dtype: DType, position: Id, value: Id) {
        // With no columns, each row is one element.
        let parts = self.separate(position).unwrap_or(Parts {
            whole: position,
            rows: position,
            columns: position,
            stride: Some(1),
        });
        let operands: Vec<Lanes> = parts.operands().iter().map(|&id| self.value(id)).collect();
        let lanes = self.value(value);
        let mut tile = self.encode(dtype, lanes);
        let (block, shape) = self.placement(position);
        if tile.register.shape != shape {
            let repeated = self.allocate((block, shape), dtype.size());
            self.apply_into(block, repeated, lanes::broadcast(dtype.size()), &[tile]);
            tile = repeated;
        }
        if let Some(walk) = self.walk_of(position) {
            let behind = Instruction::StoreBehind {
                tile: tile.register,
                stretches: self.stretches(walk, operands[0], dtype),
                last_step: self.graph.extent(walk.0) - 1,
            };
            return self.blocks[block].push(behind);
        }
        // The last step of a reduction updates its register, so it cannot write elsewhere.
        let is_operand = operands
            .iter()
            .any(|lanes| lanes.register.id == tile.register.id);
        let is_total = matches!(self.graph.node(value), Node::Fold(..))
            || self.carried.contains(&tile.register.id);
        let producer = self.blocks[block].pop_if(|last| match last {
            Instruction::Apply { out, .. }
            | Instruction::Load {
                out,
                memory: Memory::Read { .. },
                ..
            } => out.id == tile.register.id && !is_operand && !is_total,
            _ => false,
        });
        self.blocks[block].push(Instruction::Store {
            tile: tile.register,
            address: parts.address(&operands),
            producer: producer.map(Box::new),
        });
    }
}
