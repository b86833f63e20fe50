//! Has the C compiler measure every struct, and writes its answers as assertions on the Rust types.
//!
//! No number here comes from bindgen or libclang, so a mistranslated struct fails to compile, on
//! every target that `cuda-sys` is built for.

use std::{collections::BTreeMap, fmt::Write, fs, path::PathBuf, process::Command};

use anyhow::{Context, Result};
use quote::ToTokens;
use syn::{Field, Item};

use super::{
    cache::folder,
    header::{include, type_name},
};
use crate::tool::run_tool;

/// The fields of each struct and union, by its Rust name.
type Records<'a> = BTreeMap<String, Vec<&'a Field>>;

/// The layouts file of `module`, whose types are `items`, from the header `file`.
pub fn measure(module: &str, file: &str, items: &[Item], includes: &[PathBuf]) -> Result<String> {
    let scratch = folder("layouts")?;
    let (source, program) = (scratch.join(format!("{module}.c")), scratch.join(module));
    let target = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    let compiler = cc::Build::new()
        .cargo_metadata(false)
        .target(&target)
        .host(&target)
        .opt_level(0)
        .debug(false)
        .out_dir(&scratch)
        .includes(includes)
        .try_get_compiler()?;

    fs::write(&source, include(file))?;
    let expanded = run_tool(compiler.to_command().args(["-E", "-P"]).arg(&source))?;
    let expanded: String = expanded.split_whitespace().collect();

    fs::write(&source, include(file) + &printer(items, &expanded)?)?;
    run_tool(compiler.to_command().arg(&source).arg("-o").arg(&program)).with_context(|| {
        format!("the C compiler rejects a type or field of the {module} module")
    })?;
    let layouts = run_tool(&mut Command::new(program))?;
    Ok(format!(
        "use crate::{module}::*;\n\nlayouts! {{\n{layouts}}}\n"
    ))
}

/// A C program that prints the layouts. `header` is preprocessed, with white space removed.
fn printer(items: &[Item], header: &str) -> Result<String> {
    let (mut records, mut keywords) = (Records::new(), Vec::new());
    for item in items {
        let (keyword, name, fields): (_, _, Vec<_>) = match item {
            Item::Struct(item) => ("struct", &item.ident, item.fields.iter().collect()),
            Item::Union(item) => ("union", &item.ident, item.fields.named.iter().collect()),
            _ => continue,
        };
        // Enums are tuple structs, and opaque types have this one field.
        let is_real = |field: &&Field| field.ident.as_ref().is_some_and(|name| name != "_unused");
        if fields.iter().all(is_real) {
            records.insert(name.to_string(), fields);
            keywords.push((keyword, name.to_string()));
        }
    }

    let mut c = String::from("#include <stddef.h>\n#include <stdio.h>\nint main(void) {\n");
    for (keyword, name) in &keywords {
        if records.keys().any(|outer| is_nested(name, outer, &records)) {
            continue;
        }
        let is_typedef = header.contains(&format!("}}{name};"));
        let ty = format!("{} {name}", if is_typedef { "" } else { keyword });
        if records[name].iter().any(|field| has_long(field)) {
            writeln!(c, r##"puts("    #[cfg(not(windows))]");"##)?;
        }
        let line = format!("    {name}(size %zu, align %zu) {{");
        writeln!(c, r#"printf("{line}\n", sizeof({ty}), _Alignof({ty}));"#)?;
        for path in field_paths(name, &records) {
            let in_c: Vec<_> = path.iter().filter_map(|name| c_field(name)).collect();
            let (in_rust, in_c) = (path.join("."), in_c.join("."));
            let line = format!("        {in_rust}: %zu,");
            writeln!(c, r#"printf("{line}\n", offsetof({ty}, {in_c}));"#)?;
        }
        writeln!(c, r#"puts("    }}");"#)?;
    }
    Ok(c + "}\n")
}

/// Whether `inner` is declared inside `outer`, in which case bindgen made its name up from that of
/// `outer`, and C reaches it through a field alone.
fn is_nested(inner: &str, outer: &str, records: &Records) -> bool {
    let suffix = inner.strip_prefix(outer);
    let holds_it = |field: &&Field| type_name(&field.ty).is_some_and(|name| name == inner);
    suffix.is_some_and(|suffix| suffix.starts_with('_')) && records[outer].iter().any(holds_it)
}

/// Whether `field` is made of `long`, which is narrower on Windows than where it is measured.
fn has_long(field: &Field) -> bool {
    let ty = field.ty.to_token_stream().to_string();
    ty.split(' ')
        .any(|word| ["c_long", "c_ulong"].contains(&word))
}

/// The path to each field of `record`, through the types declared inside it.
fn field_paths(record: &str, records: &Records) -> Vec<Vec<String>> {
    let mut paths = Vec::new();
    for field in &records[record] {
        let Some(name) = field.ident.as_ref().map(ToString::to_string) else {
            continue;
        };
        match type_name(&field.ty).filter(|inner| is_nested(inner, record, records)) {
            Some(inner) => {
                paths.extend(field_paths(&inner, records).into_iter().map(|mut path| {
                    path.insert(0, name.clone());
                    path
                }))
            }
            None if c_field(&name).is_some() => paths.push(vec![name]),
            None => {}
        }
    }
    paths
}

/// What C calls a field, or `None` for an anonymous member, padding or a unit of bit fields.
fn c_field(name: &str) -> Option<&str> {
    if name.starts_with("__bindgen") || name.starts_with("_bitfield") {
        return None;
    }
    // bindgen appends an underscore to a name that is a keyword of Rust.
    let is_keyword = |stem: &&str| syn::parse_str::<syn::Ident>(stem).is_err();
    Some(name.strip_suffix('_').filter(is_keyword).unwrap_or(name))
}
