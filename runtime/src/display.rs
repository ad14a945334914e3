//! The elements of a tensor as text.

use std::fmt;

use crate::{Element, Tensor, View};

/// With more elements than this, each long axis shows only its [`EDGE`]s.
const WHOLE: usize = 1000;
const EDGE: usize = 3;

/// Shows the elements, after waiting for the device, and then the type, shape and device. Of over
/// 1,000 elements it shows the ends of each axis. A precision, as in `{:.2}`, applies to floats.
impl<T: Element> fmt::Display for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shape = self.shape();
        match self.to_vec() {
            Ok(values) if values.is_empty() => f.write_str("[]")?,
            Ok(values) => {
                let (mut cells, precision) =
                    (Vec::new(), f.precision().filter(|_| T::DTYPE.is_float()));
                let mut layout = String::new();
                let mut cell = |value: &T| {
                    cells.push(
                        precision
                            .map_or(format!("{value:?}"), |digits| format!("{value:.digits$?}")),
                    );
                };
                nest(
                    &values,
                    shape,
                    (1, values.len() > WHOLE),
                    &mut layout,
                    &mut cell,
                );
                let width = cells.iter().map(String::len).max().unwrap_or(0);
                let mut cells = cells.iter();
                for piece in layout.split('#') {
                    f.write_str(piece)?;
                    cells
                        .next()
                        .map_or(Ok(()), |cell| write!(f, "{cell:>width$}"))?;
                }
            }
            Err(error) => write!(f, "<{error}>")?,
        }
        write!(f, "\n{} {shape:?} on {}", T::DTYPE, self.device())
    }
}

/// As its [`View`].
impl<T: Element> fmt::Display for Tensor<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}

/// Lays `values` out with a `#` for each that is shown, and gives those to `cell`.
fn nest<T>(
    values: &[T],
    shape: &[usize],
    (depth, abridges): (usize, bool),
    layout: &mut String,
    cell: &mut dyn FnMut(&T),
) {
    let Some((&size, inner)) = shape.split_first() else {
        layout.push('#');
        return cell(&values[0]);
    };
    let gap = match inner.len() {
        0 => ", ".to_owned(),
        rank => format!(",{}{}", "\n".repeat(rank.min(2)), " ".repeat(depth)),
    };
    layout.push('[');
    for (at, part) in values.chunks(values.len() / size).enumerate() {
        let is_left_out = abridges && at >= EDGE && at + EDGE < size;
        if at > 0 && (!is_left_out || at == EDGE) {
            layout.push_str(&gap);
        }
        match is_left_out {
            true if at == EDGE => layout.push_str("..."),
            true => {}
            false => nest(part, inner, (depth + 1, abridges), layout, cell),
        }
    }
    layout.push(']');
}
