//! A kernel's parameters: buffers, launch arguments and, in a generic kernel, its constants.

use super::transfer::element_type;
use rustc_hash::FxHashMap;

use crate::DType;
use crate::emit::{Argument, TensorMap};
use crate::ir::{Graph, TensorId};
use crate::kernel::{Kernel, Window};
use crate::schedule::{Buffer, Memory};
use crate::target::LINE_BYTES;

/// Parameters must fit in 4 KiB. Past this many, constants are baked in after all.
const MOST_PARAMETERS: usize = 440;
/// A map with its alignment, and as much again for one that comes after the last constant.
const SLOTS_OF_A_MAP: usize = 48;

pub struct Parameters {
    generic: bool,
    /// Whether the constants that come next follow from the sizes of tensors.
    follows_sizes: bool,
    pub declarations: Vec<String>,
    pub arguments: Vec<Argument>,
    pub maps: Vec<TensorMap>,
    /// Each tensor's name, whether the kernel writes it, and where it lies.
    tensors: FxHashMap<TensorId, (String, bool, Buffer)>,
    named: FxHashMap<Argument, String>,
}

impl Parameters {
    pub fn new(kernel: &Kernel, memory: &mut Memory, generic: bool) -> Parameters {
        let mut parameters = Parameters {
            generic,
            follows_sizes: true,
            declarations: Vec::new(),
            arguments: Vec::new(),
            maps: Vec::new(),
            tensors: FxHashMap::default(),
            named: FxHashMap::default(),
        };
        for (number, (tensor, written)) in kernel.tensors().into_iter().enumerate() {
            let buffer = memory.buffer(&kernel.graph, tensor);
            let name = match buffer {
                Buffer::Input(position) => format!("input{position}"),
                Buffer::Output(position) => format!("output{position}"),
                Buffer::Scratch(_) => format!("scratch{number}"),
                Buffer::Table(_) => format!("table{number}"),
            };
            let constness = if written { "" } else { "const " };
            let ty = format!(
                "{constness}{}*",
                element_type(kernel.graph.tensor(tensor).dtype)
            );
            parameters.add(&ty, &name, Argument::Buffer(buffer));
            parameters.tensors.insert(tensor, (name, written, buffer));
        }
        parameters
    }

    fn add(&mut self, ty: &str, name: &str, argument: Argument) {
        self.declarations.push(format!("{ty} {name}"));
        self.arguments.push(argument);
    }

    pub fn tensor(&self, tensor: TensorId) -> &str {
        &self.tensors[&tensor].0
    }

    pub fn is_written(&self, tensor: TensorId) -> bool {
        self.tensors[&tensor].1
    }

    /// The name of the parameter that describes a window.
    pub fn window(&mut self, window: &Window, graph: &Graph) -> String {
        let size = graph.tensor(window.tensor).dtype.size() as i64;
        let map = TensorMap {
            buffer: self.tensors[&window.tensor].2,
            start_bytes: (window.start * size) as u64,
            element_bytes: size as u32,
            dimensions: window.dimensions.clone(),
            spans: [LINE_BYTES / size, window.lines].map(|span| span as u32),
        };
        let known = self.maps.iter().position(|other| *other == map);
        let position = known.unwrap_or(self.maps.len());
        if known.is_none() {
            self.maps.push(map);
        }
        self.at_launch(Argument::Map(position))
    }

    /// The name of a parameter that the runtime fills in at each launch.
    pub fn at_launch(&mut self, argument: Argument) -> String {
        if let Some(name) = self.named.get(&argument) {
            return name.clone();
        }
        let (ty, name) = match argument {
            Argument::Map(position) => (
                "const __grid_constant__ Window",
                format!("window{position}"),
            ),
            Argument::Int(position) => ("i64", format!("int{position}_arg")),
            Argument::Real32(position) => ("f32", format!("real{position}_arg")),
            Argument::Real64(position) => ("f64", format!("real{position}_arg")),
            Argument::FaultCode(check) => ("u32", format!("fault_code{check}")),
            _ => ("volatile u32*", "fault_flag".into()),
        };
        self.add(ty, &name, argument);
        self.named.insert(argument, name.clone());
        name
    }

    pub fn follow_sizes(&mut self, follows: bool) {
        self.follows_sizes = follows;
    }

    /// Whether the next few constants would be parameters.
    pub fn lifts(&self) -> bool {
        self.generic
            && self.follows_sizes
            && self.arguments.len() + SLOTS_OF_A_MAP * self.maps.len() < MOST_PARAMETERS
    }

    /// A new parameter. Equal constants are not shared, for they may differ at another size.
    pub fn lifted(&mut self, ty: &str, bits: i64) -> String {
        let name = format!("size{}", self.arguments.len());
        self.add(ty, &name, Argument::Constant(bits));
        name
    }

    /// An `i32` or, if it must be or `wide` says so, an `i64`.
    pub fn integer(&mut self, value: i64, wide: bool) -> String {
        let wide = wide || i32::try_from(value).is_err();
        match value {
            _ if self.lifts() && value != 0 => self.lifted(if wide { "i64" } else { "i32" }, value),
            i64::MIN => format!("({}ll - 1)", i64::MIN + 1),
            _ if wide => format!("{value}ll"),
            _ if value == i64::from(i32::MIN) => format!("({} - 1)", value + 1),
            _ => value.to_string(),
        }
    }

    pub fn real(&mut self, value: f64, precision: DType) -> String {
        let (single, lift) = (value as f32, self.lifts() && value != 0.0);
        match precision {
            DType::F32 if !value.is_finite() => format!("__uint_as_float({:#x})", single.to_bits()),
            DType::F32 if lift => self.lifted("f32", single.to_bits().into()),
            DType::F32 => format!("{single:?}f"),
            _ if !value.is_finite() => format!("__longlong_as_double({:#x}ull)", value.to_bits()),
            _ if lift => self.lifted("f64", value.to_bits() as i64),
            _ => format!("{value:?}"),
        }
    }
}
