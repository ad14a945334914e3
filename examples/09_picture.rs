//! Resamples a picture through a swirl, and writes a PNG.
//!
//! `cargo run --release --example 09_picture [IN.png [OUT.png]]`. With no picture it draws one.

use std::error::Error;
use std::fs::File;
use std::io::{BufReader, BufWriter};

use opforge::{Device, Tensor, op};

/// Coloured tiles.
#[op]
fn tiles(side: usize) -> [u8; [side, side, 3]] {
    |y, x, c| {
        let shade = if c == 0 {
            255 * x / side
        } else if c == 1 {
            255 * y / side
        } else {
            160
        };
        if (y / 32 + x / 32) % 2 == 0 {
            shade
        } else {
            245
        }
    }
}

/// Turns the picture by `angle` at its centre, and less further out, with bilinear sampling.
#[op]
fn swirl(img: [u8; [H, W, C]], angle: f32) -> [u8; [H, W, C]] {
    |y, x, c| {
        let (mid_y, mid_x) = (H as real / 2.0, W as real / 2.0);
        let (dy, dx) = (y as real - mid_y, x as real - mid_x);
        let turn = angle
            * (1.0 - (dy * dy + dx * dx).sqrt() / mid_y.min(mid_x))
                .max(0.0)
                .powi(2);
        let row = mid_y + dy * turn.cos() + dx * turn.sin();
        let col = mid_x + dx * turn.cos() - dy * turn.sin();
        let (top, left) = (row.floor() as i64, col.floor() as i64);
        let blend = sum(top..top + 2, left..left + 2, |i, j| {
            let weight = (1.0 - (row - i as real).abs()) * (1.0 - (col - j as real).abs());
            weight * img[[i.clamp(0, H - 1), j.clamp(0, W - 1), c]] as real
        });
        blend.round() as i64
    }
}

fn read(device: &Device, path: &str) -> Result<(Tensor<u8>, png::ColorType), Box<dyn Error>> {
    let file = File::open(path).map_err(|error| format!("{path}: {error}"))?;
    let mut decoder = png::Decoder::new(BufReader::new(file));
    decoder.set_transformations(png::Transformations::normalize_to_color8());
    let mut reader = decoder.read_info()?;
    let mut pixels = vec![
        0;
        reader
            .output_buffer_size()
            .ok_or("the picture is too large")?
    ];
    let frame = reader.next_frame(&mut pixels)?;
    let shape = [
        frame.height as usize,
        frame.width as usize,
        frame.color_type.samples(),
    ];
    Ok((
        Tensor::from_slice(device, &pixels[..frame.buffer_size()], &shape)?,
        frame.color_type,
    ))
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::best()?;
    let mut args = std::env::args().skip(1);
    let (img, color) = match args.next() {
        Some(path) => read(&device, &path)?,
        None => (tiles::call(512).on(&device).run()?, png::ColorType::Rgb),
    };
    assert!(
        swirl(&img, 0.0)?.to_vec()? == img.to_vec()?,
        "no turn must change nothing"
    );

    let path = args.next().unwrap_or("swirl.png".into());
    let (height, width) = (img.shape()[0] as u32, img.shape()[1] as u32);
    let mut encoder = png::Encoder::new(BufWriter::new(File::create(&path)?), width, height);
    encoder.set_color(color);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&swirl(&img, 4.0)?.to_vec()?)?;
    writer.finish()?;
    println!("wrote {path}, resampled on {device}");
    Ok(())
}
