//! Asynchronous copies and matrix instructions.

use std::collections::BTreeMap;

use super::Printer;
use crate::DType;
use crate::ir::{Graph, Id, Node, Type};
use crate::kernel::{Factor, MatrixProduct, Place};
use crate::target::{Engine, Matrix, VECTOR_BYTES};

/// One form of a matrix instruction, which becomes a function in the prelude.
#[derive(Clone, Copy, PartialEq)]
pub struct Wrapper {
    matrix: Matrix,
    /// For each factor that is in shared memory, whether it is transposed.
    transposed: [Option<bool>; 2],
    /// Whether it starts from zeros, which `wgmma` need not be given.
    is_first: bool,
}

impl Wrapper {
    fn of(graph: &Graph, matrix: Matrix, product: &MatrixProduct) -> Wrapper {
        let transposed = product.factors.each_ref().map(|factor| match factor {
            Factor::Registers(_) => None,
            Factor::Shared { panel, .. } => Some(panel.is_some()),
        });
        let is_first =
            matrix.engine == Engine::Wgmma && product.sums.iter().all(|&sum| graph.is_zero(sum));
        Wrapper {
            matrix,
            transposed,
            is_first,
        }
    }

    fn name(&self) -> String {
        let Matrix {
            engine, element, ..
        } = self.matrix;
        let [left, right] = self.transposed.map(|transposed| match transposed {
            None => 'r',
            Some(false) => 's',
            Some(true) => 't',
        });
        let first = if self.is_first { "_first" } else { "" };
        format!("{engine}_{}_{element}_{left}{right}{first}", self.matrix)
    }

    /// The PTX, given the operands.
    fn instruction(&self, sums: &[String], [left, right]: &[Vec<String>; 2]) -> String {
        let (matrix, is_integer) = (self.matrix, !self.matrix.element.is_float());
        let element = match matrix.element {
            DType::F32 => "tf32",
            DType::I8 => "s8",
            DType::F8E4M3 => "e4m3",
            DType::F8E5M2 => "e5m2",
            element => element.name(),
        };
        let total = if is_integer { "s32" } else { "f32" };
        let types = format!("{total}.{element}.{element}");
        let list = |operands: &[String]| format!("{{{}}}", operands.join(", "));
        let mma = |shape: &str, sums: &[String], left: &[String]| {
            let [sums, left, right] = [sums, left, right].map(list);
            format!(
                "mma.sync.aligned.{shape}.row.col.{types}.{total} {sums}, {left}, {right}, {sums};"
            )
        };
        if matrix.engine != Engine::Wgmma {
            return match (is_integer, matrix.shape[2]) {
                (true, 16) => {
                    mma("m8n8k16", &sums[..2], &left[..1]) + &mma("m8n8k16", &sums[2..], &left[1..])
                }
                _ => mma(&matrix.to_string(), sums, left),
            };
        }
        let [left, right] =
            [(0, left), (1, right)].map(|(side, operands)| match self.transposed[side] {
                Some(_) => operands.concat(),
                None => list(operands),
            });
        // Add to the sums, negate neither factor of floats, and say which 16-bit tiles are transposed.
        let mut flags = vec![u8::from(!self.is_first)];
        flags.extend([1, 1].into_iter().filter(|_| !is_integer));
        let tiles = self
            .transposed
            .iter()
            .flatten()
            .filter(|_| matrix.element.size() == 2);
        flags.extend(tiles.map(|&flag| u8::from(flag)));
        let flags = Vec::from_iter(flags.iter().map(u8::to_string)).join(", ");
        format!(
            "wgmma.mma_async.sync.aligned.{matrix}.{types} {}, {left}, {right}, {flags};",
            list(sums)
        )
    }

    /// The fields that the template asks for.
    pub fn helper(&self) -> tera::Value {
        let matrix = self.matrix;
        let (mut parameters, mut constraints) = (Vec::new(), Vec::new());
        let mut operands = |ty: &str, constraint: &str, count: i64| {
            let numbers = parameters.len()..parameters.len() + count as usize;
            parameters.extend(numbers.clone().map(|number| format!("{ty} x{number}")));
            constraints.extend(
                numbers
                    .clone()
                    .map(|number| format!("\"{constraint}\"(x{number})")),
            );
            Vec::from_iter(numbers.map(|number| format!("%{number}")))
        };
        let (sum_count, is_integer) = (matrix.sums().len(), !matrix.element.is_float());
        let access = if self.is_first { "=" } else { "+" };
        let sums = match is_integer {
            true => operands("i32&", &format!("{access}r"), sum_count),
            false => operands("f32&", &format!("{access}f"), sum_count),
        };
        let factors = [0, 1].map(|side| match self.transposed[side] {
            Some(_) => operands("u64", "l", 1),
            None => {
                let words = matrix.factor(side).len() * matrix.element.size() as i64 / 4;
                operands("u32", "r", words)
            }
        });
        let is_asynchronous = matrix.engine == Engine::Wgmma;
        let instruction = self.instruction(&sums, &factors);
        let (outputs, inputs) = constraints.split_at(sum_count as usize);
        let fields: [(&str, tera::Value); 6] = [
            ("name", self.name().into()),
            ("parameters", parameters.join(", ").into()),
            ("asynchronous", is_asynchronous.into()),
            ("instruction", instruction.into()),
            ("outputs", outputs.join(", ").into()),
            ("inputs", inputs.join(", ").into()),
        ];
        BTreeMap::from(fields).into()
    }
}

