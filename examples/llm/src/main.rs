//! Streams a chat model's answer to a prompt.

use std::io::{Write, stdout};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Error, Result};
use clap::Parser;
use opforge::{Device, Float, bf16};
use opforge_llm::{Folder, Generation, Model, Sampling};

/// Runs a Llama-family chat model: in bf16 on a GPU if there is one, else in f32 on the CPU.
#[derive(Parser)]
struct Options {
    /// A Hugging Face folder, or a name on the hub such as HuggingFaceTB/SmolLM2-135M-Instruct
    #[arg(long, value_name = "DIR")]
    model: String,
    #[arg(long, value_name = "TEXT")]
    prompt: String,
    /// The most tokens in the answer
    #[arg(long, value_name = "N", default_value_t = 256)]
    tokens: usize,
    /// Rounds the matrices to 4 bits as they load
    #[arg(long)]
    four_bits: bool,
    /// Runs on the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
    /// Prints the numbers of the tokens, and not their text
    #[arg(long)]
    ids: bool,
    #[command(flatten)]
    sampling: Sampling,
}

fn answer<T: Float>(options: &Options, device: &Device) -> Result<()> {
    let folder = Folder::open(&options.model)?;
    let (tokenizer, stops, chat) = (
        folder.tokenizer()?,
        folder.stops()?,
        folder.chat(&options.prompt)?,
    );
    // A template has the special tokens in it already.
    let prompt = tokenizer.encode(chat.as_deref().unwrap_or(&options.prompt), chat.is_none());
    let prompt = prompt.map_err(Error::msg)?.get_ids().to_vec();
    let config = folder.config()?;
    config.check_prompt(prompt.len())?;
    let model = Model::<T>::new(
        device,
        config,
        &mut |name, _| folder.tensor(device, name),
        options.four_bits,
    )?;

    let (mut text, mut times) = (tokenizer.decode_stream(true), vec![Instant::now()]);
    for token in Generation::new(&model, &prompt, options.tokens, options.sampling)? {
        let token = token?;
        times.push(Instant::now());
        let piece = match options.ids {
            true => Some(format!("{token} ")),
            false => text.step(token).map_err(Error::msg)?,
        };
        write!(stdout(), "{}", piece.unwrap_or_default())?;
        stdout().flush()?;
        if stops.contains(&token) {
            break;
        }
    }
    writeln!(stdout())?;
    if let [start, first, .., last] = times[..] {
        let (wait, later) = ((first - start).as_secs_f64(), times.len() - 2);
        let pace = later as f64 / (last - first).as_secs_f64();
        eprintln!(
            "{device}: {} tokens of prompt in {wait:.3} s, then {later} at {pace:.1} a second",
            prompt.len()
        );
    }
    Ok(())
}

fn run(options: &Options) -> Result<()> {
    let device = if options.cpu {
        Device::cpu()
    } else {
        Device::best()?
    };
    match device.stream() {
        Some(_) => answer::<bf16>(options, &device),
        None => answer::<f32>(options, &device),
    }
}

fn main() -> ExitCode {
    let outcome = run(&Options::parse()).inspect_err(|error| eprintln!("error: {error:#}"));
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
