//! A draw as one line of text, such as `padded f32 4x5x6 nt beta=1 even=1000 pad=1,2,3`.

use std::fmt::{self, Display, Formatter};
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};

use super::{Choice, Draw, Family, Skew, Spacing, Type};
use crate::product::Product;

const SYNTAX: &str = "FAMILY TYPE MxNxK LAYOUTS beta=0|1 SPACING=COUNT [pad=A,B,C] [off=A,B,C] \
    [each=N] [pool=N] [skew=SKEW] [seed=N]";

/// An input as it is, transposed, conjugated, or both.
const LAYOUTS: [char; 4] = ['n', 't', 'j', 'c'];

const SPACINGS: [Spacing; 17] = [
    Spacing::Single,
    Spacing::Even,
    Spacing::Shared(0),
    Spacing::Shared(1),
    Spacing::Gram,
    Spacing::Innermost,
    Spacing::Alternate,
    Spacing::Heads,
    Spacing::InnerShared(0),
    Spacing::InnerShared(1),
    Spacing::OuterShared(0),
    Spacing::OuterShared(1),
    Spacing::Listed,
    Spacing::Mixed,
    Spacing::MixedRows,
    Spacing::Routed,
    Spacing::Indexed,
];

macro_rules! lower_case_names {
    ($($name:ty),*) => {$(
        impl Display for $name {
            fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
                f.write_str(&format!("{self:?}").to_lowercase())
            }
        }
    )*};
}
lower_case_names!(Type, Skew);

impl Display for Family {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::ComplexOthers => f.write_str("others-complex"),
            _ => f.write_str(&format!("{self:?}").to_lowercase()),
        }
    }
}

impl Display for Spacing {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Single => "gemm",
            Self::Even => "even",
            Self::Shared(0) => "shared-a",
            Self::Shared(_) => "shared-b",
            Self::Gram => "gram",
            Self::Innermost => "innermost",
            Self::Alternate => "alternate",
            Self::Heads => "heads",
            Self::InnerShared(0) => "inner-shared-a",
            Self::InnerShared(_) => "inner-shared-b",
            Self::OuterShared(0) => "outer-shared-a",
            Self::OuterShared(_) => "outer-shared-b",
            Self::Listed => "listed",
            Self::Mixed => "mixed",
            Self::MixedRows => "mixed-rows",
            Self::Routed => "routed",
            Self::Indexed => "indexed",
        })
    }
}

impl Display for Draw {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self {
            family,
            element,
            product,
            spacing,
            count,
            seed,
            ..
        } = self;
        let ([m, n, k], beta) = (product.mnk, u8::from(self.adds));
        let [a, b] = [0, 1].map(|it| {
            LAYOUTS[usize::from(product.transposed[it]) + 2 * usize::from(product.conjugated[it])]
        });
        write!(
            f,
            "{family} {element} {m}x{n}x{k} {a}{b} beta={beta} {spacing}={count}"
        )?;
        for (key, values @ [a, b, c]) in [("pad", product.padding), ("off", product.starts)] {
            if values != [0; 3] {
                write!(f, " {key}={a},{b},{c}")?;
            }
        }
        let Choice { each, pool, skew } = self.choice;
        for (key, value) in [("each", each), ("pool", pool)] {
            if value != 1 {
                write!(f, " {key}={value}")?;
            }
        }
        if skew != Skew::Uniform {
            write!(f, " skew={skew}")?;
        }
        match seed {
            0 => Ok(()),
            _ => write!(f, " seed={seed}"),
        }
    }
}

impl FromStr for Draw {
    type Err = Error;

    fn from_str(line: &str) -> Result<Self> {
        parse(line).with_context(|| format!("`{line}` is not a call of the form `{SYNTAX}`"))
    }
}

fn parse(line: &str) -> Result<Draw> {
    let words = Vec::from_iter(line.split_whitespace());
    let [family, element, mnk, layouts, beta, call, ref options @ ..] = words[..] else {
        bail!("it has too few words");
    };
    let (spacing, count) = call.split_once('=').context("the count is missing")?;
    let pairs = LAYOUTS.map(|a| LAYOUTS.map(|b| format!("{a}{b}")));
    let layouts = position(layouts, pairs.as_flattened())?;
    let mut draw = Draw {
        family: Family::ALL[position(family, &Family::ALL)?],
        element: Type::ALL[position(element, &Type::ALL)?],
        product: Product {
            transposed: [layouts & 4 != 0, layouts & 1 != 0],
            conjugated: [layouts & 8 != 0, layouts & 2 != 0],
            ..Product::new(numbers(mnk, 'x')?, [0; 3])
        },
        adds: position(beta, &["beta=0", "beta=1"])? == 1,
        spacing: SPACINGS[position(spacing, &SPACINGS)?],
        count: number(count)?,
        choice: Choice::default(),
        seed: 0,
    };
    for option in options {
        match option.split_once('=') {
            Some(("pad", values)) => draw.product.padding = numbers(values, ',')?,
            Some(("off", values)) => draw.product.starts = numbers(values, ',')?,
            Some(("each", value)) => draw.choice.each = number(value)?,
            Some(("pool", value)) => draw.choice.pool = number(value)?,
            Some(("skew", value)) => draw.choice.skew = Skew::ALL[position(value, &Skew::ALL)?],
            Some(("seed", value)) => draw.seed = number(value)? as u32,
            _ => bail!("there is no option `{option}`"),
        }
    }
    ensure!(
        ![
            draw.product.mnk,
            [draw.count, draw.choice.each, draw.choice.pool]
        ]
        .concat()
        .contains(&0),
        "the sides and the counts must be at least 1"
    );
    ensure!(
        draw.spacing != Spacing::Single || draw.count == 1,
        "`gemm` makes one product"
    );
    ensure!(
        !draw.spacing.has_levels() || draw.count.is_multiple_of(draw.choice.each),
        "the count must be whole inner batches"
    );
    ensure!(
        draw.spacing != Spacing::Gram
            || draw.product.lines(0) == draw.product.lines(1)
                && draw.product.pitch(0) == draw.product.pitch(1)
                && draw.product.starts[0] == draw.product.starts[1],
        "B must be the transpose of A"
    );
    ensure!(
        draw.spacing != Spacing::Routed || !draw.element.is_complex(),
        "routed rows are real"
    );
    let fits = |it: usize| draw.product.lens()[it].saturating_mul(draw.matrices(it)) < 1 << 40;
    ensure!((0..3).all(fits), "no device holds such an operand");
    Ok(draw)
}

/// Which of `choices` prints as `word`.
pub fn position(word: &str, choices: &[impl Display]) -> Result<usize> {
    let names = Vec::from_iter(choices.iter().map(ToString::to_string));
    (names.iter().position(|name| name == word))
        .with_context(|| format!("`{word}` is none of {}", names.join(", ")))
}

/// cuBLAS takes no larger size.
pub fn number(text: &str) -> Result<usize> {
    (text.parse::<i32>().ok().and_then(|it| it.try_into().ok()))
        .with_context(|| format!("`{text}` is not a number from 0 to {}", i32::MAX))
}

pub fn numbers<const N: usize>(text: &str, separator: char) -> Result<[usize; N]> {
    let numbers = text
        .split(separator)
        .map(number)
        .collect::<Result<Vec<_>>>()?;
    (numbers.try_into().ok()).with_context(|| format!("`{text}` is not {N} numbers"))
}
