//! Modules and their functions.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::Arc;

use cuda_sys::driver::{CUfunction_attribute as Attribute, CUjit_option, CUresult};

use super::args::{In, Out};
use super::device::{MAX_THREADS, OPT_IN_SHARED_BYTES, SHARED_BYTES};
use crate::machine::{Call, Entries, Function, Module, Outcome, code, parse_ptx, require};

/// The first bytes of a cubin, a fatbin and a fatbin's wrapper.
const BINARY_MAGIC: [&[u8]; 3] = [b"\x7fELF", b"\x50\xed\x55\xba", b"\xb1\x43\x62\x46"];

/// The newest PTX that a driver takes. CUDA `x.y` brought ISA `(x - 4).y`, or at most the one
/// before for 12.6 to 12.9.
fn newest_isa(version: i32) -> (u32, u32) {
    let (major, minor) = (version as u32 / 1000, version as u32 % 1000 / 10);
    (
        major - 4,
        if major == 12 && minor >= 6 {
            minor - 1
        } else {
            minor
        },
    )
}

/// The entry points of an image, or the error and the text for the log.
fn read_image(
    image: In<c_char>,
    driver_version: i32,
) -> Result<Option<Entries>, (CUresult, String)> {
    if BINARY_MAGIC.iter().any(|magic| image.starts_with(magic)) {
        return Ok(None);
    }
    let text = image.text().map_err(|code| (code, String::new()))?;
    let ptx = parse_ptx(text.to_bytes()).map_err(|why| {
        let code = match text.to_string_lossy().contains(".version") {
            true => code::INVALID_PTX,
            false => code::INVALID_IMAGE,
        };
        (code, format!("ptxas fatal: {why}"))
    })?;
    let ((major, minor), newest) = (ptx.version, newest_isa(driver_version));
    if ptx.version > newest {
        let why = format!("ptxas fatal: unsupported .version {major}.{minor}");
        return Err((code::UNSUPPORTED_PTX_VERSION, why));
    }
    Ok(Some(ptx.entries))
}

/// Fills the error log, if the options ask for one, and replaces its size with the length used.
fn write_log(options: &[CUjit_option], values: Out<usize>, text: &str) -> Option<()> {
    let value = |option| Some(values.at(options.iter().position(|it| *it == option)?));
    let size = value(CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)?;
    let log = value(CUjit_option::CU_JIT_ERROR_LOG_BUFFER)?
        .cast::<Out<u8>>()
        .input()
        .get()
        .ok()?;
    size.set(
        log.set_text(text, size.input().get().ok()? as u32 as usize)
            .ok()?,
    )
    .ok()
}

fn function<'a>(call: &'a mut Call, handle: usize) -> Outcome<&'a mut Function> {
    let index = call.find(|state| &state.functions, handle)?;
    Ok(&mut call.functions[index])
}

export!(
    fn cuModuleLoadData(call: &mut Call, out: Out<usize>, image: In<c_char>) -> Outcome {
        cuModuleLoadDataEx(call, out, image, 0, Out::UNWANTED.input(), Out::UNWANTED)
    }

    fn cuModuleLoadDataEx(
        call: &mut Call,
        out: Out<usize>,
        image: In<c_char>,
        count: u32,
        options: In<CUjit_option>,
        values: Out<usize>,
    ) -> Outcome {
        let (context, out) = (call.context()?, out.required()?);
        require(count == 0 || values.required().is_ok())?;
        let image = read_image(image, call.settings.profile.version());
        write_log(
            options.slice(count as usize)?,
            values,
            image.as_ref().err().map_or("", |it| &it.1),
        );
        let entries = image.map_err(|(code, _)| code)?;
        let mut names = entries.iter().flat_map(Entries::keys);
        if names.any(|name| call.refused_kernels.contains(name)) {
            return Err(code::NO_BINARY_FOR_GPU);
        }
        call.require_headroom(context)?;
        call.stall(Some(call.contexts[context].device))?;
        out.set(call.modules.insert(Module {
            context,
            entries,
            functions: BTreeMap::new(),
        }))
    }

    fn cuModuleUnload(call: &mut Call, handle: usize) -> Outcome {
        call.context()?;
        let index = call.find(|state| &state.modules, handle)?;
        call.stall(Some(call.contexts[call.modules[index].context].device))?;
        let module = call.modules.remove(index).ok_or(code::INVALID_HANDLE)?;
        for handle in module.functions.into_values() {
            let index = call.find(|state| &state.functions, handle)?;
            call.functions.remove(index);
        }
        Ok(())
    }

    fn cuModuleGetFunction(
        call: &mut Call,
        out: Out<usize>,
        handle: usize,
        name: In<c_char>,
    ) -> Outcome {
        let index = call.find(|state| &state.modules, handle)?;
        let (module, name) = (
            &call.modules[index],
            name.text()?.to_string_lossy().into_owned(),
        );
        if let Some(&handle) = module.functions.get(&name) {
            return out.set(handle);
        }
        let params = match &module.entries {
            Some(entries) => Some(entries.get(&name).ok_or(code::NOT_FOUND)?.clone()),
            None => call
                .kernels
                .get(&name)
                .ok_or(code::NOT_FOUND)?
                .params
                .clone(),
        };
        let function = Function {
            context: module.context,
            name: name.clone(),
            params,
            max_dynamic_shared: SHARED_BYTES,
            carveout: -1,
            loaded: Arc::default(),
        };
        let handle = call.functions.insert(function);
        call.modules[index].functions.insert(name, handle);
        out.set(handle)
    }

    fn cuFuncGetAttribute(
        call: &mut Call,
        out: Out<i32>,
        which: Attribute,
        handle: usize,
    ) -> Outcome {
        let function = function(call, handle)?;
        require(which.0 < Attribute::CU_FUNC_ATTRIBUTE_MAX.0)?;
        out.set(match which {
            Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK => MAX_THREADS as i32,
            Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => {
                function.max_dynamic_shared
            }
            Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => function.carveout,
            Attribute::CU_FUNC_ATTRIBUTE_NUM_REGS => 32,
            Attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION => 70,
            Attribute::CU_FUNC_ATTRIBUTE_BINARY_VERSION => 90,
            _ => 0,
        })
    }

    fn cuFuncSetAttribute(call: &mut Call, handle: usize, which: Attribute, value: i32) -> Outcome {
        let function = function(call, handle)?;
        let (field, allowed) = match which {
            Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => {
                (&mut function.max_dynamic_shared, 0..=OPT_IN_SHARED_BYTES)
            }
            Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => {
                (&mut function.carveout, -1..=100)
            }
            _ => return Err(code::INVALID_VALUE),
        };
        require(allowed.contains(&value))?;
        *field = value;
        Ok(())
    }

    fn cuFuncGetParamInfo(
        call: &mut Call,
        handle: usize,
        index: usize,
        offset: Out<usize>,
        size: Out<usize>,
    ) -> Outcome {
        let sizes = function(call, handle)?.params.as_deref();
        let sizes = sizes.ok_or(code::NOT_SUPPORTED)?;
        let own = *sizes.get(index).ok_or(code::INVALID_VALUE)?;
        // The alignments are not kept, so each is taken to follow from its size.
        let start =
            |end: usize, size: usize| end.next_multiple_of(1 << size.trailing_zeros().min(3));
        let end = (sizes[..index].iter()).fold(0, |end, &size| start(end, size) + size);
        size.offer(own);
        offset.set(start(end, own))
    }
);
