//! Reads and writes. Memory moves as 32-bit words, and elements are packed into those.

use std::collections::BTreeMap;

use super::Printer;
use super::fields::Field;
use crate::DType;
use crate::ir::{Id, Node};
use crate::kernel::{Place, Space};

/// A kind of access to global memory, which becomes a function in the prelude.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Transfer {
    pub writes: bool,
    bytes: usize,
    guarded: bool,
    /// A read of memory that this kernel also writes, which the read-only cache must not serve.
    coherent: bool,
}

impl Transfer {
    fn name(&self) -> String {
        let verb = match (self.writes, self.coherent) {
            (true, _) => "store",
            (false, true) => "reload",
            (false, false) => "load",
        };
        let guard = if self.guarded { "_if" } else { "" };
        format!("{verb}{}{guard}", self.bytes)
    }

    /// The fields that the prelude's template asks for.
    pub fn helper(&self) -> tera::Value {
        let words = self.bytes.div_ceil(4);
        let registers: Vec<String> = (0..words).map(|word| format!("%{word}")).collect();
        let (shape, registers) = match words {
            1 => (format!("u{}", 8 * self.bytes), registers.concat()),
            _ => (
                format!("v{words}.u32"),
                format!("{{{}}}", registers.join(", ")),
            ),
        };
        let offset = words + 1;
        let mut instruction = match (self.writes, self.coherent) {
            (true, _) => format!("st.global.{shape} [%{words} + %{offset}], {registers};"),
            (false, true) => format!("ld.global.{shape} {registers}, [%{words} + %{offset}];"),
            (false, false) => format!("ld.global.nc.{shape} {registers}, [%{words} + %{offset}];"),
        };
        if self.guarded {
            let test = format!(".reg .pred p; setp.ne.u32 p, %{}, 0;", words + 2);
            instruction = format!("{{ {test} @p {instruction} }}");
        }
        let constraint = match (self.writes, self.guarded) {
            (true, _) => "r",
            (false, true) => "+r",
            (false, false) => "=r",
        };
        let operand = |word: usize| format!("\"{constraint}\"(words.at[{word}])");
        let operands: Vec<String> = (0..words).map(operand).collect();
        let fields: [(&str, tera::Value); 5] = [
            ("name", self.name().into()),
            ("words", words.into()),
            ("guarded", self.guarded.into()),
            ("instruction", instruction.into()),
            ("operands", operands.join(", ").into()),
        ];
        BTreeMap::from(fields).into()
    }
}

/// The C type of an element in memory.
pub(super) fn element_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool | DType::F8E4M3 | DType::F8E5M2 => "u8",
        DType::I16 => "short",
        _ => dtype.name(),
    }
}

/// The C type through which shared memory moves this many bytes.
fn shared_unit(bytes: usize) -> &'static str {
    match bytes {
        1 => "u8",
        2 => "u16",
        4 => "u32",
        8 => "uint2",
        _ => "uint4",
    }
}

