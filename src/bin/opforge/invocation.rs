//! What `emit`, `compile` and `run` all take: an op, and its arguments other than tensors.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use opforge::__private::codegen::DType;
use opforge::__private::codegen::front::syntax::MAX_FILE_BYTES;
use opforge::text::{Arguments, Op};

use crate::Result;

#[derive(clap::Args)]
pub struct Invocation {
    /// Rust source; items other than ops, enums and option structs are ignored
    file: PathBuf,
    /// The op's name
    op: String,
    /// An argument that is not a tensor, as in k=3, stride=2,1 or mode=Reflect
    #[arg(long = "arg", value_name = "NAME=VALUE", value_parser = name_and_value)]
    args: Vec<(String, String)>,
    /// A type parameter, as in T=f16
    #[arg(long = "dtype", value_name = "NAME=TYPE", value_parser = name_and_dtype)]
    pub dtypes: Vec<(String, DType)>,
    /// A tensor whose gradient is wanted
    #[arg(long = "grad", value_name = "NAME")]
    grads: Vec<String>,
}

impl Invocation {
    pub fn op(&self) -> Result<Op> {
        Ok(Op::parse(&read_source(&self.file)?, &self.op)
            .map_err(|error| in_file(&self.file, &error))?)
    }

    pub fn arguments<'a>(&self, op: &'a Op) -> Arguments<'a> {
        let mut arguments = op.arguments();
        for (name, value) in &self.args {
            arguments = arguments.set(name, value);
        }
        for (name, dtype) in &self.dtypes {
            arguments = arguments.raw_dtype(name, *dtype);
        }
        arguments
    }

    /// Without repeats.
    pub fn grads(&self) -> Vec<&str> {
        let firsts = self
            .grads
            .iter()
            .enumerate()
            .filter(|(at, name)| !self.grads[..*at].contains(name));
        firsts.map(|(_, name)| name.as_str()).collect()
    }
}

pub fn read_source(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| in_file(path, &error))?;
    if bytes.len() > MAX_FILE_BYTES {
        let limit = format!(
            "the file is larger than the limit of {} MiB",
            MAX_FILE_BYTES >> 20
        );
        return Err(in_file(path, &limit).into());
    }
    Ok(String::from_utf8(bytes).map_err(|error| in_file(path, &error))?)
}

/// Joins a message that starts with a line and column as `file:line:column`.
pub fn in_file(path: &Path, message: &dyn ToString) -> String {
    let message = message.to_string();
    let gap = if message.starts_with(|first: char| first.is_ascii_digit()) {
        ""
    } else {
        " "
    };
    format!("{}:{gap}{message}", path.display())
}

pub fn name_and_value(text: &str) -> std::result::Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("there is no `=`")?;
    Ok((name.into(), value.into()))
}

fn name_and_dtype(text: &str) -> std::result::Result<(String, DType), String> {
    let (name, value) = name_and_value(text)?;
    let known = || format!("the types are {}", DType::ALL.map(DType::name).join(", "));
    Ok((name, DType::from_name(&value).ok_or_else(known)?))
}
