//! The `opforge` command.

mod doctor;
mod emit;
mod invocation;
mod profile;
mod run;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Checks, compiles and runs the ops in a Rust source file, and the standard ops.
#[derive(Parser)]
#[command(name = "opforge", version)]
enum Command {
    /// Check every op in a file and in its modules
    Check(invocation::Origin),
    /// Print an op's CUDA C and launch geometry; needs no GPU
    Emit(emit::Options),
    /// Compile an op's kernels into the disk cache; needs NVRTC, but no GPU
    Compile(emit::Ahead),
    /// Run an op on the tensors of a safetensors file
    Run(run::Options),
    /// Run an op, and print each kernel's measured time beside its prediction
    Profile(profile::Options),
    /// Say what was found of the driver, NVRTC and the cache, and how to mend what was not
    Doctor,
}

impl Command {
    /// Gives what to print.
    fn execute(self) -> Result<String> {
        match self {
            Self::Check(origin) => origin.check(),
            Self::Emit(options) => emit::emit(&options),
            Self::Compile(options) => emit::compile(&options),
            Self::Run(options) => run::run(&options).map(|()| String::new()),
            Self::Profile(options) => profile::profile(&options),
            Self::Doctor => doctor::report(),
        }
    }
}

fn main() -> ExitCode {
    let command = match Command::try_parse() {
        Ok(command) => command,
        // clap's own status for a mistake would be 2; every error of ours is 1.
        Err(error) => {
            _ = error.print();
            return ExitCode::from(u8::from(error.use_stderr()));
        }
    };
    let printed =
        command
            .execute()
            .and_then(|text| match io::stdout().write_all(text.as_bytes()) {
                Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
                _ => Ok(()),
            });
    match printed {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
