//! A transfer as one line of text, such as `write-pitched 1474178x1 pitch=2,2`.

use std::fmt::{self, Display, Formatter};
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};

use super::conversions::TYPES;
use super::job::FILL_SIZES;
use super::{Call, Kind, Transfer};
use crate::draws::line::{number, numbers, position};

const SYNTAX: &str = "CALL ROWSxWIDTH [pitch=DST,SRC] [off=DST,SRC] [layers=N] [view=ELEMENT,ORDER,FLIPS] \
    [types=DST,SRC] [seed=N]";

impl Display for Call {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Transfer {
    fn options(&self) -> [(&str, &[usize]); 5] {
        [
            ("pitch", &self.pitches),
            ("off", &self.starts),
            ("layers", std::slice::from_ref(&self.layers)),
            ("view", &self.view),
            ("seed", std::slice::from_ref(&self.seed)),
        ]
    }
}

impl Display for Transfer {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self {
            call, rows, width, ..
        } = *self;
        write!(f, "{call} {rows}x{width}")?;
        if let Some([to, from]) = self.types {
            write!(f, " types={to},{from}")?;
        }
        let plain = Self::plain(call, rows, width);
        for ((key, values), _) in
            (self.options().into_iter().zip(plain.options())).filter(|(a, b)| a != b)
        {
            write!(
                f,
                " {key}={}",
                Vec::from_iter(values.iter().map(usize::to_string)).join(",")
            )?;
        }
        Ok(())
    }
}

impl FromStr for Transfer {
    type Err = Error;

    fn from_str(line: &str) -> Result<Self> {
        parse(line).with_context(|| format!("`{line}` is not a transfer of the form `{SYNTAX}`"))
    }
}

fn parse(line: &str) -> Result<Transfer> {
    let words = Vec::from_iter(line.split_whitespace());
    let [call, size, ref options @ ..] = words[..] else {
        bail!("it has too few words");
    };
    let (call, [rows, width]) = (Call::ALL[position(call, Call::ALL)?], numbers(size, 'x')?);
    let mut it = Transfer::plain(call, rows, width);
    for option in options {
        match option.split_once('=') {
            Some(("pitch", values)) => it.pitches = numbers(values, ',')?,
            Some(("off", values)) => it.starts = numbers(values, ',')?,
            Some(("layers", value)) => it.layers = number(value)?,
            Some(("view", values)) => it.view = numbers(values, ',')?,
            Some(("seed", value)) => it.seed = number(value)?,
            Some(("types", names)) => {
                let (to, from) = names.split_once(',').context("it needs two types")?;
                it.types = Some([
                    TYPES[position(to, &TYPES[..4])?],
                    TYPES[position(from, &TYPES)?],
                ]);
            }
            _ => bail!("there is no option `{option}`"),
        }
    }
    ensure!(
        ![rows, width, it.layers].contains(&0) && rows.is_multiple_of(it.layers),
        "the counts must be at least 1, and the layers must divide the rows"
    );
    ensure!(
        it.pitches.iter().all(|&pitch| pitch >= width),
        "a pitch is below the width"
    );
    ensure!(
        it.types.is_some() == (call.kind() == Kind::Conversion),
        "conversions, and only those, have types"
    );
    ensure!(
        call != Call::Fill || FILL_SIZES.contains(&width),
        "a fill's width is one of {FILL_SIZES:?}"
    );
    let [element, order, _] = it.view;
    let is_whole = |bytes: &usize| bytes.is_multiple_of(element);
    ensure!(
        [1, 2, 4, 8].contains(&element)
            && order < 6
            && [[width; 2], it.pitches, it.starts]
                .as_flattened()
                .iter()
                .all(is_whole),
        "a view has one of six orders, and whole elements of 1, 2, 4 or 8 bytes"
    );
    Ok(it)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_draw_parses_back_from_its_line() {
        for (&call, index) in Call::ALL.iter().cycle().zip(0..5000) {
            let draw = call.draw(1, index, 64 << 10..=128 << 20);
            assert_eq!(draw.to_string().parse::<Transfer>().unwrap(), draw);
        }
    }

    #[test]
    fn lines_that_are_no_transfer_are_refused() {
        for line in [
            "write",
            "fill 9x5",
            "write-as 9x1",
            "read-pitched 9x4 pitch=3,4",
            "read-array 9x6 view=4,0,0",
        ] {
            assert!(line.parse::<Transfer>().is_err(), "{line}");
        }
    }
}
