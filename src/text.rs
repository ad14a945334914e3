//! Ops from text at run time. Needs the `text` feature.
//!
//! ```
//! use opforge::{Device, Tensor, text};
//!
//! let source = "#[op] fn scale(x: [f32; [L]], by: f32) -> [f32; [L]] { |i| by * x[[i]] }";
//! let scale = text::Op::parse(source, "scale")?;
//! let x = Tensor::from_slice(&Device::cpu(), &[1.0_f32, 2.0], &[2])?;
//! let y: Tensor<f32> = scale.arguments().tensor("x", &x).set("by", 3).call()?.run()?;
//! assert_eq!(y.to_vec()?, [3.0, 6.0]);
//! # Ok::<(), opforge::Error>(())
//! ```

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use opforge_codegen::front::decl::Decl;
use opforge_codegen::front::syntax::source::{self, Declared, Loaded, Root};
use opforge_codegen::front::syntax::{MAX_FILE_BYTES, SyntaxError};
pub use opforge_runtime::text::Arguments;

use crate::{Error, Result};

/// An op that was parsed at run time. Keep it: its plans are cached under it, not under its text.
#[derive(Clone, Debug)]
pub struct Op(Arc<Declared>);

impl Op {
    /// An op of Rust `source`, by its path (`m::f`), or by its bare name if no other has it.
    ///
    /// Names resolve as in the root of a crate that depends on `opforge` alone. Items other than
    /// ops, enums, option structs, modules and imports are ignored.
    ///
    /// # Errors
    /// [`Error::Declaration`], with a line and column, if there is a mistake in the op, in what it
    /// uses, or in any op outside the source's modules; or if there is no such op.
    pub fn parse(source: &str, name: &str) -> Result<Self> {
        Self::read(Root::Text(source), name)
    }

    /// As [`parse`](Self::parse), from the file at `path` and the files of its modules.
    ///
    /// # Errors
    /// As [`parse`](Self::parse), and if a file cannot be read. The message names the file.
    pub fn load(path: impl AsRef<Path>, name: &str) -> Result<Self> {
        Self::read(Root::File(path.as_ref(), &read_file), name)
    }

    /// The op called `name` in [`opforge::ops`](crate::ops).
    ///
    /// # Errors
    /// [`Error::Declaration`] if there is no such op.
    pub fn standard(name: &str) -> Result<Self> {
        Self::read(Root::Library, name)
    }

    /// Starts a call, with no argument given yet.
    pub fn arguments(&self) -> Arguments<'_> {
        Arguments::new(&self.0.decl)
    }

    fn read(root: Root<'_>, name: &str) -> Result<Self> {
        let declared = with_library(root).one(name).map_err(refusal)?;
        Ok(Self(Arc::new(declared)))
    }
}

/// For the command and for adapters.
#[doc(hidden)]
impl Op {
    pub fn decl(&self) -> &Arc<Decl> {
        &self.0.decl
    }

    /// From the source's root, as in `m::f`. That of [`Op::standard`] is its bare name.
    pub fn path(&self) -> &str {
        &self.0.path
    }

    /// The doc comment, without its slashes.
    pub fn doc(&self) -> &str {
        &self.0.doc
    }

    /// As written, from `fn` up to the body.
    pub fn signature(&self) -> &str {
        &self.0.signature
    }
}

/// Every `#[op]` of a source, checked. For the command and for adapters.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Source(Vec<Op>);

impl Source {
    pub fn parse(source: &str) -> Result<Self> {
        Self::read(Root::Text(source))
    }

    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(Root::File(path.as_ref(), &read_file))
    }

    pub fn standard() -> Result<Self> {
        Self::read(Root::Library)
    }

    /// The tensor ops, each with a [`path`](Op::path) of its own.
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.0.iter().filter(|op| op.decl().is_tensor_op())
    }

    /// How many items were checked, scalar helpers and option structs included.
    pub fn checked(&self) -> usize {
        self.0.len()
    }

    fn read(root: Root<'_>) -> Result<Self> {
        let all = with_library(root).all().map_err(refusal)?;
        Ok(Self(all.into_iter().map(Arc::new).map(Op).collect()))
    }
}

/// Text reads the standard ops from their source, since a compiled declaration knows neither all
/// of an enum's variants nor its own documentation.
fn with_library(root: Root<'_>) -> source::Source<'_> {
    macro_rules! files {
        ($($path:literal)*) => { &[$(($path, include_str!(concat!("ops/", $path)))),*] };
    }
    let library = files!(
        "mod.rs" "adaptive_pool.rs" "attend.rs" "avg_pool.rs" "conv.rs" "conv_transpose.rs"
        "elementwise.rs" "layout.rs" "lookup.rs" "loss.rs" "matrix.rs" "max_pool.rs" "noise.rs"
        "order.rs" "quantized.rs" "resize.rs" "sample.rs" "scan.rs" "sequence.rs" "unfold.rs"
        "norm.rs" "update.rs" "windows.rs"
    );
    source::Source { root, library }
}

fn read_file(path: &Path) -> io::Result<Loaded> {
    let mut bytes = Vec::new();
    (File::open(path)?.take(MAX_FILE_BYTES as u64 + 1)).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_FILE_BYTES {
        let limit = MAX_FILE_BYTES >> 20;
        let message = format!("the file is larger than the limit of {limit} MiB");
        return Err(io::Error::other(message));
    }
    Ok(Loaded {
        text: String::from_utf8(bytes).map_err(io::Error::other)?,
        // A pipe has no canonical path.
        identity: path.canonicalize().unwrap_or_else(|_| path.to_owned()),
    })
}

fn refusal(error: SyntaxError) -> Error {
    Error::Declaration(error.to_string())
}