impl Printer<'_> {
    pub(super) fn copy(&mut self, to: &Place, from: &Place, len: i64, reused: bool) {
        let bytes = len * self.kernel.dtype(to.space).size() as i64;
        self.helpers.insert("copies");
        // Only a whole vector can bypass the L1 cache.
        let function = match bytes {
            VECTOR_BYTES if !reused => "copy_once".into(),
            _ => format!("copy<{bytes}>"),
        };
        let test = self
            .guard(to)
            .map_or(String::new(), |on| format!("if ({on}) "));
        let (target, source, inside) =
            (self.pointer(to), self.pointer(from), self.text(from.guard));
        self.line(format!("{test}{function}({target}, {source}, {inside});"));
    }

    pub(super) fn read_matrices(&mut self, row: &Place, transposed: bool, elements: &[Id]) {
        self.helpers.insert("matrices");
        let (name, pointer) = (self.new_name("r"), self.pointer(row));
        let function = if transposed {
            "load_transposed"
        } else {
            "load_matrices"
        };
        self.line(format!("const uint4 {name} = {function}({pointer});"));
        let elements: Vec<Option<Id>> = elements.iter().copied().map(Some).collect();
        let word = |word: usize| format!("{name}.{}", ["x", "y", "z", "w"][word]);
        self.unpack(&elements, self.kernel.dtype(row.space), &word);
    }

    pub(super) fn multiply(&mut self, matrix: Matrix, products: &[MatrixProduct]) {
        let is_asynchronous = matrix.engine == Engine::Wgmma;
        let mut calls = Vec::new();
        for product in products {
            let mut arguments = Vec::new();
            for (&sum, &result) in product.sums.iter().zip(&product.results) {
                arguments.push(self.overwritten(sum, result));
            }
            for factor in &product.factors {
                arguments.extend(self.factor(matrix, factor));
            }
            let wrapper = Wrapper::of(self.g, matrix, product);
            if !self.wrappers.contains(&wrapper) {
                self.wrappers.push(wrapper);
            }
            calls.push(format!("{}({});", wrapper.name(), arguments.join(", ")));
        }
        if is_asynchronous {
            self.helpers.insert("wgmma");
            calls.insert(0, "begin_products();".into());
            calls.push("commit_products();".into());
        }
        calls.into_iter().for_each(|call| self.line(call));
    }

    /// The variable that holds `sum`, and will hold `result`: the sum's own if it has one to give up.
    fn overwritten(&mut self, sum: Id, result: Id) -> String {
        let mut name = self.text(sum);
        if !(matches!(self.g.node(sum), Node::External(_)) && self.variables.contains(&sum)) {
            let value = std::mem::replace(&mut name, self.new_name("total"));
            self.line(format!("{} {name} = {value};", self.c_type(result)));
        }
        self.texts.insert(result, name.clone());
        self.variables.insert(result);
        name
    }

    fn factor(&mut self, matrix: Matrix, factor: &Factor) -> Vec<String> {
        let size = matrix.element.size();
        match factor {
            Factor::Registers(values) => {
                let word = |values: &[Id]| {
                    let word = self.packed(values, matrix.element);
                    if matrix.engine != Engine::Wgmma {
                        return word;
                    }
                    // The word must be in its register before the group begins.
                    let name = self.new_name("word");
                    self.line(format!("u32 {name} = {word}; pin({name});"));
                    name
                };
                values.chunks(4 / size).map(word).collect()
            }
            Factor::Shared { start, panel } => {
                let in_vectors = |elements: i64| elements * size as i64 / VECTOR_BYTES;
                let (offset, panel) = (in_vectors(start.offset), panel.map_or(1, in_vectors));
                let pointer = self.pointer(&Place {
                    offset: 0,
                    ..*start
                });
                vec![format!("describe<{panel}, {offset}>({pointer})")]
            }
        }
    }

    pub(super) fn await_products(&mut self, pending: i64, sums: &[Id]) {
        self.line(format!("await_products<{pending}>();"));
        // Keeps the compiler from reading a sum before the wait.
        for &sum in sums {
            if self.g.ty(sum) == Type::Int {
                self.helpers.insert("integer sums");
            }
            let name = self.text(sum);
            self.line(format!("pin({name});"));
        }
    }
}
