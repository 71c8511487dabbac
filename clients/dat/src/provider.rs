//! The lines of `dat.conf` that name this library, and their registration with libdat2.

use std::ffi::{CStr, CString, c_void};
use std::sync::Arc;

use mix_client::{Dialect, OpenOptions};
use parking_lot::Mutex;

use crate::abi::Handle;
use crate::abi::constants::{INTERNAL_ERROR, PROVIDER_NOT_FOUND};
use crate::abi::structs::{Pointer, ProviderInfo, Table};
use crate::error::{Code, Result, report};

/// What the quoted parameters of a line ask for.
#[derive(Debug, Default)]
pub struct Parameters {
    pub options: OpenOptions,
    pub dialect: Dialect,
}

impl Parameters {
    fn parse(text: &str) -> std::result::Result<Self, String> {
        let mut parameters = Self::default();
        for word in text.split_whitespace() {
            let wrong = |hint| format!("{word:?} in dat.conf is not understood: {hint}");
            match word.split_once('=').filter(|(_, value)| !value.is_empty()) {
                Some(("socket", path)) => parameters.options.socket = Some(path.into()),
                Some(("device", name)) => parameters.options.device = name.to_owned(),
                Some(("port", number)) => {
                    parameters.options.port = number.parse().map_err(|_| wrong("use 1 to 255"))?;
                }
                Some(("cm", name)) => {
                    let mut known = [Dialect::Mcm, Dialect::Scm, Dialect::Ucm].into_iter();
                    let dialect = known.find(|dialect| dialect.name() == name);
                    parameters.dialect = dialect.ok_or_else(|| wrong("use mcm, scm or ucm"))?;
                }
                _ => return Err(wrong("use socket=PATH, cm=NAME, device=NAME or port=NUMBER")),
            }
        }
        Ok(parameters)
    }
}

/// One IA name.
pub struct Provider {
    pub name: CString,
    pub info: ProviderInfo,
    pub table: Table,
    /// An error waits for the open, since loading cannot fail.
    pub parameters: std::result::Result<Parameters, String>,
}

static PROVIDERS: Mutex<Vec<Arc<Provider>>> = Mutex::new(Vec::new());

pub fn find(name: &CStr) -> Result<Arc<Provider>> {
    let found = PROVIDERS.lock().iter().rfind(|provider| *provider.name == *name).cloned();
    found.ok_or(Code::new(PROVIDER_NOT_FOUND, 0))
}

/// Finds a function of the libdat2 that loaded us, even if the program loaded that privately.
fn libdat(name: &CStr) -> Result<*mut c_void> {
    // SAFETY: nothing new is loaded, and the library stays since it is our caller.
    let symbol = unsafe {
        let library = libc::dlopen(c"libdat2.so.2".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        // A null handle is RTLD_DEFAULT, which finds a libdat2 under another name.
        let symbol = libc::dlsym(library, name.as_ptr());
        if !library.is_null() {
            libc::dlclose(library);
        }
        symbol
    };
    if symbol.is_null() {
        report(format_args!("libdat2 has no {name:?}"));
        return Err(Code::new(INTERNAL_ERROR, 0));
    }
    Ok(symbol)
}

fn tell_registry(function: &CStr, provider: &Provider) -> Result {
    type Function = extern "C" fn(&Table, &ProviderInfo) -> u32;
    // SAFETY: both registry functions have this form.
    let function = unsafe { std::mem::transmute::<*mut c_void, Function>(libdat(function)?) };
    match function(&provider.table, &provider.info) {
        0 => Ok(()),
        code => Err(Code(code)),
    }
}

/// The small number by which the consumer knows an IA. A query-only IA has none.
pub fn consumer_handle(ia: Handle) -> Handle {
    type Function = extern "C" fn(Handle, &mut Handle) -> u32;
    let Ok(function) = libdat(c"dats_get_ia_handle") else { return ia };
    // SAFETY: the function has this form. It translates in either direction.
    let function = unsafe { std::mem::transmute::<*mut c_void, Function>(function) };
    let mut number = Handle::NULL;
    if function(ia, &mut number) == 0 { number } else { ia }
}

fn name_in(info: &ProviderInfo) -> Result<&CStr> {
    CStr::from_bytes_until_nul(&info.ia_name.0).map_err(|_| Code::argument(1))
}

/// `table` makes the functions for an IA name.
pub fn register(info: ProviderInfo, parameters: &CStr, table: fn(Pointer) -> Table) -> Result {
    let name = name_in(&info)?.to_owned();
    let table = table(name.as_ptr() as Pointer);
    let parameters = Parameters::parse(&parameters.to_string_lossy());
    let provider = Arc::new(Provider { name, info, table, parameters });
    let mut providers = PROVIDERS.lock();
    tell_registry(c"dat_registry_add_provider", &provider)?;
    providers.push(provider);
    Ok(())
}

pub fn unregister(info: &ProviderInfo) -> Result {
    let name = name_in(info)?;
    let mut providers = PROVIDERS.lock();
    let same = |provider: &Arc<Provider>| {
        *provider.name == *name && provider.info.is_thread_safe == info.is_thread_safe
    };
    let at = providers.iter().position(same).ok_or(Code::new(PROVIDER_NOT_FOUND, 0))?;
    tell_registry(c"dat_registry_remove_provider", &providers.remove(at))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_are_optional_and_come_in_any_order() {
        let none = Parameters::parse("").unwrap();
        assert_eq!((none.options.socket, none.dialect), (None, Dialect::Mcm));
        let all = Parameters::parse(" cm=ucm\tport=2 socket=/a=b device=rxe0").unwrap();
        assert_eq!((all.options.socket, all.dialect), (Some("/a=b".into()), Dialect::Ucm));
        assert_eq!((all.options.device.as_str(), all.options.port), ("rxe0", 2));
    }

    #[test]
    fn a_bad_parameter_is_named() {
        for word in ["cm=cma", "mlx4_0", "socket=", "port=256", "sock=/x"] {
            assert!(Parameters::parse(word).unwrap_err().contains(word));
        }
    }
}
