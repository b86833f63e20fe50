//! The command line.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use cuda_copy::QueueOptions;
use cuda_copy_tests::draws::Draw;
use cuda_copy_tests::transfers::{Call, Transfer};

use crate::{GIB, KIB, MIB};

pub const USAGE: &str = "usage: compare [FILTER...] [OPTION...]

A case runs if its name contains any FILTER. `target/` selects the cases with a target.

  --list        name the cases
  --json PATH   where to save the results after each case (default: compare.json beside this program)
  --smoke       run each case once on the simulator, and only check its results

The filter `explore` selects the explorer, which draws random calls and keeps the default settings.

  --seed N      which calls it draws (default: 2718 for products, 1618 for transfers)
  --draws N     how many for each family (default: 100 to 400),
                or for each kind of transfer (default: 40)
  --call LINE   run this call, as the explorer prints it, and draw none; may be repeated

Queue settings take a list such as 512K,2M,8M. Our side is timed with every combination.

  --workers  --chunk-size  --staging-cap  --large-from  --kernel-from  --kernel-below";

/// What this process is for.
pub enum Role {
    Supervisor,
    Help,
    List,
    /// Runs the cases of these names.
    Worker(Vec<String>),
    /// Makes one upload with the named library.
    FirstUpload(String),
    /// Makes one product.
    FirstProduct,
    /// The other process of `attach-8G`, with the length.
    #[cfg(unix)]
    Attach(usize),
}

/// One combination of queue settings. The defaults have an empty label.
#[derive(Default)]
pub struct Setting {
    pub label: String,
    pub options: QueueOptions,
}

/// What the explorer is to run.
pub struct Exploration {
    /// Those of the products and of the transfers.
    pub seeds: [u32; 2],
    pub draws: Option<u32>,
    /// Unless these are empty, nothing is drawn.
    pub calls: Vec<Draw>,
    pub transfers: Vec<Transfer>,
}

impl Exploration {
    fn add(&mut self, line: &str) -> Result<()> {
        let first = line.split_whitespace().next();
        match Call::ALL.iter().any(|call| first == Some(call.name())) {
            true => self.transfers.push(line.parse()?),
            false => self.calls.push(line.parse()?),
        }
        Ok(())
    }
}

pub struct Args {
    pub role: Role,
    pub filters: Vec<String>,
    pub json: Option<PathBuf>,
    pub smoke: bool,
    pub settings: Vec<Setting>,
    pub exploration: Exploration,
}

impl Args {
    pub fn parse(mut words: impl Iterator<Item = String>) -> Result<Self> {
        let mut args = Self {
            role: Role::Supervisor,
            filters: Vec::new(),
            json: None,
            smoke: false,
            settings: vec![Setting::default()],
            exploration: Exploration {
                seeds: [2718, 1618],
                draws: None,
                calls: Vec::new(),
                transfers: Vec::new(),
            },
        };
        while let Some(word) = words.next() {
            let (flag, attached) = match word.split_once('=') {
                Some((flag, value)) => (flag, Some(value.to_owned())),
                None => (word.as_str(), None),
            };
            let value = || {
                attached
                    .or_else(|| words.next().filter(|next| !next.starts_with("--")))
                    .with_context(|| format!("{flag} needs a value"))
            };
            match flag {
                // Cargo passes this one.
                "--bench" => {}
                "--help" | "-h" => args.role = Role::Help,
                "--list" => args.role = Role::List,
                "--smoke" => args.smoke = true,
                "--json" => args.json = Some(value()?.into()),
                "--seed" => args.exploration.seeds = [parse_number(flag, &value()?)?; 2],
                "--draws" => args.exploration.draws = Some(parse_number(flag, &value()?)?),
                "--call" => args.exploration.add(&value()?)?,
                "--run-cases" => {
                    args.role = Role::Worker(value()?.split(',').map(Into::into).collect());
                }
                #[cfg(unix)]
                "--attach" => args.role = Role::Attach(value()?.parse()?),
                "--first-upload" => args.role = Role::FirstUpload(value()?),
                "--first-product" => args.role = Role::FirstProduct,
                "--workers" => args.sweep(flag, &value()?, QueueOptions::workers)?,
                "--chunk-size" => args.sweep(flag, &value()?, QueueOptions::chunk_size)?,
                "--staging-cap" => args.sweep(flag, &value()?, QueueOptions::staging_cap)?,
                "--large-from" => args.sweep(flag, &value()?, QueueOptions::large_from)?,
                "--kernel-from" => args.sweep(flag, &value()?, QueueOptions::kernel_from)?,
                "--kernel-below" => args.sweep(flag, &value()?, QueueOptions::kernel_below)?,
                _ if flag.starts_with('-') => bail!("there is no option {flag}\n\n{USAGE}"),
                _ => args.filters.push(word),
            }
        }
        // A call runs in the case of its family, whatever the filters were.
        let Exploration {
            calls, transfers, ..
        } = &args.exploration;
        let products = calls.iter().map(|it| format!("explore-{}", it.family));
        let cases =
            Vec::from_iter(products.chain(transfers.iter().map(|_| "explore-transfers".into())));
        if !cases.is_empty() {
            args.filters = cases;
        }
        Ok(args)
    }

    /// Replaces each setting by one for every value in `list`.
    fn sweep(
        &mut self,
        flag: &str,
        list: &str,
        set: fn(QueueOptions, usize) -> QueueOptions,
    ) -> Result<()> {
        for Setting { label, options } in std::mem::take(&mut self.settings) {
            for text in list.split(',') {
                let value = parse_size(text).with_context(|| {
                    format!("{flag} takes numbers such as 4, 512K or 8M, not `{text}`")
                })?;
                self.settings.push(Setting {
                    label: format!("{label} {}={text}", &flag[2..]).trim().to_owned(),
                    options: set(options.clone(), value),
                });
            }
        }
        Ok(())
    }
}

fn parse_number(flag: &str, text: &str) -> Result<u32> {
    (text.parse()).with_context(|| format!("{flag} takes a whole number, not `{text}`"))
}

const UNITS: [(char, usize); 3] = [('G', GIB), ('M', MIB), ('K', KIB)];

fn parse_size(text: &str) -> Option<usize> {
    let text = text.to_ascii_uppercase();
    let (digits, unit) = UNITS
        .iter()
        .find_map(|&(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)))
        .unwrap_or((&text, 1));
    digits.parse::<usize>().ok()?.checked_mul(unit)
}

/// A size as case names show it: `64B`, `4K`, `256M`.
pub fn size_name(bytes: usize) -> String {
    let (suffix, unit) = UNITS
        .into_iter()
        .find(|&(_, unit)| bytes >= unit)
        .unwrap_or(('B', 1));
    format!("{}{suffix}", bytes / unit)
}