impl Printer<'_> {
    pub(super) fn pointer(&mut self, place: &Place) -> String {
        let mut text = match place.space {
            Space::Global(tensor) => self.parameters.tensor(tensor).to_owned(),
            Space::Shared(array) => format!("shared{array}"),
        };
        if !self.g.is_zero(place.base) {
            text += &format!(" + {}", self.text(place.base));
        }
        if place.offset != 0 {
            (self.parameters).follow_sizes(self.kernel.walkers.is_none());
            text += &format!(" + {}", self.parameters.integer(place.offset, false));
        }
        text.replace("+ -", "- ")
    }

    pub(super) fn guard(&mut self, place: &Place) -> Option<String> {
        (self.g.as_bool(place.guard) != Some(true)).then(|| self.text(place.guard))
    }

    /// A constant offset goes into the instruction. Left to the compiler, it may cost two more.
    fn transfer(&mut self, transfer: Transfer, place: &Place, rest: [Option<String>; 2]) -> String {
        self.transfers.insert(transfer);
        (self.parameters).follow_sizes(self.kernel.walkers.is_none());
        let bytes = place
            .offset
            .saturating_mul(self.kernel.dtype(place.space).size() as i64);
        let (offset, place) = match bytes {
            -0x7f_ffff..=0x7f_ffff if !self.parameters.lifts() => (
                bytes,
                Place {
                    offset: 0,
                    ..*place
                },
            ),
            _ => (0, *place),
        };
        let arguments = [self.pointer(&place)]
            .into_iter()
            .chain(rest.into_iter().flatten());
        format!(
            "{}<{offset}>({})",
            transfer.name(),
            Vec::from_iter(arguments).join(", ")
        )
    }

    pub(super) fn prefetch(&mut self, place: &Place) {
        self.helpers.insert("prefetch");
        let (pointer, inside) = (self.pointer(place), self.text(place.guard));
        self.line(format!("prefetch({pointer}, {inside});"));
    }

    pub(super) fn read(&mut self, place: &Place, elements: &[Option<Id>]) {
        let dtype = self.kernel.dtype(place.space);
        let bytes = dtype.size() * elements.len();
        let (name, guard) = (self.new_name("r"), self.guard(place));
        let word: Box<dyn Fn(usize) -> String> = if let Space::Global(tensor) = place.space {
            let transfer = Transfer {
                writes: false,
                bytes,
                guarded: guard.is_some(),
                coherent: self.parameters.is_written(tensor),
            };
            let call = self.transfer(transfer, place, [guard, None]);
            self.line(format!("const auto {name} = {call};"));
            Box::new(|word| format!("{name}.at[{word}]"))
        } else {
            // As floats, the compiler keeps factors in the registers that they were read to.
            let as_floats = dtype == DType::F32 && bytes == 16;
            let unit = if as_floats {
                "float4"
            } else {
                shared_unit(bytes)
            };
            let value = format!("*(const {unit}*)({})", self.pointer(place));
            let value = guard.map_or(value.clone(), |on| format!("{on} ? {value} : {unit}{{}}"));
            self.line(format!("const {unit} {name} = {value};"));
            Box::new(move |word| match ["x", "y", "z", "w"][word] {
                _ if bytes <= 4 => name.clone(),
                field if as_floats => format!("__float_as_uint({name}.{field})"),
                field => format!("{name}.{field}"),
            })
        };
        self.unpack(elements, dtype, &word);
    }

    /// Notes how each element comes from the words that were read.
    pub(super) fn unpack(
        &mut self,
        elements: &[Option<Id>],
        dtype: DType,
        word: &dyn Fn(usize) -> String,
    ) {
        let per_word = (4 / dtype.size()).max(1);
        for (at, together) in elements.chunks(per_word).enumerate() {
            let together = Vec::from_iter(together.iter().flatten().copied());
            if together.len() == per_word && per_word > 1 {
                self.words.insert(together, word(at));
            }
        }
        for (position, &element) in elements.iter().enumerate() {
            let Some(element) = element else { continue };
            let (at, byte) = (position * dtype.size() / 4, position * dtype.size() % 4);
            let bits = match dtype.size() {
                1 => format!("(u8)({} >> {})", word(at), 8 * byte),
                2 => {
                    self.helpers.insert("halves");
                    format!("{}({})", if byte == 0 { "low" } else { "high" }, word(at))
                }
                4 => word(at),
                _ => format!("((u64){} << 32 | {})", word(at + 1), word(at)),
            };
            let value = match (dtype, byte) {
                // The compiler would take the half out, and then shift it back.
                (DType::BF16, 2) => format!("(real)__uint_as_float({} & 0xffff0000)", word(at)),
                _ => self.decoded(&bits, dtype),
            };
            let field = Field::of_element(word(at), byte, dtype);
            self.fields.extend(field.map(|field| (element, field)));
            self.texts.remove(&element);
            self.unnamed.insert(element, value);
            self.bits.insert(element, (dtype, bits));
        }
    }

    pub(super) fn write(&mut self, place: &Place, values: &[Id]) {
        let dtype = self.kernel.dtype(place.space);
        let bytes = dtype.size() * values.len();
        let per_word = (4 / dtype.size()).max(1);
        let words = values
            .chunks(per_word)
            .map(|values| self.packed(values, dtype));
        let words = words.collect::<Vec<_>>().join(", ");
        let guard = self.guard(place);
        let statement = if let Space::Global(_) = place.space {
            let transfer = Transfer {
                writes: true,
                bytes,
                guarded: guard.is_some(),
                coherent: true,
            };
            self.transfer(transfer, place, [Some(format!("{{{words}}}")), guard])
        } else {
            let (unit, pointer) = (shared_unit(bytes), self.pointer(place));
            let test = guard.map_or(String::new(), |on| format!("if ({on}) "));
            let maker = if bytes > 4 { "make_" } else { "" };
            let value = format!("{maker}{unit}({words})");
            match place.space {
                Space::Shared(array) if self.kernel.cluster > 1 => {
                    format!("{test}broadcast({array}, ({unit}*)({pointer}), {value})")
                }
                _ => format!("{test}*({unit}*)({pointer}) = {value}"),
            }
        };
        self.line(statement + ";");
    }

    /// The word that holds these elements, or the two words of one 64-bit element.
    pub(super) fn packed(&mut self, values: &[Id], dtype: DType) -> String {
        if let &[a, b] = values
            && dtype.size() == 2
        {
            self.helpers.extend(["halves", dtype.name()]);
            if !dtype.is_float() || self.is_moved(a, dtype) && self.is_moved(b, dtype) {
                if let Some(word) = self.words.get(values) {
                    return word.clone();
                }
                return format!(
                    "pair({}, {})",
                    self.encoded(a, dtype),
                    self.encoded(b, dtype)
                );
            }
            if let Some(word) = self.pair_of_fields([a, b], dtype) {
                return word;
            }
            self.paired.insert(dtype.name());
            return format!("to_{dtype}_pair({}, {})", self.text(a), self.text(b));
        }
        if let Some(word) = self
            .words
            .get(values)
            .filter(|_| self.is_moved(values[0], dtype))
        {
            return word.clone();
        }
        let bytes = values.iter().enumerate().map(|(byte, &value)| {
            let bits = self.encoded(value, dtype);
            match dtype.size() {
                8 => format!("(u32){bits}, (u32)({bits} >> 32)"),
                _ if byte == 0 => format!("(u32){bits}"),
                _ => format!("(u32){bits} << {}", 8 * byte),
            }
        });
        bytes.collect::<Vec<_>>().join(" | ")
    }

    /// Whether the value is an element of `dtype` as it was read, or a constant in its place.
    pub(super) fn is_moved(&self, id: Id, dtype: DType) -> bool {
        let plain = |id: Id| {
            self.g.is_zero(id) || self.bits.get(&id).is_some_and(|(read, _)| *read == dtype)
        };
        match *self.g.node(id) {
            Node::Select(_, a, b) => dtype.size() == 2 && plain(a) && plain(b),
            _ => plain(id),
        }
    }

    /// The value's encoding in `dtype`, as an unsigned integer.
    pub(super) fn encoded(&mut self, id: Id, dtype: DType) -> String {
        if self.is_moved(id, dtype) {
            return match *self.g.node(id) {
                Node::Select(condition, a, b) => {
                    let (a, b) = (self.encoded(a, dtype), self.encoded(b, dtype));
                    format!("(u16)({} ? {a} : {b})", self.text(condition))
                }
                Node::External(_) => self.bits[&id].1.clone(),
                _ => format!("(u{})0", 8 * dtype.size()),
            };
        }
        let value = self.text(id);
        match dtype {
            DType::F16 | DType::BF16 | DType::F8E4M3 | DType::F8E5M2 => {
                self.helpers.insert(dtype.name());
                format!("to_{dtype}({value})")
            }
            DType::F32 => format!("__float_as_uint({value})"),
            DType::F64 => format!("(u64)__double_as_longlong({value})"),
            _ => format!("(u{}){value}", 8 * dtype.size()),
        }
    }

    /// The value whose encoding in `dtype` is `bits`.
    pub(super) fn decoded(&mut self, bits: &str, dtype: DType) -> String {
        match dtype {
            DType::F16 | DType::BF16 | DType::F8E4M3 | DType::F8E5M2 => {
                self.helpers.insert(dtype.name());
                format!("from_{dtype}({bits})")
            }
            DType::F32 if self.g.precision() == dtype => format!("__uint_as_float({bits})"),
            DType::F32 => format!("(real)__uint_as_float({bits})"),
            DType::F64 => format!("(real)__longlong_as_double({bits})"),
            _ => format!("({}){bits}", element_type(dtype)),
        }
    }
}
